"""Finding the handler of a call of NumPy's, and loading the arrays where there is none."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from spillcache._base.dtypes import is_narrow
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.evaluation import Memo
from spillcache._lazy.graph.source import Source
from spillcache._lazy.numpy import along, arranging, calls, counting, elementwise, multiplying, summaries
from spillcache._lazy.numpy.calls import Function, NotCoveredError
from spillcache._lazy.reduce import catalog

HANDLERS: calls.Handlers = {
    function: handler
    for module in (along, arranging, counting, elementwise, multiplying, summaries)
    for function, handler in module.HANDLERS.items()
}
UFUNC_HANDLERS: dict[str, tuple[Function, ...]] = {
    "reduce": (summaries.reduction, along.along),
    "accumulate": (along.along,),
    "reduceat": (counting.reduceat, along.along),
}
# These only look at the shape or the dtype.
_DESCRIBING = {np.ndim, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj, np.shape, np.size}
_OF_STRINGS_TOO = {np.take, np.take_along_axis, np.compress, np.flip, np.ravel, np.unique, np.astype}
_OF_STRINGS_TOO |= {np.where, np.isin, np.array_equal, *arranging.JOINS, *catalog.METHODS}
# Any other function is taken to pair up the rows of its arrays, if they have as many.
_UNPAIRED = {np.intersect1d, np.union1d, np.setdiff1d, np.setxor1d, np.isin, np.searchsorted, np.digitize}
_UNPAIRED |= {np.outer, np.kron, np.meshgrid, np.append, np.take}
_PAIRED_BY_HANDLER = {*arranging.JOINS, *elementwise.HANDLERS, *multiplying.HANDLERS}

_signature = functools.cache(inspect.signature)


def replaced(value: Any, kind: type, change: Callable[[Any], object]) -> Any:
    """`value`, with `change` made to each instance of `kind` in it, at any depth of its containers."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {name: replaced(item, kind, change) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        items = [replaced(item, kind, change) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return tuple(items) if isinstance(value, tuple) else items
    return value


def call_function(function: Function, args: Sequence[object], options: Mapping[str, object]) -> object:
    if function in _DESCRIBING:
        stand_in = functools.partial(_stand_in, function)
        return function(*replaced(args, Source, stand_in), **replaced(options, Source, stand_in))
    if function is np.where and len(args) == 1:
        function = np.nonzero
    name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
    handlers = [HANDLERS[function]] if function in HANDLERS else []
    arguments = _bound(function, handlers[0], args, options) if handlers else {}
    return _call(name, function, handlers, arguments, (args, options))


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[object], options: dict[str, Any]) -> object:
    outs = options.get("out", ())
    if any(isinstance(target, Source) for target in (inputs[:1] if method == "at" else outs)):
        raise TypeError("a lazy array is read-only, so it cannot be a ufunc's output")
    if method == "__call__" and not ufunc.signature and not outs and "where" not in options:
        return elementwise.applied(functools.partial(ufunc, **options), inputs, ufunc.nout)
    if method == "__call__":
        name, function, names = f"np.{ufunc.__name__}", ufunc, ["left", "right"]
        handlers = [HANDLERS[ufunc]] if ufunc in HANDLERS else []
    else:
        name, function, names = f"np.{ufunc.__name__}.{method}", getattr(ufunc, method), ["array", "indices"]
        handlers = list(UFUNC_HANDLERS.get(method, ()))
    arguments = dict(zip(names, inputs, strict=False)) | ({} if function is ufunc else {"axis": 0}) | options
    return _call(name, function, handlers, arguments | {"out": outs[0] if outs else None}, (inputs, options))


def _call(
    name: str,
    function: Function,
    handlers: Sequence[Function],
    arguments: dict[str, object],
    given: tuple[Sequence[object], Mapping[str, object]],
) -> object:
    """Stream a call, or else load its arrays. `arguments` are what was `given`, by name and in order."""
    sources: list[Source] = []
    if function not in _UNPAIRED and function.__name__ not in ("outer", "reduceat"):
        replaced(given, Source, sources.append)

    def call() -> object:
        alignment.require_paired(() if function in _PAIRED_BY_HANDLER else sources, lambda source: 0)
        with contextlib.suppress(NotCoveredError):
            return _streamed(handlers, function, arguments)
        alignment.require_paired(sources, lambda source: 0)
        args, options = replaced(given, Source, calls.loaded)
        return function(*args, **options)

    context = contextvars.copy_context()
    context.run(calls.caller.set, calls.caller.get() or name)
    return context.run(Memo.current().run, call)


def _bound(
    function: Function, handler: Function, args: Sequence[object], options: Mapping[str, object]
) -> dict[str, object]:
    """The arguments by name: the first, and the others that are not at their defaults."""
    try:
        signature = _signature(function)
    except ValueError:  # older NumPy has none for those written in C
        signature = inspect.signature(functools.partial(handler, function))
    try:
        first, *rest = signature.bind(*args, **options).arguments.items()
    except TypeError:
        return {}
    found = dict([first])
    for name, value in rest:
        if (parameter := signature.parameters[name]).kind is parameter.VAR_KEYWORD:
            found |= value
        elif value is not parameter.default:
            found[name] = value
    return found


def _streamed(handlers: Sequence[Function], function: Function, arguments: dict[str, object]) -> object:
    """The result of the first handler that covers this call."""
    out = arguments.pop("out", None)
    calls.covered(arguments and isinstance(out, np.ndarray | None))
    first = arguments.pop(next(iter(arguments)))
    arrays = first if function in arranging.JOINS and isinstance(first, list | tuple) else [first]
    calls.covered(
        all(_is_covered(each, function in _OF_STRINGS_TOO) for each in (*arrays, *arguments.values()))
    )
    for handler in handlers:
        try:
            _signature(handler).bind(function, first, **arguments)
        except TypeError:
            continue
        try:
            result = handler(function, first, **arguments)
        except NotCoveredError:
            continue
        if out is None:
            return result
        result = calls.result_of(result) if isinstance(result, Source) else result
        return calls.written(out, result, calls.caller.get())
    raise NotCoveredError


def _is_covered(value: object, strings: bool) -> bool:
    """Arrays with rules of their own are not, such as masked ones or Dask's. Nor are lists of lazy ones."""
    if isinstance(value, list | tuple):
        return all(not isinstance(item, Source) and _is_covered(item, strings) for item in value)
    if isinstance(value, Source) or type(value) in (np.ndarray, np.memmap):
        dtype = value.row_dtype if isinstance(value, Source) else np.asarray(value).dtype
        return strings or dtype.kind in "biufc" or is_narrow(dtype)
    return isinstance(value, type) or not hasattr(value, "__array_function__")


def _stand_in(function: Function, source: Source) -> np.ndarray:
    """An array like the source that takes no memory."""
    if None in source.full_shape and function in (np.shape, np.size):
        raise source.not_one_array()
    return np.broadcast_to(np.zeros((), source.row_dtype), [n or 0 for n in source.full_shape])
