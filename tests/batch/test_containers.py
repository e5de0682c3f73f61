"""Nothing is dropped because a container hid it, and nothing is rounded or unmasked on the way in."""

import dataclasses
import functools
from collections import OrderedDict, UserDict, namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from spillcache import Field, Rows, SchemaError, SpillCache
from tests.batch.refusal import assert_refused
from tests.support import assert_same_rows, assert_same_tree

BIG = 1234567890123456789  # float64 rounds it
X = np.arange(6.0).reshape(2, 3)
COLUMNS = {
    "pandas": pd.Series,
    "pandas array": lambda values, dtype: pd.array(values, dtype),
    "categorical": lambda values, dtype: pd.Series(values, dtype=dtype).astype("category"),
    "arrow": lambda values, dtype: pa.array(pd.array(values, dtype)),
    "chunked": lambda values, dtype: pa.chunked_array([pa.array(pd.array(values, dtype))]),
    "polars": lambda values, dtype: pl.from_arrow(pa.array(pd.array(values, dtype))),
}


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize(
    ("value", "dtype"), [(np.int64(BIG), "Int64"), (np.True_, "boolean"), ("é", "string")], ids=str
)
def test_a_column_with_nulls_is_an_optional_field_with_exact_values(store, kind, value, dtype):
    batches = [[value, value], [None, value], [None], [value]]
    view = store(*({"id": COLUMNS[kind](values, dtype=dtype)} for values in batches))
    assert_same_rows(view["id"], [row for values in batches for row in values])


def test_a_nullable_column_without_nulls_is_dense_and_floats_keep_nan_for_theirs(store):
    view = store(pd.DataFrame({"id": pd.array([BIG, 1], "Int64"), "p": pd.array([0.5, None], "Float32")}))
    assert_same_tree(view, {"id": np.array([BIG, 1]), "p": np.float32([0.5, np.nan])})


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_each_column_of_a_table_keeps_its_dtype(store, table):
    columns = {"id": np.array([BIG, 1]), "p": np.float32([0.5, 1])}
    assert_same_tree(store(table(columns)), columns)


def test_a_polars_table_of_one_dtype_is_stored_by_column_too(store):
    assert_same_tree(store(pl.DataFrame({"a": [BIG], "b": [1]})), {"a": np.array([BIG]), "b": np.array([1])})
    assert_same_rows(store(pl.DataFrame({"a": [BIG, None], "b": [1, 2]}))["a"], [np.int64(BIG), None])


def test_a_named_index_is_a_column(store):
    frame = pd.DataFrame({"id": [7, 9], "p": [0.5, 1.0]})
    assert_same_tree(store(frame.set_index("id")), {"p": np.array([0.5, 1.0]), "id": np.array([7, 9])})


@pytest.mark.parametrize(
    "table", [pd.DataFrame(X, columns=["a", "b", "a"]), pa.table(list(X), names=["a", "a"])], ids=type
)
def test_two_columns_of_one_name_are_refused(table):
    assert_refused({"t": table}, "'t'", "two named 'a'", good={"x": X}, first=True)


@dataclasses.dataclass
class Output:
    x: np.ndarray

    @functools.cached_property
    def doubled(self):
        return 2 * self.x


class Pair(namedtuple("Pair", "x")):
    pass


@pytest.mark.parametrize("kind", [Output, Pair, OrderedDict, UserDict])
def test_data_set_on_a_container_is_stored_with_its_members(store, kind):
    batch = kind(x=X)
    batch.extra, batch.names, batch._private, batch.callback = -X, ["a", "b"], X, print
    getattr(batch, "doubled", None)
    assert_same_tree(store(batch), {"x": X, "extra": -X, "names": ["a", "b"]})


def carrying(**attributes):
    batch = OrderedDict(x=X)
    vars(batch).update(attributes)
    return batch


def test_a_container_that_is_set_on_another_is_stored(store):
    assert_same_tree(store(carrying(inner=Output(-X))), {"x": X, "inner": {"x": -X}})


@pytest.mark.parametrize(
    "batch",
    [
        carrying(extra=["cat", "dog", "bird"]),
        carrying(extra={"rate": 0.1, "loss": print}),
        pd.DataFrame({"x": X[:, 0]}, index=pd.date_range("2020", periods=2, name="extra")),
    ],
    ids=["other rows", "settings", "dates"],
)
def test_what_a_container_carries_and_cannot_be_stored_is_refused(store, batch):
    with pytest.raises(SchemaError, match=r"'extra.*exclude="):
        store(batch)
    assert list(store(batch, exclude=["extra"])) == ["x"]


def test_an_attribute_that_comes_late_is_refused_unless_it_is_optional(store):
    assert_refused(carrying(early=-X, late=X), "'late'", "optional=True", good=carrying(early=X))
    view = store(carrying(), carrying(late=X), fields={"late": Field(optional=True)})
    assert_same_rows(view["late"][:], [None, None, *X])


def test_a_batch_that_is_refused_anyway_does_not_rule_its_attributes_out():
    bad = carrying(extra=X)
    bad["x"] = print
    assert_refused(bad, "'x'", good=carrying(extra=X), first=True)


class WithErrors(np.ndarray):
    pass


def with_errors():
    array = X.view(WithErrors)
    array.errors = X / 10
    return array


@pytest.mark.parametrize(
    ("bad", "word"),
    [
        (with_errors(), ".errors"),
        (Rows(list(np.ma.masked_equal(X, 1)), mask=np.ones((2, 3))), "MaskedArray"),
        (Rows([1.0, np.ma.masked], lengths=[1, 1]), "Masked"),
        (Rows([BIG, 0.5], lengths=[1, 1]), "exactly"),
        (Rows([np.array([BIG]), np.array([0.5])], lengths=[1, 1]), "exactly"),
        (Rows(pd.array([BIG, None], "Int64"), lengths=[1, 1]), "missing"),
        (pl.Series([[BIG, None]], dtype=pl.Array(pl.Int64, 2)), "exact"),
        (pl.Series([{"id": BIG, "p": 0.5}]), "exact"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_unmasked_rounded_or_dropped_is_refused(bad, word):
    assert_refused({"odd": bad}, "'odd'", word, good={"x": X}, first=True)


@pytest.mark.parametrize("batch", [{"x": X, "score": X}, {"score": X}], ids=["beside", "alone"])
def test_a_new_field_for_a_stored_cache_is_sent_to_add_fields(path, batch):
    with SpillCache(path) as cache:
        cache.append({"x": X})
    with SpillCache(path, mode="a") as cache, pytest.raises(SchemaError, match="add_fields") as error:
        cache.append(batch)
    assert ("optional" in str(error.value)) == ("x" in batch)
