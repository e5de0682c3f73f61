"""A commit writes little more than what is new, and still changes no file that anyone can see."""

import ctypes
import mmap
import os
import random

import numpy as np
import psutil
import pytest

import spillcache
from spillcache import Field, SpillCache
from spillcache._base import machine
from tests.store.durability.disk import Disk, at_random, restore
from tests.store.durability.storage import Storage
from tests.support import assert_same_bits, files_in

X = np.random.default_rng(0).standard_normal((240, 32, 1024), np.float32)  # batches of 128 KB
ROWS = X.reshape(-1, 1024)


@pytest.fixture
def _reusing_files(monkeypatch):
    """For a test that maps no file, so that it runs the same way in a container, on overlayfs."""
    monkeypatch.setattr(machine, "file_system", lambda path: "ext4")


def commit_each(cache, batches):
    for batch in batches:
        cache.append({"x": batch})
        cache.flush()


def written():
    return psutil.Process().io_counters().write_chars


@pytest.mark.usefixtures("_reusing_files")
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


def test_a_replaced_file_that_is_mapped_and_no_longer_open_stays_as_it_was(path):
    libc = ctypes.CDLL(None)  # Python's own mappings keep their file open
    libc.mmap.restype, libc.mmap.argtypes = ctypes.c_void_p, [ctypes.c_long] * 6
    with SpillCache(path) as cache:
        commit_each(cache, X[:3, :5])
        with (path / "x/c.0.0").open("rb") as file:
            as_mapped = file.read()
            address = libc.mmap(0, len(as_mapped), mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        commit_each(cache, X[3:9, :5])
    assert ctypes.string_at(address, len(as_mapped)) == as_mapped
    libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(len(as_mapped)))


@pytest.mark.parametrize(("kind", "reused"), [("ext4", True), ("overlay", False), ("nfs4", False)])
def test_no_file_is_kept_for_reuse_where_a_reader_could_go_unseen(path, monkeypatch, kind, reused):
    monkeypatch.setattr(machine, "file_system", lambda path: kind)
    with SpillCache(path) as cache:
        commit_each(cache, X[:2, :5])
        published = (path / "x/c.0.0").stat().st_ino
        commit_each(cache, X[2:3, :5])
        kept = [file for file in files_in(path) if file.stat().st_ino == published and "c.0" not in file.name]
        assert any(b"spillcch" in file.read_bytes() for file in kept) == reused


@pytest.mark.usefixtures("_reusing_files")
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
