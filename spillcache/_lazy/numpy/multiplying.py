"""Products of vectors and matrices."""

import functools
import math

import numpy as np

from spillcache._lazy import operations
from spillcache._lazy.aggregates import Result
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.constants import snapshot
from spillcache._lazy.nodes.lanes import Kernel, probed
from spillcache._lazy.nodes.shaping import moved, transposed
from spillcache._lazy.numpy import along, calls
from spillcache._lazy.numpy.calls import Function
from spillcache._lazy.ragged.source import Ragged
from spillcache._lazy.reduce.products import contract


def matmul(function: Function, left: object, /, right: object) -> Result:
    """The product stays lazy if it keeps the rows of `left`."""
    b = calls.dense(right)
    if isinstance(left, Source) and b.ndim <= 2 and left.ndim >= (2 if left.row_axis == 0 else 3):
        _require_paired(left, b)
        return operations.times(left, snapshot(calls.loaded(right), left.budget))
    calls.covered(calls.ndim(left) and calls.ndim(right))
    return _product(calls.dense(left), b)


def _product(a: Source, b: Source) -> np.ndarray:
    _require_paired(a, b)
    calls.covered(all(a.shape + b.shape))
    if b.ndim > 2:
        product = _over_last_axes(np.matmul, a, b, 2)
        return product[..., 0, :] if a.ndim == 1 else product
    # The larger is streamed. The other is held, unless both are cut along the axis that they share.
    streams_left = a.ndim > 2 or _weight(a) > _weight(b)
    if a.ndim <= 2 and (a.row_axis == a.ndim - 1 if streams_left else b.row_axis == 0):
        return contract(a, b, calls.caller.get())
    if streams_left:
        return calls.array_of(operations.times(a, calls.load(b)))
    return calls.array_of(transposed(operations.times(transposed(b), calls.load(a).T)))


def _require_paired(a: Source, b: Source) -> None:
    """A product pairs up samples if they lie along the shared axis, or along an axis of batches."""
    if a.row_axis == a.ndim - 1 and b.row_axis == max(b.ndim - 2, 0):
        alignment.require_paired([a, b], lambda source: 0)
    alignment.require_paired([each for each in (a, b) if each.row_axis < each.ndim - 2])


def _weight(source: Source) -> int:
    return math.prod(source.shape) if source.localities else 0


def dot(function: Function, a: object, /, b: object) -> Result:
    """`dot`, `inner` and `vdot`, where they are a product of matrices."""
    left, right = calls.source(a), calls.source(b)
    if function is np.vdot:
        left = operations.elementwise(np.conj, [left]) if left.row_dtype.kind == "c" else left
        alignment.require_paired([left, right], lambda source: 0)
        left, right = operations.raveled(left), operations.raveled(right)
    else:
        calls.covered(calls.ndim(a) and 0 < calls.ndim(b) <= 2)
    right = transposed(calls.dense(right)) if function is np.inner else calls.dense(right)
    if isinstance(left, Ragged):
        return matmul(np.matmul, left, right)
    dtype = probed(function, np.zeros(1, left.dtype), np.zeros(1, right.dtype)).dtype
    return _product(left, right).astype(dtype, copy=False)


def vecdot(function: Function, left: object, /, right: object) -> Result:
    a, b = calls.dense(left), calls.dense(right)
    calls.covered(all(a.shape + b.shape))
    return _over_last_axes(np.vecdot, a, b, 1)[..., 0][()]


def _over_last_axes(function: Function, left: Source, right: Source, count: int) -> np.ndarray:
    """A function of the last `count` axes of two arrays, such as `matmul`. The others broadcast."""
    ndim = max(left.ndim, right.ndim)
    sources = [moved(s, [*[None] * (ndim - s.ndim), *range(s.ndim)]) for s in (left, right)]
    if function is np.vecdot:
        alignment.require_paired(sources)
    kernel = Kernel(functools.partial(_keeping_axes, function), tuple(range(ndim - count, ndim)))
    return along.of_dense(kernel, sources)


def _keeping_axes(function: Function, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    result = np.asarray(function(left, right))
    return result if result.ndim == left.ndim else result[..., None]


HANDLERS: calls.Handlers = {
    **dict.fromkeys([np.dot, np.inner, np.vdot], dot),
    np.matmul: matmul,
    np.vecdot: vecdot,
}
