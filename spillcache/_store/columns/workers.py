"""The threads that write, and the only way that the appending thread waits for them.

That thread uses bare locks and `SimpleQueue`s alone, since Ctrl-C can leave a `Condition` held.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

_JOBS_PER_THREAD = 4
_this_thread = threading.local()


def on_worker() -> bool:
    return hasattr(_this_thread, "is_worker")


class Workers:
    """Runs jobs in the order they came. After one fails, the rest are dropped until `failure` is cleared."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.failure: BaseException | None = None
        self.jobs: deque[Callable[[], None]] = deque()
        self._running = 0
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._alarms: SimpleQueue[bool] = SimpleQueue()  # True: look for jobs. False: end.
        self._progress: SimpleQueue[None] = SimpleQueue()

    @property
    def idle(self) -> bool:
        with self._lock:
            return not (self.jobs or self._running)

    def start(self, count: int) -> None:
        while len(self._threads) < min(count, self.count):
            thread = threading.Thread(target=self._work, args=(self._alarms,), name="spillcache", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 starts no thread once the interpreter is exiting
                if not self._threads:
                    raise
                return
            self._threads.append(thread)

    def wake(self, *, hurry: bool = False) -> None:
        """Have the waiting jobs run: on few threads while they keep up, so that the model keeps its cores."""
        if waiting := len(self.jobs):
            running = self._running
            wanted = min(waiting + running if hurry else 1 + waiting // _JOBS_PER_THREAD, self.count)
            self.start(wanted)
            for _ in range(wanted - running - self._alarms.qsize()):
                self._alarms.put(True)

    def wait(self) -> None:
        """Return once a job may have ended. There must be one waiting or running."""
        self.wake(hurry=True)
        self._progress.get()

    def drain(self) -> None:
        while not self.idle:
            self.wait()

    def stop(self) -> None:
        """End the threads, once their jobs are done. Later jobs start new ones."""
        alarms, self._alarms = self._alarms, SimpleQueue()
        threads, self._threads = self._threads, []
        alarms.put(False)
        for thread in threads:
            thread.join()

    def _work(self, alarms: SimpleQueue[bool]) -> None:
        _this_thread.is_worker = True
        if hasattr(os, "SCHED_BATCH"):  # on waking, take an idle core and not the model's
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        while alarms.get():
            while self._run_one():
                pass
        alarms.put(False)  # for the next thread

    def _run_one(self) -> bool:
        with self._lock:
            if not self.jobs:
                return False
            job = self.jobs.popleft()
            self._running += 1
        try:
            if self.failure is None:
                job()
        except BaseException as error:
            self.failure = self.failure or error
        with self._lock:
            self._running -= 1
        if self._progress.empty():
            self._progress.put(None)
        return True
