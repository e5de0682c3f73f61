"""`predict` on a Dask cluster: the pending batches are cut into tasks, and each writes a part of its own."""

from __future__ import annotations

import concurrent.futures
import multiprocessing
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from spillcache._base import checks, cluster
from spillcache._base.errors import CacheExistsError
from spillcache._cache.finishing import finish, remove
from spillcache._predict import loaders, running, store
from spillcache._predict.by_sampler import SamplerFeed
from spillcache._predict.job import Job
from spillcache._predict.plans import Plan
from spillcache._predict.provenance import Provenance
from spillcache._predict.store import Run, Stored
from spillcache._store.files.store import Location
from spillcache._view.cache_view import CacheView
from spillcache._view.open import open as open_cache

if TYPE_CHECKING:
    from distributed import Client

_MAX_BATCHES = 2000  # in a task, all of which run again if its worker is lost


class _Task(NamedTuple):
    plan: Plan
    places: np.ndarray | None  # of the plan's names, in the cache
    recorded: dict[str, Any]  # the provenance that the cache had


class _Work:
    """What each worker holds. It lasts from one task to the next, so the weights are read only once."""

    def __init__(
        self, job: Job, feed: SamplerFeed, path: Location, options: dict[str, Any], check: bool
    ) -> None:
        self._job, self._feed, self._path, self._options, self._check = job, feed, path, options, check

    def pending(self, plan: Plan) -> tuple[Plan, dict[str, Any]]:
        """Check what is stored, here where the model has its device."""
        feed, stored = self._following(plan), Stored.at(self._path, self._options)
        with self._job.modules.running():
            running.resume(self._job, feed, stored, self._options, self._check)
        return feed.plan, {
            key: value for key, value in (stored.provenance if stored else {}).items() if key[0] != "_"
        }

    def rehearse(self, plan: Plan) -> None:
        """An old cache should go only once the new one's first batch is known to work."""
        options = {name: self._options[name] for name in ("keys", "exclude", "fields")}
        feed = self._following(plan)
        with self._job.modules.running(), Run(None, options) as run:
            running.fill(
                run, self._job, feed, Provenance(self._job, feed.indexed_by, None), None, lambda: None
            )

    def write(self, task: _Task) -> None:
        def stop_if_cancelled() -> None:
            if cluster.is_cancelled():
                raise concurrent.futures.CancelledError

        stop_if_cancelled()
        feed = self._following(task.plan)
        feed.place(task.places)
        provenance = Provenance(self._job, feed.indexed_by, None)
        provenance.expect(task.recorded)
        with self._job.modules.running(), Run(self._path, self._options) as run:
            running.fill(run, self._job, feed, provenance, None, stop_if_cancelled)
        self._feed.agreed = feed.agreed

    def _following(self, plan: Plan) -> SamplerFeed:
        if multiprocessing.current_process().daemon:  # it may not start processes
            return self._feed.following(plan, num_workers=0, timeout=0)
        return self._feed.following(plan)


def predict_on(
    client: Client,
    job: Job,
    loader: loaders.Loader,
    path: Location | None,
    index: object,
    options: dict[str, Any],
    check: bool,
    max_batches: int | None,
    progress: bool,
) -> CacheView:
    cluster.require_client(client)
    if path is None:
        raise ValueError("client= needs a path or a URL that all workers can reach, got path=None")
    if "rank" in options or "world_size" in options or loaders.share_of(loader):
        raise ValueError(
            "client= deals the samples itself. Leave out rank=, world_size= and any DistributedSampler."
        )
    names = running.names_in(index)
    if not loaders.names_its_batches(loader) or (names is None and index != "auto"):
        raise ValueError(
            "client= needs a DataLoader with a batch size, over a map-style data set, and index='auto' or a "
            "list of names. For a stream, have each of your own tasks call predict with rank='any'."
        )
    mode = checks.one_of("mode", options.get("mode", "x"), ("x", "w", "a"))
    access = {"storage_options": options.get("storage_options")}
    path = store.absolute(path, **access)  # the workers may have another working directory
    feed = SamplerFeed(loader, names, options, check)
    options = feed.with_options(options | {"mode": "a", "rank": "any"})
    exists = mode != "a" and Stored.at(path, options) is not None
    if exists and mode == "x":
        raise CacheExistsError(
            f"{path} already holds a cache. Pass mode='w' to replace it or mode='a' to continue it."
        )

    plan = feed.plan
    recorded: dict[str, Any] = {}
    unlisted = {name: value for name, value in options.items() if name != "index"}
    with cluster.holding(client, _Work(job, feed.following(Plan.of([])), path, unlisted, check)) as crew:
        if mode == "a":
            ((plan, recorded),) = crew.run(_Work.pending, [plan])
        else:
            crew.run(_Work.rehearse, [plan.batches(range(1))] if exists else [])
            remove(path, **access)
        with Run(path, options) as run:  # this records the list of names, or the count
            pass
        count = len(plan) if max_batches is None else min(max_batches, len(plan))
        plans = map(plan.batches, cluster.cut(client, count, _MAX_BATCHES))
        tasks = [_Task(each, feed.places_of(each, run), recorded) for each in plans]
        crew.run(_Work.write, tasks, [len(task.plan.positions) for task in tasks] if progress else None)
    view = open_cache(path, partial=True, **access)
    return feed.result(
        finish(path, **access) if count == len(plan) and not (view.complete or feed.covers_all) else view
    )
