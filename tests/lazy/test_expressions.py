"""Operators, ufuncs, `astype` and `map` are lazy, and give what NumPy gives."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spillcache import LazyArray
from tests.lazy.caches import BFLOAT16, assert_equal_values, assert_like_numpy, in_ram, noise, store
from tests.support import assert_same_bits

DTYPES = [*map(np.dtype, ["?", "i1", "u1", "i8", "f2", "f4", "f8", "c8"]), BFLOAT16]
SHAPES = [(9, 4), (9, 1), (0, 4)]
OPERATORS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
    "lt",
    "le",
    "eq",
    "ne",
    "gt",
    "ge",
]
BINARY = [*(getattr(operator, name) for name in OPERATORS), np.maximum, np.logical_and, np.logaddexp]
UNARY = [operator.neg, operator.pos, operator.invert, abs, np.sqrt, np.exp, np.isnan, np.sign, np.square]


def awkward(dtype, shape):
    if dtype.kind in "iu":
        pool = [np.iinfo(dtype).max, 0, 1, 2, 7, np.iinfo(dtype).min]
    else:
        pool = [0, 1] if dtype.kind == "b" else [np.nan, np.inf, -0.0, 1, -2.5, 60_000]
    return np.random.default_rng(shape).choice(np.array(pool, dtype), shape)


@pytest.fixture(scope="module")
def operands(tmp_path_factory):
    """For each dtype and shape, a lazy array and its values. Their chunks do not line up."""
    pairs = {}
    for shape in SHAPES:
        data = {dtype.name: awkward(dtype, shape) for dtype in DTYPES}
        chunks = {name: (2 + i % 3, 1 + i % shape[1]) for i, name in enumerate(data)}
        view = store(tmp_path_factory.mktemp("operands") / "preds.zarr", data, 4, chunks=chunks)
        pairs |= {(dtype, shape): (view[dtype.name].astype(dtype), data[dtype.name]) for dtype in DTYPES}
    return pairs


def evaluate(lazy):
    assert isinstance(lazy, LazyArray)
    values = np.asarray(lazy)
    assert (lazy.shape, lazy.dtype) == (values.shape, values.dtype)
    return values


def assert_same_values(actual, expected):
    """NumPy's vectorised loops may round the last bit differently from its scalar ones."""
    if expected.dtype.kind not in "fc":
        return assert_equal_values(actual, expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return np.testing.assert_allclose(actual, expected, rtol=4 * float(np.finfo(expected.dtype).eps))


keys = st.tuples(st.sampled_from(DTYPES), st.sampled_from(SHAPES))
scalars = st.sampled_from([2, -1, 300, 0.5, True, 1j, np.float64(2), np.int8(3), np.array(2.0), [1, 2, 3, 4]])
ndarrays = st.builds(
    awkward, st.sampled_from(DTYPES), st.sampled_from([(4,), (1, 4), (9, 1), (9, 4), (1,), (3,), (8, 4)])
)


@settings(max_examples=300)
@given(function=st.sampled_from(BINARY), left=keys, right=keys)
def test_two_lazy_operands(operands, function, left, right):
    (a, a_values), (b, b_values) = operands[left], operands[right]
    assert_like_numpy(
        lambda: evaluate(function(a, b)), lambda: function(a_values, b_values), assert_same_values
    )


@settings(max_examples=400)
@given(function=st.sampled_from(BINARY), key=keys, other=scalars | ndarrays, reflected=st.booleans())
def test_a_lazy_and_a_plain_operand(operands, function, key, other, reflected):
    def apply(array):
        return function(other, array) if reflected else function(array, other)

    lazy, values = operands[key]
    assert_like_numpy(lambda: evaluate(apply(lazy)), lambda: apply(values), assert_same_values)


@pytest.mark.parametrize("function", UNARY, ids=lambda function: function.__name__)
def test_unary_operators_and_ufuncs(operands, function):
    for lazy, values in operands.values():
        assert_like_numpy(
            lambda a=lazy: evaluate(function(a)), lambda a=values: function(a), assert_same_values
        )


@pytest.mark.parametrize("target", DTYPES, ids=str)
def test_astype(target):
    for source in [dtype for dtype in DTYPES if dtype.kind != "c"]:
        values = np.abs(noise(9, 4) * 30).astype(source)
        assert_same_bits(evaluate(in_ram({"x": values})["x"].astype(target)), values.astype(target))


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    data = {"logits": noise(50, 6), "label": np.arange(50) % 6, "square": noise(50, 50)}
    path = tmp_path_factory.mktemp("scores") / "preds.zarr"
    return store(path, data, chunks={"logits": (8, 4), "label": (5,), "square": (7, 50)}), data


@pytest.mark.parametrize(
    "analysis",
    [
        lambda d: (d["logits"].argmax(axis=1) == d["label"]).mean(),
        lambda d: (d["label"] != d["logits"].argmax(axis=1)).sum(),
        lambda d: np.exp(d["logits"] - d["logits"].max(axis=1, keepdims=True)).sum(axis=1),
        lambda d: ((d["logits"] - d["logits"].mean(axis=0)) / d["logits"].std(axis=0))[::-7, 2],
        lambda d: ((d["label"] > 1) & ~(d["label"] == 4))[:],
        lambda d: (d["square"] + d["label"])[:],  # one axis lines up with the last, not with the rows
        lambda d: (d["square"] * np.arange(50))[3:40],
        lambda d: (d["logits"] + np.ones((2, 1, 1)))[:],
        lambda d: np.add(d["label"], 1, dtype=np.float32)[:],
        lambda d: divmod(d["label"], 4)[1][:],
        lambda d: np.modf(d["logits"])[0][:],
        lambda d: np.add.reduce(d["label"]),
        lambda d: np.asarray(np.where(d["logits"] > 0, d["logits"], 0)),
        lambda d: np.asarray(np.clip(d["logits"], -1, 1)),
        lambda d: np.asarray(d["logits"] @ np.ones((6, 2))),
        lambda d: np.median(d["logits"], axis=0),
        lambda d: np.concatenate([d["label"], d["label"]]),
        lambda d: np.bincount(d["label"]),
        lambda d: np.unique(d["label"]),
        lambda d: np.argsort(d["logits"], axis=0),
        lambda d: np.nanmax(d["logits"]),
        lambda d: np.histogram(d["logits"], 5)[0],
    ],
)
def test_code_written_for_arrays_runs_unchanged(scores, analysis):
    view, data = scores
    actual, expected = analysis(view), analysis(data)
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_shapes_that_do_not_broadcast_raise_before_anything_is_read(scores):
    view, _ = scores
    for other in [view["label"], view["square"], np.ones(5), np.ones((49, 6)), view.take(slice(9))["logits"]]:
        with pytest.raises(ValueError, match="broadcast"):
            view["logits"] + other


def test_a_lazy_array_has_no_truth_value(scores):
    view, _ = scores
    for lazy in [view["label"], view["label"] == 1, view.take([0])["label"]]:
        with pytest.raises((TypeError, ValueError), match=r"any|all"):
            bool(lazy)


def test_a_lazy_array_is_never_an_output(scores):
    view, data = scores
    with pytest.raises((TypeError, ValueError)):
        np.add(data["label"], 1, out=view["label"])
    assert_same_bits(view["label"], data["label"])


def test_adding_a_lazy_array_into_an_ndarray(scores):
    view, data = scores
    total = np.ones((50, 6), np.float32)
    total += view["logits"]
    assert_same_bits(total, 1 + data["logits"])


def test_numpys_error_state_reaches_the_threads_that_compute(path):
    lazy = store(path, {"x": np.zeros((2000, 500), np.float32)}, 500, view_gb=0.002)["x"]
    with np.errstate(divide="ignore"):
        assert (1 / lazy).min() == np.inf
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        (1 / lazy).min()


def test_building_an_expression_does_not_warn_about_values_it_has_not_seen():
    lazy = in_ram({"x": np.full((4, 2), 2.0)})["x"]
    assert (np.log(lazy - 1) + 1 / lazy).sum() == 4


def test_a_long_chain_of_shared_terms_is_evaluated_once_each():
    total = in_ram({"x": np.ones(5)})["x"]
    for _ in range(60):
        total = total + total
    assert total.sum() == 5 * 2.0**60


def nll(logits, label):
    return np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(label)), label]


def test_map_gets_matching_rows_of_several_fields(scores):
    view, data = scores
    expected = nll(data["logits"], data["label"])
    loss = view["logits"].map(nll, view["label"])
    assert_same_bits(evaluate(loss), expected)
    assert_same_bits(loss[[40, 2, 2]], expected[[40, 2, 2]])
    assert loss.mean() == pytest.approx(expected.mean())
    assert_same_bits(view["logits"].map(nll, data["label"])[9:], expected[9:])


def test_map_may_change_the_dtype_and_the_other_axes(scores):
    view, data = scores
    one_hot = view["label"].map(lambda label: np.eye(6, dtype=bool)[label])
    assert_same_bits(evaluate(one_hot), np.eye(6, dtype=bool)[data["label"]])
    picked = (view["logits"] * one_hot).map(lambda block: block.sum(axis=1))
    assert_same_bits(picked[:], data["logits"][np.arange(50), data["label"]])


def test_map_sees_whole_rows_even_when_they_exceed_the_budget(path):
    values = noise(3, 400_000)
    lazy = store(path, {"x": values}, view_gb=0.001)["x"]
    assert_same_bits(lazy.map(lambda block: block[:, ::-1])[:, :5], values[:, ::-1][:, :5])


def test_map_of_no_rows_has_the_shape_that_the_function_gives():
    lazy = in_ram({"x": noise(0, 6)})["x"].map(lambda block: block[:, :2] > 0)
    assert_same_bits(evaluate(lazy), np.zeros((0, 2), bool))


def test_a_function_that_works_in_place_cannot_change_the_cache():
    def centre(block):
        block -= block.max(axis=1, keepdims=True)
        return block

    values = noise(20, 3)
    lazy = in_ram({"x": values})["x"]
    assert_same_bits((lazy.map(centre) + lazy)[:], centre(values.copy()) + values)
    assert_same_bits(lazy[:], values)


@pytest.mark.parametrize("function", [np.sum, lambda block: block[:1], lambda block: block.sum(axis=0)])
def test_map_refuses_a_function_that_changes_the_row_count(scores, function):
    with pytest.raises(ValueError, match="row"):
        scores[0]["logits"].map(function)[:]


def test_map_refuses_a_function_whose_result_changes_shape_or_dtype(scores):
    label = scores[0]["label"]
    with pytest.raises(ValueError, match="shape"):
        label.map(lambda block: np.ones((len(block), block.max() + 1)))[:]
    with pytest.raises((TypeError, ValueError), match=r"dtype|float64"):
        label.map(lambda block: block / 2 if block.any() else block)[:]


def test_map_refuses_fields_of_another_length(scores):
    view, _ = scores
    with pytest.raises(ValueError, match="50"):
        view["logits"].map(nll, view.take(slice(9))["label"])


def test_an_error_in_the_function_reaches_the_caller_and_the_view_lives_on(scores):
    def refuse_fives(label):
        if (label == 5).any():
            raise LookupError("a five")
        return label

    view, data = scores
    with pytest.raises(LookupError, match="a five"):
        view["label"].map(refuse_fives).sum()
    assert view["label"].sum() == data["label"].sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.where(x > 0, x, 0),
        lambda x: np.clip(x, -1, None),
        lambda x: np.round(x, decimals=1),
        np.nan_to_num,
    ],
)
def test_elementwise_functions_that_are_not_ufuncs_are_lazy_too(function):
    x = noise(9, 4)
    lazy = function(in_ram({"x": x})["x"])
    assert isinstance(lazy, LazyArray)
    assert_same_bits(lazy, function(x))


def test_strings_cast_to_str_stay_whole():
    ids = ["0", "37", "a longer one"]
    assert in_ram({"id": ids})["id"].astype(str)[:].tolist() == ids


def test_map_takes_an_ndarray_of_several_axes():
    x = noise(9, 4)
    assert_same_bits(in_ram({"x": x})["x"].map(np.add, x), x + x)


def test_what_only_an_ndarray_has_says_to_load_first():
    with pytest.raises(AttributeError, match=r"a\[:\]\.repeat"):
        in_ram({"x": noise(9, 4)})["x"].repeat(2)


def test_a_function_asked_to_work_in_place_leaves_the_other_operands_alone():
    x = in_ram({"x": np.array([1.0, np.nan])})["x"]
    assert ((np.nan_to_num(x, copy=False) > 9) | np.isnan(x))[:].tolist() == [False, True]
