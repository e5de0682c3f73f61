"""All that `predict` asks of a cache beyond its public methods: what is stored, and what a run records."""

import functools
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np

from spillcache._base.errors import CacheNotFoundError, IncompleteCacheError, SchemaError, StaleCacheError
from spillcache._base.index import STRINGS, Index
from spillcache._base.selections import as_array, compose, edges_of
from spillcache._cache.cache import SpillCache, session_of
from spillcache._store.files.store import Location
from spillcache._store.format.record import Scope
from spillcache._view.cache_view import CacheView, table_of
from spillcache._view.open import open as open_cache

Options = Mapping[str, Any]  # the arguments of SpillCache
Facts = dict[str, Any]  # as JSON

START_AGAIN = "Use another path, or start again with mode='w' or spillcache.remove(path)."
_COMMIT_S = 15


def is_shared(options: Options) -> bool:
    """Whether a cache with these options has other writers."""
    return options.get("rank") == "any" or options.get("world_size", 1) != 1


def note(cache: SpillCache, notes: Facts) -> None:
    """Have the next commit of a new cache say this of its part."""
    session_of(cache).writer.amend(provenance=notes)


class Stored:
    """The batches that a cache held before this run, which has not opened it for writing yet."""

    def __init__(self, view: CacheView, rank: int | str = 0) -> None:
        self.view = view
        self._snapshot = table_of(view).subset.snapshot
        self._index = table_of(view).index
        self.indexed = self._index is not None
        self.commits = self._snapshot.commits
        self.root = self._snapshot.root
        self._own = [at for at, commit in enumerate(self.commits) if commit.rank == rank]
        self.provenance = {k: v for commit in self.commits for k, v in (commit.provenance or {}).items()}
        written = [self.commits[at] for at in self._own if self.commits[at].num_batches]
        self.notes = (written[-1].provenance or {}) if written else {}  # of this rank's last batches
        self.own_batches = self._span([commit.num_kept_batches for commit in self.commits])
        self.own_samples = self._span([commit.num_kept for commit in self.commits])  # if there is no index
        scopes = {path: field.type.scope for path, field in self._snapshot.fields.items()}
        self.per_sample = [path for path, scope in scopes.items() if scope == Scope.SAMPLE]
        self.per_batch = [path for path, scope in scopes.items() if scope != Scope.SAMPLE]
        self.unpadded = [path for path, field in self._snapshot.fields.items() if not field.type.stacked]
        self.has_batches = table_of(view).has_batches

    @classmethod
    def at(cls, path: Location, options: Options) -> Self | None:
        storage_options = options.get("storage_options")
        try:
            view = open_cache(path, budget_gb=0.03, partial=True, storage_options=storage_options)
        except (CacheNotFoundError, IncompleteCacheError):  # a writer says what is wrong with the place
            return None
        return cls(view, options.get("rank", 0)) if view.num_batches else None

    @classmethod
    def soon_at(cls, path: Location, options: Options) -> Self | None:
        """Once another writer has committed the batch that it is storing. It may die first."""
        deadline = time.monotonic() + _COMMIT_S
        while not (stored := cls.at(path, options)) and time.monotonic() < deadline:
            time.sleep(0.2)
        return stored

    @functools.cached_property
    def batch_sizes(self) -> np.ndarray:
        return self._snapshot.batch_sizes(range(self.view.num_batches))

    def find(self, wanted: Index) -> np.ndarray:
        """Where the view has each of these samples, or -1."""
        if self._index is None:
            raise self.stale("has no index, and this run has one")
        if len(wanted) and (wanted.kind == STRINGS) != (strings := self._index.kind == STRINGS):
            raise SchemaError(
                f"index: expected {'a string' if strings else 'an integer'} for each sample, as {self.root} "
                f"has, got {wanted.value(0)!r:.200}. Give the same kind, or use another path."
            )
        return self._index.find(wanted)

    def batches_of(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For these samples of the view: the batch that each came in, or -1, and its stored row."""
        rows = as_array(self._snapshot.order.stored(positions))
        return self._snapshot.batch_of(rows), rows

    def name(self, position: int) -> str:
        return f"sample {position if self._index is None else self._index.value(position)!r:.200}"

    def stale(self, why: str, fix: str = START_AGAIN) -> StaleCacheError:
        return StaleCacheError(f"{self.root} {why}. Nothing was stored. {fix}")

    def _span(self, counts: list[int]) -> range:
        edges = edges_of(counts).tolist()
        return range(edges[self._own[0]], edges[self._own[-1] + 1]) if self._own else range(0)


class Run:
    """An open cache, which ends with the `with` block whatever happens."""

    def __init__(self, path: Location | None, options: Options) -> None:
        self.cache = SpillCache(path, **options)
        self._session = session_of(self.cache)
        self._writer = self._session.writer
        self._listed: Index | None = options.get("index")
        self.root = self._writer.claim.store.root
        self.shared = is_shared(options)
        self.temporary = path is None
        self.replaces = self._writer.claim.replacing  # an old cache, which goes at the first batch or flush
        self.resumable = options.get("mode") == "a" or options.get("fingerprint") is not None
        self.knows_its_end = self._listed is not None or self._writer.start.expected_samples is not None
        self.provenance: Facts = dict(self._writer.start.provenance or {})

    @classmethod
    def trial(cls, options: Options) -> Self:
        """A temporary cache that cuts, casts and chooses fields as one with these options does."""
        shaping = ("keys", "exclude", "fields", "budget_gb", "tmp_dir")
        return cls(
            None, {name: options[name] for name in shaping if name in options} | {"compression": "none"}
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self.cache.__exit__(kind, error, traceback)
        except BaseException as failure:  # the caller has no cache to close again, so its lock must go
            self._session.abandon_for(failure)
            raise

    def record(self, provenance: Facts) -> None:
        """Have the next commit say this of the part. Keys that start with `_` are notes, and not compared."""
        self.provenance = self.provenance | provenance
        self._writer.amend(provenance=self.provenance)

    def record_with_batch(self, notes: Facts) -> None:
        """Have a commit that ends with the next batch say this too."""
        self._writer.annotate(self._session.staging.tally.num_batches + 1, notes)

    def agree(self, name: str, facts: Facts) -> Facts:
        """The facts of this name that the first writer published, which may be these."""
        return self._session.agree(name, facts)

    def is_first(self) -> bool:
        """Whether no other writer of the cache has asked this."""
        own = {"part": self._writer.start.id}
        return self.agree("first", own) == own

    def places(self, names: Index) -> np.ndarray | None:
        """The cache's positions for some of its listed names, if it has a list. A flush must come first."""
        if self._listed is None or self._session.listed is None:
            return None
        return as_array(compose(self._session.listed, self._listed.find(names)))

    def leave_unfinished(self) -> None:
        self._session.close(finished=False)

    def require_unchanged(self, stored: Stored | None) -> None:
        """Refuse a cache that is no longer what was checked before it was opened."""
        rank = self._writer.start.rank
        if rank is None:  # it adds a part of its own, whatever the others hold
            return
        now = {commit.id: commit for commit in self._writer.claim.found.commits if commit.num_batches}
        own = sum(commit.num_kept_batches for commit in now.values() if commit.rank == rank)
        checked = {commit.id for commit in stored.commits if commit.num_batches} if stored else set()
        if own != len(stored.own_batches if stored else ()) or not checked <= now.keys():
            raise StaleCacheError(
                "another writer changed the cache while it was checked. Call predict again."
            )
