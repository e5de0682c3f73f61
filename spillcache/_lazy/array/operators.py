"""Python's operators and NumPy's protocols, which hand an array's source to the handlers."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from spillcache._lazy.array.reducing import Reductions
from spillcache._lazy.nodes.constants import plain
from spillcache._lazy.numpy import dispatch, elementwise
from spillcache._lazy.numpy.calls import Function

_Operator = Callable[["Operators", object], Any]


def _unary(function: Function) -> Callable[["Operators"], Any]:
    return lambda self: self._apply(function, self)


def _binary(function: Function) -> _Operator:
    return lambda self, other: self._apply(function, self, other)


def _both(function: Function, outputs: int = 1) -> tuple[_Operator, _Operator]:
    return (
        lambda self, other: self._apply(function, self, other, outputs=outputs),
        lambda self, other: self._apply(function, other, self, outputs=outputs),
    )


class Operators(Reductions):
    """An operator gives a lazy array, which is ragged if any operand is."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
        return self._public(dispatch.call_ufunc(ufunc, method, _sources(inputs), _unwrapped(options)))

    def __array_function__(self, function: Function, types: object, args: object, options: object) -> object:
        return self._public(dispatch.call_function(function, _unwrapped(args), _unwrapped(options)))

    def __matmul__(self, other: object) -> Any:
        right = other if isinstance(other, Operators) else plain(other)
        return self.__array_ufunc__(np.matmul, "__call__", self, right)

    def __rmatmul__(self, other: object) -> Any:
        return self.__array_ufunc__(np.matmul, "__call__", plain(other), self)

    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __add__, __radd__ = _both(operator.add)
    __sub__, __rsub__ = _both(operator.sub)
    __mul__, __rmul__ = _both(operator.mul)
    __truediv__, __rtruediv__ = _both(operator.truediv)
    __floordiv__, __rfloordiv__ = _both(operator.floordiv)
    __mod__, __rmod__ = _both(operator.mod)
    __divmod__, __rdivmod__ = _both(divmod, outputs=2)
    __pow__, __rpow__ = _both(operator.pow)
    __and__, __rand__ = _both(operator.and_)
    __or__, __ror__ = _both(operator.or_)
    __xor__, __rxor__ = _both(operator.xor)
    __lshift__, __rlshift__ = _both(operator.lshift)
    __rshift__, __rrshift__ = _both(operator.rshift)

    def _apply(self, function: Function, *values: object, outputs: int = 1) -> Any:
        return self._public(elementwise.applied(function, _sources(values), outputs))


def _sources(operands: Sequence[object]) -> list[object]:
    return [each._source if isinstance(each, Operators) else each for each in operands]


def _unwrapped(arguments: object) -> Any:
    return dispatch.replaced(arguments, Operators, lambda array: array._source)
