"""However batches were ordered, repeated and shared out, they read as sorting and deduplicating would."""

import collections
import pickle
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import spillcache
from spillcache import Field, Rows
from tests.store.ranks.samples import SMALL_CHUNKS, assert_holds, batch, dense, ragged, texts, write
from tests.support import SLACK_GB, assert_same_bits, assert_same_rows, peak_growth_gb


@st.composite
def runs(draw):
    """For each rank, its batches of indices."""
    gap = draw(st.sampled_from([1, 1, 3]))
    ascending = [gap * i for i in range(draw(st.integers(1, 24)))]
    indices = list(draw(st.sampled_from([ascending, ascending[::-1]]) | st.permutations(ascending)))
    for repeat in draw(st.lists(st.sampled_from(indices), max_size=5)):
        indices.insert(draw(st.integers(0, len(indices))), repeat)

    world_size = draw(st.integers(1, 4))
    if draw(st.booleans()):
        shares = [indices[rank::world_size] for rank in range(world_size)]
    else:
        shares = np.array_split(indices, world_size)
    cuts = [sorted(draw(st.lists(st.integers(0, len(share)), max_size=3))) for share in shares]
    return [np.split(np.array(share, int), at) for share, at in zip(shares, cuts, strict=True)]


def assert_every_way_of_reading(view, numbers, rng):
    count = len(numbers)
    assert_holds(view, numbers)
    assert_same_rows(list(view["dense"]), list(dense(numbers)))
    assert_same_rows(list(view["ragged"]), ragged(numbers))
    assert view.to_pandas()["text"].tolist() == texts(numbers)

    for rows in [np.s_[::-2], rng.integers(-count, count, 5), rng.random(count) < 0.5]:
        chosen = np.array(numbers)[rows].tolist()
        assert_same_bits(view["dense"][rows, 1:], dense(chosen)[:, 1:])
        assert_same_rows(view["ragged"][rows], ragged(chosen))
        assert list(view["text"][rows]) == texts(chosen)
        assert_holds(view.take(rows), chosen)
        assert list(view.take(rows).index) == np.asarray(view.index)[rows].tolist()

    trees = zip(dense(numbers), ragged(numbers), texts(numbers), strict=True)
    assert_same_rows(view.samples, [{"dense": d, "ragged": r, "text": t} for d, r, t in trees])

    for shuffle, arrange in [(False, list), (True, sorted)]:
        seen = []
        for tree in view.iter_batches(4, shuffle=shuffle, seed=0):
            found = tree["dense"][:, 0].astype(int).tolist()
            assert_same_rows(tree["ragged"], ragged(found))
            assert list(tree["text"]) == texts(found)
            seen += found
        assert arrange(seen) == arrange(numbers)

    assert_same_bits(view["dense"].sum(axis=0), dense(numbers).sum(axis=0, dtype=float))
    assert_same_bits(view["dense"].argmax(axis=0), dense(numbers).argmax(axis=0))
    assert_same_bits(view["dense"].min(axis=1), dense(numbers).min(axis=1))
    assert view["dense"].topk(1, axis=0)[1][0, 0] == np.argmax(numbers)
    assert view["dense"].histogram(3)[0].tolist() == np.histogram(dense(numbers), 3)[0].tolist()
    assert_same_bits(view["dense"] + np.arange(count)[:, None], dense(numbers) + np.arange(count)[:, None])
    assert view["text"].map(lambda text: np.array([int(t.lstrip("é")) for t in text]))[:].tolist() == numbers

    lengths = [len(row) for row in ragged(numbers)]
    assert [tuple(shape) for shape in view["ragged"].shapes] == [(length, 2) for length in lengths]
    assert list(view["ragged"].offsets) == [0, *np.cumsum(lengths)]
    assert_same_bits(view["ragged"].joined, np.concatenate(ragged(numbers)))
    padded = view["ragged"].padded(-1)
    assert padded.shape == (count, max(lengths), 2)
    assert_same_rows([row[row[:, 0] >= 0] for row in padded[:]], ragged(numbers))


@settings(max_examples=50)
@given(run=runs())
def test_reading_equals_sorting_and_deduplicating_in_ram(run):
    # Each rank's copy of a sample gets its own number, which shows which copy was kept.
    rng = np.random.default_rng(0)
    unused, kept, appended = iter(rng.permutation(100).tolist()), {}, []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "preds.zarr")
        for rank, batches in enumerate(run):
            with spillcache.SpillCache(path, rank=rank, world_size=len(run), fields=SMALL_CHUNKS) as cache:
                numbers = collections.defaultdict(unused.__next__)
                for index in batches:
                    appended.append([numbers[position] for position in index])
                    cache.append(batch(appended[-1]), index=index)
                    for position, number in zip(index.tolist(), appended[-1], strict=True):
                        kept.setdefault(position, number)
        expected = [kept[position] for position in sorted(kept)]

        view = spillcache.open(path)
        assert list(view.index) == sorted(kept)
        assert_same_rows([tree["dense"] for tree in view.batches], [dense(numbers) for numbers in appended])
        assert_every_way_of_reading(view, expected, rng)
        assert_holds(pickle.loads(pickle.dumps(view)), expected)
        if len(run) == 1:
            assert_every_way_of_reading(cache.view(), expected, rng)

        merged = spillcache.merge([path], Path(folder, "merged.zarr"))
        assert_holds(merged, expected)
        assert list(merged.index) == sorted(kept)
        assert_same_bits(zarr.open_group(Path(folder, "merged.zarr"), mode="r")["dense"][:], dense(expected))


strides = st.builds(
    lambda start, step, count, falling: range(start, start + step * count, step)[:: -1 if falling else 1],
    st.integers(0, 30),
    st.sampled_from([1, 1, 2, 3, 4, 6]),
    st.integers(1, 20),
    st.booleans(),
)


@settings(max_examples=30)
@given(run=st.lists(st.lists(strides, min_size=1, max_size=3), min_size=1, max_size=4))
def test_strides_that_overlap_read_as_sorting_and_deduplicating_would(run):
    kept = {}
    with tempfile.TemporaryDirectory() as path:
        for rank, batches in enumerate(run):
            with spillcache.SpillCache(path, rank=rank, world_size=len(run)) as cache:
                for index in batches:
                    cache.append(np.array(index) * 10 + rank, index=index)
                    kept = {position: position * 10 + rank for position in index} | kept
        view, expected = spillcache.open(path), np.array([kept[position] for position in sorted(kept)])
        assert view.index.tolist() == sorted(kept)
        for key in np.s_[:], np.s_[::-3], np.s_[-1], [0, -1, 0]:
            assert_same_bits(view["output"][key], expected[key])
        assert view.loc(list(kept))["output"].tolist() == list(kept.values())
        assert view["output"].argmax() == len(expected) - 1
        assert sorted(np.concatenate(list(view["output"].iter_batches(7, shuffle=True)))) == list(expected)


def test_strides_take_no_memory_for_each_sample(path):
    count = 12_000_000
    for rank in range(3):
        with spillcache.SpillCache(path, rank=rank, world_size=3, num_samples=count) as cache:
            cache.append(np.full(count // 3, rank, np.int8), index=range(rank, count, 3))
    work = """
        view = spillcache.open(sys.argv[1], budget_gb=0.008)
        assert view["output"][-4:].tolist() == [2, 0, 1, 2] and view.loc([7])["output"][0] == 1
        assert view["output"].mean() == 1
    """
    assert peak_growth_gb("", work, path) < 0.008 + 2 * count / 1e9


def test_five_samples_padded_to_two_ranks_read_as_five_rows_in_order(path):
    write(path, [0, 2], [4], rank=0, world_size=2)
    write(path, [1, 3], [0], rank=1, world_size=2)
    assert_holds(spillcache.open(path), range(5))


def test_length_sorted_batches_read_in_data_set_order(path):
    with spillcache.SpillCache(path) as cache:
        cache.append({"ids": np.array([[2, 2], [0, 0]])}, index=[2, 0])
        cache.append({"ids": np.array([[1, 1, 1, 1]])}, index=[1])
    assert [row.tolist() for row in spillcache.open(path)["ids"]] == [[0, 0], [1, 1, 1, 1], [2, 2]]


def test_the_lowest_rank_wins_a_repeat_even_if_it_wrote_last(path):
    for rank in [1, 0]:
        with spillcache.SpillCache(path, rank=rank, world_size=2) as cache:
            cache.append({"rank": [rank]}, index=[0])
    assert list(spillcache.open(path)["rank"]) == [0]


def test_twelve_ranks_without_an_index_join_in_numeric_order(path):
    for rank in reversed(range(12)):
        write(path, [rank], indexed=False, rank=rank, world_size=12)
    view = spillcache.open(path)
    assert_holds(view, range(12))
    assert view.index is None


def test_only_per_sample_fields_are_reordered_and_deduplicated(path):
    fields = {"edges": Field(per_sample=False), "extra": Field(optional=True)}
    with spillcache.SpillCache(path, fields=fields) as cache:
        cache.append({"x": [2, 1], "edges": np.array([9, 8, 7]), "loss": 1.0, "extra": None}, index=[2, 1])
        extra = Rows([np.ones(1), None])
        cache.append({"x": [0, 2], "edges": np.array([6]), "loss": 3.0, "extra": extra}, index=[0, 2])
    view = spillcache.open(path)
    assert list(view["x"]) == [0, 1, 2]
    assert_same_rows(view["extra"][:], [np.ones(1), None, None])
    assert list(view["edges"]) == [9, 8, 7, 6]
    assert list(view["loss"]) == [1, 3]
    with pytest.raises(ValueError, match="count some samples twice"):
        view.batch_mean("loss")


def test_fields_of_caches_written_in_different_orders_line_up(tmp_path):
    write(tmp_path / "a", [2, 0], [3, 1], fields=SMALL_CHUNKS)
    write(tmp_path / "b", [1, 3, 3], [0, 2])
    a, b = (spillcache.open(tmp_path / name)["dense"] for name in "ab")
    assert (a == b).all()
    assert_same_bits(a.map(np.add, b), 2 * dense(range(4)))


def test_a_view_of_a_writer_keeps_its_order_when_earlier_indices_arrive():
    with spillcache.SpillCache() as cache:
        cache.append(batch([9, 5]), index=[9, 5])
        early = cache.view()
        cache.append(batch([0, 7]), index=[0, 7])
        assert_holds(early, [5, 9])
        assert_holds(cache.view(), [0, 5, 7, 9])


def test_an_ordered_scan_of_shuffled_rows_names_merge_only_when_it_costs_many_passes(tmp_path):
    values = np.random.default_rng(0).random((4000, 500), np.float32)
    orders = {"shuffled": np.random.default_rng(0).permutation(4000), "reversed": np.arange(4000)[::-1]}
    orders["interleaved"] = np.arange(4000).reshape(-1, 4).T.ravel()
    for name, order in orders.items():
        with spillcache.SpillCache(tmp_path / name, fields={"x": Field(chunks=(16, 500))}) as cache:
            cache.append({"x": values[order]}, index=order)

    def scan(name, budget_gb):
        lazy = spillcache.open(tmp_path / name, budget_gb=budget_gb)["x"]
        assert_same_bits(np.concatenate(list(lazy.iter_batches(100))), values)

    with pytest.warns(UserWarning, match="merge") as caught:
        scan("shuffled", 0.001)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        scan("shuffled", 0.25)
        scan("reversed", 0.001)
        scan("interleaved", 0.001)


def test_an_index_costs_at_most_32_bytes_a_sample(path):
    count = 4_000_000
    for rank, share in enumerate(np.random.default_rng(0).permutation(count).reshape(-1, 4).T):
        with spillcache.SpillCache(path, rank=rank, world_size=4, num_samples=count) as cache:
            cache.append({"x": share.astype(np.int32)}, index=share)
    work = f"""
        view = spillcache.open(sys.argv[1], budget_gb=0.016)
        assert view["x"][[5, -1]].tolist() == [5, {count - 1}]
        assert view["x"].argmax() == {count - 1}
    """
    assert peak_growth_gb("", work, path) < 0.016 + SLACK_GB + 32 * count / 1e9
