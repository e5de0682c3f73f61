"""Reading parts as one: their fields joined rank after rank, in stored order."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spillcache._base.errors import SchemaError
from spillcache._base.lazily import lazily
from spillcache._base.selections import Selection, as_array, as_key, by_part, compose, shifted
from spillcache._store.columns.reader import ColumnReader, ReadContext
from spillcache._store.columns.shard_reader import ColumnFiles, PartId, label
from spillcache._store.columns.writer import ColumnWriter
from spillcache._store.files.store import Readable
from spillcache._store.format import field_types, tree
from spillcache._store.format.record import Commit, FieldType, Forgotten, Role, Scope
from spillcache._store.read.fields import FieldReader, segments_of


class Part(NamedTuple):
    store: Readable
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
                self.store, PartId(commit.id, commit.slot, commit.generation), directories, label(path, role)
            )
            found.setdefault(path, {})[role] = ColumnReader(
                column, files, context, (self.live or {}).get(column.id)
            )
        return found

    def remembering(self) -> "Part":
        """With the rows that were forgotten."""
        return self._replace(commit=dataclasses.replace(self.commit, forgotten=Forgotten()))

    def types(self) -> dict[str, FieldType]:
        kinds = {tree.field_path(field.type.keys): field.type for field in self.commit.fields}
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
        self.num_batches = sum(commit.num_kept_batches for commit in self.commits)
        self.indexed = any(commit.indexed for commit in self.commits if commit.num_batches)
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

    def own_column(self, part: int, role: Role) -> ColumnReader:
        return self._readers[part][None][role]

    def kept_samples(self) -> Selection:
        """The stored rows that are not forgotten."""
        return _joined(self._kept(self.sample_edges, lambda commit: commit.forgotten.samples))

    def kept_rows(self, path: str) -> Selection:
        """The same for a field. Rows that are not samples go with their batches."""
        if self.fields[path].type.scope == Scope.SAMPLE:
            return self.kept_samples()
        if self.fields[path].type.scope == Scope.BATCH:
            return self._kept_batches
        if self.num_batches == self.batch_edges[-1]:
            return range(self.fields[path].rows)
        spans = self._kept(self.batch_edges, lambda commit: commit.forgotten.batches)
        return _joined(
            range(self._rows(span[0])[path].start, self._rows(span[-1])[path].stop) for span in spans
        )

    def samples_in(self, part: int, batches: int) -> int:
        """How many samples a part's first batches have."""
        commit = self.commits[part]
        if batches == commit.num_batches:
            return commit.num_samples
        return _run(self.own_column(part, Role.BATCHES), batches - 1, 0, commit.num_samples).stop

    def batch_rows(self, number: int) -> dict[str, range]:
        """The stored rows of each field that one batch brought."""
        return self._rows(int(self._kept_batches[number]))

    def batch_sizes(self, batches: range, path: str | None = None) -> np.ndarray:
        """The samples in each of these consecutive batches, or the rows of a field of scope OWN."""
        sizes = np.zeros(len(batches), np.int64)
        for number, own, places in by_part(compose(self._kept_batches, batches), self.batch_edges):
            if reader := self._readers[number].get(path, {}).get(Role.BATCHES if path is None else Role.ENDS):
                ends = reader.take(range(max(own[0] - 1, 0), own[-1] + 1))
                sizes[as_key(places)] = np.diff(ends, prepend=0)[int(own[0] > 0) :][
                    as_key(shifted(own, -own[0]))
                ]
                if sizes.min() < 0:
                    raise reader.files.implausible()
        return sizes

    def batch_of(self, rows: np.ndarray) -> np.ndarray:
        """The number of the batch that brought each of these stored samples, or -1 if that is forgotten."""
        starts, stops = self._batch_bounds
        numbers = stops.searchsorted(rows, "right")
        return np.where(np.append(starts, self.num_stored)[numbers] <= rows, numbers, -1)

    @lazily
    def _batch_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        stops = np.zeros(self.num_batches, np.int64)
        for number, own, places in by_part(self._kept_batches, self.batch_edges):
            stops[as_key(places)] = (
                self.own_column(number, Role.BATCHES).take(own) + self.sample_edges[number]
            )
        return stops - self.batch_sizes(range(self.num_batches)), stops

    @lazily
    def _kept_batches(self) -> Selection:
        return _joined(self._kept(self.batch_edges, lambda commit: commit.forgotten.batches))

    def _kept(self, edges: Sequence[int], forgotten: Callable[[Commit], Sequence[range]]) -> Iterator[range]:
        for commit, (first, stop) in zip(self.commits, itertools.pairwise(edges), strict=True):
            yield from (range(first + a.start, first + a.stop) for a in kept(stop - first, forgotten(commit)))

    def _rows(self, number: int) -> dict[str, range]:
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


def kept(count: int, forgotten: Sequence[range]) -> list[range]:
    """The spans of `count` rows that lie between those that are forgotten."""
    edges = [0, *(min(edge, count) for span in forgotten for edge in (span.start, span.stop)), count]
    return [range(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]


def _joined(spans: Iterable[range]) -> Selection:
    spans = list(filter(None, spans))
    if all(a.stop == b.start for a, b in itertools.pairwise(spans)):
        return range(spans[0].start, spans[-1].stop) if spans else range(0)
    return np.concatenate(list(map(as_array, spans)))


def _run(ends: ColumnReader | None, number: int, first: int, last: int) -> range:
    if ends is None:
        return range(first, first)
    start, stop = [0, *ends.take(range(max(number - 1, 0), number + 1)).tolist()][-2:]
    if not 0 <= start <= stop <= last - first:
        raise ends.files.implausible()
    return range(first + start, first + stop)


def require_one_kind_of_index(parts: Sequence[Part]) -> None:
    kinds = {p.commit.named or p.commit.indexed: p for p in parts if p.commit.num_batches}
    if len(kinds) > 1:
        (one, first), (other, second), *_ = kinds.items()
        said = {True: "an index of positions", False: "none"}
        has = [f"an index of {kind}" if isinstance(kind, str) else said[kind] for kind in (one, other)]
        raise _disagreement("index", first, has[0], second, has[1])


def _joined_tree(parts: Sequence[Part], kinds: list[dict[str, FieldType]]) -> tree.Tree:
    joined: tree.Tree = None
    for part, found in zip(parts, kinds, strict=True):
        try:
            own = part.commit.tree if part.only is None else tree.prune(part.commit.tree, found)
            joined = tree.union(joined, own)
        except tree.MismatchError as error:
            path = tree.field_path(error.args[0] or tree.BARE)
            raise _disagreement(path, parts[0], "one structure", part, "another") from None
    return joined


def _disagreement(path: str, first: Part, has: str, second: Part, other: str) -> SchemaError:
    where = [f"{part.commit.label} of {part.store.root}" for part in (first, second)]
    return SchemaError(
        f"the parts disagree on {path!r}: {where[0]} has {has}, and {where[1]} has {other}. "
        "Every part must be written with the same fields, dtypes and number of axes."
    )
