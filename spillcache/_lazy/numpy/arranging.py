"""Selections and joins. Each is read straight into its result."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from spillcache._base.selections import Axes, axes_of, replaced
from spillcache._lazy import operations
from spillcache._lazy.aggregates import Result
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.source import Source, budget_of
from spillcache._lazy.nodes.constants import plain
from spillcache._lazy.nodes.shaping import in_order, reshaped
from spillcache._lazy.numpy import along, calls, counting
from spillcache._lazy.numpy.calls import Function
from spillcache._lazy.passes import indexing, tiling

# For each join: the shape that it gives an array first, and its axis.
JOINS: dict[Function, Callable[[np.ndarray, Any], tuple[np.ndarray, int]]] = {
    np.concatenate: lambda a, axis: (a.ravel(), 0) if axis is None else (a, axis),
    np.stack: lambda a, axis: (np.expand_dims(a, axis), axis),
    np.vstack: lambda a, _: (np.atleast_2d(a), 0),
    np.hstack: lambda a, _: (np.atleast_1d(a), int(a.ndim > 1)),
    np.dstack: lambda a, _: (np.atleast_3d(a), 2),
    np.column_stack: lambda a, _: (a if a.ndim > 1 else np.atleast_2d(a).T, 1),
}


def join(
    function: Function,
    arrays: Sequence[object],
    /,
    axis: int | None = 0,
    dtype: DTypeLike | None = None,
    casting: "np._CastingKind" = "same_kind",
) -> np.ndarray:
    calls.covered(isinstance(arrays, list | tuple) and all(map(calls.ndim, arrays)))
    sources = list(map(calls.dense, arrays))
    # NumPy itself says what the shapes become and checks them, on arrays that take no memory.
    given = [JOINS[function](np.empty(source.shape, "V0"), axis) for source in sources]
    shapes, axis = [each.shape for each, _ in given], normalize_axis_index(given[0][1], given[0][0].ndim)
    if function is np.stack and len(set(shapes)) > 1:
        raise ValueError("all input arrays must have the same shape")
    np.concatenate([np.empty(replaced(shape, axis, 0), bool) for shape in shapes], axis)
    dtype = np.concatenate([np.empty(0, s.dtype) for s in sources], dtype=dtype, casting=casting).dtype
    sources = list(map(reshaped, sources, shapes))
    alignment.require_paired([source for source in sources if source.row_axis != axis])
    edges = np.cumsum([shape[axis] for shape in shapes])
    shape = replaced(shapes[0], axis, int(edges[-1]))
    calls.announce(next(s for s in sources if s.budget is budget_of(sources)), shape, dtype)
    out = np.empty(shape, dtype)
    for part, source in zip(np.split(out, edges[:-1], axis), sources, strict=True):
        tiling.fill([part], [source])
    return out


def take(
    function: Function, a: object, /, indices: object, axis: int | None = None, mode: "np._ModeKind" = "raise"
) -> object:
    calls.covered(isinstance(a, Source))
    source = calls.flat(a) if axis is None else calls.dense(a)
    axis, positions = normalize_axis_index(axis or 0, source.ndim), plain(calls.loaded(indices))
    count = source.shape[axis]
    calls.covered(positions.dtype.kind in "biu" and count)
    np.take([0], 0, mode=mode)  # checks the mode
    positions = positions.astype(np.intp)
    if mode in ("wrap", "clip"):
        positions = positions % count if mode == "wrap" else positions.clip(0, count - 1)
    calls.announce(source, replaced(source.shape, axis, positions.size), source.dtype)
    return indexing.read(source, (*[slice(None)] * axis, positions[()]))


def compress(function: Function, condition: object, /, a: object, axis: int | None = None) -> object:
    calls.covered(calls.ndim(condition) == 1)
    return take(np.take, a, counting.nonzero(np.flatnonzero, condition), axis)


def take_along_axis(function: Function, arr: object, /, indices: object, axis: int | None = -1) -> object:
    """Across the rows, indexing reads only the chunks that it needs. Within them, tiles are quicker."""
    source = calls.source(arr)
    if axis is None and calls.ndim(indices) == 1:
        source, axis = calls.flat(arr), 0
    calls.covered(axis is not None)
    if (axis := normalize_axis_index(axis or 0, source.ndim)) != source.row_axis:
        calls.covered(not source.is_text)
        return along.along(function, source, indices=indices, axis=axis)
    calls.covered(calls.dense(source).ndim == calls.ndim(indices))
    if (given := calls.dense(indices)).dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    shape = tuple(n if at == axis else max(n, source.shape[at]) for at, n in enumerate(given.shape))
    calls.announce(source, shape, source.dtype)
    others = np.indices(replaced(source.shape, axis, 1), sparse=True)
    return indexing.read(source, replaced(tuple(others), axis, tiling.load_all(given)))


def flip(function: Function, m: Source, /, axis: Axes = None) -> Result:
    calls.result_dtype(function, m)
    axes = {np.flipud: (0,), np.fliplr: (1,)}.get(function) or axes_of(axis, m.ndim)
    key = tuple(slice(None, None, -1 if at in axes else None) for at in range(m.ndim))
    return calls.result_of(operations.subscripted(m, key))


def ravel(function: Function, a: Source, /, order: str = "C") -> np.ndarray:
    """`np.ravel` reads the rows in stored order, whatever order they go in."""
    return calls.array_of(in_order(calls.dense(a), order)).reshape(-1)


HANDLERS: calls.Handlers = {
    **dict.fromkeys(JOINS, join),
    **dict.fromkeys([np.flip, np.flipud, np.fliplr], flip),
    np.take: take,
    np.compress: compress,
    np.take_along_axis: take_along_axis,
    np.ravel: ravel,
}
