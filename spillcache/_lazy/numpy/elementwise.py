"""Functions that go element by element, and comparisons of whole arrays that are made of those."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from spillcache._lazy import aggregates, operations
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.source import Source, budget_of
from spillcache._lazy.nodes.constants import plain, snapshot
from spillcache._lazy.numpy import calls
from spillcache._lazy.numpy.calls import Function
from spillcache._lazy.passes import iteration
from spillcache._lazy.ragged.agreement import same_shapes
from spillcache._lazy.ragged.objects import from_rows

# For each function: its first argument, and those that it goes through element by element.
_LAZY: dict[Function, tuple[str, list[str]]] = {
    np.clip: ("a", ["a", "a_min", "a_max", "min", "max"]),
    np.round: ("a", ["a"]),
    np.nan_to_num: ("x", ["x", "nan", "posinf", "neginf"]),
    np.isclose: ("a", ["a", "b", "rtol", "atol"]),
}
_STREAMED: dict[Function, tuple[str, list[str]]] = {
    np.around: ("a", ["a"]),
    np.isposinf: ("x", ["x"]),
    np.isneginf: ("x", ["x"]),
    np.digitize: ("x", ["x"]),
    np.searchsorted: ("a", ["v"]),
    np.interp: ("x", ["x"]),
}


def applied(function: Function, values: Sequence[object], outputs: int = 1) -> Source | tuple[Source, ...]:
    """A ufunc or an operator, lazily."""
    operands = calls.operands(values)
    if outputs == 1:
        return operations.elementwise(function, operands)
    each = (functools.partial(_one_result, function, output) for output in range(outputs))
    return tuple(operations.elementwise(one, operands) for one in each)


def _one_result(function: Function, output: int, *blocks: object) -> object:
    return function(*blocks)[output]


def by_element(function: Function, first: object, /, **options: object) -> np.ndarray | Source:
    name, names = (_LAZY | _STREAMED)[function]
    options = {name: first, **options}
    options.pop("copy", None)  # blocks are shared within an expression, so nothing may work in place
    tiled = {name: options.pop(name) for name in names if name in options}
    sources = [each for each in tiled.values() if isinstance(each, Source)]
    calls.covered(sources and "where" not in options)
    alignment.require_paired([each for each in options.values() if isinstance(each, Source)])
    options = {name: calls.held(value, sources[0]) for name, value in options.items()}
    call = functools.partial(_by_name, function, list(tiled), options)
    result = operations.elementwise(call, calls.operands(tiled.values()))
    return result if function in _LAZY else calls.result_of(result)


def _by_name(function: Function, names: Sequence[str], options: dict[str, object], *blocks: object) -> object:
    return function(**options, **dict(zip(names, blocks, strict=True)))


def where(function: Function, condition: object, /, x: object, y: object) -> Source:
    return operations.elementwise(function, calls.operands([condition, x, y]))


def astype(function: Function, x: Source, /, dtype: DTypeLike, copy: bool = True) -> Source:
    return operations.converted(x, dtype)


def isin(
    function: Function, element: object, /, test_elements: object, invert: bool = False, **hints: object
) -> np.ndarray | Source:
    if not isinstance(element, Source):
        element, found = plain(element), np.zeros(np.shape(element), bool)
        for block in iteration.values(operations.all_values(calls.source(test_elements))):
            found |= _among(block, element.dtype)(element)
        return np.asarray(found ^ invert)
    tests = snapshot(calls.loaded(test_elements), element.budget)
    result = operations.elementwise(_among(tests, element.row_dtype), [element])
    return calls.result_of(operations.elementwise(np.logical_not, [result]) if invert else result)


def _among(tests: np.ndarray, dtype: np.dtype) -> Callable[[np.ndarray], np.ndarray]:
    """NumPy would compare each object with each of `tests`."""
    if dtype.kind == "O" or tests.dtype.kind == "O":
        return functools.partial(_in_set, frozenset(tests.ravel().tolist()))
    return functools.partial(np.isin, test_elements=tests)


def _in_set(members: frozenset[object], block: np.ndarray) -> np.ndarray:
    found = (value in members and value == value for value in block.ravel().tolist())
    return np.fromiter(found, bool, block.size).reshape(block.shape)


def array_equal(function: Function, a1: object, /, a2: object, equal_nan: bool = False) -> bool:
    lazy = [each for each in (a1, a2) if isinstance(each, Source)]
    calls.covered(lazy)

    def as_source(value: object) -> Source | None:
        """Beside ragged rows or strings, a list is a row for each sample."""
        if isinstance(value, Source):
            return value
        try:
            if isinstance(value, list | tuple) and lazy[0].dtype == object and len(lazy[0].shape) == 1:
                return from_rows(value, budget_of(lazy))
            return calls.source(value) if plain(value).ndim else None
        except (TypeError, ValueError):  # as in NumPy, what is no array equals none
            return None

    a, b = as_source(a1), as_source(a2)
    if not (a and b and same_shapes(a, b)):
        return False
    return _all(operations.elementwise(_same if equal_nan else operator.eq, [a, b]))


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a == b) | ((a != a) & (b != b)))


def allclose(
    function: Function,
    a: object,
    /,
    b: object,
    rtol: object = 1e-5,
    atol: object = 1e-8,
    equal_nan: bool = False,
) -> bool:
    operands = [calls.source(each) if calls.ndim(each) else each for each in (a, b, rtol, atol)]
    return _all(operations.elementwise(functools.partial(np.isclose, equal_nan=equal_nan), operands))


def _all(source: Source) -> bool:
    return bool(aggregates.reduce(source, np.all, None))


HANDLERS: calls.Handlers = {
    **dict.fromkeys([*_LAZY, *_STREAMED], by_element),
    np.where: where,
    np.astype: astype,
    np.isin: isin,
    np.array_equal: array_equal,
    np.allclose: allclose,
}
