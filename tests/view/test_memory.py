"""Describing, comparing and handing over stay within the budget, on caches of twenty times that."""

import numpy as np
import pytest

import spillcache
from tests.lazy.caches import noise
from tests.support import SLACK_GB, peak_growth_gb

BUDGET_GB = 0.008
# The libraries are loaded and used once beforehand: their own code is not what is measured.
SETUP = f"""
import pyarrow.parquet, xarray, zarr
path, out = sys.argv[1:]
view = spillcache.open(path, budget_gb={BUDGET_GB})
small = view.take([0]).assign({{"n": [1]}}).select(["n"])
small.export(out + "small.parquet"), small.as_zarr()["n"][:], small.to_xarray()
"""
LOOK = """
assert view.describe()["x"].count == view["x"].size
assert not spillcache.compare(view, view.assign({"x": view["x"] + 1, "r": view["r"] * 2}), rtol=0.1).equal
view.export(out + "x.npy", ["x"])
x = view.as_zarr()["x"]
x[-1, ..., -5:], view.to_xarray()["x"][..., 0].values, view.as_zarr()["r/values"][-5:]
"""
ARROW = """
assert sum(map(len, view.to_arrow())) == view.num_samples
view.export(out + "all.parquet")
"""


def ordinary():
    rows = spillcache.Rows([noise(1 + at % 60, 16) for at in range(1000)])
    return [{"x": noise(1000, 500).round(), "r": rows, "text": ["word " * 300] * 1000}] * 32


def huge_rows():
    return [{"x": np.ones((1, 4, 5_000_000), np.float32), "r": spillcache.Rows([np.ones(10_000_000)])}]


@pytest.mark.parametrize(
    ("batches", "work"), [(ordinary, LOOK + ARROW), (huge_rows, LOOK)], ids=["ordinary", "huge"]
)
def test_within_the_budget(path, tmp_path, batches, work):
    with spillcache.SpillCache(path, budget_gb=0.05) as cache:
        for batch in batches():
            cache.append(batch)
    assert cache.stats().total_gb >= 20 * BUDGET_GB
    assert peak_growth_gb(SETUP, work, path, f"{tmp_path}/") < BUDGET_GB + SLACK_GB


def test_a_zarr_chunk_of_strings_is_sized_for_the_longest_run_of_them(path):
    texts = ["a"] * 30_000 + ["b" * 100_000] * 200
    with spillcache.SpillCache(path) as cache:
        cache.append({"text": texts})
    array = spillcache.open(path, budget_gb=BUDGET_GB).as_zarr()["text"]
    assert array.chunks[0] * 100_000 < BUDGET_GB * 1e9
    assert array[29_999:30_001].tolist() == texts[29_999:30_001]
