"""Rows move from RAM to disk as the budget fills, and views and `stats` tell the truth throughout."""

import dataclasses
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import spillcache
from spillcache import SpillCache
from tests.cache.data import BUDGET_GB, fill, megabyte
from tests.support import assert_same_bits, assert_same_rows, files_in


def test_under_the_budget_only_a_commit_writes_data(path):
    with SpillCache(path, budget_gb=BUDGET_GB) as cache:
        expected = fill(cache, range(10))
        assert_same_bits(cache.view()["x"], expected)
        assert sum(files_in(path).values()) < 100_000
        cache.flush()
        assert sum(files_in(path).values()) > expected.nbytes / 2
        assert cache.stats().ram_gb >= expected.nbytes / 1e9


def test_stats_follow_the_rows(path):
    with SpillCache(path, budget_gb=BUDGET_GB) as cache:
        empty = cache.stats()
        fill(cache, range(5))
        in_ram = cache.stats()
        for number in range(5, 60):
            fill(cache, [number])
            assert cache.stats().ram_gb <= cache.stats().peak_ram_gb <= BUDGET_GB
    closed = cache.stats()

    assert (empty.total_gb, empty.disk_gb, empty.spilled) == (0, 0, False)
    assert (in_ram.disk_gb, in_ram.spilled, in_ram.wait_s) == (0, False, 0)
    assert in_ram.total_gb == pytest.approx(0.005, rel=0.01)
    assert 0.005 <= in_ram.ram_gb < 0.010
    assert closed.spilled
    assert closed.total_gb == pytest.approx(0.06, rel=0.01)
    assert closed.disk_gb == pytest.approx(sum(files_in(path).values()) / 1e9, rel=0.05)
    assert closed.gpu_wait_s == 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        closed.ram_gb = 0


def test_stats_count_what_a_continued_cache_already_held(path):
    with SpillCache(path) as first:
        fill(first, range(5))
    with SpillCache(path, mode="a") as second:
        fill(second, range(5))
    assert second.stats().total_gb == pytest.approx(0.01, rel=0.01)
    assert second.stats().disk_gb == pytest.approx(sum(files_in(path).values()) / 1e9, rel=0.1)


def test_append_waits_when_it_outruns_the_disk(path):
    batch = np.concatenate([megabyte(number) for number in range(40)])
    with SpillCache(path, budget_gb=BUDGET_GB, compression="small", threads=1) as cache:
        cache.append(batch)
    assert cache.stats().wait_s > 0
    assert cache.stats().peak_ram_gb <= BUDGET_GB
    assert_same_bits(spillcache.open(path)["output"], batch)


@pytest.mark.parametrize("named", [True, False], ids=["named", "temporary"])
def test_a_view_keeps_what_it_saw_while_its_rows_move_to_disk(path, named):
    views = []
    with SpillCache(path if named else None, budget_gb=BUDGET_GB, tmp_dir=path.parent) as cache:
        before_any = cache.view()
        for number in range(90):
            fill(cache, [number])
            if number % 11 == 0:
                views.append(cache.view())
                assert_same_bits(views[-1]["x"][-250:], megabyte(number))
                assert not views[-1].complete
            if number == 40:
                cache.flush()
    expected = np.concatenate([megabyte(number) for number in range(90)])
    assert (before_any.num_samples, list(before_any)) == (0, [])
    assert [view.num_batches for view in views] == list(range(1, 90, 11))
    for view in views:
        assert_same_bits(view["x"], expected[: 250 * view.num_batches])


def test_a_dense_view_stays_dense_after_its_field_turns_ragged(path):
    with SpillCache(path, budget_gb=BUDGET_GB) as cache:
        expected = fill(cache, range(30))
        view = cache.view()
        cache.append({"x": np.zeros((2, 7), np.float32)})
        assert_same_bits(view["x"], expected)
    assert_same_bits(view["x"], expected)


def test_what_is_read_from_ram_belongs_to_the_reader():
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        expected = fill(cache, [0])
        kept = cache.view()["x"][:10]
        cache.view()["x"][3][:] = -1
        cache.view().samples[4]["x"][:] = -1
        fill(cache, range(1, 40))  # reuses the blocks that held those rows
    assert_same_bits(kept, expected[:10])
    assert_same_bits(cache.view()["x"][:250], expected)


def test_another_thread_can_read_while_batches_arrive(path):
    done = threading.Event()

    def watch(cache):
        rng = np.random.default_rng(0)
        while True:
            view = cache.view()
            for number in (view.num_batches - 1, int(rng.integers(view.num_batches))):
                assert_same_bits(view["x"][250 * number : 250 * (number + 1)], megabyte(number))
            if done.is_set():
                return

    with SpillCache(path, budget_gb=BUDGET_GB, checkpoint_s=0.01) as cache, ThreadPoolExecutor() as pool:
        fill(cache, [0])
        watcher = pool.submit(watch, cache)
        try:
            for number in range(1, 150):
                fill(cache, [number])
        finally:
            done.set()
        watcher.result()


def test_a_buffer_refilled_in_place_gives_different_batches():
    buffer = np.empty((4, 3))
    with SpillCache() as cache:
        for value in (1.0, 2.0):
            buffer[:] = value
            cache.append({"dense": buffer, "ragged": spillcache.Rows([row[:2] for row in buffer])})
        buffer[:] = np.nan
    assert_same_bits(cache.view()["dense"], np.repeat([1.0, 2.0], 12).reshape(8, 3))
    assert_same_rows(cache.view()["ragged"], [np.full(2, 1.0)] * 4 + [np.full(2, 2.0)] * 4)


def test_chunks_are_sized_by_bytes_and_not_by_the_first_batch(tmp_path):
    rows = megabyte(0).reshape(-1, 10)
    for first in (1, 20_000):
        with SpillCache(tmp_path / str(first)) as cache:
            cache.append(rows[:first])
            cache.append(rows[first:])
    after_one_row, after_many = (zarr.open_group(tmp_path / name)["output"] for name in ("1", "20000"))
    assert after_one_row.chunks == after_many.chunks
    assert 64_000 <= 4 * np.prod(after_one_row.chunks) <= 256 * 1024
    assert_same_bits(after_one_row[:], rows)


def test_ten_thousand_tiny_batches_cost_no_more_files_or_work_than_their_bytes(tmp_path):
    def lines_run_by(append, batch):
        events = []

        def trace(frame, event, arg):
            events.append(event)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        append(batch)
        sys.settrace(previous)
        return len(events)

    rows = np.arange(80_000, dtype=np.float32).reshape(-1, 4)
    with SpillCache(tmp_path / "whole") as cache:
        cache.append(rows)
    with SpillCache(tmp_path / "tiny") as cache:
        batches = np.split(rows, 10_000)
        first = [lines_run_by(cache.append, batch) for batch in batches[:50]]
        for batch in batches[50:-50]:
            cache.append(batch)
        last = [lines_run_by(cache.append, batch) for batch in batches[-50:]]
    assert np.median(last) <= np.median(first)
    assert len(files_in(tmp_path / "tiny")) == len(files_in(tmp_path / "whole"))
    assert_same_bits(spillcache.open(tmp_path / "tiny")["output"], rows)


def test_closed_caches_leave_no_threads_behind(tmp_path):
    def run(name):
        with SpillCache(tmp_path / name, budget_gb=BUDGET_GB) as cache:
            fill(cache, range(20))
        return cache

    caches = [run("first")]
    threads = threading.active_count()
    caches += [run(name) for name in "abc"]
    assert threading.active_count() <= threads
