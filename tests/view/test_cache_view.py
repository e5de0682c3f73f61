"""A view is a mapping of fields, with samples, batches, subsets and summaries."""

from collections.abc import Mapping

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spillcache
from spillcache import Field, Rows
from tests.lazy.caches import BFLOAT16, in_ram, noise, store
from tests.support import assert_same_bits, assert_same_rows, assert_same_tree, files_in

SIZES = [4, 1, 0, 7, 5]
COUNT = sum(SIZES)
LOGITS = noise(COUNT, 3)
HIDDEN = noise(COUNT, 2, dtype=BFLOAT16, seed=1)
TOKENS = [np.arange(i % 4) + i for i in range(COUNT)]
NAMES = [f"image {i}" for i in range(COUNT)]
LOSSES = [0.5, 4.0, 9.0, 1.0, 2.0]
WEIGHTS = [10, 1, 0, 3, 6]


def sample(i):
    return {
        "logits": LOGITS[i],
        "inner": {"hidden": HIDDEN[i], "id": i},
        "tokens": TOKENS[i],
        "name": NAMES[i],
    }


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    path = tmp_path_factory.mktemp("view") / "preds.zarr"
    fields = {"logits": Field(chunks=(3, 2)), "edges": Field(per_sample=False)}
    with spillcache.SpillCache(path, fields=fields, attrs={"split": "test"}) as cache:
        for number, ids in enumerate(np.split(np.arange(COUNT), np.cumsum(SIZES)[:-1])):
            batch = {
                "logits": LOGITS[ids],
                "inner": {"hidden": HIDDEN[ids], "id": ids},
                "tokens": Rows([TOKENS[i] for i in ids]),
                "name": [NAMES[i] for i in ids],
                "loss": LOSSES[number],
                "weight": WEIGHTS[number],
                "edges": np.full((number + 1, 2), number),
            }
            cache.append(batch)
    return spillcache.open(path)


def test_it_is_a_read_only_mapping_nested_as_appended(view):
    assert isinstance(view, Mapping)
    assert list(view) == ["logits", "inner", "tokens", "name", "loss", "weight", "edges"]
    assert list(view.fields)[:3] == ["logits", "inner/hidden", "inner/id"]
    assert len(view) == 7
    assert "logits" in view
    assert view.get("missing") is None
    for lazy in [view["inner"]["hidden"], view["inner/hidden"], view.fields["inner/hidden"]]:
        assert_same_bits(lazy, HIDDEN)
    with pytest.raises(TypeError):
        view["logits"] = LOGITS


def test_it_describes_the_run(view):
    assert (view.num_samples, view.num_batches) == (COUNT, len(SIZES))
    assert view.attrs == {"split": "test"}
    assert view.complete is True
    assert view.index is None


def test_an_unknown_key_lists_the_known_ones_and_an_integer_points_to_samples(view):
    with pytest.raises(KeyError, match=r"logits.*tokens"):
        view["logit"]
    with pytest.raises(KeyError, match="hidden"):
        view["inner/state"]
    with pytest.raises(KeyError, match="samples"):
        view[0]


def test_samples_hold_the_per_sample_fields(view):
    assert_same_rows(view.samples, [sample(i) for i in range(COUNT)])
    assert_same_tree(view.samples[-1], sample(COUNT - 1))
    assert_same_tree(view.samples[np.int64(3)], sample(3))
    assert_same_rows(view.samples[9:2:-3], [sample(i) for i in (9, 6, 3)])
    for position in [COUNT, -COUNT - 1]:
        with pytest.raises(IndexError):
            view.samples[position]


def test_batches_come_back_as_appended(view):
    assert [len(batch["logits"]) for batch in view.batches] == SIZES
    assert [batch["loss"] for batch in view.batches] == LOSSES
    last = view.batches[-1]
    assert_same_bits(last["inner"]["hidden"], HIDDEN[-5:])
    assert_same_bits(last["edges"], np.full((5, 2), 4))
    assert_same_rows(last["tokens"], TOKENS[-5:])
    assert list(last["name"]) == NAMES[-5:]
    with pytest.raises(IndexError):
        view.batches[len(SIZES)]


def test_a_bare_leaf_reads_back_bare():
    with spillcache.SpillCache() as cache:
        cache.append(LOGITS)
    view = cache.view()
    assert_same_bits(view["output"], LOGITS)
    assert_same_bits(view.samples[2], LOGITS[2])
    assert_same_bits(next(iter(view.iter_batches(4))), LOGITS[:4])


def selections(count):
    positions = st.lists(st.integers(-count, count - 1), max_size=12) if count else st.just([])
    masks = st.lists(st.booleans(), min_size=count, max_size=count).map(lambda mask: np.array(mask, bool))
    return st.slices(count) | positions | positions.map(lambda rows: np.array(rows, np.int16)) | masks


@given(data=st.data())
def test_take_equals_indexing_every_field(view, data):
    ids = np.arange(COUNT)
    for _ in range(data.draw(st.integers(1, 2))):
        rows = data.draw(selections(len(ids)))
        view, ids = view.take(rows), ids[rows]

    assert view.num_samples == len(ids)
    assert_same_rows(view.samples, [sample(i) for i in ids])
    assert_same_bits(view["inner/hidden"], HIDDEN[ids])
    assert_same_bits(view["logits"].argmax(axis=1), LOGITS[ids].argmax(axis=1))
    np.testing.assert_allclose(view["logits"].sum(axis=0), LOGITS[ids].sum(axis=0, dtype=float))
    assert list(view["name"]) == [NAMES[i] for i in ids]
    assert list(view["tokens"].joined) == [token for i in ids for token in TOKENS[i]]
    for shuffle, arrange in [(False, list), (True, sorted)]:
        seen = [i for batch in view.iter_batches(3, shuffle=shuffle) for i in batch["inner"]["id"]]
        assert arrange(seen) == arrange(ids)


def test_take_keeps_only_per_sample_fields_and_has_no_batches(view):
    taken = view.take(view["inner/id"] % 2 == 1)
    assert list(taken) == ["logits", "inner", "tokens", "name"]
    assert_same_bits(taken["logits"], LOGITS[1::2])
    assert taken.attrs == view.attrs
    with pytest.raises((AttributeError, ValueError), match="batches"):
        len(taken.batches)


def test_take_does_not_follow_later_changes_to_the_positions(view):
    rows = np.array([3, 1])
    taken = view.take(rows)
    rows[:] = 0
    assert_same_bits(taken["logits"], LOGITS[[3, 1]])


@pytest.mark.parametrize("rows", [[COUNT], [-COUNT - 1], np.ones(COUNT - 1, bool), [0.5]], ids=str)
def test_take_refuses_what_numpy_refuses(view, rows):
    with pytest.raises(IndexError):
        view.take(rows)


@pytest.mark.parametrize("rows", [3, [[0, 1]]], ids=str)
def test_take_needs_one_axis_of_rows(view, rows):
    with pytest.raises((IndexError, TypeError, ValueError)):
        view.take(rows)


def test_batch_mean_weighs_by_batch_size_or_by_a_field(view):
    assert view.batch_mean("loss") == pytest.approx(np.average(LOSSES, weights=SIZES))
    assert view.batch_mean("loss", weights="weight") == pytest.approx(np.average(LOSSES, weights=WEIGHTS))


def test_batches_of_scalars_alone_weigh_the_same():
    with spillcache.SpillCache() as cache:
        for loss in LOSSES:
            cache.append({"loss": loss})
    assert cache.view().batch_mean("loss") == pytest.approx(np.mean(LOSSES))


def test_the_nan_loss_of_an_empty_batch_does_not_spoil_batch_mean():
    with spillcache.SpillCache() as cache:
        cache.append({"x": np.ones(3), "loss": 2.0})
        cache.append({"x": np.ones(0), "loss": np.nan})
    assert cache.view().batch_mean("loss") == 2


def test_batch_mean_refuses_other_fields(view):
    with pytest.raises(ValueError, match="logits"):
        view.batch_mean("logits")
    with pytest.raises(ValueError, match="inner/id"):
        view.batch_mean("loss", weights="inner/id")
    with pytest.raises(KeyError, match="loss"):
        view.batch_mean("cost")


def test_to_pandas_has_the_fields_with_one_value_per_sample(view):
    frame = view.to_pandas()
    assert frame.to_dict("list") == {"inner/id": list(range(COUNT)), "name": NAMES}
    assert frame["inner/id"].dtype == np.int64
    assert view.take([5, 2]).to_pandas(keys=["name"]).to_dict("list") == {"name": [NAMES[5], NAMES[2]]}


def test_to_pandas_gives_columns_that_pandas_can_work_with():
    frame = in_ram({"score": np.array([1.5, -2, 8], BFLOAT16), "half": np.ones(3, np.float16)}).to_pandas()
    assert frame.sort_values("score")["score"].tolist() == [-2, 1.5, 8]
    assert frame.describe().loc["mean"].to_dict() == {"score": 2.5, "half": 1}


def test_to_pandas_refuses_a_key_that_cannot_be_a_column(view):
    with pytest.raises(ValueError, match="logits"):
        view.to_pandas(keys=["logits"])
    with pytest.raises((KeyError, ValueError), match="nmae"):
        view.to_pandas(keys=["nmae"])


def test_reading_changes_nothing_on_disk(path):
    store(path, {"x": LOGITS})
    before = {file: (size, file.stat().st_mtime_ns) for file, size in files_in(path).items()}
    assert_same_bits(spillcache.open(path)["x"], LOGITS)
    assert {file: (size, file.stat().st_mtime_ns) for file, size in files_in(path).items()} == before


@pytest.mark.parametrize("budget_gb", [0, -1, float("nan"), "lots"])
def test_open_refuses_a_bad_budget(path, budget_gb):
    store(path, {"x": LOGITS})
    with pytest.raises((TypeError, ValueError), match="budget_gb"):
        spillcache.open(path, budget_gb=budget_gb)


@pytest.mark.parametrize("key", [[1, 2], slice(1, 3), np.ones(3, bool)])
def test_choosing_samples_by_key_points_to_take(key):
    with pytest.raises(KeyError, match="take"):
        in_ram({"x": np.arange(3)})[key]
