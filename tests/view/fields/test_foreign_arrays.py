"""Other libraries' columns, tables and chunked arrays become fields with their values intact."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import spillcache
from spillcache import BudgetWarning, Rows, SpillCache
from tests.lazy.caches import noise, store
from tests.support import SLACK_GB, assert_same_bits, assert_same_rows, peak_growth_gb
from tests.view.runs import as_lists

BIG = 2**62 + 1


def appended(path, fields, rows):
    with SpillCache(path, budget_gb=0.002) as cache:
        cache.append(fields)
    return cache.view()


def assigned(path, fields, rows):
    return store(path, {"id": np.arange(rows)}, rows).assign(fields)


def added(path, fields, rows):
    store(path, {"id": np.arange(rows)}, rows, index=np.random.default_rng(0).permutation(rows))
    return spillcache.add_fields(path, fields, budget_gb=0.002)


ways = pytest.mark.parametrize("way", [appended, assigned, added])


@ways
@pytest.mark.parametrize(
    "column", [pa.array, pl.Series, lambda rows: pa.chunked_array([rows[:1], rows[1:]], pa.array(rows).type)]
)
def test_nulls_leave_the_other_values_exact(way, column, path):
    rows = {"n": [BIG, None], "flag": [None, True], "text": ["a", None], "lists": [None, [BIG, 1]]}
    rows["words"] = [[], ["a", "b"]]
    view = way(path, {key: column(values) for key, values in rows.items()}, 2)
    assert {key: view[key].tolist() for key in rows} == rows


@ways
def test_a_table_is_a_branch(way, path):
    view = way(path, {"meta": pd.DataFrame({"n": pd.array([BIG, None], "Int64"), "p": [0.5, 1]})}, 2)
    assert (view["meta/n"].tolist(), view["meta/p"].tolist()) == ([BIG, None], [0.5, 1])


@ways
@pytest.mark.parametrize(
    "rows", [[[BIG, None], [1]], [[[1], [2, 3]], [[1]]], [[None], [[1]]], [{"a": 1}] * 2]
)
def test_rows_that_no_field_can_hold_are_refused(way, rows, path):
    with pytest.raises((TypeError, ValueError), match="field 'odd': expected"):
        way(path, {"odd": pa.array(rows)}, 2)


@ways
def test_arrow_tensors_keep_their_shape_and_paths_are_strings(way, path):
    x = noise(2, 3, 4)
    view = way(path, {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(x), "file": [path, path]}, 2)
    assert_same_bits(view["x"], x)
    assert view["file"].tolist() == [str(path)] * 2


@ways
@pytest.mark.parametrize("rows", [2, 100_000])
def test_a_dask_array_does_not_lose_its_mask(way, rows, path):
    with pytest.raises((TypeError, ValueError), match=r"(?i)masked"):
        way(path, {"x": da.ma.masked_equal(da.arange(rows), 1)}, rows)["x"][:]


@pytest.mark.parametrize("read", [pq.read_table, pl.read_parquet, pd.read_parquet])
def test_an_exported_table_appends_as_the_same_fields(run, tmp_path, read):
    view = run.assign({"wave": noise(run.num_samples, 2) * 1j, "top/p": run["logits"].lazy[:, 0]})
    if read is pd.read_parquet:  # which gives structs as dicts
        view = view.select([path for path in view.fields if path != "wave"])
    view.export(tmp_path / "table.parquet")
    table = read(tmp_path / "table.parquet")
    with SpillCache() as cache:
        for part in table[:0], table[:25], table[25:25], table[25:]:
            cache.append(part)
    assert set(cache.view().fields) == set(view.fields)
    for path, field in view.fields.items():
        found = cache.view()[path]
        assert (type(found), found.dtype) == (
            type(field),
            np.float32 if field.dtype == "f2" else field.dtype,
        ), path
        assert as_lists(found[:]) == as_lists(field[:]), path


@ways
@pytest.mark.parametrize("chunks", [(7, 300), (500, 20), (100, 100)])
@pytest.mark.parametrize(
    "library", [da.from_array, lambda x, chunks: zarr.array(x, chunks=chunks)], ids=["dask", "zarr"]
)
def test_chunked_arrays_give_their_values(way, library, chunks, path):
    x = noise(500, 300)
    view = way(path, {"x": library(x, chunks)}, 500)
    assert_same_bits(view["x"], x)
    assert_same_bits(view["x"][[400, 3, 3], ::-7], x[[400, 3, 3], ::-7])


def test_a_chunked_array_can_be_cut_into_rows(path):
    x = noise(500, 300)
    view = appended(path, Rows(da.from_array(x, 100), lengths=[1, 499]), 2)
    assert_same_rows(view["output"][:], [x[:1], x[1:]])


def test_a_chunk_beyond_the_budget_warns_and_is_computed_once(path):
    blocks = []
    x = da.ones((1000, 2200), chunks=-1).map_blocks(
        lambda block: blocks.append(block.size) or block, meta=np.ones((0, 0))
    )
    with pytest.warns(BudgetWarning, match="smaller chunks"):
        assert added(path, {"x": x}, 1000)["x"].sum() == 2_200_000
    assert blocks == [2_200_000]


def test_chunked_arrays_are_streamed(tmp_path):
    setup = """
        import dask.array as da, zarr
        x = da.ones((4000, 6000), chunks=(20, 6000))
        z = zarr.full(x.shape, 2.0, chunks=(20, 6000))
        x[:1].compute(), z[:1]
    """
    work = """
        with spillcache.SpillCache(sys.argv[1], budget_gb=0.01) as cache:
            cache.append({"x": x})
        view = spillcache.add_fields(sys.argv[1], {"z": z}, budget_gb=0.01)
        assert view.assign({"again": x})["again"].mean() == view["x"][-1, -1] == view["z"][-1, -1] / 2
    """
    assert peak_growth_gb(setup, work, tmp_path / "cache") < 0.01 + SLACK_GB
