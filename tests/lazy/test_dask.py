"""`to_dask()` hands a lazy array to Dask, in this process or on a cluster."""

import os
import sys

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster

import spillcache
from tests.lazy.caches import in_ram, noise, store
from tests.support import assert_same_bits


def test_every_layout_becomes_a_dask_array(arrays):
    lazy, values = arrays
    array = lazy.to_dask(dtype=values.dtype)
    assert (array.shape, array.dtype) == (values.shape, values.dtype)
    assert_same_bits(array.compute(), values)
    assert_same_bits(array[::-2, ..., None].compute(), values[::-2, ..., None])


def test_it_reads_nothing_until_computed_and_its_blocks_fit_the_budget(path, reads):
    values = noise(4000, 500)
    lazy = store(path, {"x": values}, 1000, view_gb=0.002)["x"]
    reads.clear()
    array = lazy.to_dask()
    assert reads.nbytes == 0
    assert np.prod(array.chunksize) * values.itemsize <= 2e6
    assert array.max().compute() == values.max()
    assert 0 < reads.nbytes < 1.1 * values.nbytes


def test_dask_never_mistakes_one_array_for_another(path):
    values = noise(9, 2)
    view = store(path, {"x": values, "y": -values})
    lazy = [view["x"], view["y"], view["x"] + 1, view["x"] + 2, view.take(slice(None, None, -1))["x"]]
    computed = dask.compute(*(array.to_dask() for array in lazy))
    assert_same_bits(computed, [values, -values, values + 1, values + 2, values[::-1]])


def test_worker_processes_analyse_a_cache_of_several_ranks(path, tmp_path):
    logits, label = noise(3000, 200), np.arange(3000) % 200
    for rank in range(2):
        share = np.arange(rank, 3000, 2)
        with spillcache.SpillCache(path, rank=rank, world_size=2) as cache:
            cache.append({"logits": logits[share], "label": label[share]}, index=share)
    view = spillcache.open(path, budget_gb=0.002)

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path / "dask")}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        array = view["logits"].to_dask()
        accuracy = (array.argmax(axis=1) == view["label"].to_dask()).mean()
        assert accuracy.compute() == (logits.argmax(axis=1) == label).mean()
        assert_same_bits(array.compute(), logits)
        readers = view["label"].map(lambda block: np.full(len(block), os.getpid())).to_dask().compute()
        assert os.getpid() not in readers


@pytest.mark.parametrize(
    ("package", "convert"), [("dask", lambda v: v["x"].to_dask()), ("pandas", lambda v: v.to_pandas())]
)
def test_a_missing_package_names_the_extra_to_install(monkeypatch, package, convert):
    for name in {package, *(name for name in sys.modules if name.startswith(f"{package}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"spillcache\[{package}\]"):
        convert(in_ram({"x": np.arange(3)}))
