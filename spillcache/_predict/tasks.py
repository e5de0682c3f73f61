"""`predict` on a Dask cluster.

The caller's process holds the cache open as its rank 0, which applies the mode and lists the names, but
stores no batch. One worker checks what is stored. The rest is cut into tasks, and each writes a part of its
own. Dask runs a lost worker's tasks again, and a sample that is stored twice reads once.
"""

from __future__ import annotations

import multiprocessing
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from spillcache._base import cluster
from spillcache._base.index import Index
from spillcache._cache.finishing import finish
from spillcache._predict import running
from spillcache._predict.feeds.by_sampler import SamplerFeed
from spillcache._predict.loading import loaders
from spillcache._predict.loading.plans import Plan
from spillcache._predict.model.job import Job
from spillcache._predict.provenance import Provenance, Recorded
from spillcache._predict.store import Options, Run, Stored
from spillcache._store.files.store import Location
from spillcache._store.write.index import Placed
from spillcache._view.cache_view import CacheView
from spillcache._view.open import open as open_cache

if TYPE_CHECKING:
    from distributed import Client

_MAX_BATCHES = 2000  # in a task, all of which run again if its worker is lost


def predict_on(
    client: Client,
    job: Job,
    loader: loaders.Loader,
    path: Location | None,
    index: object,
    options: Options,
    *,
    check: bool,
    max_batches: int | None,
    progress: bool,
) -> CacheView:
    cluster.require_client(client)
    if path is None:
        raise ValueError("client= needs a path or a URL that all workers can reach, got path=None")
    feed = _feed_for(loader, index, options, check)
    options = feed.with_options(options)
    plan, recorded = feed.plan, None

    with Run(path, options) as run:
        joining = {**options, "index": None, "mode": "a", "rank": "any"}
        worker = _Worker(job, feed.following(Plan.of([])), run.root, joining, check)
        with cluster.holding(client, worker) as crew:
            if options.get("mode") == "a":
                [(plan, recorded)] = crew.run(_Worker.resume, [plan])
            elif run.replaces:
                crew.run(_Worker.rehearse, [plan.batches(range(min(len(plan), 1)))])
            run.cache.flush()  # any old cache goes now, and the names get their places

            count = len(plan) if max_batches is None else min(max_batches, len(plan))
            shares = list(map(plan.batches, cluster.cut(client, count, _MAX_BATCHES)))
            tasks = [_Task(share, run.places(feed.index_of(share.positions)), recorded) for share in shares]
            crew.run(_Worker.write, tasks, [len(share.positions) for share in shares] if progress else None)
        if stopped := count < len(plan):
            run.leave_unfinished()

    access = options.get("storage_options")
    view = open_cache(run.root, partial=True, storage_options=access)
    if not (view.complete or stopped or run.knows_its_end):
        view = finish(run.root, storage_options=access)
    return feed.result(view)


def _feed_for(loader: loaders.Loader, index: object, options: Options, check: bool) -> SamplerFeed:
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
    feed = SamplerFeed(loader, names, options, check)
    if len(feed.repeated):  # no task would see that another's draw of the sample has other values
        raise ValueError(
            f"client= needs a sampler that draws each sample once, got sample {feed.repeated[0]} again. "
            "To keep several draws, give each a position of its own in the data set."
        )
    return feed


class _Task:
    """Some batches. Their names are in the cache's list, so a task stores only their `places` in that."""

    def __init__(self, plan: Plan, places: np.ndarray | None, recorded: Recorded | None) -> None:
        self.plan, self.recorded = plan, recorded
        self._positions, self._places = Index(plan.positions), places

    def index_of(self, positions: np.ndarray) -> Index | Placed:
        index = Index(positions)
        return index if self._places is None else Placed(self._places[self._positions.find(index)])


@dataclass
class _Worker:
    """What each worker holds from one task to the next, so that the model is sent and weighed only once."""

    job: Job
    feed: SamplerFeed
    root: str
    options: Options
    check: bool

    def resume(self, plan: Plan) -> tuple[Plan, Recorded | None]:
        """Check what is stored, here where the model has its device, and leave that out of the plan."""
        feed, stored = self._following(plan), Stored.at(self.root, self.options)
        with self.job.modules.running():
            provenance = running.resume(self.job, feed, stored, self.options, self.check)
        return feed.plan, provenance.recorded

    def rehearse(self, plan: Plan) -> None:
        """An old cache may go only once the new one's first batch is known to work."""
        self._fill(self._following(plan), Run.trial(self.options), None)

    def write(self, task: _Task) -> None:
        cluster.stop_if_cancelled()
        feed = self._following(task.plan)
        feed.stored_as = task.index_of
        self._fill(feed, Run(self.root, self.options), task.recorded)

    def _fill(self, feed: SamplerFeed, run: Run, recorded: Recorded | None) -> None:
        with run, self.job.modules.running():
            provenance = Provenance(self.job, feed.indexed_by, recorded)
            running.fill(run, self.job, feed, provenance, None, cluster.stop_if_cancelled)

    def _following(self, plan: Plan) -> SamplerFeed:
        if multiprocessing.current_process().daemon:  # as Dask's are by default, and may start no others
            return self.feed.following(plan, num_workers=0, timeout=0)
        return self.feed.following(plan)
