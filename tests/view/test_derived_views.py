"""`assign`, `select` and `concatenate` give views that do all that a stored one does."""

import cProfile
import pickle

import numpy as np
import pytest

import spillcache
from spillcache import RaggedArray
from tests.lazy.caches import in_ram, noise, store
from tests.support import assert_same_bits, assert_same_rows, assert_same_tree

X = noise(6, 3)
ROWS = [np.arange(n) for n in [2, 0, 1, 3, 1, 2]]
NAMES = list("abcdef")


@pytest.fixture
def view(path):
    with spillcache.SpillCache(path) as cache:
        cache.append(
            {"x": X, "inner": {"rows": spillcache.Rows(ROWS), "name": NAMES}, "loss": 0.5},
            index=np.arange(6) * 2,
        )
    return spillcache.open(path)


def test_assign_takes_anything_with_a_row_for_each_sample(view):
    fields = {
        "x": view["x"] * 2,
        "inner/plus": view["inner/rows"] + 1,
        "more": {"rank": np.arange(6), "note": ["ok", None] * 3, "spans": [[1], [], None, [2, 3], [4], [5]]},
    }
    assigned = pickle.loads(pickle.dumps(view.assign(fields))).take([3, 1, 2])
    assert assigned.index.tolist() == [6, 2, 4]
    assert_same_tree(
        assigned.samples[0],
        {
            "x": X[3] * 2,
            "inner": {"rows": ROWS[3], "name": "d", "plus": ROWS[3] + 1},
            "more": {"rank": np.int64(3), "note": None, "spans": np.array([2, 3])},
        },
    )
    assert isinstance(assigned["more/note"], RaggedArray)
    assert next(assigned.iter_batches(3))["more"]["spans"][2] is None
    assert "plus" in repr(assigned)
    assert_same_bits(view["x"], X)
    assert view.assign(fields).batch_mean("loss") == 0.5


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"y": np.ones(5)}, ValueError, "'y'.*6 samples, got 5"),
        ({"y": 3}, TypeError, "'y'.*row for each sample"),
        ({"y": ["a", 1] * 3}, TypeError, "'y'.*strings"),
        ({"y": [{}] * 6}, TypeError, "'y'"),
        ({"y": np.ma.masked_all(6)}, TypeError, "'y'.*mask"),
        ({"x/y": np.ones(6)}, ValueError, "beneath"),
        ([np.ones(6)], TypeError, "dict"),
    ],
)
def test_assign_refuses(view, fields, error, words):
    with pytest.raises(error, match=words):
        view.assign(fields)


def test_assigned_fields_share_one_call_of_their_function(view):
    seen = []
    low, high = view["x"].map(lambda block: seen.append(len(block)) or (block.min(1), block.max(1)))
    seen.clear()
    (batch,) = view.assign({"low": low, "high": high}).iter_batches(6)
    assert_same_bits(batch["high"] - batch["low"], np.ptp(X, axis=1))
    assert seen == [6]


def test_select(view):
    assert list(view.select(["inner", "l*"]).fields) == ["inner/rows", "inner/name", "loss"]
    assert view.select("inner/name").samples[1] == {"inner": {"name": "b"}}
    assert list(view.select(["x", "loss"]).batches[0]) == ["x", "loss"]
    with pytest.raises(KeyError, match="nmae"):
        view.select(["nmae"])


def test_views_concatenate_along_their_samples(view, tmp_path):
    data = {"x": noise(2, 5), "rows": np.ones((2, 4), np.int64), "name": ["y", "z"]}
    other = store(tmp_path / "other", data, index=np.array([1, 3]))
    mine = view.select("x").assign({"rows": view["inner/rows"], "name": view["inner/name"]})
    both = spillcache.concatenate([mine, other])
    assert both.index.tolist() == [0, 2, 4, 6, 8, 10, 1, 3]
    assert_same_rows(both["x"][:], [*X, *data["x"]])
    assert both["rows"].sum(axis=1).tolist() == [1, 0, 0, 3, 0, 1, 4, 4]
    assert both.loc([3, 2])["name"].tolist() == ["z", "b"]
    assert spillcache.concatenate([mine, mine]).index.tolist() == 2 * mine.index.tolist()
    with pytest.raises(ValueError, match="inner/name"):
        spillcache.concatenate([view, other])
    with pytest.raises(ValueError, match=r"'x'.*float32.*int64"):
        spillcache.concatenate([view.select("x"), in_ram({"x": np.ones((2, 3), np.int64)})])


def test_without_its_index_a_view_pairs_by_position(tmp_path):
    data = {"x": np.arange(3), "rows": [np.ones(n) for n in (1, 2, 3)], "name": ["a", "b", "c"]}
    a, b = (store(tmp_path / str(n), data, index=np.array([0, n, 3])) for n in (1, 2))
    with pytest.raises(ValueError, match="drop_index"):
        a["x"] - b["x"]
    plain = b.drop_index()
    assert plain.index is plain.take([1]).index is plain.save(tmp_path / "saved").index is None
    assert (a["x"].lazy[1:] - plain["x"].lazy[1:]).tolist() == [0, 0]
    assert (a["rows"] + plain["rows"]).sum() == 12
    assert a.assign({"other": plain["name"]})["other"].tolist() == data["name"]


def test_the_work_of_assigning_and_stacking_grows_as_the_fields_do(view):
    def calls(count):
        profile = cProfile.Profile()
        with profile:
            wide = view.assign({f"many/{at}": view["x"] for at in range(count)})
            spillcache.stack([wide[f"many/{at}"] for at in range(count)], axis=1)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(800) < 4.5 * calls(200)


def test_a_function_may_give_its_first_missing_string_late(path):
    ids = store(path, {"id": np.arange(1000)}, 500)["id"]
    names = ids.map(lambda block: np.array([None if at == 900 else str(at) for at in block], object))
    assert spillcache.add_fields(path, {"name": names})["name"][899:902] == ["899", None, "901"]
