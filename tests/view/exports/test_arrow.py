"""pyarrow, polars and DuckDB read a view, and the files that it exports, in the view's order."""

import os
import resource
import sys

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spillcache
from tests.lazy.caches import BFLOAT16, in_ram, noise, store
from tests.support import assert_same_bits
from tests.view.runs import columns_of


def through_duckdb(relation):
    def plain(value):  # it gives tuples for lists of a fixed size
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    rows = relation.fetchall()
    return {name: [plain(row[at]) for row in rows] for at, name in enumerate(relation.columns)}


def test_clients_read_any_view(shown):
    view, data = shown
    table = pa.table(view)
    table.validate(full=True)
    assert table.to_pydict() == columns_of(data)
    assert polars.DataFrame(view.to_arrow()).to_dict(as_series=False) == columns_of(data)
    assert polars.DataFrame(view).to_dict(as_series=False) == columns_of(data)
    assert through_duckdb(duckdb.sql("select * from view")) == columns_of(data)


def test_clients_read_the_parquet_file_of_any_view(shown, tmp_path):
    view, data = shown
    view.export(file := tmp_path / "out" / "preds.parquet")
    assert pq.read_table(file).to_pydict() == columns_of(data)
    assert polars.read_parquet(file).to_dict(as_series=False) == columns_of(data)
    assert through_duckdb(duckdb.read_parquet(str(file))) == columns_of(data)
    assert os.listdir(file.parent) == ["preds.parquet"]


def test_nested_fields_are_columns_named_by_path_and_per_batch_values_are_left_out():
    with spillcache.SpillCache() as cache:
        cache.append({"out": (np.arange(2), {"p": np.ones(2)}), "loss": 0.5})
    assert pa.table(cache.view()).to_pydict() == {"out/0": [0, 1], "out/1/p": [1, 1]}


def test_types(run):
    types = {
        field.name: field.type for field in run.to_arrow(["id", "grid", "hidden", "image", "words"]).schema
    }
    assert types == {
        "id": pa.int64(),
        "grid": pa.list_(pa.list_(pa.float32(), 3), 2),
        "hidden": pa.large_list(pa.list_(pa.float32(), 3)),
        "image": pa.large_list(pa.large_list(pa.float32())),
        "words": pa.large_list(pa.large_string()),
    }


def test_missing_numbers_complex_numbers_and_axes_of_length_zero(tmp_path):
    view = in_ram({"z": np.array([1 + 2j, 3j]), "none": np.ones((2, 2, 0))}).assign({"id": [2**62 + 1, None]})
    view.export(tmp_path / "odd.parquet")
    expected = {
        "z": [{"real": 1, "imag": 2}, {"real": 0, "imag": 3}],
        "none": [[[], []]] * 2,
        "id": [2**62 + 1, None],
    }
    assert pa.table(view).to_pydict() == pq.read_table(tmp_path / "odd.parquet").to_pydict() == expected


def test_it_streams(path, reads):
    data = {"x": noise(10_000, 800), "r": [np.arange(at % 5) for at in range(10_000)]}
    view = store(path, data, 1000, view_gb=0.1)
    reads.clear()
    reader = view.to_arrow()
    assert reads.nbytes < 1e6
    batches = list(reader)
    assert max(batch.nbytes for batch in batches) < 5e6
    table = pa.Table.from_batches(batches)
    assert_same_bits(table["x"].combine_chunks().flatten().to_numpy(), data["x"].ravel())
    assert table["r"].to_pylist() == [row.tolist() for row in data["r"]]


def test_a_row_beyond_the_budget_is_announced(path):
    view = store(path, {"x": np.zeros((2, 1_200_000), np.float32)}, view_gb=0.004)
    with pytest.warns(spillcache.BudgetWarning, match="one sample to Arrow"):
        assert len(view.to_arrow().read_all()) == 2


def test_npy_of_any_view(shown, tmp_path):
    view, data = shown
    for key in ("id", "flag", "grid"):
        view.export(tmp_path / "x.npy", [key], overwrite=True)
        assert_same_bits(
            np.load(tmp_path / "x.npy"), data[key].astype(np.float32) if key == "grid" else data[key]
        )


def test_npy_of_rows_that_are_larger_than_the_budget(path, tmp_path):
    x = noise(3, 5, 100_000, dtype=BFLOAT16)
    store(path, {"x": x}, index=np.array([2, 0, 1]), view_gb=0.002).export(tmp_path / "x.npy")
    assert_same_bits(np.load(tmp_path / "x.npy"), x[[1, 2, 0]].astype(np.float32))


@pytest.mark.parametrize("name", ["x.parquet", "x.npy"])
@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt, spillcache.WriteError])
def test_a_failed_export_leaves_only_what_was_there(path, tmp_path, name, failure):
    full = failure is spillcache.WriteError

    def late(block):
        if not full and block.max() >= 400_000:
            raise failure
        return block

    view = store(path, {"x": np.arange(500_000).reshape(500, -1)}, 500, view_gb=0.002)
    (folder := tmp_path / "out").mkdir()
    (folder / name).write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]) if full else limits)
    try:
        with pytest.raises(failure):
            view.assign({"x": view["x"].map(late)}).export(folder / name, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.name: file.read_text() for file in folder.iterdir()} == {name: "old"}


def test_mistakes(run, tmp_path, monkeypatch):
    (tmp_path / "old.npy").write_text("old")
    for name, keys, error, message in [
        ("old.npy", ["id"], FileExistsError, "overwrite"),
        ("x.csv", None, ValueError, r"\.parquet or \.npy"),
        ("x.npy", None, ValueError, "one field"),
        ("x.npy", ["tokens"], ValueError, "'tokens'.*padded"),
        ("x.npy", ["text"], ValueError, "'text'.*parquet"),
        ("x.parquet", ["nope"], KeyError, "nope"),
        ("x.parquet", [], ValueError, "there is none"),
    ]:
        with pytest.raises(error, match=message):
            run.export(tmp_path / name, keys)
    with pytest.raises(ValueError, match=r"'file'.*UTF-8"):
        in_ram({"file": ["a\udc80"]}).export(tmp_path / "x.parquet")
    assert os.listdir(tmp_path) == ["old.npy"]
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"spillcache\[arrow\]"):
        run.to_arrow()


@pytest.mark.parametrize("mode", [0o600, 0o664])
@pytest.mark.parametrize("name", ["x.npy", "x.parquet"])
def test_a_replaced_file_keeps_its_permissions_also_while_it_is_written(tmp_path, name, mode):
    (tmp_path / name).touch()
    (tmp_path / name).chmod(mode)
    seen = set()

    def looking(block):
        seen.update(file.stat().st_mode & 0o777 for file in tmp_path.glob(".*.partial"))
        return block

    view = in_ram({"x": np.ones(3)})
    view.assign({"x": view["x"].map(looking)}).export(tmp_path / name, overwrite=True)
    assert seen == {(tmp_path / name).stat().st_mode & 0o777} == {mode}
