"""What NumPy's ufuncs and functions do when they are given a lazy array."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from spillcache._base import machine
from spillcache._base.selections import everything
from spillcache._lazy import operations
from spillcache._lazy.array import operands
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.expressions import is_narrow
from spillcache._lazy.numpy import along, arranging, calls, counting, summaries
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.source import Ragged
from spillcache._lazy.reduce import reductions

if TYPE_CHECKING:
    from spillcache._lazy.array.arrays import Array

# NumPy functions that are not ufuncs, but are elementwise with this many positional arguments.
_ELEMENTWISE: dict[Any, tuple[int, ...]] = {
    np.where: (3,),
    np.clip: (1, 3),
    np.round: (1, 2),
    np.nan_to_num: (1,),
    np.isclose: (2,),
}
# These call a method of their own name if there is one, and ours are lazy. Or they index, which
# never warns, or answer False to any error in loading.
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
    np.array_equal,
    np.array_equiv,
    np.lexsort,
    np.flip,
    np.take_along_axis,
}
_INDEXING = (np.flip, np.take_along_axis)  # they give what `a[key]` does, which may be a tensor
_TABLES = (summaries.HANDLERS, counting.HANDLERS, arranging.HANDLERS, along.IN_PLACE, along.HANDLERS)
_OF_UFUNCS: dict[Any, list[Callable[..., Any]]] = {
    "reduce": [summaries.fold, along.along],
    "accumulate": [along.in_place, along.along],
    "reduceat": [counting.reduceat, along.along],
    np.matmul: [arranging.matmul],
    np.vecdot: [arranging.vecdot],
}


def load_for_caller(source: Source) -> np.ndarray:
    """All of a source, for a function that needs an ndarray."""
    nbytes, caller = tiling.loaded_nbytes(source, everything(source.shape)), calls.caller.get()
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
    as_method = name == "sum" or (name and options.get("dtype") is None)
    if method == "reduce" and as_method and inputs[0] is array and not outs:
        return array._reduce(name, **{"axis": 0, "out": None, "keepdims": False, "where": True} | options)
    if ufunc is np.matmul and method == "__call__" and not options and _keeps_rows(array, *inputs):
        matrix = _on_behalf_of("@", lambda: operands.plain(inputs[1]))
        return array._wrap(operations.times(array._source, matrix))

    def call() -> Any:
        function, arguments = getattr(ufunc, method), options | ({"out": outs[0]} if outs else {})
        if method != "__call__":
            arguments.setdefault("axis", 0)
        arguments |= zip(["right" if method == "__call__" else "indices"], inputs[1:], strict=False)
        handlers = _OF_UFUNCS.get(ufunc if method == "__call__" else method, [])
        if (result := _streamed(handlers, function, inputs[0], arguments)) is not NotImplemented:
            return result
        return _on_loaded(function, inputs, options)

    return _on_behalf_of(f"np.{ufunc.__name__}" + f".{method}" * (method != "__call__"), call)


def call_function(array: "Array", function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if len(args) in _ELEMENTWISE.get(function, ()) and all(map(np.isscalar, options.values())):
        # Blocks are shared within an expression, so nan_to_num must not work in place.
        options = {name: value for name, value in options.items() if name != "copy"}
        return array._apply(functools.partial(function, **options), *args)
    if function is np.astype and args[0] is array:
        return array.astype(args[1])

    def call() -> Any:
        if handlers := [table[function] for table in _TABLES if function in table]:
            result = _streamed(handlers, function, *_bound(function, handlers[0], args, options))
            if result is not NotImplemented:
                return result
        implementation = getattr(function, "_implementation", function)
        return (
            _on_loaded(function, args, options) if function in _LOADING else implementation(*args, **options)
        )

    result = _on_behalf_of(f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}", call)
    return array._output(result) if function in _INDEXING and args and args[0] is array else result


def _keeps_rows(array: "Array", left: Any, right: Any) -> bool:
    """Whether `left @ right` is lazy."""
    if (
        left is not array
        or array.ndim < 2
        or np.ndim(right) > 2
        or isinstance(operands.source_of(right), Ragged)
    ):
        return False
    return bool(array.ndim > 2 or array._source.row_axis == 0)


_signature = functools.cache(inspect.signature)


def _bound(
    function: Any, handler: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The first argument, and by name the others that are not at their defaults."""
    try:
        signature = _signature(function)
    except ValueError:  # older NumPy has none for those written in C
        signature = inspect.signature(functools.partial(handler, function))
    try:
        (_, first), *rest = signature.bind(*args, **options).arguments.items()
    except TypeError:
        return None, {}
    return first, {name: value for name, value in rest if value is not signature.parameters[name].default}


def _streamed(
    handlers: Sequence[Callable[..., Any]], function: Any, first: Any, arguments: dict[str, Any]
) -> Any:
    """The result of the first handler that covers this call, or `NotImplemented`."""
    out = arguments.pop("out", None)
    covered = function is np.take or all(map(_is_covered, [first, *arguments.values()]))
    if first is None or not covered or not isinstance(out, np.ndarray | None):
        return NotImplemented
    for handler in handlers:
        try:
            _signature(handler).bind(function, first, **arguments)
        except TypeError:
            continue
        if (result := handler(function, first, **arguments)) is not NotImplemented:
            return result if out is None else calls.into(out, result)
    return NotImplemented


def _is_covered(value: Any) -> bool:
    """Arrays of strings are not, nor those with rules of their own, such as masked ones."""
    if isinstance(value, list | tuple):
        return all(not isinstance(item, str | bytes) and _is_covered(item) for item in value)
    if operands.source_of(value) or type(value) in (np.ndarray, np.memmap):
        return value.dtype.kind in "biufc" or is_narrow(value.dtype)
    return isinstance(value, type) or not hasattr(value, "__array_function__")


def _on_loaded(function: Callable[..., Any], args: Iterable[Any], options: dict[str, Any]) -> Any:
    return function(*map(operands.loaded, args), **{name: operands.loaded(v) for name, v in options.items()})


def _on_behalf_of(name: str, call: Callable[[], Any]) -> Any:
    context = contextvars.copy_context()
    context.run(calls.caller.set, calls.caller.get() or name)
    return context.run(call)
