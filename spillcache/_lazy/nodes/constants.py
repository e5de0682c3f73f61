"""The caller's own arrays, as sources."""

import numpy as np

from spillcache._base.budget import SPARE_NBYTES, Budget
from spillcache._base.selections import Box, outer_key
from spillcache._base.tensors import as_numpy
from spillcache._lazy.graph.evaluation import read_only
from spillcache._lazy.graph.source import Source


class Constant(Source):
    def __init__(self, values: np.ndarray, budget: Budget | None = None) -> None:
        self.shape, self.dtype, self.budget = values.shape, values.dtype, budget or self.budget
        self._values = read_only(values)

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        return np.asarray(self._values[outer_key(box)])


def plain(value: object) -> np.ndarray:
    """`value` as an ndarray, unless that would lose some of it."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            "a MaskedArray would lose its mask here. Pass .filled(np.nan), or its .data with where=~mask."
        )
    if hasattr(value, "todense") or getattr(value, "is_sparse", False) is True:
        raise TypeError(
            f"expected a dense array, got a sparse {type(value).__name__}. Make it dense, or use it inside "
            "map, as in a.map(lambda rows: rows @ matrix)."
        )
    return as_numpy(value)


def snapshot(value: object, budget: Budget) -> np.ndarray:
    """`value` as it is now, for a lazy result: the caller may refill its buffer before that is read."""
    values = plain(value)
    if isinstance(value, list | tuple | range) or _is_frozen(values):
        return values
    distinct = values[*(slice(None if stride else 1) for stride in values.strides), ...]
    if distinct.nbytes > SPARE_NBYTES:
        way = "An array is used in place if it is read-only, as after values.setflags(write=False)."
        budget.announce(distinct.nbytes, "copying this operand", way)
    return np.broadcast_to(distinct.copy(), values.shape)


def _is_frozen(values: np.ndarray) -> bool:
    """Whether the memory's owner is read-only. A read-only view may still change through its base."""
    while isinstance(values.base, np.ndarray):
        values = values.base
    return not values.flags.writeable and (values.base is None or _is_read_only(values.base))


def _is_read_only(owner: object) -> bool:
    try:
        return memoryview(owner).readonly  # type: ignore[arg-type]
    except TypeError:
        return False
