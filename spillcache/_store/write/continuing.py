"""On what terms a rank may go on with a cache: its world size, its count of samples, and its round."""

import dataclasses
from collections.abc import Sequence

from spillcache._base.budget import INDEX_NBYTES
from spillcache._base.errors import StaleCacheError
from spillcache._base.selections import as_array
from spillcache._store.format.parsing import VERSION
from spillcache._store.format.record import Commit
from spillcache._store.read import catalog
from spillcache._store.read.catalog import Catalog
from spillcache._store.read.snapshot import Snapshot


def sequel(last: Commit | None, wanted: Commit, commits: Sequence[Commit], where: str) -> Commit:
    """The record of a new part that follows `last`, with what holds of both that and the arguments."""
    stated = catalog.expected_samples(commits)
    expected = stated if wanted.expected_samples is None else wanted.expected_samples
    if expected is not None and expected < (stated or 0):
        raise StaleCacheError(
            f"{where} was made with num_samples={stated}, which cannot shrink to {expected}. "
            "Pass the same number, or start again with mode='w' or spillcache.remove(path)."
        )
    start = dataclasses.replace(wanted, at_root=wanted.at_root and not commits, expected_samples=expected)
    if last is None:
        return start
    return dataclasses.replace(
        start,
        sequel=last.sequel + 1,
        attrs=last.attrs | wanted.attrs,
        provenance=last.provenance,
        version=VERSION,
    )


def round_of(found: Catalog, start: Commit, mode: str) -> int:
    """A cache that is finished by closing is so again only once every rank has come back and closed."""
    commits = found.commits
    ranked = [commit for commit in commits if commit.rank is not None and not commit.is_blank]
    top = max((commit.round for commit in ranked), default=0)
    if found.ledger.lists or (start.expected_samples is not None and any(c.indexed for c in commits)):
        return top
    worlds = {commit.world_size for commit in ranked if commit.round == top}
    came = any(commit.rank == start.rank and commit.round == top for commit in ranked)
    if ranked and (worlds | {start.world_size}) != {1} and (came or start.world_size not in worlds):
        top += Snapshot(found, INDEX_NBYTES).shortfall() is None
    for commit in commits:
        open_to_any = commit.expected_samples is not None and (commit.indexed or not commit.num_batches)
        done = mode == "a" and commit.round < top and (commit.indexed or not commit.num_batches)
        if commit.rank is not None and commit.world_size != start.world_size and not (open_to_any or done):
            raise StaleCacheError(
                f"{found.store.root} was begun with world_size={commit.world_size}, not "
                f"{start.world_size}. Only a cache with an index can change it, and only if it is "
                "finished or has num_samples= or a list of names: use the same world size, or start "
                "again."
            )
    return top


def check_count(found: Catalog, expected: int | None) -> bool:
    """Check a new `num_samples` against the samples. Returns whether the cache is finished without it."""
    commits = found.commits
    if expected is None or not commits or expected == catalog.expected_samples(commits):
        return False
    stored = Snapshot(found, INDEX_NBYTES)
    index = None if stored.table is not None else stored.order.index
    least = int(as_array(index.positions).max()) + 1 if index else stored.num_samples
    if least > expected:
        has = f"a sample with index {least - 1:,}" if index else f"{least:,} samples"
        raise StaleCacheError(
            f"{found.store.root} already holds {has}, which num_samples={expected} does not allow. "
            f"Pass at least {least}, or start again with mode='w' or spillcache.remove(path)."
        )
    return stored.shortfall() is None
