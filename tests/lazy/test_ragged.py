"""Ragged fields keep each row's shape, and dense fields answer the same questions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spillcache
from tests.lazy.caches import assert_like_numpy, in_ram, noise, pad, store
from tests.lazy.layouts import TOKENS
from tests.lazy.test_indexing import indices
from tests.support import assert_same_bits, assert_same_rows

MAPS = [noise(2, size, size, seed=size) for size in [3, 5, 1, 4, 0, 5, 2]]


@pytest.fixture(scope="module", params=[TOKENS, MAPS], ids=["tokens", "attention maps"])
def ragged(request, tmp_path_factory):
    return store(tmp_path_factory.mktemp("ragged") / "preds.zarr", {"x": request.param}, 3)[
        "x"
    ], request.param


def test_it_is_a_sequence_of_its_rows(ragged):
    lazy, rows = ragged
    assert isinstance(lazy, spillcache.RaggedArray)
    assert lazy.dtype == np.float32
    assert_same_rows(lazy, rows)
    assert_same_bits(lazy[-2], rows[-2])
    assert [tuple(shape) for shape in lazy.shapes] == [row.shape for row in rows]


def test_slices_positions_and_masks_give_lists(ragged):
    lazy, rows = ragged
    mask = np.arange(len(rows)) % 3 == 0
    for index in [np.s_[:], np.s_[::-2], np.s_[4:2], [], [5, -1, 5, 0], np.array([2, 1]), mask]:
        assert isinstance(lazy[index], list)
        assert_same_rows(lazy[index], [rows[i] for i in np.arange(len(rows))[index]])


@settings(max_examples=150)
@given(data=st.data())
def test_part_of_a_row_indexes_like_that_row(ragged, data):
    lazy, rows = ragged
    i = data.draw(st.integers(-len(rows), len(rows) - 1))
    inner = np.index_exp[data.draw(indices(rows[i].shape))]
    assert_like_numpy(lambda: lazy[i, *inner], lambda: rows[i][inner])


def test_a_row_out_of_range_is_an_index_error(ragged):
    lazy, rows = ragged
    for index in [len(rows), -len(rows) - 1, [0, len(rows)], np.ones(2, bool), 0.5]:
        with pytest.raises(IndexError):
            lazy[index]


@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_fills_every_axis_to_the_largest(ragged, side):
    lazy, rows = ragged
    assert_same_bits(lazy.padded(np.nan, side=side), pad(rows, np.nan, side))


def test_padding_refuses_an_unknown_side_or_a_value_that_does_not_fit():
    lazy = in_ram({"ids": [np.ones(n, np.uint8) for n in [1, 3]]})["ids"]
    with pytest.raises(ValueError, match="side"):
        lazy.padded(0, side="middle")
    with pytest.raises((OverflowError, ValueError)):
        lazy.padded(-100)[:]


def test_offsets_say_where_each_row_begins_in_joined():
    lazy = in_ram({"x": TOKENS})["x"]
    assert list(lazy.offsets) == [0, *np.cumsum([len(row) for row in TOKENS])]
    assert_same_bits(lazy.joined[lazy.offsets[2] : lazy.offsets[3]], TOKENS[2])


def test_rows_that_differ_in_other_axes_cannot_be_joined():
    with pytest.raises(ValueError, match=r"ax[ie]s|shape"):
        in_ram({"x": MAPS})["x"].joined[:]


def test_a_dense_field_answers_like_a_ragged_one():
    values = noise(6, 3, 4)
    lazy = in_ram({"x": values})["x"]
    assert [tuple(shape) for shape in lazy.shapes] == [(3, 4)] * 6
    assert list(lazy.offsets) == list(range(0, 19, 3))
    assert_same_bits(lazy.joined, values.reshape(18, 4))
    assert_same_bits(lazy.padded(-1, side="left"), values)


@pytest.mark.parametrize("widths", [(5, 5, 5), (5, 2, 7)], ids=["dense", "ragged"])
def test_perplexity_is_the_same_code_whether_or_not_batches_differ(path, widths):
    def nll(logits, label):
        return np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(label)), label]

    rng = np.random.default_rng(0)
    batches = [{"logits": noise(4, n, 11, seed=n), "label": rng.integers(11, size=(4, n))} for n in widths]
    with spillcache.SpillCache(path) as cache:
        for batch in batches:
            cache.append(batch)
    view = spillcache.open(path)
    losses = np.concatenate([nll(b["logits"].reshape(-1, 11), b["label"].ravel()) for b in batches])
    assert view["logits"].joined.map(nll, view["label"].joined).mean() == pytest.approx(losses.mean())


@pytest.mark.parametrize("use", [np.asarray, np.linalg.svd])
def test_using_ragged_rows_as_one_array_names_the_ways_to_make_one(use):
    with pytest.raises(TypeError, match=r"padded.*joined"):
        use(in_ram({"x": TOKENS})["x"])
