"""What the library deletes, what it leaves, and what readers see meanwhile."""

import contextlib
import errno
import os
import shutil
import sys

import numpy as np
import pytest

import spillcache
from spillcache import (
    CacheNotFoundError,
    CorruptCacheError,
    IncompleteCacheError,
    SpillCache,
    StaleCacheError,
)
from tests.store.durability import batches
from tests.store.durability.disk import Disk, files_of, restore
from tests.store.durability.run import NAME, Run
from tests.store.durability.storage import Operation, Storage

pytestmark = pytest.mark.filterwarnings("ignore:spilling to .* in memory")


def write(path, **fields):
    with SpillCache(path, mode="w") as cache:
        cache.append(fields or {"x": np.ones((3, 2))}, index=[2, 0, 1])


def test_resuming_leaves_the_users_files(path, tmp_path):
    write(path)
    write(tmp_path / "other")
    for folder in "plots", "backup", "deep/er", "theirs":
        (path / folder).mkdir(parents=True)
    for name in "backup/c.0.0", "c.0", "x/c.7.0", "deep/er/c.1":
        (path / name).write_bytes(b"mine" * 100)
    shutil.copy(path / "x/c.0.0", path / "deep/c.0.0")
    shutil.copy(tmp_path / "other/x/c.0.0", path / "theirs/c.0.0")
    before = files_of(path).keys()
    SpillCache(path, mode="a").close()
    assert files_of(path).keys() == before


@pytest.mark.parametrize("committed", [0, 2])
def test_resuming_deletes_the_shards_that_were_never_committed(scratch, committed):
    with Storage(folder := scratch()).watching() as storage:
        run = Run(storage).play([(committed, "flush")])
        before = files_of(folder).keys()
        run.step(40, "kill")
        assert {f"{NAME}/x/c.1.0", f"{NAME}/x/c.2.0"} <= files_of(folder).keys() - before
        SpillCache(run.path, mode="a", **batches.OPTIONS).close()
    assert files_of(folder).keys() == before


def test_a_failed_merge_takes_away_only_its_own_files(path, tmp_path, monkeypatch):
    write(path, x=np.ones((3, 2)), y=["a", "b", "c"])
    dest, replace = tmp_path / "dest", os.replace

    def fail_late(old, new):
        if new.endswith("y/values/zarr.json"):
            (dest / "x/notes.txt").write_text("mine")
            raise OSError(errno.EIO, "broken")
        replace(old, new)

    monkeypatch.setattr(os, "replace", fail_late)
    with pytest.raises(spillcache.WriteError):
        spillcache.merge(path, dest)
    assert files_of(dest) == {"": None, "x": None, "x/notes.txt": b"mine"}


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("replace", [True, False], ids=["mode='w'", "remove"])
def test_a_cache_that_is_being_deleted_is_waited_for_and_never_called_damaged(scratch, replace, world_size):
    path, copy = scratch(), scratch()
    for rank in range(world_size):
        with SpillCache(path / "cache", rank=rank, world_size=world_size) as cache:
            cache.append({"x": np.ones(1)}, index=[rank])
    disk, outcomes = Disk(files_of(path)), set()
    with Storage(path).watching() as storage:
        write(path / "cache") if replace else spillcache.remove(path / "cache")
    for operation in storage.journal:
        assert isinstance(operation, Operation)
        disk.apply(operation)
        restore(copy, disk.after_power_cut())
        try:
            outcomes.add(spillcache.open(copy / "cache").num_samples)
        except (CacheNotFoundError, IncompleteCacheError):  # those that `wait_s` waits on
            outcomes.add(None)
    assert outcomes - {world_size} == ({None, 3} if replace else {None})


@pytest.mark.parametrize("function", ["listdir", "open"])
def test_open_waits_whichever_of_its_steps_the_cache_is_replaced_at(scratch, monkeypatch, function):
    path, real, left = scratch() / "cache", getattr(os, function), [0]

    def replace_first(*args, **options):
        left[0] -= 1
        if left[0] == 0:
            write(path)
        return real(*args, **options)

    write(path)
    monkeypatch.setattr(os, function, replace_first)
    for step in range(1, 100):
        left[0] = step
        assert spillcache.open(path, wait_s=60).num_samples == 3
        if left[0] > 0:
            break
    left[0] = 0
    assert 2 < step < 99


def test_a_record_that_is_lost_is_still_damage(path):
    write(path)
    (path / "_spillcache/state/commit-0.json").unlink()
    with pytest.raises(CorruptCacheError, match="is missing"):
        spillcache.open(path, wait_s=600)


@pytest.fixture
def nfs(monkeypatch):
    """Deleting a file that is open renames it, and that name cannot be deleted until it is closed."""
    unlink = os.unlink

    def rename_if_open(path, **options):
        for fd in os.listdir("/proc/self/fd"):
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(f"/proc/self/fd/{fd}") == path:
                    if os.path.basename(path).startswith(".nfs"):
                        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), path)
                    return os.rename(path, f"{os.path.dirname(path)}/.nfs{int(fd):024x}")
        return unlink(path, **options)

    monkeypatch.setattr(os, "unlink", rename_if_open)


@pytest.mark.parametrize("remove", [False, True])
def test_on_nfs_a_cache_is_deleted_beside_a_view_that_has_its_files_open(path, nfs, remove):
    write(path)
    view = spillcache.open(path)
    view["x"][0], view.batches[0]
    with open(path / "x/c.0.0", "rb"), open(path / "_spillcache/batches/c.0", "rb"):
        if remove:
            spillcache.remove(path)
            with pytest.raises(CacheNotFoundError, match="nothing is there"):
                spillcache.open(path)
        with SpillCache(path, mode="x" if remove else "w") as cache:
            cache.append({"y": np.arange(2)})
        assert list(path.rglob(".nfs*"))
        assert not (path / "x").exists()
        assert spillcache.verify(path) == []
        with pytest.raises(StaleCacheError):
            view["x"][:]
    del view
    write(path)


@pytest.mark.parametrize(
    ("root", "located"),
    [
        (r"C:\runs", r"\\?\C:\runs"),
        (r"\\host\share", r"\\?\UNC\host\share"),
        (r"\\?\C:\runs", r"\\?\C:\runs"),
    ],
)
def test_on_windows_paths_are_verbatim_so_that_aux_is_no_device(root, located, monkeypatch):
    from spillcache._store.files.local import Folder

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        folder = Folder(root)
    assert folder.locate("aux/c.0").replace("/", "\\") == located + r"\aux\c.0"


@pytest.mark.parametrize("folder", ["To Restore", "Restore that file from a copy"])
def test_verify_says_all_of_a_problem_whatever_the_path_says(tmp_path, folder):
    write(path := tmp_path / folder / "cache")
    (path / "x/c.0.0").unlink()
    assert spillcache.verify(path) == [
        f"{path}/x/c.0.0 is damaged: it is missing. It holds rows 0 to 2 of field 'x'."
    ]
