"""Consecutive and scattered rows take shortcuts, which must agree with NumPy at every edge."""

import numpy as np
import pytest

import spillcache
from spillcache import Field, SpillCache
from tests.support import assert_same_bits


@pytest.mark.parametrize(("width", "chunk_rows"), [(5, 70), (300, 7)])
def test_runs_and_scattered_rows_across_chunks_blocks_and_shards(path, width, chunk_rows):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((400 * chunk_rows, width), np.float32)
    starts = rng.permutation(len(x) - 20)[:60]
    runs = np.concatenate([np.arange(start, start + rng.integers(1, 20)) for start in starts])
    keys = [slice(at, at + n) for at in range(0, len(x), 16 * chunk_rows - 1) for n in (1, 9, 9 * chunk_rows)]
    keys += [runs, np.tile(runs, 2), np.sort(runs), runs[::-1], starts, (starts, slice(1, 4))]
    keys += [np.sort(np.tile(runs, 2)), np.flatnonzero(np.arange(len(x)) % 211 < 150)]
    with SpillCache(path, budget_gb=x.nbytes / 2e9, fields={"x": Field(chunks=(chunk_rows, width))}) as cache:
        cache.append({"x": x})
        partly_in_ram = cache.view()["x"]
        for key in keys:
            assert_same_bits(partly_in_ram[key], x[key])
    assert len(list(path.glob("x/c.*"))) > 1
    stored = spillcache.open(path)["x"]
    for key in keys:
        assert_same_bits(stored[key], x[key])
