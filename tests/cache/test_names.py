"""Names as an index, everywhere that an index goes."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spillcache
from spillcache import IncompleteCacheError, SchemaError, SpillCache
from spillcache._command import main
from tests.cache.named import assert_holds, batch, dense, fill, stream, update
from tests.support import files_in, peak_growth_gb

NAMES = ["dogs/2.jpg", "cats/1.jpg", "zebra", "ant", "cats/10.jpg"]
ODD = [
    "",
    " ",
    "a\0",
    "a\0\0",
    "a",
    "é",
    "e\u0301",
    "\udcff",
    "🐈",
    "<b>\x1b[2J\n",
    "../x",
    "0",
    "x" * 70_000,
]
IDS = [2**63 - 1, -5, 0, 10**12, -(2**63)]


@pytest.mark.parametrize("names", [NAMES, ODD, IDS], ids=["files", "odd", "integers"])
def test_listed_samples_read_in_the_order_of_the_list(path, names):
    with SpillCache(path, index=names) as cache:
        fill(cache, names[::-1])
        assert_holds(cache.view(), names)
    view = spillcache.open(path)
    assert_holds(view, names)
    assert_holds(view.loc([names[3], names[0], names[3]]), [names[3], names[0], names[3]])
    assert_holds(pickle.loads(pickle.dumps(view.take([2, 1]))), [names[2], names[1]])
    assert spillcache.verify(path) == []


@pytest.mark.parametrize("names", [NAMES, ODD], ids=["files", "odd"])
@pytest.mark.parametrize("temporary", [False, True])
def test_unlisted_samples_read_as_they_were_first_stored(path, names, temporary):
    with SpillCache(None if temporary else path) as cache:
        fill(cache, names)
        fill(cache, names[1:3])
    assert_holds(cache.view(), names)
    assert_holds(pickle.loads(pickle.dumps(cache.view())), names)


def test_a_temporary_cache_takes_a_list():
    with SpillCache(index=NAMES) as cache:
        assert cache.pending(NAMES) == NAMES
        fill(cache, NAMES[::-1])
    assert cache.view().complete
    assert_holds(cache.view(), NAMES)


COLUMNS = {
    "tuple": tuple,
    "generator": iter,
    "fixed width": np.array,
    "objects": lambda names: np.array(names, object),
    "NumPy strings": lambda names: np.array(names, np.dtypes.StringDType()),
    "paths": lambda names: list(map(Path, names)),
    "keys": lambda names: dict.fromkeys(names).keys(),
    "Arrow": pa.array,
    "chunked Arrow": lambda names: pa.chunked_array([names[:2], names[2:]]),
    "pandas": pd.Series,
    "pandas index": pd.Index,
    "polars": pl.Series,
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_any_sequence_gives_names(path, column):
    with SpillCache(path, index=column(NAMES)) as cache:
        assert list(map(str, cache.pending(column(NAMES)))) == NAMES
        cache.append(batch(NAMES[::-1]), index=column(NAMES[::-1]))
    assert_holds(spillcache.open(path).loc(column(NAMES[1:])), NAMES[1:])


@pytest.mark.parametrize("column", [np.array, pa.array, pd.Series, pl.Series])
def test_any_sequence_gives_integer_names(path, column):
    with SpillCache(path, index=column(IDS)) as cache:
        assert list(cache.pending(column(IDS))) == IDS
        cache.append(batch(IDS[::-1]), index=column(IDS[::-1]))
    assert_holds(spillcache.open(path).loc(column(IDS[1:])), IDS[1:])


@pytest.mark.parametrize(
    ("options", "error", "shown"),
    [
        ({"index": ["a", "b", "a"]}, ValueError, "'a' at places 0 and 2"),
        ({"index": NAMES, "num_samples": 4}, ValueError, "num_samples=4 names, got 5"),
        ({"index": [7, 8]}, SchemaError, "a string for each sample.* 7"),
        ({"index": ["a", 7]}, TypeError, "7 at place 1"),
        ({"index": ["a", None]}, TypeError, "None at place 1"),
        ({"index": pa.array(["a", None])}, TypeError, "None at place 1"),
        ({"index": [b"a"]}, TypeError, "b'a' at place 0"),
        ({"index": [1.5]}, TypeError, "1.5 at place 0"),
        ({"index": {"a", "b"}}, TypeError, "a sequence"),
        ({"index": "id"}, TypeError, "'id'"),
    ],
)
def test_a_bad_list_shows_the_offender_and_changes_nothing(path, options, error, shown):
    update(path, NAMES)
    before = files_in(path)
    with pytest.raises(error, match=shown):
        SpillCache(path, mode="a", **options)
    assert files_in(path).keys() == before.keys()
    assert_holds(spillcache.open(path), NAMES)
    assert update(path, NAMES) == []


@pytest.mark.parametrize(
    ("index", "shown"),
    [
        (["ant", "bee"], "'bee'"),
        ([0, 1], "a string for each sample, got 0"),
        (["ant"], "1"),
        (None, "an index"),
    ],
)
def test_a_batch_with_bad_names_is_refused_and_the_cache_goes_on(path, index, shown):
    with SpillCache(path, index=NAMES) as cache:
        fill(cache, NAMES[:2])
        with pytest.raises(SchemaError, match=shown):
            cache.append(batch(["ant", "bee"]), index=index)
        fill(cache, NAMES[2:])
    assert_holds(spillcache.open(path), NAMES)


def test_names_and_positions_do_not_mix(path):
    with SpillCache(path) as cache:
        fill(cache, [0, 1])
        with pytest.raises(SchemaError, match=r"integer position.*'ant'"):
            fill(cache, ["ant"])
    with pytest.raises(SchemaError, match=r"integer position.*'dogs/2\.jpg'"):
        SpillCache(path, mode="a", index=NAMES)
    with pytest.raises((TypeError, KeyError), match="'ant'"):
        spillcache.open(path).loc(["ant"])


def test_loc_names_what_is_absent(path):
    update(path, NAMES)
    with pytest.raises(KeyError, match="'bee'"):
        spillcache.open(path).loc(["ant", "bee"])


@pytest.mark.parametrize("index", [[7, 7, 9], ["a", "a", "b"]])
def test_one_index_for_two_samples_is_refused(path, index):
    with SpillCache(path) as cache:
        with pytest.raises(SchemaError, match=f"repeat of index {index[0]!r}"):
            cache.append({"x": np.arange(3.0)}, index=index)
        assert cache.num_samples == 0


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("reopened", [False, True])
@pytest.mark.parametrize("index", [[0, 1], ["a", "b"]])
def test_a_sample_cannot_be_stored_again_with_other_values(path, index, reopened, listed):
    options = {"mode": "a", "index": index if listed else None}
    cache = SpillCache(path, **options)
    fill(cache, index)
    if reopened:
        cache.close()
        cache = SpillCache(path, **options)
    with cache:
        with pytest.raises(SchemaError, match="other values"):
            cache.append(batch(index) | {"x": dense(index[::-1])}, index=index)
        cache.append(batch(index) | {"x": dense(index) * np.float32(1 + 1e-6)}, index=index)
    assert_holds(spillcache.open(path), index)


def test_an_unfinished_cache_names_what_it_lacks(path):
    update(path, NAMES, NAMES[:3])
    with pytest.raises(IncompleteCacheError, match=r"2 of the 5 listed samples .*'ant', 'cats/10\.jpg'"):
        spillcache.open(path)
    assert_holds(spillcache.open(path, partial=True), NAMES[:3])


@pytest.fixture
def pair(tmp_path):
    update(tmp_path / "a", NAMES)
    stream(tmp_path / "b", [*NAMES[:0:-1], "bee"])
    return spillcache.open(tmp_path / "a"), spillcache.open(tmp_path / "b")


def test_arrays_combine_only_where_their_names_agree(pair):
    a, b = pair
    with pytest.raises(ValueError, match="loc"):
        a["x"] - b["x"]
    assert not (a.loc(NAMES[1:])["x"] - b.loc(NAMES[1:])["x"]).any()
    assert (a.drop_index()["x"] - b["x"]).any()


def test_compare_lines_samples_up_by_name(pair):
    a, b = pair
    changed = b.assign({"x": b["x"] + (b.index == "zebra")[:, None].astype(np.float32)})
    assert spillcache.compare(a.loc(NAMES[1:]), b.loc(NAMES[:0:-1])).equal
    report = spillcache.compare(a, changed)
    assert a.take(report["x"].worst).index.tolist() == ["zebra"]
    assert "x: the worst are 'zebra'" in str(report)
    assert "worst" not in str(report).splitlines()[1]
    assert (report.samples_only_in_a.tolist(), report.samples_only_in_b.tolist()) == (NAMES[:1], ["bee"])


def test_saving_and_merging_keep_names(pair, tmp_path):
    a, b = pair
    assert_holds(a.take([3, 0, 3]).save(tmp_path / "some"), ["ant", NAMES[0], "ant"])
    assert_holds(spillcache.concatenate([a, b]).save(tmp_path / "all"), [*a.index, *b.index])
    with pytest.raises(SchemaError, match=r"'cats/10\.jpg'"):
        spillcache.merge([a, b], tmp_path / "merged")
    assert_holds(spillcache.merge([a, b.loc(["bee"])], tmp_path / "merged"), [*NAMES, "bee"])
    assert update(tmp_path / "merged", ["wasp", *NAMES]) == ["wasp"]
    assert_holds(spillcache.open(tmp_path / "merged"), [*NAMES, "bee", "wasp"])


def test_exports_carry_names(pair, tmp_path):
    view = pair[0].assign({"y": np.arange(5)}).take([4, 1])
    names = [NAMES[4], NAMES[1]]
    assert view.to_pandas().index.tolist() == names
    assert view.to_xarray()["sample"].values.tolist() == names
    assert view.as_zarr()["_spillcache/index"][:].tolist() == names
    assert view.to_arrow(["x"]).read_all()["index"].to_pylist() == names
    view.export(tmp_path / "some.parquet")
    assert pq.read_table(tmp_path / "some.parquet")["index"].to_pylist() == names
    assert main(["export", str(tmp_path / "a"), str(tmp_path / "a.parquet"), "--index", "name"]) == 0
    assert pq.read_table(tmp_path / "a.parquet").to_pydict().popitem() == ("name", NAMES)


def test_names_stay_text_where_they_are_shown(path, tmp_path, capsys):
    names = ["<b>\x1b[2J", "<i>\x1b[2J"]
    update(path, names, names[:1])
    assert main(["info", str(path)]) == 3
    unfinished = spillcache.open(path, partial=True)
    update(path, names)
    view = spillcache.open(path)
    view.take([1]).save(tmp_path / "other")
    assert main(["diff", str(path), str(tmp_path / "other")]) == 4
    printed = capsys.readouterr().out
    assert all(repr(name)[1:-1] in printed for name in names)
    assert "\x1b" not in printed + repr(unfinished)
    html = unfinished._repr_html_() + spillcache.compare(path, tmp_path / "other")._repr_html_()
    assert all(f"&lt;{tag}&gt;\\x1b" in html and f"<{tag}>\\x1b" not in html for tag in "bi")


def test_opening_and_loc_make_no_string_for_each_sample(path):
    count = 400_000
    names = [f"corpus/shard-{n % 977}/document-{n}.txt" for n in range(count)]
    with SpillCache(path) as cache:
        for at in range(0, count, 50_000):
            cache.append({"n": np.arange(at, at + 50_000)}, index=names[at : at + 50_000])
    work = """
        found = spillcache.open(sys.argv[1], budget_gb=0.004).loc(wanted)
        assert found["n"].tolist() == list(range(0, 400_000, 400)) and found.index.tolist() == wanted
    """
    setup = "wanted = [f'corpus/shard-{n % 977}/document-{n}.txt' for n in range(0, 400_000, 400)]"
    assert peak_growth_gb(setup, work, path) < 0.015 + count * 32e-9
