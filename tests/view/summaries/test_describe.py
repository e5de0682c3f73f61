"""`describe` gives NumPy's figures, from one pass."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spillcache
from tests.lazy.caches import in_ram, noise, store
from tests.support import files_in


def assert_describes(found, values, missing=0):
    finite = values[np.isfinite(values)]
    assert (found.count, found.missing) == (values.size, missing)
    assert (found.nan, found.inf) == (np.isnan(values).sum(), np.isinf(values).sum())
    counts, edges = found.histogram
    if not finite.size:
        assert (found.min, found.max, found.mean, found.std, counts.sum()) == (None, None, None, None, 0)
        return
    assert (found.min, found.max) == (finite.min().item(), finite.max().item())
    wide = finite.astype(np.float64)
    scale = np.abs(wide).max() or 1
    assert found.mean / scale == pytest.approx((wide / scale).mean(), abs=1e-12)
    assert found.std / scale == pytest.approx((wide / scale).std(), abs=1e-12)
    assert (counts.sum(), len(counts) <= 16) == (finite.size, True)
    assert counts.tolist() == np.histogram(wide, edges)[0].tolist()


def test_every_kind_of_field_in_every_kind_of_view(shown):
    view, data = shown
    summary = view.describe()
    assert set(summary) == set(data)
    for key, rows in data.items():
        present = [row for row in rows if row is not None]
        if key == "words":
            present = [word for row in present for word in row]
        if key in ("text", "note", "raw", "words"):
            present = list(map(len, present))
            assert summary[key].of == "lengths"
        values = np.concatenate(present or [[]], axis=None)
        assert_describes(summary[key], values, sum(row is None for row in rows))


@settings(max_examples=40)
@given(
    st.lists(st.floats(allow_subnormal=False, width=32), min_size=1, max_size=5),
    st.sampled_from([1e-250, 1, 1e250]),
)
def test_pieces_of_any_ranges_merge_exactly(centres, scale):
    values = np.concatenate(
        [centre * scale * (1 + noise(40_000, dtype=np.float64) / 8) for centre in centres]
    )
    assert_describes(in_ram({"x": values}, len(values)).describe()["x"], values)


@pytest.mark.parametrize(
    "values",
    [
        np.array([-1.7e308, 1.7e308, 0]),
        np.array([5e-324, 0, 1e-310]),
        np.full(100_000, 0.1),
        np.zeros(3, np.float32),
        np.array([np.nan, -np.inf]),
        np.array([0, 2**64 - 1], np.uint64),
        np.array([-(2**63), 2**63 - 1]),
        1e9 + noise(200_000, dtype=np.float64),
    ],
    ids=lambda values: f"{values.dtype}:{values[0]:.2g}",
)
def test_extreme_values(values):
    assert_describes(in_ram({"x": values}, len(values)).describe()["x"], values)


def test_small_integers_get_a_bin_each_and_complex_numbers_their_magnitudes():
    summary = in_ram({"label": np.array([3, 5, 5, 6]), "z": np.array([3 + 4j, 1j, -1, np.nan])}).describe()
    assert [each.tolist() for each in summary["label"]["histogram"]] == [[1, 0, 2, 1], [3, 4, 5, 6, 7]]
    assert (summary["z"].max, summary["z"].nan, summary["z"].of) == (5, 1, "magnitudes")


def test_keys_choose_fields_also_those_that_are_not_per_sample():
    with spillcache.SpillCache() as cache:
        for loss in (1.0, 4.0):
            cache.append({"out": {"a": np.arange(3), "b": np.ones(3)}, "loss": loss})
    summary = cache.view().describe(["loss", "out/a*"])
    assert {path: entry.mean for path, entry in summary.items()} == {"out/a": 1, "loss": 2.5}
    assert summary == cache.view().describe(list(summary)) != cache.view().take([0]).describe()
    with pytest.raises(KeyError, match="'los' matches no field"):
        cache.view().describe(["los"])


def test_rows_that_are_larger_than_the_budget(path):
    dense, rows = noise(2, 3, 300_000), [noise(400_000, 2), noise(3, 2)]
    dense[1, 2, -1] = np.nan
    summary = store(path, {"dense": dense, "ragged": rows}, view_gb=0.002).describe()
    assert_describes(summary["dense"], dense.ravel())
    assert_describes(summary["ragged"], np.concatenate(rows, axis=None))


def test_it_reads_a_shuffled_cache_once_with_the_fields_computed_from_it(path, reads):
    data = {"x": noise(8000, 500), "r": [noise(1 + at % 200, 4) for at in range(8000)]}
    view = store(path, data, 1000, index=np.random.default_rng(0).permutation(8000), view_gb=0.03)
    view = view.assign({"best": view["x"].lazy.max(axis=1), "half": view["x"] / 2, "twice": view["r"] * 2})
    reads.clear()
    assert view.describe()["half"].max == data["x"].max() / 2
    assert 0.9 < reads.nbytes / sum(files_in(path).values()) < 1.15


@pytest.mark.parametrize("least", [np.int64(2**62), np.int64(-(2**63)), np.uint64(2**64 - 200_000)])
def test_large_integers_are_not_rounded_on_the_way(least):
    steps = np.arange(150_000) // 1000 + 511
    found = in_ram({"id": least + steps.astype(least.dtype)}, len(steps)).describe()["id"]
    assert found.std == pytest.approx(steps.std())
    counts, edges = found.histogram
    assert counts.tolist() == np.histogram(steps, [int(edge) - int(least) for edge in edges])[0].tolist()
