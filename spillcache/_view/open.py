"""`open`."""

import time
from collections.abc import Mapping

from spillcache._base import checks, machine
from spillcache._base.budget import VIEW_GB
from spillcache._base.errors import CacheNotFoundError, IncompleteCacheError
from spillcache._store.files.remote import store_at
from spillcache._store.files.store import Location
from spillcache._store.read.snapshot import Subset, read_snapshot
from spillcache._view.cache_view import CacheView
from spillcache._view.fields.table import Table


def open(
    path: Location,
    *,
    budget_gb: float | str = VIEW_GB,
    partial: bool = False,
    wait_s: float = 0,
    storage_options: Mapping[str, object] | None = None,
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
            return CacheView(Table(Subset(read_snapshot(store, budget, partial=partial))))
        except (CacheNotFoundError, IncompleteCacheError):
            if began >= deadline:
                raise
        # A thousand ranks may be waiting, so a cache that is slow to look at is looked at less often.
        pause_s = max(min(2 * pause_s, 1), 4 * (time.monotonic() - began))
        time.sleep(max(0, min(pause_s, deadline - time.monotonic())))
