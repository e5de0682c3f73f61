"""Writing one part: a batch is stored whole or not at all, and a commit ends at a whole batch.

Storing copies into the columns, then publishes the new counts in one assignment. Whatever stops it before
that is rolled back by the next call. All file I/O after the constructor runs on the workers.
"""

import contextlib
import dataclasses
import functools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from spillcache._base import machine
from spillcache._base.errors import SpillCacheError, WriteError
from spillcache._columns import sizing
from spillcache._columns.spiller import Spiller, StoppedError
from spillcache._format.record import BATCHES, DENSE, INDEX, VALUES, Commit
from spillcache._part import encoding
from spillcache._part.claim import Claim, claim
from spillcache._part.commit import Committer
from spillcache._part.layout import Builder, Layout
from spillcache._part.reader import Part
from spillcache._part.schema import Batch, Tally
from spillcache._storage.local import Folder, LostError, SyncError

T = TypeVar("T")
R = TypeVar("R")


class _State(NamedTuple):
    tally: Tally
    layout: Layout
    rows: list[int]  # of each of the layout's columns


class PartWriter:
    def __init__(
        self,
        folder: Folder,
        mode: str | None,
        wanted: Commit,
        *,
        budget: int,
        compression: str,
        threads: int,
        checkpoint_s: float | None = None,
    ) -> None:
        """`mode=None` is for a folder that no one else knows of: no lock, and no file until one is needed."""
        self.folder = folder
        self.pid = os.getpid()
        self.ended = False
        self.fatal: WriteError | None = None
        self.temporary = mode is None
        # What a named cache holds back must be written at the end anyway; a temporary one never writes it.
        self.spiller = Spiller(
            budget,
            sizing.thread_count(budget, threads),
            keep_nbytes=budget // 2 if self.temporary else 0,
            on_first_spill=functools.partial(_warn_if_memory_backed, folder.root),
        )
        self._workers = self.spiller.workers
        self._checkpoint_s = math.inf if checkpoint_s is None or self.temporary else checkpoint_s
        self._checkpoint_due = time.monotonic() + self._checkpoint_s
        self._interrupted = False  # a call was cut short, and may have left things half done
        self._grown: Layout | None = None  # the latest layout, which a batch that failed may have left
        self._behind = False  # a write has failed, and has not been tried again yet
        with _opening(folder):
            self._claim = Claim(None, wanted) if mode is None else claim(folder, mode, wanted)
            try:
                self._begin(Builder(folder, self._claim.start, self.spiller, compression, threads))
            except BaseException:
                self.unlock()
                raise

    def _begin(self, builder: Builder) -> None:
        self._builder = builder
        self._base = start = self._claim.start
        self._committer = Committer(self.folder, self._claim.found)
        layout = builder.resumed()
        tally = Tally(layout.schema, start.num_samples, start.num_batches)
        self._state = _State(tally, layout, [column.rows for column in layout.columns])
        if not self.temporary:
            # The epoch must be on record before any shard carries it. The rest of `start` can wait.
            found = self._claim.found
            self.folder.sync()
            self._committer.record(dataclasses.replace(found, epoch=start.epoch) if found else start)
            self._workers.start(1)  # now, since the commit at exit may not be able to

    @property
    def tally(self) -> Tally:
        return self._state.tally

    @property
    def others(self) -> tuple[Commit, ...]:
        """The other ranks' commits when this part was opened."""
        return self._claim.others

    @property
    def start(self) -> Commit:
        return self._claim.start

    @property
    def found(self) -> Commit | None:
        return self._claim.found

    @property
    def committed_batches(self) -> int | None:
        return self._committer.last.num_batches if self._committer.last else None

    def amend(self, **changes: Any) -> None:
        """Change what the next commit says of the part."""
        self._base = dataclasses.replace(self._base, **changes)

    def part(self) -> Part:
        """All that was stored so far, to read."""
        state = self._state
        return Part(
            self.folder, self._describe(state), {column.id: column for column in state.layout.columns}
        )

    def sizes(self) -> tuple[int, int]:
        """The bytes of the fields' values, and the bytes of all columns on disk."""
        layout = self._state.layout
        values = (
            c for roles in layout.by_field.values() for role, c in roles.items() if role in (DENSE, VALUES)
        )
        nbytes = sum(column.rows * column.grid.row_size * column.grid.dtype.itemsize for column in values)
        return nbytes, sum(column.disk_nbytes for column in layout.columns)

    # Storing

    def check(self) -> None:
        """Raise what went wrong in the background, and do not go on while it still would."""
        if self._interrupted or self._behind or self._workers.failure:
            self._settle()
            if self._behind:
                self._run(lambda: None)

    def store(self, batch: Batch) -> None:
        layout = self._begin_change(self._copy, batch)
        self._state = _State(batch.after, layout, [column.rows for column in layout.columns])
        if self.spiller.spilled:
            for column in layout.columns:
                column.accepted_rows = column.rows
            self.spiller.proceed()
        if time.monotonic() >= self._checkpoint_due:
            self._checkpoint_due = math.inf
            self.spiller.run_after_blocks(functools.partial(self._commit, self._state, time.monotonic()))
        self._interrupted = False

    def spare_nbytes(self, batches: Iterable[Batch]) -> int:
        """How much of the budget the columns could do without, once these batches are stored."""
        layout = self._state.layout
        for batch in batches:
            if batch.after.schema is not layout.schema:
                layout = self._begin_change(functools.partial(self._builder.extended, layout), batch)
                self._interrupted = False
        return self._builder.spare_nbytes(layout)

    def set_aside(self, nbytes: int) -> None:
        """Give this much of the budget, in all, to batches on their way from a device."""
        self._begin_change(self._builder.set_aside, nbytes)
        self._interrupted = False

    def _begin_change(self, change: Callable[[T], R], argument: T) -> R:
        """Run something that takes memory. It is rolled back unless the caller then clears `_interrupted`."""
        self.check()
        self._interrupted = True
        try:
            return change(argument)
        except StoppedError:
            self._settle()
            raise

    def _copy(self, batch: Batch) -> Layout:
        layout, schema = self._state.layout, batch.after.schema
        if schema is not layout.schema:
            layout = self._extend(batch)
        for leaf in batch.leaves:
            encoding.append(schema.fields[leaf.path], layout.by_field[leaf.path], leaf, batch)
        own = layout.by_field[None]
        own[BATCHES].append(np.asarray(batch.ends, np.int64))
        if batch.index is not None:
            own[INDEX].append(batch.index)
        return layout

    def _extend(self, batch: Batch) -> Layout:
        before, old, _ = self._state
        layout = self._grown = self._builder.extended(old, batch)
        for path, kind in layout.schema.fields.items():
            encoding.catch_up(kind, layout.by_field[path], before, blank=path in old.schema.fields)
        return layout

    # Committing and ending

    def flush(self, *, close: bool = False) -> None:
        self._settle()
        self._run(functools.partial(self._commit, None, time.monotonic(), close=close))

    def close(self, *, finished: bool) -> None:
        """If this raises, and the writer has not ended, nothing is lost and it can be called again."""
        if self.temporary:
            self._workers.drain()
            self._settle()
            self.amend(closed=finished)
        else:
            self.flush(close=finished)
        self.end()

    def end(self) -> None:
        """Let go of the threads and the lock, and of the rows too if they are all committed."""
        self._workers.drain()
        self._roll_back()
        release = not self.temporary and self.committed_batches == self.tally.num_batches
        try:
            self.ended = True  # first: after Ctrl-C, an append to released columns would ruin their shards
            for column in self._state.layout.columns:
                column.end(release=release)
            self.spiller.stop(self._state.layout.columns)
        finally:
            self.unlock()

    def write_out(self) -> None:
        """Commit a temporary cache that has ended, so that other processes can read it."""
        if self.committed_batches != self.tally.num_batches:
            self._interrupted = True
            try:
                self.flush()
            finally:
                self.end()

    def _commit(self, state: _State | None, began: float, *, close: bool = False) -> None:
        state = state or self._state
        columns = list(zip(state.layout.columns, state.rows, strict=True))
        self._committer.publish_data(columns)
        commit = self._describe(state)
        try:
            self._committer.record(dataclasses.replace(commit, closed=close or commit.closed))
        finally:
            if self.committed_batches == state.tally.num_batches:
                for column, rows in columns:
                    column.committed_rows = rows
        if close:
            self.amend(closed=True, num_batches=commit.num_batches)
        now = time.monotonic()
        self._checkpoint_due = now + max(self._checkpoint_s, 10 * (now - began))

    def _describe(self, state: _State) -> Commit:
        base, tally = self._base, state.tally
        closed = base.closed and (self.temporary or base.num_batches == tally.num_batches)
        base = dataclasses.replace(
            base, closed=closed, num_samples=tally.num_samples, num_batches=tally.num_batches
        )
        return state.layout.describe(base, state.rows)

    def _run(self, job: Callable[[], None]) -> None:
        """Write every full block, run `job` on a worker, and wait for all of it."""
        self._workers.drain()  # a checkpoint may be under way
        self._settle()
        self._interrupted = True
        self.spiller.run_after_blocks(job)
        self._workers.drain()
        self._interrupted = self._behind = False
        self._settle()

    def _settle(self) -> None:
        """Bring the columns back to the last whole batch, and raise any failure."""
        if self._interrupted or self._workers.failure:
            self._workers.drain()
            self._roll_back()
            failure, self._workers.failure = self._workers.failure, None
            if failure:
                raise self._failed(failure) from failure

    def _roll_back(self) -> None:
        state = self._state
        if self._grown:
            for column in set(self._grown.columns) - set(state.layout.columns):
                column.truncate(0)
            self._grown = None
        for column, rows in zip(state.layout.columns, state.rows, strict=True):
            column.truncate(rows)
        self.spiller.rebuild(state.layout.columns)
        self._checkpoint_due = min(self._checkpoint_due, time.monotonic() + self._checkpoint_s)
        self._interrupted = False

    def _failed(self, failure: BaseException) -> WriteError:
        last = self._committer.last
        safe = f"{last.num_samples:,} samples in {last.num_batches:,} batches are" if last else "Nothing is"
        advice = (
            "The rows accepted since are kept: free some space or mend the fault, call flush(), and go on."
        )
        if isinstance(failure, SyncError):
            advice = "A failed sync or rename ends the writer: reopen the cache with mode='a'."
        advice = f"{safe} committed on disk. {advice}"
        if isinstance(failure, LostError):
            advice = "That ends the writer. Whatever is at the path now was left alone."
        message = f"cannot write to {self.folder.root}: {failure}. {advice}"
        error = WriteError(getattr(failure, "errno", None), message)
        self._behind = True
        if isinstance(failure, SyncError):
            self.fatal = WriteError(*error.args)
            self.end()
        return error

    def unlock(self) -> None:
        if self._claim.lock:
            self._claim.lock.release()


@contextlib.contextmanager
def _opening(folder: Folder) -> Iterator[None]:
    try:
        yield
    except SpillCacheError:
        raise
    except OSError as error:
        message = f"cannot write to {folder.root}: {error}. Anything that was committed there is as it was."
        raise WriteError(error.errno, message) from error


def _warn_if_memory_backed(root: str) -> None:
    if machine.memory_backed(root):
        warnings.warn(
            f"spilling to {root}, which is in memory (tmpfs), frees no RAM. "
            "Give a path or tmp_dir on a disk.",
            stacklevel=2,
        )
