"""`finish` and `remove`."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from spillcache._base.budget import VIEW_NBYTES
from spillcache._store.files.remote import store_at
from spillcache._store.files.store import Location
from spillcache._store.format import metadata
from spillcache._store.read import catalog, finishing
from spillcache._store.read.snapshot import read_snapshot
from spillcache._store.write import commit, deleting, sealing
from spillcache._store.write.failures import failing_to
from spillcache._store.write.ledger import Clerk, with_names_placed
from spillcache._view.cache_view import CacheView
from spillcache._view.open import open as open_cache

_log = logging.getLogger("spillcache")


def finish(path: Location, *, storage_options: Mapping[str, Any] | None = None) -> CacheView:
    """Say that what a cache has committed is all there is, and return its view.

    This is for a stream of unknown length, or for samples that cannot be computed. A writer that is still
    at work gets a `WriteError` from its next commit. Storing more samples makes the cache unfinished again.
    """
    store = store_at(path, storage_options)
    with failing_to(f"finish {store.root}", "Nothing is lost: call finish again."):
        if not catalog.read_commits(store):
            raise catalog.no_commit(store)
        with sealing.without_writers(store):
            sealing.stop(store, catalog.read_commits(store))
            snapshot = read_snapshot(store, VIEW_NBYTES, partial=True)
            commits, state = snapshot.commits, finishing.state_of(snapshot.commits, snapshot.num_samples)
            Clerk(store, snapshot.catalog.ledger, commits).change(
                lambda now: dataclasses.replace(with_names_placed(now, commits), finish=state)
            )
            if commits[0].at_root:
                commit.describe(store, metadata.documents(commits[0], commit.is_whole(store, commits[0])))
    _log.info("%s: finished with %d samples", store.root, state.num_samples)
    return open_cache(path, partial=True, storage_options=storage_options)


def remove(path: Location, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Delete a cache, if there is one. Other files in its folder stay, and any other folder is refused."""
    store = store_at(path, storage_options)
    sealing.require_cache_or_nothing(store, "If you mean to delete it, do so yourself.")
    deleting.remove(store)
