"""From a store to a snapshot of its last commit."""

from spillcache._base.errors import IncompleteCacheError, StaleCacheError
from spillcache._store.files.store import Store
from spillcache._store.read import additions, catalog
from spillcache._store.read.parts import Part
from spillcache._store.read.snapshot import Snapshot


def read_snapshot(store: Store, budget: int, *, partial: bool = False) -> Snapshot:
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
