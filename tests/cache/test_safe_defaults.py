"""A mistake, or a second try, costs no file and no row."""

import errno
import fcntl
import signal
import subprocess
import sys

import numpy as np
import pytest
import zarr

import spillcache
from spillcache import CacheExistsError, Rows, SchemaError, SpillCache, WriteError
from tests.support import files_in


def write(path, values, **options):
    with SpillCache(path, **options) as cache:
        cache.append(
            {"x": values, "deep": {"rows": Rows([np.ones(n) for n in values])}}, index=list(map(str, values))
        )


def contents(folder):
    return {file: file.read_bytes() for file in files_in(folder)}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("replace", [False, True])
def test_only_what_a_cache_wrote_is_deleted(path, replace, ranks):
    for rank in range(ranks):
        write(path, [rank + 1], rank=rank, world_size=ranks)
    spillcache.add_fields(path, {"more": list(range(ranks))})
    own = contents(path)
    for name in ("notes.txt", "x/notes.txt", "plots/c.0"):
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text("mine")
    write(path / "inner.zarr", [7])
    write(path / "deep" / "inner.zarr", [8])
    zarr.create_array(
        path / "foreign", data=np.arange(3), chunk_key_encoding={"name": "default", "separator": "."}
    )
    mine = {file: data for file, data in contents(path).items() if file not in own}
    if replace:
        with SpillCache(path, mode="w") as cache:
            cache.append({"y": [5]})
        assert list(spillcache.open(path)) == ["y"]
    spillcache.remove(path)
    assert {file: data for file, data in contents(path).items() if data} == {
        f: d for f, d in mine.items() if d
    }
    assert spillcache.open(path / "inner.zarr")["x"].tolist() == [7]
    with SpillCache(path) as cache:
        with pytest.raises(SchemaError, match="not this cache's"):
            cache.append({"foreign": [5]})
        cache.append({"x": [5]})
    assert spillcache.open(path)["x"].tolist() == [5]


OBSTACLES = {
    "an array": lambda place: zarr.create_array(place, data=np.ones(3)),
    "a group": lambda place: zarr.create_group(place, attributes={"mine": True}),
    "a file": lambda place: place.write_text("mine"),
    "a file named like a shard": lambda place: (place.mkdir(), (place / "c.0").write_text("mine")),
    "a cache": lambda place: write(place, [9]),
}


@pytest.mark.parametrize("obstacle", OBSTACLES.values(), ids=OBSTACLES)
@pytest.mark.parametrize("name", ["umap", "deep/umap"])
def test_a_field_that_would_land_on_the_users_file_is_refused_before_anything_is_deleted(
    path, obstacle, name
):
    batch = {"umap": [1]} if name == "umap" else {"deep": {"umap": [1]}}
    with SpillCache() as source:
        source.append(batch)
    write(path, [1, 2])
    obstacle(path / name)
    before = contents(path)
    with pytest.raises(SchemaError, match=f"{name}.*not this cache's"):
        source.view().save(path, overwrite=True)
    with pytest.raises(SchemaError, match=f"{name}.*not this cache's"), SpillCache(path, mode="w") as cache:
        cache.append(batch)
    assert contents(path) == before


@pytest.mark.parametrize("options", [{}, {"index": ["3"]}])
@pytest.mark.parametrize("mistake", [lambda cache: undefined, lambda cache: cache.append(object())])  # noqa: F821
def test_a_cache_stays_until_its_replacement_has_a_batch(path, mistake, options):
    write(path, [1, 2])
    with pytest.raises((NameError, SchemaError)), SpillCache(path, mode="w", **options) as cache:
        mistake(cache)
    assert spillcache.open(path)["x"].tolist() == [1, 2]
    write(path, [3], mode="w", **options)
    assert spillcache.open(path)["x"].tolist() == [3]


@pytest.mark.parametrize("options", [{}, {"rank": 1, "world_size": 2}])
@pytest.mark.parametrize("ended", [False, True])
def test_a_cell_that_failed_before_its_first_batch_can_be_run_again(path, ended, options):
    first = SpillCache(path, fingerprint="typo", **options)
    if ended:
        with pytest.raises(NameError), first:
            raise NameError
    write(path, [1], fingerprint="mended", **options)
    assert spillcache.open(path, partial=True)["x"].tolist() == [1]
    with pytest.raises(CacheExistsError):
        write(path, [2], **options)


def test_saving_replaces_a_cache_only_when_told_to_and_never_its_own_source(path, tmp_path):
    write(path, [1, 2])
    view, dest = spillcache.open(path), tmp_path / "saved"
    view.save(dest)
    with pytest.raises(CacheExistsError, match="overwrite=True"):
        view.take([1]).save(dest)
    assert view.take([1]).save(dest, overwrite=True)["x"].tolist() == [2]
    with pytest.raises(ValueError, match="a view of itself"):
        view.take([1]).save(path, overwrite=True)
    assert spillcache.open(path)["x"].tolist() == [1, 2]


def test_a_save_that_fails_leaves_the_cache_that_it_was_to_replace(path, tmp_path):
    def fail_late(rows):
        if (rows == 2).any():
            raise ZeroDivisionError
        return rows

    write(path, [1, 2])
    view = spillcache.open(path)
    view.save(tmp_path / "saved")
    with pytest.raises(ZeroDivisionError):
        view.assign({"y": view["x"].map(fail_late)}).save(tmp_path / "saved", overwrite=True)
    assert spillcache.open(tmp_path / "saved")["x"].tolist() == [1, 2]


def test_the_folder_of_a_killed_temporary_cache_is_cleared_by_the_next(tmp_path):
    code = f"""import os, signal, spillcache
cache = spillcache.SpillCache(tmp_dir={str(tmp_path)!r})
cache.append([1])
cache.flush()
os.kill(os.getpid(), signal.SIGKILL)"""
    with SpillCache(tmp_dir=tmp_path) as alive:
        alive.append([2])
        alive.flush()
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    before = set(tmp_path.iterdir())
    with SpillCache(tmp_dir=tmp_path) as cache:
        cache.append([3])
        cache.flush()
    assert (len(before), len(before - set(tmp_path.iterdir()))) == (2, 1)
    assert alive.view()["output"].tolist() == [2]


def test_without_locks_the_first_of_two_writers_is_refused_and_loses_nothing_committed(path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    first = SpillCache(path, mode="a")
    first.append([1])
    first.flush()
    with SpillCache(path, mode="a") as second:
        second.append([2])
        first.append([3])
        with pytest.raises(WriteError, match="taken over"):
            first.flush()
    assert spillcache.open(path)["output"].tolist() == [1, 2]
