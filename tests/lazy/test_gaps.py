"""Missing values, empty rows and views without samples give what a loop over the rows would."""

import numpy as np
import pytest

import spillcache
from spillcache import Field
from tests.lazy.caches import in_ram, noise


@pytest.fixture(scope="module")
def score():
    with spillcache.SpillCache(fields={"score": Field(optional=True)}) as cache:
        for values in [None, np.array([1.0, 5.0]), None, np.array([0.0, np.nan])]:
            cache.append({"id": np.arange(2), "score": values})
    return cache.view().take(slice(7))["score"]


def test_the_position_of_an_optional_value_is_its_samples(score):
    assert score.argmax() == score.argmax(axis=0) == np.nanargmax(score) == 3
    assert score.argmin(keepdims=True).tolist() == [6]
    values, positions = score.topk(2, largest=False)
    assert (values.tolist(), positions.tolist()) == ([0, 1], [6, 2])
    assert score.topk(0)[1].shape == (0,)


@pytest.mark.parametrize(
    "call", [np.flatnonzero, np.cumsum, lambda a: np.argsort(a, axis=None), lambda a: np.take(a, [0])]
)
def test_functions_that_go_by_position_refuse_missing_values(score, call):
    with pytest.raises(ValueError, match="some samples have no value"):
        call(score)
    np.testing.assert_array_equal(call(score.lazy[2:4]), call(np.array([1.0, 5.0])))


def test_only_the_quantiles_of_an_empty_row_are_nan():
    rows = in_ram({"x": [np.empty(0), np.array([1.0, 2.0])]})["x"]
    assert np.trapezoid(rows, axis=1).tolist() == [0, 1.5]
    np.testing.assert_array_equal(np.quantile(rows, [0, 1], axis=1), [[np.nan, 1], [np.nan, 2]])
    with pytest.raises(ValueError, match=r"sample 0.*no identity"):
        np.subtract.reduce(rows, axis=1)


def test_a_view_without_samples_keeps_the_axes_that_never_vary():
    view = in_ram({"h": [noise(3, 4), noise(1, 4)]}).take([])
    h = view["h"]
    for joined in [h.joined, (h * 2).joined, spillcache.concatenate([h, h]).joined, view.explode("h")["h"]]:
        assert joined.shape == (0, 4)
    assert h.sum(axis=(0, 1)).tolist() == [0] * 4
    assert np.median(h, axis=1).shape == (0, 4)
    assert np.sort(h, axis=1)[:] == np.diff(h, axis=1)[:] == []


def test_a_filter_that_keeps_nothing_keeps_the_dtype_and_axes():
    boxes = in_ram({"boxes": [noise(3, 4), noise(1, 4)]})["boxes"]
    kept = boxes.map_rows(lambda row: row[row[:, 0] > 99], ragged=True)
    assert (kept.joined.shape, kept.dtype) == ((0, 4), np.float32)
