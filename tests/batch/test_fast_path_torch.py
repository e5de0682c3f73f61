"""After several equal batches, one that differs in any way is still seen for what it is."""

from collections import namedtuple

import numpy as np
import pytest
import torch

from spillcache import Field, SchemaError, SpillCache
from tests.support import as_numpy, assert_same_tree

X = torch.arange(16.0).reshape(4, 4)
USUAL = {"x": X, "pair": (X.numpy(), None), "inner": {"y": torch.arange(4)}}


def outcome(last, equal_before, index=None, **options):
    """What is read back of `last`, or its error. One earlier batch is too few for the fast path."""
    with SpillCache(**options) as cache:
        for _ in range(equal_before):
            cache.append(USUAL)
        try:
            cache.append(last, index=index)
        except SchemaError as error:
            return str(error).replace(f"batch {equal_before}", "")
    return cache.view().batches[-1], cache.num_samples - 4 * equal_before


@pytest.mark.parametrize(
    "changes",
    [
        {"x": -X},
        {"x": X.T},
        {"x": X.numpy().astype(">f4")},
        {"x": X.clone().requires_grad_()},
        {"x": X.double()},
        {"x": X.bfloat16()},
        {"x": X.to_sparse()},
        {"x": X.to("meta")},
        {"x": X[:, :2]},
        {"x": X[:3]},
        {"x": np.ma.masked_less(X.numpy(), 3)},
        {"x": None},
        {"new": X},
        {"pair": (X, X)},
        {"pair": (X,)},
        {"inner": {"z": torch.arange(4)}},
        {"inner": X},
    ],
    ids=lambda changes: next(iter(changes)),
)
@pytest.mark.parametrize("field", [Field(), Field(batch_dim=1), Field(dtype="float16")])
def test_it_is_stored_or_refused_as_without_them(changes, field):
    assert_same_tree(*(outcome(USUAL | changes, count, fields={"x": field}) for count in (4, 1)))


@pytest.mark.parametrize("wrap", [torch.clone, as_numpy], ids=["tensors", "arrays"])
def test_bfloat16_is_kept_exactly_and_told_apart_from_its_bits(wrap):
    batches = [(X.T / 3 + number).bfloat16() for number in range(5)]
    with SpillCache() as cache:
        for batch in batches:
            cache.append(wrap(batch))
        for dtype in torch.uint16, torch.int16, torch.float16:
            with pytest.raises(SchemaError, match="bfloat16"):
                cache.append(wrap(batches[0].view(dtype)))
    assert_same_tree(cache.view()["output"], torch.cat(batches))


def test_an_index_is_still_checked():
    assert "expected no index" in outcome(USUAL, 4, index=range(4))
    with SpillCache() as cache:
        for start in 8, 4, 0:
            cache.append(USUAL, index=range(start, start + 4))
        for index in None, range(3):
            with pytest.raises(SchemaError, match="index"):
                cache.append(USUAL, index=index)
    assert cache.view().index.tolist() == list(range(12))


def test_named_tuples_keep_their_names_and_what_is_set_on_them_is_noticed():
    class Swapped(namedtuple("Swapped", "indices values")):
        pass

    top = X.topk(2)
    swapped = Swapped(top.indices, top.values)
    with SpillCache() as cache:
        for batch in top, top, top, swapped:
            cache.append(batch)
        swapped.extra = X
        with pytest.raises(SchemaError, match="extra"):
            cache.append(swapped)
    assert_same_tree(cache.view(), {"values": top.values.repeat(4, 1), "indices": top.indices.repeat(4, 1)})
