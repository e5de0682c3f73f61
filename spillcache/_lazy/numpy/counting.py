"""Functions that count values, or gather them in groups. Each tile adds its share to the result."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from spillcache._base.dtypes import is_narrow
from spillcache._base.selections import (
    Box,
    as_array,
    as_slice,
    cuts,
    everything,
    outer_key,
    replaced,
    run_edges,
)
from spillcache._lazy import operations
from spillcache._lazy.graph.source import Source, unreshaped
from spillcache._lazy.nodes import selecting
from spillcache._lazy.nodes.expressions import Elementwise, cast, widened
from spillcache._lazy.numpy import calls
from spillcache._lazy.numpy.calls import Function, T
from spillcache._lazy.passes import indexing, tiling
from spillcache._lazy.ragged.source import Ragged
from spillcache._lazy.reduce import catalog, reductions
from spillcache._lazy.reduce.reducers import Fold

_WORK_NBYTES = 24  # for each element of a tile


def _of_tiles(function: Callable[..., T], *sources: Source) -> Iterator[T]:
    """`function(*blocks)` of sources of one shape, in any order."""
    if not all(sources[0].shape):
        return iter(())
    simpler = unreshaped(sources)
    grid = tiling.Tiling(simpler, everything(simpler[0].shape), _WORK_NBYTES)
    return grid.map(lambda _, *blocks: function(*(block.ravel() for block in blocks)))


def _extremes(source: Source) -> tuple[np.generic, np.generic]:
    reducer = Fold(tuple(range(len(source.shape))), [np.minimum, np.maximum], None, None)
    reducer.dtypes = [source.dtype] * 2
    least, most = reductions.collect(source, reducer)
    return least.flat[0], most.flat[0]


def bincount(function: Function, x: object, /, weights: object = None, minlength: int = 0) -> np.ndarray:
    sources = [calls.dense(each) for each in (x, weights) if each is not None]
    calls.covered(calls.ndim(x) and all(source.shape == sources[0].shape[:1] for source in sources))
    dtype = function(*(np.zeros(1, source.dtype) for source in sources)).dtype
    calls.announce(sources[0], (minlength,), dtype)
    total = np.zeros(minlength, dtype)

    def checked(labels: np.ndarray, weights: np.ndarray | int = 1) -> tuple[np.ndarray, np.ndarray, int]:
        labels = labels.astype(np.intp, copy=False)
        if labels.min() < 0:
            function(labels.min(keepdims=True))  # raises
        return labels, np.asarray(weights, dtype)[()], int(labels.max()) + 1

    for labels, amounts, length in _of_tiles(checked, *sources):
        if length > len(total):
            if total.nbytes <= sources[0].budget.nbytes or length > 2 * len(total):
                calls.announce(sources[0], (length,), dtype)
            total.resize(length, refcheck=False)
        np.add.at(total, labels, amounts)
    return total


def histogram(
    function: Function,
    a: object,
    /,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: object = None,
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    sources = [calls.source(each) for each in (a, weights) if each is not None]
    if weights is not None and any(isinstance(source, Ragged) for source in sources):
        sources = operations.broadcast(*sources)
    sources, bins = list(map(operations.all_values, sources)), calls.loaded(bins)
    calls.covered(not isinstance(bins, str) and sources[0].shape == sources[-1].shape)
    # NumPy's edges for float16 are float16, and it has none for bfloat16.
    source = sources[0] if sources[0].dtype == np.float16 else widened(sources[0])
    source = cast(source, np.uint8) if source.dtype == bool else source
    if range is None and np.ndim(bins) == 0 and all(source.shape):
        range = _extremes(source.unreshaped or source)
    edges = np.histogram_bin_edges(np.empty(0, source.dtype), bins, range)
    if function is np.histogram_bin_edges:
        return edges
    dtype = np.dtype(np.intp) if weights is None else sources[1].dtype
    total = np.zeros(len(edges) - 1, catalog.accumulator(np.add, dtype))

    def counted(values: np.ndarray, *weights: np.ndarray) -> tuple[Any, np.ndarray | int]:
        """Some bins, and what each gains."""
        amounts = weights[0].astype(total.dtype) if weights else None
        if len(total) <= len(values):
            return slice(None), np.histogram(values, bins, range, weights=amounts)[0]
        # Of more bins than values, most gain nothing.
        order = np.argsort(values) if weights else slice(None)
        values = values[order] if weights else np.sort(values)
        inside = (values >= edges[0]) & (values <= edges[-1])
        places = np.minimum(np.searchsorted(edges, values[inside], "right"), len(total)) - 1
        return places, 1 if amounts is None else amounts[order][inside]

    for places, amounts in _of_tiles(counted, source, *sources[1:]):
        np.add.at(total, places, amounts)
    if density:
        return total / np.diff(edges).astype(float) / total.sum(), edges
    return total.astype(dtype, copy=False), edges


def unique(
    function: Function,
    ar: object,
    /,
    return_counts: bool = False,
    return_inverse: bool = False,
    equal_nan: bool = True,
    sorted: bool = True,
) -> np.ndarray | tuple[np.ndarray, ...]:
    source = operations.all_values(calls.source(ar))
    calls.covered((equal_nan or source.dtype.kind in "biuO") and (source is ar or not return_inverse))
    pieces = [(np.empty(0, widened(source).dtype), np.empty(0, np.intp))]
    held, warned = 0, False
    for piece in _of_tiles(lambda block: np.unique(block, return_counts=True), widened(source)):
        pieces.append(piece)
        held += len(piece[0])
        if held > len(pieces[0][0]):  # so each value is merged only a few times
            pieces, held = [_merged(pieces)], 0
            if not warned:
                calls.announce(source, pieces[0][0].shape, f"V{source.dtype.itemsize + 8}")
                warned = len(pieces[0][0]) * (source.dtype.itemsize + 8) > source.budget.nbytes
    values, counts = _merged(pieces)
    results = [values.astype(source.dtype, copy=False)]
    if return_inverse:
        results.append(calls.array_of(Elementwise(functools.partial(_places, values), [widened(source)])))
    return (*results, *[counts] * return_counts) if return_counts or return_inverse else results[0]


def _merged(pieces: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    values = np.concatenate([piece[0] for piece in pieces])
    values.sort()  # `np.unique` would take several times the memory
    firsts = np.ones(len(values), bool)
    firsts[1:] = (values[1:] != values[:-1]) & (values[:-1] == values[:-1])
    values = values[firsts]
    counts = np.zeros(len(values), np.intp)
    for own, amounts in pieces:
        counts[_places(values, own)] += amounts
    return values, counts


def _places(distinct: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Complex NaNs differ in how they sort, and the last of `distinct` stands for them all."""
    return np.minimum(distinct.searchsorted(values), len(distinct) - 1)


def nonzero(function: Function, a: object, /) -> np.ndarray | tuple[np.ndarray, ...]:
    """`nonzero` and its kin count first, so that the positions go straight into the result."""
    flat = function is np.flatnonzero
    mask = cast(calls.flat(a) if flat and isinstance(a, Ragged) else calls.dense(a), bool)
    shape = (1 if flat else mask.ndim, indexing.count_true(mask))
    calls.announce(mask, shape, np.intp)
    if (out := np.empty(shape, np.intp)).size:
        indexing.find_true(mask, out[0])
    for part in map(as_slice, cuts(range(out.shape[1] if len(out) > 1 else 0))):
        out[:, part] = np.unravel_index(out[0, part], mask.shape)
    return out[0] if flat else out.T if function is np.argwhere else tuple(out)


def reduceat(
    function: Any, array: object, /, indices: object, axis: int = 0, dtype: DTypeLike | None = None
) -> np.ndarray:
    """`ufunc.reduceat`, for segments that follow one another."""
    source, ufunc, starts = calls.dense(array), function.__self__, np.asarray(calls.loaded(indices))
    calls.covered(catalog.merges(ufunc) and all(source.shape))
    axis = normalize_axis_index(axis, source.ndim)
    calls.covered(starts.dtype.kind in "iu" and starts.ndim == 1 and len(starts))
    calls.covered((starts[1:] >= starts[:-1]).all())
    if outside := [start for start in starts[[0, -1]].tolist() if not 0 <= start < source.shape[axis]]:
        raise IndexError(
            f"index {outside[0]} out-of-bounds in {ufunc.__name__}.reduceat [0, {source.shape[axis]})"
        )
    result = calls.result_dtype(function, source, [0], axis=axis, dtype=dtype)
    wide = catalog.accumulator(ufunc, result) if is_narrow(source.dtype) else result
    calls.announce(source, replaced(source.shape, axis, len(starts)), result)
    # Each segment begins as its first element, which is all that NumPy gives for an empty one.
    starts, box = starts.astype(np.int64), everything(source.shape)
    out = tiling.load_all(cast(selecting.sliced(source, replaced(box, axis, starts)), wide))

    def reduced(tile: Box, block: np.ndarray) -> tuple[Box, np.ndarray]:
        positions = as_array(tile[axis])
        segments = np.searchsorted(starts, positions, "right") - 1
        rest = (segments >= 0) & (starts[segments] != positions)
        segments, block = segments[rest], block.compress(rest, axis).astype(wide, copy=False)
        firsts = run_edges(segments)[: -1 if len(segments) else 0]
        return replaced(tile, axis, segments[firsts]), function(block, firsts, axis, wide)

    for tile, values in tiling.Tiling([source], box, _WORK_NBYTES).map(reduced):
        out[outer_key(tile)] = ufunc(out[outer_key(tile)], values)
    return out.astype(result, copy=False)


HANDLERS: calls.Handlers = {
    **dict.fromkeys([np.histogram, np.histogram_bin_edges], histogram),
    **dict.fromkeys([np.nonzero, np.flatnonzero, np.argwhere], nonzero),
    np.bincount: bincount,
    np.unique: unique,
}
