"""What NumPy's ufuncs and functions do when they are given a lazy array."""

import contextvars
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from spillcache._base import machine
from spillcache._base.selections import everything
from spillcache._compute import reductions, tiling
from spillcache._compute.products import contract
from spillcache._compute.source import Source
from spillcache._ragged import operations
from spillcache._ragged.source import Ragged
from spillcache._views import operands

if TYPE_CHECKING:
    from spillcache._views.array import Array

# NumPy functions that are not ufuncs, but are elementwise with this many positional arguments.
_ELEMENTWISE: dict[Any, tuple[int, ...]] = {
    np.where: (3,),
    np.clip: (1, 3),
    np.round: (1, 2),
    np.nan_to_num: (1,),
    np.isclose: (2,),
}
# These call a method of their own name if there is one, and ours are lazy.
_LOADING = {
    np.reshape,
    np.transpose,
    np.squeeze,
    np.swapaxes,
    np.moveaxis,
    np.rollaxis,
    np.clip,
    np.round,
    np.around,
}
_caller: contextvars.ContextVar[str | None] = contextvars.ContextVar("caller", default=None)


def load_for_caller(source: Source) -> np.ndarray:
    """All of a source, for a function that needs an ndarray."""
    nbytes, caller = tiling.loaded_nbytes(source, everything(source.shape)), _caller.get()
    # NumPy's functions, such as median, copy what they load.
    machine.require_memory(nbytes * (3 if caller else 1), "loading this array")
    source.budget.announce(
        nbytes,
        f"loading this array for {caller}" if caller else "converting this lazy array",
        "Stream it with a.lazy, a reduction, a.map(...) or a.iter_batches(...), or load it with a[:].",
    )
    return tiling.load_all(source)


def call_ufunc(
    array: "Array", ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    outs = options.get("out", ())
    if any(map(operands.source_of, outs)) or (method == "at" and inputs[0] is array):
        raise TypeError(f"a {type(array).__name__} is read-only, so it cannot be a ufunc's output")
    if method == "__call__" and not ufunc.signature and not outs and "where" not in options:
        return array._apply(functools.partial(ufunc, **options), *inputs, outputs=ufunc.nout)
    name = next((name for name, fold in reductions.FOLDS.items() if fold is ufunc), None)
    if method == "reduce" and name and inputs[0] is array and not outs:
        return array._reduce(name, **{"axis": 0, "out": None, "keepdims": False, "where": True} | options)
    if (
        ufunc is np.matmul
        and method == "__call__"
        and not options
        and (product := _product(array, *inputs)) is not None
    ):
        return product

    def call() -> Any:
        loaded = {key: _loaded(value) for key, value in options.items()}
        return getattr(ufunc, method)(*map(_loaded, inputs), **loaded)

    return _on_behalf_of(f"np.{ufunc.__name__}" + f".{method}" * (method != "__call__"), call)


def call_function(array: "Array", function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if len(args) in _ELEMENTWISE.get(function, ()) and all(map(np.isscalar, options.values())):
        # Blocks are shared within an expression, so nan_to_num must not work in place.
        options = {name: value for name, value in options.items() if name != "copy"}
        return array._apply(functools.partial(function, **options), *args)

    def call() -> Any:
        if function in _LOADING:
            return function(*map(_loaded, args), **{key: _loaded(value) for key, value in options.items()})
        return getattr(function, "_implementation", function)(*args, **options)

    return _on_behalf_of(f"np.{function.__name__}", call)


def _product(array: "Array", left: Any, right: Any) -> Any:
    """`left @ right`, or `None` if both have to be loaded."""
    a, b = operands.array(left), operands.array(right)
    ndims = operations.ndim_of(a), operations.ndim_of(b)
    if isinstance(b, Ragged) or ndims[1] > 2:
        return None
    over_rows = (
        not isinstance(a, Ragged) and ndims[0] <= 2 and (left is not array or a.row_axis == ndims[0] - 1)
    )
    if over_rows and b.row_axis == 0:
        return contract(a, b)
    if left is array and ndims[0] > 1:
        return array._wrap(operations.times(a, _on_behalf_of("@", lambda: operands.plain(right))))
    return None


def _loaded(value: Any) -> Any:
    return np.asarray(value) if operands.source_of(value) else value


def _on_behalf_of(name: str, call: Callable[[], Any]) -> Any:
    context = contextvars.copy_context()
    context.run(_caller.set, _caller.get() or name)
    return context.run(call)
