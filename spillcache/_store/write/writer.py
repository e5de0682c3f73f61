"""Writing one part: a batch is stored whole or not at all, and a commit ends at a whole batch.

Storing copies into the columns, then publishes the new counts in one assignment. Whatever stops it before
that is rolled back by the next call. Once the part has begun, all file I/O runs on the workers.
"""

import copy
import dataclasses
import functools
import logging
import math
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from spillcache._base import machine
from spillcache._base.errors import SpillCacheError, WriteError
from spillcache._base.index import Index
from spillcache._base.selections import Selection, as_array
from spillcache._store.columns import sizing
from spillcache._store.columns.pool import BlockPool, StoppedError
from spillcache._store.files.store import FatalError
from spillcache._store.format.record import Activity, Commit, Role
from spillcache._store.read.parts import Part
from spillcache._store.write import encoding, failures, index
from spillcache._store.write.arguments import versions
from spillcache._store.write.claim import Claim
from spillcache._store.write.commit import Committer, is_whole
from spillcache._store.write.encoding import Columns
from spillcache._store.write.layout import Builder, Layout
from spillcache._store.write.schema import Batch, Leaf, Schema, Tally

R = TypeVar("R")

_log = logging.getLogger("spillcache")


class _State(NamedTuple):
    tally: Tally
    layout: Layout
    rows: list[int]  # of each of the layout's columns
    runs: index.Runs
    notes: dict[str, Any] | None = None  # for the provenance, true of exactly these batches


class Warden:
    """What a cache asks of one part's batches. This one asks nothing."""

    def begin(self) -> None:
        """The part is on record, and is about to change the cache."""

    def admit(self, batch: Batch, first_row: int, pending: Callable[[], Part]) -> Selection | None:
        """The batch's values are in place, and may still be refused. Returns the positions of its samples."""
        return batch.index


class PartWriter:
    """One open part. One thread at a time may change it, and any may look at `part` and `tally`."""

    def __init__(
        self,
        claim: Claim,
        mode: str | None,
        *,
        budget: int,
        compression: str,
        threads: int,
        checkpoint_s: float | None = None,
        temporary: bool = False,
    ) -> None:
        """`mode=None` is for a place that no one else knows of. A `temporary` part has no file yet."""
        self.claim = claim
        self.warden = Warden()
        self.pid = os.getpid()
        self.ended = False
        self.begun = False  # it has changed what is stored
        self.fatal: WriteError | None = None
        self.temporary = temporary
        # What a named cache holds back must be written at the end anyway; a temporary one never writes it.
        self.pool = BlockPool(
            budget,
            sizing.thread_count(budget, threads),
            keep_nbytes=budget // 2 if temporary else 0,
            on_first_spill=functools.partial(PartWriter._before_spilling, weakref.proxy(self)),
        )
        self._workers = self.pool.workers
        self._checkpoint_s = math.inf if checkpoint_s is None or temporary else checkpoint_s
        self._opened = time.monotonic()
        self._checkpoint_due = self._opened + self._checkpoint_s
        self._changing = False  # a change has begun and not ended, so things may be half done
        self._behind = False  # a write has failed, and has not been tried again yet
        self._notes: dict[int, dict[str, Any]] = {}  # by the count of batches that they wait for
        try:
            with failures.opening(claim.store.root):
                if mode:
                    claim.open(mode)
                self.folder = claim.folder
                self._open(Builder(self.folder, claim.start, self.pool, compression, threads))
        except BaseException:
            claim.release()
            raise

    def _open(self, builder: Builder) -> None:
        claim, self._builder = self.claim, builder
        self._base = start = claim.start
        self._committer = Committer(self.folder, claim.reopened, functools.partial(is_whole, claim.store))
        layout = builder.resumed()
        tally = Tally(layout.schema, start.num_samples, start.num_batches)
        self._state = _State(tally, layout, [column.rows for column in layout.columns], start.runs)
        if not self.temporary:
            if claim.is_new or claim.reopened:  # this changes nothing that a reader had
                self._put_on_record()
            self._workers.start(1)  # now, since the commit at exit may not be able to

    def begin(self, *, part: bool = True) -> None:
        """Until this, a cache that is being replaced or joined is as it was."""
        if not self.begun:
            try:
                if part and self._committer.last is None and not self.temporary:
                    self._put_on_record()
                self.warden.begin()
            except OSError as error:
                raise self._explained(error) from error
            self.begun = True

    def _explained(self, error: OSError) -> Exception:
        return copy.copy(error) if isinstance(error, SpillCacheError) else self._failed(error)

    def _put_on_record(self) -> None:
        """The generation must be on record before any shard carries it. The rest of `start` can wait."""
        self.claim.begin()
        self.folder.sync()
        if self.start.rank is None:  # its copies must not take the place of any that are stored by now
            self.claim.start = dataclasses.replace(self.start, activity=Activity(time.time()))
            self.amend(activity=self.start.activity)
        self._committer.record(self._without_batches(self.start, close=False))

    def _before_spilling(self) -> None:
        if machine.memory_backed(root := self.folder.local_root):
            warnings.warn(
                f"spilling to {root}, which is in memory (tmpfs), frees no RAM. Give a path or tmp_dir on a "
                "disk.",
                stacklevel=2,
            )
        self.begin()

    @property
    def tally(self) -> Tally:
        return self._state.tally

    @property
    def start(self) -> Commit:
        return self.claim.start

    @property
    def committed_batches(self) -> int | None:
        return self._committer.last.num_batches if self._committer.last else None

    def amend(self, **changes: Any) -> None:
        """Change what the next commit says of the part."""
        self._base = dataclasses.replace(self._base, **changes)

    def annotate(self, num_batches: int, notes: dict[str, Any]) -> None:
        """Add to the provenance of a commit of this many batches. Commits lag, so `amend` could run ahead."""
        self._notes[num_batches] = notes

    def part(self) -> Part:
        """All that was stored so far, to read."""
        return self._part(self._state)

    def _part(self, state: _State) -> Part:
        live = {column.id: column for column in state.layout.columns}
        return Part(self.folder, self._describe(state), live)

    def sizes(self) -> tuple[int, int]:
        """The bytes of the fields' values, and the bytes of all columns on disk."""
        layout = self._state.layout
        values = (
            c
            for roles in layout.by_field.values()
            for role, c in roles.items()
            if role in (Role.DENSE, Role.VALUES)
        )
        nbytes = sum(column.rows * column.grid.row_size * column.grid.dtype.itemsize for column in values)
        return nbytes, sum(column.disk_nbytes for column in layout.columns)

    # Storing

    def check(self) -> None:
        """Raise what went wrong in the background, and do not go on while it still would."""
        if self._changing or self._behind or self._workers.failure:
            self._settle()
            if self._behind:
                self._run(lambda: None)

    def store(self, batch: Batch) -> None:
        self._change(self._store, batch)

    def spare_nbytes(self, batches: Iterable[Batch]) -> int:
        """How much of the budget the columns could do without, once these batches are stored."""
        layout = self._state.layout
        for batch in batches:
            if batch.after.schema is not layout.schema:
                layout = self._change(self._builder.extended, layout, batch.after.schema, batch.leaves)
        return self._builder.spare_nbytes(layout)

    def set_aside(self, nbytes: int) -> None:
        """Give this much of the budget, in all, to batches on their way from a device or another cache."""
        self._change(self._builder.set_aside, nbytes)

    def take_back(self, nbytes: int) -> None:
        """Set aside only this much again. That never waits or raises, so it can follow a stored batch."""
        if not self.ended:
            self._builder.set_aside(nbytes)

    def _change(self, change: Callable[..., R], *args: Any) -> R:
        """Every change to the columns runs here. If anything cuts it short, the next call rolls it back."""
        self.check()
        self._changing = True
        try:
            result = change(*args)
        except StoppedError:
            self._settle()
            raise
        self._changing = False
        return result

    def _store(self, batch: Batch) -> None:
        layout = self._layout_for(batch.after.schema, batch.leaves, batch.names)
        for leaf in batch.leaves:
            kind, columns = layout.schema.fields[leaf.path], layout.by_field[leaf.path]
            encoding.append(kind, columns, leaf)
            if Role.ENDS in columns:
                columns[Role.ENDS].append(np.array([encoding.row_count(columns)], np.int64))
        own = layout.by_field[None]
        own[Role.BATCHES].append(np.array([batch.after.num_samples], np.int64))
        runs = self._state.runs

        def pending() -> Part:
            return self._part(_State(batch.after, layout, [column.rows for column in layout.columns], None))

        try:
            values = self.warden.admit(batch, self._state.tally.num_samples, pending)
        except OSError as error:
            raise self._explained(error) from error
        self.begin()
        if values is not None:
            runs = self._append_index(
                own, values if batch.names is None else index.append_names(own, batch.names)
            )
        self._accept(batch.after, layout, runs)
        if time.monotonic() >= self._checkpoint_due:
            self._checkpoint_due = math.inf
            self.pool.run_after_blocks(functools.partial(self._commit, self._state, time.monotonic()))

    def _append_index(self, own: Columns, values: Selection) -> index.Runs:
        own[Role.INDEX].append(as_array(values))
        return index.extended(self._state.runs, values)

    def _layout_for(self, schema: Schema, leaves: list[Leaf], names: Index | None = None) -> Layout:
        before, old = self._state.tally, self._state.layout
        if schema is old.schema and (names is None or Role.DIGESTS in old.by_field[None]):
            return old
        try:
            self.claim.require_room(old.schema, schema)
        except OSError as error:
            raise self._explained(error) from error
        layout = self._builder.extended(old, schema, leaves, () if names is None else index.name_roles(names))
        for path, kind in schema.fields.items():
            encoding.catch_up(kind, layout.by_field[path], before, blank=path in old.schema.fields)
        return layout

    def _accept(self, tally: Tally, layout: Layout, runs: index.Runs) -> None:
        notes = self._notes.get(tally.num_batches) if self._notes else None
        self._state = _State(tally, layout, [column.rows for column in layout.columns], runs, notes)
        if notes:
            del self._notes[tally.num_batches]
        if self.pool.spilled:
            for column in layout.columns:
                column.accepted_rows = column.rows
            self.pool.proceed()

    # Writing a new part a column at a time. The counts are true only at the end, so commit only then.

    def begin_columns(self, final: Tally, blanks: list[Leaf], names: Index | None = None) -> None:
        """Make the columns. `blanks` are leaves of no rows, which give the fields their options."""
        self._change(lambda: self._accept(final, self._layout_for(final.schema, blanks, names), ()))

    def write_names(self, names: Index) -> np.ndarray:
        """Add to the part's own names, and return the values that stand for them in its index."""
        return self._fill(index.append_names, self._state.layout.by_field[None], names)

    def write_index(self, values: Selection) -> None:
        layout = self._state.layout
        self._change(
            lambda: self._accept(self.tally, layout, self._append_index(layout.by_field[None], values))
        )

    def write_rows(self, leaf: Leaf) -> None:
        layout = self._state.layout
        self._fill(encoding.append, layout.schema.fields[leaf.path], layout.by_field[leaf.path], leaf)

    def write_integers(self, path: str | None, role: Role, values: np.ndarray) -> None:
        """Add to the part's batch ends, or to those of the field at `path`."""
        self._fill(self._state.layout.by_field[path][role].append, values)

    def _fill(self, append: Callable[..., R], *args: Any) -> R:
        result = self._change(append, *args)
        self._change(self._accept, self.tally, self._state.layout, self._state.runs)
        return result

    # Committing and ending

    def flush(self, *, close: bool = False, last: bool = False) -> None:
        """`close` marks the part as finished. `last`: no commit will follow."""
        self._settle()
        self.begin()
        self._run(functools.partial(self._commit, None, time.monotonic(), close=close, last=close or last))

    def close(self, *, finished: bool) -> None:
        """If this raises, and the writer has not ended, nothing is lost and it can be called again."""
        if self.temporary:
            self._workers.drain()
            self._settle()
            self.amend(closed=finished)
            if finished:
                self.begin()
        elif finished and self.claim.is_repeat and not self.begun:
            self.begin(part=False)
            self.amend(closed=True)
        elif finished or self.begun:
            self.flush(close=finished, last=True)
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
            self.pool.stop(self._state.layout.columns)
        finally:
            self.claim.release()

    def write_out(self) -> None:
        """Commit a temporary cache that has ended, so that other processes can read it."""
        if self.committed_batches != self.tally.num_batches:
            try:
                self._changing = True  # the pool has let go of the blocks, and a rollback finds them again
                self.flush()
            finally:
                self.end()

    def _commit(self, state: _State | None, began: float, *, close: bool = False, last: bool = False) -> None:
        state = state or self._state
        columns = list(zip(state.layout.columns, state.rows, strict=True))
        self._committer.publish_data(columns)
        for column in state.layout.columns if last else ():
            column.discard_spares()
        commit = self._describe(state)
        if commit.num_batches == self.start.num_batches:
            commit = self._without_batches(commit, close)
        else:
            before, spent = self.start.activity, time.monotonic() - self._opened
            activity = Activity(before.started, time.time(), before.seconds + spent, versions())
            previous = self._committer.last
            unchanged = previous and previous.num_batches == commit.num_batches
            commit = dataclasses.replace(
                commit, activity=previous.activity if previous and unchanged else activity
            )
        try:
            self._committer.record(dataclasses.replace(commit, closed=close or commit.closed))
        finally:
            if self.committed_batches == state.tally.num_batches:
                for column, rows in columns:
                    column.committed(rows)
        if close:
            self.amend(closed=True, num_batches=commit.num_batches, expected_samples=commit.expected_samples)
        now, root = time.monotonic(), self.folder.root
        _log.info(
            "%s: %s committed %d samples in %.3f s", root, commit.label, commit.num_samples, now - began
        )
        self._checkpoint_due = now + max(self._checkpoint_s, 10 * (now - began))

    def _without_batches(self, commit: Commit, close: bool) -> Commit:
        """A writer's arguments take effect with its first batch, or when it closes the part."""
        if self.claim.reopened and not close:
            return dataclasses.replace(self.claim.reopened, generation=commit.generation)
        if commit.rank is None and not close:  # the ledger may yet refuse it
            return dataclasses.replace(
                commit, attrs={}, fingerprint=None, expected_samples=None, provenance=None
            )
        if self.claim.finished:
            return dataclasses.replace(commit, expected_samples=self.claim.stated_samples)
        return commit

    def _describe(self, state: _State) -> Commit:
        base, tally = self._base, state.tally
        closed = base.closed and (self.temporary or base.num_batches == tally.num_batches)
        base = dataclasses.replace(
            base,
            closed=closed,
            grown=base.round if tally.num_batches > self.start.num_batches else base.grown,
            runs=state.runs,
            num_samples=tally.num_samples,
            num_batches=tally.num_batches,
        )
        if state.notes:
            base = dataclasses.replace(base, provenance=(base.provenance or {}) | state.notes)
        return state.layout.describe(base, state.rows)

    def _run(self, job: Callable[[], None]) -> None:
        """Write every full block, run `job` on a worker, and wait for all of it."""
        self._workers.drain()  # a checkpoint may be under way
        self._settle()
        self._changing = True
        self.pool.run_after_blocks(job)
        self._workers.drain()
        self._changing = self._behind = False
        self._settle()

    def _settle(self) -> None:
        """Bring the columns back to the last whole batch, and raise any failure."""
        if self._changing or self._workers.failure:
            self._workers.drain()
            self._roll_back()
            failure, self._workers.failure = self._workers.failure, None
            if failure:
                raise self._failed(failure) from failure

    def _roll_back(self) -> None:
        state = self._state
        for column in set(self._builder.latest) - set(state.layout.columns):
            column.truncate(0)
        for column, rows in zip(state.layout.columns, state.rows, strict=True):
            column.truncate(rows)
        self.pool.rebuild(state.layout.columns)
        self._checkpoint_due = min(self._checkpoint_due, time.monotonic() + self._checkpoint_s)
        self._changing = False

    def _failed(self, failure: BaseException) -> WriteError:
        error = failures.of_writer(failure, self.folder.root, self._committer.last)
        self._behind = True
        if isinstance(failure, FatalError):
            self.fatal = WriteError(*error.args)
            self.end()
        return error
