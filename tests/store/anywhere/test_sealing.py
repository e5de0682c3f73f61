"""`finish`, `repair`, `remove` and `mode="w"` beside a writer that is still at work."""

import concurrent.futures
import threading

import numpy as np
import pytest

from spillcache import CacheLockedError, CacheNotFoundError, WriteError
from spillcache._cache import damage

WRITERS = {"alone": {}, "rank": {"rank": 1, "world_size": 2}, "any": {"rank": "any"}}


def append(cache, *numbers):
    cache.append({"x": np.array(numbers)}, index=numbers)


def replace(place):
    with place.SpillCache(mode="w") as cache:
        append(cache, 7, 8)


def held(place):
    return place.open(partial=True)["x"][:].tolist()


ENDINGS = {
    "finish": (lambda place: place.finish(), [0, 1]),
    "repair": (lambda place: place.repair(), [0, 1]),
    "remove": (lambda place: place.remove(), None),
    "replace": (replace, [7, 8]),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_live_writers_next_commit_fails_and_changes_nothing(place, writer, ending):
    end, left = ENDINGS[ending]
    cache = place.SpillCache(mode="a", **WRITERS[writer])
    append(cache, 0, 1)
    cache.flush()
    append(cache, 2)
    if not place.remote and writer != "any":  # a lock shows that it is alive
        with pytest.raises(CacheLockedError):
            end(place)
        cache.close()
        assert held(place) == [0, 1, 2]
        return
    end(place)
    before = place.files()
    for _ in range(2):
        with pytest.raises(WriteError, match="ends the writer"):
            cache.flush()
    assert place.files() == before
    assert held(place) == left if left else before == {}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("ending", ["remove", "replace"])
def test_a_put_that_was_on_its_way_spoils_no_later_cache(s3, bucket, writer, ending):
    cache = bucket.SpillCache(mode="a", **WRITERS[writer])
    append(cache, 0, 1)
    reached, go = threading.Event(), threading.Event()

    def hold_up(request):
        if request.method == "PUT" and request.path.endswith("batches/c.0") and not reached.is_set():
            reached.set()
            go.wait(100)

    s3.intercept = hold_up
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        flush = pool.submit(cache.flush)
        try:
            assert reached.wait(100)
            ENDINGS[ending][0](bucket)
        finally:
            go.set()
        assert isinstance(flush.exception(), WriteError)
    if ending == "remove":
        with pytest.raises(CacheNotFoundError):
            bucket.open()
        with bucket.SpillCache() as cache:
            append(cache, 7, 8)
    assert (held(bucket), bucket.open().complete, bucket.verify()) == ([7, 8], True, [])
    bucket.repair()
    assert not any("/part-" in name or "/rank-" in name for name in bucket.names())


@pytest.mark.parametrize("rank", [0, "any"])
@pytest.mark.parametrize("ending", ["remove", "replace"])
def test_a_writer_with_no_batch_yet_stays_out_of_the_next_cache(bucket, rank, ending):
    with bucket.SpillCache() as cache:
        append(cache, 0, 1)
    late = bucket.SpillCache(mode="a", rank=rank)
    ENDINGS[ending][0](bucket)
    before = bucket.files()
    with pytest.raises(WriteError, match="removed or replaced"):
        append(late, 2)
    assert bucket.files() == before


def test_resuming_a_rank_in_a_bucket_ends_its_earlier_writer(bucket):
    first = bucket.SpillCache()
    append(first, 0, 1)
    first.flush()
    append(first, 2)
    with bucket.SpillCache(mode="a") as second:
        append(second, 3)
    with pytest.raises(WriteError, match="taken over"):
        first.close()
    assert (held(bucket), bucket.open().complete) == ([0, 1, 3], True)


def test_a_task_that_begins_during_a_repair_loses_nothing_that_it_commits(place, monkeypatch):
    names, find, late = list("abcd"), damage.find, []
    with place.task(index=names[:2]) as cache:
        cache.append({"x": np.arange(2)}, index=names[:2])

    def begin_a_task(*args):
        late.append(place.task(index=names))
        late[0].append({"x": np.array([2])}, index=["c"])
        late[0].flush()
        late[0].append({"x": np.array([3])}, index=["d"])
        return find(*args)

    with monkeypatch.context() as patch:
        patch.setattr(damage, "find", begin_a_task)
        place.repair()
    with pytest.raises(WriteError):
        late[0].close()
    with place.task(index=names) as cache:
        assert cache.pending(names) == ["d"]
        cache.append({"x": np.array([3])}, index=["d"])
    assert (place.open().index.tolist(), held(place), place.verify()) == (names, [0, 1, 2, 3], [])
