"""Creating, replacing, continuing and removing a cache, and never harming what is not one."""

import contextlib

import numpy as np
import pytest
import zarr

import spillcache
from spillcache import (
    CacheExistsError,
    CacheLockedError,
    CacheNotFoundError,
    IncompleteCacheError,
    SchemaError,
    SpillCache,
    StaleCacheError,
)
from tests.cache.data import BUDGET_GB, fill
from tests.support import assert_same_bits, assert_same_tree, files_in


@pytest.fixture
def first_run(path):
    with SpillCache(path, attrs={"run": 1}) as cache:
        return fill(cache, range(3))


@pytest.fixture(params=["folder", "file", "zarr group", "folder of caches"])
def not_a_cache(request, path):
    if request.param == "file":
        path.write_text("thesis")
    elif request.param == "folder":
        path.mkdir()
        (path / "thesis.tex").write_text("thesis")
    elif request.param == "zarr group":
        zarr.open_group(path, mode="w").create_array("x", data=np.arange(3))
    else:
        with SpillCache(path / "run1") as cache:
            cache.append(np.arange(3))
    return path


def test_an_existing_cache_is_refused_with_the_ways_out(path, first_run):
    with pytest.raises(CacheExistsError, match="mode=") as error:
        SpillCache(path)
    assert str(path) in str(error.value)
    assert_same_bits(spillcache.open(path)["x"], first_run)


@pytest.mark.parametrize("mode", ["x", "w", "a"])
@pytest.mark.parametrize("folder_exists", [False, True])
def test_every_mode_creates_a_cache_where_there_is_nothing(path, mode, folder_exists):
    if folder_exists:
        path.mkdir()
    with SpillCache(path, mode=mode) as cache:
        expected = fill(cache, [0])
    assert_same_bits(spillcache.open(path)["x"], expected)


def test_what_is_not_a_cache_is_never_touched(not_a_cache, tmp_path):
    before = files_in(tmp_path), sorted(tmp_path.rglob("*"))
    for mode in "xwa":
        with pytest.raises(CacheExistsError, match=not_a_cache.name):
            SpillCache(not_a_cache, mode=mode)
    with pytest.raises(CacheNotFoundError, match=not_a_cache.name):
        spillcache.open(not_a_cache)
    with pytest.raises(spillcache.SpillCacheError, match=not_a_cache.name):
        spillcache.remove(not_a_cache)
    assert (files_in(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_opening_nothing_creates_nothing(path):
    with pytest.raises(CacheNotFoundError, match=path.name):
        spillcache.open(path)
    assert not path.exists()


def test_replacing_leaves_nothing_of_the_old_cache(path, first_run):
    with SpillCache(path, mode="w") as cache:
        assert cache.num_samples == 0
        cache.append({"y": np.arange(3)})
    assert list(spillcache.open(path)) == ["y"]
    assert spillcache.open(path).attrs == {}
    assert not (path / "x").exists()


@pytest.mark.parametrize("read_before", [False, True])
def test_a_view_of_a_replaced_cache_is_stale(path, first_run, read_before):
    old = spillcache.open(path)
    if read_before:
        old["x"][0]
    with SpillCache(path, mode="w") as cache:
        fill(cache, range(10, 13))
    with pytest.raises(StaleCacheError):
        old["x"][:]


def test_the_view_of_a_closed_writer_never_shows_the_cache_that_replaced_it(path):
    with SpillCache(path, budget_gb=BUDGET_GB) as old:
        fill(old, range(30))
    with SpillCache(path, mode="w", budget_gb=BUDGET_GB) as new:
        fill(new, range(30, 60))
    with pytest.raises(StaleCacheError):
        old.view()["x"][:]


def test_continuing_adds_to_what_is_there(path, first_run):
    earlier = spillcache.open(path)
    with SpillCache(path, mode="a", budget_gb=BUDGET_GB) as cache:
        assert (cache.num_samples, cache.num_batches) == (750, 3)
        assert_same_bits(cache.view()["x"], first_run)
        expected = np.concatenate([first_run, fill(cache, range(3, 30))])
        assert_same_bits(cache.view()["x"], expected)
    view = spillcache.open(path)
    assert_same_bits(view["x"], expected)
    assert (view.num_batches, view.attrs) == (30, {"run": 1})
    assert_same_bits(earlier["x"], first_run)


def test_every_kind_of_field_can_be_continued_again_and_again(path):
    batches = [
        {
            "dense": np.full((2, 3), number),
            "turns": np.full((2, 1 + number // 2), number),
            "ids": [f"a{number}", ""],
            "nested": (None, {7: np.float32(number)}),
        }
        for number in range(5)
    ]
    for batch in batches:
        with SpillCache(path, mode="a") as cache:
            cache.append(batch)
    view = spillcache.open(path)
    assert_same_tree(view["turns"], [row for batch in batches for row in batch["turns"]])
    for got, batch in zip(view.batches, batches, strict=True):
        assert_same_tree(got, {**batch, "turns": list(batch["turns"])})


def test_continuing_holds_new_batches_to_the_old_schema(path, first_run):
    with SpillCache(path, mode="a") as cache, pytest.raises(SchemaError, match="float64"):
        cache.append({"x": np.zeros((2, 1000))})
    assert_same_bits(spillcache.open(path)["x"], first_run)


def test_a_finished_cache_stays_finished_until_new_batches_are_committed(path, first_run):
    with SpillCache(path, mode="a") as cache:
        cache.flush()
        fill(cache, [3])
        assert_same_bits(spillcache.open(path)["x"], first_run)
        cache.flush()
        with pytest.raises(IncompleteCacheError):
            spillcache.open(path)
    assert spillcache.open(path).num_batches == 4


def test_continuing_with_another_fingerprint_shows_both(path):
    with SpillCache(path, fingerprint={"weights": "epoch-3", "crop": (224, 224)}) as cache:
        fill(cache, [0])
    with pytest.raises(StaleCacheError, match=r"(?s)epoch-3.*epoch-4|epoch-4.*epoch-3"):
        SpillCache(path, mode="a", fingerprint={"weights": "epoch-4", "crop": (224, 224)})
    with SpillCache(path, mode="a", fingerprint={"crop": (224, 224), "weights": "epoch-3"}) as cache:
        assert cache.num_batches == 1


def test_a_live_writer_keeps_others_out(path):
    with SpillCache(path) as cache:
        expected = fill(cache, [0])
        for mode in "wa":
            with pytest.raises(CacheLockedError):
                SpillCache(path, mode=mode)
        with pytest.raises((CacheExistsError, CacheLockedError)):
            SpillCache(path)
        with pytest.raises(CacheLockedError):
            spillcache.remove(path)
    assert_same_bits(spillcache.open(path)["x"], expected)


def test_remove_deletes_a_cache_if_there_is_one(path, first_run):
    spillcache.remove(path)
    spillcache.remove(path)
    assert not list(path.parent.iterdir())


def test_remove_deletes_an_unfinished_cache(path):
    with SpillCache(path, num_samples=1000) as cache:
        fill(cache, [0])
    spillcache.remove(str(path))
    assert not path.exists()


def test_a_cache_can_be_replaced_through_a_link_to_another_disk(path, first_run, tmp_path):
    link = tmp_path / "link.zarr"
    link.symlink_to(path)
    with SpillCache(link, mode="w") as cache:
        expected = fill(cache, [9])
    assert link.is_symlink()
    assert_same_bits(spillcache.open(path)["x"], expected)


@pytest.mark.parametrize("runs", [["0", "2", "10"], ["test/0", "validate/0", "validate/1"]])
def test_opening_a_folder_of_runs_lists_them(tmp_path, runs):
    (tmp_path / "notes.txt").write_text("")
    for run in runs:
        SpillCache(tmp_path / run).close()
    with pytest.raises(CacheNotFoundError) as error:
        spillcache.open(tmp_path)
    assert ", ".join(map(repr, runs)) in str(error.value)
    assert str(tmp_path / runs[-1]) in str(error.value)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("ending", ["close", "refused batch", "flush and raise"])
def test_a_finished_cache_stays_finished_if_no_batch_comes(path, first_run, merged, ending):
    if merged:
        spillcache.merge(spillcache.open(path).take(slice(None, None, -1)), path := path.with_name("merged"))
    with contextlib.suppress(KeyError), SpillCache(path, mode="a", num_samples=2000) as cache:
        if ending == "refused batch":
            with pytest.raises(ValueError, match=r"merge|expected"):
                cache.append({"x": np.zeros(2)})
        elif ending == "flush and raise":
            cache.flush()
            raise KeyError
    assert spillcache.open(path).num_samples == len(first_run)


def test_arguments_take_effect_with_the_first_batch_or_on_closing(path):
    with SpillCache(path, num_samples=2, attrs={"run": 1}) as cache:
        cache.append(np.arange(2), index=[1, 0])
    with SpillCache(path, mode="a", num_samples=4, attrs={"run": 2}) as cache:
        cache.flush()
        assert spillcache.open(path).attrs == {"run": 1}
    assert cache.view().complete
    assert spillcache.open(path).attrs == {"run": 2}
    with SpillCache(path, mode="a", num_samples=4) as cache:
        cache.append(np.arange(1), index=[3])
    with pytest.raises(IncompleteCacheError, match="1 of 4"):
        spillcache.open(path)


def test_closing_does_not_finish_a_cache_that_falls_short_of_a_new_num_samples(path):
    with contextlib.suppress(KeyError), SpillCache(path) as cache:
        cache.append(np.arange(2))
        raise KeyError
    SpillCache(path, mode="a", num_samples=4).close()
    with pytest.raises(IncompleteCacheError, match="2 of 4"):
        spillcache.open(path)


@pytest.mark.parametrize(
    ("index", "rank"),
    [(range(10), 0), ([9, 0], 0), (None, 0), ([9, 0], 1)],
    ids=["all", "gaps", "none", "rank"],
)
def test_a_num_samples_that_excludes_stored_samples_is_refused_on_opening(path, index, rank):
    with SpillCache(path, world_size=rank + 1) as cache:
        cache.append(np.arange(len(index or range(10))), index=index)
    before = {file: file.read_bytes() for file, size in files_in(path).items() if size}
    with pytest.raises(StaleCacheError, match=r"num_samples=5.*at least 10"):
        SpillCache(path, mode="a", num_samples=5, rank=rank, world_size=rank + 1)
    assert {file: file.read_bytes() for file, size in files_in(path).items() if size} == before
    SpillCache(path, mode="a", num_samples=10, rank=rank, world_size=rank + 1).close()
    assert spillcache.verify(path) == []
