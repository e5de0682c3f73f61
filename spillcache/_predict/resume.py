"""The cache of a run of `predict`: what it records of the model and the data, and how it ends."""

import contextlib
from typing import Any, Self

from spillcache._base.errors import StaleCacheError
from spillcache._cache.cache import SpillCache, session_of
from spillcache._store.files.local import Folder
from spillcache._store.files.store import Location, local_path
from spillcache._store.read import catalog
from spillcache._store.write import claim

STATISTICS = "_statistics"  # in a provenance


def stored_provenance(path: Location) -> dict[str, Any]:
    """What the earlier runs at `path` recorded of their model and data."""
    commits = catalog.read_commits(Folder(local_path(path)))
    return {key: value for commit in commits for key, value in (commit.provenance or {}).items()}


def require_provenance(path: Location, provenance: dict[str, Any], rank: int) -> None:
    """Refuse to continue a cache that was made from something else, before anything is written to it."""
    folder = Folder(local_path(path))
    commits = catalog.read_commits(folder)
    for commit in commits:
        catalog.check_provenance(provenance, commit, folder.root)
    # Ranks may have had statistics of their own, and may all be resumed from one rank's checkpoint.
    statistics = {
        c.rank: c.provenance[STATISTICS] for c in commits if c.provenance and STATISTICS in c.provenance
    }
    if rank in statistics and provenance.get(STATISTICS) not in statistics.values():
        raise StaleCacheError(
            f"{folder.root} was made with other weights: the model's running statistics have changed. "
            "Use another path, or start again with mode='w' or spillcache.remove(path)."
        )


class Run:
    def __init__(self, cache: SpillCache) -> None:
        self.cache = cache
        self._session = session_of(cache)
        self._writer = self._session.writer
        self.provenance: dict[str, Any] = dict(self._writer.start.provenance or {})
        self.temporary = self._writer.temporary
        self.resumable = self._writer.start.fingerprint is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self.cache.__exit__(kind, error, traceback)
        except BaseException as failure:  # the caller has no cache to close again, so its lock must go
            self._session.abandon_for(failure)
            raise
        if error and not self.temporary and self.leaves_nothing:
            with contextlib.suppress(OSError):
                claim.withdraw(self._writer.folder, self._writer.start.id)

    @property
    def leaves_nothing(self) -> bool:
        """What fails in its first batch is run again, and must not find an empty cache in its way."""
        return not (self.cache.num_batches or self._writer.found or self._writer.start.world_size > 1)

    def record(self, provenance: dict[str, Any]) -> None:
        """Have the next commit say this of the part."""
        self.provenance = self.provenance | provenance
        self._writer.amend(provenance=self.provenance)

    def record_with_batch(self, notes: dict[str, Any]) -> None:
        """Have a commit that ends with the next batch say this too."""
        self._writer.annotate(self._session.staging.tally.num_batches + 1, notes)

    def was_finished(self) -> bool:
        """Whether nothing was left for this rank to do when the cache was opened."""
        own, whole = self._writer.found, self._session.as_found()
        expected = self._session.expected_samples
        if own and own.closed and expected is None:
            return True
        return bool(whole and whole.shortfall() is None and expected in (None, whole.num_samples))

    def leave_unfinished(self) -> None:
        self._session.close(finished=False)
