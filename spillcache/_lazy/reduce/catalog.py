"""The reducer for each of NumPy's reductions, and for the array methods of the same names."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from spillcache._base import checks
from spillcache._base.dtypes import is_narrow
from spillcache._base.selections import Axes, axes_of
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.lanes import probed
from spillcache._lazy.reduce import arithmetic
from spillcache._lazy.reduce.reducers import Fold, Mean, NanExtreme, Norm, Reducer, Spread
from spillcache._lazy.reduce.searches import ArgExtreme, Leaders, NanArgExtreme, Top, too_many

Reduction = Callable[..., np.ndarray]  # one of `REDUCTIONS` or `NORMS`, or a ufunc's `reduce`

_FOLDS: dict[Reduction, np.ufunc] = {
    **dict.fromkeys([np.sum, np.nansum], np.add),
    **dict.fromkeys([np.prod, np.nanprod], np.multiply),
    **dict.fromkeys([np.min, np.amin], np.minimum),
    **dict.fromkeys([np.max, np.amax], np.maximum),
    np.nanmin: np.fmin,
    np.nanmax: np.fmax,
    np.any: np.logical_or,
    np.all: np.logical_and,
}
_MEANS = (np.mean, np.nanmean)
_SPREADS = (np.var, np.nanvar, np.std, np.nanstd)
_IN_FLOAT64 = (np.sum, np.mean, np.var, np.std)  # others add in float64 too, but give NumPy's dtype
_EXTREMES = (np.minimum, np.maximum, np.fmin, np.fmax)
POSITIONS = (np.argmin, np.argmax, np.nanargmin, np.nanargmax)
NORMS = (np.linalg.norm, np.linalg.vector_norm)
REDUCTIONS: tuple[Reduction, ...] = (*_FOLDS, *_MEANS, *_SPREADS, *POSITIONS)
METHODS = (*_IN_FLOAT64, np.min, np.amin, np.max, np.amax, np.any, np.all, np.argmin, np.argmax)


def reducer_for(function: Reduction, source: Source, axis: Axes, masked: bool, /, **options: Any) -> Reducer:
    """`options` are the function's `dtype`, `initial`, `ddof` and `ord`, or `None`."""
    options = {name: value for name, value in options.items() if value is not None}
    ddof, dtype = options.pop("ddof", 0), source.row_dtype
    inexact = dtype.kind in "fc" or is_narrow(dtype)
    # NumPy itself checks the arguments, and says what dtype comes out.
    stand_in = np.ones((1,) * source.ndim, wide(dtype) if inexact and function in _IN_FLOAT64 else dtype)
    given = options | ({"where": np.ones(1, bool)} if masked else {})
    result = probed(lambda values: function(values, axis=axis, keepdims=True, **given), stand_in).dtype
    axes, skips_nan = axes_of(axis, source.ndim), inexact and function.__name__.startswith("nan")
    reducer: Reducer
    if function in POSITIONS:
        shape = tuple(length or 1 for length in source.full_shape)
        largest = function in (np.argmax, np.nanargmax)
        reducer = (NanArgExtreme if skips_nan else ArgExtreme)(axes, largest, shape)
    elif function in _MEANS:
        reducer = Mean(axes, wide(dtype), skips_nan)
    elif function in _SPREADS:
        reducer = Spread(axes, wide(dtype), skips_nan, ddof, function in (np.std, np.nanstd))
    elif function in NORMS:
        reducer = Norm(axes, wide(dtype), 2 if isinstance(power := options.get("ord", 2), str) else power)
    else:
        ufunc = _FOLDS.get(function) or function.__self__  # type: ignore[attr-defined]
        as_given = (ufunc in _EXTREMES and "dtype" not in options) or result.kind == "m"
        work = None if as_given else accumulator(ufunc, result)
        if skips_nan and ufunc in _EXTREMES:
            reducer = NanExtreme(axes, [ufunc], work, copy.copy(options.get("initial")))
        else:
            reducer = Fold(axes, [ufunc], work, copy.copy(options.get("initial")), skips_nan)
    if reducer.compiles and arithmetic.is_compiled(dtype) and not (masked or skips_nan):
        reducer.work_nbytes = 0
    reducer.dtypes = [result]
    return reducer


def top_reducer(source: Source, k: int, axis: int, largest: bool) -> Reducer:
    axis = normalize_axis_index(axis, source.ndim)
    k, length = checks.integer("k", k, least=0), source.full_shape[axis]
    if length is not None and k > length:
        raise too_many(k, length, axis)
    few = arithmetic.is_compiled(source.row_dtype) and Leaders.suits(k, length or 0)
    reducer = (Leaders if few else Top)(axis, k, largest)
    reducer.dtypes = [source.row_dtype, np.dtype(np.int64)]
    return reducer


def merges(ufunc: np.ufunc) -> bool:
    """Whether the order of the values makes no difference to a ufunc's reduction."""
    return ufunc.identity is not None or ufunc in _EXTREMES


def accumulator(ufunc: np.ufunc, dtype: np.dtype) -> np.dtype:
    """The dtype to reduce in, for a result of this one."""
    if ufunc in _EXTREMES:
        return np.dtype(np.float32) if is_narrow(dtype) else dtype
    return wide(dtype) if dtype.kind in "fc" or is_narrow(dtype) else dtype


def wide(dtype: np.dtype) -> np.dtype:
    """The dtype that means and spreads are worked out in."""
    return np.result_type(dtype if dtype.kind in "fc" and not is_narrow(dtype) else float, np.float64)
