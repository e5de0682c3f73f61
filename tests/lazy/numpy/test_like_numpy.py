"""NumPy's functions give for a lazy array what they give for an ndarray: values, types and errors."""

from functools import partial

import numpy as np
import pytest

import spillcache
from tests.lazy.caches import BFLOAT16, append_all, assert_like_numpy, noise, store, widen

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore:the result of", "ignore:.*passes over the data"
)

# `a` has three axes, `b` is another like it, `axis` is one of them or out of range, `axes` may also be `None`
# or several, and `keep` is a boolean. None of these may load.
CALLS = """
np.nansum(a, axes, keepdims=keep)
np.nansum(a, axis=axes, initial=3, where=b > 0)
np.nanprod(a, axes)
np.prod(a, axes, keepdims=keep, initial=2)
np.nanmean(a, axes, None, None, keep)
np.nanmean(a=a, axis=axes, where=b > 0)
np.nanstd(a, axes, ddof=1)
np.nanvar(a, axes, keepdims=keep)
np.nanmin(a, axes, keepdims=keep)
np.nanmax(a, axis=axes, initial=1)
np.nanargmax(a, axis, keepdims=keep)
np.nanargmin(a)
np.ptp(a, axes)
np.count_nonzero(a, axes, keepdims=keep)
np.average(a, axes, returned=keep)
np.average(a, axes, abs(b) + 1, keep, keepdims=keep)
np.average(a, 1, np.arange(5), True)
np.average(a, 1, np.zeros(5))
np.linalg.norm(a)
np.linalg.norm(a, axis=axes, keepdims=keep)
np.linalg.norm(a, rng.choice([0, 1, 3, -1, np.inf, -np.inf]), axis)
np.linalg.norm(a, 1, (1, 2), keep)
np.linalg.vector_norm(a, axis=axes)
np.maximum.reduce(a, axes, dtype="f8")
np.logical_xor.reduce(a, axes)
np.subtract.reduce(a, axis, keepdims=keep)
np.maximum.accumulate(a, axis)
np.add.reduceat(a, [0, 1, 1, 3], axis)
np.maximum.reduceat(a, [2, 0, 3], axis=axis)
np.add.reduceat(a, [1, 99])
np.median(a, axes, keepdims=keep)
np.nanmedian(a, axes, overwrite_input=True)
np.quantile(a, 0.3, axes, keepdims=keep)
np.quantile(a, q=[[0, 0.4], [0.5, 1]], axis=axes, method="higher", keepdims=keep)
np.nanpercentile(a, [10, 75], axes)
np.percentile(a, 101, axes)
np.sort(a, axis)
np.sort(a, axis=None)
np.argsort(a, axis, kind="stable")
np.partition(a, 2, axis).take(2, axis)
np.partition(a, 99, axis)
np.cumsum(a, axis)
np.nancumsum(a)
np.diff(a, 2, axis)
np.diff(a, axis=axis, prepend=b, append=0)
np.roll(a, 2, axis)
np.repeat(a, 2, axis)
np.delete(a, [0, 2], axis)
np.trapezoid(a, axis=axis)
np.gradient(a, axis=axis)
np.fft.rfft(a, axis=axis)
np.take(a, [[3, -1], [0, 0]], axis)
np.take(a, 77)
np.take(a, [1, 9], axis=axis, mode=rng.choice(["raise", "wrap", "clip"]))
np.compress([False, True, True], a, axis)
np.take_along_axis(a, np.argsort(b, axis, kind="stable").take([1, 0], axis), axis)
np.take_along_axis(a, (b > 0).astype(int), axis=axis)
np.flip(a, axes)
np.concatenate([a, b, np.ones(a.shape, "f4")], axis)
np.concatenate((a, b), axis=None, dtype="f8")
np.concatenate([a, np.ones((2, 2, 2))], axis)
np.stack([a, b], axis=axis)
np.vstack([a, b]), np.hstack([a, b]), np.dstack([a, b]), np.column_stack([a.ravel(), b.ravel()])
np.unique(a, return_counts=keep, return_inverse=True)
np.unique(a)
np.bincount((a > 0).ravel() * 3, b.ravel().astype("f4") if keep else None, 2)
np.bincount((a > 0).ravel() * -1)
np.histogram(a.astype("f4"), 4)
np.histogram(a.astype("f8"), 1000, (-1, 2), keep, abs(b).astype("f8"))
np.histogram(a.astype("f4"), bins=[-1, 0, 0.5, 2], density=keep)
np.nonzero(a > 1), np.flatnonzero(a), np.argwhere(a > 1), np.where(a > 1)
np.array_equal(a, a, keep), np.array_equal(a, b), np.array_equal(a, np.ones(3)), np.array_equal(a, 1)
np.allclose(a, a, equal_nan=keep), np.allclose(a, b, atol=9), np.allclose(1, a)
np.isin(a, [1, 2]), np.digitize(a.astype("f4"), [0, 1]), np.searchsorted([0, 1], a.astype("f4"))
np.clip(a, 0, a_max=b)[:], np.isclose(a, b=b)[:], np.around(a.astype("f4"), 1)
np.cov(a.reshape(-1, 4), rowvar=False, bias=keep)
np.cov(a.reshape(-1, 4).T, b.ravel().reshape(-1, 4).T, ddof=2)
np.corrcoef(a.ravel(), b.ravel())
a @ b.swapaxes(1, 2), np.ones(5) @ a, np.ones((2, 1, 3, 5)) @ a
a @ b
a.reshape(-1, 4).T @ b.reshape(-1, 4), np.ones((3, 4)) @ a.reshape(-1, 4).T
np.dot(a, np.ones((4, 2))), np.dot(a.ravel(), b.ravel()), np.vdot(a, b), np.inner(a, np.ones((2, 4)))
np.vecdot(a, b)
np.nanmean(a, 1, out=np.empty((len(a), 4)))
""".strip().splitlines()


def assert_close(actual, expected, tolerance=1e-4):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs, tolerance)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(widen(actual), widen(expected), rtol=tolerance, atol=tolerance)


def run(call, a, b, seed):
    rng = np.random.default_rng(seed)
    axis = [0, 1, -1, int(rng.integers(-3, 4))][seed % 4]
    axes = [axis, None, (0, 2), (2, 1), axis][rng.integers(5)]
    names = {"np": np, "a": a, "b": b, "axis": axis, "axes": axes, "keep": bool(rng.integers(2)), "rng": rng}
    return eval(call, names)


def check(lazy, values, compare, rounds):
    for number, call in enumerate(CALLS):
        for seed in range(rounds * number, rounds * number + (rounds if "ax" in call else 1)):
            copies = [each.copy() for each in values]
            try:
                assert_like_numpy(partial(run, call, *lazy, seed), partial(run, call, *copies, seed), compare)
            except BaseException as error:
                error.add_note(f"{call} with seed {seed}")
                raise


def written(path, kind):
    """Two lazy arrays and their values."""
    a, b = (2 * noise(40, 5, 4, seed=seed) for seed in (1, 2))
    if kind == "NaN, an index":
        a[a > 3], a[7, 2] = np.nan, np.nan
        order = np.random.default_rng(0).permutation(40)
        view = store(path, {"a": a[order], "b": b[order]}, index=order, chunks={"a": (3, 2, 4)}, view_gb=1e-7)
    elif kind == "integers, ranks":
        a, b = a.astype(np.int16), b.astype(np.int8)
        for rank in range(2):
            with spillcache.SpillCache(path, rank=rank, world_size=2) as cache:
                append_all(cache, {"a": a[rank::2], "b": b[rank::2]}, index=np.arange(rank, 40, 2))
        view = spillcache.open(path, budget_gb=1e-7)
    else:
        a = a.astype(BFLOAT16) if kind == "bfloat16" else a.astype(np.float64)
        rows = np.random.default_rng(0).integers(40, size=33)
        view, a, b = store(path, {"a": a, "b": b}, view_gb=1e-7).take(rows), a[rows], b[rows]
    return (view["a"], view["b"]), (a, b)


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a few hundred values are many tiles, strips and passes."""
    monkeypatch.setattr("spillcache._lazy.passes.tiling.LEAST_TILE_NBYTES", 2500)


@pytest.mark.parametrize("kind", ["NaN, an index", "integers, ranks", "float64, take"])
def test_each_call_gives_what_numpy_does(path, kind, small_tiles):
    lazy, values = written(path, kind)
    check(lazy, values, assert_close, 4)


def test_bfloat16_gives_what_float64_would(path, small_tiles):
    lazy, (a, b) = written(path, "bfloat16")

    def assert_near(actual, expected):
        for pair in zip(*(r if isinstance(r, tuple) else [r] for r in (actual, expected)), strict=True):
            ours, theirs = (np.asarray(each).astype(np.complex128) for each in pair)
            np.testing.assert_allclose(ours, theirs, rtol=2**-7, atol=1e-5, strict=True)

    check(lazy, (a.astype(np.float64), b), assert_near, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8, np.float16])
def test_quantiles_of_more_values_than_fit_are_exact(path, dtype, small_tiles):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal((701, 3)) * [1, 40, 1e4]).astype(np.int64 if dtype == np.uint8 else dtype)
    values = values.astype(dtype)
    values[::3, 0] = values[0, 0]
    if values.dtype.kind == "f":
        values[5:9, 1], values[:2, 2] = np.nan, [-0.0, 0.0]
    lazy = store(path, {"x": values}, 300, view_gb=1e-7)["x"]
    exact = values.astype(np.float64) if values.dtype.kind == "f" else values
    q = [0, 0.001, 0.25, 0.5, 0.777, 1]
    for method in ["lower", "higher", "nearest", "inverted_cdf"]:
        np.testing.assert_array_equal(
            np.nanquantile(lazy, q, 0, method=method), np.nanquantile(exact, q, 0, method=method)
        )
    methods = "midpoint hazen weibull median_unbiased normal_unbiased averaged_inverted_cdf"
    for method in ["linear", "interpolated_inverted_cdf", *methods.split()][
        :: 1 if dtype == np.float64 else 9
    ]:
        for function, axis in [(np.quantile, 0), (np.nanquantile, None)]:
            expected = function(exact.astype(np.float64), q, axis, method=method)
            np.testing.assert_allclose(function(lazy, q, axis, method=method), expected, rtol=1e-12)
    assert_close(np.median(lazy, 0), np.median(values, 0), 1e-3 * (dtype == np.float16))


def test_quantiles_of_infinities_and_of_nothing_but_nan(path, small_tiles):
    values = np.tile([np.inf, -np.inf, np.nan], (1000, 1))
    lazy = store(path, {"x": values}, 500, view_gb=1e-7)["x"]
    with pytest.warns(RuntimeWarning, match="All-NaN"):
        np.testing.assert_array_equal(np.nanmedian(lazy, 0), values[0])


@pytest.mark.parametrize("shape", [(0, 5, 4), (3, 5, 0)])
def test_arrays_with_no_values(path, shape):
    values = np.ones(shape, np.float32)
    lazy = store(path, {"x": np.ones((3, 5, 4), np.float32)})["x"].lazy[: shape[0], :, : shape[2]]
    check((lazy, lazy), (values, values), assert_close, 4)
