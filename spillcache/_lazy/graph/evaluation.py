"""Computing boxes of a graph of sources, and knowing beforehand what that takes. No depth is too great."""

import contextvars
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from spillcache._base import threads
from spillcache._base.ragged import RaggedBlock
from spillcache._base.rereads import ReadMeter
from spillcache._base.selections import Box, hashable
from spillcache._lazy.graph.source import Request, Source

T = TypeVar("T")

_LEAST_MEMO_NBYTES = 1 << 22
_LEAST_ENTRY_NBYTES = 1 << 16


class _Step(NamedTuple):
    source: Source
    box: Box
    needs: list[Hashable]


class Footprint(NamedTuple):
    peak: float  # the most that is held at one time
    result: float


def evaluate(requests: Sequence[Request]) -> list[Any]:
    """Compute each distinct request of the graph once, and let go of it after its last use.

    A step may change an input that is writable, since whatever is shared is read-only.
    """
    steps, uses, wanted = _plan(requests)
    values: dict[Hashable, Any] = {}

    def used(key: Hashable) -> Any:
        uses[key] -= 1
        return values[key] if uses[key] else values.pop(key)

    for key, (source, box, needs) in steps.items():
        values[key] = source.compute(box, list(map(used, needs)))
        if uses[key] > 1:
            values[key] = read_only(values[key])
    return [values[key] for key in wanted]


def read_only(value: T) -> T:
    """A view of what a source computed, through which it cannot be changed."""
    if isinstance(value, RaggedBlock):
        return cast(T, value._replace(values=read_only(value.values)))
    if isinstance(value, list):
        return cast(T, list(map(read_only, value)))
    if isinstance(value, np.ndarray):
        (view := value.view()).setflags(write=False)
        return cast(T, view)
    return value


def footprint(requests: Sequence[Request]) -> Footprint:
    """The bytes that `evaluate` takes."""
    steps, uses, _ = _plan(requests)
    sizes: dict[Hashable, float] = {}
    held = peak = 0.0
    for key, (source, box, needs) in steps.items():
        given = sum(sizes[need] for need in needs)
        sizes[key] = source.nbytes(box, given)
        held += sizes[key]
        peak = max(peak, held + source.work_nbytes(box, given))
        for need in needs:
            uses[need] -= 1
            held -= 0 if uses[need] else sizes[need]
    return Footprint(peak, held)


def _plan(requests: Sequence[Request]) -> tuple[dict[Hashable, _Step], Counter[Hashable], list[Hashable]]:
    """The steps, each after those that it needs; how often each is used; and those of the requests."""
    steps: dict[Hashable, _Step] = {}
    wanted = list(map(_key, requests))
    uses = Counter(wanted)
    stack: list[tuple[Hashable, Request, list[Hashable] | None]]
    stack = [(key, request, None) for key, request in zip(wanted, requests, strict=True)]
    while stack:
        key, (source, box), keys = stack.pop()
        if key in steps:
            continue
        if keys is None:
            needs = [(_key(need), need, None) for need in source.needs(box)]
            stack += [(key, Request(source, box), [need[0] for need in needs]), *reversed(needs)]
        else:
            steps[key] = _Step(source, box, keys)
            uses.update(keys)
    return steps, uses, wanted


def _key(request: Request) -> Hashable:
    return request.source.identity, *map(hashable, request.box)


class Memo:
    """What several tiles of one pass need, such as a row that only comes whole, and the pass's meter."""

    _current: contextvars.ContextVar["Memo"] = contextvars.ContextVar("memo")

    def __init__(self) -> None:
        self._lock, self.meter = threading.Lock(), ReadMeter()
        self._entries: weakref.WeakKeyDictionary[Source, OrderedDict[Hashable, tuple[Future[Any], float]]]
        self._entries = weakref.WeakKeyDictionary()

    @classmethod
    def current(cls) -> "Memo":
        """The memo of the pass which this call is part of, or a new one."""
        return cls._current.get(None) or cls()

    def run(self, function: Callable[..., T], *args: object) -> T:
        """Call `function` as part of this memo's pass."""
        token, meter = self._current.set(self), ReadMeter.current.set(self.meter)
        try:
            return function(*args)
        finally:
            self._current.reset(token)
            ReadMeter.current.reset(meter)

    def get(self, owner: Source, box: Box, nbytes: float, make: Callable[[], T]) -> T:
        """`owner`'s value for `box`. The last for each of two threads is kept, and older ones if small."""
        key, mine = tuple(map(hashable, box)), Future[T]()
        room = max(owner.budget.nbytes // 8, _LEAST_MEMO_NBYTES)
        with self._lock:
            entries = self._entries.setdefault(owner, OrderedDict())
            future: Future[T] = entries.setdefault(key, (mine, max(nbytes, _LEAST_ENTRY_NBYTES)))[0]
            entries.move_to_end(key)
            while len(entries) > 2 - owner.serial and sum(size for _, size in entries.values()) > room:
                entries.popitem(last=False)
        if future is mine:
            try:
                mine.set_result(read_only(self.run(threads.helped, make)))
            except BaseException as error:
                mine.set_exception(error)
        return future.result()
