"""Reductions whose summaries merge, so that they stream along any axes."""

import functools
import math
import operator
import warnings
from typing import Any

import numpy as np

from spillcache._lazy import aggregates, operations
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.expressions import is_narrow
from spillcache._lazy.nodes.lanes import probed
from spillcache._lazy.nodes.selecting import Concatenated
from spillcache._lazy.nodes.shaping import moved
from spillcache._lazy.numpy import along, calls
from spillcache._lazy.numpy.calls import Function
from spillcache._lazy.ragged.source import Ragged
from spillcache._lazy.reduce import products
from spillcache._lazy.reduce.reducers import Adapted, Fold, Mean, NanPosition, Reducer, Spread

_EXTREMES = (np.minimum, np.maximum, np.fmin, np.fmax)
METHODS: dict[Function, str] = {np.amin: "min", np.amax: "max"}
METHODS |= {
    getattr(np, name): name
    for name in ["sum", "mean", "std", "var", "min", "max", "any", "all", "argmin", "argmax"]
}
_NAN_FOLDS: dict[Function, np.ufunc] = {
    np.nansum: np.add,
    np.nanprod: np.multiply,
    np.nanmin: np.fmin,
    np.nanmax: np.fmax,
}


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


def _reduced(a: Source, reducer: Reducer, dtype: np.dtype, keepdims: bool, where: object = True) -> Any:
    reducer.dtypes = [dtype]
    return aggregates.results(a, calls.caller.get(), reducer, keepdims, _mask(a, where))[0]


def _mask(a: Source, where: object) -> Source | None:
    if where is True:
        return None
    return where if isinstance(where, Source) else calls.source(calls.held(where, a))


def _each(function: Function, *values: Any) -> Any:
    """An elementwise step, which is lazy if any of the values is."""
    return (
        operations.elementwise(function, values)
        if any(isinstance(v, Source) for v in values)
        else function(*values)
    )


def method(
    function: Function,
    a: object,
    /,
    axis: calls.Axes = None,
    keepdims: bool = False,
    where: object = True,
    correction: float | None = None,
    **options: Any,
) -> Any:
    """The functions that an array has as methods."""
    calls.covered("mean" not in options and (correction is None or "ddof" not in options))
    source, options = calls.source(a), {"ddof": correction} | options
    return aggregates.reduce(source, METHODS[function], axis, keepdims, _mask(source, where), **options)


def ptp(function: Function, a: Source, /, axis: calls.Axes = None, keepdims: bool = False) -> Any:
    return _each(np.subtract, *(aggregates.reduce(a, name, axis, keepdims) for name in ("max", "min")))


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
    a, ufunc = (
        calls.source(a),
        np.multiply if function is np.prod else _NAN_FOLDS.get(function) or function.__self__,
    )
    calls.covered(merges(ufunc))
    given = {name: value for name, value in {"dtype": dtype, "initial": initial}.items() if value is not None}
    mask = {} if where is True else {"where": np.ones(1, bool)}
    result = calls.result_dtype(function, a, axis=axis, **given, **mask)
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
    calls.covered(not (ddof and correction))
    a = calls.source(a)
    result = calls.result_dtype(function, a, axis=axis, dtype=dtype)
    axes, wide = calls.axes_of(axis, a.ndim), _wide(a.row_dtype)
    inner = (
        Mean(axes, wide)
        if function is np.nanmean
        else Spread(axes, wide, ddof or correction, function is np.nanstd, a.row_dtype.kind not in "biu")
    )
    return _reduced(a, Adapted(inner, True), result, keepdims, where)


def nan_position(function: Any, a: Any, /, axis: int | None = None, keepdims: bool = False) -> Any:
    a = calls.source(a)
    result = calls.result_dtype(function, a, axis=axis)
    if axis is None and isinstance(a, Ragged) and a.ndim > 1:
        return nan_position(function, operations.raveled(a), 0).reshape((1,) * a.ndim * keepdims)[()]
    shape = tuple(length or 1 for length in a.full_shape)
    return _reduced(
        a, NanPosition(calls.axes_of(axis, a.ndim), function.__name__[3:], shape), result, keepdims
    )


def count_nonzero(function: Any, a: Any, /, axis: Any = None, keepdims: bool = False) -> Any:
    count = fold(np.add.reduce, operations.converted(calls.source(a), bool), axis, np.intp, keepdims)
    return count if axis is not None or keepdims else type(function(np.ones(1)))(count)


def norm(function: Any, x: Any, /, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = calls.source(x)
    result = calls.result_dtype(function, x, ord=ord, axis=axis)
    axes = calls.axes_of(axis, x.ndim)
    if function is np.linalg.norm and len(axes) > 1 and ord not in (None, "fro", "f"):
        return along.along(function, x, keepdims, ord=ord, axis=axis)
    power = 2 if ord is None or isinstance(ord, str) else ord
    if x.row_dtype.kind not in "fc" or is_narrow(x.row_dtype):
        x = operations.converted(x, np.float64)
    if math.isinf(power):
        extreme = np.maximum if power > 0 else np.minimum
        return fold(extreme.reduce, _each(np.abs, x), axes, result, keepdims, 0 if power > 0 else None)
    if power == 2 and x.row_dtype.kind == "f":
        terms = _each(np.square, x)
    else:
        terms = _each(np.power, _each(np.abs, x), power) if power else _each(np.not_equal, x, 0)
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
    a = calls.source(a)
    axes, shape = calls.axes_of(axis, a.ndim), a.full_shape
    calls.covered(0 not in shape or None in shape)
    if weights is None:
        dtype = calls.result_dtype(function, a)
        if not returned:
            return _reduced(a, Mean(axes, _wide(a.row_dtype)), dtype, keepdims)
        weights = _each(np.ones_like, a)
    weights = weights if isinstance(weights, Source) else calls.source(calls.held(weights, a))
    stand_ins = (np.ones(1, each.row_dtype) for each in (a, weights))
    dtype = probed(lambda values, w: function(values, weights=w), *stand_ins).dtype
    given = weights.full_shape
    if given != shape and (None not in shape + given or len(given) != len(shape)):
        calls.covered(len(axes) == 1 and axis is not None and given == (shape[axes[0]],))
        weights = moved(calls.dense(weights), [0 if at in axes else None for at in range(a.ndim)])
    a, weights = (operations.converted(each, _wide(dtype)) for each in (a, weights))
    scale = fold(np.add.reduce, weights, axes, keepdims=keepdims)
    if not aggregates.reduce(calls.source(scale), "all", None):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    total = fold(np.add.reduce, _each(np.multiply, a, weights), axes, keepdims=keepdims)
    as_result = operator.methodcaller("astype", dtype)
    mean = _each(
        as_result, _each(np.divide, total, calls.source(scale) if isinstance(total, Source) else scale)
    )
    if returned and isinstance(mean, np.ndarray):
        scale = np.broadcast_to(scale, mean.shape)
    return (mean, _each(as_result, scale)) if returned else mean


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
    sources = [calls.dense(each) for each in (m, y) if each is not None]
    calls.covered(all(s.ndim <= 2 and s.shape[0] != 1 for s in sources) and not (ddof or 0) % 1)
    # Observations by variables.
    sources = [moved(s, [0, None] if len(s.shape) == 1 else [1, 0] if rowvar else [0, 1]) for s in sources]
    table = Concatenated(sources, 1) if y is not None else sources[0]
    freedom = table.shape[0] - ((not bias) if ddof is None else ddof)
    calls.covered(freedom > 0 and all(table.shape) and table.dtype.kind != "c")
    total = products.scatter(table, calls.caller.get())
    total /= freedom
    return total.astype(dtype or np.float64, copy=False).squeeze()


def corrcoef(
    function: Function, x: object, /, y: object = None, rowvar: bool = True, dtype: Any = None
) -> Any:
    covariance = cov(np.cov, x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = np.sqrt(np.diag(covariance))
    covariance /= spread[:, None]
    covariance /= spread
    return np.clip(covariance, -1, 1, out=covariance)


HANDLERS: calls.Handlers = {
    **dict.fromkeys(METHODS, method),
    **dict.fromkeys([np.prod, *_NAN_FOLDS], fold),
    **dict.fromkeys([np.nanmean, np.nanstd, np.nanvar], nan_moment),
    **dict.fromkeys([np.nanargmin, np.nanargmax], nan_position),
    **dict.fromkeys([np.linalg.norm, np.linalg.vector_norm], norm),
    np.count_nonzero: count_nonzero,
    np.average: average,
    np.cov: cov,
    np.corrcoef: corrcoef,
    np.ptp: ptp,
}
