"""What the handlers share: whose call this is, its arrays, and the size of its result."""

import contextvars
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from spillcache._base.selections import Shape
from spillcache._lazy import operations
from spillcache._lazy.array import operands
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.lanes import probed
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.source import Ragged

Handlers = dict[Any, Callable[..., Any]]

caller: contextvars.ContextVar[str] = contextvars.ContextVar("caller", default="")


def wrap(source: Source) -> Any:
    from spillcache._lazy.array import arrays, output

    return arrays.wrap(source, output.NUMPY)


def lazy(value: Any) -> Any:
    """A lazy array of anything, that gives NumPy's types."""
    return wrap(operands.array(value))


def flat(value: Any) -> Source:
    """All values along one axis, for a function that goes by their positions."""
    if operations.has_gaps(source := operands.array(value)):
        raise ValueError(
            f"{caller.get()} goes by position, and some samples have no value. Fill those in with "
            "padded(value), or leave them out with joined."
        )
    return operations.raveled(source)


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, ndim)))


def result_dtype(function: Callable[..., Any], source: Source, *args: Any, **options: Any) -> np.dtype:
    """NumPy itself checks the arguments, on a small array like this one."""
    stand_in = np.ones((1,) * source.ndim, source.row_dtype)
    return probed(lambda values: function(values, *args, **options), stand_in).dtype


def announce(source: Source, shape: Shape, dtype: Any) -> None:
    """Before a result of this shape is made from this source."""
    way = "Keep it lazy with a.lazy, a.map(...) or spillcache.concatenate, or use a.iter_batches(...)."
    source.budget.announce(math.prod(shape) * np.dtype(dtype).itemsize, f"the result of {caller.get()}", way)


def result_of(source: Source) -> Any:
    """An ndarray. What is still ragged stays lazy."""
    if isinstance(source, Ragged):
        return wrap(source)
    announce(source, source.shape, source.dtype)
    return tiling.load_all(source)


def into(out: np.ndarray, result: Any) -> np.ndarray:
    if not isinstance(result, np.ndarray | np.generic):
        raise TypeError(f"the result of {caller.get()} is not one array, so it cannot be written to out")
    if out.shape != result.shape:
        raise ValueError(f"out must have shape {result.shape}, got {out.shape}")
    np.copyto(out, result, casting="unsafe")
    return out
