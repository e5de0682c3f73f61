"""`view.save` stores any view as it reads."""

import numpy as np
import pytest
import zarr

import spillcache
from spillcache import Field, Rows, SpillCache
from tests.support import SLACK_GB, assert_same_bits, assert_same_rows, peak_growth_gb

X = np.arange(16.0).reshape(8, 2)
TOKENS = [np.arange(i % 3) + i for i in range(8)]


@pytest.fixture
def view(path):
    with SpillCache(path, attrs={"split": "val"}, fields={"edges": Field(per_sample=False)}) as cache:
        for index in [6, 0, 3, 5], [1, 7, 2, 4, 0]:
            batch = {
                "x": X[index],
                "tokens": Rows([TOKENS[i] for i in index]),
                "id": [f"n{i}" for i in index],
            }
            cache.append(batch | {"loss": float(len(index)), "edges": np.arange(3)}, index=index)
    return spillcache.open(path)


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "saved.zarr"


@pytest.mark.parametrize("rows", [[5, 2], [2, 2, 5], [7, 5, 3, 1], [1, 4], []])
def test_the_order_and_the_index_are_kept(view, dest, rows, tmp_path):
    spillcache.merge(view.take(rows), dest)
    again = spillcache.open(dest).save(tmp_path / "again")
    for saved in spillcache.open(dest), again, spillcache.add_fields(dest, {"y": X[rows]}):
        assert saved.complete
        assert list(saved.index) == rows
        assert_same_bits(saved["x"], X[rows])
    assert_same_bits(saved["y"], X[rows])
    assert_same_bits(zarr.open_group(dest, mode="r")["x"][:], X[rows])
    assert spillcache.verify(dest) == []
    with SpillCache(dest, mode="a") as cache:
        assert cache.pending(range(8)) == [i for i in range(8) if i not in rows]


def test_caches_that_were_saved_in_an_order_of_their_own_merge_end_to_end(view, dest, tmp_path):
    merged = spillcache.merge(
        [view.take([5, 2]).save(tmp_path / "a"), view.take([2, 0]).save(tmp_path / "b")], dest
    )
    assert list(merged.index) == [5, 2, 2, 0]
    assert_same_bits(merged["x"], X[[5, 2, 2, 0]])


@pytest.mark.parametrize(
    "make",
    [
        lambda view: view.assign({"x": view["x"].astype("f4"), "n": np.arange(8), "id": view["id"] + "!"}),
        lambda view: view.assign({"tokens": view["tokens"] * 0.5, "copy": view["tokens"]}).take([6, 1, 6]),
        lambda view: view.take([4, 2]).assign({"a/b": ["p", "q"], "c": [None, np.ones(2)]}),
        lambda view: view.select(["id", "tokens"]),
        lambda view: view.explode(["tokens"]),
        lambda view: view.explode(["tokens"]).take(slice(None, None, -2)),
        lambda view: spillcache.concatenate([view.take([3, 1]), view]),
        lambda view: view.assign({"y": view["x"] + 1}).take([]),
    ],
)
def test_any_view_is_saved_as_it_reads(view, dest, make):
    made = make(view)
    saved = made.save(dest)
    assert list(saved.fields) == list(made.fields)
    assert_same_rows(saved.samples, list(made.samples))
    np.testing.assert_array_equal(saved.index, made.index)
    assert saved.attrs == made.attrs
    assert spillcache.verify(dest) == []


def test_per_batch_fields_are_kept_beside_assigned_ones(view, dest):
    saved = view.assign({"y": view["x"] + 1}).save(dest)
    assert_same_bits(saved["loss"], view["loss"])
    assert_same_bits(saved["edges"], view["edges"])


def test_a_function_that_raises_leaves_nothing(view, dest):
    field = view["x"].map(lambda block: block if len(block) < 8 else np.load(dest / "absent"))
    with pytest.raises(FileNotFoundError, match="absent"):
        view.assign({"y": field}).save(dest)
    assert not dest.exists()


def test_computed_rows_larger_than_the_budget_are_saved_within_it(path, dest):
    with SpillCache(path, budget_gb=0.05) as cache:
        for i in [1, 0]:
            x = np.broadcast_to(np.float32(i), (1, 1000, 22_000))
            cache.append({"x": x, "ragged": x[:, : 1 + 999 * i]}, index=[i])
    setup = "view = spillcache.open(sys.argv[1], budget_gb=0.008)"
    work = "view.assign({name: view[name] + 1 for name in view}).save(sys.argv[2], budget_gb=0.008)"
    assert peak_growth_gb(setup, work, path, dest) < 0.008 + SLACK_GB
    for field in spillcache.open(dest).values():
        assert field.mean(axis=(1, 2)).tolist() == [1, 2]
