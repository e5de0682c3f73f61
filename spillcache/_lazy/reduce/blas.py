"""Products on the reading threads. Those keep the cores busy, so BLAS is held to one thread meanwhile."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from spillcache._base import threads

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with _limit.held() if threads.spare(2) == 1 else contextlib.nullcontext():
        product: np.ndarray = a @ b
    return product


class _Limit:
    """The limit is one for the process, so the first product sets it and the last lifts it."""

    def __init__(self) -> None:
        self._lock, self._holders, self._lifting = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        try:
            with self._lock:
                self._holders += 1
                if self._holders == 1:
                    self._lifting.enter_context(_libraries().limit(limits=1))
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._lifting.close()

    def forget(self) -> None:
        """For a forked child, which has none of the holders."""
        self._lock, self._holders = threading.Lock(), 0
        self._lifting.close()


@functools.cache
def _libraries() -> "ThreadpoolController":
    """The libraries with a pool of their own. Under OpenMP, only the thread that set a limit lifts it."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(threading_layer="pthreads")


_limit = _Limit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit.forget)
