"""Caches that gain samples, on one rank or several, and added fields that catch up."""

import numpy as np
import pytest

import spillcache
from spillcache import IncompleteCacheError, SchemaError, SpillCache, StaleCacheError
from tests.cache.named import assert_holds, batch, dense, fill, ragged, stream, update
from tests.support import assert_same_bits, assert_same_rows

OLD, NEW = list("dbfa"), list("ec")


def is_finished(path):
    return spillcache.open(path, partial=True).complete


def test_a_later_list_may_add_drop_and_reorder_and_each_sample_keeps_its_place(path):
    update(path, OLD)
    before = spillcache.open(path)
    assert update(path, list("eacd")) == NEW
    assert_holds(spillcache.open(path), OLD + NEW)
    assert_holds(before, OLD)
    assert update(path, OLD[::-1]) == []
    assert_holds(spillcache.open(path), OLD + NEW)


def test_dropping_a_sample_that_cannot_be_computed_finishes_the_cache(path):
    update(path, OLD, list("dfa"))
    assert not is_finished(path)
    assert update(path, list("dfa")) == []
    assert_holds(spillcache.open(path), list("dfa"))
    assert update(path, OLD) == ["b"]
    assert_holds(spillcache.open(path), OLD)


def test_a_writer_that_fails_before_its_first_batch_leaves_the_cache_finished(path):
    update(path, OLD)
    with pytest.raises(NameError), SpillCache(path, mode="a", index=OLD + NEW):
        raise NameError
    assert_holds(spillcache.open(path), OLD)


def test_a_stream_may_be_listed_later_and_go_on_as_a_stream(path):
    stream(path, OLD)
    assert update(path, list("ebc")) == NEW
    with SpillCache(path, mode="a") as cache:
        assert cache.pending(list("zab")) == ["z"]
        fill(cache, ["z"])
        cache.flush()
        assert not is_finished(path)
    assert_holds(spillcache.open(path), [*OLD, *NEW, "z"])


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 2), (2, 1), (3, 2), (2, 3)])
def test_any_number_of_ranks_grow_a_listed_cache(path, before, after):
    for rank in range(before):
        update(path, OLD, OLD[rank::before], rank=rank, world_size=before)
    names = [*"uvw", *OLD, *"xyz"]
    for rank in reversed(range(after)):
        update(path, names, names[rank::after], rank=rank, world_size=after)
        assert is_finished(path) == (rank == 0)
    assert_holds(spillcache.open(path), [*OLD, *"uvwxyz"])


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("kind", ["count", "positions", "names", "no index"])
def test_a_cache_is_unfinished_while_one_rank_has_grown_and_the_other_has_not(path, kind, first):
    def work(rank, numbers):
        options = {"num_samples": numbers.stop} if kind == "count" else {}
        own = list(map(str, numbers[rank::2])) if kind == "names" else list(numbers[rank::2])
        with SpillCache(path, mode="a", rank=rank, world_size=2, **options) as cache:
            cache.append({"n": np.array(own, int)}, index=None if kind == "no index" else own)

    for numbers in (range(10), range(10, 20), range(20, 24)):
        work(first, numbers)
        assert spillcache.open(path, partial=True).num_samples == numbers.stop - len(numbers) // 2
        assert not is_finished(path)
        work(1 - first, numbers)
        assert sorted(spillcache.open(path)["n"].tolist()) == list(range(numbers.stop))


def test_unlisted_names_keep_their_places_when_ranks_add_more(path):
    for rank, names in enumerate(["db", "fa"]):
        stream(path, list(names), rank=rank, world_size=2)
    assert_holds(spillcache.open(path), OLD)
    for rank, names in enumerate(["ea", "c"]):
        stream(path, list(names), rank=rank, world_size=2)
    assert_holds(spillcache.open(path), OLD + NEW)


def test_a_straggler_does_not_bring_back_an_older_list(path):
    update(path, OLD, rank="any")
    update(path, OLD + NEW, ["e"], rank="any")
    with SpillCache(path, mode="a", index=OLD, rank="any") as cache:
        fill(cache, OLD[:2])
    assert not is_finished(path)
    update(path, OLD + NEW, rank="any")
    assert_holds(spillcache.open(path), OLD + NEW)


def test_tasks_go_back_to_an_older_list_once_a_rank_has_opened_it(path):
    update(path, OLD, rank="any")
    update(path, OLD + NEW, [], rank="any")
    assert not is_finished(path)
    SpillCache(path, mode="a", index=OLD).close()
    assert_holds(spillcache.open(path), OLD)


def test_unlisted_names_of_any_writers_get_their_places_at_finish(path):
    with SpillCache(path, mode="a", rank="any") as one, SpillCache(path, mode="a", rank="any") as other:
        fill(other, list("db"))  # the first to bring a batch comes first
        fill(one, list("fad"))
    assert not is_finished(path)
    assert_holds(spillcache.finish(path), OLD)
    stream(path, list("eac"), rank="any")
    assert not is_finished(path)
    assert_holds(spillcache.finish(path), OLD + NEW)


def test_a_retried_task_without_an_index_cannot_exceed_the_count(path):
    def work(rank):
        with SpillCache(path, mode="a", rank=rank, world_size=2, num_samples=10) as cache:
            cache.append(np.arange(5) + 5 * rank)

    work(0)
    work(1)
    with pytest.raises(SchemaError, match="at most num_samples=10"):
        work(0)
    assert spillcache.open(path)["output"].tolist() == list(range(10))


def test_a_task_that_ran_twice_beside_another_never_reads_as_finished(path):
    options = {"mode": "a", "world_size": 2, "num_samples": 10}
    with SpillCache(path, rank=0, **options) as one, SpillCache(path, rank=1, **options) as other:
        one.append(np.tile(np.arange(5), 2))
        other.append(np.arange(5, 10))
    with pytest.raises(IncompleteCacheError, match="stored twice"):
        spillcache.open(path)


@pytest.mark.parametrize("options", [{}, {"rank": "any"}, {"rank": 1, "world_size": 2}])
def test_a_cache_with_a_fingerprint_refuses_a_writer_that_has_none(path, options):
    update(path, OLD, fingerprint="model 1")
    with pytest.raises(StaleCacheError, match="'model 1', not None"):
        update(path, OLD + NEW, **options)
    assert_holds(spillcache.open(path), OLD)


def test_the_outputs_of_two_models_are_saved_as_neither_s(tmp_path):
    for name in "ab":
        stream(tmp_path / name, [name], fingerprint=name)
    spillcache.concatenate([spillcache.open(tmp_path / name) for name in "ab"]).save(tmp_path / "both")
    for name in "ab":
        with pytest.raises(StaleCacheError):
            SpillCache(tmp_path / "both", mode="a", fingerprint=name)


def derived(view, calls=None):
    def total(rows):
        if calls is not None:
            calls.append(len(rows))
        return rows.sum(axis=1) + rows[:, 0]

    return {"first": view["x"].map(total), "twice": view["tokens"] * 2}


def assert_derived(view):
    assert_same_bits(view["first"], dense(view.index)[:, 0])
    assert_same_rows(view["twice"][:], [row * 2 for row in ragged(view.index)])


@pytest.fixture
def grown(path):
    update(path, OLD)
    spillcache.add_fields(path, derived(spillcache.open(path)))
    update(path, NEW + OLD)
    return spillcache.open(path)


READS = {
    "all": lambda view: view["first"][:],
    "one": lambda view: view["first"][-1],
    "ragged": lambda view: view["twice"][-1],
    "lengths": lambda view: view["twice"].shapes,
    "sum": lambda view: view["first"].sum(),
    "sample": lambda view: view.samples[-1],
    "batches": lambda view: list(view.iter_batches(2, shuffle=True)),
    "Arrow": lambda view: view.to_arrow().read_all(),
    "pandas": lambda view: view.to_pandas(),
    "describe": lambda view: view.describe(),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_rows_that_an_added_field_lacks_are_an_error(grown, read):
    with pytest.raises(IncompleteCacheError, match="resume=True"):
        read(grown)
    read(grown.loc(OLD))


def test_the_rest_of_a_grown_cache_reads_and_shows(grown, path, tmp_path):
    assert_holds(grown, OLD + NEW)
    assert_derived(grown.loc(OLD[::-1]))
    assert "twice" in repr(grown)
    assert "twice" in grown._repr_html_()
    assert spillcache.verify(path) == []
    with pytest.raises(IncompleteCacheError, match="resume=True"):
        grown.save(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_added_fields_catch_up_by_name(grown, path):
    view = spillcache.add_fields(path, derived(grown.loc(sorted(OLD + NEW))), resume=True)
    assert_holds(view, OLD + NEW)
    assert_derived(view)
    assert_derived(spillcache.add_fields(path, derived(view), resume=True))
    assert spillcache.verify(path) == []


def test_catching_up_computes_only_what_is_lacking_and_a_few_rows(path):
    names = [f"n{number}" for number in range(3000)]
    with SpillCache(path, index=names[:2900]) as cache:
        fill(cache, names[:2900], 1000)
    spillcache.add_fields(path, derived(spillcache.open(path)), resume=True)
    update(path, names)
    calls = []
    assert_derived(spillcache.add_fields(path, derived(spillcache.open(path), calls), resume=True))
    assert 100 <= sum(calls) < 200


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda x: x[:, 1], StaleCacheError),
        (lambda x: x[:, 0] * 1.001, StaleCacheError),
        (lambda x: x[:, 0].map(np.negative), StaleCacheError),
        (lambda x: x, SchemaError),
    ],
)
def test_a_field_that_is_computed_in_another_way_is_not_resumed(grown, path, change, error):
    with pytest.raises(error, match=r"'first'.*overwrite=True"):
        spillcache.add_fields(path, {"first": change(grown["x"].lazy)}, resume=True)
    assert_derived(spillcache.open(path).loc(OLD))
    with pytest.raises(IncompleteCacheError):
        spillcache.open(path)["first"][:]


FORMULAS = {
    "centred": (lambda x, y: x - x.mean(axis=0), False),
    "one label corrected": (
        lambda x, y: np.where((np.arange(len(x)) == 100) & (len(x) > 360), 9, y[: len(x)]),
        False,
    ),
    "labels": (lambda x, y: y[: len(x)], True),
    "text": (lambda x, y: list(map(str, y[: len(x)])), True),
    "a product": (lambda x, y: x @ np.cos(np.arange(64 * 3, dtype=np.float32)).reshape(64, 3), True),
    "a softmax": (lambda x, y: x.softmax().astype("float16"), True),
    "NaN": (lambda x, y: x + np.float32("nan"), True),
}


@pytest.mark.parametrize(("formula", "resumes"), FORMULAS.values(), ids=FORMULAS)
def test_plain_arithmetic_may_differ_by_its_own_rounding_alone(path, formula, resumes):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((400, 64), np.float32), rng.integers(5, size=400)

    def grow(rows):
        with SpillCache(path, mode="a") as cache:
            cache.append(rows)
        field = formula(spillcache.open(path)["output"], y)
        return spillcache.add_fields(path, {"f[0]": field}, resume=True)["f[0]"], field

    grow(x[:360])
    if resumes:
        found, field = grow(x[360:])
        np.testing.assert_array_equal(found[360:], field[360:])
    else:
        with pytest.raises(StaleCacheError, match="overwrite=True"):
            grow(x[360:])


@pytest.mark.parametrize("output", [lambda x: x, lambda x: (x, x)])
def test_a_copy_without_the_added_fields_takes_the_same_outputs_again(path, tmp_path, output):
    with SpillCache(path) as cache:
        cache.append(output(dense(OLD)), index=OLD)
    view = spillcache.add_fields(path, {"more": np.arange(4)})
    view.select(list(cache.view())).loc(OLD[1:]).save(tmp_path / "copy")
    with SpillCache(tmp_path / "copy", mode="a") as cache:
        cache.append(output(dense(NEW)), index=NEW)
    assert cache.view().index.tolist() == OLD[1:] + NEW


def test_a_field_need_not_cover_samples_that_the_list_has_dropped(grown, path):
    with pytest.raises(ValueError, match="'c'"):
        spillcache.add_fields(path, derived(grown.loc(list("ed"))), resume=True)
    update(path, list("ed"))
    assert_derived(spillcache.add_fields(path, derived(grown.loc(list("ed"))), resume=True).loc(list("abde")))


def test_a_plain_array_is_refused_once_the_list_has_another_order(grown, path):
    names = NEW + OLD
    with pytest.raises(ValueError, match="assign"):
        spillcache.add_fields(path, {"name": names})
    view = spillcache.add_fields(path, {"name": grown.loc(names).assign({"name": names})["name"]})
    assert view["name"].tolist() == OLD + NEW


def test_an_added_row_is_lacking_once_another_copy_of_its_sample_is_read(path):
    options = {"world_size": 2, "index": OLD, "mode": "a"}
    update(path, OLD, rank=1, world_size=2)
    spillcache.add_fields(path, derived(spillcache.open(path)))
    with SpillCache(path, rank=0, **options) as cache:
        cache.append(batch(["b"]) | {"x": dense(["b"]) + 1}, index=["b"])
    view = spillcache.open(path)
    assert_derived(view.loc(list("dfa")))
    with pytest.raises(IncompleteCacheError):
        view.loc(["b"])["first"][0]
    view = spillcache.add_fields(path, derived(view), resume=True)
    assert_same_bits(view["first"], view["x"][:].sum(axis=1) + view["x"][:, 0])


@pytest.mark.parametrize("indexed", [False, True])
def test_added_fields_catch_up_without_names(path, indexed):
    for numbers in ([4, 2], [0, 5], [3]):
        with SpillCache(path, mode="a") as cache:
            cache.append(batch(numbers), index=numbers if indexed else None)
        view = spillcache.add_fields(path, derived(spillcache.open(path)), resume=True)
        assert_same_bits(view["first"], view["x"][:, 0])
    assert view.num_samples == 5
