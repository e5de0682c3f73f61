"""What a view is of: parts at fixed counts, and perhaps a choice of their samples."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from spillcache._base.errors import CorruptCacheError
from spillcache._base.order import Order, as_stored, by_index
from spillcache._base.selections import Selection, as_array, compose
from spillcache._store.files.store import Store
from spillcache._store.format import names, record_file, tree
from spillcache._store.format.record import Scope
from spillcache._store.read import additions, catalog
from spillcache._store.read.parts import Part, PartSet

_MAX_SPANS = 8  # in a message


class Snapshot(PartSet):
    """The parts of one cache, at fixed counts, and the order in which their samples read."""

    def __init__(
        self,
        parts: Sequence[Part],
        budget: int,
        on_pickle: Callable[[], None] | None = None,
        added: Sequence[Part] = (),
    ) -> None:
        """`on_pickle` sees to it that a writer's rows are on disk, or raises."""
        super().__init__(parts, budget)
        self._store = parts[0].store
        self.root = self._store.root
        self._on_pickle = on_pickle
        self.additions = added
        self.added = {
            path: field for part in added for path, field in PartSet([part], self.context).fields.items()
        }
        for path, field in self.added.items():
            field.type = dataclasses.replace(field.type, keys=tuple(path.split("/")))  # it is stored as one
        self.tree_with_added = tree.grafted(self.tree, *(field.type.keys for field in self.added.values()))
        self.unsorted = any(commit.unsorted for commit in self.commits)
        self._order: Order | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._on_pickle:
            self._on_pickle()
        commits = [*self.commits, *(part.commit for part in self.additions)]
        records = zlib.compress(b"".join(map(record_file.pack, commits)))
        added = {part.commit.id: part.only for part in self.additions}
        return _unpickle, (self._store, records, self.context.budget.nbytes, added)

    @property
    def order(self) -> Order:
        if self._order is None:
            count = self.num_stored
            ordered = as_stored if self.unsorted else by_index
            self._order = ordered(self.indices, count) if self.indexed else Order(range(count))
        return self._order

    @functools.cached_property
    def added_order(self) -> Order:
        """Added fields have one row for each sample, in the order in which the samples are stored."""
        order = self.order.without_repeats(self.num_stored)
        for part in self.additions:
            if part.commit.num_samples != len(order.rows):
                raise CorruptCacheError(
                    f"{part.store.locate(names.record(0))} is damaged: it has {part.commit.num_samples:,} "
                    f"samples, and the cache has {len(order.rows):,}. Restore it from a copy."
                )
        return order

    @property
    def num_samples(self) -> int:
        return len(self.order.rows)

    @property
    def attrs(self) -> dict[str, Any]:
        return catalog.joined_attrs(self.commits)

    def shortfall(self) -> str | None:
        """What keeps the cache from being finished, if anything."""
        expected = next((c.expected_samples for c in self.commits if c.expected_samples is not None), None)
        index, count = self.order.index, self.num_samples
        if index is not None and count == expected:
            return None
        latest = max(self.commits, key=lambda commit: commit.generation)
        absent = sorted(set(range(latest.world_size)) - {commit.rank for commit in self.commits})
        reasons = []
        if absent:
            reasons.append(f"nothing came from {_ranks(absent)}")
        for paused, what in ((False, "did not close"), (True, "stopped early, at max_batches")):
            if ranks := [c.rank for c in self.commits if not c.closed and c.paused == paused]:
                reasons.append(f"{_ranks(ranks) if latest.world_size > 1 else 'its writer'} {what}")
        if expected is not None and index is not None:
            reasons.append(
                f"{expected - count:,} of {expected:,} samples are missing: {_gaps(index.positions, expected)}"
            )
        elif expected is not None and count < expected:
            reasons.append(f"only {count:,} of {expected:,} samples are stored")
        return "; ".join(reasons) or None


class Subset:
    """All of a snapshot, or the samples at the positions `taken`."""

    def __init__(self, snapshot: Snapshot, taken: Selection | None = None) -> None:
        self.snapshot = snapshot
        self.taken = taken
        fields = snapshot.fields | snapshot.added
        self.per_sample = {path: field for path, field in fields.items() if field.type.scope == Scope.SAMPLE}
        self.fields = fields if taken is None else self.per_sample
        self.sample_tree = tree.prune(snapshot.tree_with_added, self.per_sample)
        self.tree = snapshot.tree_with_added if taken is None else self.sample_tree
        self._order: Order | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Subset, (self.snapshot, self.taken)

    @property
    def order(self) -> Order:
        if self._order is None:
            self._order = self.snapshot.order if self.taken is None else self.snapshot.order.take(self.taken)
        return self._order

    def order_of(self, path: str) -> Order:
        """That of a per-sample field's rows."""
        return self._added_order if path in self.snapshot.added else self.order

    @functools.cached_property
    def _added_order(self) -> Order:
        order = self.snapshot.added_order
        if order is self.snapshot.order:
            return self.order
        return order if self.taken is None else order.take(self.taken)

    @property
    def num_samples(self) -> int:
        return len(self.order.rows)

    @property
    def has_batches(self) -> bool:
        """Whether its samples still lie in the batches that brought them."""
        return self.taken is None and not any(commit.reordered for commit in self.snapshot.commits)

    def take(self, positions: Selection) -> "Subset":
        return Subset(self.snapshot, positions if self.taken is None else compose(self.taken, positions))


def _unpickle(store: Store, records: bytes, budget: int, paths: dict[str, tuple[str, ...]]) -> Snapshot:
    commits = list(map(record_file.parse, zlib.decompress(records).splitlines(keepends=True)))
    added = [additions.part_of(store, commit, paths[commit.id]) for commit in commits if commit.id in paths]
    return Snapshot(
        [Part(store, commit) for commit in commits if commit.id not in paths], budget, added=added
    )


def _ranks(ranks: list[int]) -> str:
    runs = (list(run) for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    return f"rank{'s' * (len(ranks) > 1)} {_spans((run[0][1], run[-1][1]) for run in runs)}"


def _gaps(index: Selection, count: int) -> str:
    edges = np.concatenate([[-1], as_array(index), [count]])
    gaps = np.flatnonzero(np.diff(edges) > 1)
    return _spans((edges[gap] + 1, edges[gap + 1] - 1) for gap in gaps)


def _spans(spans: Iterable[tuple[int, int]]) -> str:
    shown = [f"{a}" if a == b else f"{a} to {b}" for a, b in itertools.islice(spans, _MAX_SPANS + 1)]
    return ", ".join(shown[:_MAX_SPANS]) + " and more" * (len(shown) > _MAX_SPANS)
