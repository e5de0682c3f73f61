"""Reductions as three steps: summarise a tile, combine two summaries, finish.

Tiles come in stored order, so a result must not depend on which comes first. A summary is a tuple of
arrays that keep every axis. `combine` may reuse the memory of its first.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from spillcache._base.selections import Box, Shape, as_key, everything
from spillcache._lazy.reduce import arithmetic, blas
from spillcache._lazy.reduce.arithmetic import Where

Partial = tuple[Any, ...]  # a summary of some tiles


class Reducer:
    dtypes: Sequence[np.dtype]  # of the results
    work_nbytes = 0  # for each element of a tile, if NumPy does the work
    compiles = False  # the kernel can do that work, and takes no memory for it
    summary_nbytes = 16  # for each element of the result
    length = 1  # of the reduced axes in the result
    tiles_together = 8  # the most that a reading thread combines before it hands a summary over
    finds = False  # its last result is positions

    def __init__(self, axes: tuple[int, ...], skips_nan: bool = False) -> None:
        self.axes, self._skips_nan = axes, skips_nan
        self.work_nbytes += 2 * skips_nan

    def summarise(self, block: np.ndarray, tile: Box, where: Where) -> Partial:
        raise NotImplementedError

    def combine(self, a: Partial, b: Partial) -> Partial:
        raise NotImplementedError

    def finish(self, summary: Partial) -> Partial:
        return summary

    def of_runs(self, values: np.ndarray, starts: np.ndarray) -> np.ndarray | None:
        """The result for each run along the first axis, if there is a quick way to them. None is empty."""
        return None

    def result_shape(self, shape: Shape) -> Shape:
        return tuple(self.length if axis in self.axes else n for axis, n in enumerate(shape))

    def of_block(self, output: int, block: np.ndarray, where: Where = True) -> np.ndarray:
        """One of the results for values that are all in memory."""
        if not self.length:
            return np.empty(self.result_shape(block.shape), self.dtypes[output])
        where = where if where is True else np.broadcast_to(where, block.shape)
        result: np.ndarray = self.finish(self.summarise(block, everything(block.shape), where))[output]
        return result.astype(self.dtypes[output], copy=False)

    def _counted(self, block: np.ndarray, where: Where) -> Where:
        """Which values of a block count."""
        return where & ~missing if self._skips_nan and (missing := np.isnan(block)).any() else where


class Fold(Reducer):
    """`sum`, `min`, `any` and the like. Several ufuncs give several results from one pass."""

    def __init__(
        self,
        axes: tuple[int, ...],
        ufuncs: list[np.ufunc],
        dtype: np.dtype | None,
        initial: object,
        skips_nan: bool = False,
    ) -> None:
        super().__init__(axes, skips_nan)
        self._ufuncs, self._dtype = ufuncs, dtype
        # Only the likes of `max` can take the initial value again and again, and they need it for `where`.
        again = ufuncs[0].identity is None
        self._each: dict[str, Any] = {"initial": initial} if again and initial is not None else {}
        self._once = None if again else initial

    def summarise(self, block: np.ndarray, tile: Box, where: Where) -> Partial:
        where = self._counted(block, where)
        if self._ufuncs == [np.add]:
            return (arithmetic.total(block, self.axes, self._dtype, where),)
        options = {"keepdims": True, "where": where, **self._each}
        return tuple(ufunc.reduce(block, self.axes, self._dtype, **options) for ufunc in self._ufuncs)

    def combine(self, a: Partial, b: Partial) -> Partial:
        return tuple(ufunc(x, y, out=x) for ufunc, x, y in zip(self._ufuncs, a, b, strict=True))

    def finish(self, summary: Partial) -> Partial:
        if self._once is None:
            return summary
        return (self._ufuncs[0](summary[0], np.array(self._once, summary[0].dtype)),)

    def of_runs(self, values: np.ndarray, starts: np.ndarray) -> np.ndarray | None:
        if self._skips_nan:
            return None
        folded = arithmetic.fold_runs(ufunc := self._ufuncs[0], values, starts, self._dtype)
        if self._each:
            ufunc(folded, np.array(self._each["initial"]).astype(folded.dtype), out=folded)
        result: np.ndarray = self.finish((folded,))[0]
        return result


class NanExtreme(Fold):
    """`nanmin` and `nanmax`, whose ufuncs leave NaN out themselves."""

    def finish(self, summary: Partial) -> Partial:
        if np.isnan(summary[0]).any():
            warnings.warn("All-NaN slice encountered", RuntimeWarning, stacklevel=2)
        return summary


class Mean(Reducer):
    def __init__(self, axes: tuple[int, ...], dtype: np.dtype, skips_nan: bool) -> None:
        super().__init__(axes, skips_nan)
        self._dtype = dtype

    def summarise(self, block: np.ndarray, tile: Box, where: Where) -> Partial:
        where = self._counted(block, where)
        return arithmetic.total(block, self.axes, self._dtype, where), _count(block, self.axes, where)

    def combine(self, a: Partial, b: Partial) -> Partial:
        return np.add(a[0], b[0], out=a[0]), a[1] + b[1]

    def finish(self, summary: Partial) -> Partial:
        return (summary[0] / summary[1],)

    def of_runs(self, values: np.ndarray, starts: np.ndarray) -> np.ndarray | None:
        if self._skips_nan:
            return None
        sums = arithmetic.fold_runs(np.add, values, starts, self._dtype)
        sums /= np.diff(starts, append=len(values)).reshape(-1, *[1] * (values.ndim - 1))
        return sums


class Spread(Reducer):
    """`var` and `std`, by Chan's pairwise update: a large mean does not swamp a small spread."""

    work_nbytes = 16
    compiles = True

    def __init__(
        self, axes: tuple[int, ...], dtype: np.dtype, skips_nan: bool, ddof: float, root: bool
    ) -> None:
        super().__init__(axes, skips_nan)
        self._dtype, self._ddof, self._root = dtype, ddof, root

    def summarise(self, block: np.ndarray, tile: Box, where: Where) -> Partial:
        where = self._counted(block, where)
        mean, count = arithmetic.total(block, self.axes, self._dtype, where), _count(block, self.axes, where)
        mean /= np.maximum(count, 1)
        return mean, count, arithmetic.squares(block, self.axes, mean, where)

    def combine(self, a: Partial, b: Partial) -> Partial:
        mean, count, squares = a[0], a[1] + b[1], a[2]
        delta, share = b[0] - mean, b[1] / np.maximum(count, 1)
        mean += delta * share
        between = arithmetic.squared(delta)
        between *= a[1] * share
        squares += between
        squares += b[2]
        return mean, count, squares

    def finish(self, summary: Partial) -> Partial:
        freedom = np.maximum(summary[1] - self._ddof, 0)
        # With no degrees of freedom, NumPy's `var` is infinite, and its `nanvar` is NaN.
        variance = (np.where(freedom, summary[2], 0) if self._skips_nan else summary[2]) / freedom
        return (np.sqrt(variance) if self._root else variance,)


def _count(block: np.ndarray, axes: tuple[int, ...], where: Where) -> np.ndarray | int:
    return math.prod(block.shape[axis] for axis in axes) if where is True else where.sum(axes, keepdims=True)


class Norm(Reducer):
    """The norm of vectors, of any order."""

    work_nbytes = 16

    def __init__(self, axes: tuple[int, ...], dtype: np.dtype, power: float) -> None:
        super().__init__(axes)
        self._dtype, self._power, self.compiles = dtype, power, power == 2
        self._ufunc = {math.inf: np.maximum, -math.inf: np.minimum}.get(power, np.add)

    def summarise(self, block: np.ndarray, tile: Box, where: Where) -> Partial:
        if self._power == 2:
            origin = np.zeros(self.result_shape(block.shape), self._dtype)
            return (arithmetic.squares(block, self.axes, origin),)
        terms = np.abs(block.astype(self._dtype))
        if self._ufunc is np.add:
            terms = terms**self._power if self._power else terms != 0
        start: dict[str, Any] = {} if self._ufunc is np.minimum else {"initial": 0}
        return (self._ufunc.reduce(terms, self.axes, keepdims=True, **start),)

    def combine(self, a: Partial, b: Partial) -> Partial:
        return (self._ufunc(a[0], b[0]),)

    def finish(self, summary: Partial) -> Partial:
        return (summary[0] ** (1 / self._power),) if self._ufunc is np.add and self._power else summary


class Dot(Reducer):
    """`@` with a matrix, along the last axis."""

    summary_nbytes = 0

    def __init__(self, axis: int, matrix: np.ndarray) -> None:
        super().__init__((axis,))
        self.length = matrix.shape[1]
        self._matrix = matrix

    def summarise(self, block: np.ndarray, tile: Box, where: Where) -> Partial:
        rows = block.reshape(math.prod(block.shape[:-1]), block.shape[-1])
        product = blas.matmul(rows, self._matrix[as_key(tile[-1])])
        return (product.reshape(*block.shape[:-1], self.length),)

    def combine(self, a: Partial, b: Partial) -> Partial:
        return (a[0] + b[0],)
