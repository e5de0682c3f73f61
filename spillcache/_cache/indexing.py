"""`Indexer`: a writer's index, from what the caller gives to what is stored beside other parts."""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from spillcache._base.errors import SchemaError, StaleCacheError, index_refusal
from spillcache._base.index import INTEGERS, POSITIONS, STRINGS, Index, as_index
from spillcache._base.selections import Selection, as_array, compact, compose
from spillcache._cache import listing, repeats
from spillcache._store.format.ledger import NO_INDEX
from spillcache._store.read import catalog, ordering
from spillcache._store.read.catalog import Catalog
from spillcache._store.read.parts import Part, PartSet
from spillcache._store.read.snapshot import Snapshot
from spillcache._store.write.commit import guard_root
from spillcache._store.write.index import Placed
from spillcache._store.write.ledger import with_run
from spillcache._store.write.schema import Batch, Schema
from spillcache._store.write.writer import PartWriter, Warden

_READING_NBYTES = 16_000_000
_ONE = {POSITIONS: "an integer position", STRINGS: "a string", INTEGERS: "an integer name"}


class Indexer(Warden):
    def __init__(self, writer: PartWriter, listed: Index | None) -> None:
        self._writer: PartWriter = weakref.proxy(writer)  # a cycle would keep a temporary cache's files
        self._claim, self._listed = writer.claim, listed
        self.places: Selection | None = None  # of the listed names, once the list is on record
        self._list_kind = None
        if listed is not None:
            stored = self._claim.clerk.ledger.index
            self._list_kind = STRINGS if listed.kind == STRINGS else INTEGERS
            if not len(listed) and stored in (STRINGS, INTEGERS):
                self._list_kind = stored
            if stored not in (None, self._list_kind):
                had = "no index" if stored == NO_INDEX else f"{_ONE[stored or '']} for each sample"
                raise SchemaError(
                    f"index: expected {had}, as {writer.folder.root} has, got names such as "
                    f"{listed.value(0) if len(listed) else ''!r:.200}. Give the same kind, or use another "
                    "path."
                )
        runs = None if writer.start.named else writer.start.runs
        self._seen = repeats.Seen(None if runs is None else max((max(r[0], r[-1]) for r in runs), default=-1))
        self._agreed: Schema | None = None
        self._later: Catalog | None = None

    def keys(self, value: object, what: str) -> tuple[np.ndarray, Index | None]:
        """A batch's `index=` as integers that tell its samples apart, and any names to store."""
        if isinstance(value, Placed):
            return np.array(value.positions, np.int64), None
        try:
            index = self.checked(value, what)
        except (TypeError, ValueError) as error:
            raise index_refusal(str(error)) from None
        if self._listed is not None:
            numbers = self._listed.find(index)
            if len(absent := np.flatnonzero(numbers < 0)):
                raise index_refusal(
                    f"{what}: expected names from the list that SpillCache was given, got "
                    f"{index.value(absent[0])!r:.200}. Add it to that list."
                )
            return numbers, None
        if self.kind in (STRINGS, INTEGERS) or (self.kind is None and index.kind == STRINGS):
            return index.digests(range(len(index)))[:, 0].copy(), index
        positions, limit = index.values(), self._writer.start.expected_samples
        if limit is not None and len(positions) and positions.max() >= limit:
            raise index_refusal(
                f"{what}: expected indices below num_samples={limit}, got {positions.max()}. "
                "Correct the index, or num_samples."
            )
        return positions, None

    @property
    def kind(self) -> str | None:
        """That of the cache's index, if it has been settled."""
        found = self._list_kind or self._claim.clerk.ledger.index
        return None if found == NO_INDEX else found

    def checked(self, value: object, what: str) -> Index:
        """Positions or names that a caller gave, which must be of the cache's kind."""
        if self._listed and _same_objects(value, self._listed):  # this saves hashing them again
            return self._listed
        index, kind = as_index(value, what), self.kind
        if not len(index):
            return as_index([""], what).take(range(0)) if kind == STRINGS else index
        if kind and (kind == STRINGS) != (index.kind == STRINGS):
            raise TypeError(f"{what}: expected {_ONE[kind]} for each sample, got {index.value(0)!r:.200}.")
        if kind in (None, POSITIONS) and index.kind != STRINGS and (least := index.values().min()) < 0:
            raise ValueError(
                f"{what}: expected indices of 0 or more, got {least}. Pass positions in the data set, or "
                "strings, or list other ids with SpillCache(index=)."
            )
        return index

    def begin(self) -> None:
        claim = self._claim
        if not self._writer.temporary:
            claim.confirm()
        if claim.start.rank is None:  # also if it closes with no batch
            claim.clerk.change(lambda now: with_run(now, claim.start, None, claim.store.root))
        if self._listed is not None and self._list_kind:
            before = claim.clerk.ledger.lists[-1:]
            self.places = listing.record(claim, self._listed, self._list_kind)
            if before != claim.clerk.ledger.lists[-1:] and not claim.start.at_root:
                guard_root(claim.store)

    def admit(self, batch: Batch, first_row: int, pending: Callable[[], Part]) -> Selection | None:
        schema, writer, values = batch.after.schema, self._writer, batch.index
        settled = schema is self._agreed
        if not settled:
            kind = (
                NO_INDEX if values is None else self.kind or (batch.names.kind if batch.names else POSITIONS)
            )
            agree = functools.partial(self._claim.clerk.agree_on, writer.start, kind, batch.after)
            agree(publish=False)
        if values is not None:
            if self._listed is not None and not (writer.begun or self._claim.replacing):
                writer.begin()
            values = values if self.places is None else as_array(compose(self.places, values))
            self._refuse_other_values(batch, values, first_row, pending)
        if not settled:
            writer.begin()
            agree(publish=True)
            if not (self._agreed or writer.start.at_root):
                guard_root(self._claim.store)
            if kind in (STRINGS, INTEGERS):
                writer.amend(named=kind, table_size=self._claim.clerk.ledger.table_size)
            self._agreed = schema if batch.after.num_samples else None
        return values

    def catalog(self) -> Catalog:
        """One that has every name that this writer's index may point to."""
        claim, now = self._claim, self._claim.clerk.ledger
        if claim.start.rank is None and not now.table:
            return Catalog(claim.store, (), dataclasses.replace(now, additions={}))
        if claim.start.rank is not None and (now.table, now.lists) == (
            claim.found.ledger.table,
            claim.found.ledger.lists,
        ):
            return claim.found
        if self._later is None or self._later.ledger.number < now.number:
            self._later = catalog.read(claim.store)
        if self._later.ledger.id != now.id:
            raise StaleCacheError(f"the cache at {claim.store.root} was replaced or removed. Open it again.")
        return self._later

    def _refuse_other_values(
        self, batch: Batch, keys: np.ndarray, first_row: int, pending: Callable[[], Part]
    ) -> None:
        earlier, later = self._seen.repeats(keys, first_row, functools.partial(self._keys_from, batch.names))
        if not len(later):
            return
        snapshot = Snapshot(Catalog(self._claim.store), _READING_NBYTES, [pending()])
        if found := repeats.difference(snapshot, earlier, later):
            path, row, how = found
            assert batch.index is not None
            given = batch.names or (self._listed.take(batch.index) if self._listed else Index(batch.index))
            raise index_refusal(
                f"batch {batch.after.num_batches - 1}, field {path!r}: expected the repeat of index "
                f"{given.value(row - first_row)!r:.200} to be the same sample again, got other values: "
                f"{how}. Give each sample an index of its own, or leave out those that are stored, with "
                "cache.pending."
            )

    def _keys_from(self, names: Index | None, first: int) -> Iterator[np.ndarray]:
        part, table = self._writer.part()._replace(only=()), None
        if part.commit.num_names or names is not None:
            table = Snapshot(self.catalog(), _READING_NBYTES, [part]).table
        for rows, positions in ordering.pages(PartSet([part], _READING_NBYTES), table):
            positions = positions[max(first - int(rows[0]), 0) :]
            yield positions if table is None or names is None else table.digests(compact(positions))[:, 0]


def _same_objects(value: object, listed: Index) -> bool:
    return (
        isinstance(value, list)
        and len(value) == len(listed)
        and all(map(operator.is_, value, listed.values()))
    )
