"""Reductions as three steps: summarise a tile, combine two summaries, finish.

Tiles come in stored order, so a result must not depend on which comes first. A summary is a tuple of
arrays that keep every axis.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from spillcache._base.selections import Box, Selection, Shape, as_array, as_key, compose, everything

Summary = tuple[Any, ...]

_LONG_RUN_SIZE = 1024


class Reducer:
    dtypes: Sequence[np.dtype]  # of the results
    work_nbytes = 0  # for each element of a tile
    summary_nbytes = 16  # for each element of the result
    length = 1  # of the reduced axes in the result
    finds = False  # its last result is positions

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes

    def summarise(self, block: np.ndarray, tile: Box, where: Any) -> Summary:
        raise NotImplementedError

    def combine(self, a: Summary, b: Summary) -> Summary:
        raise NotImplementedError

    def finish(self, summary: Summary) -> Summary:
        return summary

    def of_runs(self, values: np.ndarray, starts: np.ndarray) -> np.ndarray | None:
        """The result for each run along the first axis, if there is a quick way to them. None is empty."""
        return None

    def result_shape(self, shape: Shape) -> Shape:
        return tuple(self.length if axis in self.axes else n for axis, n in enumerate(shape))

    def of_block(self, output: int, block: np.ndarray, where: Any = True) -> np.ndarray:
        """One of the results for values that are all in memory."""
        if not self.length:
            return np.empty(self.result_shape(block.shape), self.dtypes[output])
        where = where if where is True else np.broadcast_to(where, block.shape)
        result: np.ndarray = self.finish(self.summarise(block, everything(block.shape), where))[output]
        return result.astype(self.dtypes[output], copy=False)


class Fold(Reducer):
    """`sum`, `min`, `any` and the like. Several ufuncs give several results from one pass."""

    def __init__(self, axes: tuple[int, ...], ufuncs: list[np.ufunc], dtype: Any, initial: Any) -> None:
        super().__init__(axes)
        self._ufuncs, self._dtype = ufuncs, dtype
        # Only the likes of `max` can take the initial value again and again, and they need it for `where`.
        again = ufuncs[0].identity is None
        self._each = {"initial": initial} if again and initial is not None else {}
        self._once = None if again else initial

    def summarise(self, block: np.ndarray, tile: Box, where: Any) -> Summary:
        options = {"keepdims": True, "where": where, **self._each}
        return tuple(ufunc.reduce(block, self.axes, self._dtype, **options) for ufunc in self._ufuncs)

    def combine(self, a: Summary, b: Summary) -> Summary:
        return tuple(ufunc(x, y) for ufunc, x, y in zip(self._ufuncs, a, b, strict=True))

    def finish(self, summary: Summary) -> Summary:
        if self._once is None:
            return summary
        return (self._ufuncs[0](summary[0], np.array(self._once, summary[0].dtype)),)

    def of_runs(self, values: np.ndarray, starts: np.ndarray) -> np.ndarray | None:
        ufunc = self._ufuncs[0]
        folded = _fold_runs(ufunc, values, starts, self._dtype)
        result: np.ndarray = self.finish((folded,))[0]
        return ufunc(result, np.array(self._each["initial"]).astype(result.dtype)) if self._each else result


def _fold_runs(ufunc: np.ufunc, values: np.ndarray, starts: np.ndarray, dtype: Any) -> np.ndarray:
    """`reduceat` is slow by the element, and a call for each run is slow by the run."""
    if values.size < _LONG_RUN_SIZE * len(starts):
        return ufunc.reduceat(values, starts, dtype=dtype)
    out = np.empty((len(starts), *values.shape[1:]), dtype or values.dtype)
    for at, (start, stop) in enumerate(itertools.pairwise([*starts.tolist(), len(values)])):
        ufunc.reduce(values[start:stop], 0, dtype, out[at, ...])
    return out


class Mean(Reducer):
    def __init__(self, axes: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(axes)
        self._dtype = dtype

    def summarise(self, block: np.ndarray, tile: Box, where: Any) -> Summary:
        total = np.add.reduce(block, self.axes, self._dtype, keepdims=True, where=where)
        if where is True:
            return total, math.prod(block.shape[axis] for axis in self.axes)
        return total, where.sum(self.axes, keepdims=True)

    def combine(self, a: Summary, b: Summary) -> Summary:
        return a[0] + b[0], a[1] + b[1]

    def finish(self, summary: Summary) -> Summary:
        return (summary[0] / summary[1],)

    def of_runs(self, values: np.ndarray, starts: np.ndarray) -> np.ndarray | None:
        if type(self) is not Mean:
            return None
        counts = np.diff(starts, append=len(values)).reshape(-1, *[1] * (values.ndim - 1))
        sums = _fold_runs(np.add, values, starts, self._dtype)
        sums /= counts
        return sums


class Spread(Mean):
    """`var` and `std`, by Chan's pairwise update: a large mean does not swamp a small spread."""

    work_nbytes = 16

    def __init__(
        self, axes: tuple[int, ...], dtype: np.dtype, ddof: float, root: bool, nan: bool = False
    ) -> None:
        """With no degrees of freedom, `var` is infinite. `nan` makes it NaN, as `nanvar` is."""
        super().__init__(axes, dtype)
        self._ddof, self._root, self._nan = ddof, root, nan

    def summarise(self, block: np.ndarray, tile: Box, where: Any) -> Summary:
        total, count = super().summarise(block, tile, where)
        mean = total / np.maximum(count, 1)
        return mean, count, np.add.reduce(_squared(block - mean), self.axes, keepdims=True, where=where)

    def combine(self, a: Summary, b: Summary) -> Summary:
        count, delta = a[1] + b[1], b[0] - a[0]
        share = b[1] / np.maximum(count, 1)
        return a[0] + delta * share, count, a[2] + b[2] + _squared(delta) * (a[1] * share)

    def finish(self, summary: Summary) -> Summary:
        freedom = np.maximum(summary[1] - self._ddof, 0)
        variance = (np.where(freedom, summary[2], 0) if self._nan else summary[2]) / freedom
        return (np.sqrt(variance) if self._root else variance,)


def _squared(values: np.ndarray) -> np.ndarray:
    """The squared magnitudes. `values` is overwritten."""
    squares: np.ndarray = (
        values.real**2 + values.imag**2 if values.dtype.kind == "c" else np.square(values, out=values)
    )
    return squares


class Position(Reducer):
    """`argmin` and `argmax`, over one axis or all. As in NumPy, the first of equals wins, as does NaN."""

    finds = True

    def __init__(self, axes: tuple[int, ...], name: str, shape: Shape) -> None:
        super().__init__(axes)
        self._find, self._shape = getattr(np, name), shape
        self.work_nbytes = 0 if axes[-1] == len(shape) - 1 else 8  # NumPy copies the axis to the end

    def summarise(self, block: np.ndarray, tile: Box, where: Any) -> Summary:
        if len(self.axes) == 1:
            places = self._find(block, self.axes[0], keepdims=True)
            return np.take_along_axis(block, places, self.axes[0]), _positions(tile[self.axes[0]], places)
        places = np.unravel_index(self._find(block, keepdims=True), block.shape)
        return block[places], np.ravel_multi_index(tuple(map(_positions, tile, places)), self._shape)

    def combine(self, a: Summary, b: Summary) -> Summary:
        a_first = a[1] < b[1]
        second_wins = self._find([np.where(a_first, a[0], b[0]), np.where(a_first, b[0], a[0])], 0) == 1
        return tuple(np.where(a_first != second_wins, x, y) for x, y in zip(a, b, strict=True))

    def finish(self, summary: Summary) -> Summary:
        return summary[1:]


class NanPosition(Position):
    """`nanargmin` and `nanargmax`."""

    def summarise(self, block: np.ndarray, tile: Box, where: Any) -> Summary:
        missing = np.isnan(block)
        if missing.any():
            block = np.where(missing, -np.inf if self._find is np.argmax else np.inf, block)
        return *super().summarise(block, tile, where), missing.all(self.axes, keepdims=True)

    def combine(self, a: Summary, b: Summary) -> Summary:
        return *super().combine(a[:2], b[:2]), a[2] & b[2]

    def finish(self, summary: Summary) -> Summary:
        if summary[2].any():
            raise ValueError("All-NaN slice encountered")
        return summary[1:2]


class Adapted(Reducer):
    """Another reducer, that may leave NaN out, and whose result may go through a last function."""

    def __init__(self, inner: Reducer, skip_nan: bool, last: Callable[[Any], Any] | None = None) -> None:
        super().__init__(inner.axes)
        self._inner, self._skip_nan, self._last = inner, skip_nan, last
        self.work_nbytes = inner.work_nbytes + 2 * skip_nan

    def summarise(self, block: np.ndarray, tile: Box, where: Any) -> Summary:
        self._inner.axes = self.axes  # which change for the joined rows of a ragged array
        if self._skip_nan and (missing := np.isnan(block)).any():
            where = where & ~missing
        return self._inner.summarise(block, tile, where)

    def combine(self, a: Summary, b: Summary) -> Summary:
        return self._inner.combine(a, b)

    def finish(self, summary: Summary) -> Summary:
        summary = self._inner.finish(summary)
        return (self._last(summary[0]),) if self._last else summary


class Top(Reducer):
    """`topk`. NaN counts as the largest value, as it does in sorting.

    A summary is a list of pieces, which are values and positions, and the worst value that is among the
    best so far, if that is known. Pieces pile up until they are worth a selection, so a large `k` is linear.
    """

    work_nbytes = 8
    finds = True

    def __init__(self, axis: int, k: int, largest: bool) -> None:
        super().__init__((axis,))
        self.length = k
        self._axis, self._largest = axis, largest

    def summarise(self, block: np.ndarray, tile: Box, where: Any) -> Summary:
        places = self._best(block)
        return [(np.take_along_axis(block, places, self._axis), _positions(tile[self._axis], places))], None

    def combine(self, a: Summary, b: Summary) -> Summary:
        pieces, worst = a
        for piece in b[0]:
            if worst is not None:
                beaten = piece[0] <= worst if self._largest else piece[0] >= worst
                kept = ~beaten.all(tuple(at for at in range(beaten.ndim) if at != self._axis))
                piece = tuple(array.compress(kept, self._axis) for array in piece)
            pieces += [piece] * bool(piece[0].size)
        if sum(values.shape[self._axis] for values, _ in pieces) < 1.5 * self.length:
            return pieces, worst
        best = self._selected(pieces)
        return [best], (np.fmin if self._largest else np.maximum).reduce(best[0], self._axis, keepdims=True)

    def finish(self, summary: Summary) -> Summary:
        best = self._selected(summary[0]) if len(summary[0]) > 1 else summary[0][0]
        if (count := best[0].shape[self._axis]) < self.length:
            raise ValueError(f"k must be at most {count}, the length of axis {self._axis}, got {self.length}")
        ranks = np.argsort(best[0], self._axis)
        return self._picked(best, np.flip(ranks, self._axis) if self._largest else ranks)

    def _selected(self, pieces: list[Summary]) -> Summary:
        """The best of these, which it lets go of first."""
        joined = tuple(np.concatenate(arrays, self._axis) for arrays in zip(*pieces, strict=True))
        pieces.clear()
        return self._picked(joined, self._best(joined[0]))

    def _best(self, values: np.ndarray) -> np.ndarray:
        count = values.shape[self._axis]
        if count <= (k := self.length):
            return np.indices(values.shape, sparse=True)[self._axis] + np.zeros(values.shape, np.int64)
        best = slice(count - k, count) if self._largest else slice(k)
        places = np.argpartition(values, count - k if self._largest else k - 1, self._axis)
        return places[(*[slice(None)] * self._axis, best)].copy()

    def _picked(self, arrays: Summary, places: np.ndarray) -> Summary:
        return tuple(np.take_along_axis(array, places, self._axis) for array in arrays)


class Dot(Reducer):
    """`@` with a matrix, along the last axis."""

    summary_nbytes = 0

    def __init__(self, axis: int, matrix: np.ndarray) -> None:
        super().__init__((axis,))
        self.length = matrix.shape[1]
        self._matrix = matrix

    def summarise(self, block: np.ndarray, tile: Box, where: Any) -> Summary:
        product = block.reshape(math.prod(block.shape[:-1]), block.shape[-1]) @ self._matrix[as_key(tile[-1])]
        return (product.reshape(*block.shape[:-1], self.length),)

    def combine(self, a: Summary, b: Summary) -> Summary:
        return (a[0] + b[0],)


def _positions(selection: Selection, places: np.ndarray) -> np.ndarray:
    return as_array(compose(selection, places))
