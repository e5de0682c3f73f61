"""The threads that read. All views share them, and a forked child makes its own.

Work that is already on a pool thread runs its own subtasks in line, so no pool ever waits for a pool.
"""

import contextvars
import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from spillcache._base import machine

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 16
# Checksums and planning hold the GIL for about an eighth of the time a chunk takes.
_MAX_USEFUL_CORES = 8

_this_thread = threading.local()


def usable_cores(world_size: int = 1) -> int:
    return min(machine.cores(world_size), _MAX_USEFUL_CORES)


def run_all(function: Callable[[T], object], items: Iterable[T], width: int) -> None:
    """Call `function` on every item, on up to `width` threads, of which the caller's is one."""
    remaining = iter(items)
    first = list(itertools.islice(remaining, width))
    remaining = itertools.chain(first, remaining)
    if len(first) < 2 or _busy():
        for item in remaining:
            function(item)
        return

    turn = threading.Lock()
    stopped = False

    def work() -> None:
        nonlocal stopped
        try:
            while not stopped:
                with turn:
                    taken = list(itertools.islice(remaining, 1))
                if not taken:
                    break
                function(taken[0])
        finally:
            stopped = True

    helpers = [_submit(_pool(width), _as_pool_thread, work) for _ in first[1:]]
    try:
        _as_pool_thread(work)
    finally:
        helpers = [helper for helper in helpers if not helper.cancel()]
        wait(helpers)
    for helper in helpers:
        helper.result()


def map_in_order(function: Callable[[T], R], items: Iterable[T], width: int) -> Iterator[R]:
    """`map`, with up to `width` calls running at once."""
    if width < 2 or _busy():
        return map(function, items)
    calls = (functools.partial(_as_pool_thread, functools.partial(function, item)) for item in items)
    return _results(_pool(width), calls, width)


def read_ahead(calls: Iterable[Callable[[], R]]) -> Iterator[R]:
    """The result of each call. The next one runs while the caller uses the last."""
    thread = ThreadPoolExecutor(1, "spillcache-ahead")
    try:
        yield from _results(thread, calls, 1)
    finally:
        thread.shutdown(wait=False)


def _results(pool: ThreadPoolExecutor, calls: Iterable[Callable[[], R]], ahead: int) -> Iterator[R]:
    running: deque[Future[R]] = deque()
    try:
        for call in calls:
            running.append(_submit(pool, call))
            if len(running) > ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        # No waiting: the garbage collector may close this generator on the very thread that is reading.
        for future in running:
            future.cancel()


def _submit(pool: ThreadPoolExecutor, function: Callable[..., R], *args: object) -> Future[R]:
    try:
        return pool.submit(contextvars.copy_context().run, function, *args)  # carries np.errstate along
    except RuntimeError:  # the interpreter is exiting, and pools take no more work
        done: Future[R] = Future()
        done.set_result(function(*args))
        return done


def _busy() -> bool:
    return getattr(_this_thread, "busy", False)


def _as_pool_thread(call: Callable[[], R]) -> R:
    _this_thread.busy = True
    try:
        return call()
    finally:
        _this_thread.busy = False


@functools.cache
def _pool(width: int) -> ThreadPoolExecutor:
    """A pool starts a thread whenever none is idle, so a larger one would fill up on a busy machine."""
    return ThreadPoolExecutor(width, "spillcache-read")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
