"""Particular calls: narrow floats, other libraries, ragged arrays, and what has to load."""

import collections

import dask.array
import ml_dtypes
import numpy as np
import pyarrow
import pytest
import xarray

import spillcache
from tests.lazy.caches import BFLOAT16, in_ram, noise, store
from tests.lazy.numpy.test_like_numpy import assert_close
from tests.support import assert_same_bits


@pytest.mark.parametrize(
    ("dtype", "value"), [(BFLOAT16, -3), (ml_dtypes.float8_e4m3fn, 0.5), (np.float16, 3)]
)
def test_narrow_floats_accumulate_widely(dtype, value):
    a = in_ram({"x": np.full((4000, 2), value, dtype)}, 1000)["x"].astype(dtype)
    for mean in [
        np.nanmean(a),
        np.average(a),
        *np.nanmean(a, axis=0),
        *np.average(a, 0, np.ones(4000, dtype)),
    ]:
        assert (mean, mean.dtype) == (value, dtype)
    assert np.nanstd(a) == 0
    assert float(np.linalg.norm(a)) == pytest.approx(abs(value) * 8000**0.5, rel=1e-3)
    for total in [np.cumsum(a, axis=0)[511], np.add.reduceat(a, [0, 512])[0], np.nansum(a.lazy[:512], 0)]:
        assert total.tolist() == [512 * value] * 2
    assert a.to_dask().mean().compute() == value
    assert a.to_dask().dtype == (np.float16 if dtype == np.float16 else np.float32)
    assert_same_bits(a.to_dask(dtype=dtype).compute(), a[:])


def test_other_libraries_get_what_an_ndarray_gives():
    values = noise(6, 4)
    a = in_ram({"x": values})["x"]
    assert_same_bits(np.maximum.reduce(a, dtype="f8"), np.maximum.reduce(values, dtype="f8"))
    assert_same_bits(np.logical_or.reduce(a, 1, dtype=bool), values.any(1))
    assert_same_bits(np.asarray(np.astype(a, "f8")), values.astype("f8"))
    ones = dask.array.ones((6, 4), chunks=2)
    for total in [ones + a, a + ones, np.add(ones, a), np.concatenate([ones + a, a])[:6]]:
        assert_same_bits(np.asarray(total), values + np.ones((6, 4)))
    ours, theirs = xarray.DataArray(a), xarray.DataArray(values)
    for step in [lambda x: x.T, lambda x: x[1:, 2], lambda x: x.mean("dim_0"), lambda x: x.astype("f8") * 2]:
        np.testing.assert_allclose(step(ours).values, step(theirs).values, rtol=1e-5)


def test_a_masked_array_keeps_its_own_rules():
    values, masked = noise(6), np.ma.masked_less(np.arange(6.0), 2)
    assert np.dot(in_ram({"x": values})["x"], masked) == np.dot(values, masked)


@pytest.mark.parametrize(
    "call",
    [
        "np.linalg.svd(a)",
        "np.flip(a)",
        "np.split(a, 2)",
        "np.sort(a)",
        "np.lexsort(a)",
        "np.trim_zeros(a.ravel())",
        "np.transpose(a)",
        "np.einsum('ij, ij->i', a, a)",
        "np.concatenate([a, a])",
        "np.unique(a, axis=0)",
        "np.unique(a)",
        "np.nonzero(a)",
        "np.histogram(a, 'auto')",
        "np.add.outer(a, 1)",
        "np.nanmean(a, ())",
        "np.take(a, range(200), 0)",
        "np.take_along_axis(a, np.zeros((200, 1), int), 0)",
        "np.cov(a)",
        "np.apply_along_axis(sum, 1, a)",
    ],
)
def test_what_exceeds_the_budget_warns_and_names_the_call(path, call):
    a = store(path, {"x": noise(200, 10)}, 200, view_gb=4e-6)["x"]
    with pytest.warns(spillcache.BudgetWarning, match=call.split("(")[0] + " takes") as caught:
        eval(call, {"np": np, "a": a})
    assert {warning.filename for warning in caught} == {"<string>"}


def test_a_selection_reads_only_what_it_needs(path, reads):
    values = noise(4000, 500)
    a = store(path, {"x": values}, 1000)["x"]
    reads.clear()
    assert_same_bits(np.take(a, [1, 2], axis=0), values[1:3])
    assert_same_bits(np.take(a, [7, 3999 * 500]), values.take([7, 3999 * 500]))
    assert reads.nbytes < values.nbytes / 5


def test_lanes_along_the_rows_are_read_a_budget_at_a_time(path, reads):
    values = noise(4000, 500)
    a = store(path, {"x": values}, 1000, view_gb=0.003)["x"]
    reads.clear()
    assert_same_bits(np.median(a, axis=0), np.median(values, axis=0))
    assert reads.nbytes < 3.2 * values.nbytes
    reads.clear()
    with pytest.warns(spillcache.BudgetWarning, match="the result of np.cumsum"):
        assert_same_bits(np.cumsum(a, axis=0), np.cumsum(values, axis=0))
    assert reads.nbytes < 1.1 * values.nbytes


def test_a_product_wider_than_a_tile(path):
    values = noise(300, 600)
    a = store(path, {"x": values}, 100, index=np.random.default_rng(0).permutation(300), view_gb=0.004)["x"]
    assert_close(np.cov(a.T), np.cov(values.T), 1e-12)
    for product in [a.T @ a, a.T @ a[:], a[:].T @ a]:
        assert_close(product, values.T @ values, 1e-3)


def test_a_large_mean_does_not_swamp_a_covariance():
    values = noise(500, 3, dtype=np.float64) + 1e9
    assert_close(np.cov(in_ram({"x": values}, 500)["x"], rowvar=False), np.cov(values.T), 1e-9)


@pytest.mark.parametrize("largest", [True, False])
def test_a_large_k_over_many_tiles(path, largest):
    values = noise(400_000, 2)
    values[:, 1].sort()
    values[::5, 0] = np.nan
    a = store(path, {"x": values}, 400_000, view_gb=0.008)["x"]
    best, rows = a.topk(100_000, axis=0, largest=largest)
    np.testing.assert_array_equal(best, np.sort(values, 0)[:: -1 if largest else 1][:100_000])
    np.testing.assert_array_equal(best, np.take_along_axis(values, rows, 0))


@pytest.fixture(scope="module", params=["small rows", "rows that go alone"])
def ragged(request, tmp_path_factory):
    lengths = [3, 1, 7, 3, 40_000 if "alone" in request.param else 4, 2]
    rows = [noise(length, 4, seed=seed) for seed, length in enumerate(lengths)]
    rows[2][1, 2] = np.nan
    return store(tmp_path_factory.mktemp("ragged") / "c", {"x": rows}, 4, view_gb=0.002)["x"], rows


@pytest.mark.parametrize(
    "call",
    [
        "np.nanmean(r, axis=1)",
        "np.nanstd(r, (1, 2))",
        "np.nanmax(r, -1)",
        "np.nanargmin(r, 1)",
        "np.linalg.norm(r, axis=-1)",
        "np.linalg.norm(r, 1, 1)",
        "np.count_nonzero(r>0, axis=1)",
        "np.prod(r, 2)",
        "np.median(r, 1)",
        "np.median(r, -1)",
        "np.nanquantile(r, 0.2, 1, keepdims=True)",
        "np.average(r, 1, abs(r))",
        "np.sort(r, 1)",
        "np.argsort(r)",
        "np.cumsum(r, 1)",
        "np.diff(r, 2, 1)",
        "np.flip(r, 1)",
        "np.take_along_axis(r, r.argmax(-1, keepdims=True), 2)",
        "np.dot(r, np.ones(4))",
        "np.isin(r, [0])",
        "np.ptp(r, 1)",
        "np.maximum.accumulate(r, 1)",
    ],
)
def test_within_ragged_rows_a_call_gives_what_it_does_for_each(ragged, call):
    r, rows = ragged
    for ours, row in zip(eval(call, {"np": np, "r": r}), rows, strict=True):
        assert_close(ours, eval(call, {"np": np, "r": row[None]})[0], 1e-3)


@pytest.mark.parametrize(
    "call",
    [
        "np.nanmean(r)",
        "np.nanvar(r, AXES)",
        "np.nanargmax(r)",
        "np.nanquantile(r, [0.1, 0.9])",
        "np.nanmedian(r, AXES)",
        "np.histogram(r, 4, (0, 1))",
        "np.histogram(r, 4, (0, 1), weights=r.astype(float))",
        "np.bincount((r>0).ravel())",
        "np.unique(r>0)",
        "np.sort(r, None)",
        "np.flatnonzero(r>2)",
        "np.array_equal(r, r)",
        "np.array_equal(r, r, True)",
        "np.array_equal(r, r[:2])",
        "np.allclose(r, r, equal_nan=True)",
    ],
)
def test_over_ragged_rows_a_call_gives_what_it_does_for_all_tokens(ragged, call):
    r, rows = ragged
    ours = eval(call.replace("r[", "r.lazy["), {"np": np, "r": r, "AXES": (0, 1)})
    assert_close(ours, eval(call, {"np": np, "r": np.concatenate(rows), "AXES": 0}), 1e-3)


def test_empty_and_missing_rows_have_no_median():
    r = in_ram({"x": np.arange(4)}).assign({"r": [[1.0, 5, 2], np.empty(0), None, [4.0]]})["r"]
    np.testing.assert_array_equal(
        np.quantile(r, [0, 0.5], axis=1), [[1, np.nan, np.nan, 4], [2, np.nan, np.nan, 4]]
    )
    np.testing.assert_array_equal(np.nanmean(r, axis=1), [8 / 3, np.nan, np.nan, 4])
    assert np.cumsum(r, axis=1).tolist() == [[1, 6, 8], [], None, [4]]
    assert not np.array_equal(r, r.lazy[:, 1:])


@pytest.mark.parametrize("call", [np.cov, np.nonzero, np.linalg.svd, lambda r: np.sort(r, 0), np.vstack])
def test_other_calls_on_a_ragged_array_name_the_ways_that_work(ragged, call):
    with pytest.raises(TypeError, match=r"padded.*joined.*map_rows"):
        call([ragged[0]] if call is np.vstack else ragged[0])


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.filterwarnings("ignore:the result of")
def test_lanes_longer_than_the_budget_give_the_same_bits(path, dtype):
    values = (9 * noise(400_000, 2)).astype(dtype)
    a = store(path, {"x": values}, 400_000, view_gb=0.001)["x"]
    for call in [np.cumsum, np.maximum.accumulate, lambda a: np.sort(a, 0), lambda a: np.quantile(a, 0.123)]:
        assert_same_bits(call(a), call(values))
    assert_same_bits(np.partition(a, 77, None)[77], np.sort(values, None)[77])


def test_array_equal_takes_whatever_numpy_does(path):
    rows = [np.ones(2), np.ones(3)]
    view = store(path, {"x": np.arange(2), "r": rows, "s": ["a", "b"]})
    assert np.array_equal(view["r"], rows)
    assert np.array_equal(view["s"], ["a", "b"])
    assert np.array_equal(view["x"], range(2))
    assert not any(np.array_equal(view["x"], other) for other in [None, "ab", ["a", "b"], [], view["r"], {}])
    assert np.take(view["s"], [1, 1]).tolist() == ["b", "b"]


def test_lanes_that_cut_across_a_large_row_do_not_read_it_for_each_tile(path, reads):
    values = noise(2, 1000, 1000)
    view = store(path, {"x": values, "r": [values[0], values[1, :3]]}, view_gb=0.004)
    for call, expected in [
        (lambda: np.median(view["x"], 1), np.median(values, 1)),
        (lambda: np.median(view["r"], 1)[0], np.median(values[0], 0)),
        (lambda: np.cumsum(view["r"], 1).max(), values[0].cumsum(0).max()),
    ]:
        reads.clear()
        assert_same_bits(call(), expected)
        assert reads.nbytes < 1.1 * values.nbytes


def test_in_asks_whether_any_element_is_equal():
    rows = [np.array([1, 2]), None, np.array([5, 6, 7])]
    view = in_ram({"x": np.array([[1, 2], [5, 6], [7, 7]]), "s": ["a", "bc", "d"]})
    view = view.assign({"r": rows, "maybe": ["a", None, "c"], "tags": [["a"], [], ["b", "c"]]})
    for name, present, absent in [
        ("x", [5, [5, 6], 2.0], [3, [6, 5], None, "a"]),
        ("r", [6, None], [3]),
        ("s", ["bc"], ["b", None, 1]),
        ("maybe", ["c", None], ["b"]),
        ("tags", [["b", "c"], []], ["b"]),
    ]:
        assert [value in view[name] for value in present + absent] == [True] * len(present) + [False] * len(
            absent
        )
    assert None not in view["r"].lazy[::2]


def test_a_ragged_array_has_no_truth_value_and_no_hash():
    r = in_ram({"x": [np.ones(2), np.ones(3)]})["x"]
    with pytest.raises(ValueError, match="ambiguous"):
        bool(r)
    with pytest.raises(TypeError, match="unhashable"):
        hash(r)


@pytest.mark.parametrize("order", ["C", "F", "A", "K", "f"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_ravel_and_reshape_take_numpys_orders(order, axes):
    values = noise(4, 3, 5)
    for step in [lambda x: x.transpose(axes), lambda x: x.transpose(axes) * 2]:
        lazy, expected = step(in_ram({"x": values})["x"]), step(values)
        for flat in [lazy.ravel(order), lazy.flatten(order), np.ravel(lazy, order)]:
            assert_same_bits(flat, expected.ravel(order))
        if order != "K":
            assert_same_bits(lazy.reshape(6, -1, order=order), expected.reshape(6, -1, order=order))


def test_functions_of_strings_stream(path):
    names = np.array([f"{number % 997:0100}" for number in range(30_000)], object)
    view = store(path, {"s": names.tolist(), "t": names[::-1].tolist()}, 10_000, view_gb=0.0005)
    s, some = view["s"], [names[5], "other", names[900]]
    np.testing.assert_array_equal(np.isin(s, some), np.isin(names, some))
    np.testing.assert_array_equal(np.isin(s, np.array(some), invert=True), ~np.isin(names, some))
    assert np.isin(some, s).tolist() == [True, False, True]
    assert np.array_equal(s, view["t"].lazy[::-1])
    assert np.array_equal(names, s)
    assert not np.array_equal(s, view["t"])
    for ours, numpys in zip(*(np.unique(each, return_counts=True) for each in (s, names)), strict=True):
        np.testing.assert_array_equal(ours, numpys)


def test_asking_for_the_shape_or_the_dtype_reads_nothing(path, reads):
    a = store(path, {"x": noise(200, 10)}, view_gb=1e-6)["x"]
    reads.clear()
    assert (np.shape(a), np.ndim(a), np.size(a, 1), np.iscomplexobj(a)) == ((200, 10), 2, 10, False)
    assert np.result_type(a, np.int8) == np.float32
    assert reads.nbytes == 0


def test_dlpack_cannot_promise_no_copy():
    values = noise(4, 3)
    a = in_ram({"x": values})["x"]
    assert_same_bits(np.from_dlpack(a), values)
    with pytest.raises(BufferError, match="without a copy"):
        a.__dlpack__(copy=False)


@pytest.mark.parametrize("shape", [(3, 0), (3, 2, 0), (3, 0, 2), (0, 2)])
def test_arrow_takes_an_axis_of_no_length(shape):
    values = np.ones(shape)
    assert pyarrow.array(in_ram({"x": values})["x"]).to_pylist() == values.tolist()


@pytest.mark.parametrize(
    "call",
    [
        lambda a: a + [a, a],  # noqa: RUF005
        lambda a: np.where(a > 0, [a, -a], 0),
        lambda a: np.array_equal(a.reshape(1, -1), [a]),
        lambda a: np.concatenate(collections.UserList([a, a])),
        lambda a: np.stack(collections.deque([a, a])),
        lambda a: np.block([[a], [a]]),
    ],
)
def test_lazy_arrays_may_come_inside_any_sequence(call):
    values = noise(5)
    assert_same_bits(call(in_ram({"x": values})["x"]), call(values))
