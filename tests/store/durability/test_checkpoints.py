"""A checkpoint runs behind the appending thread. Its sync is held open here, so nothing is timed."""

import errno
import os
import threading

import pytest

import spillcache
from spillcache import WriteError
from tests.store.durability import writer


class HeldSync:
    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()
        self.error = None
        self._fsync = os.fsync

    def __call__(self, fd):
        self.reached.set()
        assert self.released.wait(60), "append waited for the checkpoint"
        if self.error:
            raise self.error
        self._fsync(fd)


@pytest.fixture(params=[1, 2], ids=["one thread", "two threads"])
def checkpointing(path, monkeypatch, request):
    """A cache whose first batch began a checkpoint, which is now stuck in its first sync."""
    with writer.resume(path, checkpoint_s=1e-9, threads=request.param) as cache:
        monkeypatch.setattr(os, "fsync", sync := HeldSync())
        writer.fill(cache, 1)
        assert sync.reached.wait(60)
        yield cache, sync
        sync.released.set()


def test_append_and_view_do_not_wait_for_a_checkpoint(path, checkpointing):
    cache, sync = checkpointing
    writer.fill(cache, 10)  # the field that turns ragged does so here
    writer.assert_unbroken(cache.view(), 10)
    assert cache.stats().wait_s == 0
    assert spillcache.open(path, partial=True).num_batches == 0
    sync.released.set()
    cache.close()
    writer.assert_unbroken(spillcache.open(path), 10)


def test_a_checkpoint_holds_the_batches_that_it_began_with(path, checkpointing):
    cache, sync = checkpointing
    writer.fill(cache, 10)
    sync.released.set()
    while not (view := spillcache.open(path, partial=True)).num_batches:
        pass
    writer.assert_unbroken(view, 1)


def test_a_stuck_checkpoint_does_not_make_the_cache_outgrow_its_budget(path, checkpointing):
    cache, sync = checkpointing
    threading.Timer(0.1, sync.released.set).start()
    writer.fill(cache, 40)
    assert cache.stats().spilled
    assert cache.stats().peak_ram_gb <= writer.OPTIONS["budget_gb"]
    cache.close()
    writer.assert_unbroken(spillcache.open(path), 40)


def test_a_checkpoint_that_fails_is_raised_by_a_later_append(path, checkpointing):
    cache, sync = checkpointing
    sync.error = OSError(errno.EIO, "the disk is failing")
    sync.released.set()
    with pytest.raises(WriteError, match=r"the disk is failing.*mode='a'"):
        writer.fill(cache, 1000)
    sync.error = None
    with writer.resume(path) as resumed:
        writer.fill(resumed, 2)
    writer.assert_unbroken(spillcache.open(path), 2)
