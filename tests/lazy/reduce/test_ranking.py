"""Quantiles of more values than fit are exact, and take few passes."""

import numpy as np
import pytest

from tests.lazy.caches import noise, store


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_quantile_takes_few_passes_in_any_shape(path, reads, dtype):
    values = (noise(2000, 500) * 1e6).astype(dtype)
    x = store(path, {"x": values}, 1000, view_gb=0.002, compression="none")["x"]
    for same in [x, x.T.ravel()]:
        reads.clear()
        assert np.quantile(same, 0.3, method="lower") == np.quantile(values, 0.3, method="lower")
        assert reads.nbytes < (4.1 if dtype == np.int64 else 3.1) * values.nbytes


def test_lanes_of_ties_and_of_nan(path):
    values = noise(300_000, 4)
    values[:, 1], values[:, 3], values[::3, 0] = np.nan, np.nan, np.nan
    x = store(path, {"x": values}, 100_000, view_gb=0.002)["x"]
    for ours, theirs in [(x, values), (x.round().clip(0, 1), values.round().clip(0, 1))]:
        with pytest.warns(RuntimeWarning, match="All-NaN"):
            found = [np.nanquantile(each, [0, 0.4, 1], axis=0, method="higher") for each in (ours, theirs)]
        np.testing.assert_array_equal(*found)
    assert np.quantile(x, [], axis=0).shape == (0, 4)
