"""`predict` moves any container to the GPU without waiting for the work that is queued there."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence
from transformers import BatchEncoding, BatchFeature

import spillcache
from spillcache._batch import cuda
from spillcache._predict.model.devices import to_device
from tests.batch.cuda_torch.data import BUDGET_GB, batch
from tests.support import assert_same_bits

X = torch.arange(12.0).reshape(6, 2)


def predict(batches, device, step):
    return spillcache.predict(
        None, batches, step=lambda _, batch: step(batch), device=device, budget_gb=BUDGET_GB, progress=False
    )


class Graph:
    """Its `to` cannot be asked not to block, and leaves a tensor on the host."""

    def __init__(self, x):
        self.x, self.sizes = x, torch.tensor([len(x)])

    def to(self, device):
        self.x = self.x.to(device)
        return self


CONTAINERS = {
    "dict": (lambda x: {"x": x}, lambda batch: batch["x"]),
    "BatchEncoding": (lambda x: BatchEncoding({"x": x}), lambda batch: batch["x"]),
    "BatchFeature": (lambda x: [BatchFeature({"x": x})], lambda batch: batch[0]["x"]),
    "PackedSequence": (lambda x: PackedSequence(x, torch.tensor([2])), lambda batch: batch.data),
    "an object": (Graph, lambda batch: batch.x),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_no_upload_waits(fake, name):
    wrap, unwrap = CONTAINERS[name]
    batches, waits = [wrap(x) for x in X.split(2)], []

    def step(_, batch):
        waits.append(fake.waits)
        assert unwrap(batch).is_cuda
        return unwrap(batch) * 2

    view = spillcache.predict(None, batches, step=step, device=fake.put(X).device, progress=False)
    assert waits == [0, 0, 0]
    assert (fake.calls["upload"], fake.calls["pageable upload"]) == (3, 0)
    assert_same_bits(view["output"], X * 2)
    assert not any(unwrap(batch).is_cuda for batch in batches)


class Direct(Graph):
    """Its `to` makes a copy of its own."""

    def to(self, device, non_blocking=False):
        self.x = cuda.driver.empty(self.x.shape, self.x.dtype, device).copy_(
            self.x, non_blocking=non_blocking
        )
        return self


class Image(torch.Tensor):
    pass


OTHERS = {
    "a copy of its own": (Direct, lambda batch: batch.x),
    "a subclass": (lambda x: [x.as_subclass(Image)], lambda batch: batch[0]),
}


@pytest.mark.parametrize("name", CONTAINERS | OTHERS)
def test_a_loader_may_refill_its_pinned_buffer(fake, name):
    wrap, unwrap = (CONTAINERS | OTHERS)[name]
    buffer = torch.empty(2, 2).pin_memory()
    batches = (wrap(buffer.copy_(x)) for x in X.split(2))
    view = predict(batches, fake.put(X).device, lambda batch: unwrap(batch) * 2)
    assert_same_bits(view["output"], X * 2)


def test_a_slice_pins_no_more_than_its_values_need(fake):
    wide = torch.arange(8e6).reshape(1000, 8000)
    view = predict([wide[:, :8], wide[:, 8:16]], fake.put(X).device, torch.clone)
    assert fake.pinned_nbytes() < BUDGET_GB * 1e9 / 8
    assert_same_bits(view["output"], torch.cat([wide[:, :8], wide[:, 8:16]]))


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x[:, :, ::2].transpose(1, 3),
    "expanded": lambda x: x[:1].expand(5, -1, -1, -1),
    "conjugated": lambda x: torch.complex(x, x).conj(),
    "odd bytes": lambda x: x[:, :, 1:, 1:] > 0.5,
    "empty": lambda x: x[:, :0],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_inputs_larger_than_their_ring_arrive_whole_and_laid_out_as_by_torch(gpu, name):
    batches = [LAYOUTS[name](torch.rand(5, 3, 256, 256)) for _ in range(3)]

    def step(x):
        assert not x.numel() or name == "expanded" or x.stride() == batches[0].clone().stride()
        return x

    view = predict(batches, gpu.put(X).device, step)
    assert_same_bits(view["output"], torch.cat(batches))


def test_single_numbers_and_mixed_dtypes_share_a_buffer(fake):
    given = [torch.tensor(True), torch.tensor(2.5, dtype=torch.float64), X[:3, 0].bfloat16(), X]
    for moved, expected in zip(to_device(given, fake.put(X).device), given, strict=True):
        assert_same_bits(moved.cpu(), expected)
    assert fake.pinned_nbytes() <= 1 << 23


def test_uploads_are_bounded_and_count_against_the_budget(fake, path):
    """The outputs are so small that they would never make the host wait for the device."""
    with spillcache.SpillCache(path, budget_gb=BUDGET_GB) as cache:
        for number in range(30):
            cache.append(to_device(batch(number), fake.put(X).device)[:, 0])
        assert BUDGET_GB * 1e9 / 16 < fake.pinned_nbytes() < cache.stats().ram_gb * 1e9
        assert fake.pinned_nbytes() < BUDGET_GB * 1e9 / 8 + 1e6
    assert_same_bits(cache.view()["output"], torch.cat([batch(number)[:, 0] for number in range(30)]))


def test_the_fake_catches_a_containers_own_blocking_copy(fake):
    BatchEncoding({"x": X}).to(fake.put(X).device)
    assert fake.waits == 1


def test_batches_on_the_gpu_are_read_back_only_for_a_run_that_is_meant_to_resume(fake, tmp_path):
    def predict(name, **options):
        batches = [fake.put(x) for x in X.split(2)]
        return spillcache.predict(torch.clone, batches, tmp_path / name, progress=False, **options)

    predict("once", max_batches=2)
    assert fake.calls["pageable copy"] == 0
    with pytest.raises(spillcache.StaleCacheError, match="no input or output shows"):
        predict("once", mode="a", fingerprint="f", check=False)
    predict("twice", max_batches=2, mode="a", fingerprint="f")
    assert_same_bits(predict("twice", mode="a", fingerprint="f")["output"], X)
