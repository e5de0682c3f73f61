"""Tensors are stored exactly, and once `append` returns the cache holds nothing of them."""

import gc
import weakref

import pytest
import torch

import spillcache
from spillcache import Field, Rows, SpillCache
from tests.cache.data import BUDGET_GB
from tests.support import SLACK_GB, assert_same_bits, peak_growth_gb


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_tensor_refilled_in_place_gives_two_different_batches():
    buffer = torch.empty(2, 3)
    with SpillCache() as cache:
        cache.append(buffer.fill_(1))
        cache.append(buffer.fill_(2))
        buffer.fill_(3)
    assert_same_bits(cache.view()["output"], torch.cat([torch.ones(2, 3), torch.full((2, 3), 2.0)]))


@pytest.mark.usefixtures("_no_collector")
def test_a_slice_is_counted_alone_and_its_parent_is_freed():
    parent = torch.arange(8_000_000.0).reshape(8, 1000, 1000)
    expected, storage = parent[:, -1].clone(), weakref.ref(parent.untyped_storage())
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        cache.append(parent[:, -1])
        del parent
        assert storage() is None
        assert cache.stats().total_gb == pytest.approx(expected.nbytes / 1e9, rel=0.01)
        assert not cache.stats().spilled
        assert_same_bits(cache.view()["output"], expected)


@pytest.mark.usefixtures("_no_collector")
def test_no_graph_or_shared_memory_is_kept_from_any_part_of_a_batch():
    with SpillCache() as cache:
        for _ in range(3):
            inputs, shared = torch.randn(4, 3), torch.randn(4, 2).share_memory_()
            hidden = torch.nn.Linear(3, 2)(inputs)  # its graph holds `inputs`
            storages = [weakref.ref(tensor.untyped_storage()) for tensor in (inputs, shared, hidden)]
            cache.append({"pair": (hidden, shared), "rows": Rows(list(hidden)), "loss": hidden.sum()})
            del inputs, shared, hidden
            assert [storage() for storage in storages] == [None] * 3


def test_bfloat16_keeps_its_bits_in_two_bytes_each(path):
    values = torch.tensor([[float("nan"), -0.0, 1e30, float("-inf")]], dtype=torch.bfloat16).repeat(50_000, 1)
    with SpillCache(path, compression="none") as cache:
        cache.append(values)
    stored = spillcache.open(path)["output"]
    assert stored.stored_dtype.itemsize == 2
    assert cache.stats().total_gb == pytest.approx(2 * values.numel() / 1e9, rel=0.01)
    assert_same_bits(stored, values)
    assert torch.equal(stored.torch()[:].view(torch.int16), values.view(torch.int16))


def test_batches_may_come_from_inside_and_outside_inference_mode(path):
    batches = [torch.randn(300, 10_000) for _ in range(4)]
    with torch.inference_mode():
        cache = SpillCache(path, budget_gb=BUDGET_GB, fields={"half": Field(dtype="float16")})
    with cache:
        for number, batch in enumerate(batches):
            with torch.inference_mode(number % 2 == 0):
                cache.append({"full": batch + 0, "half": batch + 0})
    assert_same_bits(spillcache.open(path)["full"], torch.cat(batches))
    assert_same_bits(spillcache.open(path)["half"], torch.cat(batches).half())


def test_the_default_device_does_not_matter():
    batch, mask = torch.randn(2, 3), torch.tensor([[1, 1, 0], [1, 0, 0]])
    with torch.device("meta"), SpillCache(fields={"x": Field(dtype="bfloat16")}) as cache:
        cache.append({"x": batch, "rows": Rows(batch, mask=mask)})
        assert_same_bits(cache.view().torch()["x"][:], batch.bfloat16())
        assert_same_bits(cache.view().torch()["rows"][1], batch[1, :1])


def test_large_tensors_are_copied_in_slices_whatever_their_form(path):
    setup = """
        import torch
        from spillcache import Field, Rows
        big = torch.arange(24_000_000, dtype=torch.float32).reshape(6, 1000, 4000)
        (big[0] + 1).sum()  # starts torch's own threads
    """
    work = """
        fields = {"rounded": Field(dtype="bfloat16")}
        with spillcache.SpillCache(sys.argv[1], budget_gb=0.016, fields=fields) as cache:
            cache.append({
                "strided": big.transpose(1, 2),
                "conjugate": big.view(torch.complex64).conj(),
                "rounded": big[:1].expand(6, 2, -1, -1),
                "masked": Rows(big, mask=big[:, :, 0] > 0),
            })
        assert cache.stats().total_gb > 0.38
    """
    assert peak_growth_gb(setup, work, path) <= 0.016 + SLACK_GB
