"""Tables that are made from others: with more fields, exploded into tokens, or concatenated."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from spillcache._base import checks, dtypes
from spillcache._base.selections import Box, Selection, as_array, ascending, compact
from spillcache._lazy import operations
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.boxes import RUN_OVERHEAD_NBYTES
from spillcache._lazy.graph.offsets import Offsets
from spillcache._lazy.graph.source import Source, walk
from spillcache._lazy.nodes.constants import Constant
from spillcache._lazy.nodes.selecting import Repeated
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.agreement import require_same_rows
from spillcache._lazy.ragged.rows import RepeatedRows, as_ragged
from spillcache._lazy.ragged.rowwise import Emptied
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.format import field_types, names
from spillcache._store.format.names import Keys
from spillcache._store.format.record import FieldType, Scope
from spillcache._view.fields.table import Given, Samples, Table
from spillcache._view.fields.text import TextSource

SAMPLE, POSITION = "_sample", "_position"
_TRIAL_ROWS = 256


def given(table: Table, keys: Keys, source: Source, *, within_cache: bool = False) -> Given:
    """A source as a per-sample field of the table, which it is checked against."""
    path = names.field_path(keys)
    if source.shape[0] != table.num_samples:
        raise ValueError(
            f"field {path!r}: expected a row for each of the {table.num_samples:,} samples, got "
            f"{source.shape[0]:,}. For a value for each token, use regroup."
        )
    if problem := alignment.mismatch([table.origin, source.origin], within_cache=within_cache):
        raise ValueError(f"field {path!r}: {problem}")
    return Given(source, type_of(keys, source))


def located(table: Table, indices: np.ndarray) -> Selection:
    """The positions of the samples that have these indices."""
    if table.index is None:
        raise ValueError(
            "loc needs an index, and these samples were appended without one. Use take(positions)."
        )
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(
            f"loc needs a list of indices, got {indices.dtype} {indices.shape}. For a mask, use take."
        )
    known, positions = map(as_array, ascending(table.index))
    places = np.searchsorted(known, indices.astype(np.int64))
    if len(absent := indices[(places == len(known)) | (np.append(known, 0)[places] != indices)]):
        raise KeyError(f"{len(absent):,} of these indices are not here: {checks.listed(absent.tolist(), 8)}")
    return compact(positions[places])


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
    samples, positions = _Places(first, 0), _Places(first, 1)
    fields = {SAMPLE: samples, POSITION: positions}
    found = {path: Given(source, type_of((path,), source)) for path, source in fields.items()}
    repeated = {}
    for path, kind in table.per_sample.items():
        source = table.source(path)
        if path in sources:
            repeated[path] = Given(tokens := operations.joined(source), type_of(kind.keys, tokens))
        else:
            repeated[path] = Given(
                RepeatedRows(source, samples) if isinstance(source, Ragged) else Repeated(source, samples),
                kind,
            )
    return Table(table.subset, table.sample_tree, repeated, Samples(samples.shape[0], None)).with_fields(
        found.values()
    )


def concatenated(tables: Sequence[Table]) -> Table:
    """The per-sample fields of several tables, end to end. It has an index if they all do, and share none."""
    first, fields = tables[0], {}
    for number, table in enumerate(tables):
        if odd := sorted(set(first.per_sample) ^ set(table.per_sample)):
            raise ValueError(
                f"concatenate needs views with the same fields, and {checks.listed(odd)} "
                f"are in only one of views 0 and {number}. Choose the common ones with select."
            )
    for path, kind in first.per_sample.items():
        kinds, sources = [table.types[path] for table in tables], [table.source(path) for table in tables]
        if other := next((each for each in kinds if not field_types.compatible(kind, each)), None):
            raise ValueError(
                f"field {path!r}: expected {field_types.describe(kind)} in every view, got "
                f"{field_types.describe(other)}. Convert it with assign."
            )
        if len({source.shape[1:] for source in sources}) > 1:
            sources = list(map(as_ragged, sources))
        source = operations.concatenated(sources, 0)
        optional = any(each.optional for each in kinds)
        fields[path] = Given(
            source, dataclasses.replace(functools.reduce(field_types.join, kinds), optional=optional)
        )
    indices = [as_array(table.index) for table in tables if table.index is not None]
    index = np.concatenate(indices) if len(indices) == len(tables) else None
    if index is not None and len(np.unique(index)) < len(index):
        index = None
    count = sum(table.num_samples for table in tables)
    return Table(
        first.subset,
        first.sample_tree or {},
        fields,
        Samples(count, None if index is None else compact(index)),
    )


class _Places(Source):
    """For each token of a source: its sample (`which` is 0), or its position there (1)."""

    dtype = np.dtype(np.int64)

    def __init__(self, source: Source, which: int) -> None:
        self._offsets = source.offsets if isinstance(source, Ragged) else Offsets(*source.shape[:2])
        self.shape, self._which = (self._offsets.total,), which
        self.budget, self._source = source.budget, source  # which the offsets need alive

    def work_nbytes(self, box: Box, given: float) -> float:
        return RUN_OVERHEAD_NBYTES * len(box[0])

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        return self._offsets.find(box[0])[self._which]


def type_of(keys: Keys, source: Source) -> FieldType:
    dtype, shape, optional = source.row_dtype, source.shape[1:], False
    if isinstance(source, Ragged):
        name, ndim, row_shape, optional = dtype.name, source.row_ndim, None, source.optional
    elif dtype.kind == "O" and not shape:
        count = source.shape[0] if isinstance(source, Constant) else min(source.shape[0], _TRIAL_ROWS)
        trial = tiling.load(source, (range(count),))
        optional = any(value is None for value in trial) or any(
            isinstance(each, TextSource) and each.field.type.optional for each in walk([source])
        )
        value = next((value for value in trial if value is not None), "")
        name = next(
            (name for name, kind in _TEXT_TYPES.items() if isinstance(value, kind)),
            type(value).__name__ + " objects",
        )
        ndim, row_shape = 1, None
    else:
        name, ndim, row_shape = dtype.name, len(shape), shape
    if name not in (*dtypes.NUMBERS, *dtypes.TEXT):
        raise TypeError(
            f"field {names.field_path(keys)!r}: expected numbers, or a string for each sample, got {name} "
            f"with shape {source.shape}. Convert it with astype or map."
        )
    return FieldType(keys, Scope.SAMPLE, name, ndim, row_shape, optional)


_TEXT_TYPES = {"str": str, "bytes": bytes, "str_list": list}
