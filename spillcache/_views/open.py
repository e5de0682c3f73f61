"""`open`."""

import time
from collections.abc import Mapping
from typing import Any

from spillcache._base import checks, machine
from spillcache._base.budget import VIEW_GB
from spillcache._base.errors import CacheNotFoundError, IncompleteCacheError, StaleCacheError
from spillcache._read import additions, catalog
from spillcache._read.parts import Part
from spillcache._read.snapshot import Snapshot, Subset
from spillcache._sources.table import Table
from spillcache._storage.remote import store_at
from spillcache._storage.store import Location, Store
from spillcache._views.cache_view import CacheView


def open(
    path: Location,
    *,
    budget_gb: float | str = VIEW_GB,
    partial: bool = False,
    wait_s: float = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> CacheView:
    """Open a cache to read. This reads no field's data, and does not import torch.

        preds = spillcache.open("preds.zarr")
        preds["logits"][10_000:10_032]

    Args:
        path: A local folder, or an `s3://`, `gs://` or `az://` URL.
        budget_gb: The memory that reads may use, apart from their results, or "auto".
        partial: Open the last commit of an unfinished cache, also while it is being written.
        wait_s: How long to wait for the cache to appear and be finished.
        storage_options: For a URL, the arguments of obstore's store, such as `endpoint` or `region`.
    """
    budget = machine.budget_nbytes(budget_gb)
    deadline = time.monotonic() + checks.seconds("wait_s", wait_s)
    store = store_at(path, storage_options)
    pause_s = 0.02
    while True:
        began = time.monotonic()
        try:
            return CacheView(Table(Subset(_snapshot(store, budget, partial))))
        except (CacheNotFoundError, IncompleteCacheError):
            if began >= deadline:
                raise
        # A thousand ranks may be waiting, so a cache that is slow to look at is looked at less often.
        pause_s = max(min(2 * pause_s, 1), 4 * (time.monotonic() - began))
        time.sleep(max(0, min(pause_s, deadline - time.monotonic())))


def _snapshot(store: Store, budget: int, partial: bool) -> Snapshot:
    commits = catalog.read_commits(store)
    if not commits:
        raise catalog.no_commit(store)
    catalog.check_agreement(commits, store.root)
    snapshot = Snapshot(
        [Part(store, commit) for commit in commits], budget, added=additions.read_parts(store, commits)
    )
    try:
        shortfall = None if partial else snapshot.shortfall()
    except StaleCacheError:  # between reading the records and reading the index
        raise IncompleteCacheError(f"{store.root} is being removed or replaced.") from None
    if shortfall:
        raise IncompleteCacheError(
            f"{store.root} is unfinished: {shortfall}. It has {snapshot.num_samples:,} samples in "
            f"{snapshot.num_batches:,} batches. Read those with partial=True, wait for its "
            "writers with wait_s=, or continue it with mode='a'."
        )
    return snapshot
