"""A commit writes little more than what is new, and still changes no file that anyone can see."""

import os
import random

import numpy as np
import psutil
import pytest

import spillcache
from spillcache import Field, SpillCache
from tests.store.durability.disk import Disk, at_random, restore
from tests.store.durability.storage import Storage
from tests.support import assert_same_bits, files_in

X = np.random.default_rng(0).standard_normal((240, 32, 1024), np.float32)  # batches of 128 KB
ROWS = X.reshape(-1, 1024)


def commit_each(cache, batches):
    for batch in batches:
        cache.append({"x": batch})
        cache.flush()


def written():
    return psutil.Process().io_counters().write_chars


@pytest.mark.parametrize("sittings", [1, 3])
def test_small_commits_write_a_few_times_their_data_and_leave_nothing_behind(path, monkeypatch, sittings):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    before = written()
    for batches in np.split(X, sittings):
        with SpillCache(path, mode="a") as cache:
            commit_each(cache, batches)
    assert written() - before < 5 * X.nbytes
    assert_same_bits(spillcache.open(path)["x"], ROWS)
    assert sum(files_in(path).values()) < 0.92 * X.nbytes
    assert not list(path.rglob("work-*"))


def test_a_replaced_file_that_is_open_or_linked_elsewhere_stays_as_it_was(path, tmp_path):
    shard = path / "x/c.0.0"
    with SpillCache(path) as cache:
        commit_each(cache, X[:3, :5])
        with shard.open("rb") as held:
            as_opened = shard.read_bytes()
            commit_each(cache, X[3:6, :5])
            assert held.read() == as_opened
        os.link(shard, tmp_path / "snapshot")
        as_linked = shard.read_bytes()
        commit_each(cache, X[6:9, :5])
        assert (tmp_path / "snapshot").read_bytes() == as_linked
    assert_same_bits(spillcache.open(path)["x"], np.concatenate(X[:9, :5]))


@pytest.mark.parametrize("chunks", [(3, 64), (3, 24), (1, 24)])
def test_a_power_cut_among_frequent_commits_keeps_the_last_one(tmp_path, chunks):
    batches, flushed = X[:7, :4, :64], []
    (tmp_path / "real").mkdir()
    (tmp_path / "cut").mkdir()
    with (
        Storage(tmp_path / "real").watching() as storage,
        SpillCache(tmp_path / "real/cache", fields={"x": Field(chunks=chunks)}) as cache,
    ):
        for batch in batches:
            commit_each(cache, [batch])
            flushed.append(len(storage.journal))
    linked = {operation.target for operation in storage.journal if operation.kind == "link"}
    assert linked - {operation.name for operation in storage.journal if operation.kind == "open"}

    disk, rng = Disk(), random.Random(0)
    for done, operation in enumerate(storage.journal, 1):
        disk.apply(operation)
        if done > flushed[1] and operation.kind in ("write", "replace"):
            restore(tmp_path / "cut", disk.after_power_cut(*at_random(disk.unsynced, rng)))
            view = spillcache.open(tmp_path / "cut/cache", partial=True)
            assert view.num_batches >= sum(at <= done for at in flushed)
            assert_same_bits(view["x"], np.concatenate(batches[: view.num_batches]))
