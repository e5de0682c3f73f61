"""The threads that read. All views share them, and a forked child makes its own.

Work that is already on a pool thread runs its own subtasks in line, unless it asks to be `helped`. Even
then it waits only for subtasks that have begun, so no pool ever waits for a pool.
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


def spare(width: int) -> int:
    """How many threads the caller may use of its own: `width`, unless a pool keeps the cores busy."""
    return 1 if _busy() else width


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
    return _results(_pool(width), calls, width, lend_a_hand=getattr(_this_thread, "helped", False))


def helped(call: Callable[[], R]) -> R:
    """Make a long call in the middle of a task, and let threads that have nothing to do take part of it."""
    before = dict(vars(_this_thread))
    _this_thread.helped, _this_thread.busy = _busy() or before.get("helped", False), False
    try:
        return call()
    finally:
        _this_thread.helped, _this_thread.busy = before.get("helped", False), before.get("busy", False)


def read_ahead(calls: Iterable[Callable[[], R]]) -> Iterator[R]:
    """The result of each call. The next one runs while the caller uses the last."""
    thread = ThreadPoolExecutor(1, "spillcache-ahead")
    try:
        yield from _results(thread, calls, 1)
    finally:
        thread.shutdown(wait=False)


def _results(
    pool: ThreadPoolExecutor, calls: Iterable[Callable[[], R]], ahead: int, *, lend_a_hand: bool = False
) -> Iterator[R]:
    running: deque[tuple[Future[R], Callable[[], R]]] = deque()
    pid = os.getpid()

    def oldest() -> R:
        for at, (future, call) in enumerate(list(running) if lend_a_hand else ()):
            if not running[0][0].done() and future.cancel():
                running[at] = _finished(call()), call
        return running.popleft()[0].result()

    try:
        for call in itertools.chain(calls, [None] * ahead):
            if call:
                running.append((_submit(pool, call), call))
            if len(running) > (ahead if call else 0):
                yield oldest()
                if os.getpid() != pid:
                    running.clear()
                    raise RuntimeError(
                        "this pass began before a fork, and the threads that read for it stayed in the "
                        "parent. Begin a new pass in this process."
                    )
    finally:
        # No waiting: the garbage collector may close this generator on the very thread that is reading.
        for future, _ in running:
            future.cancel()


def _submit(pool: ThreadPoolExecutor, function: Callable[..., R], *args: object) -> Future[R]:
    try:
        return pool.submit(contextvars.copy_context().run, function, *args)  # carries np.errstate along
    except RuntimeError:  # the interpreter is exiting, and pools take no more work
        return _finished(function(*args))


def _finished(result: R) -> Future[R]:
    done: Future[R] = Future()
    done.set_result(result)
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
