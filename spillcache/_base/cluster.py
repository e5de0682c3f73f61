"""Running tasks on a Dask cluster. Dask schedules them, and runs those of a lost worker again."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import math
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from spillcache._base.extras import require

if TYPE_CHECKING:
    from distributed import Client, Future

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

_LARGEST, _SMALLEST = 1 / 4, 1 / 32  # a task, as a part of one worker's share


def require_client(client: object) -> None:
    if not isinstance(client, require("distributed", "dask").Client):
        raise TypeError(f"client must be a dask.distributed.Client, got a {type(client).__name__}")


def cut(client: Client, count: int, most: int) -> list[range]:
    """`range(count)` in runs of at most `most`. They get shorter, so that the workers end together."""
    share = math.ceil(count / max(len(client.nthreads()), 1))  # of one worker
    edges = [0]
    while left := count - edges[-1]:
        size = math.ceil(share * max(_LARGEST * left / count, _SMALLEST))
        edges.append(edges[-1] + min(size, most, left))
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
        calls = (functools.partial(_call, self._name, function, task) for task in tasks)
        running: dict[Future, int] = {}
        results: dict[int, R] = {}
        try:
            for number, call in enumerate(calls):
                key = f"spillcache-{uuid.uuid4().hex}"
                running[self._client.submit(call, key=key, priority=-number)] = number
            with tqdm(total=sum(sizes or ()), unit=unit, dynamic_ncols=True, disable=not sizes) as bar:
                for future in as_completed(list(running), loop=self._client.loop):
                    results[running[future]] = future.result()
                    bar.update(sizes[running[future]] if sizes else 0)
                    del running[future]
                    future.release()  # or Dask would run it again if its worker were lost
        finally:
            self._client.cancel(list(running))
        return [results[number] for number in range(len(tasks))]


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
