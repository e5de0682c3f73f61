"""What the kernel works out for float32 and narrower floats, NumPy alone does too. Both are right."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

from spillcache._base import kernel
from tests.lazy.caches import BFLOAT16, in_ram, noise, store
from tests.lazy.reduce.test_reductions import assert_top_k


@pytest.fixture(params=["as built", "without the kernel"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(kernel, "IN_USE", kernel.IN_USE and request.param == "as built")


@pytest.fixture(scope="module", params=[np.float32, BFLOAT16, np.float16], ids=lambda t: np.dtype(t).name)
def stored(request, tmp_path_factory):
    """A view of several tiles, written out of order, and its values. Their mean is far from zero."""
    values = (noise(3001, 3, 70) + 15).astype(request.param)
    order = np.random.default_rng(0).permutation(len(values))
    path = tmp_path_factory.mktemp("floats") / "cache"
    return store(path, {"x": values[order]}, 1000, index=order, view_gb=0.008), values.astype(np.float64)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 1), (0, 2)])
def test_sums_keep_the_precision_of_float64(stored, axis):
    x, values = stored[0]["x"], stored[1]
    for name in ["sum", "mean", "std"]:
        np.testing.assert_allclose(getattr(x, name)(axis), getattr(values, name)(axis), rtol=1e-12)
    np.testing.assert_allclose(
        x.logsumexp(axis, True)[:], np.logaddexp.reduce(values, axis, keepdims=True), 2e-7
    )
    for power in [2, 1, 3, -1, 0, np.inf, -np.inf] if axis in (0, 1, 2) else []:
        expected = np.linalg.norm(values, power, axis).astype(x.dtype)
        np.testing.assert_allclose(np.linalg.norm(x, power, axis), expected, rtol=np.finfo(x.dtype).eps)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_searches_find_what_sorting_does(stored, axis):
    x, values = stored[0]["x"], stored[1]
    for name in ["argmax", "argmin"]:
        np.testing.assert_array_equal(getattr(x, name)(axis), getattr(values, name)(axis))
    for k, largest in [(1, True), (3, False), (min(values.shape[axis], 40), True)]:
        assert_top_k(x, values.astype(x.dtype), k, axis, largest)


@pytest.mark.usefixtures("either_way")
def test_describe_counts_every_value(stored):
    found, values = stored[0].describe(progress=False)["x"], stored[1]
    assert (found.count, found.min, found.max) == (values.size, values.min(), values.max())
    assert (found.mean, found.std) == pytest.approx((values.mean(), values.std()), rel=1e-12)
    np.testing.assert_array_equal(found.histogram[0], np.histogram(values, found.histogram[1])[0])


@pytest.mark.usefixtures("either_way")
def test_logsumexp_over_tiles_of_masked_and_extreme_values(path):
    values = np.full((300_000, 5), -np.inf, np.float32)
    values[-1, 1:], values[0, 2:] = -1000, [1000, np.inf, np.nan]
    x = store(path, {"x": values}, 100_000, view_gb=0.008)["x"]
    np.testing.assert_array_equal(x.logsumexp(0)[:], [-np.inf, -1000, 1000, np.inf, np.nan])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_softmax_is_the_same_at_any_offset(dtype):
    x = in_ram(
        {"x": np.array([[0], [-1e9], [np.finfo(dtype).min], [np.finfo(dtype).max]], dtype).repeat(4, 1)}
    )["x"]
    np.testing.assert_array_equal(x.softmax()[:], np.full((4, 4), 0.25, dtype), strict=True)
    np.testing.assert_allclose(x.log_softmax()[:], -np.log(4), rtol=np.finfo(dtype).eps)


def test_a_softmax_over_the_rows_takes_two_passes(path, reads):
    values = noise(4000, 500)
    x = store(path, {"x": values}, 1000, view_gb=0.004)["x"]
    reads.clear()
    np.testing.assert_allclose(x.softmax(axis=0).sum(axis=0), 1, rtol=1e-6)
    assert reads.nbytes < 2.2 * values.nbytes


@pytest.mark.usefixtures("either_way")
def test_topk_refuses_more_than_the_samples_that_have_a_value():
    scores = in_ram({"x": np.arange(3)}).assign({"s": [np.float32(1), None, np.float32(2)]})["s"]
    assert scores.topk(2, axis=0)[1].tolist() == [2, 0]
    with pytest.raises(ValueError, match="k must be at most 2"):
        scores.topk(3, axis=0)


@pytest.mark.usefixtures("either_way")
def test_nearest_neighbours_are_exact_and_take_one_pass(path, reads):
    values, queries = noise(30_000, 32), noise(7, 32, seed=1)
    order = np.random.default_rng(0).permutation(len(values))
    x = store(path, {"x": values[order]}, 10_000, index=order, view_gb=0.008)["x"]
    reads.clear()
    scores, rows = (x @ queries.T).topk(10, axis=0)
    assert reads.nbytes < 1.1 * values.nbytes
    expected = values.astype(np.float64) @ queries.T
    np.testing.assert_array_equal(rows, np.argsort(-expected, axis=0)[:10])
    np.testing.assert_allclose(scores, np.take_along_axis(expected, rows, 0), rtol=1e-5)


def test_every_float16_widens_to_the_same_value():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 16)
    x = in_ram({"x": values}, len(values))["x"]
    for ours, theirs in [(x, values), (x.T, values.T), (x.lazy[:0], values[:0])]:
        np.testing.assert_array_equal(ours.astype(np.float32)[:], theirs.astype(np.float32), strict=True)


def test_products_leave_blas_as_many_threads_as_it_had():
    def counts():
        return [library["num_threads"] for library in threadpoolctl.threadpool_info()]

    x, matrix = in_ram({"x": noise(30_000, 70)}, 30_000)["x"], noise(70, 8)
    with threadpoolctl.threadpool_limits(3, "blas"), ThreadPoolExecutor(3) as callers:
        before = counts()
        assert len(set(callers.map(lambda _: (x @ matrix).max(), range(6)))) == 1
        assert counts() == before
