"""Tensors have bfloat16 and float8 as they are stored, and other fields in their read types."""

import pytest
import torch

from spillcache import Field, Rows, SpillCache
from tests.support import assert_same_bits

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


def stored(batch, **fields):
    with SpillCache(fields=fields) as cache:
        cache.append(batch)
    return cache.view()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2], ids=str)
def test_narrow_floats_come_as_they_are_stored(dtype):
    x = X.to(dtype)
    view = stored({"x": x, "rows": Rows(x, lengths=[1] * 6)}).torch()
    dense, rows = view["x"], view["rows"]
    found = [dense[0], next(iter(dense)), next(dense.iter_batches(2))[0], dense.T[:, 0], rows[0][0]]
    found += [rows.joined[0], rows.padded(0)[0, 0], view.samples[0]["x"], view.batches[0]["rows"][0][0]]
    found += [next(view.iter_batches(2))["x"][0], next(iter(view.loader(2)))["rows"][0, 0]]
    found += [view.drop_index()["x"][0], dense.map(torch.clone)[0], torch.as_tensor(dense)[0]]
    for tensor in found:
        assert isinstance(tensor, torch.Tensor)
        assert_same_bits(tensor, x[0])
    assert_same_bits((dense + 0)[:], x.float())
    assert_same_bits(dense.astype(torch.float32)[:], x.float())


def test_indices_index_and_narrowed_labels_suit_a_loss():
    batch = {"top": torch.tensor([[0.0, 3, 2]]), "label": torch.tensor([2])}
    view = stored(batch, top=Field(topk=3, dtype="bfloat16"), label=Field(dtype="uint8"))
    for found in view.torch().samples[0], view.collate([view.samples[0]]), next(iter(view.loader(1))):
        assert torch.tensor([10, 20, 30])[found["top"]["indices"]].flatten().tolist() == [20, 30, 10]
        assert (found["top"]["values"].dtype, found["label"].dtype) == (torch.float32, torch.int64)
