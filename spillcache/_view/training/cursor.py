"""Where a loader's passes begin and how far they are, in its own process and in `DataLoader`'s workers.

A worker has a copy of the loader, which a persistent worker keeps from pass to pass. So the copies share a
little memory, in which the loader's process posts what it was told, and each worker the pass that it began.

1. A worker's first pass follows its copy, and later ones follow what is posted.
2. An epoch that was set, or a loaded state, decides one pass, whoever makes it. Later ones count on.
3. What a worker is told, as by torchdata's `StatefulDataLoader`, stays in that worker.
"""

import os
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from spillcache._lazy.passes.epochs import Position

ANY_WORKERS = 0  # in a position from which any number of workers go on alike
_MAX_NBYTES = 32_768  # to share. torch would copy more on several threads, which hangs after a fork.
_UNSET = -1  # the epoch, while passes are to count on from wherever they are


class _Note(NamedTuple):
    """A row of the shared memory."""

    version: int  # of what the loader was told. It is 0 until the row is written, and while it is.
    tag: int  # from the loader, the epoch that was set. From a worker, what tells its pass from others.
    position: Position  # from the loader, where the next pass begins. From a worker, where its own began.


def start_of(epoch: int, passes: int = 0) -> Position:
    """The sizes of windows and runs are 0, which stands for those of the loader that makes the pass."""
    return Position(epoch, passes, 0, ANY_WORKERS, 0, 0)


class Cursor:
    """In a worker, a position's batch is the next of worker 0, as if all had come equally far."""

    def __init__(self) -> None:
        self.at = start_of(0)
        self.finished = False  # whether the latest pass was asked for more than it had
        self._told = _Note(1, _UNSET, self.at)
        self._chosen: Position | None = None  # by `set_epoch` or `load`
        self._chosen_in_worker: Position | None = None
        self._passes = 0  # as a worker
        self._began: Position | None = None
        width = 2 + len(self.at)  # which leaves rows for some 450 workers
        self._memory = torch.zeros(_MAX_NBYTES // (8 * width), width, dtype=torch.int64, device="cpu")
        self._owner = os.getpid()
        self.share()
        _cursors.add(self)

    def __getstate__(self) -> dict[str, Any]:
        self.share()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _cursors.add(self)

    def share(self) -> None:
        """Give a copy that is not a worker's memory of its own, before it has workers itself."""
        if not get_worker_info() and (
            self._owner != os.getpid() or not self._memory.untyped_storage().is_shared()
        ):
            self._memory = self._memory.clone().share_memory_()  # type: ignore[no-untyped-call]
            self._owner = os.getpid()

    @property
    def chosen(self) -> Position | None:
        """The place that `set_epoch` or `load` chose, until a pass has begun there."""
        if get_worker_info():
            return self._chosen_in_worker or (None if self._passes else self._chosen)
        return None if self._begun() else self._chosen

    def set_epoch(self, epoch: int) -> None:
        chosen = self.chosen
        at = chosen if chosen and chosen.epoch == epoch else start_of(epoch)
        if not chosen or get_worker_info() or self._told[1:] != (epoch, at):
            self._choose(epoch, at, at)

    def load(self, at: Position, *, ended: bool, finished: bool) -> None:
        """`ended` says that the pass has no batch left, and `finished` that its loop had seen so."""
        # `StatefulDataLoader` loads the end of one epoch after the caller has set the next.
        epoch = self._told.tag if self.chosen else _UNSET
        over = finished or (ended and epoch not in (_UNSET, at.epoch))
        self._choose(epoch, at, _following(at, epoch) if over else at)
        self.finished = finished

    def prepare(self) -> Position:
        """Where a pass will begin. A worker's is posted at once, but the loader's own may never be used."""
        if get_worker_info():
            start = self._begin_in_worker()
        else:
            notes = self._begun().values()
            start = _with_workers(self._after(notes) if notes else self._told.position, 1)
        self.advance(start, 0)
        return start

    def begin(self, prepared: Position) -> Position:
        """Before a pass's first batch. Some loops make their iterator, and only then set the epoch."""
        if get_worker_info():
            return self.prepare() if self._chosen_in_worker else prepared
        start, self._chosen = self.prepare(), None
        self._post(self._told.tag, _following(start, self._told.tag))
        return start

    def advance(self, start: Position, count: int) -> None:
        """Note that this process has given so many batches of the pass that began at `start`."""
        self._began, self.finished = start, False
        self.at = start._replace(batch=start.batch + count * start.workers)

    def after(self, batches: int | None) -> Position:
        """The position after so many batches of the latest pass, or else after all that it has given."""
        notes = {} if get_worker_info() else self._begun()
        began = self._latest(note.position for note in notes.values()) if notes else self._began
        if batches is None and notes:
            raise RuntimeError(
                "DataLoader's workers read ahead, so the loader cannot know how many batches your loop has "
                "taken. Say so, as in state_dict(batches=step + 1), or use torchdata's StatefulDataLoader "
                "and save its state."
            )
        if batches and not began:
            raise ValueError(
                f"batches is {batches:,}, but no pass has begun since the epoch or state was set"
            )
        return began._replace(batch=began.batch + batches) if began and batches is not None else self.at

    def _begin_in_worker(self) -> Position:
        worker = get_worker_info()
        assert worker
        if self._passes and (posted := self._notes().get(0)) and posted.version != self._told.version:
            self._told = posted
        row, tag = 1 + worker.id, hash((worker.seed - worker.id + self._passes, worker.num_workers))
        self._passes += 1
        start, self._chosen_in_worker = self._chosen_in_worker, None
        if not start:
            # A loop that seeds torch anew for each pass gives each the same tag.
            notes = self._begun()
            earlier = [note for at, note in notes.items() if at == row or note.tag != tag]
            start = self._after(earlier) if earlier else self._told.position
            start = self._latest([start, *(note.position for note in notes.values() if note.tag == tag)])
        start = _with_workers(start, worker.num_workers)
        self._write(row, _Note(self._told.version, tag, start))
        if self._passes > 1 and any(
            0 < at <= worker.num_workers
            and note.tag == tag
            and note.version != self._told.version
            and note.position != start
            for at, note in self._notes().items()
        ):
            raise RuntimeError(
                "the loader's epoch or state changed while its workers began a pass, so they disagree. "
                "Call set_epoch and load_state_dict before iterating over the DataLoader."
            )
        return start

    def _after(self, notes: Iterable[_Note]) -> Position:
        return _following(self._latest(note.position for note in notes), self._told.tag)

    def _latest(self, starts: Iterable[Position]) -> Position:
        return max(starts, key=lambda start: (start.epoch == self._told.tag, start.passes))

    def _begun(self) -> dict[int, _Note]:
        """The workers' notes since the loader last posted one."""
        return {
            row: note for row, note in self._notes().items() if row and note.version == self._told.version
        }

    def _choose(self, epoch: int, chosen: Position, start: Position) -> None:
        self.at, self._began, self.finished = chosen, None, False
        if get_worker_info():
            self._chosen_in_worker, self._told = start, self._told._replace(tag=epoch)
        else:
            self._chosen = chosen
            self._post(epoch, start)

    def _post(self, epoch: int, start: Position) -> None:
        self._told = _Note(self._told.version + 1, epoch, start)
        self._write(0, self._told)

    def _notes(self) -> dict[int, _Note]:
        """The rows that are written. Reading twice leaves out any that is changing."""
        first, second = self._rows().copy(), self._rows().copy()
        steady = np.flatnonzero((first == second).all(axis=1) & (first[:, 0] > 0)).tolist()
        rows = zip(steady, first[steady].tolist(), strict=True)
        return {row: _Note(version, tag, Position(*rest)) for row, (version, tag, *rest) in rows}

    def _write(self, row: int, note: _Note) -> None:
        cells = self._rows()[row]
        cells[0] = 0
        cells[1:] = note.tag, *note.position
        cells[0] = note.version

    def _rows(self) -> np.ndarray:
        self.share()
        return self._memory.numpy()


def _following(start: Position, epoch: int) -> Position:
    """Where the pass after this one begins, given the epoch that was set."""
    return start_of(start.epoch, start.passes + 1) if epoch in (_UNSET, start.epoch) else start_of(epoch)


def _with_workers(start: Position, workers: int) -> Position:
    if start.workers not in (ANY_WORKERS, workers):
        had, has = (f"{n} workers" if n > 1 else "at most one worker" for n in (start.workers, workers))
        raise ValueError(
            f"the state is from the middle of a shuffled epoch with {had}, and this pass has {has}. "
            "Finish the epoch with the same num_workers, or go on to the next with set_epoch."
        )
    return start._replace(workers=workers)


def _share_all() -> None:
    for cursor in list(_cursors):
        cursor.share()


_cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_share_all)
