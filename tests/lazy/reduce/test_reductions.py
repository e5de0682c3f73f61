"""Streamed reductions, `topk` and `histogram` agree with NumPy on the whole array."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.lazy.caches import BFLOAT16, assert_equal_values, assert_like_numpy, in_ram, noise, store, widen
from tests.support import assert_same_bits

ACCUMULATING = ["sum", "mean", "std", "var"]
REDUCTIONS = [*ACCUMULATING, "min", "max", "any", "all", "argmin", "argmax"]
DTYPES = [*map(np.dtype, ["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "c8"]), BFLOAT16]


@st.composite
def awkward_arrays(draw, dtypes=DTYPES, min_side=0):
    """Small arrays with ties, and in some of them NaN, infinities or the ends of the integer range."""
    dtype = draw(st.sampled_from(dtypes))
    shape = draw(st.lists(st.sampled_from([5, 9, 2, 1, min_side]), min_size=1, max_size=3))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    values = rng.integers(0 if dtype.kind in "bu" else -3, 4, shape).astype(dtype)
    if dtype.kind in "iu":
        extremes = [np.iinfo(dtype).max, np.iinfo(dtype).min]
    else:
        extremes = [0] if dtype.kind == "b" else [np.nan, np.inf, -np.inf, 0.1]
    for extreme in draw(st.lists(st.sampled_from(extremes), max_size=2)):
        values[rng.random(shape) < 0.15] = extreme
    return values


def lazily(values):
    field = in_ram({"x": values}, 4, chunks={"x": (2, 3, 4)[: values.ndim]})["x"]
    return field.astype(BFLOAT16) if values.dtype == BFLOAT16 else field  # which reads as float32


@st.composite
def arguments(draw, name, ndim):
    axis = st.integers(-ndim, ndim - 1)
    axes = st.none() | axis
    if not name.startswith("arg"):
        axes |= st.lists(axis, max_size=ndim, unique_by=lambda a: a % ndim).map(tuple)
    options = {"axis": draw(axes), "keepdims": draw(st.booleans())}
    if name in ("std", "var"):
        options["ddof"] = draw(st.integers(0, 2))
    return options


def assert_close(actual, expected, scale=1):
    assert (np.asarray(actual).dtype, np.shape(actual)) == (expected.dtype, expected.shape)
    finite = np.isfinite(expected)
    if expected.dtype.kind == "c":  # which half of a complex infinity turns NaN depends on the order
        assert_same_bits(np.isfinite(actual), finite)
        actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11 * scale)


def assert_reduces_like_numpy(lazy, values, name, options):
    compare, reference = assert_equal_values, widen(values) if name in ACCUMULATING else values
    if name in ACCUMULATING and not (name == "sum" and values.dtype.kind in "biu"):
        largest = np.abs(values.astype(float)).max(initial=1) if values.dtype.kind in "iu" else 1
        compare = functools.partial(assert_close, scale=largest ** (2 if name == "var" else 1))
    assert_like_numpy(
        lambda: getattr(lazy, name)(**options), lambda: getattr(reference, name)(**options), compare
    )


@pytest.mark.parametrize("name", REDUCTIONS)
@settings(max_examples=80)
@given(values=awkward_arrays(), data=st.data())
def test_reductions_of_awkward_values(name, values, data):
    assert_reduces_like_numpy(lazily(values), values, name, data.draw(arguments(name, values.ndim)))


def test_reductions_of_every_layout(arrays):
    lazy, values = arrays
    for name in REDUCTIONS:
        for axis in [None, 0, -1]:
            print(name, axis)
            assert_reduces_like_numpy(lazy, values, name, {"axis": axis})


@pytest.fixture(scope="module")
def many_blocks(tmp_path_factory):
    """Ties and NaN that lie many budgets apart, in rows written in order and out of order."""
    rng = np.random.default_rng(0)
    values = rng.integers(-9, 10, (3000, 4, 50)).astype(np.float32)
    values[[700, 2900], 1, 7] = np.nan
    order = rng.permutation(len(values))
    folder = tmp_path_factory.mktemp("blocks")
    ordered = store(folder / "ordered", {"x": values}, 500, view_gb=0.001)
    shuffled = store(folder / "shuffled", {"x": values[order]}, 500, index=order, view_gb=0.001)
    return values, ordered["x"], shuffled["x"]


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.filterwarnings("ignore::spillcache.BudgetWarning")
def test_partial_results_combine_across_blocks(many_blocks, name):
    values, *lazy_arrays = many_blocks
    for lazy in lazy_arrays:
        for axis in [None, 0, 1] if name.startswith("arg") else [None, 0, 1, (0, 2)]:
            assert_reduces_like_numpy(lazy, values, name, {"axis": axis})


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.filterwarnings("ignore::spillcache.BudgetWarning")
def test_rows_larger_than_the_budget_reduce_along_every_axis(path, name):
    values = np.random.default_rng(0).integers(-99, 99, (2, 5, 60_000)).astype(np.float32)
    lazy = store(path, {"x": values}, view_gb=0.001)["x"]
    for axis in [None, 0, 1, 2]:
        assert_reduces_like_numpy(lazy, values, name, {"axis": axis})


@pytest.mark.parametrize("name", REDUCTIONS)
def test_numpys_functions_take_a_lazy_array(name):
    values = noise(9, 4, dtype=np.float64)
    lazy, function = lazily(values), getattr(np, name)
    assert isinstance(function(lazy), np.generic)
    assert type(function(lazy, 1)) is np.ndarray
    assert_close(function(lazy), function(values))
    assert_close(function(lazy, 1), function(values, 1))
    assert_close(function(lazy, axis=0, keepdims=True), function(values, axis=0, keepdims=True))

    out = np.empty_like(function(values, 0))
    assert function(lazy, 0, out=out) is out
    assert_close(out, function(values, 0))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sum", {"dtype": np.int8}),
        ("sum", {"dtype": np.float32, "axis": 0}),
        ("mean", {"dtype": np.float32}),
        ("sum", {"initial": 5}),
        ("sum", {"initial": 5, "axis": 1}),
        ("max", {"initial": 100, "axis": 0}),
        ("min", {"initial": -1}),
        ("sum", {"where": np.array([True, False, True, True])}),
        ("mean", {"where": np.arange(8)[:, None] % 2 == 0, "axis": 0}),
        ("var", {"where": np.arange(8)[:, None] % 2 == 0, "axis": 0}),
        ("all", {"where": np.arange(32).reshape(8, 4) > 0}),
        ("max", {"where": np.array([True, False, False, False]), "initial": 0}),
    ],
)
def test_numpys_rarer_arguments(name, options):
    values = np.arange(32).reshape(8, 4) * 3
    assert_close(getattr(lazily(values), name)(**options), getattr(values, name)(**options))


def test_floats_accumulate_in_float64():
    for dtype in [np.float16, BFLOAT16, np.float32]:
        ones = in_ram({"x": np.ones((70_001, 2), dtype)}, 10_000)["x"]
        assert_same_bits(ones.sum(axis=0), np.full(2, 70_001.0))


def test_a_large_mean_does_not_swamp_a_small_spread():
    values = 1e9 + noise(5000, dtype=np.float64)
    lazy = in_ram({"x": values}, 1000, chunks={"x": (100,)})["x"]
    assert lazy.var() == pytest.approx(values.var(), rel=1e-6)


def test_integer_sums_widen_and_wrap_as_numpys_do():
    assert_same_bits(lazily(np.full(9, 127, np.int8)).sum(), np.int64(9 * 127))
    huge = np.full(9, 2**62 + 1)
    assert_same_bits(lazily(huge).sum(), huge.sum())
    assert lazily(huge).mean() == pytest.approx(2.0**62)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_wrong_axis_raises_what_numpy_raises(name):
    values = noise(4, 3)
    method = getattr(lazily(values), name)
    for axis in [2, -3]:
        with pytest.raises(np.exceptions.AxisError):
            method(axis=axis)
    for axis in [(0, 0), 1.0, "rows"]:
        assert_like_numpy(lambda a=axis: method(axis=a), lambda a=axis: getattr(values, name)(axis=a))


@pytest.mark.parametrize("name", ["min", "max", "argmin", "argmax"])
def test_an_empty_reduction_raises(name):
    for shape, axis in [((0, 3), None), ((0, 3), 0), ((3, 0), 1)]:
        with pytest.raises(ValueError, match=r"empty|zero-size"):
            getattr(lazily(np.zeros(shape)), name)(axis=axis)


def assert_top_k(lazy, values, k, axis, largest):
    """NaN counts as the largest value, as it does for `np.sort` and `torch.topk`. Ties may go either way."""
    ranked = np.sort(widen(values), axis)
    expected = np.take(np.flip(ranked, axis) if largest else ranked, np.arange(k), axis)
    top, places = lazy.topk(k, axis=axis, largest=largest)
    assert_equal_values(top, expected.astype(values.dtype))
    assert places.dtype == np.int64
    assert_equal_values(np.take_along_axis(values, places, axis), top)
    assert np.all(np.diff(np.sort(places, axis), axis=axis) > 0)


@settings(max_examples=150)
@given(values=awkward_arrays([d for d in DTYPES if d.kind != "c"], min_side=1), data=st.data())
def test_topk_equals_sorting(values, data):
    axis = data.draw(st.integers(-values.ndim, values.ndim - 1))
    k = data.draw(st.integers(0, values.shape[axis]))
    assert_top_k(lazily(values), values, k, axis, data.draw(st.booleans()))


@pytest.mark.parametrize("axis", [0, -1])
def test_topk_across_blocks(many_blocks, axis):
    values, *lazy_arrays = many_blocks
    for lazy in lazy_arrays:
        assert_top_k(lazy, values, 5, axis, largest=True)
        assert_top_k(lazy, values, 5, axis, largest=False)


def test_topk_of_rows_larger_than_the_budget(path):
    values = noise(2, 400_000)
    assert_top_k(store(path, {"x": values}, view_gb=0.001)["x"], values, 4, -1, largest=True)


def test_topk_refuses_a_wrong_k_or_axis():
    lazy = lazily(noise(4, 3))
    for k in [4, -1]:
        with pytest.raises(ValueError, match="k"):
            lazy.topk(k)
    with pytest.raises(np.exceptions.AxisError):
        lazy.topk(1, axis=2)


def assert_same_histogram(actual, expected):
    assert_same_bits(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-6, atol=1e-6)


@settings(max_examples=150)
@given(
    values=awkward_arrays([*map(np.dtype, ["i1", "u1", "i4", "f4", "f8"]), BFLOAT16]),
    bins=st.sampled_from([1, 4, 7, [-2, 0, 0.5, 3], [-np.inf, 0, np.inf], 0, [1, 0]]),
    limits=st.sampled_from([None, (-2, 2), (0, 0), (0.5, 100), (2, 1)]),
)
def test_histogram_equals_numpys(values, bins, limits):
    reference = values.astype(np.float32) if values.dtype == BFLOAT16 else values
    assert_like_numpy(
        lambda: lazily(values).histogram(bins, range=limits),
        lambda: np.histogram(reference, bins, range=limits),
        assert_same_histogram,
    )


def test_histogram_of_every_layout(arrays):
    lazy, values = arrays
    assert_same_histogram(lazy.histogram(9), np.histogram(values.astype(np.float32), 9))


@pytest.mark.parametrize("function", [np.nanvar, np.nanstd, np.var, np.std])
@pytest.mark.parametrize(
    "values", [[[1, 2, np.nan], [np.nan] * 3, [1, 2, 4]], [[1, 2, 4]], [[1j, 2, np.nan]]]
)
def test_a_spread_without_degrees_of_freedom_is_numpys(function, values):
    lazy = lazily(np.array(values))
    for axis, ddof in itertools.product([None, 0, 1], [0, 1, 2, 2.5, 3, 9]):
        ours, theirs = (functools.partial(function, a, axis, ddof=ddof) for a in (lazy, np.array(values)))
        assert_like_numpy(ours, theirs, assert_close)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "argmin"])
def test_durations_reduce_as_numpys_do(name):
    values = np.array([4, 2, 9, 1, 9])
    assert getattr(lazily(values).astype("m8[s]"), name)() == getattr(values.astype("m8[s]"), name)()
