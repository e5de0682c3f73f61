"""Every kind of leaf that needs no torch: arrays, numbers, strings and lists of them."""

import ml_dtypes
import numpy as np
import pandas
import pytest

from spillcache import LazyArray, RaggedArray, SpillCache
from tests.support import assert_same_bits, assert_same_rows, assert_same_tree

DTYPES = [
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    *(ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz),
]
X = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
TEXTS = ["plain", "", "naïve 名前 🙂", "ends in nul\0", " \n", "long " * 100_000]


@pytest.mark.parametrize("compression", ["fast", "small", "none"])
def test_every_bit_pattern_of_every_dtype_survives(store, compression):
    rng = np.random.default_rng(0)
    batch = {
        dtype.name: np.frombuffer(rng.bytes(900 * dtype.itemsize), dtype) for dtype in map(np.dtype, DTYPES)
    }
    batch = {name: values.reshape(300, 3) for name, values in batch.items()} | {"bool": rng.random(300) < 0.5}
    view = store(batch, batch, compression=compression)
    assert_same_tree(view, {name: np.concatenate([values, values]) for name, values in batch.items()})


def test_any_strides(store):
    batch = {
        "fortran": np.asfortranarray(X),
        "transposed": X.transpose(0, 2, 1),
        "reversed": X[::-1, ::-2, 1::3],
        "broadcast": np.broadcast_to(X[0, 0], (4, 3, 6)),
        "unaligned": np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape),
    }
    assert_same_tree(store(batch), batch)


def test_big_endian_values_are_kept(store):
    np.testing.assert_array_equal(store(X.astype(">f4"))["output"], X)


def test_an_object_with_an_array_method_is_converted_once_a_batch(store):
    class Pending:
        """Like a JAX array: its values exist only once they are asked for."""

        calls = 0

        def __array__(self, dtype=None, copy=None):
            self.calls += 1
            return X.copy()

    pending = Pending()
    assert_same_bits(store({"x": pending})["x"], X)
    assert pending.calls == 1


def test_lone_values_are_one_per_batch(store):
    batches = [
        {"x": X[:n], "loss": np.array(n / 2, np.float32), "f16": np.float16(n), "step": n, "lr": n / 8}
        | {"best": n == 2, "z": n * 1j, "split": f"part {n}"}
        for n in (1, 2, 4)
    ]
    view = store(*batches)
    assert (view.num_samples, view.num_batches) == (7, 3)
    for name in ("loss", "f16", "step", "lr", "best", "z"):
        assert_same_bits(view[name], np.array([batch[name] for batch in batches]))
    assert list(view["split"]) == ["part 1", "part 2", "part 4"]
    assert_same_tree(view.batches, batches)
    assert list(view.samples[0]) == ["x"]


def test_batches_of_lone_values_alone(store):
    view = store({"loss": 0.5}, {"loss": 0.25})
    assert view.num_batches == 2
    assert_same_bits(view["loss"], np.array([0.5, 0.25]))


@pytest.mark.parametrize(
    "numbers",
    [
        [1, -2, 2**62],
        [0.5, float("nan"), -0.0],
        [True, False],
        [1, 2.5],
        [1j, 2],
        [np.float32(1), np.float32(2)],
    ],
    ids=str,
)
def test_a_list_of_numbers_is_one_row_each(store, numbers):
    assert_same_bits(store(numbers, numbers)["output"], np.array(numbers * 2))


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        lambda texts: np.array(texts, np.dtypes.StringDType()),
        lambda texts: np.array(texts, object),
    ],
    ids=["list", "tuple", "StringDType", "object array"],
)
def test_strings_are_one_row_each(store, convert):
    view = store({"text": convert(TEXTS)}, {"text": convert(TEXTS[:2])})
    text = view["text"]
    assert isinstance(text, LazyArray)
    assert (len(text), text.shape, text.ndim) == (8, (8,), 1)
    assert list(text) == text[:].tolist() == np.asarray(text).tolist() == TEXTS + TEXTS[:2]
    assert text[[3, -1, 2]].tolist() == [TEXTS[3], "", TEXTS[2]]
    assert text[::-3].tolist() == (TEXTS + TEXTS[:2])[::-3]
    assert_same_tree(view.samples[2], {"text": TEXTS[2]})
    assert_same_tree(view.batches[1], {"text": TEXTS[:2]})


def test_fixed_width_strings_may_change_width(store):
    view = store(np.array(["a", "b"]), np.array(["longer"]), ["from a list"])
    assert list(view["output"]) == ["a", "b", "longer", "from a list"]


def test_a_file_name_that_is_not_valid_unicode_survives(store):
    names = [b"caf\xe9.jpg".decode(errors="surrogateescape"), "ok.jpg"]
    assert store(names)["output"][0] == names[0]


def test_bytes_stay_bytes(store):
    blobs = [b"\xff\xfe", b"", b"trailing\0\0"]
    view = store(blobs, np.array([b"ab", b"c"]))
    assert_same_rows(view["output"], [*blobs, b"ab", b"c"])


def test_strings_can_be_compared_lazily(store):
    view = store({"split": ["val", "test", "val"], "x": np.arange(3)})
    assert_same_bits(view["x"][np.asarray(view["split"] == "val")], np.array([0, 2]))


def test_a_tuple_of_numbers_as_long_as_the_batch_is_rows(store):
    view = store({"x": X, "label": (3, 1, 4, 1)}, {"x": X[:2], "label": (5, 9)})
    assert_same_bits(view["label"], np.array([3, 1, 4, 1, 5, 9]))


def test_the_index_too_says_how_long_a_batch_is():
    with SpillCache() as cache:
        cache.append({"label": (3, 1)}, index=[0, 1])
    assert_same_bits(cache.view()["label"], np.array([3, 1]))


def test_any_other_tuple_of_numbers_is_structure_for_good(store):
    view = store({"x": X, "metrics": (0.5, 0.75)}, {"x": X[:2], "metrics": (0.25, 1.0)})
    assert_same_tree(view["metrics"], (np.array([0.5, 0.25]), np.array([0.75, 1.0])))
    assert list(store((0.5, 0.75)).fields) == ["0", "1"]


def test_a_list_of_lists_is_one_ragged_row_each(store):
    tokens = store([[1, 2], [], [3]], [[], []], [[4, 5, 6]])["output"]
    assert isinstance(tokens, RaggedArray)
    assert_same_rows(tokens, [np.array(row, np.int64) for row in ([1, 2], [], [3], [], [], [4, 5, 6])])


def test_an_empty_list_fixes_nothing(store):
    view = store(
        {"ids": [], "scores": [], "tokens": []},
        {"ids": ["a"], "scores": np.ones((1, 2), np.float16), "tokens": [[1, 2]]},
        {"ids": [], "scores": [], "tokens": []},
    )
    assert (view.num_samples, view.num_batches) == (1, 3)
    assert_same_tree(
        view, {"ids": ["a"], "scores": np.ones((1, 2), np.float16), "tokens": [np.array([1, 2])]}
    )
    assert [len(batch["ids"]) for batch in view.batches] == [0, 1, 0]


def test_empty_rows_fix_no_dtype(store):
    tokens = store([[], []], [[7], []])["output"]
    assert_same_rows(tokens, [np.array(row, np.int64) for row in ([], [], [7], [])])


def test_a_python_integer_fits_a_float_field(store):
    view = store({"loss": np.float32(0.5), "score": [0.5, 1.5]}, {"loss": 0, "score": [1, 2]})
    assert_same_tree(view, {"loss": np.array([0.5, 0], np.float32), "score": np.array([0.5, 1.5, 1, 2])})


def test_batches_of_zero_rows_count_as_batches(store):
    view = store(X[:0], X, X[:0], X[:1])
    assert (view.num_samples, view.num_batches) == (5, 4)
    assert_same_bits(view["output"], np.concatenate([X, X[:1]]))
    assert_same_tree(view.batches, [X[:0], X, X[:0], X[:1]])


def test_zero_rows_of_another_shape_do_not_make_a_field_ragged(store):
    assert_same_bits(store(X, X[:0, :2], X)["output"], np.concatenate([X, X]))


def test_a_field_may_hold_no_values_at_all(store):
    assert_same_bits(store(X[:0])["output"], X[:0])
    assert_same_bits(store(X[:, :0], X[:, :0])["output"], np.empty((8, 0, 6), np.float32))


def test_a_squeezed_last_batch_is_one_row(store):
    full = {"logits": X, "score": X[:, 0, 0], "id": ["a", "b", "c", "d"]}
    view = store(full, {"logits": X[1], "score": X[1, 0, 0], "id": ["e"]})
    assert view.num_samples == 5
    assert_same_bits(view["logits"], X[[0, 1, 2, 3, 1]])
    assert_same_bits(view["score"], X[[0, 1, 2, 3, 1], 0, 0])


def test_a_squeezed_bare_batch_is_one_row(store):
    assert_same_bits(store(X[:, 0], X[2, 0])["output"], X[[0, 1, 2, 3, 2], 0])


def test_a_data_frame_keeps_its_columns_and_their_dtypes(store):
    view = store(pandas.DataFrame({"id": [2**60 + 1, 2], "p": [0.5, 0.25], "name": ["a", "b"]}))
    assert {key: field[:].tolist() for key, field in view.items()} == {
        "id": [2**60 + 1, 2],
        "p": [0.5, 0.25],
        "name": ["a", "b"],
    }


def test_python_integers_beside_unsigned_ones_stay_integers(store):
    assert_same_bits(store([np.uint64(2**63 + 1), 4])["output"], np.array([2**63 + 1, 4], np.uint64))
