"""What the lazy members return and refuse, and when loading is announced. Chains of them are tested apart."""

import os
import pickle

import numpy as np
import pytest

import spillcache
from spillcache import BudgetWarning, LazyArray
from tests.lazy.caches import BFLOAT16, in_ram, noise, store
from tests.support import assert_same_bits, run_python

X = noise(12, 4, 6)


@pytest.fixture(scope="module")
def x():
    return in_ram({"x": X})["x"]


@pytest.mark.parametrize(
    "step",
    [
        lambda a: a.reshape(-1, 6),
        lambda a: a.reshape((3, 4, 24)),
        lambda a: a.flatten(),
        lambda a: a.reshape(12, 1, 24).squeeze(),
        lambda a: a.reshape(1, 12, 24, 1).squeeze(0),
        lambda a: a.T,
        lambda a: a.transpose((1, 0, 2)),
        lambda a: a.swapaxes(-1, 1),
        lambda a: a.clip(-1, 0.5),
        lambda a: a.clip(max=0),
        lambda a: a.round(1),
    ],
)
def test_methods_of_an_ndarray_stay_lazy(x, step):
    assert isinstance(step(x), LazyArray)
    assert_same_bits(step(x), step(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.reshape(a, -1),
        np.transpose,
        np.ravel,
        np.squeeze,
        lambda a: np.moveaxis(a, 0, 1),
        np.around,
    ],
)
def test_numpys_functions_of_those_names_still_give_ndarrays(x, function):
    assert type(function(x)) is np.ndarray
    assert_same_bits(function(x), function(X))


@pytest.mark.parametrize(
    "key",
    [np.s_[3], np.s_[..., 2], np.s_[None, ::-1, 1], np.s_[:, 0, [5, 1]], np.s_[0, :, [5, 1]], X[:, 0, 0] > 0],
)
def test_lazy_keys(x, key):
    assert_same_bits(x.lazy[key], X[key])


def test_a_lazy_mask_chooses_rows(x):
    assert_same_bits(x.lazy[x.lazy.max(axis=(1, 2)) > 2], X[X.max(axis=(1, 2)) > 2])


@pytest.mark.parametrize(
    ("step", "error", "words"),
    [
        (lambda a: a.reshape(-1, order="K"), ValueError, "order"),
        (lambda a: a.reshape(5, -1), ValueError, "cannot reshape"),
        (lambda a: a.transpose(0, 1), ValueError, "axes"),
        (lambda a: a.squeeze(1), ValueError, "squeeze"),
        (lambda a: a.lazy.sum(axis=0), ValueError, r"a\.sum"),
        (lambda a: a.lazy.max(), ValueError, "other than the rows"),
        (lambda a: a.lazy.sum(axis=3), np.exceptions.AxisError, "3"),
        (lambda a: a.lazy[:, :0].lazy.max(axis=1), ValueError, "zero-size"),
        (lambda a: a.lazy.topk(7), ValueError, "at most 6"),
        (lambda a: a.lazy[12], IndexError, "out of bounds"),
        (lambda a: a.lazy[[0, 1], [1, 2]], IndexError, r"a\[key\]"),
        (lambda a: a @ np.ones((5, 2)), ValueError, "matmul"),
        (lambda a: spillcache.stack([a, a.lazy[1:]]), ValueError, "same shape"),
        (lambda a: spillcache.concatenate([a, a.lazy[:, 1:]]), ValueError, "match"),
        (lambda a: spillcache.concatenate([]), ValueError, "at least one"),
        (lambda a: a.map(abs, block_rows=0), ValueError, "block_rows"),
        (lambda a: a - np.ma.masked_array(X, X > 0), TypeError, "mask"),
        (lambda a: a.map(np.ma.log), TypeError, "mask"),
    ],
)
def test_bad_input_is_refused_before_any_pass(x, step, error, words):
    with pytest.raises(error, match=words):
        step(x)


@pytest.mark.parametrize(("given", "result"), [(BFLOAT16, "f4"), ("f2", "f4"), ("f8", "f8"), ("i4", "f8")])
def test_softmax_is_stable_and_at_least_float32(given, result):
    values = np.array([[1024, 1024, 0], [-2048, -2048, -2048]]).astype(given)
    lazy = in_ram({"x": values})["x"]
    assert lazy.softmax().dtype == lazy.log_softmax().dtype == lazy.logsumexp().dtype == result
    np.testing.assert_allclose(lazy.softmax()[:], [[0.5, 0.5, 0], [1 / 3] * 3], rtol=1e-6)
    np.testing.assert_allclose(lazy.log_softmax()[1], -np.log([3] * 3), rtol=1e-6)
    np.testing.assert_allclose(lazy.logsumexp()[:], [1024 + np.log(2), -2048 + np.log(3)], rtol=1e-6)
    assert lazy.logsumexp(None) == pytest.approx(1024 + np.log(2))


def test_masked_logits_give_no_warning():
    lazy = in_ram({"x": np.array([[0, -np.inf], [-np.inf, -np.inf]])})["x"]
    assert lazy.softmax()[0].tolist() == [1, 0]
    assert lazy.logsumexp()[:].tolist() == [0, -np.inf]


def test_a_product_over_the_rows_streams_to_an_ndarray(x):
    a, values = x.reshape(12, 24), X.reshape(12, 24)
    for product in [lambda m: m.T @ m, lambda m: np.ones(12) @ m, lambda m: m.T @ np.arange(12)]:
        assert type(product(a)) is np.ndarray
        np.testing.assert_allclose(product(a), product(values), rtol=1e-5, atol=1e-5)


def test_map_caps_its_blocks_and_gives_what_its_function_does(x):
    seen = []

    def stats(block):
        seen.append(len(block))
        return {"least": block.min(axis=1), "sign": block > 0}

    both = x.map(stats, block_rows=5)
    assert_same_bits(both["sign"], X > 0)
    assert seen == [1, 5, 5, 2]
    assert (both["least"][:, None] <= X).all()
    low, high = x.map(np.modf)
    assert_same_bits(low + high, X)


def test_a_function_is_given_each_row_once_however_its_result_is_cut(path):
    values, seen = noise(2, 512, 2048), []
    lazy = store(path, {"x": values}, view_gb=0.002)["x"].map(lambda block: seen.append(len(block)) or -block)
    seen.clear()
    assert_same_bits(lazy.joined.max(-1), -values.min(-1).ravel())
    assert sum(seen) == 2


def test_a_function_that_works_in_place_cannot_change_a_slice_of_its_input(x):
    doubled = x * 2
    assert_same_bits(doubled.lazy[:] + doubled.map(lambda block: np.negative(block, out=block)), 0 * X + 0)


def test_a_deep_expression_pickles(path):
    view = store(path, {"x": np.zeros(3), "rows": [np.zeros(n) for n in [1, 0, 2]]})
    total, rows = view["x"], view["rows"]
    for _ in range(1000):
        total, rows = total + 1, rows + 1
    assert pickle.loads(pickle.dumps(total)).sum() == pickle.loads(pickle.dumps(rows)).sum() == 3000
    assert pickle.loads(pickle.dumps(view.assign({"y": total})))["y"][0] == 1000


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_pass_that_began_before_a_fork_raises_in_the_child(path):
    store(path, {"x": noise(2000, 1000)}, 500)
    code = """
        import os, sys, warnings, spillcache
        warnings.simplefilter("ignore", DeprecationWarning)
        batches = spillcache.open(sys.argv[1], budget_gb=0.002).iter_batches(32)
        next(batches)
        if not os.fork():
            try:
                list(batches)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(len(list(batches)))
    """
    message, count = run_python(code, path, timeout=60).splitlines()
    assert "fork" in message
    assert count == "62"


@pytest.mark.parametrize(
    ("load", "words"),
    [
        (np.asarray, "converting"),
        (lambda a: a.tolist(), "converting"),
        (np.linalg.svd, "svd"),
        (lambda a: a.argmax(axis=1), r"result of argmax.*a\.lazy\.argmax"),
    ],
)
def test_loading_more_than_the_budget_for_the_caller_is_announced(path, load, words):
    lazy = store(path, {"x": noise(4, 2, 200)}, view_gb=1e-6)["x"]
    with pytest.warns(BudgetWarning, match=words) as caught:
        load(lazy)
    assert {warning.filename for warning in caught} == {__file__}
    assert lazy[:].shape == (4, 2, 200)
    assert lazy[lazy > -9].size == lazy.size


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    indices = [np.array([0, 1, 2, 4]), np.array([0, 2, 3, 4])]
    return [store(folder / str(n), {"id": i * 10, "x": X[i]}, index=i) for n, i in enumerate(indices)]


def test_storing_different_samples_side_by_side_is_refused(runs):
    a, b = runs
    with pytest.raises(ValueError, match="loc"):
        spillcache.stack([a["x"], b["x"]], axis=1)
    with pytest.raises(ValueError, match=r"'other'.*loc"):
        a.assign({"other": b["id"] + 1})


def test_loc_takes_by_position_in_the_data_set(runs):
    a, _ = runs
    assert a.loc([4, 1, 4])["id"][:].tolist() == [40, 10, 40]
    assert a.take([3, 0, 2]).loc([2, 4]).index.tolist() == [2, 4]
    assert a.loc([]).num_samples == 0
    with pytest.raises(KeyError, match="3, -1, 9"):
        a.loc([0, 3, -1, 9])
    with pytest.raises(TypeError, match="take"):
        a.loc(np.ones(4, bool))
    with pytest.raises(ValueError, match="index"):
        in_ram({"x": X}).loc([0])


def test_properties_that_are_indexed_in_a_loop_are_made_once(path):
    count = 100_000
    with spillcache.SpillCache(path) as cache:
        cache.append(
            {"x": spillcache.Rows(np.ones(count), lengths=np.arange(count) % 2 * 2)}, index=np.arange(count)
        )
    view = spillcache.open(path)
    assert view.index is view.index
    assert view["x"].offsets is view["x"].offsets
    assert view["x"].shapes is view["x"].shapes
    for shared in [view["x"].offsets, view["x"].shapes]:
        with pytest.raises(ValueError, match="read-only"):
            shared += 5
    assert view["x"].offsets[[0, -1]].tolist() == [0, count]


def test_a_tuple_with_a_value_for_each_row_is_one_result_of_map():
    values = noise(9, 3)
    x = in_ram({"x": values})["x"]
    assert_same_bits(x.map(lambda rows: tuple(row.max() for row in rows)), values.max(axis=1))
    assert_same_bits(x.map(tuple), values)
    (doubled,) = x.map(lambda rows: (rows * 2,))
    assert_same_bits(doubled, values * 2)


@pytest.mark.parametrize("name", ["mean", "std", "argmax"])
def test_a_reduction_over_large_mapped_rows_computes_each_once(path, name):
    values, given = noise(3, 640, 1024), []
    x = store(path, {"x": values}, view_gb=0.006)["x"].map(lambda rows: given.append(len(rows)) or rows)
    given.clear()
    np.testing.assert_allclose(getattr(x, name)(axis=0), getattr(values, name)(axis=0), atol=1e-5)
    assert sum(given) == len(values)


def test_every_strided_slice_of_merged_axes():
    values = np.arange(30).reshape(3, 2, 5)
    x = in_ram({"x": values})["x"]
    for merge in [lambda a: a.ravel(), lambda a: a.T.ravel(), lambda a: a.reshape(3, -1).T]:
        lazy, expected = merge(x), merge(values)
        for start in range(len(expected)):
            for step in (-7, -4, 3, 4, 6, 11):
                assert_same_bits(lazy[start::step], expected[start::step])
