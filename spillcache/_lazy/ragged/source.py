"""`Ragged`, a source whose rows each have a shape of their own."""

import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from spillcache._base import threads
from spillcache._base.ragged import RaggedBlock, row_sizes
from spillcache._base.recent import Recent
from spillcache._base.selections import (
    PAGE_ROWS,
    Box,
    Selection,
    Shape,
    as_array,
    compact,
    hashable,
    outer_key,
)
from spillcache._lazy.graph.evaluation import Memo, evaluate
from spillcache._lazy.graph.offsets import RUN_OVERHEAD_NBYTES, UnevenOffsets
from spillcache._lazy.graph.source import Request, RowShape, Source
from spillcache._lazy.nodes.shaping import squeezed
from spillcache._lazy.passes import indexing, tiling
from spillcache._lazy.passes.tiling import LEAST_TILE_NBYTES, allowance, limit

_RECENT_LAYOUTS = 16
_OBJECT_NBYTES = 160
_MAX_SHARED_ROWS = 2


class RowLayout(NamedTuple):
    """What is known of some rows before they are computed."""

    shapes: np.ndarray  # as in a `RaggedBlock`
    nbytes: np.ndarray  # what computing each takes


class Bounds(NamedTuple):
    """The least and the largest length of each axis, over the rows that have any tokens."""

    least: Shape
    largest: Shape
    padded: Shape  # the largest over all rows

    @property
    def row_shape(self) -> RowShape:
        """If no axis happens to vary, the first counts as one that does."""
        shape = tuple(a if a == b else None for a, b in zip(self.least, self.largest, strict=True))
        return shape if None in shape else (None, *shape[1:])


class Ragged(Source):
    """A source of one axis, whose `compute` gives a `RaggedBlock`.

    Each kind says three things about its rows, given the same of its `operands`: their layout, their values
    in a block, and one row as a dense source, which is how a row that is too large for a block is split.
    """

    dtype = np.dtype(object)
    uneven = True
    row_dtype: np.dtype
    row_ndim: int

    def operands(self, rows: Selection) -> Sequence[Request]:
        """The rows of other ragged sources that these are made from."""
        return ()

    def layout_from(self, rows: Selection, layouts: list[RowLayout]) -> RowLayout:
        raise NotImplementedError

    def row_from(self, rows: Selection, operands: list[Source | None]) -> Source | None:
        """The one row in `rows`, with a first axis of length 1, or `None` if it is missing."""
        raise NotImplementedError

    @functools.cached_property
    def row_shape(self) -> RowShape:
        return self.bounds.row_shape[: self.row_ndim]

    @functools.cached_property
    def bounds(self) -> Bounds:
        width = max(self.row_ndim, 1)
        least, largest, padded = np.full(width, np.iinfo(np.int64).max), *np.zeros((2, width), np.int64)
        for _, shapes in self.shape_pages():
            padded = np.maximum(padded, shapes.max(axis=0))
            if (shapes[:, 0] == 0).any():
                least[0] = 0
            if len(shapes := shapes[shapes[:, 0] > 0]):
                least = np.minimum(least, shapes.min(axis=0))
                largest = np.maximum(largest, shapes.max(axis=0))
        if not largest[0]:
            least = largest = padded
        return Bounds(*(tuple(each.tolist()) for each in (least, largest, padded)))

    @property
    def largest_row(self) -> Shape:
        """A shape that holds any row. With no rows to go by, an axis that varies has length 1."""
        padded = self.bounds.padded[: self.row_ndim]
        return padded if any(padded) else tuple(length or 1 for length in self.row_shape)

    @functools.cached_property
    def offsets(self) -> UnevenOffsets:
        ragged = weakref.proxy(self)  # or the cycle would keep files open until the next collection
        return UnevenOffsets(lambda rows: np.maximum(ragged.layout(rows).shapes[:, 0], 0), self.locality)

    @property
    def joined(self) -> Source | None:
        """The rows end to end, if there is a shorter way to them than through the rows."""
        return None

    @property
    def loadable(self) -> Source:
        return RowObjects(self, None)

    def needs(self, box: Box) -> Sequence[Request]:
        return self.operands(box[0])

    def nbytes(self, box: Box, given: float) -> float:
        return 0  # `Reading` counts the whole of a layout

    def layout(self, rows: Selection) -> RowLayout:
        if (layout := self._layouts.get(key := hashable(rows))) is None:
            (layout,) = evaluate([Request(_Aspect(self, "layout_from"), (rows,))])
            self._layouts.put(key, layout, max(len(rows), PAGE_ROWS // _RECENT_LAYOUTS))
        return layout

    def lazy_row(self, position: int) -> Source | None:
        """One row as a dense source. The tiles of a pass get the same one, so they share its memo."""
        box = (range(position, position + 1),)
        make = functools.partial(evaluate, [Request(_Aspect(self, "row_from"), box)])
        row: Source | None = Memo.current().get(self, box, 1 << 20, make)[0]
        return row

    def shape_pages(self) -> Iterator[tuple[Selection, np.ndarray]]:
        """Positions, and the shapes of their rows, until all were given."""
        pages = self.locality.visit(range(self.shape[0]), PAGE_ROWS)
        return ((rows, self.layout(rows).shapes) for rows in pages)

    def regular(self, shapes: np.ndarray) -> np.ndarray:
        """These shapes, with the fixed axes of rows without tokens filled in: an empty list has none."""
        if self.row_ndim < 2 or shapes[:, 0].all():
            return shapes
        fixed = np.array([-1 if length is None else length for length in self.row_shape])
        return np.where((shapes[:, :1] == 0) & (fixed >= 0), fixed, shapes)

    @functools.cached_property
    def _layouts(self) -> Recent[Hashable, RowLayout]:
        return Recent(2 * PAGE_ROWS)


class _Aspect(Source):
    """The layouts or the rows of a ragged graph, as a graph that `evaluate` can walk."""

    def __init__(self, ragged: Source, method: str) -> None:
        assert isinstance(ragged, Ragged)
        self._ragged, self._method = ragged, method

    @property
    def identity(self) -> Hashable:
        return self._ragged.identity

    def needs(self, box: Box) -> Sequence[Request]:
        return [
            Request(_Aspect(source, self._method), rows) for source, rows in self._ragged.operands(box[0])
        ]

    def compute(self, box: Box, inputs: list[object]) -> object:
        return getattr(self._ragged, self._method)(box[0], inputs)


class Division(NamedTuple):
    rows: Selection
    alone: np.ndarray  # which of them
    together: Selection  # the others
    nbytes: float


class Reading(Source):
    """A dense source over a ragged one. It takes most rows many at a time, and some `alone`.

    A row that is too large goes alone, in tiles. So does one that a tile shares with its neighbours, such as
    those at its ends: that is computed once, and kept for them.
    """

    uneven = True

    def __init__(self, ragged: Ragged) -> None:
        self._ragged = ragged
        self._divisions: Recent[Hashable, Division] = Recent(2 * PAGE_ROWS)
        self._derive([ragged], [ragged])

    def wanted(self, box: Box) -> tuple[Selection, np.ndarray | bool]:
        """The rows that a box needs, and which of them only in part."""
        raise NotImplementedError

    def division(self, box: Box) -> Division:
        """Which rows of a box go alone. It is kept, since a tile asks to fit, to plan and to compute."""
        if (found := self._divisions.get(key := tuple(map(hashable, box)))) is None:
            rows, in_part = self.wanted(box)
            nbytes = self._ragged.layout(rows).nbytes
            in_part = in_part & (nbytes > 0)
            worth_it = (nbytes > LEAST_TILE_NBYTES) | (np.count_nonzero(in_part) <= _MAX_SHARED_ROWS)
            alone = (nbytes > limit(self.budget) / 2) | (in_part & worth_it)
            # A whole row that goes alone weighs something, so that the threads share such rows.
            weights = np.where(alone, np.where(in_part, 0, allowance(self.budget) // 4), nbytes)
            together = compact(as_array(rows)[~alone]) if alone.any() else rows
            found = Division(rows, alone, together, float(weights.sum()) + RUN_OVERHEAD_NBYTES * len(rows))
            listed = len(rows) if isinstance(box[0], range) else len(box[0])
            self._divisions.put(key, found, max(listed, PAGE_ROWS // _RECENT_LAYOUTS))
        return found

    def needs(self, box: Box) -> Sequence[Request]:
        rows = self.division(box).together
        return [Request(self._ragged, (rows,))] if len(rows) else []

    def work_nbytes(self, box: Box, given: float) -> float:
        return self.division(box).nbytes

    def load_alone(self, position: int, box: Box, among: int) -> np.ndarray:
        """A box of one of `among` rows that go alone, without its first axis."""
        rows, memo = range(position, position + 1), Memo.current()
        shapes, (nbytes,) = self._ragged.layout(rows)
        if among <= _MAX_SHARED_ROWS and nbytes <= limit(self.budget) / 2:
            compute = functools.partial(evaluate, [Request(self._ragged, (rows,))])
            (block,) = memo.get(self, (rows,), row_sizes(shapes)[0] * self.dtype.itemsize, compute)
            return np.asarray(block.values.reshape(shapes[0, : len(box)])[outer_key(box)])
        row, box = self._ragged.lazy_row(position), (range(1), *box)
        assert row
        load = functools.partial(tiling.load, row, box)
        if (nbytes := tiling.loaded_nbytes(row, box)) > LEAST_TILE_NBYTES // 4:
            return threads.helped(load)[0, ...]
        # Such as a row's mean, which each tile of that row may need.
        return memo.get(self, (rows, *box), nbytes, load)[0, ...]


class RowObjects(Reading):
    """One object for each row: an array, a number or `None`. With a `key`, that part of each row."""

    dtype = np.dtype(object)

    def __init__(self, ragged: Ragged, key: tuple[Any, ...] | None) -> None:
        super().__init__(ragged)
        self.shape, self._key = ragged.shape, key

    def wanted(self, box: Box) -> tuple[Selection, np.ndarray | bool]:
        return box[0], self._key is not None

    def nbytes(self, box: Box, given: float) -> float:
        size = row_sizes(self._ragged.layout(box[0]).shapes).sum() if self._key is None else 0
        return float(size * self._ragged.row_dtype.itemsize + _OBJECT_NBYTES * len(box[0]))

    def compute(self, box: Box, inputs: list[RaggedBlock]) -> np.ndarray:
        out = np.empty(len(box[0]), object)
        alone = self.division(box).alone
        if inputs:
            out[~alone] = np.fromiter(map(self._from_block, inputs[0].rows()), object, len(inputs[0].shapes))
        for at in np.flatnonzero(alone).tolist():
            if row := self._ragged.lazy_row(int(box[0][at])):
                out[at] = threads.helped(functools.partial(self._from_source, row))
        return out

    def _from_block(self, row: np.ndarray | None) -> object:
        if row is None or not self._ragged.row_ndim:
            return None if row is None else row[0]
        return (row if self._key is None else row[self._key]).copy()  # one row must not keep the others

    def _from_source(self, row: Source) -> object:
        if not self._ragged.row_ndim:
            return indexing.read(row, 0)
        return indexing.read(squeezed(row, [0]), self._key or ())
