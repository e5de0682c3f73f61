"""Random chains of lazy operations give what NumPy gives, or on ragged fields what a loop over rows does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spillcache
from spillcache import LazyArray, RaggedArray
from tests.lazy.caches import BFLOAT16, append_all, pad

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::spillcache.BudgetWarning")

COUNT = 12
slices = st.builds(
    slice, *[st.none() | st.integers(-4, 4)] * 2, st.sampled_from([None, None, None, 2, -1, -2])
)


def small_numbers(*shape, dtype=np.float32, seed=0):
    """Quarters, which every dtype here holds, with a few NaNs."""
    values = np.random.default_rng(seed).integers(-8, 8, shape) / 4
    values[values == -2] = np.nan if seed % 3 == 0 else 0
    return values.astype(dtype)


def write_shuffled(path, data, ranks=2):
    """Rows in a random order, over several ranks, with a repeat."""
    order = np.random.default_rng(0).permutation(COUNT)
    for rank in range(ranks):
        index = np.append(order[rank::ranks], order[0])
        fields = {key: spillcache.Field(optional=True) for key in data if key == "optional"}
        with spillcache.SpillCache(path, rank=rank, world_size=ranks, fields=fields) as cache:
            picked = {
                key: [rows[i] for i in index] if isinstance(rows, list) else rows[index]
                for key, rows in data.items()
            }
            append_all(cache, picked, 4, index)
    return spillcache.open(path)


@pytest.fixture(params=[False, True], ids=["whole", "in tiny tiles"], scope="module")
def _tiles(request):
    """Tiles of a few values take these small arrays down the paths of rows that exceed the budget."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param:
            patch.setattr("spillcache._lazy.passes.tiling.LEAST_TILE_NBYTES", 600)
            patch.setattr("spillcache._lazy.reduce.reductions._MAX_STRIPS", 2)
        yield 1e-6 if request.param else 0.25


def assert_close(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=2e-4, atol=2e-4)


def log_softmax(x, axis):
    x = x.astype(float)
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def draw_step(draw, shape):
    """An operation that keeps the rows, for lazy arrays and for NumPy. `None` is an axis that varies."""
    ndim = len(shape)
    kinds = ["scalar", "self", "new axis", "stack"] + ["slice", "reduce", "softmax", "centre"] * (ndim > 1)
    kinds += ["matmul", "trailing", "position", "topk"] * bool(ndim > 1 and shape[-1])
    kind = draw(st.sampled_from(kinds[:2] + kinds[4:] if ndim > 3 else kinds))
    axis = draw(st.integers(1, max(ndim - 1, 1)))
    if kind in ("scalar", "self", "trailing", "matmul"):
        function = {
            "scalar": lambda x: abs(x - 1) * 2,
            "self": lambda x: np.where(x > 0, x, -x / 2),
            "trailing": lambda x: x + np.arange(shape[-1]),
            "matmul": lambda x: x @ small_numbers(shape[-1], 2, seed=1),
        }[kind]
        return function, function
    if kind in ("slice", "new axis", "position"):
        item = {"slice": draw(slices), "new axis": None, "position": -1}[kind]
        key = (..., item) if kind == "position" else (*[slice(None)] * axis, item)
        return lambda x: x.lazy[key], lambda x: x[key]
    if kind == "stack":
        return lambda x: spillcache.stack([x, -x], axis), lambda x: np.stack([x, -x], axis)
    if kind == "topk":
        return lambda x: x.lazy.topk(1)[0], lambda x: x.max(-1, keepdims=True)
    if kind == "softmax":
        return lambda x: x.log_softmax(axis), lambda x: log_softmax(x, axis)
    if kind == "centre":
        return (
            lambda x: x - x.lazy.mean(axis, keepdims=True),
            lambda x: x - x.astype(float).mean(axis, keepdims=True),
        )
    name = draw(st.sampled_from(["sum", "mean", "var", "max"]))
    options = {"keepdims": draw(st.booleans())} | ({"initial": -9} if name == "max" else {})
    axes = tuple(draw(st.sets(st.integers(1, ndim - 1), min_size=1)))
    return lambda x: getattr(x.lazy, name)(axes, **options), lambda x: getattr(x.astype(float), name)(
        axes, **options
    )


DENSE = {
    "cube": small_numbers(COUNT, 4, 6),
    "matrix": small_numbers(COUNT, 8, dtype=BFLOAT16, seed=1),
    "images": small_numbers(COUNT, 2, 3, 4, seed=2),
}


def draw_dense_step(draw, values):
    """An operation that may also change the rows."""
    ndim, count = values.ndim, len(values)
    kind = draw(st.sampled_from(["rows", "transpose", "reshape", "concatenate", "map", *["keeping"] * 4]))
    if kind == "keeping" or not values.size:
        return draw_step(draw, values.shape)
    if kind == "rows":
        rows = draw(
            slices | st.lists(st.integers(-count, count - 1), max_size=9) | st.just(np.arange(count) % 3 > 0)
        )
        return lambda x: x.lazy[rows], lambda x: x[rows]
    if kind == "concatenate":
        axis = draw(st.integers(0, ndim - 1))
        return (lambda x: spillcache.concatenate([x, x * 2], axis)), lambda x: np.concatenate(
            [x, x * 2], axis
        )
    if kind == "map":
        return lambda x: x.map(np.negative, block_rows=5), np.negative
    if kind == "transpose":
        axes = draw(st.permutations(range(ndim)))
        return (lambda x: x.transpose(axes),) * 2
    shapes = [(-1,), (count, -1), (-1, values.shape[-1]), (1, -1)] + [(-1, 2, *values.shape[1:])] * (
        count % 2 == 0
    )
    shape = draw(st.sampled_from(shapes))
    return (lambda x: x.reshape(shape),) * 2


@pytest.fixture(scope="module")
def dense(tmp_path_factory, _tiles):
    path = tmp_path_factory.mktemp("dense") / "preds.zarr"
    write_shuffled(path, DENSE)
    return spillcache.open(path, budget_gb=_tiles)


@pytest.mark.filterwarnings("ignore:these rows")
@settings(max_examples=30)
@given(data=st.data())
def test_dense_chains(dense, data):
    name, rows = (
        data.draw(st.sampled_from(list(DENSE))),
        data.draw(st.sampled_from([np.s_[:], np.s_[::-2], [7, 2, 2, 9]])),
    )
    lazy, values = dense.take(rows)[name].astype(np.float32), DENSE[name][rows].astype(np.float32)
    for _ in range(data.draw(st.integers(1, 4))):
        ours, numpys = draw_dense_step(data.draw, values)
        lazy, values = ours(lazy), numpys(values)
        assert isinstance(lazy, LazyArray)
        assert lazy.shape == values.shape
    assert_close(lazy[:], values)
    key = tuple(data.draw(slices) for _ in values.shape)
    assert_close(lazy[key], values[key])
    axis = data.draw(st.none() | st.integers(0, values.ndim - 1))
    assert_close(lazy.sum(axis), values.sum(axis, float))
    if len(values):
        assert_close(np.concatenate(list(lazy.iter_batches(5))), values)


LENGTHS = [3, 0, 7, 1, 1, 30, 0, 2, 6, 4, 0, 3]
RAGGED = {
    "scores": [small_numbers(n, seed=i) for i, n in enumerate(LENGTHS)],
    "tokens": [small_numbers(n, 3, dtype=BFLOAT16, seed=i) for i, n in enumerate(LENGTHS)],
    "images": [small_numbers(2, n % 5 + 1, n + 1, seed=i) for i, n in enumerate(LENGTHS)],
    "optional": [None if i % 4 == 1 else small_numbers(n, 2, seed=i) for i, n in enumerate(LENGTHS[::-1])],
}
VARYING = {"scores": (None,), "tokens": (None, 3), "images": (2, None, None), "optional": (None, 2)}


@pytest.fixture(scope="module")
def ragged(tmp_path_factory, _tiles):
    path = tmp_path_factory.mktemp("ragged") / "preds.zarr"
    write_shuffled(path, RAGGED)
    return spillcache.open(path, budget_gb=_tiles)


def shape_in_repr(lazy):
    inner = repr(lazy).partition("(")[2].partition(")")[0]
    return tuple(None if n.strip() == "?" else int(n) for n in inner.split(",") if n.strip())


@settings(max_examples=30)
@given(data=st.data())
def test_ragged_chains(ragged, data):
    name, taken = (
        data.draw(st.sampled_from(list(RAGGED))),
        data.draw(st.sampled_from([np.s_[:], np.s_[::-2], [5, 1, 2, 5]])),
    )
    lazy = ragged.take(taken)[name]
    assert shape_in_repr(lazy)[1:] == VARYING[name]
    lazy, rows = lazy.astype(np.float32), [RAGGED[name][i] for i in np.arange(COUNT)[taken]]
    empty = np.empty([length or 0 for length in VARYING[name]])
    for _ in range(data.draw(st.integers(1, 3))):
        ours, numpys = draw_step(data.draw, shape_in_repr(lazy))
        lazy = ours(lazy)
        empty = numpys(empty[None])[0] if empty is not None else None
        # Once the varying axes are reduced, a missing row has counted as an empty one.
        missing = None if isinstance(lazy, RaggedArray) else empty
        rows = [missing if row is None else numpys(row[None].astype(float))[0] for row in rows]
        if name == "optional" and None not in shape_in_repr(lazy):
            break
    for actual, expected in zip(lazy[:], rows, strict=True):
        assert actual is None if expected is None else assert_close(actual, expected) is None
    present = [np.asarray(row) for row in rows if row is not None]
    assert_close(lazy.ravel()[:], np.concatenate([row.ravel() for row in present]))
    assert_close(lazy.sum(), sum(row.sum() for row in present))
    if len(present) == len(rows) and lazy.ndim > 1:
        key = data.draw(slices), data.draw(slices)
        assert_close(lazy.padded(7, "left")[key], pad(present, 7, "left")[key])
        if len({row.shape[1:] for row in present}) == 1:
            tokens = np.concatenate(present)
            some = data.draw(slices | st.just(np.arange(len(tokens))[::-1] // 2))
            assert_close(lazy.joined[some], tokens[some])
            assert_close(
                lazy.regroup(lazy.joined * 2).sum(axis=tuple(range(1, lazy.ndim))),
                [2 * r.sum() for r in present],
            )
