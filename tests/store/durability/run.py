"""One writer's life, played step by step, with a note of what it has been promised."""

import contextlib
import warnings
from typing import NamedTuple

from spillcache import SpillCache
from tests.store.durability import SOAK, batches

NAME = "runs/preds.zarr"  # the library makes both folders
# How many batches to reach, and what to do then. The kill leaves uncommitted shards for the resume to meet.
STEPS = [(2, "flush"), (3, "flush"), (9, "kill"), (6, "close")]
if SOAK:
    STEPS = [(1, "flush"), (2, "close"), (9, "kill"), (4, "flush"), (11, "kill"), (7, "flush"), (12, "close")]


class Promise(NamedTuple):
    """What a reader may find from now on."""

    accepted: tuple = ()  # the history, of which it must find a prefix
    flushed: int | None = None  # the shortest such prefix; None while there need be no cache
    complete: bool | None = False  # None: either

    def check(self, history, complete):
        if history is None:
            assert self.flushed is None, "the cache is gone"
        else:
            assert history == self.accepted[: len(history)], "it holds batches that it should not"
            assert len(history) >= (self.flushed or 0), "flushed batches are lost"
            assert self.complete in (None, complete)


class KilledError(Exception):
    pass


def kill(cache, storage):
    """End a writer as a kill would: nothing more reaches the disk, and its lock is let go."""
    storage.dead = True
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(KilledError), cache:
        raise KilledError
    storage.dead = False


class Run:
    def __init__(self, storage, **options):
        self.storage = storage
        self.path = f"{storage.root}/{NAME}"
        self.promise = Promise()
        self.cache = None
        self.sitting = 0
        self.spilled = False
        self._options = batches.OPTIONS | options

    def play(self, steps=STEPS):
        for step in steps:
            self.step(*step)
        return self

    def step(self, count, action):
        if self.cache is None:
            self.open()
        self.fill(count)
        getattr(self, action)()

    def fill(self, count):
        while (number := self.cache.num_batches) < count:
            # Noted first, since a checkpoint may commit the batch before `append` returns.
            accepted = (*self.promise.accepted[:number], self.sitting)
            self._note(accepted=accepted, complete=None if self.promise.complete else self.promise.complete)
            self.cache.append(batches.batch(number, self.sitting))
        self.spilled |= self.cache.stats().spilled

    def open(self):
        self.sitting += 1
        self.cache = SpillCache(self.path, mode="a", **self._options)
        found = self.cache.num_batches
        assert found >= (self.promise.flushed or 0)
        self._note(accepted=self.promise.accepted[:found], flushed=found)

    def flush(self):
        self.cache.flush()
        self._note(flushed=self.cache.num_batches)

    def close(self):
        self._note(complete=self.promise.complete or None)
        self.cache.close()
        self._note(flushed=self.cache.num_batches, complete=True)
        self.cache = None

    def kill(self):
        kill(self.cache, self.storage)
        self.cache = None

    def _note(self, **changes):
        self.promise = self.promise._replace(**changes)
        self.storage.journal.append(self.promise)
