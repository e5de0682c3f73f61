"""Each rank writes its own part. These are the rules for joining parts, and for calling them finished."""

import re
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import spillcache
from spillcache import (
    CacheExistsError,
    CacheLockedError,
    IncompleteCacheError,
    SchemaError,
    SpillCache,
    StaleCacheError,
)
from tests.store.ranks.samples import assert_holds, batch, write
from tests.support import ROOT, assert_same_rows, files_in


def interrupt(path, *batches, indexed=True, **options):
    """Like `write`, but the writer ends by Ctrl-C."""

    def run():
        with SpillCache(path, **options) as cache:
            for numbers in batches:
                cache.append(batch(numbers), index=numbers if indexed else None)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run()


def assert_unfinished(path, message, numbers):
    with pytest.raises(IncompleteCacheError) as caught:
        spillcache.open(path)
    assert re.search(message, str(caught.value).replace(str(path), ""))
    view = spillcache.open(path, partial=True)
    assert not view.complete
    assert_holds(view, numbers)


@pytest.mark.parametrize(
    ("rank", "world_size"), [(2, 2), (1, 1), (-1, 2), (0, 0), (0.5, 2), ("0", 2), (0, 1.5)]
)
def test_a_rank_outside_the_world_is_refused_before_anything_is_written(path, rank, world_size):
    with pytest.raises((TypeError, ValueError), match=r"rank|world_size"):
        SpillCache(path, rank=rank, world_size=world_size)
    assert not path.exists()


def test_ranks_need_a_path_to_share():
    with pytest.raises(ValueError, match="path"):
        SpillCache(rank=0, world_size=2)


def test_replacing_is_refused_since_ranks_would_race(path):
    write(path, [0])
    with pytest.raises(ValueError, match="remove"):
        SpillCache(path, mode="w", rank=0, world_size=2)
    assert_holds(spillcache.open(path), [0])


def test_creating_refuses_only_the_ranks_own_part(path):
    write(path, [0], rank=0, world_size=2)
    with pytest.raises(CacheExistsError):
        SpillCache(path, rank=0, world_size=2)
    write(path, [1], rank=1, world_size=2)
    assert_holds(spillcache.open(path), [0, 1])


def test_ranks_cannot_create_over_the_cache_of_one_process(path):
    write(path, [0])
    with pytest.raises(CacheExistsError):
        SpillCache(path, rank=0, world_size=2)
    with pytest.raises((CacheExistsError, StaleCacheError, ValueError)):
        SpillCache(path, rank=1, world_size=2)
    assert_holds(spillcache.open(path), [0])


def test_a_second_writer_on_one_rank_is_locked_out(path):
    with SpillCache(path, rank=1, world_size=2) as first:
        first.append(batch([1]), index=[1])
        with pytest.raises(CacheLockedError):
            SpillCache(path, mode="a", rank=1, world_size=2)
        write(path, [0], rank=0, world_size=2)
        for destroy in [spillcache.remove, lambda path: SpillCache(path, mode="w")]:
            with pytest.raises(CacheLockedError):
                destroy(path)
    assert_holds(spillcache.open(path), [0, 1])


def test_one_process_may_replace_or_remove_a_cache_of_several_ranks(path):
    for rank in range(3):
        write(path, [rank], rank=rank, world_size=3)
    old = spillcache.open(path)
    write(path, [7], mode="w")
    assert_holds(spillcache.open(path), [7])
    with pytest.raises(StaleCacheError):
        old["dense"][:]
    spillcache.remove(path)
    write(path, [0], rank=1, world_size=2)
    spillcache.remove(path)
    assert not path.exists()


def test_ranks_that_start_at_the_same_moment_do_not_get_in_each_others_way(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        for attempt in range(5):
            path = tmp_path / str(attempt) / "preds.zarr"
            options = {"world_size": 8, "mode": "xa"[attempt % 2]}
            for job in [pool.submit(write, path, [rank], rank=rank, **options) for rank in range(8)]:
                job.result()
            assert_holds(spillcache.open(path), range(8))


def write_and_open(path, *batches, **options):
    for rank, outputs in enumerate(batches):
        with SpillCache(path, rank=rank, world_size=len(batches), **options) as cache:
            if outputs is not None:
                cache.append(outputs)
    return spillcache.open(path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"logits": np.ones((2, 3), np.float32)}, "float32"),
        ({"logits": np.ones((2, 3, 1))}, "logits"),
        ({"logits": ["a", "b"]}, "logits"),
        ({"logits": 1.0}, "logits"),
        ({"scores": np.ones((2, 3))}, "logits|scores"),
        ({"logits": np.ones((2, 3)), "extra": np.ones(2)}, "extra"),
    ],
)
def test_parts_that_disagree_on_their_fields_do_not_open(path, other, message):
    with pytest.raises(SchemaError, match=message):
        write_and_open(path, {"logits": np.ones((2, 3))}, other)


def test_parts_with_and_without_an_index_do_not_open(path):
    write(path, [0], rank=0, world_size=2)

    def finish():
        write(path, [1], indexed=False, rank=1, world_size=2)
        spillcache.open(path)

    with pytest.raises(SchemaError, match="index"):
        finish()


@pytest.mark.parametrize("mode", ["x", "a"])
def test_parts_with_different_fingerprints_are_stale_and_both_are_shown(path, mode):
    write(path, [0], rank=0, world_size=2, fingerprint="epoch-1")

    def finish():
        write(path, [1], rank=1, world_size=2, fingerprint="epoch-2", mode=mode)
        spillcache.open(path)

    with pytest.raises(StaleCacheError, match="epoch-1") as caught:
        finish()
    assert "epoch-2" in str(caught.value)


def test_parts_of_differing_shapes_join_as_ragged(path):
    view = write_and_open(path, {"x": np.ones((2, 3))}, {"x": np.zeros((1, 5))}, {"x": [[2.0], [3.0, 4.0]]})
    assert isinstance(view["x"], spillcache.RaggedArray)
    assert_same_rows(view["x"], [np.ones(3), np.ones(3), np.zeros(5), np.array([2.0]), np.array([3.0, 4.0])])


def test_parts_may_differ_in_budget_compression_and_the_order_of_their_keys(path):
    x = np.arange(400_000.0).reshape(-1, 100)
    with SpillCache(path, rank=0, world_size=2, budget_gb=0.002, compression="none") as cache:
        cache.append({"x": x[::2], "y": x[::2, 0]}, index=np.arange(0, 4000, 2))
    with SpillCache(path, rank=1, world_size=2, compression="small") as cache:
        cache.append({"y": x[1::2, 0], "x": x[1::2]}, index=np.arange(1, 4000, 2))
    view = spillcache.open(path)
    assert_same_rows([view["x"][:], view["y"][:]], [x, x[:, 0]])


def test_empty_parts_are_fine_wherever_they_are(path):
    view = write_and_open(path, None, {"x": np.ones((0, 9))}, {"x": np.ones((2, 3))}, {"x": []}, None)
    assert view["x"].shape == (2, 3)
    assert spillcache.verify(path) == []


def test_a_world_that_wrote_nothing_opens_empty(path):
    view = write_and_open(path, None, None, attrs={"run": 1})
    assert (view.num_samples, len(view), view.complete, view.attrs) == (0, 0, True, {"run": 1})


def test_verify_reads_every_part(path):
    write_and_open(path, {"x": np.ones((2, 3))}, {"x": np.random.default_rng(0).random((5000, 3))})
    sizes = files_in(path)
    max(sizes, key=sizes.get).unlink()
    assert len(spillcache.verify(path)) >= 1


@pytest.mark.parametrize("indexed", [False, True])
def test_a_rank_that_never_started_is_named(path, indexed):
    for rank in [0, 1, 2, 3, 4, 6]:
        write(path, [rank], indexed=indexed, rank=rank, world_size=7)
    assert_unfinished(path, r"ranks?\D*5", [0, 1, 2, 3, 4, 6])
    write(path, [5], indexed=indexed, rank=5, world_size=7)
    assert_holds(spillcache.open(path), range(7))


def test_a_rank_that_did_not_close_is_named_and_can_finish_later(path):
    write(path, [0], rank=0, world_size=2)
    interrupt(path, [1], rank=1, world_size=2)
    assert_unfinished(path, r"ranks?\D*1", [0, 1])
    write(path, [3], mode="a", rank=1, world_size=2)
    assert_holds(spillcache.open(path), [0, 1, 3])


def test_missing_samples_are_named_though_every_part_is_closed_and_repeats_fill_the_count(path):
    write(path, list(range(0, 40, 2)), rank=0, world_size=2, num_samples=40)
    write(path, [0 if i == 17 else i for i in range(1, 40, 2)], rank=1, world_size=2, num_samples=40)
    assert_unfinished(path, r"\b17\b", [i for i in range(40) if i != 17])


def test_a_million_missing_samples_make_a_short_message(path):
    with SpillCache(path, num_samples=2_000_000) as cache:
        cache.append({"x": np.zeros(1_000_000, bool)}, index=np.arange(0, 2_000_000, 2))
    with pytest.raises(IncompleteCacheError) as caught:
        spillcache.open(path)
    assert len(str(caught.value)) < 1000


def test_covering_the_samples_finishes_a_cache_however_its_writers_ended(path):
    interrupt(path, [2, 0], rank=0, world_size=3, num_samples=4)
    with SpillCache(path, rank=2, world_size=3, num_samples=4) as cache:
        cache.append(batch([1, 3]), index=[1, 3])
        cache.flush()
        view = spillcache.open(path)
        assert view.complete
        assert_holds(view, range(4))


def test_without_an_index_the_parts_must_be_closed_and_meet_the_count(path):
    options = {"indexed": False, "world_size": 2, "num_samples": 3}
    write(path, [0], rank=0, **options)
    write(path, [1], rank=1, **options)
    assert_unfinished(path, r"\b2\b.*\b3\b", [0, 1])
    interrupt(path, [2], rank=1, mode="a", **options)
    assert_unfinished(path, r"ranks?\D*1", [0, 1, 2])
    write(path, rank=1, mode="a", **options)
    assert_holds(spillcache.open(path), range(3))


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2), (1, 2), (2, 1)])
def test_an_indexed_and_counted_cache_resumes_with_another_world_size(path, before, after):
    for rank in range(before):
        interrupt(path, list(range(rank, 11, before))[:2], rank=rank, world_size=before, num_samples=11)
    for rank in range(after):
        with SpillCache(path, mode="a", rank=rank, world_size=after, num_samples=11) as cache:
            todo = cache.pending(range(rank, 11, after))
            cache.append(batch(todo), index=todo)
    view = spillcache.open(path)
    assert_holds(view, range(11))
    assert sum(len(tree["dense"]) for tree in view.batches) == 11
    assert spillcache.verify(path) == []


@pytest.mark.parametrize("options", [{"indexed": True}, {"indexed": False, "num_samples": 4}], ids=str)
@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (0, 3), (2, 3)])
def test_no_other_cache_resumes_with_another_world_size(path, options, rank, world_size):
    interrupt(path, [0], rank=0, world_size=2, **options)
    with pytest.raises((StaleCacheError, ValueError), match="world"):
        write(path, [1], mode="a", rank=rank, world_size=world_size, **options)
    assert_holds(spillcache.open(path, partial=True), [0])


def test_resuming_with_another_count_is_refused(path):
    write(path, [0], rank=0, world_size=2, num_samples=4)
    with pytest.raises((StaleCacheError, ValueError), match="num_samples"):
        write(path, [1], mode="a", rank=1, world_size=2, num_samples=2)
    assert_holds(spillcache.open(path, partial=True), [0])


def test_open_waits_for_the_slowest_rank_but_not_for_ever(path):
    write(path, [0], rank=0, world_size=2)
    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(spillcache.open, path, wait_s=120)
        with pytest.raises(IncompleteCacheError):
            spillcache.open(path, wait_s=0.2)
        assert not patient.done()
        write(path, [1], rank=1, world_size=2)
        assert_holds(patient.result(), [0, 1])


def test_when_one_rank_dies_the_others_close_unaided_and_open_names_what_is_missing(path):
    code = """
        import os, signal, sys, spillcache
        from tests.store.ranks.samples import batch
        rank = int(sys.argv[2])
        with spillcache.SpillCache(sys.argv[1], rank=rank, world_size=3, num_samples=30) as cache:
            for i in range(rank, 30, 3):
                cache.append(batch([i]), index=[i])
                if i == 22:
                    cache.flush()
                if i == 25:
                    os.kill(os.getpid(), signal.SIGKILL)
    """
    command = [sys.executable, "-c", textwrap.dedent(code), path]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=ROOT) for rank in range(3)]
    assert [process.wait(120) for process in ranks] == [0, -signal.SIGKILL, 0]
    assert_unfinished(path, r"\b25\b.*\b28\b", [i for i in range(30) if i not in (25, 28)])

    write(path, [25, 28], mode="a", rank=1, world_size=3, num_samples=30)
    assert_holds(spillcache.open(path), range(30))
