"""zarr, Dask and xarray read a view as it reads itself."""

import asyncio
import json
import pickle

import dask.array as da
import numpy as np
import pytest
import xarray
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype

import spillcache
from tests.lazy.caches import in_ram, noise, store
from tests.support import assert_same_bits
from tests.view.runs import INDEX, as_lists, columns_of, samples, two_ranks


def rows_of(node):
    """As the manual says to read them."""
    if isinstance(node, zarr.Array):
        return node[:].tolist()
    values = node["values"][:]
    if "missing" in node:
        return [
            None if gone else text for text, gone in zip(values.tolist(), node["missing"][:], strict=True)
        ]
    offsets, shapes = node["offsets"][:], node["shapes"][:]
    return [
        None if shape[0] < 0 else values[offsets[at] : offsets[at + 1]].reshape(shape).tolist()
        for at, shape in enumerate(shapes)
    ]


def test_zarr_reads_any_view(shown):
    view, data = shown
    group = view.as_zarr()
    found = {key: rows_of(node) for key, node in group.members() if key != "_spillcache"}
    assert found | {"words": list(map(json.loads, found["words"]))} == columns_of(data)
    assert group["grid"].dtype == np.float32
    assert dict(group.attrs) == {"model": "m"}
    if view.index is not None:
        assert_same_bits(group["_spillcache/index"][:], view.index)


def test_dask_reads_it_also_after_pickling(run):
    logits = pickle.loads(pickle.dumps(da.from_zarr(run.as_zarr()["logits"])))
    assert_same_bits(logits.compute(), samples()["logits"])


def test_many_chunks_and_only_those_that_are_asked_for(path, reads):
    data = {"tall": noise(700, 1000), "wide": noise(700, 1)[:3] * noise(1, 300_001)}
    tall = store(path, {"x": data["tall"]}, 700, view_gb=0.002).take(slice(None, None, -1)).as_zarr()["x"]
    reads.clear()
    assert_same_bits(tall[5], data["tall"][-6])
    assert reads.nbytes < data["tall"].nbytes / 2
    assert_same_bits(da.from_zarr(tall).compute(), data["tall"][::-1])
    wide = store(path.with_name("wide"), {"x": data["wide"]}, view_gb=0.002).as_zarr()["x"]
    assert (wide.nchunks, wide.nchunks_initialized) == (6, 6)
    assert_same_bits(wide[:], data["wide"])


def test_names_that_zarr_forbids_and_fields_that_are_not_per_sample():
    with spillcache.SpillCache() as cache:
        cache.append(
            {"zarr.json": np.arange(2), "..": np.ones(2), "out": (np.zeros(2), np.ones(2)), "loss": 0.5}
        )
    found = {name: node[:].tolist() for name, node in cache.view().as_zarr().members(None) if name != "out"}
    assert found == {"%7Aarr.json": [0, 1], ".%2E": [1, 1], "out/0": [0, 0], "out/1": [1, 1], "loss": [0.5]}


def test_a_none_that_a_function_gives_late_is_not_shown_as_an_empty_string():
    view = in_ram({"id": np.arange(300)}, 300)
    names = view["id"].map(lambda ids: np.array([None if n == 299 else "x" for n in ids], object))
    with pytest.raises(ValueError, match="None after its first rows"):
        view.assign({"name": names}).as_zarr()["name"][:]


def test_the_store_keeps_zarrs_contract():
    group = in_ram({"x": np.arange(6, dtype=np.uint8)}).as_zarr()
    ranges = [None, RangeByteRequest(1, 3), OffsetByteRequest(4), SuffixByteRequest(1)]
    asked = [("x/c.0", each) for each in ranges] + [
        (key, None) for key in ("x/c.1", "x/c.0.0", "y/zarr.json", "x")
    ]

    async def ask(store):
        found = await store.get_partial_values(default_buffer_prototype(), asked)
        return [None if data is None else list(data.to_bytes()) for data in found], [
            k async for k in store.list()
        ]

    assert asyncio.run(ask(group.store)) == (
        [[0, 1, 2, 3, 4, 5], [1, 2], [4, 5], [5], None, None, None, None],
        ["zarr.json", "x/zarr.json", "x/c.0"],
    )
    with pytest.raises(ValueError, match="read-only"):
        group["x"][0] = 1


def test_xarray_reads_any_view(shown):
    view, data = shown
    dataset = view.to_xarray()
    assert {key: as_lists(dataset[key].values) for key in dataset} == columns_of(data)
    assert dataset["grid"].dims == ("sample", "grid_axis1", "grid_axis2")
    assert ("sample" in dataset.coords) == (view.index is not None)


def test_the_engine_reads_no_values_when_it_opens(path, run, reads):
    data = samples()
    run.save(path)
    reads.clear()
    spillcache.open(path)
    opening = reads.nbytes
    dataset = xarray.open_dataset(path, engine="spillcache", drop_variables="raw", budget_gb=0.1)
    assert reads.nbytes == 2 * opening
    assert (set(data) - set(dataset), dataset.attrs) == ({"raw"}, {"model": "m"})


@pytest.mark.parametrize("chunks", [None, {}], ids=str)
def test_the_engine_reads_ranks_in_data_set_order(path, chunks):
    two_ranks(path, data := samples())
    dataset = xarray.open_dataset(path, engine="spillcache", chunks=chunks)
    assert_same_bits(dataset["sample"].values, INDEX)
    assert_same_bits(dataset["logits"].values, data["logits"])
    chosen = dataset.sel(sample=INDEX[[9, 2, 9]]).isel(grid_axis1=-1, grid_axis2=slice(None, None, -2))
    assert_same_bits(chosen["grid"].values, data["grid"][[9, 2, 9], -1, ::-2].astype(np.float32))
    assert as_lists(chosen["tokens"].values) == as_lists(data["tokens"][at] for at in (9, 2, 9))
    assert dataset["text"].sel(sample=INDEX[3]).values == data["text"][3]


def test_a_field_that_is_named_like_a_dimension():
    dataset = in_ram({"sample": np.ones((2, 3)), "sample_": np.arange(2)}).to_xarray()
    assert {name: dataset[name].shape for name in dataset} == {"sample__": (2, 3), "sample_": (2,)}


def test_the_engine_tells_a_cache_from_what_it_was_before(path):
    store(path, {"x": np.zeros(4)})
    opened = []
    for value in 1, 3:
        spillcache.add_fields(path, {"y": np.full(4, value)}, overwrite=True)
        dataset = xarray.open_dataset(
            path, engine="spillcache", chunks={}, decode_times=False, decode_cf=False
        )
        opened.append(dataset["y"].persist())
    assert (opened[1] - opened[0]).values.tolist() == [2] * 4
