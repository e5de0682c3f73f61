"""What the handlers share: whose call this is, its arguments as sources, and the size of its result."""

import contextvars
import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from spillcache._base import machine
from spillcache._base.selections import Shape, everything
from spillcache._lazy import operations
from spillcache._lazy.graph.source import Source, budget_of
from spillcache._lazy.nodes.constants import Constant, plain, snapshot
from spillcache._lazy.nodes.lanes import probed
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.source import Ragged

T = TypeVar("T")
Function = Callable[..., Any]
Handlers = dict[Function, Function]

caller: contextvars.ContextVar[str] = contextvars.ContextVar("caller", default="")


class NotCoveredError(Exception):
    """A handler cannot stream this call."""


def covered(condition: object) -> None:
    if not condition:
        raise NotCoveredError


def ndim(value: Any) -> int:
    return np.ndim(value)  # which asks a source for its own


def source(value: object) -> Source:
    """An argument that is read before the call returns."""
    return value if isinstance(value, Source) else Constant(np.atleast_1d(plain(value)))


def dense(value: object) -> Source:
    covered(not isinstance(value, Ragged))
    return source(value)


def operands(values: Iterable[object]) -> list[object]:
    """The operands of an elementwise function. Python's scalars stay, so that they do not widen the dtype."""
    values = list(values)
    budget = budget_of(value for value in values if isinstance(value, Source))

    def operand(value: object) -> object:
        if value is None or isinstance(value, Source | int | float | complex | str | bytes | np.generic):
            return value
        array = snapshot(value, budget)
        return Constant(array) if array.ndim else array

    return list(map(operand, values))


def flat(value: object) -> Source:
    """All values along one axis, for a function that goes by their positions."""
    if operations.has_gaps(values := source(value)):
        raise ValueError(
            f"{caller.get()} goes by position, and some samples have no value. Fill those in with "
            "padded(value), or leave them out with joined."
        )
    return operations.raveled(values)


def loaded(value: T) -> T | np.ndarray:
    """An argument that is needed whole."""
    if isinstance(value, Ragged):
        raise value.not_one_array()
    return load(value) if isinstance(value, Source) else value


def held(value: object, beside: Source) -> object:
    """An argument that every tile needs whole. The tiles of a ragged source are computed later."""
    value = loaded(value)
    return copy.deepcopy(value) if isinstance(beside, Ragged) else value


def load(values: Source) -> np.ndarray:
    """All of a source, on behalf of a function or a conversion, which the caller may not expect to load."""
    nbytes, name = tiling.loaded_nbytes(values, everything(values.shape)), caller.get()
    # NumPy's functions, such as median, copy what they load.
    machine.require_memory(nbytes * (3 if name else 1), "loading this array")
    values.budget.announce(
        nbytes,
        f"loading this array for {name}" if name else "converting this lazy array",
        "Stream it with a.lazy, a reduction, a.map(...) or a.iter_batches(...), or load it with a[:].",
    )
    return tiling.load_all(values)


def result_dtype(function: Function, like: Source, *args: object, **options: object) -> np.dtype:
    """NumPy itself checks the arguments, on a small array like this one."""
    stand_in = np.ones((1,) * like.ndim, like.row_dtype)
    return probed(lambda values: function(values, *args, **options), stand_in).dtype


def announce(made_from: Source, shape: Shape, dtype: DTypeLike) -> None:
    """Before a result of this shape is made."""
    way = "Keep it lazy with a.lazy, a.map(...) or spillcache.concatenate, or use a.iter_batches(...)."
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    made_from.budget.announce(nbytes, f"the result of {caller.get()}", way)


def array_of(result: Source) -> np.ndarray:
    announce(result, result.shape, result.dtype)
    return tiling.load_all(result)


def result_of(result: Source) -> np.ndarray | Source:
    """A function's result as an ndarray, unless it is still ragged: then it stays lazy."""
    return result if isinstance(result, Ragged) else array_of(result)


def written(out: object, result: object, name: str) -> np.ndarray:
    """The caller's `out`, with the result of `name` in it."""
    if not isinstance(result, np.ndarray | np.generic):
        raise TypeError(f"the result of {name} stays lazy, so it cannot be written to out")
    if not isinstance(out, np.ndarray) or out.shape != result.shape:
        raise ValueError(f"out must be an ndarray of shape {result.shape}, got {out!r:.100}")
    np.copyto(out, result, casting="unsafe")
    return out
