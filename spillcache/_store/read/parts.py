"""Reading parts as one: their fields joined rank after rank, in stored order."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spillcache._base.errors import SchemaError
from spillcache._base.selections import cuts
from spillcache._store.columns.reader import ColumnReader, ReadContext
from spillcache._store.columns.shard_reader import ColumnFiles, PartId, label
from spillcache._store.columns.writer import ColumnWriter
from spillcache._store.files.store import Store
from spillcache._store.format import field_types, names, tree
from spillcache._store.format.record import Commit, FieldType, Role, Scope
from spillcache._store.read.fields import FieldReader, segments_of


class Part(NamedTuple):
    store: Store
    commit: Commit
    live: dict[int, ColumnWriter] | None = (
        None  # its writer's columns by id, if they may hold rows of this commit
    )
    only: tuple[str, ...] | None = None  # the paths of the fields that count, if not all do

    def readers(self, context: ReadContext) -> dict[str | None, dict[Role, ColumnReader]]:
        """A reader for each column, by field and role."""
        commit, paths = self.commit, self.types()
        found: dict[str | None, dict[Role, ColumnReader]] = {None: {}}
        for path, role, _, directories, column in commit.places():
            if path is not None and path not in paths:
                continue
            files = ColumnFiles(
                self.store, PartId(commit.id, commit.rank, commit.generation), directories, label(path, role)
            )
            found.setdefault(path, {})[role] = ColumnReader(
                column, files, context, (self.live or {}).get(column.id)
            )
        return found

    def types(self) -> dict[str, FieldType]:
        kinds = {names.field_path(field.type.keys): field.type for field in self.commit.fields}
        return kinds if self.only is None else {path: kinds[path] for path in self.only if path in kinds}


class PartSet:
    """Parts read as one, rank after rank. They must agree on their fields."""

    def __init__(self, parts: Sequence[Part], budget: int | ReadContext) -> None:
        self.parts = parts
        remote = any(part.store.remote for part in parts)
        self.context = budget if isinstance(budget, ReadContext) else ReadContext(budget, remote=remote)
        self.sample_edges = [0, *itertools.accumulate(part.commit.num_samples for part in parts)]
        self.batch_edges = [0, *itertools.accumulate(part.commit.num_batches for part in parts)]
        self.commits = [part.commit for part in parts]
        self.num_stored = self.sample_edges[-1]  # samples, with repeats
        self.num_batches = self.batch_edges[-1]
        self.indexed = _agree_on_index(parts)
        self._readers = [part.readers(self.context) for part in parts]
        kinds = [part.types() for part in parts]
        self.tree = _joined_tree(parts, kinds)
        self.fields = {path: self._field(path, kinds) for _, path in tree.leaves(self.tree)}

    def _field(self, path: str, kinds: list[dict[str, FieldType]]) -> FieldReader:
        having = [(part, found[path]) for part, found in zip(self.parts, kinds, strict=True) if path in found]
        kind = having[0][1]
        for part, other in having[1:]:
            if not field_types.compatible(kind, other):
                raise _disagreement(
                    path, having[0][0], field_types.describe(kind), part, field_types.describe(other)
                )
            kind = field_types.join(kind, other)
        segments = []
        for part, found, readers in zip(self.parts, kinds, self._readers, strict=True):
            rows = {
                Scope.SAMPLE: part.commit.num_samples,
                Scope.BATCH: part.commit.num_batches,
                Scope.OWN: 0,
            }[kind.scope]
            if path not in found and rows and not kind.optional:
                raise _disagreement(path, having[0][0], "this field", part, "none")
            segments.append(segments_of(readers.get(path, {}) if path in found else None, rows))
        return FieldReader(path, kind, segments, self.context)

    def indices(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each stored sample's index, a page at a time, with the page's first row."""
        for first, part, readers in zip(self.sample_edges, self.parts, self._readers, strict=False):
            limit = part.commit.expected_samples
            for at, page in _pages(readers[None].get(Role.INDEX)):
                if page.min() < 0 or (limit is not None and page.max() >= limit):
                    raise readers[None][Role.INDEX].files.implausible()
                yield first + at, page

    def batch_rows(self, number: int) -> dict[str, range]:
        """The stored rows of each field that one batch brought."""
        at = bisect.bisect_right(self.batch_edges, number) - 1
        local, readers = number - self.batch_edges[at], self._readers[at]
        samples = _run(readers[None][Role.BATCHES], local, self.sample_edges[at], self.sample_edges[at + 1])
        found = {}
        for path, field in self.fields.items():
            if field.type.scope == Scope.OWN:
                found[path] = _run(
                    readers.get(path, {}).get(Role.ENDS), local, *field.part_edges[at : at + 2]
                )
            else:
                found[path] = samples if field.type.scope == Scope.SAMPLE else range(number, number + 1)
        return found

    def batch_sizes(self, batches: range, path: str | None = None) -> np.ndarray:
        """The samples in each of these consecutive batches, or the rows of a field of scope OWN."""
        sizes = np.zeros(len(batches), np.int64)
        for (first, stop), readers in zip(itertools.pairwise(self.batch_edges), self._readers, strict=True):
            a, b = max(batches.start, first), min(batches.stop, stop)
            reader = readers.get(path, {}).get(Role.BATCHES if path is None else Role.ENDS)
            if a < b and reader:
                ends = reader.take(range(max(a - first - 1, 0), b - first))
                sizes[a - batches.start : b - batches.start] = np.diff(ends, prepend=0)[a > first :]
                if sizes.min() < 0:
                    raise reader.files.implausible()
        return sizes


def _run(ends: ColumnReader | None, number: int, first: int, last: int) -> range:
    if ends is None:
        return range(first, first)
    start, stop = [0, *ends.take(range(max(number - 1, 0), number + 1)).tolist()][-2:]
    if not 0 <= start <= stop <= last - first:
        raise ends.files.implausible()
    return range(first + start, first + stop)


def _pages(reader: ColumnReader | None) -> Iterator[tuple[int, np.ndarray]]:
    if reader:
        for rows in cuts(range(reader.rows)):
            yield rows.start, reader.take(rows)


def _agree_on_index(parts: Sequence[Part]) -> bool:
    by_kind = {part.commit.index is not None: part for part in parts if part.commit.num_batches}
    if len(by_kind) > 1:
        raise _disagreement("index", by_kind[True], "an index", by_kind[False], "none")
    return True in by_kind


def _joined_tree(parts: Sequence[Part], kinds: list[dict[str, FieldType]]) -> tree.Tree:
    joined: tree.Tree = None
    for part, found in zip(parts, kinds, strict=True):
        try:
            own = part.commit.tree if part.only is None else tree.prune(part.commit.tree, found)
            joined = tree.union(joined, own)
        except tree.MismatchError as error:
            path = names.field_path(error.args[0] or tree.BARE)
            raise _disagreement(path, parts[0], "one structure", part, "another") from None
    return joined


def _disagreement(path: str, first: Part, has: str, second: Part, other: str) -> SchemaError:
    where = [f"rank {part.commit.rank} of {part.store.root}" for part in (first, second)]
    return SchemaError(
        f"the parts disagree on {path!r}: {where[0]} has {has}, and {where[1]} has {other}. "
        "Every part must be written with the same fields, dtypes and number of axes."
    )
