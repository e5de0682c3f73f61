"""`predict` moves any container to the GPU without waiting for the work that is queued there."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence
from transformers import BatchEncoding, BatchFeature

import spillcache
from tests.support import assert_same_bits

X = torch.arange(12.0).reshape(6, 2)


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


def test_the_fake_catches_a_containers_own_blocking_copy(fake):
    BatchEncoding({"x": X}).to(fake.put(X).device)
    assert fake.waits == 1


def test_batches_on_the_gpu_are_read_back_only_for_a_run_that_is_meant_to_resume(fake, tmp_path):
    def predict(name, **options):
        batches = [fake.put(x) for x in X.split(2)]
        return spillcache.predict(torch.clone, batches, tmp_path / name, progress=False, **options)

    predict("once", max_batches=2)
    assert fake.calls["pageable copy"] == 0
    with pytest.raises(ValueError, match="cannot be compared"):
        predict("once", mode="a", fingerprint="f")
    predict("twice", max_batches=2, mode="a", fingerprint="f")
    assert_same_bits(predict("twice", mode="a", fingerprint="f")["output"], X)
