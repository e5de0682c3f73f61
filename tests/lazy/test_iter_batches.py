"""Batches of any size, in order or shuffled, hold each sample once with its fields together."""

import numpy as np
import pytest

import spillcache
from tests.lazy.caches import noise, store
from tests.support import assert_same_bits, assert_same_rows, run_python

COUNT = 3000
DATA = {
    "id": np.arange(COUNT),
    "x": noise(COUNT, 300),
    "tokens": [np.full(i % 5, i) for i in range(COUNT)],
    "name": [f"n{i}" for i in range(COUNT)],
}


@pytest.fixture(scope="module", params=[0.25, 0.001], ids=["within the budget", "over the budget"])
def view(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("batches") / "preds.zarr"
    return store(path, DATA, 128, chunks={"x": (16, 300)}, view_gb=request.param)


def ids_of(batches):
    return np.concatenate([batch["id"] for batch in batches]).tolist()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("size", [64, 1700, COUNT + 1])
def test_every_sample_comes_once_with_all_its_fields(view, size, shuffle):
    batches = list(view.iter_batches(size, shuffle=shuffle, seed=0))
    assert [len(batch["id"]) for batch in batches] == [size] * (COUNT // size) + [COUNT % size]
    assert sorted(ids_of(batches)) == list(range(COUNT))
    assert (ids_of(batches) == list(range(COUNT))) != shuffle
    for batch in batches:
        assert_same_bits(batch["x"], DATA["x"][batch["id"]])
        assert list(batch["name"]) == [DATA["name"][i] for i in batch["id"]]
        assert isinstance(batch["tokens"], list)
        assert_same_rows(batch["tokens"], [DATA["tokens"][i] for i in batch["id"]])


@pytest.mark.parametrize("shuffle", [False, True])
def test_drop_last_drops_only_the_last_short_batch(view, shuffle):
    batches = list(view.iter_batches(64, keys=["id", "x"], shuffle=shuffle, drop_last=True))
    assert [len(batch["id"]) for batch in batches] == [64] * (COUNT // 64)
    assert len(set(ids_of(batches))) == COUNT // 64 * 64
    assert list(view.iter_batches(COUNT + 1, shuffle=shuffle, drop_last=True)) == []


def test_a_seed_fixes_the_order(view):
    def order(seed):
        return ids_of(view.iter_batches(100, keys=["id", "x"], shuffle=True, seed=seed))

    assert order(1) == order(1)
    assert order(1) != order(2)
    assert order(None) != order(None)


@pytest.mark.parametrize("index", [None, np.random.default_rng(0).permutation(COUNT)], ids=["ordered", "not"])
def test_one_seed_gives_one_order_for_any_fields_and_batch_sizes(path, index):
    def order(array, size=64):
        rows = (row for batch in array.iter_batches(size, shuffle=True, seed=3) for row in batch)
        return [int(np.ravel(row)[0]) for row in rows]

    ids = np.arange(COUNT) if index is None else index
    tokens = [np.arange(5 * i, 5 * i + i % 4 + 1) for i in ids]
    data = {
        "id": ids,
        "x": np.repeat(ids[:, None], 300, axis=1).astype(np.float32),
        "name": list(map(str, ids)),
        "tokens": tokens,
        "hidden": [np.repeat(row[:, None], 100, axis=1) for row in tokens],
    }
    whole = store(path, data, 500, index=index, chunks={"x": (16, 300)}, view_gb=0.004)
    spillcache.add_fields(path, {"added": whole["id"] + 0})
    whole = spillcache.open(path, budget_gb=0.004)
    for view in whole, whole.take(slice(5, None, 2)), spillcache.concatenate([whole.take(slice(900)), whole]):
        expected = order(view["id"])
        assert sorted(expected) == sorted(view["id"].tolist()) != expected
        for array in view["x"], view["name"], view["added"], view["x"].astype(np.float64) + 0.5:
            assert order(array) == expected
        assert order(view["x"], 1700) == expected
        given = view.assign({"given": view["id"][:]}).iter_batches(9, keys=["given"], shuffle=True, seed=3)
        assert [i for batch in given for i in batch["given"]] == expected

        exploded, expected = view.explode(["tokens", "hidden"]), order(view["tokens"].joined)
        assert order(view["hidden"].joined) == order(exploded["hidden"]) == expected
        assert order(exploded["id"]) == order(exploded["name"]) == [token // 5 for token in expected]
        assert order(exploded["_position"]) == [token % 5 for token in expected]


def test_a_shuffled_batch_mixes_rows_from_all_over_the_cache(view):
    batches = list(view.iter_batches(100, keys=["id", "x"], shuffle=True, seed=0))
    ids = np.array(ids_of(batches))
    assert np.mean(np.diff(ids) == 1) < 0.05
    assert abs(np.corrcoef(ids, np.arange(COUNT))[0, 1]) < 0.4
    assert np.median([len(set(batch["id"] // 300)) for batch in batches]) >= 4


def test_an_array_iterates_by_batches_too(arrays):
    lazy, values = arrays
    assert_same_rows(list(lazy.iter_batches(4)), [values[i : i + 4] for i in range(0, len(values), 4)])
    shuffled = [row.tobytes() for batch in lazy.iter_batches(4, shuffle=True, seed=0) for row in batch]
    assert sorted(shuffled) == sorted(row.tobytes() for row in values.astype(lazy.dtype))


def test_keys_choose_fields_by_path_parent_or_pattern():
    with spillcache.SpillCache() as cache:
        cache.append({"a": {"b": np.ones(2), "c": np.ones(2)}, "d": np.ones(2), "loss": 1.0})

    def first(keys):
        return next(iter(cache.view().iter_batches(2, keys=keys)))

    assert list(first(None)) == ["a", "d"]
    assert list(first(["d"])) == ["d"]
    assert list(first(["a"])["a"]) == list(first(["a/*"])["a"]) == ["b", "c"]
    assert list(first(["a/c"])["a"]) == ["c"]
    for key in ["missing", "loss"]:
        with pytest.raises((KeyError, ValueError), match=key):
            first([key])


@pytest.mark.parametrize("size", [0, -1, 2.5])
def test_a_bad_size_is_refused(view, size):
    for source in [view, view["x"]]:
        with pytest.raises((TypeError, ValueError), match=r"size|integer"):
            next(iter(source.iter_batches(size)))


def test_passes_over_one_view_can_be_interleaved(view):
    passes = [view["x"].iter_batches(500) for _ in range(6)]
    for start, batches in zip(range(0, COUNT, 500), zip(*passes, strict=True), strict=True):
        assert_same_rows(batches, [DATA["x"][start : start + 500]] * 6)
        assert view["id"].sum() == DATA["id"].sum()


def test_passes_that_are_dropped_half_way_never_hang(path):
    store(path, {"x": [np.ones(n % 50 + 1, "f4") for n in range(50_000)]}, 5000)
    code = """
        import sys, spillcache
        view = spillcache.open(sys.argv[1], budget_gb=0.01)
        for _ in range(60):
            cycle = [view.iter_batches(32)]  # only the garbage collector frees it, on any thread
            cycle.append(cycle)
            rows = len(next(cycle[0])["x"])
        print(rows)
    """
    assert run_python(code, path, timeout=60) == "32\n"
