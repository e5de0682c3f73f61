"""A lazy array answers every index as NumPy would, with its result or its kind of error."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.lazy.caches import assert_like_numpy, in_ram, noise, store
from tests.support import assert_same_bits

s_ = np.s_
WORDS = ["", "a", "naïve", "日本語", "two words", "nul\0inside", "x" * 300, "🙂", "a", "last"]


@st.composite
def axis_indices(draw, size, array_shape):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    kind = draw(st.sampled_from(["slice", "slice", "integer", "array", "list", "mask"]))
    if kind == "slice":
        bound = st.none() | st.integers(-size - 2, size + 2)
        return slice(draw(bound), draw(bound), draw(st.sampled_from([None, 1, -1, 2, -2, 3, 7, -5])))
    if kind == "integer":
        return draw(st.sampled_from([int, np.int32, np.array]))(draw(st.integers(-size - 1, size)))
    if kind == "mask":
        return rng.random(size) < draw(st.sampled_from([0, 0.1, 0.5, 1]))
    shape = [draw(st.sampled_from([n, n, 1])) for n in array_shape]
    positions = rng.integers(-size, max(size, 1), shape)
    return positions.tolist() if kind == "list" else positions


@st.composite
def indices(draw, shape):
    array_shape = draw(st.lists(st.integers(0, 4), min_size=1, max_size=2))
    index = [draw(axis_indices(size, array_shape)) for size in shape]
    start = draw(st.integers(0, len(shape)))
    stop = draw(st.integers(start, len(shape)))
    match draw(st.sampled_from(["all axes", "leading axes", "ellipsis", "wide mask"])):
        case "leading axes":
            del index[max(start, 1) :]
        case "ellipsis":
            index[start:stop] = [...]
        case "wide mask":
            index[start:stop] = [np.random.default_rng(stop).random(shape[start:stop]) < 0.7]
    for _ in range(draw(st.integers(0, 2))):
        index.insert(draw(st.integers(0, len(index))), None)
    return index[0] if len(index) == 1 and draw(st.booleans()) else tuple(index)


def assert_same_result(actual, expected):
    assert type(actual) is type(expected)
    assert_same_bits(actual, expected)


@settings(max_examples=70)
@given(data=st.data())
def test_any_index_gives_what_numpy_gives(arrays, data):
    lazy, values = arrays
    index = data.draw(indices(values.shape))
    assert_like_numpy(lambda: lazy[index], lambda: values[index], assert_same_result)


CORNERS = [
    (),
    ...,
    None,
    True,
    False,
    [],
    range(2, 6),
    np.array([3, 1], np.uint8),
    np.array([3, 1], np.uint64),
    np.array([-1, 1], np.int8),
    s_[np.int64(1) : np.uint8(5) : np.int16(2)],
    s_[-(10**30) : 10**30],
    s_[::-1, ..., ::-1],
    s_[0, :, [1, 2]],
    s_[[0, 2], :, 1],
    s_[:, [0, 1], None, [1, 2]],
    s_[[0, 1], ..., [1, 2], [0, 3]],
    s_[:, [0, 1], ..., [1, 2]],
    s_[1, True, [0, 1]],
    s_[:, (0, 1)],
    s_[0, 0, 0, ...],
    np.ix_([4, 0, 4], [1, 0], [3, 2]),
    # These are errors.
    10**6,
    -(10**6),
    [0, 10**6],
    s_[:, 10**6],
    s_[:0, 10**6],
    s_[..., [-(10**6)]],
    s_[0, 0, 0, 0],
    s_[..., 0, ...],
    s_[[0, 1], [0, 1, 2]],
    s_[::0],
    s_[1.5:],
    1.0,
    "logits",
    np.array([0.0, 1.0]),
    np.ones(2, bool),
    s_[:, np.ones(1000, bool)],
]


def test_corners_of_numpys_indexing(arrays):
    lazy, values = arrays
    for index in CORNERS:
        print(index)
        assert_like_numpy(lambda i=index: lazy[i], lambda i=index: values[i], assert_same_result)


def test_it_describes_itself_as_the_array_would(arrays):
    lazy, values = arrays
    assert np.array_equal(values.astype(lazy.stored_dtype), values)
    for name in ["shape", "dtype", "ndim", "nbytes"]:
        assert getattr(lazy, name) == getattr(values, name)
    assert all(type(size) is int for size in lazy.shape)
    assert len(lazy) == len(values)
    assert (np.shape(lazy), np.ndim(lazy)) == (values.shape, values.ndim)


@pytest.mark.filterwarnings("ignore::spillcache.BudgetWarning")
def test_loading_and_iterating_give_every_row(arrays):
    lazy, values = arrays
    assert_same_bits(np.asarray(lazy), values)
    assert_same_bits(np.asarray(lazy, dtype=np.float64), values.astype(np.float64))
    for row, expected in zip(list(lazy), values, strict=True):
        assert_same_result(row, expected)


@pytest.mark.filterwarnings("ignore::spillcache.BudgetWarning")
def test_a_result_belongs_to_the_caller(arrays):
    lazy, values = arrays
    results = [lazy[:], lazy[1:3], lazy[..., :1], np.asarray(lazy), *lazy.iter_batches(2)]
    if values.ndim > 1 and len(values):
        results += [lazy[-1], next(iter(lazy))]
    for result in results:
        result[...] = 0
    assert_same_bits(lazy[:], values)


def test_the_callers_index_is_left_alone():
    index = (np.array([-1, 3, -2]), np.array([-1, 0, -2]))
    before = copy.deepcopy(index)
    in_ram({"x": noise(9, 4)})["x"][index]
    assert_same_bits(index, before)


def test_a_lazy_mask_or_lazy_positions_index_another_field(path):
    x, label = noise(40, 5), np.arange(40) % 5
    view = store(path, {"x": x, "label": label})
    assert_same_bits(view["x"][view["label"] == 2], x[label == 2])
    assert_same_bits(view["x"][view["x"] > 1], x[x > 1])
    assert_same_bits(view["x"][np.arange(40), view["label"]], x[np.arange(40), label])


def test_it_cannot_be_written_to_or_borrowed():
    lazy = in_ram({"x": noise(4, 2)})["x"]
    with pytest.raises(TypeError):
        lazy[0] = 1
    with pytest.raises(ValueError, match="cop"):
        np.asarray(lazy, copy=False)


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return store(tmp_path_factory.mktemp("words") / "preds.zarr", {"word": WORDS}, 3)["word"]


@given(index=indices((len(WORDS),)))
def test_strings_index_like_an_array_of_them(words, index):
    def assert_same_strings(actual, expected):
        assert isinstance(actual, str) == isinstance(expected, str)
        assert np.shape(actual) == np.shape(expected)
        assert np.asarray(actual, object).tolist() == np.asarray(expected, object).tolist()

    assert_like_numpy(lambda: words[index], lambda: np.array(WORDS, object)[index], assert_same_strings)


def test_strings_iterate_and_compare(words):
    assert list(words) == WORDS
    assert words.shape == (len(WORDS),)
    assert (words == "a").sum() == 2
