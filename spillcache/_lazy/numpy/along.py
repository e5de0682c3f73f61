"""Functions that work along some axes. Each is NumPy's own, run on tiles that are cut from the other axes."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from spillcache._base.dtypes import is_narrow
from spillcache._base.rereads import MAX_QUIET_PASSES
from spillcache._base.selections import Axes, as_slice, axes_of, cuts, replaced
from spillcache._lazy import operations
from spillcache._lazy.aggregates import Result
from spillcache._lazy.graph.source import Source, budget_of
from spillcache._lazy.nodes import lanes
from spillcache._lazy.nodes.expressions import cast
from spillcache._lazy.nodes.lanes import Along, Kernel
from spillcache._lazy.numpy import calls
from spillcache._lazy.numpy.calls import Function
from spillcache._lazy.ragged.agreement import require_same_rows
from spillcache._lazy.ragged.lanes import RowsAlong, needs_whole_rows
from spillcache._lazy.ragged.rows import as_ragged
from spillcache._lazy.ragged.rowwise import Emptied
from spillcache._lazy.ragged.source import Ragged
from spillcache._lazy.reduce import ranking

Options = dict[str, Any]  # a function's other arguments, by name

_MEDIANS = (np.median, np.nanmedian)
_PERCENTILES = (np.percentile, np.nanpercentile)
_QUANTILES: tuple[Function, ...] = (*_MEDIANS, *_PERCENTILES, np.quantile, np.nanquantile)
_REDUCING: set[Function] = {*_QUANTILES, np.linalg.norm, np.trapezoid}
_FLATTENING: set[Function] = {np.sort, np.argsort, np.partition, np.argpartition, np.repeat, np.delete}
_FLATTENING |= {np.cumsum, np.cumprod, np.nancumsum, np.nancumprod}  # when their axis is `None`
_OTHERS: set[Function] = {np.diff, np.roll, np.gradient, np.unwrap, np.packbits, np.unpackbits}
_OTHERS |= {np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft}
_LAST_AXIS = {np.sort, np.argsort, np.partition, np.argpartition, np.trapezoid}
_LAST_AXIS |= _OTHERS - {np.roll, np.gradient, np.packbits, np.unpackbits}  # by default
# Arguments that are cut as the array is, if they have its axes.
_TILED = ("indices", "prepend", "append", "x")
_SAME_FOR_ALL = ("q", "kth", "repeats", "obj", "shift", *_TILED)  # other arrays that suit every tile
_SORTS = (np.sort, np.partition)
_RUNNING = {np.cumsum: np.add, np.cumprod: np.multiply}
_RANKING_COST = 3  # of a pass that counts keys, against one that fills a strip


class _Call:
    """A function with its arguments, whose result keeps every axis. `q` goes on the first reduced one."""

    def __init__(self, function: Function, axis: Axes, names: Sequence[str], options: Options) -> None:
        self._function, self._axis, self._names, self._options = function, axis, names, options

    def __call__(self, block: np.ndarray, *others: np.ndarray) -> np.ndarray:
        options = self._options | dict(zip(self._names, others, strict=True))
        axes = axes_of(self._axis, block.ndim)
        if self._function in _QUANTILES and not block.size:  # as its mean is, an empty row's median is NaN
            lane = [1 if axis in axes else n or 1 for axis, n in enumerate(block.shape)]
            if (result := self(np.zeros(lane, block.dtype))).dtype.kind not in "biu":
                shape = [result.shape[at] if at in axes else n for at, n in enumerate(block.shape)]
                return np.full(shape, np.nan, result.dtype)
        if self._function in _QUANTILES and len(axes) == 1:
            # NumPy sorts with vector instructions, several times as fast as it selects among unsorted values.
            block = np.array(np.moveaxis(block, axes[0], -1), order="C")
            block.sort()
            block, options = np.moveaxis(block, -1, axes[0]), options | {"overwrite_input": True}
        result = np.asarray(self._function(block, axis=self._axis, **options))
        if "q" in options:
            others_shape = [n for axis, n in enumerate(block.shape) if axis not in axes]
            result = np.moveaxis(result.reshape(np.size(options["q"]), *others_shape), 0, axes[0])
            return np.expand_dims(result, axes[1:])
        return np.expand_dims(result, axes) if result.ndim < block.ndim else result


def along(
    function: Function, array: object, /, axis: Any = ..., *, keepdims: bool = False, **options: Any
) -> Result:
    if axis is ...:
        axis = -1 if function in _LAST_AXIS else None
    options.pop("overwrite_input", None)
    source, reduces = calls.source(array), function in _REDUCING or function.__name__ == "reduce"
    tiled = {name: options.pop(name) for name in _TILED if np.ndim(options.get(name, 0)) > 1}
    if axis is None and function in _FLATTENING and not tiled:
        source, axis = calls.flat(array), 0
    axes, shape = axes_of(axis, source.ndim), source.full_shape
    calls.covered(
        axes and (reduces or (axis is not None and (function is not np.gradient or len(axes) == 1)))
    )
    calls.covered(not any(np.ndim(value) for name, value in options.items() if name not in _SAME_FOR_ALL))
    others = [calls.source(v if isinstance(v, Source) else calls.held(v, source)) for v in tiled.values()]
    calls.covered(
        all(s.ndim == source.ndim and (all(s.shape) or isinstance(s, Ragged)) for s in (source, *others))
    )
    options = {name: calls.held(value, source) for name, value in options.items()}
    if isinstance(source, Ragged) and 0 in axes:
        calls.covered(function in _QUANTILES)
        source, axis, _ = operations.over_samples(source, axes, None)
    if function in _QUANTILES and source.unreshaped and len(axes_of(axis, source.ndim)) == source.ndim:
        source, axis = source.unreshaped, None  # the shape plays no part
    if not isinstance(source, Ragged) and _fits_its_result(function, source, axes):
        return _in_place(function, source, axes[0], options)
    kernel = Kernel(_Call(function, axis, list(tiled), options), axes_of(axis, source.ndim))
    if function in _QUANTILES and _better_ranked(source, kernel.axes, options):
        result = _ranked(function, source, kernel.axes, options)
    else:
        sources = [source, *others]
        ragged = any(isinstance(each, Ragged) for each in sources)
        found = _of_rows(kernel, sources, reduces) if ragged else of_dense(kernel, sources)
        if isinstance(found, Source):
            return _still_ragged(found, axes if reduces and not keepdims else (), options)
        result = np.moveaxis(found[..., None], kernel.axes[0] if "q" in options else -1, 0)
    if not reduces:
        return result[0, ...]
    kept = [1 if at in axes else n or 0 for at, n in enumerate(shape) if keepdims or at not in axes]
    return result.reshape([*np.shape(options.get("q", 0)), *kept])[()]


def _fits_its_result(function: Function, source: Source, axes: Sequence[int]) -> bool:
    """Whether a call is a sort or a running total, of lanes too long to copy."""
    sorts = function in _SORTS and not is_narrow(source.dtype)
    if len(axes) > 1 or not (sorts or function in _RUNNING or function.__name__ == "accumulate"):
        return False
    return lanes.lane_nbytes(source.shape, source.dtype, axes) > lanes.strip_nbytes(source.budget)


def _in_place(function: Any, source: Source, axis: int, options: Options) -> np.ndarray:
    dtype = source.dtype if function in _SORTS else calls.result_dtype(function, source, axis=axis, **options)
    out = calls.array_of(cast(source, dtype))
    if function in _SORTS:
        getattr(out, function.__name__)(axis=axis, **options)
        return out
    ufunc, wide = _RUNNING.get(function) or function.__self__, np.float64 if is_narrow(dtype) else dtype
    for at in np.ndindex(replaced(out.shape, axis)):
        lane, last = np.moveaxis(out, axis, -1)[at], np.empty(0, wide)
        for part in map(as_slice, cuts(range(len(lane)))):
            totals = ufunc.accumulate(np.concatenate([last, lane[part]], dtype=wide), dtype=wide)
            lane[part], last = totals[len(last) :], totals[-1:]
    return out


def of_dense(kernel: Kernel, sources: Sequence[Source]) -> np.ndarray:
    nbytes = sum(lanes.lane_nbytes(source.shape, source.dtype, kernel.axes) for source in sources)
    lanes.announce_lane(budget_of(sources), nbytes, calls.caller.get())
    result = Along(kernel, sources)
    calls.announce(result, result.shape, result.dtype)
    return lanes.load(result)


def _of_rows(kernel: Kernel, sources: Sequence[Source], reduces: bool) -> np.ndarray | Source:
    rows = list(map(as_ragged, sources))
    axes = range(1, rows[0].ndim) if needs_whole_rows(kernel, reduces) else kernel.axes
    nbytes = sum(lanes.lane_nbytes((1, *each.bounds.padded), each.row_dtype, axes) for each in rows)
    lanes.announce_lane(budget_of(rows), nbytes, calls.caller.get())
    others = [at for at in range(rows[0].row_ndim) if at + 1 not in kernel.axes]
    require_same_rows(rows, others, calls.caller.get())
    if reduces and rows[0].optional and all(rows[0].row_shape[at] is not None for at in others):
        rows[0] = Emptied(rows[0], kernel.axes[0])
    return calls.result_of(operations.settled(RowsAlong(kernel, rows, reduces)))


def _still_ragged(source: Source, dropped: Sequence[int], options: Options) -> Result:
    if np.ndim(options.get("q", 0)):
        raise ValueError("a result that is ragged keeps its samples on axis 0, so ask for one q at a time")
    key = tuple(0 if axis in dropped else slice(None) for axis in range(source.ndim))
    return calls.result_of(operations.subscripted(source, key))


def _better_ranked(source: Source, axes: tuple[int, ...], options: Options) -> bool:
    """Whether a lane is too large to hold, or the strips would be too many."""
    method, room = options.get("method", "linear"), lanes.strip_nbytes(source.budget)
    if isinstance(source, Ragged) or source.dtype.kind in "bc" or method not in ranking.POSITIONS:
        return False
    if lanes.lane_nbytes(source.shape, source.dtype, axes) > room:
        return True
    strips = math.prod(source.shape) * source.dtype.itemsize / room if source.row_axis in axes else 0
    passes = ranking.passes(source, axes, np.size(options.get("q", 0)))
    return strips > _RANKING_COST * passes or strips > MAX_QUIET_PASSES >= passes


def _ranked(function: Function, source: Source, axes: tuple[int, ...], options: Options) -> np.ndarray:
    dtype = calls.result_dtype(function, source, **options)
    q = np.asarray(options.get("q", 0.5), np.float64).ravel() / (100 if function in _PERCENTILES else 1)
    shape = (len(q), *(1 if axis in axes else n for axis, n in enumerate(source.shape)))
    calls.announce(source, shape, dtype)
    out, skips = np.empty(shape, dtype), function.__name__.startswith("nan")
    method = "median" if function in _MEDIANS else options.get("method", "linear")
    ranking.quantiles(source, axes, q, method, skips, out)
    if skips and np.isnan(out).any():
        warnings.warn("All-NaN slice encountered", RuntimeWarning, stacklevel=2)
    return out


HANDLERS: calls.Handlers = dict.fromkeys(_REDUCING | _FLATTENING | _OTHERS, along)
