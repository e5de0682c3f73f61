"""`SpillCache`."""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

import numpy as np

from spillcache._base import checks, machine, printing
from spillcache._base.budget import VIEW_NBYTES
from spillcache._base.errors import SchemaError, StaleCacheError
from spillcache._base.index import STRINGS, Index, as_list
from spillcache._base.selections import Selection
from spillcache._base.tensors import is_array
from spillcache._batch.flatten import Flattener
from spillcache._batch.options import Field, Rules
from spillcache._batch.staging import reading_nbytes
from spillcache._cache.lazy_batches import BatchReader
from spillcache._cache.session import Session, end_unused
from spillcache._store.files.remote import store_at
from spillcache._store.files.store import Location, local_path
from spillcache._store.files.temporary import TemporaryFolder
from spillcache._store.format import codec
from spillcache._store.read.parts import Part
from spillcache._store.read.snapshot import Snapshot, Subset
from spillcache._store.write.arguments import new_commit, writing_threads
from spillcache._store.write.claim import Claim
from spillcache._store.write.schema import Batch
from spillcache._store.write.writer import PartWriter
from spillcache._view import display
from spillcache._view.cache_view import CacheView
from spillcache._view.fields.table import Table


@dataclass(frozen=True)
class Stats:
    """Where a writer stands. Sizes are in GB of 10⁹ bytes."""

    budget_gb: float
    ram_gb: float  # all that counts against the budget
    peak_ram_gb: float
    total_gb: float  # of the fields' values, uncompressed, in RAM or on disk
    disk_gb: float
    spilled: bool  # whether the budget has been reached
    wait_s: float  # that `append` spent waiting for the disk
    gpu_wait_s: float  # that the cache spent waiting for copies from the GPU


class SpillCache:
    """Collects batches in RAM up to a budget, and spills the rest to disk in the background.

        with SpillCache("preds.zarr", budget_gb=2) as cache:
            for x, y in loader:
                cache.append({"logits": model(x), "label": y})
        preds = cache.view()

    Args:
        path: A folder or a URL. `None` makes a temporary cache, which touches no disk until it spills.
        budget_gb: The most memory to hold, or "auto" for this rank's share of a quarter of what is free.
        mode: "x" creates a cache, "w" replaces one, and "a" continues one or creates it.
        keys: The field paths or glob patterns to keep. A parent selects its children.
        exclude: Those to leave out.
        fields: A `Field` for each path or glob pattern that needs options.
        compression: "fast", "small" or "none". All are lossless.
        checkpoint_s: How often a named cache commits in the background. `None`: only when asked.
        attrs: JSON metadata, read back as `view.attrs`.
        fingerprint: A JSON value that names what made the data. `mode="a"` refuses another.
        num_samples: How many samples the finished cache holds, over all ranks.
        index: The name of every sample of the data set, in order: strings, or integers.
        rank: This process's number, among several that write one cache. "any" writes a new part, beside
            any number of others.
        world_size: How many they are.
        threads: How many threads compress and write. The default follows the cores that may be used.
        tmp_dir: Where a temporary cache spills, or the files for a URL are put together.
        storage_options: For a URL, the arguments of obstore's store.
    """

    def __init__(
        self,
        path: Location | None = None,
        *,
        budget_gb: float | str = 1.0,
        mode: str = "x",
        keys: Iterable[str] | None = None,
        exclude: Iterable[str] = (),
        fields: Mapping[str, Field] | None = None,
        compression: str = "fast",
        checkpoint_s: float | None = 60.0,
        attrs: Mapping[str, Any] | None = None,
        fingerprint: Any = None,
        num_samples: int | None = None,
        index: Iterable[str] | Iterable[int] | None = None,
        rank: int | str = 0,
        world_size: int = 1,
        threads: int | None = None,
        tmp_dir: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        wanted = new_commit(attrs, fingerprint, num_samples, rank, world_size)
        checks.one_of("mode", mode, ("x", "w", "a"))
        if wanted.rank is None and (path is None or mode != "a"):
            raise ValueError(f"rank='any' needs a path and mode='a', got path={path!r} and mode={mode!r}")
        if world_size > 1 and path is None:
            raise ValueError(f"world_size={world_size} needs a path that all ranks share, got path=None")
        if world_size > 1 and mode == "w":
            raise ValueError(
                "mode='w' cannot be used with several ranks, which would delete each other's work. "
                "Call spillcache.remove(path) on one rank before any writer starts."
            )
        rules = Rules(keys, exclude, fields)
        listed = None if index is None else as_list(index, "index")
        if listed is not None:
            if num_samples not in (None, len(listed)):
                raise ValueError(f"index: expected num_samples={num_samples} names, got {len(listed):,}")
            wanted = dataclasses.replace(wanted, expected_samples=None)
        parent = None if tmp_dir is None else local_path(tmp_dir, "tmp_dir")
        store = TemporaryFolder(parent) if path is None else store_at(path, storage_options)
        budget = machine.budget_nbytes(budget_gb, world_size)
        end_unused(store.root, wanted.slot)
        self._writer = writer = PartWriter(
            Claim(store, wanted, budget, parent),
            None if path is None else mode,
            budget=budget,
            compression=checks.one_of("compression", compression, codec.COMPRESSIONS),
            threads=writing_threads(threads, world_size),
            checkpoint_s=None if checkpoint_s is None else checks.seconds("checkpoint_s", checkpoint_s),
            temporary=path is None,
        )
        try:
            self._session = Session(writer, listed)
        except BaseException:
            writer.end()
            raise
        self._finalizer = weakref.finalize(self, self._session.finalize)
        self._flattener = Flattener(
            rules, BatchReader(reading_nbytes(writer)), writer.claim.clerk.ledger.fields
        )
        others = (
            [] if wanted.rank is None else [c for c in writer.claim.found.commits if c.id != writer.start.id]
        )
        self._elsewhere = sum(commit.num_kept for commit in others)
        # A lone process that continues the work of others answers for their parts too.
        self._adopted = [commit for commit in others if world_size == 1 or commit.rank == wanted.rank]
        self._needs_more = bool(
            wanted.rank is None or listed is not None or writer.start.expected_samples is not None
        )
        self._unsorted = any(commit.unsorted for commit in (writer.start, *others))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._session.abandon_for(error)

    def __reduce__(self) -> Any:
        raise TypeError("a SpillCache cannot be pickled or copied. Pass its view(), or its path.")

    def __repr__(self) -> str:
        return display.text(self._description())

    def _repr_html_(self) -> str:
        return display.html(self._description())

    @property
    def num_samples(self) -> int:
        """The samples stored so far, with repeats, including those that `mode="a"` found."""
        return self._session.staging.tally.num_samples + sum(commit.num_kept for commit in self._adopted)

    @property
    def num_batches(self) -> int:
        return self._session.staging.tally.num_batches + sum(
            commit.num_kept_batches for commit in self._adopted
        )

    def append(self, outputs: Any, *, index: Any = None) -> None:
        """Store one batch, whole or not at all. The caller may then overwrite or free its tensors.

        Args:
            outputs: A tensor or array, or a tree of them, of numbers, strings and `Rows`.
            index: Each sample's position in the data set, or its name. Each sample then reads once, in order.
        """
        session = self._session
        with session.turn():
            session.require_open("append")
            if self._unsorted:
                raise ValueError(
                    f"cannot append to {self._writer.folder.root}: it was saved in an order that is not its "
                    "index's. Write the new samples to another cache, and merge the two."
                )
            before, keys, names = session.staging.tally, None, None
            if index is not None:
                keys, names = session.indexer.keys(index, f"batch {before.num_batches}, index")
            batch, on_gpu, computed = self._flattener.admit(outputs, keys, before)
            batch.names = names
            if index is None and self._needs_more:
                self._check_unindexed(batch)
            session.staging.submit(batch, on_gpu, computed)

    def pending(self, indices: Any) -> Any:
        """Those of these positions or names that no writer had stored before this one, in the same order.

        An array or a tensor gives an ndarray, and any other iterable a list.
        """
        given = indices if is_array(indices) or isinstance(indices, range | Index) else list(indices)
        wanted, found = self._session.indexer.checked(given, "pending"), self._session.as_found()
        rows: Selection = range(len(wanted))
        if found and found.num_samples:
            if found.order.index is None:
                raise ValueError(
                    "pending needs a cache that was written with index=. Without one, skip the first "
                    "cache.num_samples samples."
                )
            rows = np.flatnonzero(found.order.index.find(wanted) < 0)
        if isinstance(given, list) and wanted.kind == STRINGS:  # as they came, which may be as paths
            return [given[row] for row in rows]
        values = wanted.take(rows).values()
        return values if is_array(indices) else values.tolist()

    def view(self, budget_gb: float | str | None = None) -> CacheView:
        """All that was appended so far, RAM and disk joined. Later appends do not change it.

        Its budget defaults to the smaller of 0.25 GB and this cache's.
        """
        budget = (
            min(VIEW_NBYTES, self._writer.pool.budget)
            if budget_gb is None
            else machine.budget_nbytes(budget_gb)
        )
        if self._session.staging.busy and not self._writer.ended:
            with self._session.turn():
                self._session.staging.drain()
        return CacheView(Table(Subset(self._snapshot(budget))))

    def flush(self) -> None:
        """Commit: all that was appended is durable when this returns."""
        with self._session.turn():
            self._session.require_open("flush")
            self._session.staging.drain()
            self._writer.flush()

    def close(self) -> None:
        """Commit and close, which finishes the cache unless samples are missing.

        After a `WriteError` for a full disk the cache is still open: free some space, and close it again.
        """
        self._session.close(finished=True)

    def stats(self) -> Stats:
        """A frozen dataclass of the sizes in RAM and on disk, and of the time spent waiting."""
        pool = self._writer.pool
        values_nbytes, disk_nbytes = self._writer.sizes()
        return Stats(
            budget_gb=pool.budget / 1e9,
            ram_gb=pool.held_nbytes / 1e9,
            peak_ram_gb=pool.peak_nbytes / 1e9,
            total_gb=(values_nbytes + self._session.staging.queued_nbytes) / 1e9,
            disk_gb=disk_nbytes / 1e9,
            spilled=pool.spilled,
            wait_s=pool.wait_s,
            gpu_wait_s=self._session.staging.wait_s,
        )

    def _snapshot(self, budget: int) -> Snapshot:
        own = self._writer.part()
        parts = sorted([own, *(Part(own.store, c) for c in self._adopted)], key=lambda p: p.commit.precedence)
        found = self._session.indexer.catalog()
        if own.commit.world_size > 1 or own.commit.rank is None:
            found = dataclasses.replace(found, additions={})
        share = functools.partial(self._session.make_shareable, own.commit.num_batches)
        return Snapshot(found, budget, parts, share)

    def _check_unindexed(self, batch: Batch) -> None:
        number, expected = batch.after.num_batches - 1, self._writer.start.expected_samples
        if expected is None or self._writer.start.rank is None:
            raise SchemaError(
                f"batch {number}: expected an index, since the cache has rank='any' or a list of names, got "
                "none. Pass index= with each sample's position or name."
            )
        if (total := self._elsewhere + batch.after.num_samples) > expected:
            raise SchemaError(
                f"batch {number}: expected at most num_samples={expected} samples in all, got {total}. "
                "Correct num_samples, or pass index= so that repeats are dropped."
            )

    def _description(self) -> display.Description:
        stats = self.stats()
        state = "failed" if self._writer.fatal else "closed" if self._writer.ended else "open"
        facts = [
            state,
            f"{printing.size(stats.ram_gb * 1e9)} of {printing.size(stats.budget_gb * 1e9)} in RAM",
        ]
        try:
            found = display.of_table(
                Table(Subset(self._snapshot(VIEW_NBYTES))), "SpillCache", state=self._writer.ended
            )
        except StaleCacheError:
            found = display.Description(
                "SpillCache", self._writer.folder.root, ["replaced or removed"], [], {}
            )
        return found._replace(
            title="(temporary)" if self._writer.temporary else found.title, facts=facts + found.facts
        )


def session_of(cache: SpillCache) -> Session:
    """For `predict`, which does more with a cache than its public methods allow."""
    return cache._session
