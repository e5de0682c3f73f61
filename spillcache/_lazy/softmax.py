"""`softmax` and its kin: one reducer and an elementwise step, so that they split as those do."""

import numpy as np

from spillcache._base.selections import Axes, Box, axes_of
from spillcache._lazy.graph.source import Source
from spillcache._lazy.operations import converted, elementwise, reduced, widened
from spillcache._lazy.ragged.source import Ragged
from spillcache._lazy.reduce import arithmetic
from spillcache._lazy.reduce.arithmetic import Where
from spillcache._lazy.reduce.reducers import Partial, Reducer


def softmax(source: Source, axis: Axes) -> Source:
    return elementwise(_softmax, _with_normalisers(source, axis))


def log_softmax(source: Source, axis: Axes) -> Source:
    return elementwise(_log_softmax, _with_normalisers(source, axis))


def logsumexp(source: Source, axis: Axes) -> Source:
    """The log of the sum of each lane's exponentials. It keeps the reduced axes."""
    return elementwise(_logsumexp, _with_normalisers(source, axis)[1:])


def _with_normalisers(source: Source, axis: Axes) -> list[Source]:
    """The values as floats of at least 32 bits, and the normaliser of each of their lanes."""
    source, axes = widened(source), axes_of(axis, source.ndim)
    if (dtype := source.row_dtype).kind in "biu":
        source = converted(source, np.float64)
    elif dtype.kind != "f":
        raise TypeError(f"softmax and its kin need real numbers, got {dtype}")
    if isinstance(source, Ragged) and 0 in axes:
        raise ValueError("softmax and its kin cannot go along the samples of a ragged array. Use joined.")
    return [source, *reduced(source, _Normaliser(axes, source.row_dtype), True)]


class _Normaliser(Reducer):
    """A `centre`, which is a lane's largest value if that is finite, and the `total` of `exp(lane - centre)`.

    Their sum, `logsumexp`, would round the total away beside a large centre.
    """

    def __init__(self, axes: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(axes)
        self.dtypes = [np.dtype([("centre", dtype), ("total", dtype)])]
        self.work_nbytes = 0 if arithmetic.is_compiled(dtype) else dtype.itemsize

    @np.errstate(all="ignore")  # masked logits are -inf, and what follows from that is no mishap
    def summarise(self, block: np.ndarray, tile: Box, where: Where) -> Partial:
        if len(self.axes) == 1 and block.size:  # quicker than `max` along short lanes
            largest = arithmetic.peaks(block, self.axes[0], True)[0]
        else:
            largest = block.max(self.axes, keepdims=True, initial=-np.inf)
        return largest, np.where(np.isfinite(largest), arithmetic.exponentials(block, self.axes, largest), 0)

    @np.errstate(all="ignore")
    def combine(self, a: Partial, b: Partial) -> Partial:
        largest = np.maximum(a[0], b[0])
        totals = (total * np.exp(np.subtract(own, largest, dtype=np.float64)) for own, total in (a, b))
        return largest, np.where(np.isfinite(largest), sum(totals), 0)

    @np.errstate(all="ignore")
    def finish(self, summary: Partial) -> Partial:
        largest, total = summary
        result, finite = np.empty(largest.shape, self.dtypes[0]), np.isfinite(largest)
        result["centre"] = np.where(finite, largest, 0)
        result["total"] = np.where(finite, total, np.exp(largest))
        return (result,)


@np.errstate(all="ignore")
def _softmax(values: np.ndarray, normalisers: np.ndarray) -> np.ndarray:
    result: np.ndarray = values - normalisers["centre"]
    np.exp(result, out=result)
    result /= normalisers["total"]
    return result


@np.errstate(all="ignore")
def _log_softmax(values: np.ndarray, normalisers: np.ndarray) -> np.ndarray:
    result: np.ndarray = values - normalisers["centre"]
    result -= np.log(normalisers["total"])
    return result


@np.errstate(all="ignore")
def _logsumexp(normalisers: np.ndarray) -> np.ndarray:
    result: np.ndarray = normalisers["centre"] + np.log(normalisers["total"])
    return result
