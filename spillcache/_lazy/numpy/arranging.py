"""Selections, joins, products and elementwise functions. Each is read straight into its result."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from spillcache._base.selections import replaced
from spillcache._lazy import operations
from spillcache._lazy.array import operands
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.source import Source, budget_of
from spillcache._lazy.nodes import lanes
from spillcache._lazy.nodes.shaping import moved, reshaped
from spillcache._lazy.numpy import along, calls
from spillcache._lazy.passes import indexing
from spillcache._lazy.ragged.source import Ragged
from spillcache._lazy.reduce.products import contract

# For each join: the shape that it gives an array first, and its axis.
_JOINS: dict[Any, Any] = {
    np.concatenate: lambda a, axis: (a.ravel(), 0) if axis is None else (a, axis),
    np.stack: lambda a, axis: (np.expand_dims(a, axis), axis),
    np.vstack: lambda a, _: (np.atleast_2d(a), 0),
    np.hstack: lambda a, _: (np.atleast_1d(a), int(a.ndim > 1)),
    np.dstack: lambda a, _: (np.atleast_3d(a), 2),
    np.column_stack: lambda a, _: (a if a.ndim > 1 else np.atleast_2d(a).T, 1),
}
# For each function that goes element by element, the arguments that it does so for.
_ELEMENTWISE: dict[Any, tuple[str, ...]] = {
    np.clip: ("a", "a_min", "a_max", "min", "max"),
    np.round: ("a",),
    np.around: ("a",),
    np.nan_to_num: ("x",),
    np.isclose: ("a", "b", "rtol", "atol"),
    np.isin: ("element",),
    np.digitize: ("x",),
    np.searchsorted: ("v",),
    np.interp: ("x",),
}
_FIRST = {np.searchsorted: "a"}


def join(function: Any, arrays: Any, /, axis: Any = 0, dtype: Any = None, casting: Any = "same_kind") -> Any:
    if not isinstance(arrays, list | tuple) or not all(map(np.ndim, arrays)):
        return NotImplemented
    sources = list(map(operands.array, arrays))
    if any(isinstance(source, Ragged) for source in sources):
        return NotImplemented
    # NumPy itself says what the shapes become and checks them, on arrays that take no memory.
    given = [_JOINS[function](np.empty(np.shape(array), "V0"), axis) for array in arrays]
    shapes, axis = [each.shape for each, _ in given], normalize_axis_index(given[0][1], given[0][0].ndim)
    if function is np.stack and len(set(shapes)) > 1:
        raise ValueError("all input arrays must have the same shape")
    np.concatenate([np.empty(replaced(shape, axis, 0), bool) for shape in shapes], axis)
    dtype = np.concatenate([np.empty(0, s.dtype) for s in sources], dtype=dtype, casting=casting).dtype
    sources = list(map(reshaped, sources, shapes))
    alignment.warn_if_misaligned(source.origin for source in sources if source.row_axis != axis)
    edges = np.cumsum([shape[axis] for shape in shapes])
    shape = replaced(shapes[0], axis, int(edges[-1]))
    calls.announce(next(s for s in sources if s.budget is budget_of(sources)), shape, dtype)
    out = np.empty(shape, dtype)
    for part, source in zip(np.split(out, edges[:-1], axis), sources, strict=True):
        lanes.fill(part, source)
    return out


def take(function: Any, a: Any, /, indices: Any, axis: int | None = None, mode: Any = "raise") -> Any:
    if not operands.source_of(a):
        return NotImplemented
    source = calls.flat(a) if axis is None else operands.array(a)
    axis, positions = normalize_axis_index(axis or 0, source.ndim), np.asarray(indices)
    if isinstance(source, Ragged) or positions.dtype.kind not in "biu" or not source.shape[axis]:
        return NotImplemented
    positions, count = positions.astype(np.intp), source.shape[axis]
    np.take([0], 0, mode=mode)  # checks the mode
    positions = (
        positions % count if mode == "wrap" else positions.clip(0, count - 1) if mode == "clip" else positions
    )
    calls.announce(source, replaced(source.shape, axis, positions.size), source.dtype)
    return indexing.read(source, (*[slice(None)] * axis, positions[()]))


def compress(function: Any, condition: Any, /, a: Any, axis: int | None = None) -> Any:
    return take(np.take, a, np.flatnonzero(condition), axis) if np.ndim(condition) == 1 else NotImplemented


def take_along_rows(function: Any, arr: Any, /, indices: Any, axis: int = -1) -> Any:
    """Across the rows, indexing reads only the chunks that it needs. Within them, tiles are quicker."""
    source = operands.array(arr)
    if (
        axis is None
        or isinstance(source, Ragged)
        or normalize_axis_index(axis, source.ndim) != source.row_axis
    ):
        return NotImplemented
    if np.ndim(indices) != len(source.shape):
        return NotImplemented
    given, row = np.shape(indices), source.row_axis
    shape = tuple(n if at == row else max(n, source.shape[at]) for at, n in enumerate(given))
    calls.announce(source, shape, source.dtype)
    return function._implementation(calls.lazy(arr), operands.key(indices), axis)


def flip(function: Any, m: Any, /, axis: Any = None) -> Any:
    source = operands.array(m)
    axes = {np.flipud: (0,), np.fliplr: (1,)}.get(function) or calls.axes_of(axis, source.ndim)
    key = tuple(slice(None, None, -1 if at in axes else None) for at in range(source.ndim))
    calls.result_dtype(function, source)
    return calls.result_of(operations.subscripted(source, key))


def elementwise(function: Any, first: Any, /, **options: Any) -> Any:
    names = _ELEMENTWISE[function]
    options = {_FIRST.get(function, names[0]): first, **options}
    options.pop("copy", None)  # blocks are shared within an expression, so nothing may work in place
    tiled = {name: operands.operand(options.pop(name)) for name in names if name in options}
    if not any(isinstance(each, Source) and each.localities for each in tiled.values()) or "where" in options:
        return NotImplemented
    options = {name: operands.loaded(value) for name, value in options.items()}
    call = functools.partial(_by_name, function, list(tiled), options)
    return calls.result_of(operations.elementwise(call, list(tiled.values())))


def _by_name(function: Any, names: Sequence[str], options: dict[str, Any], *blocks: Any) -> Any:
    return function(**options, **dict(zip(names, blocks, strict=True)))


def matmul(function: Any, left: Any, /, right: Any) -> Any:
    """`left @ right` as an ndarray."""
    a, b = operands.array(left), operands.array(right)
    if isinstance(a, Ragged) or isinstance(b, Ragged) or not all(a.shape + b.shape):
        return NotImplemented
    if len(b.shape) > 2:
        product = along.over_last_axes(np.matmul, a, b, 2)
        return product[..., 0, :] if len(a.shape) == 1 else product
    # The larger is streamed. The other is held, unless both are cut along the axis that they share.
    streams_left = len(a.shape) > 2 or _weight(a) > _weight(b)
    if len(a.shape) <= 2 and (a.row_axis == len(a.shape) - 1 if streams_left else b.row_axis == 0):
        return contract(a, b, calls.caller.get())
    if streams_left:
        return calls.result_of(operations.times(a, np.asarray(right)))
    product = operations.times(moved(b, [1, 0]), np.asarray(left).T)
    return calls.result_of(moved(product, range(len(product.shape))[::-1]))


def _weight(source: Source) -> int:
    return math.prod(source.shape) if source.localities else 0


def dot(function: Any, a: Any, /, b: Any) -> Any:
    """`dot`, `inner` and `vdot`, where they are a product of matrices."""
    if not (np.ndim(a) and 0 < np.ndim(b) <= 2) and function is not np.vdot:
        return NotImplemented
    a, b = calls.lazy(a), calls.lazy(b)
    dtype = lanes.probed(function, np.zeros(1, a.dtype), np.zeros(1, b.dtype)).dtype
    if function is np.vdot:
        a, b = (np.conj(a) if a.dtype.kind == "c" else a).ravel(), b.ravel()
    if isinstance(a._source, Ragged) and not isinstance(b._source, Ragged):
        return a @ (b.T if function is np.inner else b)
    product = matmul(np.matmul, a, b.T if function is np.inner and hasattr(b, "T") else b)
    return product if product is NotImplemented else product.astype(dtype, copy=False)


def vecdot(function: Any, left: Any, /, right: Any) -> Any:
    a, b = operands.array(left), operands.array(right)
    if isinstance(a, Ragged) or isinstance(b, Ragged) or not all(a.shape + b.shape):
        return NotImplemented
    return along.over_last_axes(np.vecdot, a, b, 1)[..., 0][()]


HANDLERS: calls.Handlers = {
    **dict.fromkeys(_JOINS, join),
    **dict.fromkeys(_ELEMENTWISE, elementwise),
    **dict.fromkeys([np.flip, np.flipud, np.fliplr], flip),
    **dict.fromkeys([np.dot, np.inner, np.vdot], dot),
    np.take: take,
    np.compress: compress,
    np.take_along_axis: take_along_rows,
}
