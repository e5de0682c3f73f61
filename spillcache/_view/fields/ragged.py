"""A ragged field as a source. Its rows are runs of one flat sequence, so any part of them reads directly."""

import functools
import math
import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from spillcache._base import machine
from spillcache._base.errors import CorruptCacheError
from spillcache._base.ragged import RaggedBlock, block_of, row_sizes, take_runs
from spillcache._base.recent import Recent
from spillcache._base.selections import (
    Box,
    Selection,
    Shape,
    as_array,
    compact,
    edges_of,
    expand_runs,
    hashable,
    shape_of,
    unbroken,
)
from spillcache._lazy.graph.offsets import RUN_OVERHEAD_NBYTES
from spillcache._lazy.graph.source import Request, RowShape, Source
from spillcache._lazy.ragged.rectangular import Joined
from spillcache._lazy.ragged.rows import TakenRows
from spillcache._lazy.ragged.source import Ragged, RowLayout
from spillcache._store.format import topk
from spillcache._store.read.fields import FieldReader
from spillcache._store.read.snapshot import Subset
from spillcache._view.fields.stored import NumberSource

_PAGE_ROWS = 1024
_row_shapes: weakref.WeakKeyDictionary[FieldReader, RowShape] = weakref.WeakKeyDictionary()


class RaggedSource(NumberSource, Ragged):
    def __init__(self, subset: Subset, path: str, as_written: bool, widen: bool = True) -> None:
        super().__init__(subset, path, as_written, widen)
        kind = self.field.type
        self._located: Recent[Hashable, tuple[np.ndarray, np.ndarray]] = Recent(16 * _PAGE_ROWS)
        self.optional = kind.optional
        self.row_ndim = 1 if kind.row_ndim is None else kind.row_ndim

    @functools.cached_property
    def row_shape(self) -> RowShape:
        """The shape of all stored rows, so that analysis gives the same types for any choice of them."""
        if self.row_ndim < 2:
            return (None,) * self.row_ndim
        if self.field not in _row_shapes:
            stored = type(self)(self.subset, path := self.field.path, True)
            counted = TakenRows(stored, self.subset.snapshot.counted_rows(path))
            _row_shapes[self.field] = counted.bounds.row_shape
        return _row_shapes[self.field]

    @property
    def joined(self) -> Source:
        return _JoinedField(self)

    def locate(self, rows: Selection) -> tuple[np.ndarray, np.ndarray]:
        """Where the rows start in the flat sequence, and their shapes. A pass looks up a page at once."""
        stored = self.order.stored(rows)
        wanted, part = stored, slice(None)
        # A row past the field's last stands for one that it lacks, and no page has that.
        if unbroken(stored) and 1 < len(stored) < _PAGE_ROWS and stored[-1] < self.field.rows:
            first, stop = stored[0] - stored[0] % _PAGE_ROWS, stored[-1] + 1
            wanted = range(first, min(stop + -stop % _PAGE_ROWS, self.field.rows))
            part = slice(stored[0] - first, stop - first)
        if (found := self._located.get(key := hashable(wanted))) is None:
            try:
                found = self.field.locate(wanted)
            except CorruptCacheError:  # the rest of the page may lie in a file that `repair` gave up
                return self.field.locate(stored)
            self._located.put(key, found, max(len(wanted), _PAGE_ROWS))
        return found[0][part], found[1][part]

    def runs(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """These runs of the flat sequence, end to end."""
        return self.field.take_runs(starts, lengths, self.decoded).view(self.row_dtype)

    def row(self, position: int) -> object:
        starts, shapes = self.locate(range(position, position + 1))
        if shapes[0, 0] < 0:
            return None
        sizes = row_sizes(shapes)
        machine.require_memory(sizes[0] * self.row_dtype.itemsize, "loading this row")
        return self.runs(starts, sizes).reshape(shapes[0, : self.row_ndim])[()]

    def layout_from(self, rows: Selection, layouts: list[RowLayout]) -> RowLayout:
        shapes = self.locate(rows)[1]
        return RowLayout(shapes, row_sizes(shapes) * self.row_dtype.itemsize)

    def compute(self, box: Box, inputs: list[RaggedBlock]) -> RaggedBlock:
        starts, shapes = self.locate(box[0])
        return block_of(self.runs(starts, row_sizes(shapes)), shapes)

    def row_from(self, rows: Selection, operands: list[Source | None]) -> Source | None:
        (start,), (shape,) = (array.tolist() for array in self.locate(rows))
        return None if shape[0] < 0 else _StoredRow(self, start, (1, *shape[: self.row_ndim]))


class RaggedTopK(RaggedSource):
    """Packed top-k values. Starts and shapes count the values, of which each run of k is stored as k + 1."""

    def locate(self, rows: Selection) -> tuple[np.ndarray, np.ndarray]:
        (starts, shapes), k = super().locate(rows), self.field.type.packed_topk
        if (starts % (k + 1)).any() or (shapes[row_sizes(shapes) > 0, -1] != k + 1).any():
            raise self.field.implausible()
        return starts // (k + 1) * k, np.hstack([shapes[:, :-1], np.minimum(shapes[:, -1:], k)])

    def runs(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        k = self.field.type.packed_topk
        firsts = starts // k
        counts = -(-(starts + lengths) // k) - firsts
        bits = self.field.take_runs(firsts * (k + 1), counts * (k + 1)).reshape(-1, k + 1)
        values = topk.unpacked(bits, self.field.dtype_name).reshape(-1)
        return take_runs(values, edges_of(counts)[:-1] * k + starts % k, lengths)


class _StoredRow(Source):
    """One row, as a dense source with a first axis of length 1."""

    direct = True

    def __init__(self, rows: RaggedSource, start: int, shape: Shape) -> None:
        self.shape, self.dtype, self.budget = shape, rows.row_dtype, rows.budget
        self._rows, self._start = rows, start

    def work_nbytes(self, box: Box, given: float) -> float:
        return _planning_nbytes(self.shape, box)

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        return _read_boxes(self._rows, np.array([self._start]), self.shape, box)[0, ...]


class _JoinedField(Joined):
    """The tokens of a stored field, read straight from its flat sequence."""

    direct = True
    _ragged: RaggedSource

    def needs(self, box: Box) -> Sequence[Request]:
        return ()

    @property
    def identity(self) -> Hashable:
        return "joined", self._ragged.identity

    def work_nbytes(self, box: Box, given: float) -> float:
        each = 0 if self._whole_tokens(box) else _planning_nbytes(self.shape[1:], box[1:])
        return RUN_OVERHEAD_NBYTES * self._offsets.lookups(box[0]) + len(box[0]) * each

    def compute(self, box: Box, inputs: list[RaggedBlock]) -> np.ndarray:
        rows, firsts, counts = self._offsets.runs(box[0])
        size = math.prod(self.shape[1:])
        starts = self._ragged.locate(compact(rows))[0] + firsts * size
        if self._whole_tokens(box):
            return self._ragged.runs(starts, counts * size).reshape(shape_of(box))
        starts = np.repeat(starts, counts) + expand_runs(np.zeros_like(counts), counts) * size
        return _read_boxes(self._ragged, starts, self.shape[1:], box[1:])

    def _whole_tokens(self, box: Box) -> bool:
        return all(map(unbroken, box[1:])) and shape_of(box[1:]) == self.shape[1:]


def _read_boxes(rows: RaggedSource, starts: np.ndarray, shape: Shape, box: Box) -> np.ndarray:
    """The same box of each of several arrays of one shape, which begin at `starts`."""
    sources, length = _box_runs(shape, box)
    sources = np.add.outer(starts, sources).ravel()
    return rows.runs(sources, np.full(len(sources), length)).reshape(len(starts), *shape_of(box))


def _box_runs(shape: Shape, box: Box) -> tuple[np.ndarray, int]:
    """Where each run of the box starts, in C order, and the length of all."""
    split = _outer_axes(shape, box)
    starts = np.zeros(1, np.int64)
    for axis, (length, selection) in enumerate(zip(shape, box, strict=True)):
        starts = np.add.outer(starts * length, as_array(selection if axis < split else selection[:1])).ravel()
    return starts, math.prod(shape_of(box[split:]))


def _planning_nbytes(shape: Shape, box: Box) -> int:
    return RUN_OVERHEAD_NBYTES * math.prod(shape_of(box[: _outer_axes(shape, box)]))


def _outer_axes(shape: Shape, box: Box) -> int:
    """How many axes lie outside a run."""
    axis = len(shape)
    while axis and unbroken(box[axis - 1]):
        axis -= 1
        if len(box[axis]) != shape[axis]:
            break
    return axis
