"""Two copies of one cache are continued separately, and their files are then mixed."""

import pickle
import shutil

import numpy as np
import pytest

import spillcache
from spillcache import CorruptCacheError, SpillCache, StaleCacheError


def extend(path, indices):
    # Without compression the chunks of both copies lie at the same offsets.
    with SpillCache(path, mode="a", num_samples=8, compression="none") as cache:
        cache.append({"x": np.array(indices) * 10, "y": np.array(indices)}, index=indices)


@pytest.fixture
def copy(path):
    extend(path, [0, 1, 2, 3])
    copy = shutil.copytree(path, path.with_name("copy"))
    extend(path, [4, 5, 6, 7])
    extend(copy, [7, 6, 5, 4])
    return copy


def overwrite(source, dest):
    """In place, as `cp -r` does."""
    shutil.copytree(source, dest, dirs_exist_ok=True)


@pytest.mark.parametrize("opened", ["after", "before", "read before", "pickled before"])
def test_a_field_from_the_other_copy_is_damage(path, copy, opened):
    view = spillcache.open(path)
    if opened == "read before":
        assert view["x"][0] == 0
    pickled = pickle.dumps(view)
    overwrite(copy / "x", path / "x")
    view = {"after": spillcache.open(path), "pickled before": pickle.loads(pickled)}.get(opened, view)
    with pytest.raises(CorruptCacheError, match=r"x/c\.0 .*continued separately"):
        view["x"][:]
    assert view["y"][:].tolist() == list(range(8))
    (problem,) = spillcache.verify(path)
    assert "x/c.0" in problem


def test_a_view_is_stale_once_the_other_copy_has_taken_its_place(path, copy):
    view = spillcache.open(path)
    overwrite(copy, path)
    with pytest.raises(StaleCacheError):
        view["x"][:]
    assert spillcache.open(path)["x"][:].tolist() == list(range(0, 80, 10))


def test_a_copy_that_was_made_beside_a_live_writer_is_told_apart_both_ways(path):
    copy = path.with_name("copy")
    with SpillCache(path) as cache:
        cache.append(np.arange(4))
        cache.flush()
        shutil.copytree(path, copy)
        cache.append(np.arange(4, 8))
    for more in [-1, -2], [-3, -4]:
        with SpillCache(copy, mode="a") as cache:
            cache.append(np.array(more))
    ours, theirs = path / "output/c.0", copy / "output/c.0"
    data = ours.read_bytes()
    ours.write_bytes(theirs.read_bytes())
    theirs.write_bytes(data)
    for mixed in path, copy:
        with pytest.raises(CorruptCacheError):
            spillcache.open(mixed)["output"][:]


def test_views_of_every_earlier_commit_read_on_as_the_cache_is_continued(path):
    views = []
    for number in range(8):
        extend(path, [number])
        views.append(spillcache.open(path, partial=True))
    for count, view in enumerate(views, 1):
        assert view["y"][:].tolist() == list(range(count))
