"""A lazy array as part of a batch: read in order, a block at a time, while the batch is being stored."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spillcache._base.budget import Budget
from spillcache._base.ragged import row_sizes
from spillcache._base.selections import Box, Selection, cuts
from spillcache._batch import lists
from spillcache._batch.arrays import UnsuitableError, dtype_name
from spillcache._batch.leaves import Stream
from spillcache._compute import iteration, tiling
from spillcache._compute.evaluation import evaluate
from spillcache._compute.source import Request, Source
from spillcache._format import dtypes
from spillcache._ragged.source import Ragged
from spillcache._sources.stored import FieldSource
from spillcache._views.array import Array

_TRIAL_ROWS = 256


def stream(room: int, array: Array) -> Stream:
    """The array, to be read in at most `room` bytes, or in its view's budget if that is less."""
    source = array._source
    rows = source.shape[0]
    if isinstance(source, Ragged):
        shapes = (source.layout(page).shapes for page in cuts(range(rows)))
        sample = row_sizes(source.layout(range(min(rows, _TRIAL_ROWS))).shapes)
        size = int(sample.sum()) * rows // max(len(sample), 1)
        name, blocks = dtype_name(source.row_dtype), _values(source, room)
        return Stream(name, size, blocks, shapes, source.row_ndim, source.optional)
    if source.dtype.kind in "USOT":
        return _texts(source, room)
    return Stream(dtype_name(source.dtype), math.prod(source.shape), _blocks(source, room))


def _blocks(source: Source, room: int) -> Iterator[np.ndarray]:
    """Tiles are quickest. Windows of rows suit strings, and rows that were stored in another order."""
    within = _Within(source, room)
    row_nbytes = math.prod(source.shape[1:]) * source.dtype.itemsize
    scattered = any(locality.scattered for locality in source.localities)
    if source.dtype == object or (scattered and row_nbytes <= iteration.window_nbytes([within])):
        yield from (block for (block,) in iteration.windows([within]))
    else:
        yield from tiling.in_order([within], np.asarray)


def _values(source: Ragged, room: int) -> Iterator[np.ndarray]:
    """Many rows at a time, and in tiles any that is too large."""
    within = _Within(source.loadable, room)
    most = iteration.window_nbytes([within])
    for window in iteration.plan([within]):
        yield from _fitted_values(source, window, most, room)


def _fitted_values(source: Ragged, rows: Selection, most: int, room: int) -> Iterator[np.ndarray]:
    if source.layout(rows).nbytes.sum() <= 2 * most:
        yield evaluate([Request(source, (rows,))])[0].values
    elif len(rows) > 1:
        for half in cuts(rows, -(-len(rows) // 2)):
            yield from _fitted_values(source, half, most, room)
    elif row := source.lazy_row(int(rows[0])):
        yield from _blocks(row, room)


def _texts(source: Source, room: int) -> Stream:
    """Strings are read more than once, since their lengths are stored before their bytes."""
    if len(source.shape) > 2:
        raise UnsuitableError("a string, or a row of them, for each sample", f"shape {source.shape}")

    def rows() -> Iterator[Any]:
        return itertools.chain.from_iterable(block.tolist() for block in _blocks(source, room))

    if isinstance(source, FieldSource):
        dtype, optional = source.field.dtype_name, source.field.type.optional
    else:  # only its values can say what an expression holds
        kinds = set(map(_kind, rows()))
        optional = "NoneType" in kinds
        dtype, *others = sorted(kinds - {"NoneType"}) or ["str"]
        if others or dtype not in dtypes.TEXT:
            raise UnsuitableError("numbers, or strings of one kind", f"objects: {', '.join(sorted(kinds))}")
    return Stream(dtype, room, lists.text_pieces(rows()), lists.text_shapes(rows()), 1, optional)


def _kind(row: Any) -> str:
    if isinstance(row, list) and all(isinstance(entry, str) for entry in row):
        return "str_list"
    return lists.text_dtype([type(row)]) or type(row).__name__


class _Within(Source):
    """The same values under a smaller budget."""

    fresh = False

    def __init__(self, source: Source, nbytes: int) -> None:
        self._derive([source], [source])
        self.shape, self.dtype, self.whole, self._axes = source.shape, source.dtype, source.whole, source.axes
        self.budget = Budget(min(nbytes, source.budget.nbytes), source.budget.threads)

    def needs(self, box: Box) -> Sequence[Request]:
        return [Request(self.inputs[0], box)]

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        return inputs[0]
