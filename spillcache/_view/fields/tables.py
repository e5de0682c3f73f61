"""Tables that are made from others: exploded into tokens, concatenated, or without an index."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from spillcache._base import checks
from spillcache._base import index as indices
from spillcache._base.index import Index
from spillcache._base.selections import Box, Selection, compact
from spillcache._lazy import operations
from spillcache._lazy.graph.alignment import Origin
from spillcache._lazy.graph.offsets import RUN_OVERHEAD_NBYTES
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.selecting import Repeated
from spillcache._lazy.nodes.shaping import Moved
from spillcache._lazy.ragged.agreement import require_same_rows
from spillcache._lazy.ragged.rows import RepeatedRows, TakenRows, as_ragged
from spillcache._lazy.ragged.rowwise import Emptied
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.format import field_types
from spillcache._view.fields.table import Given, OwnSamples, Table
from spillcache._view.fields.types import as_field, widest

SAMPLE, POSITION = "_sample", "_position"


def located(table: Table, wanted: Index) -> Selection:
    """The positions of the samples that have these indices."""
    if table.index is None:
        raise ValueError(
            "loc needs an index, and these samples were appended without one. Use take(positions)."
        )
    positions = table.index.find(wanted)
    if len(absent := np.flatnonzero(positions < 0)):
        shown = checks.listed(wanted.take(absent[:8]).values().tolist()) + " and more" * (len(absent) > 8)
        raise KeyError(f"{len(absent):,} of these indices are not here: {shown}")
    return compact(positions)


def exploded(table: Table, paths: Sequence[str]) -> Table:
    """One sample for each token of the fields at `paths`. The other fields repeat."""
    sources = {path: table.source(path) for path in paths}
    flat = [path for path, source in sources.items() if source.ndim < 2]
    if flat or not paths:
        raise ValueError(
            f"explode needs fields with a row of tokens for each sample, got {checks.listed(flat)}"
        )
    if taken := [path for path in (SAMPLE, POSITION) if path in table.types]:
        raise ValueError(
            f"explode adds {taken[0]!r}, and the view has such a field. Leave it out with select."
        )
    rows = [as_ragged(source) for source in sources.values()]
    if any(each.optional for each in rows):  # a missing row has no tokens, so its siblings may have none
        rows = [Emptied(each, 1) for each in rows]
    require_same_rows(rows, [0], f"explode of {checks.listed(paths)}")
    first = sources[paths[0]]
    samples, fields = _Places(first, 0), {}
    for path, kind in table.per_sample.items():
        source = table.source(path)
        if path in sources:
            fields[path] = as_field(kind.keys, operations.joined(source))
        elif isinstance(source, Ragged):
            fields[path] = Given(RepeatedRows(source, samples), kind)
        else:
            fields[path] = Given(Repeated(source, samples), kind)
    tokens = Table(table.subset, table.sample_tree, fields, OwnSamples(samples.shape[0], None))
    return tokens.with_fields([as_field((SAMPLE,), samples), as_field((POSITION,), _Places(first, 1))])


def concatenated(tables: Sequence[Table]) -> Table:
    """The per-sample fields of several tables, end to end. It has an index if they all do."""
    first, fields = tables[0], {}
    for number, table in enumerate(tables):
        if odd := sorted(set(first.per_sample) ^ set(table.per_sample)):
            raise ValueError(
                f"concatenate needs views with the same fields, and {checks.listed(odd)} "
                f"are in only one of views 0 and {number}. Choose the common ones with select."
            )
    for path, kind in first.per_sample.items():
        kinds, sources = [table.types[path] for table in tables], [table.source(path) for table in tables]
        if not all(field_types.compatible(kind, each) for each in kinds):  # they may still read alike
            kind, kinds = widest(kind), list(map(widest, kinds))
        if other := next((each for each in kinds if not field_types.compatible(kind, each)), None):
            raise ValueError(
                f"field {path!r}: expected {field_types.describe(kind)} in every view, got "
                f"{field_types.describe(other)}. Convert it with assign."
            )
        if len({source.shape[1:] for source in sources}) > 1:
            sources = list(map(as_ragged, sources))
        optional = any(each.optional for each in kinds)
        kind = dataclasses.replace(functools.reduce(field_types.join, kinds), optional=optional)
        fields[path] = Given(operations.concatenated(sources, 0), kind)
    index = indices.concatenated([table.index for table in tables])
    count = sum(table.num_samples for table in tables)
    return Table(first.subset, first.sample_tree or {}, fields, OwnSamples(count, index))


def without_index(table: Table) -> Table:
    """The per-sample fields, as rows that say nothing of which samples they are."""
    fields = {
        path: Given(with_origin(table.source(path), None), kind) for path, kind in table.per_sample.items()
    }
    return Table(table.subset, table.sample_tree or {}, fields, OwnSamples(table.num_samples, None))


def with_origin(source: Source, origin: Origin | None) -> Source:
    """A source's values, as those of other samples."""
    return _OtherRows(source, origin) if isinstance(source, Ragged) else _OtherArray(source, origin)


class _OtherArray(Moved):
    def __init__(self, source: Source, origin: Origin | None) -> None:
        super().__init__(source, range(len(source.shape)))
        self.origin = origin


class _OtherRows(TakenRows):
    def __init__(self, ragged: Ragged, origin: Origin | None) -> None:
        super().__init__(ragged, range(ragged.shape[0]))
        self.origin = origin


class _Places(Source):
    """For each token of a source: its sample (`which` is 0), or its position there (1)."""

    dtype = np.dtype(np.int64)

    def __init__(self, source: Source, which: int) -> None:
        self._offsets = source.offsets
        self.shape, self._which = (self._offsets.total,), which
        self.budget, self._source = source.budget, source  # which the offsets need alive
        if source.row_axis == 0:
            self.localities = operations.joined(source).localities

    def work_nbytes(self, box: Box, given: float) -> float:
        return RUN_OVERHEAD_NBYTES * len(box[0])

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        return self._offsets.find(box[0])[self._which]
