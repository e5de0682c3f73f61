"""Each file of a cache is damaged in each way. After `repair`, its job gives an unbroken run's result."""

import contextlib
import random
import types

import numpy as np
import pytest

from spillcache import CacheNotFoundError, CorruptCacheError, Field, IncompleteCacheError, Rows, SchemaError
from tests.store.anywhere.places import InBucket, InFolder
from tests.store.durability import SOAK, forge, test_damage

COUNT = 12
NAMES = [f"é{number}.jpg" for number in range(COUNT)]
DAMAGES = [
    "delete",
    "empty",
    "truncate",
    "flip_a_bit",
    "swap",
    "use_an_older_version",
    "use_another_caches",
    "use_a_diverged_copys",
]


def outputs(numbers, *, loss=False):
    rows = Rows([np.full((number % 3, 2), number) for number in numbers])
    return {"x": np.array(numbers), "ragged": rows} | ({"loss": np.mean(numbers)} if loss else {})


def pairs(numbers):
    return [numbers[at : at + 2] for at in range(0, len(numbers), 2)]


# Each job does what is left to do, and calls `committed` on the way.


def by_count(place, committed):
    for stop in 4, COUNT:
        with place.SpillCache(mode="a") as cache:
            for numbers in pairs(range(cache.num_samples, stop)):
                cache.append(outputs(numbers, loss=True))
        committed()


def by_ranks(place, committed):
    for rank in 0, 1:
        with place.SpillCache(mode="a", rank=rank, world_size=2, num_samples=COUNT) as cache:
            for number, numbers in enumerate(pairs(cache.pending(range(rank, COUNT, 2)))):
                cache.append(outputs(numbers, loss=True), index=numbers)
                if not number:
                    cache.flush()
                    committed()


def by_names(place, committed, listed=True):
    for stop in 4, COUNT:
        with place.task(index=NAMES[:stop] if listed else None) as cache:
            for names in pairs(cache.pending(NAMES[:stop])):
                cache.append(outputs(list(map(NAMES.index, names))), index=names)
        committed()


def by_a_stream(place, committed):
    by_names(place, committed, listed=False)
    place.finish()


def with_added_fields(place, committed):
    by_names(place, committed)
    place.add_fields({"double": 2 * place.open()["x"]}, resume=True)


# A bucket gives a rank a part for each run. The files are then copied to where they are damaged.
JOBS = [
    (by_count, "bucket"),
    *((job, "folder") for job in (by_count, by_ranks, by_a_stream, with_added_fields)),
]


def assert_unbroken(place, job):
    view = place.open()
    if view.index is not None and job is not by_ranks:
        assert sorted(view.index) == sorted(NAMES)
        view = view.loc(NAMES)
    assert view["x"][:].tolist() == list(range(COUNT))
    assert [row.tolist() for row in view["ragged"][:]] == [[[n, n]] * (n % 3) for n in range(COUNT)]
    assert view["ragged"].joined.sum() == sum(2 * n * (n % 3) for n in range(COUNT))
    if job in (by_count, by_ranks):
        assert (view.num_batches, view.batch_mean("loss")) == (COUNT // 2, pytest.approx(5.5))
        assert sorted(number for batch in view.batches for number in batch["x"]) == list(range(COUNT))
    if job is with_added_fields:
        assert view["double"][:].tolist() == list(range(0, 2 * COUNT, 2))
    assert place.verify() == []


def damages(place, job):
    """The files of the job, and each change to make to them."""
    history, twin, diverged = [], place.another(), place.another()
    job(place, lambda: history.append(place.files()))
    diverged.change(history[0])
    for other in twin, diverged:
        job(other, lambda: None)
    files, rng = place.files(), random.Random(0)
    filled = {name: data for name, data in files.items() if data}
    victim = types.SimpleNamespace(  # what the kinds of damage draw on
        files=filled,
        versions={name: {then[name] for then in history if name in then} for name in filled},
        twin=filled | twin.files(),
        diverged=filled | diverged.files(),
    )
    for kind in DAMAGES:
        for name in sorted(name for name in filled if kind == "truncate" or not name.endswith("zarr.json")):
            if found := list(getattr(test_damage, kind)(victim, name, rng)):
                yield files, kind, rng.choice(found)


@pytest.fixture(scope="module", params=JOBS, ids=lambda param: f"{param[0].__name__}, from a {param[1]}")
def job_and_cases(request, server, tmp_path_factory):
    job, origin = request.param
    place = InBucket(server.options) if origin == "bucket" else InFolder(tmp_path_factory.mktemp("origin"))
    return job, list(damages(place, job))


def repair_and_run(place, job, changes):
    place.repair()
    with contextlib.suppress(IncompleteCacheError, CacheNotFoundError):
        assert place.verify() == []
        assert place.repair() == []
    # Without a record, a shard is known by a stamp like that of the batches. Any other may be the user's.
    fields = [name for name in place.names() if "/" in name and not name.startswith("_spillcache/")]
    if fields and forge.RECORD in changes and changes.keys() & {*fields, "_spillcache/batches/c.0"}:
        with pytest.raises(SchemaError, match="which is not this cache's"):
            job(place, lambda: None)
        place.change(dict.fromkeys(fields))
    job(place, lambda: None)
    assert_unbroken(place, job)


def test_the_job_runs_again_after_a_repair(place, job_and_cases):
    (job, cases), problems = job_and_cases, []
    assert len(cases) > 50
    sample = random.Random(1).sample(cases, 1 if place.remote else 10)
    for files, kind, changes in cases if SOAK else sample:
        place = place.another()
        place.change({name: data for name, data in (files | changes).items() if data is not None})
        try:
            repair_and_run(place, job, changes)
        except Exception as error:
            problems.append(f"{kind} {list(changes)}: {error!r:.400}")
    assert not problems, "\n".join(problems)


def test_the_record_and_any_shard_are_destroyed_together(tmp_path):
    by_count(whole := InFolder(tmp_path), lambda: None)
    for name in sorted(name for name in whole.names() if "/c." in name):
        place, changes = whole.another(), dict.fromkeys([forge.RECORD, name], b"rubbish")
        place.change(whole.files() | changes)
        repair_and_run(place, by_count, changes)


def test_only_the_samples_of_the_damaged_file_are_forgotten(place):
    values = np.arange(300.0)
    options = {"mode": "a", "num_samples": 300, "fields": {"x": Field(chunks=(1,))}}
    with place.SpillCache(**options) as cache:
        cache.append({"x": values}, index=range(300))
    assert place.repair() == []
    place.delete("x/c.1")
    assert "forgot 128 samples" in place.repair()[0]
    with pytest.raises(IncompleteCacheError, match="128 to 255"):
        place.open()
    with place.SpillCache(**options) as cache:
        assert cache.pending(range(300)) == list(range(128, 256))
        cache.append({"x": values[128:256]}, index=range(128, 256))
    assert (place.open()["x"][:].tolist(), place.verify()) == (values.tolist(), [])


@pytest.mark.parametrize("indexed", [True, False])
def test_a_shard_that_holds_only_the_total_of_the_offsets(tmp_path, indexed):
    place, count = InFolder(tmp_path), 1 << 23  # as many as fill a shard
    rows = Rows([np.ones(1, np.uint8), np.ones(2, np.uint8)])
    first, between, last = (range(2), range(2, count - 2), range(count - 2, count)) if indexed else [None] * 3
    with place.SpillCache(num_samples=count) as cache:
        cache.append({"r": rows}, index=first)
        cache.append({"r": np.ones((count - 4, 1), np.uint8)}, index=between)
        cache.append({"r": rows}, index=last)
    place.delete("r/offsets/c.1")
    assert "r/offsets/c.1 is damaged" in place.verify()[0]
    assert f"forgot {1 if indexed else 2} sample" in place.repair()[0]
    with place.SpillCache(mode="a", num_samples=count) as cache:
        cache.append({"r": rows}, index=last)
    assert (place.open()["r"].joined.sum(), place.verify()) == (count + 2, [])


def test_a_file_that_is_out_of_reach_is_not_taken_for_damaged(s3, bucket):
    by_ranks(bucket, lambda: None)
    s3.intercept = lambda request: 403 * request.path.endswith("x/c.0")
    with pytest.raises(OSError, match="403") as caught:
        bucket.repair()
    assert not isinstance(caught.value, CorruptCacheError)
    s3.intercept = lambda request: None
    assert_unbroken(bucket, by_ranks)


@pytest.mark.parametrize(
    ("job", "first", "second"),
    [(by_count, "commit-0.json", "commit-0.1.json"), (by_a_stream, "ledger/1.json", "ledger/2.json")],
)
def test_two_records_have_changed_places(bucket, job, first, second):
    job(bucket, lambda: None)
    names = [f"_spillcache/state/{name}" for name in (first, second)]
    bucket.change(dict(zip(names, map(bucket.read, names[::-1]), strict=True)))
    with pytest.raises(CorruptCacheError, match="cannot be used"):
        bucket.open()
    bucket.repair()
    job(bucket, lambda: None)
    assert_unbroken(bucket, job)


def test_a_removal_that_changed_nothing_yet_is_not_completed(bucket):
    by_ranks(bucket, lambda: None)
    bucket.put("_spillcache/state/work-1-retired", bucket.read("_spillcache/state/commit-1.json"))
    bucket.repair()
    assert_unbroken(bucket, by_ranks)
