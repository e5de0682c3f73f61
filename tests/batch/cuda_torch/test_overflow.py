"""A device checks its own rounding, and the host hears of it before the batch is stored."""

import pytest
import torch

import spillcache
from spillcache import Field, SchemaError, SpillCache
from tests.batch.cuda_torch.data import BUDGET_GB, batch
from tests.support import assert_same_bits

HALF = {"output": Field(dtype="float16")}


def overflowing(rows):
    x = batch(1, rows)
    x[rows // 2, 7] = 70_000
    return x


@pytest.mark.parametrize("fields", [HALF, {"output": Field(topk=2, dtype="bfloat16")}], ids=["half", "topk"])
def test_checking_does_not_wait(fake, fields):
    with SpillCache(budget_gb=BUDGET_GB, fields=fields) as cache:
        for number in range(3):
            cache.append(fake.put(batch(number, 8)))
        assert fake.waits == 0


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("rows", [8, 5000], ids=["queued", "larger than the ring"])
def test_an_overflow_is_refused_and_the_cache_goes_on_from_before_it(gpu, path, rows):
    def overflow():
        cache.append(gpu.put(overflowing(rows)))
        cache.append(gpu.put(batch(2, 8)))
        cache.flush()

    with SpillCache(path, budget_gb=BUDGET_GB, fields=HALF) as cache:
        cache.append(gpu.put(batch(0, 8)))
        with pytest.raises(SchemaError, match=r"batch 1, field 'output'.*bfloat16"):
            overflow()
        assert cache.num_samples == 8
        cache.append(gpu.put(batch(3, 8)))
    assert_same_bits(spillcache.open(path)["output"], torch.cat([batch(0, 8), batch(3, 8)]).half())


def test_an_overflow_that_shows_at_the_end_leaves_the_cache_unfinished(gpu, path):
    def run():
        with SpillCache(path, budget_gb=BUDGET_GB, fields=HALF) as cache:
            cache.append(gpu.put(batch(0, 8)))
            cache.append(gpu.put(overflowing(8)))

    with pytest.raises(SchemaError, match="batch 1"):
        run()
    view = spillcache.open(path, partial=True)
    assert (view.complete, view.num_samples) == (False, 8)


@pytest.mark.parametrize(
    "field", [Field(dtype="bfloat16"), Field(topk=3, dtype="bfloat16"), Field(topk=1, dtype="float16")]
)
def test_a_device_rounds_and_packs_as_the_host_does(gpu, field):
    x = batch(0, 4)[:, :3] - 100
    x[0, 0], x[1, 1] = torch.finfo(x.dtype).min, -torch.inf
    views = []
    for given in x, gpu.put(x):
        with SpillCache(budget_gb=BUDGET_GB, fields={"output": field}) as cache:
            cache.append(given)
        views.append(cache.view()["output/values" if field.topk else "output"])
    assert_same_bits(*views)
