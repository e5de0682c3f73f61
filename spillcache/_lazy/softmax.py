"""`softmax` and its kin, out of reductions and elementwise steps, so that they split as those do."""

import functools
from typing import Any

import numpy as np

from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.expressions import is_narrow
from spillcache._lazy.operations import converted, elementwise, reduced
from spillcache._lazy.ragged.source import Ragged
from spillcache._lazy.reduce.reductions import reducer_for


def softmax(source: Source, axis: Any) -> Source:
    _, _, powers, total = _terms(source, axis)
    return elementwise(_divide, [powers, total])


def log_softmax(source: Source, axis: Any) -> Source:
    _, centred, _, total = _terms(source, axis)
    return elementwise(_subtract, [centred, elementwise(_log, [total])])


def logsumexp(source: Source, axis: Any) -> Source:
    """It keeps the reduced axes."""
    centre, _, _, total = _terms(source, axis)
    return elementwise(np.add, [centre, elementwise(_log, [total])])


def _terms(source: Source, axis: Any) -> tuple[Source, Source, Source, Source]:
    """The largest value, the values less that, their exponentials, and the sum of those."""
    dtype = source.row_dtype
    if is_narrow(dtype) or dtype.kind in "biu":
        dtype = np.dtype(np.float32 if is_narrow(dtype) else np.float64)
        source = converted(source, dtype)
    if dtype.kind != "f":
        raise TypeError(f"softmax and its kin need real numbers, got {dtype}")

    def along(values: Source, name: str, **options: Any) -> Source:
        reducer = reducer_for(dtype, (1,) * values.ndim, name, axis, False, **options)
        if isinstance(values, Ragged) and 0 in reducer.axes:
            raise ValueError("softmax and its kin cannot go along the samples of a ragged array. Use joined.")
        reducer.dtypes = [dtype]
        return reduced(values, reducer, True)[0]

    centre = elementwise(_finite, [along(source, "max", initial=-np.inf)])
    centred = elementwise(np.subtract, [source, centre])
    powers = elementwise(_exp, [centred])
    return centre, centred, powers, along(powers, "sum")


def _finite(largest: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(largest), largest, 0)


# Masked logits are -inf, and what follows from that is no mishap.
def _quietly(ufunc: np.ufunc, *blocks: np.ndarray) -> Any:
    with np.errstate(all="ignore"):
        return ufunc(*blocks)


_divide, _subtract, _log, _exp = (
    functools.partial(_quietly, f) for f in (np.divide, np.subtract, np.log, np.exp)
)
