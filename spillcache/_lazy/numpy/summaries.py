"""Reductions whose summaries merge, so that they stream along any axes."""

import functools
import math
import warnings
from typing import Any

import numpy as np

from spillcache._lazy.array import operands
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.source import budget_of
from spillcache._lazy.nodes.expressions import is_narrow
from spillcache._lazy.nodes.lanes import probed
from spillcache._lazy.nodes.selecting import Concatenated
from spillcache._lazy.nodes.shaping import moved
from spillcache._lazy.numpy import calls
from spillcache._lazy.ragged.source import Ragged
from spillcache._lazy.reduce import products
from spillcache._lazy.reduce.reducers import Adapted, Fold, Mean, NanPosition, Reducer, Spread

_EXTREMES = (np.minimum, np.maximum, np.fmin, np.fmax)
_NAN_FOLDS = {np.nansum: np.add, np.nanprod: np.multiply, np.nanmin: np.fmin, np.nanmax: np.fmax}


def merges(ufunc: np.ufunc) -> bool:
    """Whether the order makes no difference to it."""
    return ufunc.identity is not None or ufunc in _EXTREMES


def accumulator(ufunc: np.ufunc, dtype: np.dtype) -> np.dtype:
    """The dtype to reduce in, for a result of this one."""
    if ufunc in _EXTREMES:
        return np.dtype(np.float32) if is_narrow(dtype) else dtype
    return _wide(dtype) if dtype.kind in "fc" or is_narrow(dtype) else dtype


def _wide(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64) if is_narrow(dtype) else np.result_type(dtype, np.float64)


def _reduced(a: Any, reducer: Reducer, dtype: np.dtype, keepdims: bool, where: Any = True) -> Any:
    reducer.dtypes = [dtype]
    return a._results(
        calls.caller.get(), reducer, keepdims, None if where is True else operands.array(where)
    )[0]


def fold(
    function: Any,
    a: Any,
    /,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    """`ufunc.reduce`, and `nansum` and its kin."""
    a, ufunc = calls.lazy(a), _NAN_FOLDS.get(function) or function.__self__
    if not merges(ufunc):
        return NotImplemented
    given = {name: value for name, value in {"dtype": dtype, "initial": initial}.items() if value is not None}
    mask = {} if where is True else {"where": np.ones(1, bool)}
    result = calls.result_dtype(function, a._source, axis=axis, **given, **mask)
    reducer: Reducer = Fold(calls.axes_of(axis, a.ndim), [ufunc], accumulator(ufunc, result), initial)
    if function in _NAN_FOLDS:
        reducer = Adapted(reducer, False, _warned) if ufunc in _EXTREMES else Adapted(reducer, True)
    return _reduced(a, reducer, result, keepdims, where)


def _warned(extremes: np.ndarray) -> np.ndarray:
    if np.isnan(extremes).any():
        warnings.warn("All-NaN slice encountered", RuntimeWarning, stacklevel=2)
    return extremes


def nan_moment(
    function: Any,
    a: Any,
    /,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    where: Any = True,
    ddof: float = 0,
    correction: float = 0,
) -> Any:
    if ddof and correction:
        return NotImplemented
    a = calls.lazy(a)
    result = calls.result_dtype(function, a._source, axis=axis, dtype=dtype)
    axes, wide = calls.axes_of(axis, a.ndim), _wide(a.dtype)
    inner = (
        Mean(axes, wide)
        if function is np.nanmean
        else Spread(axes, wide, ddof or correction, function is np.nanstd, a.dtype.kind not in "biu")
    )
    return _reduced(a, Adapted(inner, True), result, keepdims, where)


def nan_position(function: Any, a: Any, /, axis: int | None = None, keepdims: bool = False) -> Any:
    a = calls.lazy(a)
    result = calls.result_dtype(function, a._source, axis=axis)
    if axis is None and isinstance(a._source, Ragged) and a.ndim > 1:
        return nan_position(function, a.ravel(), 0).reshape((1,) * a.ndim * keepdims)[()]
    shape = tuple(length or 1 for length in a._source.full_shape)
    return _reduced(
        a, NanPosition(calls.axes_of(axis, a.ndim), function.__name__[3:], shape), result, keepdims
    )


def count_nonzero(function: Any, a: Any, /, axis: Any = None, keepdims: bool = False) -> Any:
    count = fold(np.add.reduce, calls.lazy(a).astype(bool), axis, np.intp, keepdims)
    return count if axis is not None or keepdims else type(function(np.ones(1)))(count)


def norm(function: Any, x: Any, /, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = calls.lazy(x)
    result = calls.result_dtype(function, x._source, ord=ord, axis=axis)
    axes = calls.axes_of(axis, x.ndim)
    if function is np.linalg.norm and len(axes) > 1 and ord not in (None, "fro", "f"):
        return NotImplemented
    power = 2 if ord is None or isinstance(ord, str) else ord
    if x.dtype.kind not in "fc" or is_narrow(x.dtype):
        x = x.astype(np.float64)
    if math.isinf(power):
        return fold(
            (np.maximum if power > 0 else np.minimum).reduce,
            abs(x),
            axes,
            result,
            keepdims,
            0 if power > 0 else None,
        )
    terms = x != 0 if power == 0 else np.square(x) if power == 2 and x.dtype.kind == "f" else abs(x) ** power
    total = Fold(axes, [np.add], np.float64, None)
    return _reduced(
        terms, Adapted(total, False, functools.partial(pow, exp=1 / (power or 1))), result, keepdims
    )


def average(
    function: Any,
    a: Any,
    /,
    axis: Any = None,
    weights: Any = None,
    returned: bool = False,
    keepdims: bool = False,
) -> Any:
    a = calls.lazy(a)
    axes, shape = calls.axes_of(axis, a.ndim), a._source.full_shape
    if 0 in shape and None not in shape:
        return NotImplemented
    if weights is None:
        dtype = calls.result_dtype(function, a._source)
        if not returned:
            return _reduced(a, Mean(axes, _wide(a.dtype)), dtype, keepdims)
        weights = a._apply(np.ones_like, a)
    weights = calls.lazy(weights)
    stand_ins = (np.ones(1, each.dtype) for each in (a, weights))
    dtype = probed(lambda values, w: function(values, weights=w), *stand_ins).dtype
    given = weights._source.full_shape
    if given != shape and (None not in shape + given or len(given) != len(shape)):
        if len(axes) != 1 or axis is None or given != (shape[axes[0]],):
            return NotImplemented
        weights = weights.reshape([n if at in axes else 1 for at, n in enumerate(shape)])
    a, weights = a.astype(_wide(dtype)), weights.astype(_wide(dtype))
    scale = fold(np.add.reduce, weights, axes, keepdims=keepdims)
    if (scale == 0).any():
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    mean = (fold(np.add.reduce, a * weights, axes, keepdims=keepdims) / scale).astype(dtype)
    if returned and isinstance(mean, np.ndarray):
        scale = np.broadcast_to(scale, mean.shape)
    return (mean, scale.astype(dtype)) if returned else mean


def cov(
    function: Any,
    m: Any,
    /,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    dtype: Any = None,
) -> Any:
    sources = [operands.array(each) for each in (m, y) if each is not None]
    if any(isinstance(s, Ragged) or len(s.shape) > 2 or 1 in s.shape[:1] for s in sources) or (ddof or 0) % 1:
        return NotImplemented
    # Observations by variables.
    sources = [moved(s, [0, None] if len(s.shape) == 1 else [1, 0] if rowvar else [0, 1]) for s in sources]
    table = Concatenated(sources, 1) if y is not None else sources[0]
    freedom = table.shape[0] - ((not bias) if ddof is None else ddof)
    if freedom <= 0 or not all(table.shape) or table.dtype.kind == "c":
        return NotImplemented
    alignment.warn_if_misaligned(source.origin for source in sources if source.row_axis == 0)
    total = products.scatter(table, calls.caller.get())
    total /= freedom
    return total.astype(dtype or np.float64, copy=False).squeeze()


def array_equal(function: Any, a1: Any, /, a2: Any, equal_nan: bool = False) -> Any:
    if not all(isinstance(each, list | tuple) or np.ndim(each) for each in (a1, a2)):
        return False
    budget = budget_of(filter(None, map(operands.source_of, (a1, a2))))
    a, b = (calls.wrap(operands.rows(each, budget)) for each in (a1, a2))  # a list's rows may differ
    if a.ndim != b.ndim or len(a) != len(b):
        return False
    if any(isinstance(each._source, Ragged) for each in (a, b)):
        shapes = [each.shapes if each.shapes.size else np.ones((len(each), 1)) for each in (a, b)]
        if not np.array_equal(shapes[0], shapes[1]):
            return False
    elif a.shape != b.shape:
        return False
    return bool(a._apply(_same if equal_nan else np.equal, a, b).all())


def _same(a: np.ndarray, b: np.ndarray) -> Any:
    return (a == b) | ((a != a) & (b != b))


def allclose(
    function: Any, a: Any, /, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    array = next(each for each in (a, b, rtol, atol) if operands.source_of(each))
    return bool(array._apply(functools.partial(np.isclose, equal_nan=equal_nan), a, b, rtol, atol).all())


HANDLERS: calls.Handlers = {
    **dict.fromkeys(_NAN_FOLDS, fold),
    **dict.fromkeys([np.nanmean, np.nanstd, np.nanvar], nan_moment),
    **dict.fromkeys([np.nanargmin, np.nanargmax], nan_position),
    **dict.fromkeys([np.linalg.norm, np.linalg.vector_norm], norm),
    np.count_nonzero: count_nonzero,
    np.average: average,
    np.cov: cov,
    np.array_equal: array_equal,
    np.allclose: allclose,
}
