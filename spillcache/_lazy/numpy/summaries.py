"""Reductions whose summaries merge, so that they stream along any axes."""

import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from spillcache._base.selections import Axes, axes_of
from spillcache._lazy import aggregates, operations
from spillcache._lazy.aggregates import Result
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.lanes import probed
from spillcache._lazy.nodes.selecting import Concatenated
from spillcache._lazy.nodes.shaping import moved
from spillcache._lazy.numpy import along, calls
from spillcache._lazy.numpy.calls import Function
from spillcache._lazy.reduce import catalog, products


def reduction(
    function: Function,
    a: object,
    /,
    axis: Axes = None,
    keepdims: bool = False,
    where: object = True,
    correction: float | None = None,
    **options: object,
) -> Result:
    """Each function of the catalog, and `ufunc.reduce`."""
    calls.covered("mean" not in options and (correction is None or "ddof" not in options))
    ufunc = getattr(function, "__self__", None)
    calls.covered(not isinstance(ufunc, np.ufunc) or catalog.merges(ufunc))
    source, options = calls.source(a), {"ddof": correction} | options
    mask = None if where is True else _beside(source, where)
    return aggregates.reduce(source, function, axis, keepdims, mask, calls.caller.get(), **options)


def _beside(a: Source, value: object) -> Source:
    return value if isinstance(value, Source) else calls.source(calls.held(value, a))


def _each(function: Function, *values: object) -> Any:
    """An elementwise step, which is lazy if any of the values is."""
    lazy = any(isinstance(value, Source) for value in values)
    return operations.elementwise(function, values) if lazy else function(*values)


def ptp(function: Function, a: Source, /, axis: Axes = None, keepdims: bool = False) -> object:
    return _each(np.subtract, *(reduction(extreme, a, axis, keepdims) for extreme in (np.max, np.min)))


def count_nonzero(
    function: Function, a: Source, /, axis: Axes = None, keepdims: bool = False
) -> Result | int:
    count = reduction(np.sum, operations.converted(a, bool), axis, keepdims, dtype=np.intp)
    return count if axis is not None or keepdims else type(function(np.ones(1)))(count)


def norm(
    function: Function,
    x: Source,
    /,
    ord: float | str | None = None,
    axis: Axes = None,
    keepdims: bool = False,
) -> Result:
    if function is np.linalg.norm and len(axes_of(axis, x.ndim)) > 1 and ord not in (None, "fro", "f"):
        calls.result_dtype(function, x, ord=ord, axis=axis)
        return along.along(function, x, axis, keepdims=keepdims, ord=ord)
    return reduction(function, x, axis, keepdims, ord=ord)


def average(
    function: Function,
    a: object,
    /,
    axis: Axes = None,
    weights: object = None,
    returned: bool = False,
    keepdims: bool = False,
) -> Result | tuple[Result, Result]:
    a = calls.source(a)
    axes, shape = axes_of(axis, a.ndim), a.full_shape
    calls.covered(0 not in shape or None in shape)
    if weights is None:
        dtype = calls.result_dtype(function, a)
        if not returned:
            return reduction(np.mean, a, axis, keepdims, dtype=dtype)
        weights = _each(np.ones_like, a)
    weights = _beside(a, weights)
    stand_ins = (np.ones(1, each.row_dtype) for each in (a, weights))
    dtype = probed(lambda values, w: function(values, weights=w), *stand_ins).dtype
    given = weights.full_shape
    if given != shape and (None not in shape + given or len(given) != len(shape)):
        calls.covered(len(axes) == 1 and axis is not None and given == (shape[axes[0]],))
        weights = moved(calls.dense(weights), [0 if at in axes else None for at in range(a.ndim)])
    a, weights = (operations.converted(each, catalog.wide(dtype)) for each in (a, weights))
    scale = reduction(np.sum, weights, axes, keepdims=keepdims)
    if not aggregates.reduce(calls.source(scale), np.all, None):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    total = reduction(np.sum, _each(np.multiply, a, weights), axes, keepdims=keepdims)
    as_result = operator.methodcaller("astype", dtype)
    divisor = calls.source(scale) if isinstance(total, Source) else scale
    mean = _each(as_result, _each(np.divide, total, divisor))
    if returned and isinstance(mean, np.ndarray) and not isinstance(scale, Source):
        scale = np.broadcast_to(scale, mean.shape)
    return (mean, _each(as_result, scale)) if returned else mean


def cov(
    function: Function,
    m: object,
    /,
    y: object = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    dtype: DTypeLike | None = None,
) -> np.ndarray:
    sources = [calls.dense(each) for each in (m, y) if each is not None]
    calls.covered(all(s.ndim <= 2 and s.shape[0] != 1 for s in sources) and not (ddof or 0) % 1)
    # Observations by variables.
    sources = [moved(s, [0, None] if len(s.shape) == 1 else [1, 0] if rowvar else [0, 1]) for s in sources]
    values = Concatenated(sources, 1) if y is not None else sources[0]
    freedom = values.shape[0] - ((not bias) if ddof is None else ddof)
    calls.covered(freedom > 0 and all(values.shape) and values.dtype.kind != "c")
    total = products.scatter(values, calls.caller.get())
    total /= freedom
    return total.astype(dtype or np.float64, copy=False).squeeze()


def corrcoef(
    function: Function, x: object, /, y: object = None, rowvar: bool = True, dtype: DTypeLike | None = None
) -> object:
    covariance = cov(np.cov, x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = np.sqrt(np.diag(covariance))
    covariance /= spread[:, None]
    covariance /= spread
    return np.clip(covariance, -1, 1, out=covariance)


HANDLERS: calls.Handlers = {
    **dict.fromkeys(catalog.REDUCTIONS, reduction),
    **dict.fromkeys(catalog.NORMS, norm),
    np.count_nonzero: count_nonzero,
    np.average: average,
    np.cov: cov,
    np.corrcoef: corrcoef,
    np.ptp: ptp,
}
