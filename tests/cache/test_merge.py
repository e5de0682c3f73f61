"""`merge` streams caches and views into one ordered, single-part cache."""

import ml_dtypes
import numpy as np
import pytest
import zarr

import spillcache
from spillcache import Field, Rows, SpillCache
from tests.store.ranks.samples import assert_holds, batch, dense, write
from tests.support import SLACK_GB, assert_same_bits, assert_same_rows, files_in, peak_growth_gb


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "merged.zarr"


def assert_nothing_opens(dest):
    with pytest.raises((spillcache.CacheNotFoundError, spillcache.IncompleteCacheError)):
        spillcache.open(dest)


def test_ranks_become_one_ordered_array_for_stock_zarr(path, dest):
    write(path, [4, 0], [2], rank=0, world_size=2, attrs={"split": "test"})
    write(path, [3, 1], [0], rank=1, world_size=2, attrs={"split": "test"})
    before = files_in(path)
    merged = spillcache.merge(path, dest)
    assert files_in(path) == before
    assert sorted(dest.parent.iterdir()) == [dest, path]

    spillcache.remove(path)
    for view in [merged, spillcache.open(dest)]:
        assert_holds(view, range(5))
        assert (view.complete, view.attrs, list(view.index)) == (True, {"split": "test"}, [0, 1, 2, 3, 4])
    assert_same_bits(zarr.open_group(dest, mode="r")["dense"][:], dense(range(5)))
    assert spillcache.verify(dest) == []


def test_indexed_sources_interleave_whether_paths_or_views(tmp_path, dest):
    write(tmp_path / "a", [6, 0])
    write(tmp_path / "b", [4, 1, 4])
    with SpillCache() as cache:
        cache.append(batch([9, 3]), index=[9, 3])
    merged = spillcache.merge([tmp_path / "a", str(tmp_path / "b"), cache.view()], dest)
    assert_holds(merged, [0, 1, 3, 4, 6, 9])
    assert list(merged.index) == [0, 1, 3, 4, 6, 9]


def test_sources_without_an_index_follow_each_other_and_keep_their_batches(tmp_path, dest):
    write(tmp_path / "a", [5, 6], [], [7], indexed=False)
    write(tmp_path / "b", [1], indexed=False)
    merged = spillcache.merge([tmp_path / "a", tmp_path / "b"], dest)
    assert_holds(merged, [5, 6, 7, 1])
    assert merged.index is None
    assert [list(tree["text"]) for tree in merged.batches] == [["éé5", "6"], [], ["é7"], ["é1"]]


@pytest.mark.parametrize("indexed", [False, True])
def test_a_subset_is_saved_as_it_reads(path, dest, indexed):
    write(path, [0, 1, 2], [3, 4, 5], indexed=indexed, num_samples=6)
    spillcache.merge(spillcache.open(path).take([1, 4, 5]), dest)
    assert_holds(spillcache.open(dest), [1, 4, 5])


def test_a_subset_keeps_its_own_order_and_repeats(path, dest):
    write(path, [0, 1, 2], [3, 4, 5], indexed=False)
    assert_holds(spillcache.merge(spillcache.open(path).take([4, 1, 4]), dest), [4, 1, 4])


def test_moving_samples_keeps_the_batches_weights(path, dest):
    with SpillCache(path) as cache:
        cache.append({"x": [3, 1, 2], "loss": 1.0}, index=[3, 1, 2])
        cache.append({"x": [0, 4], "loss": 6.0}, index=[0, 4])
    assert spillcache.merge(path, dest).batch_mean("loss") == 3


def test_moving_samples_keeps_the_other_fields_but_not_the_batches(path, dest):
    with SpillCache(path, fields={"edges": Field(per_sample=False)}) as cache:
        cache.append({"x": [3, 1, 2], "loss": 1.0, "note": "a", "edges": np.array([9])}, index=[3, 1, 2])
        cache.append({"x": [0, 3], "loss": 6.0, "note": "b", "edges": np.array([8, 7])}, index=[0, 3])
    spillcache.merge(path, dest)
    merged = spillcache.open(dest)
    assert {key: list(field) for key, field in merged.items()} == {
        "x": [0, 1, 2, 3],
        "loss": [1, 6],
        "note": ["a", "b"],
        "edges": [9, 8, 7],
    }
    for view in merged, spillcache.open(path):
        with pytest.raises(ValueError, match="count some samples twice"):
            view.batch_mean("loss")
    with pytest.raises((AttributeError, ValueError), match="batches"):
        len(merged.batches)


def test_every_kind_of_field_survives(path, dest):
    bits = np.array([[np.nan, -0.0], [1e30, 1]], ml_dtypes.bfloat16)
    with SpillCache(path, fields={"extra": Field(optional=True)}) as cache:
        for index, extra in [([3, 0], None), ([2, 1], np.ones((2, 1)))]:
            outputs = {
                "layers": (bits, None, np.zeros((2, 0), bool)),
                "det": Rows([{"boxes": np.full((i, 4), i)} for i in index]),
                "maps": np.full((2, index[0], index[0]), index[0]),
                "raw": [bytes([i, 0]) for i in index],
                "extra": extra,
            }
            cache.append(outputs, index=index)
    assert_same_rows(spillcache.merge(path, dest).samples, list(spillcache.open(path).samples))


def test_sources_of_differing_shapes_join_as_ragged(tmp_path, dest):
    for width in [2, 3]:
        with SpillCache(tmp_path / str(width)) as cache:
            cache.append(np.ones((1, width)))
    merged = spillcache.merge([tmp_path / "2", tmp_path / "3"], dest)
    assert_same_rows(merged["output"], [np.ones(2), np.ones(3)])


def test_an_empty_source_is_fine(tmp_path, path, dest):
    write(path, [1, 0])
    write(tmp_path / "empty")
    assert_holds(spillcache.merge([tmp_path / "empty", path], dest), [0, 1])
    assert spillcache.merge(tmp_path / "empty", tmp_path / "still empty").num_samples == 0


def test_compression_is_chosen_anew(path, tmp_path):
    with SpillCache(path) as cache:
        cache.append(np.zeros((1000, 1000), np.uint8))
    sizes = {}
    for compression in ["none", "small"]:
        assert not spillcache.merge(path, tmp_path / compression, compression=compression)["output"].any()
        sizes[compression] = sum(files_in(tmp_path / compression).values())
    assert sizes["small"] < 1e5 < 1e6 <= sizes["none"]


def test_an_index_that_two_sources_share_is_named(tmp_path, dest):
    write(tmp_path / "a", [0, 4711])
    write(tmp_path / "b", [4711, 2])
    with pytest.raises(ValueError, match="4711"):
        spillcache.merge([tmp_path / "a", tmp_path / "b"], dest)
    assert not dest.exists()


def test_sources_that_disagree_are_refused(tmp_path, path, dest):
    write(path, [0], fingerprint="a")
    write(tmp_path / "stale", [1], fingerprint="b")
    write(tmp_path / "no index", [1], fingerprint="a", indexed=False)
    with SpillCache(tmp_path / "wider", fingerprint="a") as cache:
        cache.append({**batch([1]), "dense": np.ones((1, 3))}, index=[1])
    for name, error, message in [
        ("stale", spillcache.StaleCacheError, "fingerprint"),
        ("no index", spillcache.SchemaError, "index"),
        ("wider", spillcache.SchemaError, "float64"),
        ("absent", spillcache.CacheNotFoundError, "absent"),
    ]:
        with pytest.raises(error, match=message):
            spillcache.merge([path, tmp_path / name], dest)
        assert not dest.exists()


def test_an_unfinished_source_needs_to_be_opened_as_partial(path, dest):
    write(path, [2, 0], rank=0, world_size=2)
    with pytest.raises(spillcache.IncompleteCacheError):
        spillcache.merge(path, dest)
    assert_holds(spillcache.merge(spillcache.open(path, partial=True), dest), [0, 2])


def test_bad_arguments_are_refused(path, dest):
    write(path, [0])
    for sources, options in [([], {}), ([3], {}), (path, {"budget_gb": 0}), (path, {"compression": "zip"})]:
        with pytest.raises((TypeError, ValueError)):
            spillcache.merge(sources, dest, **options)
        assert not dest.exists()


def test_it_never_writes_over_anything(path, dest, tmp_path):
    write(path, [1, 0])
    write(dest, [7])
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "todo.txt").write_text("keep")
    before = files_in(tmp_path)
    for target in [path, dest, tmp_path / "notes"]:
        with pytest.raises(spillcache.CacheExistsError):
            spillcache.merge(path, target)
    assert files_in(tmp_path) == before


def test_a_damaged_source_leaves_no_result_and_no_obstacle_to_a_second_try(path, dest):
    values = np.random.default_rng(0).random((2000, 100))
    with SpillCache(path) as cache:
        cache.append(values, index=np.arange(2000)[::-1])
    sizes = files_in(path)
    shard = max(sizes, key=sizes.get)
    intact = shard.read_bytes()
    shard.write_bytes(intact[:500_000] + bytes(100) + intact[500_100:])
    with pytest.raises(spillcache.CorruptCacheError):
        spillcache.merge(path, dest)
    assert_nothing_opens(dest)

    shard.write_bytes(intact)
    assert_same_bits(spillcache.merge(path, dest)["output"], values[::-1])


@pytest.mark.parametrize("kind", ["dense", "ragged"])
def test_twenty_budgets_of_shuffled_rows_are_ordered_within_the_budget_in_about_two_passes(path, dest, kind):
    budget_gb, count, width = 0.008, 40_000, 1000
    row = np.random.default_rng(0).integers(2**31, size=width, dtype=np.int32)
    with SpillCache(path, budget_gb=0.05, compression="none") as cache:
        for number, index in enumerate(np.random.default_rng(0).permutation(count).reshape(-1, 1000)):
            trimmed = number % 2 if kind == "ragged" else 0
            cache.append({"x": row[: width - trimmed] ^ index[:, None].astype(np.int32)}, index=index)

    setup = """
        import psutil, zarr
        process = psutil.Process()
    """
    work = f"""
        before = process.io_counters().read_chars
        spillcache.merge(sys.argv[1], sys.argv[2], budget_gb={budget_gb}, compression="none")
        passes = (process.io_counters().read_chars - before) / {20 * budget_gb * 1e9}
        assert 1 <= passes < 2.5, passes
    """
    assert peak_growth_gb(setup, work, path, dest) < budget_gb + SLACK_GB

    lazy = spillcache.open(dest)["x"].padded(0)
    for column in [0, width - 2]:
        assert_same_bits(lazy[:, column] ^ row[column], np.arange(count, dtype=np.int32))
    assert sum(files_in(dest.parent).values()) < 2.1 * 20 * budget_gb * 1e9  # the scratch files are gone


def test_rows_larger_than_the_budget_merge_within_it(path, dest):
    with SpillCache(path, budget_gb=0.05) as cache:
        for i in [1, 0]:
            cache.append({"x": np.broadcast_to(np.float32(i), (1, 1000, 22_000))}, index=[i])
    work = "spillcache.merge(sys.argv[1], sys.argv[2], budget_gb=0.008)"
    assert peak_growth_gb("import zarr", work, path, dest) < 0.008 + SLACK_GB
    assert spillcache.open(dest)["x"].mean(axis=(1, 2)).tolist() == [0, 1]


def test_a_merged_cache_can_grow_unless_it_has_an_order_of_its_own(tmp_path):
    write(tmp_path / "source", [2, 1, 0], [0, 3])
    spillcache.merge(tmp_path / "source", tmp_path / "merged").take([3, 0]).save(tmp_path / "taken")
    write(tmp_path / "merged", [4], mode="a")
    assert_holds(spillcache.open(tmp_path / "merged"), range(5))
    with SpillCache(tmp_path / "taken", mode="a") as cache, pytest.raises(ValueError, match="merge the two"):
        cache.append(batch([4]), index=[4])
    assert_holds(spillcache.open(tmp_path / "taken"), [3, 0])


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: [array], np.asarray])
def test_an_array_is_refused_as_a_source_without_being_computed(path, tmp_path, wrap):
    with SpillCache(path) as cache:
        cache.append(np.arange(3))
    calls = []
    source = wrap(spillcache.open(path)["output"].map(lambda block: calls.append(1) or block))
    calls.clear()
    with pytest.raises(TypeError, match=r"sources must be.*Array|ndarray.*add_fields"):
        spillcache.merge(source, tmp_path / "merged")
    assert not calls
    assert not (tmp_path / "merged").exists()
