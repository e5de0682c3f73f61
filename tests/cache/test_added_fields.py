"""`add_fields` and `drop_fields`."""

import io
import json
import os
import pickle
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import xarray
import zarr

import spillcache
from spillcache import (
    CacheNotFoundError,
    IncompleteCacheError,
    Rows,
    SchemaError,
    SpillCache,
    StaleCacheError,
    add_fields,
    drop_fields,
)
from spillcache._command import main
from tests.store.durability.disk import files_of
from tests.support import SLACK_GB, assert_same_bits, assert_same_rows, peak_growth_gb

X = np.arange(24, dtype=np.float32).reshape(6, 4)
TOKENS = [np.arange(i % 3 * 2).reshape(-1, 2) + i for i in range(6)]
# The batches of each rank.
LAYOUTS = {
    "plain": [[[0, 1, 2], [3, 4, 5]]],
    "shuffled": [[[4, 0, 2], [5, 1, 3]]],
    "ranks and repeats": [[[4, 0], [2, 4]], [[3, 1, 0], [5]]],
}


def write(path, layout="ranks and repeats"):
    for rank, batches in enumerate(ranks := LAYOUTS[layout]):
        with SpillCache(path, rank=rank, world_size=len(ranks)) as cache:
            for index in batches:
                batch = {"x": X[index], "tokens": Rows([TOKENS[i] for i in index]), "loss": 1.0}
                cache.append(batch, index=None if layout == "plain" else index)
    return spillcache.open(path)


def contents(path):
    """Every file but the locks and the ledger, which only ever gains versions."""
    return {name: data for name, data in files_of(path).items() if data != b"" and "/ledger" not in name}


@pytest.fixture
def view(path):
    return write(path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kind_of_field_reads_back_beside_its_sample_and_nothing_is_rewritten(path, layout, tmp_path):
    view = write(path, layout)
    before, names = contents(path), [f"é{i}" * i for i in range(6)]
    given = {
        "lazy": (view["x"] * 2, X * 2),
        "stored": (view["x"], X),
        "array": (X[:, 0].astype(ml_dtypes.bfloat16),) * 2,
        "empty": (X[:, :0],) * 2,
        "numbers": (list(range(6)), np.arange(6)),
        "names": (names, names),
        "ragged": (view["tokens"], TOKENS),
        "ragged lazy": (view["tokens"] + 1, [row + 1 for row in TOKENS]),
        "rows": (TOKENS[::-1],) * 2,
        "some": ([None, *TOKENS[1:]],) * 2,
        "group/inner": (X[:, 1],) * 2,
    }
    added = add_fields(path, {name: value for name, (value, _) in given.items()})
    assert contents(path).items() >= before.items()
    assert spillcache.verify(path) == []
    merged = spillcache.merge(path, tmp_path / "merged")
    for found in added, spillcache.open(path), pickle.loads(pickle.dumps(added)), merged:
        assert list(found.fields) == ["x", "tokens", "loss", *given]
        for name, (_, wanted) in given.items():
            assert_same_rows(found[name][:], list(wanted))
            assert_same_rows(found.take([4, 1])[name][:], [wanted[4], wanted[1]])
        assert_same_bits(found.samples[4]["lazy"], X[4] * 2)
        assert_same_bits(found["loss"], view["loss"])
    assert list(added.assign({"group/inner": X}).samples[0]) == list(added.samples[0])
    assert list(added.batches[0]) == list(view) == ["x", "tokens", "loss"]
    assert_same_bits(zarr.open_group(tmp_path / "merged", mode="r")["lazy"][:], X * 2)


def test_a_bare_output_gets_siblings(path):
    with SpillCache(path) as cache:
        cache.append(X)
    assert add_fields(path, {"first": X[:, 0]}).samples[1].keys() == {"output", "first"}
    assert_same_bits(drop_fields(path, "first").samples[1], X[1])


def test_caches_with_added_fields_merge_with_each_other(tmp_path):
    for name, index in ("a", [4, 0, 2]), ("b", [1, 5, 3]):
        with SpillCache(tmp_path / name) as cache:
            cache.append({"x": X[index], "loss": 1.0}, index=index)
    a, b = (spillcache.open(tmp_path / name) for name in "ab")
    add_fields(tmp_path / "a", {"y": a["x"] + 1})
    with pytest.raises(SchemaError, match="'y'"):
        spillcache.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "merged")
    merged = spillcache.merge([tmp_path / "a", b.assign({"y": b["x"] + 1})], tmp_path / "merged")
    assert_same_bits(merged["y"], X + 1)
    assert list(merged["loss"]) == [1, 1]


def test_stock_readers_never_find_one_beside_the_other_fields(path):
    add_fields(path, {"y": write(path, "plain")["x"] + 1})
    assert set(zarr.open_group(path, mode="r").keys()) == {"x", "tokens", "loss", "_spillcache"}
    tree = xarray.open_datatree(path, engine="zarr", consolidated=False, chunks=None)
    assert sum("y" in node.data_vars for node in tree.subtree) == 1


def test_info_lists_them(path, view, capsys):
    add_fields(path, {"y": X})
    assert main(["info", "--json", str(path)]) == 0
    assert json.loads(capsys.readouterr().out)["fields"]["y"]["disk_nbytes"] > 0


def test_a_name_is_replaced_only_if_asked_and_open_views_stay_as_they_were(path, view):
    first = add_fields(path, {"y": X, "z": X})
    with pytest.raises(SchemaError, match=r"'y'.*overwrite=True"):
        add_fields(path, {"y": X + 1})
    second = add_fields(path, {"y": first["y"] + 1}, overwrite=True)
    assert "y" not in view
    assert_same_bits(first["y"], X)
    assert_same_bits(second["y"], X + 1)
    assert_same_bits(second["z"], X)


def test_dropping_frees_the_space_and_leaves_the_others(path, view):
    before = contents(path)
    old = add_fields(path, {"Score": X, "score": X + 1, "more/a": X, "more/b": X})
    add_fields(path, {"last": X})
    assert list(drop_fields(path, ["Score", "more", "l*"]).fields) == ["x", "tokens", "loss", "score"]
    assert_same_bits(spillcache.open(path)["score"], X + 1)
    assert spillcache.verify(path) == []
    assert len([name for name in contents(path) if "added-" in name and name.endswith("c.0.0")]) == 1
    for name in "Score", "more/a":
        with pytest.raises(StaleCacheError, match="dropped"):
            old[name][:]
    drop_fields(path, "score")
    assert contents(path) == before


@pytest.mark.parametrize("keys", ["x", ["y", "typo"]])
def test_only_added_fields_can_be_dropped(path, view, keys):
    add_fields(path, {"y": X})
    before = contents(path)
    with pytest.raises(KeyError, match=r"no added field.*'y'"):
        drop_fields(path, keys)
    assert contents(path) == before


def test_a_writer_that_goes_on_shows_them_for_the_samples_that_have_them(path):
    write(path, "plain")
    add_fields(path, {"y": X})
    with SpillCache(path, mode="a", attrs={"note": "kept"}) as cache:
        assert_same_bits(cache.view()["y"], X)
        cache.append({"x": X[:1], "tokens": Rows(TOKENS[:1]), "loss": 1.0})
        assert_same_bits(cache.view()["y"][:6], X)
    with pytest.raises(IncompleteCacheError, match="resume=True"):
        spillcache.open(path)["y"][6]
    assert drop_fields(path, "*").num_samples == 7


def test_replacing_the_cache_takes_them_with_it(path, view):
    add_fields(path, {"y": X})
    with SpillCache(path, mode="w") as cache:
        cache.append({"x": X})
    assert list(spillcache.open(path)) == ["x"]
    assert not list(path.rglob("added*"))


def broken(block):
    if len(block) and block.max() > 20:
        raise ZeroDivisionError
    return block


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        (lambda view: {"y": X[:5]}, ValueError, r"'y'.*\b6\b.*\b5\b"),
        (lambda view: {"y": view["loss"]}, ValueError, "'y'"),
        (lambda view: {"y": view.take(slice(None, None, -1))["x"]}, ValueError, "same samples"),
        (lambda view: {"x": X}, SchemaError, r"'x'.*another name"),
        (lambda view: {"loss": X}, SchemaError, r"'loss'.*another name"),
        (lambda view: {"x/y": X}, ValueError, "'x"),
        (lambda view: {"old/y": X}, ValueError, "'old"),
        (lambda view: {"y": [object()] * 6}, (TypeError, ValueError), "'y'"),
        (lambda view: {"y": X.astype("datetime64[s]")}, (TypeError, ValueError), "'y'"),
        (lambda view: {"y" * 2000: X}, ValueError, "1,024"),
        (lambda view: {"y/" * 40 + "y": X}, ValueError, "32 levels"),
        (lambda view: {"y": X, "y/z": X}, ValueError, "'y/z'"),
        (lambda view: {}, ValueError, "at least one"),
        (lambda view: X, TypeError, "fields"),
        (lambda view: {"y": X, "z": view["x"].map(broken)}, ZeroDivisionError, None),
    ],
)
def test_bad_input_changes_nothing(path, view, fields, error, message):
    add_fields(path, {"old": X})
    before = contents(path)
    with pytest.raises(error, match=message):
        add_fields(path, fields(view), overwrite=True)
    assert contents(path) == before


def test_an_error_of_the_callers_function_is_not_taken_for_the_disks(path, view):
    def missing(block):
        return open(path / "weights.npy") if len(block) and block.max() > 20 else block

    with pytest.raises(FileNotFoundError, match=r"weights\.npy"):
        add_fields(path, {"y": view["x"].map(missing)})


def test_the_cache_must_be_there_and_finished(path):
    for change in lambda path: add_fields(path, {"y": X}), lambda path: drop_fields(path, "*"):
        with pytest.raises(CacheNotFoundError):
            change(path)
        assert not path.exists()
    with SpillCache(path, rank=1, world_size=2) as cache:
        cache.append(X)
    with pytest.raises(IncompleteCacheError, match="rank 0"):
        add_fields(path, {"y": X})


def test_a_read_only_cache_is_a_write_error(path, view, monkeypatch):
    real = os.open

    def read_only(name, flags, *args, **options):  # permissions would not stop root
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(30, "Read-only file system", name)
        return real(name, flags, *args, **options)

    monkeypatch.setattr(os, "open", read_only)
    with pytest.raises(spillcache.WriteError, match=r"cannot add fields.*Read-only.*save"):
        add_fields(path, {"y": X})


def test_fields_of_another_commit_are_never_shown_and_can_be_dropped(path, tmp_path):
    with SpillCache(path, num_samples=6) as cache:
        cache.append({"x": X[:3]}, index=[0, 1, 2])
    copy = shutil.copytree(path, tmp_path / "copy")
    for where, index in (path, [3, 4, 5]), (copy, [5, 4, 3]):
        with SpillCache(where, mode="a") as cache:
            cache.append({"x": X[index]}, index=index)
    add_fields(copy, {"y": X})
    for folder in (*copy.glob("_spillcache/added-*"), copy / "_spillcache/state/ledger"):
        shutil.copytree(folder, path / folder.relative_to(copy))
    with pytest.raises(IncompleteCacheError, match=r"'y'.*resume=True"):
        spillcache.open(path)["y"][3]
    assert_same_bits(drop_fields(path, "*")["x"], X)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("stream", "progress"), [(Terminal, True), (Terminal, False), (io.StringIO, True)])
def test_a_progress_bar_shows_only_on_a_terminal(path, view, monkeypatch, stream, progress):
    monkeypatch.setattr(sys, "stderr", shown := stream())
    add_fields(path, {"y": X}, progress=progress).save(path.with_name("saved"), progress=progress)
    wanted = stream is Terminal and progress
    assert ("adding fields" in shown.getvalue(), "saving" in shown.getvalue()) == (wanted, wanted)


def test_twenty_budgets_of_shuffled_rows_are_read_once_for_all_fields_within_the_budget(path):
    budget_gb, count, rng = 0.008, 10_000, np.random.default_rng(0)
    row = rng.integers(2**31, size=2000, dtype=np.int32)
    with SpillCache(path, budget_gb=0.05, compression="none") as cache:
        for index in rng.permutation(count).reshape(-1, 1000):
            x = row ^ index[:, None].astype(np.int32)
            tokens = Rows(x, mask=np.arange(2000) < 1999 - index[:, None] % 2)
            cache.append({"x": x, "tokens": tokens, "id": list(map(str, index))}, index=index)
    setup = f"""
        import psutil
        process, view = psutil.Process(), spillcache.open(sys.argv[1], budget_gb={budget_gb})
        x = view["x"]
        fields = {{"a": x + 1, "b": x.lazy.max(axis=1), "c": view["tokens"] + 1, "d": view["id"] + "!"}}
        def passes(work):
            before = process.io_counters().read_chars
            work()
            return (process.io_counters().read_chars - before) / {20 * budget_gb * 1e9}
    """
    work = f"""
        options = {{"budget_gb": {budget_gb}, "compression": "none"}}
        read = passes(lambda: spillcache.add_fields(sys.argv[1], fields, **options))
        assert 0.9 < read < 1.2, read
        read = passes(lambda: view.assign(fields).select(list(fields)).save(sys.argv[2], **options))
        assert read < 3.5, read
    """
    assert peak_growth_gb(setup, work, path, path.with_name("saved")) < budget_gb + SLACK_GB
    for view in spillcache.open(path), spillcache.open(path.with_name("saved")):
        assert_same_bits((view["a"][:, 7] - 1) ^ row[7], np.arange(count, dtype=np.int32))
        assert_same_bits(view["c"][2345], (row ^ 2345)[:1998] + 1)
        assert view["d"][2345] == "2345!"


def test_rows_that_a_function_draws_at_random_are_stored_as_it_gave_them(path):
    with SpillCache(path) as cache:
        cache.append({"id": np.arange(50)})
    rng, given = np.random.default_rng(0), []

    def draw(number):
        given.append(np.full(rng.integers(5), number))
        return given[-1]

    drawn = spillcache.open(path)["id"].map_rows(draw, ragged=True)
    given.clear()
    assert_same_rows(add_fields(path, {"drawn": drawn})["drawn"][:], given)


@pytest.mark.parametrize(
    "rows", [[2**63 + 1, 1], [2**62 + 1, 0.5], [[2**63 + 1], [1, 2]], [[2**63 + 1, 1], None]]
)
def test_integers_in_a_list_are_never_rounded(path, rows):
    with SpillCache(path) as cache:
        cache.append({"id": np.arange(2)})
    with pytest.raises(ValueError, match=r"'hash'.*would round \d{19}"):
        add_fields(path, {"hash": rows})


def test_new_names_that_overlap_each_other_are_refused(path):
    with SpillCache(path) as cache:
        cache.append({"id": np.arange(2)})
    with pytest.raises(SchemaError, match="fields has both 'p' and 'p/q'"):
        add_fields(path, {"p": [1, 2], "p/q": [3, 4]})
