"""`to_pandas` has every field with one value for each sample, exactly."""

import numpy as np
import pandas
import pytest

import spillcache
from tests.lazy.caches import BFLOAT16, in_ram
from tests.view.runs import as_lists


def optional(rows):
    with spillcache.SpillCache(fields={"x": spillcache.Field(optional=True)}) as cache:
        for row in rows:
            cache.append({"id": np.arange(1), "x": None if row is None else np.array([row])})
    return cache.view().to_pandas()["x"]


def test_any_view(shown):
    view, data = shown
    frame = view.to_pandas()
    assert {"id", "flag", "text", "note", "raw", "words"} <= set(frame)
    assert not {"logits", "grid", "image", "boxes"} & set(frame)
    for key in frame:
        assert [None if row is np.nan else row for row in frame[key].tolist()] == as_lists(data[key])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(1234567890123456789, "Int64"), (-(2**53) - 1, "Int64"), (2**64 - 1, "UInt64"), ([2**62 + 1], "Int64")],
)
def test_large_integers_beside_missing_rows_are_exact(value, dtype):
    column = optional([value, None])
    assert (column.dtype, column.tolist()) == (dtype, [np.array(value).item(), pandas.NA])


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        ([2**53, None], np.float64),
        ([2**62 + 1, 1], np.int64),
        ([np.int32(1), np.int32(2)], np.int32),
        ([True, None], object),
        ([BFLOAT16.type(1.5), None], np.float64),
        ([np.float16(1.5)], np.float32),
    ],
)
def test_other_optional_fields_get_the_types_that_pandas_infers(rows, dtype):
    column = optional(rows)
    assert (column.dtype, column[0], column.isna().tolist()) == (
        dtype,
        rows[0],
        [row is None for row in rows],
    )


def test_a_nullable_column_comes_back_as_it_was_appended():
    column = pandas.Series([1234567890123456789, None, 7], dtype="Int64", name="x")
    with spillcache.SpillCache() as cache:
        cache.append({"x": column})
    pandas.testing.assert_series_equal(cache.view().to_pandas()["x"], column)


def test_rows_of_one_value_are_columns_whatever_their_axes():
    data = {
        "a": np.array([[1], [2]]),
        "b": np.array([[[0.5]], [[2]]], BFLOAT16),
        "words": [["x", "y"], ["z", ""]],
    }
    frame = in_ram(data | {"pair": np.ones((2, 2)), "none": np.ones((2, 0))}).to_pandas()
    assert frame.to_dict("list") == {"a": [1, 2], "b": [0.5, 2], "words": data["words"]}
    assert frame.dtypes.tolist() == [np.int64, np.float32, object]
