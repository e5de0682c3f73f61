"""Writers with `rank="any"`, which die, repeat, overlap and come back."""

import concurrent.futures
import contextlib
import json
import logging
import pickle
import random
import subprocess
import sys
import threading

import numpy as np
import pytest

import spillcache
from spillcache import (
    CacheNotFoundError,
    IncompleteCacheError,
    SchemaError,
    SpillCache,
    StaleCacheError,
    WriteError,
)
from spillcache._view.cache_view import table_of
from tests.store.durability import SOAK
from tests.store.ranks.samples import assert_holds, batch, dense
from tests.support import ROOT

NAMES = [f"cats/{number}.jpg" for number in range(12)]
KINDS = {
    "positions": ({"num_samples": 12}, list(range(12))),
    "listed names": ({"index": NAMES}, NAMES),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def work(place, kind, numbers, before=lambda: None):
    options, index = KINDS[kind]
    with place.task(**options, fingerprint="v1") as cache:
        pending = list(map(index.index, cache.pending([index[number] for number in numbers])))
        before()
        for at in range(0, len(pending), 3):
            cache.append(
                {"dense": dense(pending[at : at + 3])}, index=[index[n] for n in pending[at : at + 3]]
            )
            cache.flush()


def assert_whole(view, kind):
    assert view.index.tolist() == KINDS[kind][1]
    assert np.array_equal(view["dense"][:], dense(range(12)))


@each_kind
def test_each_task_runs_twice_at_once_beside_a_reader(place, kind):
    meeting = threading.Barrier(4)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        shares = [range(first, 12, 2) for first in (0, 1, 0, 1)]
        tasks = [pool.submit(work, place, kind, share, lambda: meeting.wait(100)) for share in shares]
        while concurrent.futures.wait(tasks, 0.02).not_done:
            with contextlib.suppress(CacheNotFoundError, IncompleteCacheError):
                assert_whole(place.open(), kind)
        for task in tasks:
            task.result()
    assert_whole(place.open(), kind)
    assert place.verify() == []


@each_kind
def test_no_reader_sees_a_finished_cache_that_lacks_a_sample(s3, bucket, kind):
    """It looks before each put, which is every state that the bucket is ever in."""
    finished = []

    def look(request):
        if request.method == "PUT" and (SOAK or "/state/" in request.path):
            with contextlib.suppress(CacheNotFoundError, IncompleteCacheError):
                assert_whole(bucket.open(), kind)
                return finished.append(True)
            finished.append(False)
        return None

    s3.intercept, bucket.options = look, s3.options | {"retry_config": {"max_retries": 0}}
    for share in range(6), range(6, 12):
        work(bucket, kind, share)
    assert finished == sorted(finished)
    assert set(finished) == {False, True}


_KILLED = """
import json, os, signal, sys, threading, spillcache
from tests.store.ranks.samples import dense

path, options, seed = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
calls = iter(range(seed))

def die_in_time(frame, event, argument):
    if event == "call" and "_store/files" in frame.f_code.co_filename and next(calls, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)

threading.setprofile(die_in_time)
sys.setprofile(die_in_time)
with spillcache.SpillCache(path, mode="a", rank="any", **options) as cache:
    pending = [options["index"].index(name) for name in cache.pending(options["index"])]
    for number in pending:
        cache.append({"dense": dense([number])}, index=[options["index"][number]])
        cache.flush()
        print(number, flush=True)
"""


def test_tasks_are_killed_at_random(place, tmp_path):
    rng = random.Random(0)
    for _ in range(20 if SOAK else 1):
        place, committed = place.another(), set()
        options = {"index": NAMES, "fingerprint": "v1", "storage_options": place.options}
        for _ in range(3):
            command = [sys.executable, "-c", _KILLED]
            command += [
                place.path,
                json.dumps(options | {"tmp_dir": str(tmp_path)}),
                str(rng.randrange(1500)),
            ]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
            assert (done.returncode in (0, -9), done.stderr) == (True, "")
            committed |= {NAMES[int(line)] for line in done.stdout.split()}
            with place.task(index=NAMES, fingerprint="v1") as cache:
                assert cache.pending(sorted(committed)) == []
        work(place, "listed names", range(12))
        assert_whole(place.open(), "listed names")
        place.repair()
        assert_whole(place.open(), "listed names")
        assert (place.verify(), place.repair()) == ([], [])


@pytest.mark.parametrize("options", [{"num_samples": 4}, {}], ids=["counted", "finished by a call"])
def test_a_task_that_comes_back_after_the_end_changes_nothing(place, options):
    with place.task(**options) as straggler:
        place.write([0, 1], [2, 3], mode="a", rank="any", **options)
        if not options:
            with pytest.raises(IncompleteCacheError, match="finish"):
                place.open()
            place.finish()
        before = place.add_fields({"added": np.arange(4)})
        for numbers in [2, 3], [1]:
            straggler.append(batch(numbers), index=numbers)
            straggler.flush()
            assert_holds(place.open(), range(4))
    for view in before, place.open():
        assert_holds(view, range(4))
        assert view["added"][:].tolist() == [0, 1, 2, 3]


def test_a_slow_task_cannot_take_samples_from_under_an_added_field(place):
    slow = place.task(num_samples=4)
    slow.append(batch([0]), index=[0])
    slow.flush()
    place.write([0, 1], [2, 3], mode="a", rank="any")
    place.add_fields({"added": np.arange(4)})
    slow.append(batch([1]), index=[1])
    with pytest.raises(WriteError, match="sealed"):
        slow.close()
    assert place.open()["added"][:].tolist() == [0, 1, 2, 3]


def test_new_samples_make_a_finished_stream_unfinished_again(place):
    place.write([0, 1], mode="a", rank="any")
    assert place.finish().complete
    place.write([5], mode="a", rank="any")
    with pytest.raises(IncompleteCacheError, match="finish"):
        place.open()
    assert_holds(place.finish(), [0, 1, 5])


@pytest.mark.parametrize("opened", ["before", "after"])
@pytest.mark.parametrize(
    ("options", "outputs", "error"),
    [
        ({"fingerprint": "v2"}, {"dense": dense([1])}, StaleCacheError),
        ({"fingerprint": "v2"}, None, StaleCacheError),
        ({"num_samples": 99, "attrs": {"a": 1}}, {"other": dense([1])}, SchemaError),
        ({}, {"dense": dense([1]).astype(np.float64)}, SchemaError),
    ],
    ids=["fingerprint", "fingerprint and no batch", "fields", "dtype"],
)
def test_a_task_of_another_run_is_refused_and_spoils_nothing(place, opened, options, outputs, error):
    def start():
        return place.task(**{"num_samples": 12, "fingerprint": "v1"} | options)

    early = start() if opened == "before" else None
    work(place, "positions", range(3))
    with pytest.raises(error), early or start() as cache:  # noqa: PT012
        if outputs:
            cache.append(outputs, index=[1])
    work(place, "positions", range(12))
    assert_whole(place.open(), "positions")
    assert (place.open().attrs, place.verify()) == ({}, [])


def test_starting_a_task_takes_no_more_requests_as_parts_accumulate(s3, bucket):
    costs = []
    for number in range(6):
        s3.exchanges.clear()
        with bucket.task(num_samples=6) as cache:
            cache.append(np.array([number]), index=[number])
        costs.append((len(s3.exchanges), sum(exchange.nbytes for exchange in s3.exchanges)))
    assert costs[-1][0] == costs[1][0]
    assert costs[-1][1] < costs[1][1] + 100
    s3.exchanges.clear()
    bucket.open()
    assert sum("commit-" in each.path or "part-" in each.path for each in s3.exchanges) == 6


def test_the_parts_are_fetched_at_the_same_time(s3, bucket):
    for number in range(3):
        with bucket.task(num_samples=3) as cache:
            cache.append(np.array([number]), index=[number])
    meeting = threading.Barrier(3)
    s3.intercept = lambda request: "commit-" in request.path and meeting.wait(60) < 0
    assert bucket.open().complete
    assert not meeting.broken


def test_a_process_builds_a_view_of_many_parts_once_and_mixes_up_none(path):
    for number in range(65):
        with SpillCache(path, mode="a", rank="any") as cache:
            cache.append(np.array([number]), index=[number])
        if number == 63:
            earlier = pickle.dumps(spillcache.open(path, partial=True))
    later = pickle.dumps(spillcache.open(path, partial=True))
    views = list(map(pickle.loads, [earlier, later, later, earlier]))
    assert [view["output"][:].tolist() for view in views] == [list(range(n)) for n in (64, 65, 65, 64)]
    assert table_of(views[1]).subset.snapshot is table_of(views[2]).subset.snapshot


def test_commits_resumes_and_repairs_are_logged(place, caplog):
    with caplog.at_level(logging.INFO, "spillcache"):
        place.write([0, 1])
        place.write([2], mode="a")
        place.delete("zarr.json")
        place.repair()
        place.finish()
    for words in "committed 2 samples", "goes on from 1 batch", "Zarr metadata again", "finished with 3":
        assert any(words in line and line.startswith(str(place.path)) for line in caplog.messages), words
