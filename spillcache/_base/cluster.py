"""Running tasks on a Dask cluster. Dask schedules them, and runs those of a lost worker again."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import math
import operator
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from spillcache._base.extras import require

if TYPE_CHECKING:
    from distributed import Client

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

_TASKS_PER_WORKER = 8  # enough to even out the workers, and to lose little with one


def require_client(client: object) -> None:
    if not isinstance(client, require("distributed", "dask").Client):
        raise TypeError(f"client must be a dask.distributed.Client, got a {type(client).__name__}")


def cut(client: Client, count: int, most: int) -> list[range]:
    """`range(count)` in even runs of at most `most`, with several for each of the cluster's workers."""
    tasks = min(count, max(_TASKS_PER_WORKER * max(len(client.nthreads()), 1), math.ceil(count / most)))
    edges = [count * number // max(tasks, 1) for number in range(tasks + 1)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


class Crew(Generic[S]):
    """A cluster whose workers each hold a copy of one value. Get one from `holding`."""

    def __init__(self, client: Client, name: str) -> None:
        self._client, self._name = client, name

    def run(
        self,
        function: Callable[[S, T], R],
        tasks: Sequence[T],
        sizes: Sequence[int] | None = None,
        unit: str = " samples",
    ) -> list[R]:
        """`function(value, task)` for each task. With their `sizes`, it shows a progress bar.

        The first task to fail raises its own error here. That, like Ctrl-C, cancels the others.
        """
        from distributed import as_completed
        from tqdm.auto import tqdm

        # As an argument of its own, a task would be searched for Dask's keys and futures.
        calls = [functools.partial(_call, self._name, function, task) for task in tasks]
        keys = [f"spillcache-{uuid.uuid4().hex}" for _ in tasks]
        futures = self._client.map(operator.call, calls, key=keys)
        results: dict[str, R] = {}
        size_of = dict(zip(keys, sizes or itertools.repeat(0), strict=False))
        try:
            waiting = as_completed(futures, loop=self._client.loop)
            with tqdm(total=sum(sizes or ()), unit=unit, dynamic_ncols=True, disable=not sizes) as bar:
                for future in waiting:
                    results[future.key] = future.result()
                    future.release()  # or Dask would run it again if its worker were lost
                    bar.update(size_of[future.key])
        finally:
            self._client.cancel([future for future in futures if future.key not in results])
        return [results[key] for key in keys]


@contextlib.contextmanager
def holding(client: Client, value: S) -> Iterator[Crew[S]]:
    """Send `value` to each worker once, also to those that join or restart meanwhile."""
    require_client(client)
    import cloudpickle
    from distributed import WorkerPlugin

    class Held(WorkerPlugin):  # type: ignore[misc]
        def __init__(self, pickled: bytes) -> None:
            self.pickled = pickled  # the scheduler keeps this too, and need not be able to load it

    name = f"spillcache-{uuid.uuid4().hex}"
    client.register_plugin(Held(cloudpickle.dumps(value)), name=name)
    try:
        yield Crew(client, name)
    finally:
        client.unregister_worker_plugin(name)


def stop_if_cancelled() -> None:
    """Within a task, which Dask cannot interrupt: raise if no one waits for it any more."""
    from distributed import get_worker

    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    if task is None or task.state == "cancelled":
        raise concurrent.futures.CancelledError


def _call(name: str, function: Callable[[S, T], R], task: T) -> R:
    """The tasks of one worker take turns with its value, so that it need not be safe across threads."""
    from distributed import get_worker

    held = vars(get_worker().plugins[name])
    with held.setdefault("lock", threading.Lock()):
        if "value" not in held:
            held["value"] = pickle.loads(held["pickled"])
            del held["pickled"]
        return function(held["value"], task)
