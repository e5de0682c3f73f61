"""Where a loader's passes begin and how far they are, in its own process and in `DataLoader`'s workers.

A worker has a copy of the loader, which a persistent worker keeps from pass to pass. So the copies share a
little memory, in which the loader's process posts what it was told, and each worker the pass that it began.

1. A worker's first pass follows its copy, and later ones follow what is posted.
2. A loaded state decides one pass, whoever makes it.
3. What a worker is told, as by torchdata's `StatefulDataLoader`, stays in that worker.
"""

import os
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from spillcache._lazy.passes.epochs import Position

ANY_WORKERS = 0  # in a position from which any number of workers go on alike
_MAX_WORKERS = 512  # with more, torch would copy the memory on several threads, which hangs after a fork
_NONE = Position(-1, -1, -1, -1)


class _Note(NamedTuple):
    """A row of the shared memory."""

    version: int  # of what the loader was told. It is 0 until the row is written, and while it is.
    tag: int  # from the loader, its epoch. From a worker, what tells its pass from others.
    position: Position  # from the loader, a loaded state or `_NONE`. From a worker, where its pass began.


class Cursor:
    """In a worker, a position's batch is the next of worker 0, as if all had come equally far."""

    def __init__(self, window_rows: int) -> None:
        self._window_rows = window_rows
        self._told = _Note(1, 0, _NONE)
        self._epoch_was_set = False
        self._loaded_in_worker: Position | None = None
        self._passes = 0  # as a worker
        self._began: Position | None = None
        self.at = self._start_of(0)
        self._memory = torch.zeros(1 + _MAX_WORKERS, 2 + len(_NONE), dtype=torch.int64)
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

    def set_epoch(self, epoch: int) -> None:
        self._epoch_was_set = True
        if self._loaded_in_worker and self._loaded_in_worker.epoch != epoch:
            self._loaded_in_worker = None
        loaded = self._unused()
        if loaded.epoch != epoch or self._told.tag != epoch:
            self._tell(epoch, loaded if loaded.epoch == epoch else _NONE)

    def load(self, position: Position) -> None:
        # `StatefulDataLoader` loads the end of one epoch after the caller has set the next.
        epoch = self._told.tag if self._epoch_was_set else position.epoch
        if get_worker_info():
            self._loaded_in_worker = position
        self._tell(epoch, position)

    def begin(self) -> Position:
        """Begin a pass, and say where."""
        if get_worker_info():
            start = self._begin_in_worker()
        else:
            start = self._start(self._unused(), 1)
            self._tell(self._told.tag, _NONE)
        self.at = self._began = start
        return start

    def confirm(self, start: Position) -> Position:
        """Before a pass's first batch. Some loops make their iterator, and only then set the epoch."""
        if self.at.epoch != start.epoch:
            return self.begin()
        self.at = self._began = start
        return start

    def after(self, batches: int | None) -> Position:
        """The position after so many batches of the latest pass, or else after all that it has given."""
        notes = [] if get_worker_info() else self._begun()
        began = notes[0].position if notes else self._began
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
        tag = (worker.seed - worker.id + self._passes) % 2**63
        self._passes += 1
        loaded, self._loaded_in_worker = self._loaded_in_worker, None
        if not loaded:
            loaded = self._told.position
            resumed = _Note(self._told.version, tag, loaded._replace(workers=worker.num_workers))
            if any(
                note.version == resumed.version and (row == 1 + worker.id or note != resumed)
                for row, note in self._notes().items()
                if row
            ):
                loaded = _NONE
        start = self._start(loaded, worker.num_workers)
        self._write(1 + worker.id, _Note(self._told.version, tag, start))
        if self._passes > 1 and any(
            0 < row <= worker.num_workers and note.tag == tag and note.version != self._told.version
            for row, note in self._notes().items()
        ):
            raise RuntimeError(
                "the loader's epoch or state changed while its workers began a pass, so they disagree. "
                "Call set_epoch and load_state_dict before iterating over the DataLoader."
            )
        return start

    def _start(self, loaded: Position, workers: int) -> Position:
        if loaded == _NONE:
            return self._start_of(self._told.tag)._replace(workers=workers)
        if loaded.workers not in (ANY_WORKERS, workers):
            had, has = (f"{n} workers" if n > 1 else "at most one worker" for n in (loaded.workers, workers))
            raise ValueError(
                f"the state is from the middle of a shuffled epoch with {had}, and this pass has {has}. "
                "Finish the epoch with the same num_workers, or go on to the next with set_epoch."
            )
        return loaded._replace(workers=workers)

    def _start_of(self, epoch: int) -> Position:
        return Position(epoch, 0, ANY_WORKERS, self._window_rows)

    def _unused(self) -> Position:
        """The loaded state, unless workers have made their pass from it."""
        return _NONE if self._begun() else self._told.position

    def _begun(self) -> list[_Note]:
        """The workers' notes since the loader was last told anything."""
        return [note for row, note in self._notes().items() if row and note.version == self._told.version]

    def _tell(self, epoch: int, loaded: Position) -> None:
        self.at, self._began = self._start_of(epoch) if loaded == _NONE else loaded, None
        if get_worker_info():
            self._told = _Note(self._told.version, epoch, _NONE)
        else:
            self._told = _Note(self._told.version + 1, epoch, loaded)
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


def _share_all() -> None:
    for cursor in list(_cursors):
        cursor.share()


_cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_share_all)
