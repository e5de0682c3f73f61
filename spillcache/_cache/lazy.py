"""A lazy array as part of a batch: read in order, a block at a time, while the batch is being stored."""

import io
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from spillcache._base import dtypes
from spillcache._base.budget import Budget
from spillcache._base.ragged import row_sizes
from spillcache._base.selections import Box, Selection, cuts, fitted
from spillcache._batch import lists
from spillcache._batch.arrays import UnsuitableError, dtype_name
from spillcache._batch.leaves import Stream
from spillcache._lazy.array.arrays import Array
from spillcache._lazy.graph.evaluation import evaluate
from spillcache._lazy.graph.source import Request, Source
from spillcache._lazy.passes import iteration
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.files.temporary import TemporaryFolder
from spillcache._view.fields.stored import FieldSource

_TRIAL_ROWS = 256
_SCRATCH = "strings"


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
    return iteration.values(_Within(source, room))


def _values(source: Ragged, room: int) -> Iterator[np.ndarray]:
    """Many rows at a time, and in tiles any that is too large."""
    within = _Within(source.loadable, room)

    def fullness(rows: Selection) -> float:
        return float(source.layout(rows).nbytes.sum()) / (2 * iteration.window_nbytes([within]))

    for window in iteration.plan([within]):
        for rows in fitted(window, fullness, len(window)):
            if fullness(rows) <= 1:
                yield evaluate([Request(source, (rows,))])[0].values
            elif row := source.lazy_row(int(rows[0])):
                yield from _blocks(row, room)


def _texts(source: Source, room: int) -> Stream:
    """Strings are read twice, since their lengths are stored before their bytes."""
    if len(source.shape) > 2:
        raise UnsuitableError("a string, or a row of them, for each sample", f"shape {source.shape}")

    def computed() -> Iterator[list[Any]]:
        return (block.tolist() for block in _blocks(source, room))

    if isinstance(source, FieldSource):
        dtype, optional, blocks = source.field.dtype_name, source.field.type.optional, computed
    else:
        dtype, optional, blocks = _kept(computed())
    pieces, shapes = (
        f(itertools.chain.from_iterable(blocks())) for f in (lists.text_pieces, lists.text_shapes)
    )
    return Stream(dtype, room, pieces, shapes, 1, optional)


def _kept(blocks: Iterator[list[Any]]) -> tuple[str, bool, Callable[[], Iterator[list[Any]]]]:
    """Their dtype, whether any row is missing, and a way to read them again, from a temporary file.

    Only its values can say what an expression holds, and a caller's function may never give the same twice.
    """
    folder, end = TemporaryFolder(None), 0
    kinds: set[str] = set()
    for block in blocks:
        kinds.update(map(_kind, block))
        if len(present := kinds - {"NoneType"}) > 1 or present.difference(dtypes.TEXT):
            raise UnsuitableError("numbers, or strings of one kind", f"objects: {', '.join(sorted(kinds))}")
        folder.write(_SCRATCH, end, data := pickle.dumps(block))
        end += len(data)

    def again() -> Iterator[list[Any]]:
        with open(folder.locate(_SCRATCH), "rb") if end else io.BytesIO() as file:
            while file.tell() < end:
                yield pickle.load(file)

    return min(kinds - {"NoneType"}, default="str"), "NoneType" in kinds, again


def _kind(row: Any) -> str:
    if isinstance(row, list) and all(isinstance(entry, str) for entry in row):
        return "str_list"
    return lists.text_dtype([type(row)]) or type(row).__name__


class _Within(Source):
    """The same values under a smaller budget."""

    def __init__(self, source: Source, nbytes: int) -> None:
        self._derive([source], [source])
        self.shape, self.dtype, self.whole, self._axes = source.shape, source.dtype, source.whole, source.axes
        self.budget = Budget(min(nbytes, source.budget.nbytes), source.budget.threads)

    def needs(self, box: Box) -> Sequence[Request]:
        return [Request(self.inputs[0], box)]

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        return inputs[0]
