"""A least-recently-used map, bounded by weight, for values that can always be made again."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """No method ever waits, so all are safe in a finalizer and after a fork. A contended `put` is lost."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._weight = 0
        self._items: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._unwanted: list[Callable[[K], bool]] = []
        self._changing = threading.Lock()

    def get(self, key: K) -> V | None:
        item = self._items.get(key)
        if item is None:
            return None
        try:
            self._items.move_to_end(key)
        except KeyError:  # another thread has just evicted it
            return None
        return item[0]

    def put(self, key: K, value: V, weight: int) -> None:
        if self._changing.acquire(blocking=False):
            try:
                self._weight += weight - self._items.pop(key, (value, 0))[1]
                self._items[key] = (value, weight)
                while self._weight > self._capacity and self._items:
                    self._weight -= self._items.popitem(last=False)[1][1]
            finally:
                self._changing.release()
        self._sweep()

    def drop(self, key: K) -> None:
        """A contended one is lost too, which leaves the value to age."""
        if self._changing.acquire(blocking=False):
            try:
                self._weight -= self._items.pop(key, (None, 0))[1]
            finally:
                self._changing.release()
        self._sweep()

    def discard(self, unwanted: Callable[[K], bool]) -> None:
        self._unwanted.append(unwanted)
        self._sweep()

    def _sweep(self) -> None:
        """Make the discards that are due. If another thread is at a change, it makes them when it is done."""
        while self._unwanted and self._changing.acquire(blocking=False):
            try:
                while self._unwanted:
                    for key in filter(self._unwanted.pop(), list(self._items)):
                        self._weight -= self._items.pop(key)[1]
            finally:
                self._changing.release()
