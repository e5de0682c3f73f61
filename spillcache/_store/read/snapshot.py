"""What a view is of: parts at fixed counts, and perhaps a choice of their samples."""

import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from spillcache._base.bands import Bands
from spillcache._base.errors import IncompleteCacheError, StaleCacheError
from spillcache._base.index import KINDS, POSITIONS, Index
from spillcache._base.lazily import lazily
from spillcache._base.order import Order
from spillcache._base.selections import Selection, compose
from spillcache._store.files.store import Store
from spillcache._store.format import filenames, tree
from spillcache._store.format.record import Commit, Scope
from spillcache._store.read import additions, catalog, finishing, ordering
from spillcache._store.read.catalog import Catalog
from spillcache._store.read.naming import NameTable
from spillcache._store.read.parts import Part, PartSet, require_one_kind_of_index

# The last order that a pickled snapshot needed. A worker gets many tasks on one view, each with its own copy.
_last_order: dict[Hashable, tuple[Selection | Bands, Selection]] = {}
# One of many parts takes long to build, so it is kept whole, with the chunks that it holds.
_last_large: list[tuple[object, "Snapshot"]] = []
_MANY_PARTS = 64


def read_snapshot(store: Store, budget: int, *, partial: bool = False) -> "Snapshot":
    found = catalog.read(store)
    if not found.commits:
        raise catalog.no_commit(store)
    catalog.check_agreement(found.commits, store.root)
    snapshot = Snapshot(found, budget)
    try:
        shortfall = None if partial else snapshot.shortfall()
    except StaleCacheError:  # between reading the records and reading the index
        raise IncompleteCacheError(f"{store.root} is being removed or replaced.") from None
    if shortfall:
        raise IncompleteCacheError(
            f"{store.root} is unfinished: {shortfall}. It has {snapshot.num_samples:,} samples in "
            f"{snapshot.num_batches:,} batches. Read those with partial=True, wait for its "
            "writers with wait_s=, or continue it with mode='a'."
        )
    return snapshot


class Snapshot(PartSet):
    """The parts of one cache, at fixed counts, and the order in which their samples read."""

    def __init__(
        self,
        found: Catalog,
        budget: int,
        parts: Sequence[Part] | None = None,
        on_pickle: Callable[[], None] | None = None,
    ) -> None:
        """`parts` are those to show, if not all. `on_pickle` sees to it that their rows are on disk."""
        super().__init__([Part(found.store, c) for c in found.commits] if parts is None else parts, budget)
        require_one_kind_of_index(self.parts)
        self.catalog, self.root, self._on_pickle = found, found.store.root, on_pickle
        self.additions = additions.added_to(self, found)
        self.added = {path: field for group in self.additions for path, field in group.fields.items()}
        self.tree_with_added = tree.grafted(self.tree, *(field.type.keys for field in self.added.values()))
        self.unsorted = any(commit.unsorted for commit in self.commits)
        self._unpickled = False
        self._added_orders: dict[int, Order] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        if self._on_pickle:
            self._on_pickle()
        return _unpickle, (self.catalog.store, self.context.budget.nbytes, self._pickled)

    @lazily
    def _pickled(self) -> bytes:
        """All but the store, whose secrets depend on who is pickling."""
        found = self.catalog
        return pickle.dumps((self.commits, found.commits, found.ledger, found.lists, found.additions))

    @lazily
    def table(self) -> NameTable | None:
        """The cache's names, if its index is of names."""
        found = self.catalog
        kind = next((c.named for c in (*self.commits, *found.commits) if c.named), found.ledger.index)
        if kind not in KINDS or kind == POSITIONS:
            return None
        parts = {commit.id: Part(found.store, commit) for commit in found.commits}
        parts |= {key: self._list(commit) for key, commit in found.lists.items()}
        for part in self.parts:  # the catalog may be newer than the parts that are shown
            if part.commit.num_names >= parts.get(part.commit.id, part).commit.num_names:
                parts[part.commit.id] = part
        in_order = sorted(parts.values(), key=lambda part: part.commit.precedence)
        return NameTable(kind, found.ledger.table, in_order, self.context.budget.nbytes // 4)

    @lazily
    def order(self) -> Order:
        if not (self._unpickled and self.indexed):
            return ordering.order_of(self, self.table)
        key = self.catalog.ledger.table, *((commit.mark(), commit.forgotten) for commit in self.commits)
        if (known := _last_order.get(key)) is None:
            found = ordering.order_of(self, self.table)
            _last_order.clear()
            known = _last_order[key] = found.rows, (found.index or Index(range(0))).positions
        return Order(known[0], Index(known[1], self.table))

    def order_of(self, path: str) -> Order:
        """That of a field's rows. Those that are not samples read as they were stored."""
        for number, group in enumerate(self.additions):
            if path in group.fields:
                if number not in self._added_orders:
                    self._added_orders[number] = group.order(self, self.order)
                return self._added_orders[number]
        return self.order if self.fields[path].type.scope == Scope.SAMPLE else Order(self.kept_rows(path))

    def counted_rows(self, path: str) -> Selection:
        """A field's stored rows, with repeats, but without those that are forgotten."""
        return next((group.parts for group in self.additions if path in group.fields), self).kept_rows(path)

    @property
    def num_samples(self) -> int:
        return len(self.order)

    @property
    def attrs(self) -> dict[str, Any]:
        return catalog.joined_attrs(self.commits)

    def listed(self) -> Iterator[Index]:
        """The newest list of names, in pages."""
        for listing in self.catalog.ledger.lists[-1:]:
            part = self._list(self.catalog.lists[listing.id])
            for _, positions in ordering.pages(PartSet([part], self.context), self.table):
                yield Index(positions, self.table)

    def shortfall(self) -> str | None:
        """What keeps the cache from being finished, if anything."""
        return finishing.shortfall(self.commits, self.catalog.ledger, lambda: self.order, self.listed)

    def _list(self, commit: Commit) -> Part:
        return Part(self.catalog.store.within(filenames.listing(commit.id)), commit)


class Subset:
    """All of a snapshot, or the samples at the positions `taken`."""

    def __init__(
        self, snapshot: Snapshot, taken: Selection | None = None, order: Order | None = None
    ) -> None:
        self.snapshot = snapshot
        self.taken = taken
        fields = snapshot.fields | snapshot.added
        self.per_sample = {path: field for path, field in fields.items() if field.type.scope == Scope.SAMPLE}
        self.fields = fields if taken is None else self.per_sample
        self.sample_tree = tree.prune(snapshot.tree_with_added, self.per_sample)
        self.tree = snapshot.tree_with_added if taken is None else self.sample_tree
        self._order = order
        self._orders: dict[int, Order] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A small share takes its order along, if that would otherwise take a pass over the whole index.
        small = self.taken is not None and len(self.taken) <= self.snapshot.num_stored // 16
        costly = small and (self._order is not None or "order" in vars(self.snapshot))
        order = self.order if costly and isinstance(self.order.rows, np.ndarray) else None
        return Subset, (self.snapshot, self.taken, order)

    @property
    def order(self) -> Order:
        if self._order is None:
            self._order = self._taken(self.snapshot.order)
        return self._order

    def order_of(self, path: str) -> Order:
        if path in self.per_sample and path not in self.snapshot.added:
            return self.order
        whole = self.snapshot.order_of(path)
        if self.taken is None or path not in self.per_sample:
            return whole
        if id(whole) not in self._orders:
            self._orders[id(whole)] = self.order if whole is self.snapshot.order else self._taken(whole)
        return self._orders[id(whole)]

    @property
    def num_samples(self) -> int:
        return len(self.order)

    @property
    def has_batches(self) -> bool:
        """Whether its samples still lie in the batches that brought them."""
        moved = (
            c.reordered or (c.forgotten.samples and not c.forgotten.batches) for c in self.snapshot.commits
        )
        return self.taken is None and not any(moved)

    def take(self, positions: Selection) -> "Subset":
        taken = positions if self.taken is None else compose(self.taken, positions)
        return Subset(self.snapshot, taken, None if self._order is None else self._order.take(positions))

    def _taken(self, order: Order) -> Order:
        return order if self.taken is None else order.take(self.taken)


def _unpickle(store: Store, budget: int, pickled: bytes) -> Snapshot:
    key = store.locate(""), vars(store).get("options"), budget, pickled
    for known, snapshot in _last_large[:]:
        if known == key:
            return snapshot
    commits, *records = pickle.loads(pickled)
    snapshot = Snapshot(Catalog(store, *records), budget, [Part(store, commit) for commit in commits])
    snapshot._unpickled = True
    if len(commits) >= _MANY_PARTS:
        _last_large[:] = [(key, snapshot)]
    return snapshot
