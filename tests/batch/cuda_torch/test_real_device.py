"""What only a real GPU can show."""

import contextlib

import pytest
import torch

import spillcache
from spillcache import Field, Rows, SpillCache
from spillcache.compat import Meter
from tests.batch.cuda_torch.data import BUDGET_GB, batch
from tests.support import assert_same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")]


@contextlib.contextmanager
def never_waiting():
    try:
        torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_append_returns_while_a_real_kernel_runs():
    x = torch.zeros(250, 1000, device="cuda")
    with SpillCache() as cache:
        cache.append(x.add_(1))  # pinning the ring, and loading a kernel, may wait
        torch.cuda.synchronize()
        torch.cuda._sleep(4_000_000_000)
        cache.append(x.add_(1))
        cache.append(x.add_(1))
        assert not torch.cuda.current_stream().query()
    assert cache.view()["output"][::250, -1].tolist() == [1, 2, 3]


def test_replays_of_a_real_cuda_graph_give_different_batches():
    x, graph = torch.zeros(250, 1000, device="cuda"), torch.cuda.CUDAGraph()
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        for _ in range(20):  # so that the capture happens while the cache's threads are writing
            cache.append(x.add_(1))
        with torch.cuda.graph(graph):
            x.add_(1)
        for _ in range(20):
            graph.replay()
            cache.append(x)
    assert cache.view()["output"][::250, -1].tolist() == list(range(1, 41))


def test_device_memory_stays_flat_over_many_batches(path):
    allocated = []
    with SpillCache(path, budget_gb=BUDGET_GB) as cache:
        for number in range(100):
            x = torch.full((64, 4096), float(number), device="cuda")
            cache.append({"logits": x, "hidden": (x + 1, x + 2)})
            allocated.append(torch.cuda.memory_allocated())
    assert max(allocated[10:]) <= max(allocated[:10])
    assert_same_bits(spillcache.open(path)["hidden/1"][::64, 0], torch.arange(100.0) + 2)


def test_closing_right_after_a_slow_kernel_stores_the_true_values(path):
    x = torch.zeros(64, 1024, device="cuda")
    with SpillCache(path) as cache:
        torch.cuda._sleep(1_000_000_000)
        cache.append(x.add_(7))
    assert_same_bits(spillcache.open(path)["output"], torch.full((64, 1024), 7.0))


def test_masks_casts_and_topk_do_not_wait():
    x, scattered = torch.rand(4, 32, 5000, device="cuda"), torch.arange(128).reshape(4, 32) % 2 == 0
    padded = torch.arange(32) < torch.tensor([[32], [9], [1], [20]])
    outputs = {"half": x, "runs": Rows(x, mask=padded), "scattered": Rows(x, mask=scattered)}
    with SpillCache(fields={"half": Field(dtype="float16"), "top": Field(topk=8)}) as cache, never_waiting():
        cache.append(outputs | {"top": outputs["runs"]})
    assert_same_bits(cache.view()["scattered"].joined, x.cpu()[scattered])
    assert_same_bits(cache.view()["top/values"].joined, x.cpu()[padded].topk(8).values)


def test_a_meters_updates_do_not_wait():
    meter, losses = Meter(silent=True), torch.arange(50.0, device="cuda")
    meter.update({"loss": losses[0]})
    with never_waiting():
        for loss in losses[1:]:
            meter.update({"loss": loss})
    assert list(meter.records["loss"][:]) == list(range(50))


def test_a_view_reads_to_the_device():
    with SpillCache() as cache:
        cache.append({"hidden": batch(0)})
    found = next(iter(cache.view().torch("cuda").iter_batches(9)))["hidden"]
    assert found.is_cuda
    assert_same_bits(found, batch(0)[:9])
