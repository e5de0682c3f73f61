"""`append` streams a lazy array within its budget, and stores it whole or not at all."""

import numpy as np
import pytest

import spillcache
from spillcache import Field, LazyArray, RaggedArray, Rows, SchemaError, SpillCache
from tests.support import SLACK_GB, assert_same_bits, assert_same_rows, assert_same_tree, peak_growth_gb

BUDGET_GB = 0.002
X = np.random.default_rng(0).standard_normal((300, 8, 500), np.float32)  # over twice the budget
ROWS = [x[: at % 9] for at, x in enumerate(X)]
DATA = {
    "x": X,
    "rows": ROWS,
    "ids": np.arange(300),
    "name": [f"é{at}" for at in range(300)],
    "words": [["w"] * (at % 3) for at in range(300)],
    "maybe": [None if at % 4 else X[at, 0] for at in range(300)],
    "note": [None if at % 5 else "n" for at in range(300)],
}


@pytest.fixture(scope="module")
def source():
    with SpillCache(fields={"maybe": Field(optional=True), "note": Field(optional=True)}) as cache:
        cache.append(DATA)
    return cache.view(budget_gb=0.25)


def stored(*batches, **options):
    with SpillCache(budget_gb=BUDGET_GB, **options) as cache:
        for batch in batches:
            cache.append(batch)
    assert cache.stats().peak_ram_gb <= BUDGET_GB
    return cache.view(budget_gb=0.25)


def test_a_whole_view_is_a_batch(source):
    view = stored(source)
    assert [type(field) for field in view.values()] == [type(field) for field in source.values()]
    assert_same_tree(view, DATA)


def test_so_are_views_that_were_joined(source):
    names = ["name", "words", "maybe", "note"]
    joined = spillcache.concatenate([source.select(names), source.select(names)])
    assert_same_tree(stored(joined), {name: DATA[name] * 2 for name in names})


def test_expressions_beside_ordinary_values_and_between_ordinary_batches(source):
    plain = {"x": X[:2], "rows": Rows(ROWS[:2]), "name": ["a", "b"], "y": [0, 1]}
    lazy = {
        "x": source["x"].torch() * 2,
        "rows": -source["rows"],
        "name": source["name"] + "!",
        "y": np.arange(300),
    }
    view = stored(plain, lazy, plain)
    assert (view.num_batches, type(view["x"]), type(view["rows"])) == (3, LazyArray, RaggedArray)
    expected = {"x": X * 2, "rows": [-row for row in ROWS], "name": [f"{n}!" for n in DATA["name"]]}
    assert_same_tree(view.batches[1], expected | {"y": np.arange(300)})
    assert_same_rows(view["rows"][-2:], ROWS[:2])


def test_rows_larger_than_the_budget(source):
    view = stored(
        {"dense": source["x"].reshape(2, 150, 8, 500), "ragged": Rows([source["x"], source["x"].lazy[:1]])}
    )
    assert_same_tree(view, {"dense": X.reshape(2, 150, 8, 500), "ragged": [X, X[:1]]})
    assert_same_rows(stored(view["ragged"] + 1)["output"], [X + 1, X[:1] + 1])


def test_rows_of_a_lazy_array(source):
    mask = np.arange(8) < np.arange(300)[:, None] % 9
    batch = {
        "masked": Rows(source["x"], mask=mask),
        "cut": Rows(source["rows"].joined, lengths=mask.sum(axis=1)),
        "eights": Rows(source["x"].joined, lengths=8),
        "ragged": Rows(source["rows"]),
    }
    assert_same_tree(stored(batch), {"masked": ROWS, "cut": ROWS, "eights": X, "ragged": ROWS})


def test_options(source):
    fields = {
        "x": Field(batch_dim=1, dtype="float16"),
        "ids": Field(dtype="int16"),
        "rows": Field(dtype="float16"),
    }
    view = stored(
        {"x": source["x"].swapaxes(0, 1), "ids": source["ids"], "rows": source["rows"]}, fields=fields
    )
    rows = [row.astype("f2") for row in ROWS]
    assert_same_tree(view, {"x": X.astype("f2"), "ids": np.arange(300), "rows": rows})
    assert view["ids"].stored_dtype == "i2"


def test_topk_gives_what_it_gives_for_the_loaded_values(source):
    mask, fields = X[..., 0] > 0, {"*": Field(topk=3)}
    view = stored(
        {"x": source["x"], "rows": source["rows"], "kept": Rows(source["x"], mask=mask)}, fields=fields
    )
    loaded = stored({"x": X, "rows": Rows(ROWS), "kept": Rows(X, mask=mask)}, fields=fields)
    for path, field in loaded.fields.items():
        assert (view[path].dtype, view[path].shapes.tolist()) == (field.dtype, field.shapes.tolist())
        np.testing.assert_allclose(view[path].joined[:], field.joined[:], rtol=1e-6)


def test_a_row_shorter_than_topk_is_refused(source):
    with pytest.raises(SchemaError, match=r"topk=3.*one of 0"):
        stored(source["rows"].lazy[:, :, 0], fields={"output": Field(topk=3)})


def test_rows_come_in_the_order_of_the_view(source):
    order = np.random.default_rng(0).permutation(300)[:40]
    view = stored(source.take([]), source.take(order))
    assert_same_tree(
        view,
        {path: x[order] if path in ("x", "ids") else [x[at] for at in order] for path, x in DATA.items()},
    )


def test_stats_count_the_reading_for_as_long_as_it_lasts(source):
    during = []
    with SpillCache(budget_gb=0.1) as cache, SpillCache(budget_gb=0.1) as loaded:
        cache.append(source["x"].map(lambda block: during.append(cache.stats().ram_gb) or block))
        loaded.append(X)
        assert cache.stats().ram_gb == loaded.stats().ram_gb
        assert cache.stats().peak_ram_gb >= loaded.stats().peak_ram_gb + X.nbytes / 1e9 - 1e-9
        assert during[-1] >= X.nbytes / 1e9
        assert cache.stats().total_gb == X.nbytes / 1e9


def fail_late(block, ids):
    if ids.max() > 280:
        raise ZeroDivisionError
    return block


def test_a_failure_half_way_stores_nothing_of_the_batch(source, path):
    with SpillCache(path, budget_gb=BUDGET_GB, fields={"ids": Field(dtype="uint8")}) as cache:
        cache.append({"x": X[:3], "ids": [0, 1, 2]})
        with pytest.raises(ZeroDivisionError):
            cache.append({"x": source["x"].map(fail_late, source["ids"]), "ids": source["ids"] % 7})
        with pytest.raises(SchemaError, match=r"'ids'.*uint8"):
            cache.append({"x": source["x"], "ids": source["ids"]})
        with pytest.raises(SchemaError, match="one number of rows"):
            cache.append({"x": source["x"], "ids": [1]})
        cache.append({"x": X[3:5], "ids": [3, 4]})
    assert_same_tree(spillcache.open(path), {"x": X[:5], "ids": np.arange(5)})


def test_a_cache_may_append_its_own_rows():
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        cache.append(X)
        cache.append(cache.view()["output"] + 1)
    assert_same_bits(cache.view()["output"][:], np.concatenate([X, X + 1]))


def test_objects_that_are_not_strings_are_refused(source):
    with SpillCache() as cache, pytest.raises(SchemaError, match=r"'odd'.*int"):
        cache.append({"odd": source["ids"].astype(object)})


def test_the_process_stays_within_the_budget(tmp_path):
    setup = """
        with spillcache.SpillCache(sys.argv[1] + "/source", budget_gb=0.016) as cache:
            for _ in range(40):
                block = np.ones((64, 16, 1024), np.float32)
                mask = np.arange(16) < np.full((64, 1), 15)
                cache.append({"x": block, "rows": spillcache.Rows(block, mask=mask)})
        source = spillcache.open(sys.argv[1] + "/source", budget_gb=1)
    """
    work = """
        with spillcache.SpillCache(sys.argv[1] + "/copy", budget_gb=0.016) as cache:
            cache.append({"x": source["x"] * 2, "rows": source["rows"] * 2, "y": np.arange(2560)})
        assert cache.stats().total_gb > 0.32 and cache.view()["rows"][-1].sum() == 2 * 15 * 1024
    """
    assert peak_growth_gb(setup, work, tmp_path) <= 0.016 + SLACK_GB


def test_a_function_that_gives_strings_runs_once_on_each_row(source):
    said = {}

    def sample(ids):
        said.update({at: "ab" * (1 + len(said.get(at, ""))) for at in ids.tolist()})
        return np.array([said[at] for at in ids.tolist()], object)

    texts = source["ids"].map(sample)
    said.clear()
    assert stored(texts)["output"][:].tolist() == list(said.values()) == ["ab"] * 300


def test_long_strings_are_not_held_while_their_lengths_are_stored(tmp_path):
    setup = """
        with spillcache.SpillCache(sys.argv[1] + "/source", budget_gb=0.016) as cache:
            for _ in range(15):
                cache.append(["x" * 100_000] * 100)
        source = spillcache.open(sys.argv[1] + "/source", budget_gb=0.016)
    """
    work = """
        with spillcache.SpillCache(sys.argv[1] + "/copy", budget_gb=0.016) as cache:
            cache.append(source["output"])
    """
    assert peak_growth_gb(setup, work, tmp_path) <= 0.016 + SLACK_GB
