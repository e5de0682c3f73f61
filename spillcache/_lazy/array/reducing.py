"""The reductions of both kinds of array, which give their results, and `Lazy`, whose own stay lazy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from spillcache._base.selections import Axes
from spillcache._lazy import aggregates, operations
from spillcache._lazy.aggregates import Result
from spillcache._lazy.array import operands
from spillcache._lazy.array.output import NUMPY, Output
from spillcache._lazy.graph.source import Source
from spillcache._lazy.numpy import calls, dispatch
from spillcache._lazy.reduce.catalog import Reduction, reducer_for, top_reducer
from spillcache._lazy.reduce.reducers import Reducer

Out = np.ndarray | None


class Reductions:
    """NumPy's reducing methods, with NumPy's arguments. Floats are summed in float64."""

    def __init__(self, source: Source, output: Output = NUMPY) -> None:
        self._source = source
        self._output = output

    def _wrap(self, source: Source) -> Any:
        """The public array for a source."""
        raise NotImplementedError

    def sum(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        keepdims: bool = False,
        initial: object = None,
        where: object = True,
    ) -> Any:
        return self._reduce(np.sum, axis, out, keepdims, where, dtype=dtype, initial=initial)

    def mean(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        where: object = True,
    ) -> Any:
        return self._reduce(np.mean, axis, out, keepdims, where, dtype=dtype)

    def std(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: object = True,
    ) -> Any:
        return self._reduce(np.std, axis, out, keepdims, where, dtype=dtype, ddof=ddof)

    def var(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: object = True,
    ) -> Any:
        return self._reduce(np.var, axis, out, keepdims, where, dtype=dtype, ddof=ddof)

    def min(
        self,
        axis: Axes = None,
        out: Out = None,
        keepdims: bool = False,
        initial: object = None,
        where: object = True,
    ) -> Any:
        return self._reduce(np.min, axis, out, keepdims, where, initial=initial)

    def max(
        self,
        axis: Axes = None,
        out: Out = None,
        keepdims: bool = False,
        initial: object = None,
        where: object = True,
    ) -> Any:
        return self._reduce(np.max, axis, out, keepdims, where, initial=initial)

    def any(self, axis: Axes = None, out: Out = None, keepdims: bool = False, *, where: object = True) -> Any:
        return self._reduce(np.any, axis, out, keepdims, where)

    def all(self, axis: Axes = None, out: Out = None, keepdims: bool = False, *, where: object = True) -> Any:
        return self._reduce(np.all, axis, out, keepdims, where)

    def argmin(self, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Any:
        return self._reduce(np.argmin, axis, out, keepdims, True)

    def argmax(self, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Any:
        return self._reduce(np.argmax, axis, out, keepdims, True)

    def topk(self, k: int, axis: int = -1, largest: bool = True) -> tuple[Any, Any]:
        """The `k` largest or smallest along an axis, best first, and their positions.

        NaN counts as the largest. Equal values come in no set order.
        """
        reducer = top_reducer(self._source, k, axis, largest)
        values, positions = self._public(self._results("topk", reducer, True, None))
        return values, positions

    def _reduce(
        self, function: Reduction, axis: Axes, out: object, keepdims: bool, where: object, **options: object
    ) -> Any:
        mask = None if where is True else operands.array(where, self._source.budget)
        result = self._public(self._result(function, axis, keepdims, mask, **options))
        return result if out is None else calls.written(out, result, function.__name__)

    def _result(
        self, function: Reduction, axis: Axes, keepdims: bool, where: Source | None, **options: object
    ) -> object:
        return aggregates.reduce(self._source, function, axis, keepdims, where, "", **options)

    def _results(self, name: str, reducer: Reducer, keepdims: bool, where: Source | None) -> Sequence[Result]:
        return aggregates.results(self._source, name, reducer, keepdims, where)

    def _public(self, result: object) -> Any:
        """A result, in which each source has become an array."""
        return dispatch.replaced(result, Source, self._wrap)


class Lazy(Reductions):
    """`a.lazy`: indexing and reductions that give a lazy array, in place of loading their result.

    a.lazy[:, 1:]
    a.lazy.argmax(axis=1)
    """

    def __init__(self, array: Reductions) -> None:
        super().__init__(array._source, array._output)
        self._array = array

    def _wrap(self, source: Source) -> Any:
        return self._array._wrap(source)

    def __repr__(self) -> str:
        return f"{self._array!r}.lazy"

    def __getitem__(self, key: object) -> Any:
        return self._wrap(operations.subscripted(self._source, operands.key_of(self._source, key)))

    __iter__ = None  # or Python would make one out of `__getitem__`

    def _result(
        self, function: Reduction, axis: Axes, keepdims: bool, where: Source | None, **options: object
    ) -> object:
        if axis is None:
            raise self._over_rows(function.__name__)
        reducer = reducer_for(function, self._source, axis, where is not None, **options)
        return self._results(function.__name__, reducer, keepdims, where)[0]

    def _results(self, name: str, reducer: Reducer, keepdims: bool, where: Source | None) -> Sequence[Result]:
        source = self._source
        if (0 in reducer.axes and source.row_axis == 0) or len(reducer.axes) == source.ndim:
            raise self._over_rows(name)
        if any(source.full_shape[axis] == 0 for axis in reducer.axes):
            empty = np.empty([int(axis not in reducer.axes) for axis in range(source.ndim)])
            with np.errstate(all="ignore"):
                reducer.of_block(0, empty)  # the likes of `max` raise now, and not when they are read
        return operations.reduced(source, reducer, keepdims, where)

    def _over_rows(self, name: str) -> ValueError:
        return ValueError(
            f"lazy.{name} needs an axis other than the rows, such as 1. Over them, a.{name}(...) streams."
        )
