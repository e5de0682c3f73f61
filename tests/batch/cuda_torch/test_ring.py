"""When `append` waits for the GPU, and how much memory it holds so as not to."""

import gc
import re
import tracemalloc

import pytest
import torch

import spillcache
from spillcache import Field, Rows, SpillCache
from tests.batch.cuda_torch.data import BUDGET_GB, batch, fill
from tests.support import assert_same_bits, assert_same_rows


@pytest.mark.parametrize("rows", [1, 33, 250, 950])
def test_append_does_not_wait_while_two_batches_fit_the_ring(fake, rows):
    """The device runs the latest batch while the host hands over the next, for the whole run."""
    expected = []
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        for number in range(0, 20, 2):
            expected.append(fill(cache, fake, [number, number + 1], rows))
            assert fake.waits == 0
            fake.finish()
    assert cache.stats().gpu_wait_s == 0
    assert_same_bits(cache.view()["output"], torch.cat(expected))


def test_no_kind_of_leaf_makes_append_wait(fake):
    with SpillCache(
        fields={"cast": Field(dtype="bfloat16"), "major": Field(batch_dim=1), "top*": Field(topk=2)}
    ) as cache:
        for width in (5, 6):
            x = fake.put(torch.rand(2, width, 3))
            outputs = {"dense": x[:, 0], "ragged": x, "cast": x, "major": x.transpose(0, 1), "loss": x.sum()}
            outputs["masked"] = Rows(x, mask=torch.rand(2, width) < 0.5)
            outputs["top"], outputs["top kept"], outputs["beams"] = (
                x,
                outputs["masked"],
                Rows(x[0, :4], lengths=2),
            )
            outputs["cut"] = Rows(x[0], lengths=[2, width - 2])
            outputs["items"] = Rows([{"boxes": x[0, :1]}, {"boxes": x[1]}])
            cache.append(outputs | {"name": ["a", "b"]}, index=[2 * width, 2 * width + 1])
        assert (cache.num_samples, cache.num_batches, cache.stats().gpu_wait_s) == (4, 2, 0)
        assert fake.waits == 0


def test_a_full_ring_waits_for_its_oldest_batch_and_no_later_one(fake):
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        expected = []
        for number in range(30):
            expected.append(batch(number))
            x = fake.put(expected[-1])
            computed = fake.record(x.device)
            cache.append(x)
            assert not computed.query()
        assert 0 < fake.waits < 30
        assert cache.stats().gpu_wait_s > 0
    assert_same_bits(cache.view()["output"], torch.cat(expected))


def test_a_checkpoint_does_not_wait(fake, path):
    with SpillCache(path, checkpoint_s=1e-9) as cache:
        for number in range(5):
            fill(cache, fake, [number])
            fake.finish()
        assert fake.waits == 0


@pytest.mark.parametrize("rows", [250, 1500, 1950])
def test_the_ring_is_within_half_the_budget_and_counts_against_it(fake, path, rows):
    with SpillCache(path, budget_gb=BUDGET_GB) as cache:
        first = fill(cache, fake, [0], rows)
        assert cache.stats().ram_gb * 1e9 >= fake.pinned_nbytes() >= first.nbytes
        rest = fill(cache, fake, range(1, 10_000 // rows), rows)
    assert fake.pinned_nbytes() <= min(3 * first.nbytes, BUDGET_GB * 1e9 / 2)
    assert cache.stats().peak_ram_gb <= BUDGET_GB
    assert_same_bits(spillcache.open(path)["output"], torch.cat([first, rest]))


def test_the_ring_takes_its_room_from_rows_that_already_fill_the_budget(fake):
    on_host = [batch(number) for number in range(20)]
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        for x in on_host:
            cache.append(x)
        assert fake.pinned_nbytes() == 0
        on_device = fill(cache, fake, [20, 21], rows=900)
        assert fake.waits == 0
    assert cache.stats().peak_ram_gb <= BUDGET_GB
    assert_same_bits(cache.view()["output"], torch.cat([*on_host, on_device]))


def test_a_batch_larger_than_the_ring_takes_its_turn(fake):
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        expected = [fill(cache, fake, [number], rows) for number, rows in enumerate([10, 6000, 10])]
    assert fake.pinned_nbytes() < 1e6
    assert fake.calls["pageable copy"] == 0
    assert cache.stats().gpu_wait_s > 0
    assert cache.stats().peak_ram_gb <= BUDGET_GB
    assert_same_bits(cache.view()["output"], torch.cat(expected))


def test_a_batch_streams_even_if_the_columns_leave_no_room_for_a_ring(fake):
    x = torch.rand(40, 2, 3)
    with pytest.raises(ValueError, match="at least budget_gb") as error, SpillCache(budget_gb=1e-4) as cache:
        cache.append(dict(enumerate(x)))
    least = float(re.findall(r"at least budget_gb=(\d\.\d+)", str(error.value))[0])
    with SpillCache(budget_gb=least) as cache:
        cache.append(dict(enumerate(fake.put(x))))
    assert fake.calls["pageable copy"] == 0
    assert cache.stats().peak_ram_gb <= least
    assert_same_bits(cache.view()["39"], x[39])


def test_a_padded_batch_takes_a_copy_for_each_run_and_each_buffer(fake):
    x, mask = torch.rand(2, 48, 152_000, dtype=torch.float16), torch.arange(48) < torch.tensor([[48], [16]])
    on_device = fake.put(x)
    fake.calls.clear()
    with SpillCache() as cache:
        cache.append(Rows(on_device, mask=mask))
        assert (dict(fake.calls), fake.waits) == ({"copy": 4}, 0)  # 19 MB, in two runs and three buffers
    assert_same_bits(cache.view()["output"].joined, x[mask])


def test_a_scattered_mask_takes_one_pinned_upload_and_one_gather(fake):
    x, mask = torch.rand(8, 256, 768), torch.arange(8 * 256).reshape(8, 256) % 2 == 0
    on_device = fake.put(x)
    fake.calls.clear()
    with SpillCache() as cache:
        cache.append(Rows(on_device, mask=mask))
        assert [fake.calls[kind] for kind in ("upload", "pageable upload", "__getitem__", "copy")] == [
            1,
            0,
            1,
            1,
        ]
        assert fake.waits == 0
    assert_same_bits(cache.view()["output"].joined, x[mask])


def test_a_mask_on_the_device_is_fetched_once_for_a_whole_tree(fake):
    x = fake.put(torch.ones(2, 3))
    with SpillCache() as cache:
        cache.append(Rows((x, x, x), mask=x))
    assert fake.calls["pageable copy"] == 1


def test_only_the_top_k_leave_the_device(fake):
    with SpillCache(budget_gb=BUDGET_GB, fields={"output": Field(topk=4)}) as cache:
        cache.append(fake.put(torch.rand(4, 16, 50_000)))  # whole, it would not fit the ring
        assert (fake.calls["topk"], fake.calls["copy"], fake.waits) == (1, 3, 0)


def test_a_cast_halves_what_is_copied_to_the_host(fake):
    with SpillCache(budget_gb=BUDGET_GB, fields={"output": Field(dtype="bfloat16")}) as cache:
        fill(cache, fake, [0, 1], rows=1900)  # as float32, only one would fit
        assert fake.waits == 0


def test_five_hundred_fields_fit_the_smallest_budget(fake):
    x = torch.rand(6, 500, 4, 16)
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        for fields in x:
            cache.append(dict(enumerate(fake.put(fields))))
    assert cache.stats().peak_ram_gb <= BUDGET_GB
    for number in (0, 250, 499):
        assert_same_bits(cache.view()[str(number)], x[:, number].flatten(0, 1))


def test_the_ring_leaves_room_for_fields_to_turn_ragged(fake):
    wide, narrow = torch.rand(200, 2, 2000), torch.rand(200, 2, 3)
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        for fields in (wide, wide, narrow, wide):
            cache.append(dict(enumerate(fake.put(fields))))
    assert cache.stats().peak_ram_gb <= BUDGET_GB
    assert_same_rows(cache.view()["199"], [*wide[-1], *wide[-1], *narrow[-1], *wide[-1]])


def test_a_strided_host_leaf_enters_the_ring_without_a_copy_of_its_own(fake):
    strided = batch(0, rows=10_000).T
    with SpillCache(budget_gb=0.2) as cache:
        tracemalloc.start()  # sees NumPy's arrays, and neither the ring nor the cache's blocks
        try:
            cache.append({"device": fake.put(torch.ones(1000)), "host": strided})
            _, peak_nbytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak_nbytes < strided.nbytes / 4
    assert_same_bits(cache.view()["host"], strided)


def test_device_memory_stays_flat_over_many_batches(fake):
    gc.disable()
    try:
        with SpillCache(budget_gb=BUDGET_GB, fields={"logits": Field(dtype="float16")}) as cache:
            for number in range(30):
                x = fake.put(batch(number, rows=64))
                rows = Rows(x, mask=torch.ones(64, 1000))
                cache.append(
                    {"logits": x, "hidden": (x + 1, x.T.contiguous().T), "rows": rows, "loss": x.sum()}
                )
                del x, rows
                assert fake.allocated_nbytes() == 0
    finally:
        gc.enable()
    assert_same_bits(cache.view()["hidden/0"][-64:], batch(29, rows=64) + 1)
