"""`softmax` and its kin, out of reducers and elementwise steps, so that they split as those do."""

import functools

import numpy as np

from spillcache._base.selections import Axes, Box, axes_of
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.expressions import is_narrow
from spillcache._lazy.operations import converted, elementwise, reduced
from spillcache._lazy.ragged.source import Ragged
from spillcache._lazy.reduce import arithmetic
from spillcache._lazy.reduce.arithmetic import Where
from spillcache._lazy.reduce.reducers import Fold, Reducer, Summary


def softmax(source: Source, axis: Axes) -> Source:
    _, powers, total = _terms(source, axis)
    return elementwise(_divide, [powers, total])


def log_softmax(source: Source, axis: Axes) -> Source:
    centred, _, total = _terms(source, axis)
    return elementwise(_subtract, [centred, elementwise(_log, [total])])


def logsumexp(source: Source, axis: Axes) -> Source:
    """The result keeps the reduced axes."""
    source = _real(source)
    return reduced(source, _LogSumExp(_axes(source, axis), source.row_dtype), True)[0]


class _LogSumExp(Reducer):
    """A summary is the result for a part of each lane, in float64."""

    def __init__(self, axes: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(axes)
        self.dtypes, self.work_nbytes = [dtype], 0 if arithmetic.is_compiled(dtype) else dtype.itemsize

    def summarise(self, block: np.ndarray, tile: Box, where: Where) -> Summary:
        if len(self.axes) == 1 and block.size:  # quicker than `max` along short lanes
            largest = arithmetic.peaks(block, self.axes[0], True)[0]
        else:
            largest = block.max(self.axes, keepdims=True, initial=-np.inf)
        with np.errstate(all="ignore"):
            logs = np.log(arithmetic.exponentials(block, self.axes, largest))
            return (np.where(np.isfinite(largest), largest + logs, largest),)

    def combine(self, a: Summary, b: Summary) -> Summary:
        return (_quietly(np.logaddexp, a[0], b[0]),)


def _terms(source: Source, axis: Axes) -> tuple[Source, Source, Source]:
    """The values less the largest, their exponentials, and the sum of those."""
    source = _real(source)
    axes = _axes(source, axis)

    def along(values: Source, reducer: Reducer) -> Source:
        reducer.dtypes = [source.row_dtype]
        return reduced(values, reducer, True)[0]

    centre = elementwise(_finite, [along(source, Fold(axes, [np.maximum], None, -np.inf))])
    centred = elementwise(np.subtract, [source, centre])
    powers = elementwise(_exp, [centred])
    return centred, powers, along(powers, Fold(axes, [np.add], np.dtype(np.float64), None))


def _real(source: Source) -> Source:
    dtype = source.row_dtype
    if is_narrow(dtype) or dtype.kind in "biu":
        return converted(source, np.float32 if is_narrow(dtype) else np.float64)
    if dtype.kind != "f":
        raise TypeError(f"softmax and its kin need real numbers, got {dtype}")
    return source


def _axes(source: Source, axis: Axes) -> tuple[int, ...]:
    axes = axes_of(axis, source.ndim)
    if isinstance(source, Ragged) and 0 in axes:
        raise ValueError("softmax and its kin cannot go along the samples of a ragged array. Use joined.")
    return axes


def _finite(largest: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(largest), largest, 0)


# Masked logits are -inf, and what follows from that is no mishap.
def _quietly(ufunc: np.ufunc, *blocks: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(ufunc(*blocks))


_divide, _subtract, _log, _exp = (
    functools.partial(_quietly, f) for f in (np.divide, np.subtract, np.log, np.exp)
)
