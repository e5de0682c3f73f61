"""`SpillCache` and `remove`."""

import functools
import weakref
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from spillcache._base import checks, machine, printing
from spillcache._base.budget import VIEW_NBYTES
from spillcache._base.errors import SchemaError, StaleCacheError
from spillcache._base.index import Index
from spillcache._base.tensors import is_array
from spillcache._batch.flatten import Flattener
from spillcache._batch.index import as_indices
from spillcache._batch.options import Field, Rules
from spillcache._batch.staging import reading_nbytes
from spillcache._cache.computed import BatchReader
from spillcache._cache.session import Session
from spillcache._store.files.local import Folder
from spillcache._store.files.store import Location, local_path
from spillcache._store.files.temporary import TemporaryFolder
from spillcache._store.format import codec
from spillcache._store.read.parts import Part
from spillcache._store.read.snapshot import Snapshot, Subset
from spillcache._store.write import claim
from spillcache._store.write.arguments import new_commit, writing_threads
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
        path: A local folder. `None` makes a temporary cache, which touches no disk until it spills.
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
        rank: This process's number, among several that write one cache.
        world_size: How many they are.
        threads: How many threads compress and write. The default follows the cores that may be used.
        tmp_dir: Where a temporary cache spills.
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
        rank: int = 0,
        world_size: int = 1,
        threads: int | None = None,
        tmp_dir: Location | None = None,
    ) -> None:
        wanted = new_commit(attrs, fingerprint, num_samples, rank, world_size)
        checks.one_of("mode", mode, ("x", "w", "a"))
        if world_size > 1 and path is None:
            raise ValueError(f"world_size={world_size} needs a path that all ranks share, got path=None")
        if world_size > 1 and mode == "w":
            raise ValueError(
                "mode='w' cannot be used with several ranks, which would delete each other's work. "
                "Call spillcache.remove(path) on one rank before any writer starts."
            )
        rules = Rules(keys, exclude, fields)
        parent = None if tmp_dir is None else local_path(tmp_dir, "tmp_dir")
        self._writer = PartWriter(
            TemporaryFolder(parent) if path is None else Folder(local_path(path)),
            None if path is None else mode,
            wanted,
            budget=machine.budget_nbytes(budget_gb, world_size),
            compression=checks.one_of("compression", compression, codec.COMPRESSIONS),
            threads=writing_threads(threads, world_size),
            checkpoint_s=None if checkpoint_s is None else checks.seconds("checkpoint_s", checkpoint_s),
        )
        others = [Part(self._writer.folder, commit).types() for commit in self._writer.others]
        self._flattener = Flattener(rules, BatchReader(reading_nbytes(self._writer)), ChainMap(*others))
        self._session = Session(self._writer)
        self._finalizer = weakref.finalize(self, self._session.finalize)
        # A lone process that continues the work of several ranks answers for their parts too.
        self._adopted = self._writer.others if world_size == 1 else ()
        self._needs_index = any(commit.index for commit in self._adopted)
        self._merged = self._writer.start.reordered
        self._added = [path for part in self._writer.additions for path in part.types()]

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
        return self._session.staging.tally.num_samples + sum(commit.num_samples for commit in self._adopted)

    @property
    def num_batches(self) -> int:
        return self._session.staging.tally.num_batches + sum(commit.num_batches for commit in self._adopted)

    def append(self, outputs: Any, *, index: Any = None) -> None:
        """Store one batch, whole or not at all. The caller may then overwrite or free its tensors.

        Args:
            outputs: A tensor or array, or a tree of them, of numbers, strings and `Rows`.
            index: Each sample's position in the data set. Reads are then in that order, without repeats.
        """
        session = self._session
        with session.turn():
            session.require_open("append")
            if self._merged:
                raise ValueError(
                    f"cannot append to {self._writer.folder.root}: merge has moved its samples, so it has no "
                    "batches to continue. Write the new ones to another cache, and merge the two."
                )
            if self._added:
                raise SchemaError(
                    f"cannot append to {self._writer.folder.root}: its added fields, "
                    f"{checks.listed(self._added)}, would lack the new samples. Remove them with "
                    "spillcache.drop_fields(path, '*'), or write to another cache."
                )
            before = session.staging.tally
            if index is not None:
                index = as_indices(index, session.expected_samples, f"batch {before.num_batches}, index")
            batch, on_gpu, computed = self._flattener.admit(outputs, index, before)
            if index is None and (session.expected_samples is not None or self._needs_index):
                self._check_unindexed(batch)
            session.staging.submit(batch, on_gpu, computed)

    def pending(self, indices: Any) -> Any:
        """Those of `indices` that no rank had stored when the cache was opened, in the same order.

        An array or a tensor gives an ndarray, and any other iterable a list.
        """
        given_array = is_array(indices)
        wanted = as_indices(
            indices if given_array or isinstance(indices, range) else list(indices), None, "pending"
        )
        found = self._session.as_found()
        if found and found.num_samples:
            if found.order.index is None:
                raise ValueError(
                    "pending needs a cache that was written with index=. Without one, skip the first "
                    "cache.num_samples samples."
                )
            wanted = wanted[found.order.index.find(Index(wanted)) < 0]
        return wanted if given_array else wanted.tolist()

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
        parts = sorted(
            [own, *(Part(own.store, commit) for commit in self._adopted)], key=lambda p: p.commit.rank
        )
        share = functools.partial(self._session.make_shareable, own.commit.num_batches)
        return Snapshot(parts, budget, share, self._writer.additions if own.commit.world_size == 1 else ())

    def _check_unindexed(self, batch: Batch) -> None:
        number, expected = batch.after.num_batches - 1, self._session.expected_samples
        if self._needs_index:
            raise SchemaError(
                f"batch {number}: expected an index, as the other ranks gave, got none. Pass index=."
            )
        if expected is not None and batch.after.num_samples > expected:
            raise SchemaError(
                f"batch {number}: expected at most num_samples={expected} samples in all, got "
                f"{batch.after.num_samples}. Correct num_samples, or pass index= so that repeats are dropped."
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


def remove(path: Location) -> None:
    """Delete a local cache, if there is one. It refuses one with a live writer, and any other folder."""
    claim.remove(Folder(local_path(path)))
