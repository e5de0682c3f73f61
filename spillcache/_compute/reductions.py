"""Streaming a source through a reducer, with NumPy's arguments and results."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from spillcache._base import checks, machine, threads
from spillcache._base.selections import Box, compose, outer_key, tiles
from spillcache._compute.expressions import Constant, Elementwise
from spillcache._compute.reducers import Fold, Histogram, Mean, Position, Reducer, Spread, Summary, Top
from spillcache._compute.source import Source
from spillcache._compute.tiling import Tiling, allowance
from spillcache._format import dtypes

FOLDS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "any": np.logical_or, "all": np.logical_and}
_ACCUMULATING = ("sum", "mean", "std", "var")
_SUMMARY_NBYTES = 48  # for each element of a summary: its parts, and those of the next few tiles


def reduce(
    source: Source,
    name: str,
    axis: Any,
    *,
    out: np.ndarray | None = None,
    keepdims: bool = False,
    where: Any = True,
    **options: Any,
) -> Any:
    """`options` are NumPy's `dtype`, `initial` and `ddof`, where `None` means not given."""
    options = {key: value for key, value in options.items() if value is not None}
    dtype, ndim = source.dtype, len(source.shape)
    if name in _ACCUMULATING and (dtype.kind in "fc" or dtype.name in dtypes.AS_BITS):
        dtype = np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
    if not all(source.shape):
        result = getattr(np.empty(source.shape, dtype), name)(axis, keepdims=keepdims, **options)
    else:
        # NumPy itself checks the arguments, and says what dtype comes out.
        stand_in = options | ({} if where is True else {"where": np.ones(1, bool)}) | {"keepdims": True}
        stand_in.pop("ddof", None)
        dtype = getattr(np.zeros((1,) * ndim, dtype), name)(axis, **stand_in).dtype
        axes = tuple(range(ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, ndim)))
        reducer = _reducer(source, name, axes, dtype, options)
        (result,) = _collect(
            _widened(source), reducer, [dtype], None if where is True else _mask(source, where)
        )
        result = result if keepdims else result.squeeze(axes)[()]
    if out is None:
        return result
    if not isinstance(out, np.ndarray) or out.shape != np.shape(result):
        raise ValueError(f"out must be an ndarray of shape {np.shape(result)}, got {out!r:.100}")
    np.copyto(out, result, casting="unsafe")
    return out


def topk(source: Source, k: int, axis: int, largest: bool) -> tuple[np.ndarray, np.ndarray]:
    axis = normalize_axis_index(axis, len(source.shape))
    if checks.integer("k", k, least=0) > source.shape[axis]:
        raise ValueError(f"k must be at most {source.shape[axis]}, the length of axis {axis}, got {k}")
    values, positions = _collect(
        _widened(source), Top(axis, int(k), largest), [source.dtype, np.dtype(np.int64)]
    )
    return values, positions


def histogram(source: Source, bins: Any, limits: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(bins, str):
        raise TypeError(
            f"bins must be a number of bins or their edges, got {bins!r}, which needs all the data at once"
        )
    source = cast(source, np.uint8) if source.dtype == bool else _widened(source)
    axes = tuple(range(len(source.shape)))
    counts, edges = np.histogram(np.empty(0, source.dtype), bins, limits)
    if not all(source.shape):
        return counts, edges
    if limits is None and np.ndim(bins) == 0:
        ends = _collect(source, Fold(axes, [np.minimum, np.maximum], None, None), [source.dtype] * 2)
        limits = tuple(end.flat[0] for end in ends)
        edges = np.histogram_bin_edges(np.empty(0, source.dtype), bins, limits)
    ((_, (counts,)),) = _summaries(source, Histogram(axes, bins, limits), None)
    return counts, edges


def cast(source: Source, dtype: Any) -> Source:
    converted = Elementwise(operator.methodcaller("astype", dtype), [source])
    # As `str` or `bytes`, each block of strings would get a width of its own.
    return cast(converted, object) if source.dtype == object and not np.dtype(dtype).itemsize else converted


def _reducer(
    source: Source, name: str, axes: tuple[int, ...], dtype: np.dtype, options: dict[str, Any]
) -> Reducer:
    if name in FOLDS:
        return Fold(axes, [FOLDS[name]], None if name in ("min", "max") else dtype, options.get("initial"))
    if name in ("argmin", "argmax"):
        return Position(axes, name, source.shape)
    wide = np.dtype(np.complex128 if source.dtype.kind == "c" else np.float64)
    return Mean(axes, wide) if name == "mean" else Spread(axes, wide, options.get("ddof", 0), name == "std")


def _widened(source: Source) -> Source:
    """NumPy is slow with floats narrower than float32, and does not sort all of them."""
    narrow = source.dtype == np.float16 or source.dtype.name in dtypes.AS_BITS
    return cast(source, np.float32) if narrow else source


def _mask(source: Source, where: Any) -> Source:
    where = where if isinstance(where, Source) else Constant(np.atleast_1d(where))
    mask = Elementwise(_spread, [source, where])
    if where.dtype != bool or mask.shape != source.shape:
        raise ValueError(
            f"where must be booleans that broadcast to {source.shape}, got {where.dtype} {where.shape}"
        )
    return mask


def _spread(block: np.ndarray, where: np.ndarray) -> np.ndarray:
    return np.broadcast_arrays(block, where)[1]


def _collect(
    source: Source, reducer: Reducer, kinds: list[np.dtype], where: Source | None = None
) -> list[np.ndarray]:
    shape = tuple(reducer.length if axis in reducer.axes else n for axis, n in enumerate(source.shape))
    machine.require_memory(math.prod(shape) * sum(dtype.itemsize for dtype in kinds), "the result")
    results = [np.empty(shape, dtype) for dtype in kinds]
    if all(shape):
        for tile, summary in _summaries(source, reducer, where):
            key = outer_key(
                tuple(range(shape[axis]) if axis in reducer.axes else s for axis, s in enumerate(tile))
            )
            for result, values in zip(results, reducer.finish(summary), strict=True):
                result[key] = values
    return results


def _summaries(source: Source, reducer: Reducer, where: Source | None) -> Iterator[tuple[Box, Summary]]:
    """For each box of the result in turn: one of its tiles, and the summary of them all."""
    # Over the rows, a summary is kept for every column. If that is too much, it takes several passes.
    across = [axis for axis in range(1, len(source.shape)) if axis not in reducer.axes]
    most = max(1, source.budget.nbytes // (_SUMMARY_NBYTES * reducer.length))
    if 0 not in reducer.axes or reducer.length == 1:  # tiles are narrow enough as they are
        across = []
    for key in tiles(tuple(source.shape[axis] for axis in across), most):
        parts = dict(zip(across, key, strict=True))
        box = tuple(range(n)[parts.get(axis, slice(None))] for axis, n in enumerate(source.shape))
        for tile, summary in _one_pass(source, box, reducer, where):
            yield tuple(map(compose, box, tile)), summary


def _one_pass(
    source: Source, box: Box, reducer: Reducer, where: Source | None
) -> Iterator[tuple[Box, Summary]]:
    kept = [axis for axis in range(len(source.shape)) if axis not in reducer.axes]
    # A tile's summary is as large as the tile unless the tile is long on a reduced axis.
    row_nbytes = math.prod(source.shape[1:]) * source.dtype.itemsize
    extents = (min(source.shape[0], allowance(source.budget) // (2 * row_nbytes) or 1), *source.shape[1:])
    shrinks = math.prod(extents[axis] for axis in reducer.axes)
    work_nbytes = reducer.work_nbytes + _SUMMARY_NBYTES * reducer.length // max(shrinks, 4 * reducer.length)
    grid = Tiling(source, box, work_nbytes, [where] if where else [])
    layout = np.argsort([*kept, *reducer.axes]).tolist()

    def summarise(job: tuple[int, Box]) -> tuple[int, Box, Summary]:
        tile = tuple(job[1][place] for place in layout)
        block, *mask = grid.evaluate(tile)
        return job[0], tile, reducer.summarise(block, tile, mask[0] if mask else True)

    jobs = (
        (n, box + rest) for n, box in enumerate(grid.product(kept)) for rest in grid.product(reducer.axes)
    )
    for _, group in itertools.groupby(
        threads.map_in_order(summarise, jobs, grid.width), operator.itemgetter(0)
    ):
        _, tile, first = next(group)
        yield tile, functools.reduce(reducer.combine, (done[2] for done in group), first)  # noqa: B031
