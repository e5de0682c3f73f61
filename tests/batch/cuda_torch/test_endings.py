"""Batches that are still on their way count as appended, whatever comes next."""

import errno
import os

import pytest
import torch

import spillcache
from spillcache import SchemaError, SpillCache, WriteError
from tests.batch.cuda_torch.data import BUDGET_GB, batch, fill
from tests.batch.cuda_torch.fake import Event
from tests.support import ROOT, assert_same_bits, run_python


def assert_holds(path, expected, *, complete):
    view = spillcache.open(path, partial=True)
    assert view.complete == complete
    assert_same_bits(view["output"], expected)


def test_closing_right_after_a_slow_kernel_stores_the_true_values(gpu, path):
    x, cache = gpu.put(torch.zeros(64, 1024)), SpillCache(path)
    cache.append(x.add_(7))
    cache.close()
    assert_holds(path, torch.full((64, 1024), 7.0), complete=True)


def test_a_view_has_them_and_later_batches_do_not_change_it(gpu):
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        expected = fill(cache, gpu, range(2))
        assert (cache.num_samples, cache.num_batches) == (500, 2)
        view = cache.view()
        fill(cache, gpu, range(2, 30))
        assert_same_bits(view["output"], expected)


def test_flush_commits_them(gpu, path):
    with SpillCache(path) as cache:
        expected = fill(cache, gpu, range(2))
        cache.flush()
        assert_holds(path, expected, complete=False)


def test_an_exception_commits_them_and_resuming_goes_on(gpu, path):
    cache = SpillCache(path)
    first = fill(cache, gpu, range(2))
    with pytest.raises(KeyboardInterrupt), cache:
        raise KeyboardInterrupt
    assert_holds(path, first, complete=False)
    with SpillCache(path, mode="a") as cache:
        rest = fill(cache, gpu, range(2, 4))
    assert_holds(path, torch.cat([first, rest]), complete=True)


def test_exit_without_close_commits_them(path):
    program = """
        import sys, pytest, spillcache
        from tests.batch.cuda_torch import data, fake
        gpu = fake.FakeGpu()
        gpu.install(pytest.MonkeyPatch())
        cache = spillcache.SpillCache(sys.argv[1])
        data.fill(cache, gpu, range(2))
    """
    run_python(program, path, cwd=ROOT)
    assert_holds(path, torch.cat([batch(0), batch(1)]), complete=False)


@pytest.mark.parametrize(
    "change", [torch.Tensor.double, torch.Tensor.flatten, lambda x: {"output": x, "new": x}]
)
def test_a_batch_is_checked_against_them_at_once(fake, path, change):
    with SpillCache(path) as cache:
        first = fill(cache, fake, [0])
        with pytest.raises(SchemaError, match="batch 1"):
            cache.append(change(fake.put(batch(9))))
        assert fake.waits == 0
        rest = fill(cache, fake, [1])
    assert_holds(path, torch.cat([first, rest]), complete=True)


def test_the_copies_of_a_batch_that_is_refused_half_way_cannot_land_in_a_later_one(fake):
    x = batch(0, rows=2)
    with SpillCache() as cache:
        with pytest.raises(SchemaError, match="too large"):
            cache.append({"x": fake.put(batch(9, rows=2)), "ids": [1, 2**70]})
        with fake.side_stream():  # which may overtake the stream of the refused batch
            cache.append({"x": fake.put(x), "ids": [1, 2]})
            fake.record(torch.device("cpu", 0)).synchronize()
        fake.finish()
    assert cache.num_batches == 1
    assert_same_bits(cache.view()["x"], x)


def test_a_streamed_batch_that_is_cut_short_is_dropped_and_its_copies_land_in_no_other(fake, monkeypatch):
    def interrupt(event):
        monkeypatch.setattr(Event, "synchronize", synchronize)
        raise KeyboardInterrupt

    synchronize = Event.synchronize
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        monkeypatch.setattr(Event, "synchronize", interrupt)
        with pytest.raises(KeyboardInterrupt):
            fill(cache, fake, [9], rows=3000)
        with fake.side_stream():
            expected = fill(cache, fake, [0])
            fake.record(torch.device("cpu", 0)).synchronize()
        fake.finish()
    assert_same_bits(cache.view()["output"], expected)


def test_a_budget_too_small_for_the_first_batch_refuses_that_batch(fake):
    with SpillCache(budget_gb=0.001) as cache:
        with pytest.raises(ValueError, match="budget"):
            cache.append(dict(enumerate(fake.put(torch.ones(500, 1)))))
        expected = fill(cache, fake, [0], rows=2)
    assert_same_bits(cache.view()["output"], expected)


def test_a_batch_whose_new_columns_do_not_fit_is_refused_by_its_own_append(fake):
    wide, narrow = torch.rand(300, 2, 1500), torch.rand(300, 2, 3)
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        cache.append(dict(enumerate(fake.put(wide))))
        with pytest.raises(ValueError, match="too small"):  # three more columns for each ragged field
            cache.append(dict(enumerate(fake.put(narrow))))
        cache.append(dict(enumerate(fake.put(wide))))
    assert_same_bits(cache.view()["299"], torch.cat([wide[-1], wide[-1]]))


def test_ctrl_c_during_a_wait_loses_no_batch_and_stores_none_of_the_new_one(fake, path, monkeypatch):
    def interrupt(event):
        raise KeyboardInterrupt

    with SpillCache(path, budget_gb=BUDGET_GB) as cache:
        first = fill(cache, fake, range(4))
        with monkeypatch.context() as patch:
            patch.setattr(Event, "synchronize", interrupt)
            with pytest.raises(KeyboardInterrupt):
                fill(cache, fake, [99])
        rest = fill(cache, fake, range(4, 8))
    assert_holds(path, torch.cat([first, rest]), complete=True)


def test_a_device_error_does_not_hide_the_exception_or_cost_earlier_batches(fake, path, monkeypatch):
    def fail(event):
        raise RuntimeError("CUDA error: device-side assert triggered")

    cache = SpillCache(path, budget_gb=BUDGET_GB)
    safe = fill(cache, fake, range(3))
    fake.finish()
    fill(cache, fake, [3])
    monkeypatch.setattr(Event, "query", fail)  # after such an error, every CUDA call repeats it
    monkeypatch.setattr(Event, "synchronize", fail)
    with pytest.raises(RuntimeError, match="from the model"), cache:
        raise RuntimeError("CUDA error from the model")
    assert_holds(path, safe, complete=False)
    SpillCache(path, mode="a").close()  # the lock is free


def test_a_full_disk_loses_no_accepted_batch(fake, path, monkeypatch):
    def full(fd, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_up():
        for number in range(100):
            accepted.append(fill(cache, fake, [number]))

    accepted = []
    with SpillCache(path, budget_gb=BUDGET_GB) as cache:
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", full)
            with pytest.raises(WriteError, match="No space left"):
                fill_up()
            with pytest.raises(WriteError, match="No space left"):
                cache.flush()
            assert cache.num_batches == len(accepted)
        cache.flush()
        assert_holds(path, torch.cat(accepted), complete=False)
        accepted.append(fill(cache, fake, range(100, 120)))
    assert cache.stats().peak_ram_gb <= BUDGET_GB
    assert_holds(path, torch.cat(accepted), complete=True)
