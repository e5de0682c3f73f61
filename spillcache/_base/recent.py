"""A least-recently-used map, bounded by weight, for values that can always be made again."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """No method ever waits, so all are safe in a finalizer and after a fork. A contended change is lost."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._weight = 0
        self._items: OrderedDict[K, tuple[V, int]] = OrderedDict()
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

    def discard(self, unwanted: Callable[[K], bool]) -> None:
        if self._changing.acquire(blocking=False):
            try:
                for key in filter(unwanted, list(self._items)):
                    self._weight -= self._items.pop(key)[1]
            finally:
                self._changing.release()
