"""A function that needs whole lanes, on each row of ragged sources."""

import functools
from collections.abc import Sequence

import numpy as np

from spillcache._base.selections import Box, Selection, Shape, everything, outer_key
from spillcache._lazy.graph.evaluation import Memo
from spillcache._lazy.graph.source import RowShape, Source
from spillcache._lazy.nodes.constants import Constant
from spillcache._lazy.nodes.lanes import Along, Kernel, working_itemsize
from spillcache._lazy.passes.tiling import load_all
from spillcache._lazy.ragged.rowwise import RowWise
from spillcache._lazy.ragged.source import Ragged


def needs_whole_rows(kernel: Kernel, reduces: bool) -> bool:
    """A long row is read some tokens at a time, and each token of a sort along them needs all the others."""
    return 1 in kernel.axes and not reduces


class _Held(Source):
    """A row that is computed whole. The last rows of its `owner` are kept for other tiles."""

    def __init__(self, row: Source, owner: Source, rows: Selection) -> None:
        self.shape, self.dtype, self._owner, self._rows = row.shape, row.dtype, owner, rows
        self._derive([row], [])

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        nbytes, load = self.nbytes(everything(self.shape), 0), functools.partial(load_all, self.inputs[0])
        key = (self._rows, *everything(self.shape))
        return np.asarray(Memo.current().get(self._owner, key, nbytes, load)[outer_key(box)])


class RowsAlong(RowWise):
    def __init__(self, kernel: Kernel, operands: Sequence[Ragged], reduces: bool) -> None:
        """If the kernel `reduces`, its axes get lengths that do not depend on the row's."""
        self._kernel, self._axes_of_row = kernel, [axis - 1 for axis in kernel.axes]
        self._dtypes = [operand.row_dtype for operand in operands]
        self._work_nbytes = working_itemsize(self._dtypes[0])
        self._lengths: dict[Shape, Shape] = {}
        lane = kernel.probe([(1, *operand.largest_row) for operand in operands], self._dtypes)
        self._fixed = reduces or all(
            o.row_shape[at] is not None for o in operands for at in self._axes_of_row
        )
        self._lane = lane.shape[1:]
        row_shape: RowShape = tuple(
            length if at not in self._axes_of_row else self._lane[at] if self._fixed else None
            for at, length in enumerate(operands[0].row_shape)
        )
        super().__init__(operands, row_shape, lane.dtype, kernel.axes[0] - 1)
        self._keeper = Constant(lane[:0].copy(), self.budget) if needs_whole_rows(kernel, reduces) else None

    def on_block(self, *blocks: np.ndarray) -> np.ndarray:
        return self._kernel(*blocks).astype(self.row_dtype, copy=False)

    def on_source(self, *rows: Source) -> Source:
        return Along(self._kernel, rows)

    def row_from(self, rows: Selection, operands: list[Source | None]) -> Source | None:
        row = super().row_from(rows, operands)
        return _Held(row, self._keeper, rows) if row and self._keeper else row

    def axes_from(self, *shapes: np.ndarray) -> list[np.ndarray | int]:
        lengths: list[np.ndarray | int] = list(shapes[0].T)
        lanes = np.array([self._lane]) if self._fixed else self._lanes(np.maximum(np.hstack(shapes), 0))
        for at in self._axes_of_row:
            lengths[at] = lanes[:, at]
        return lengths

    def _lanes(self, shapes: np.ndarray) -> np.ndarray:
        """The shape of each row's lanes, given the shapes of all its operands side by side."""
        shapes[:, [at % self.row_ndim not in self._axes_of_row for at in range(shapes.shape[1])]] = 1
        distinct, places = np.unique(shapes, axis=0, return_inverse=True)
        for shape in set(map(tuple, distinct.tolist())) - set(self._lengths):
            each = [(1, *own) for own in np.reshape(shape, (-1, self.row_ndim)).tolist()]
            self._lengths[shape] = self._kernel.probe(each, self._dtypes).shape[1:]
        found = [self._lengths[tuple(shape)] for shape in distinct.tolist()]
        return np.array(found, np.int64).reshape(-1, self.row_ndim)[places.ravel()]
