"""Padding and masks, from the loader and from `collator`, and samples that the caller has changed."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import spillcache
from spillcache import Rows
from tests.lazy.caches import in_ram
from tests.support import assert_same_tree

ROWS = [np.array([3, 4]), np.array([5])]
MASK = torch.tensor([[True, True], [True, False]])


def padded(value, dtype=torch.int64):
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in ROWS], True, value)


@pytest.fixture(params=["loader", "collator"])
def batch_of(request):
    """All of a view's samples as one batch."""

    def batch(view, **options):
        if request.param == "loader":
            return next(iter(view.loader(view.num_samples, **options)))
        return pickle.loads(pickle.dumps(view.collator(**options)))(list(view.samples))

    return batch


def test_labels_are_padded_with_what_a_loss_ignores(batch_of):
    with spillcache.SpillCache(fields={"label": spillcache.Field(dtype="uint8")}) as cache:
        nested = {
            "scores": {"labels": Rows([row.astype("f4") for row in ROWS])},
            "tags": {"labels": Rows(ROWS)},
        }
        cache.append({"ids": Rows(ROWS), "labels": Rows(ROWS), "label": Rows(ROWS)} | nested)
    expected = {"ids": padded(0), "labels": padded(-100), "label": padded(-100)}
    expected |= {"scores": {"labels": padded(0, torch.float32)}, "tags": {"labels": padded(-100)}}
    assert_same_tree(batch_of(cache.view(), masks={}), expected)


def test_a_missing_number_is_padded_and_masked(batch_of):
    with spillcache.SpillCache(fields={"label": spillcache.Field(optional=True)}) as cache:
        for label in np.array([4]), None:
            cache.append({"x": np.ones(1), "label": label})
    batch = batch_of(cache.view())
    assert (batch["label"].tolist(), batch["label_mask"].tolist()) == ([4, -100], [True, False])


def test_pad_takes_paths_before_patterns_and_masks_adds_just_its_own(batch_of):
    view = in_ram({"input_ids": ROWS, "labels": ROWS, "x": [row.astype(np.float16) for row in ROWS]})
    batch = batch_of(view, pad={"*s": 7, "input_ids": 50256, "x": -np.inf}, masks={"attention_mask": "x"})
    expected = {"input_ids": padded(50256), "labels": padded(7), "x": padded(-np.inf, torch.float16)}
    assert_same_tree(batch, expected | {"attention_mask": MASK})


def test_a_mask_may_be_nested_and_be_that_of_a_dense_or_a_bare_field(batch_of):
    view = in_ram({"ids": np.ones((2, 3, 4))}).assign({"text": {"ids": ROWS}})
    batch = batch_of(view, pad={"ids": 9}, masks={"mask": "ids", "text/mask": "text/ids"})
    assert_same_tree(batch["mask"], torch.ones(2, 3, dtype=torch.bool))
    assert_same_tree(batch["text"], {"ids": padded(0), "mask": MASK})
    with spillcache.SpillCache() as cache:
        cache.append(Rows(ROWS))
    assert_same_tree(batch_of(cache.view(), masks={"m": "output"}), {"output": padded(0), "m": MASK})
    assert_same_tree(batch_of(cache.view(), masks={}), padded(0))


@pytest.mark.parametrize(
    ("shapes", "mask_shape"),
    [
        ([(1, 3), (1, 1)], (1, 3)),
        ([(2, 3), (1, 3)], (2,)),
        ([(2, 1, 5), (1, 3, 5)], (2, 3)),
        ([(0, 4), (2, 4)], (2,)),
        ([(3, 0), (2, 4)], (3, 4)),
    ],
)
@pytest.mark.parametrize("computed", [False, True])
def test_a_mask_covers_every_axis_up_to_the_last_that_varies(batch_of, shapes, mask_shape, computed):
    view = in_ram({"x": list(map(np.ones, shapes))})
    if computed:
        view = view.assign({"x": view["x"].map_rows(np.copy, ragged=True)})
    batch = batch_of(view)
    assert batch["x_mask"].shape == (2, *mask_shape)
    assert batch["x"][batch["x_mask"]].mean() == 1
    assert batch["x"][batch["x_mask"]].sum() == batch["x"].sum()


def test_a_masks_axes_are_the_same_in_every_batch_or_it_is_refused():
    view = in_ram({"x": [np.ones((1, 2))] * 100 + [np.ones((1, 1))]})
    assert [batch["x_mask"].shape for batch in view.loader(99)] == [(99, 1, 2), (2, 1, 2)]
    with pytest.raises(ValueError, match="differ along axis 1"):
        list(view.assign({"x": view["x"].map_rows(np.copy, ragged=True)}).loader(99))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pad": -1}, TypeError, "pad must be a dict such as"),
        ({"pad": {"ids": "0"}}, TypeError, "pad must be a dict such as"),
        ({"pad": {"idz": 1}}, KeyError, "'idz', which matches none of"),
        ({"pad": {"ids": -100}}, ValueError, "'ids' is uint8, which cannot hold its padding, -100"),
        ({"pad": {"ids": 0.5}}, ValueError, "cannot hold its padding, 0.5"),
        ({"pad": {"ids": 2**70}}, ValueError, "cannot hold its padding"),
        ({"pad": {"half": 1e9}}, ValueError, "'half' is float16, which cannot hold"),
        ({"masks": ["ids"]}, TypeError, "masks must be a dict such as"),
        ({"masks": {"m": "name"}}, KeyError, "the mask 'm' needs one of 'ids', 'half', got 'name'"),
        ({"masks": {"half": "ids"}}, ValueError, "the mask 'half' has the name of a field"),
    ],
)
def test_bad_padding_and_masks_are_named(batch_of, options, error, message):
    rows = {key: [row.astype(dtype) for row in ROWS] for key, dtype in [("ids", "u1"), ("half", "f2")]}
    with pytest.raises(error, match=message):
        batch_of(in_ram(rows | {"name": ["a", "b"]}), **options)


def test_keys_that_were_added_to_samples_are_collated():
    view = in_ram({"ids": ROWS})
    samples = [
        sample | {"labels": sample["ids"].tolist(), "n": at, "more": {"x": torch.ones(3), "text": f"t{at}"}}
        for at, sample in enumerate(view.samples)
    ]
    more = {"n": torch.arange(2), "more": {"x": torch.ones(2, 3), "text": ["t0", "t1"]}}
    expected = {"ids": padded(0), "ids_mask": MASK, "labels": padded(-100), "labels_mask": MASK}
    assert_same_tree(view.collate(samples), expected | more)
    batch = view.collator(pad={"labels": -1}, masks={"m": "labels"})(samples)
    assert_same_tree(batch, {"ids": padded(0), "labels": padded(-1)} | more | {"m": MASK})
    with pytest.raises(ValueError, match="sample 1 has 'ids'"):
        view.collate([samples[0], view.samples[1]])


def test_keys_that_were_changed_or_removed_are_collated_as_they_come():
    view = in_ram({"ids": ROWS, "x": np.array([[3, 4], [5, 6]]), "unused": ROWS})
    samples = [{"ids": each["ids"] / 2, "x": each["x"][: len(each["ids"])]} for each in view.samples]
    expected = {"ids": padded(0).double() / 2, "ids_mask": MASK, "x": padded(0), "x_mask": MASK}
    assert_same_tree(view.collator(pad={"unused": 1})(samples), expected)
