"""`lazily`: a property that is worked out once."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazily(Generic[T]):  # noqa: N801
    """`functools.cached_property` without its lock, which on Python 3.11 a fork can leave held for good."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
