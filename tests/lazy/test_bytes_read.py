"""A chunk is read only when it is needed, and once. The data is uncompressed, so bytes read are rows read."""

import numpy as np
import pytest

import spillcache
from tests.lazy.caches import noise, store
from tests.support import assert_same_bits

CHUNK_NBYTES = 16 * 1024 * 4
X, Y = noise(2048, 1024), noise(2048, 1024, seed=1)
LOGITS = noise(8, 64, 4096)
s_ = np.s_


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reads")
    options = {"chunks": {"x": (16, 1024), "y": (16, 1024)}, "compression": "none"}
    order = np.random.default_rng(0).permutation(len(X))
    store(folder / "ordered", {"x": X, "y": Y}, 256, **options)
    store(folder / "shuffled", {"x": X[order], "y": Y[order]}, 256, index=order, **options)
    store(folder / "wide", {"logits": LOGITS}, compression="none")
    store(folder / "ragged", {"logits": [row[i:] for i, row in enumerate(LOGITS)]}, compression="none")
    return folder


@pytest.fixture
def view(folder):
    return spillcache.open(folder / "ordered", budget_gb=0.002)


def test_opening_and_building_expressions_read_no_data(folder, reads):
    view = spillcache.open(folder / "ordered")
    lazy = np.exp(view["x"] * 2 - view["y"]).astype(np.float16) > np.ones(1024)
    assert (lazy.shape, lazy.dtype, len(view.samples), len(view.batches)) == (X.shape, bool, 2048, 8)
    assert view.take([5, 900])["x"].nbytes == 8192
    assert reads.nbytes < CHUNK_NBYTES
    lazy[0]
    assert reads.nbytes >= 2 * CHUNK_NBYTES


@pytest.mark.parametrize(
    ("index", "chunks"),
    [
        (100, 1),
        (s_[15:17], 2),
        (s_[::512], 4),
        (s_[2000:1900:-1, 3], 8),
        ([2047, 0, 1, 2047, 0, 2046], 2),
        (np.arange(2048) % 1000 == 0, 3),
        (s_[[5, 700, 6], [1, 2, 3]], 2),
        (s_[7:7], 0),
    ],
)
def test_an_index_reads_only_its_chunks(view, reads, index, chunks):
    reads.clear()
    assert_same_bits(view["x"][index], X[index])
    assert reads.nbytes // CHUNK_NBYTES == chunks


def test_indexing_an_expression_or_a_subset_reads_only_its_chunks(view, reads):
    reads.clear()
    assert_same_bits((view["x"] + view["y"])[[3, 1500]], (X + Y)[[3, 1500]])
    assert view.take([40, 41, 900])["x"].max() == X[[40, 41, 900]].max()
    assert reads.nbytes // CHUNK_NBYTES == 6


def test_the_last_token_of_wide_rows_reads_a_small_part(folder, reads):
    assert_same_bits(spillcache.open(folder / "wide")["logits"][:, -1], LOGITS[:, -1])
    assert 0 < reads.nbytes < LOGITS.nbytes / 3


def test_part_of_a_ragged_row_reads_a_small_part(folder, reads):
    assert_same_bits(spillcache.open(folder / "ragged")["logits"][2, -1, :90], LOGITS[2, -1, :90])
    assert 0 < reads.nbytes < LOGITS[2].nbytes * 0.6


ONE_PASS = {
    "load": (1, lambda v: v["x"][:]),
    "mean": (1, lambda v: np.mean(v["x"], axis=0)),
    "std": (1, lambda v: v["x"].std()),
    "argmax": (1, lambda v: np.argmax(v["x"], 1)),
    "argmin over rows": (1, lambda v: v["x"].argmin(axis=0)),
    "topk": (1, lambda v: v["x"].topk(3)),
    "histogram": (1, lambda v: v["x"].histogram(10, range=(-1, 1))),
    "shuffled array": (1, lambda v: list(v["x"].iter_batches(50, shuffle=True))),
    "one key": (1, lambda v: list(v.iter_batches(50, keys=["y"], shuffle=True))),
    "shuffled view": (2, lambda v: list(v.iter_batches(50, shuffle=True))),
    "fields used twice": (2, lambda v: (v["x"] * v["y"] + v["x"] - np.abs(v["y"])).sum()),
    "map": (2, lambda v: (v["x"].map(np.maximum, v["y"]) - v["x"]).mean()),
}


@pytest.mark.parametrize("written", ["ordered", "shuffled"])
@pytest.mark.parametrize("name", ONE_PASS)
def test_a_pass_reads_each_chunk_once_whatever_the_written_order(folder, reads, written, name):
    fields, analysis = ONE_PASS[name]
    analysis(spillcache.open(folder / written, budget_gb=0.002))
    assert fields <= reads.nbytes / X.nbytes < fields * 1.1


@pytest.mark.parametrize(
    "scan",
    [lambda v: v["x"], lambda v: v["x"].iter_batches(7), lambda v: v.take(s_[::-1])["x"].iter_batches(7)],
    ids=["rows", "batches", "backwards"],
)
def test_small_steps_through_a_field_read_each_chunk_once(view, reads, scan):
    list(scan(view))
    assert 1 <= reads.nbytes / X.nbytes < 1.1


def test_iterating_samples_reads_each_chunk_once(view, reads):
    assert sum(1 for _ in view.samples) == len(X)
    assert 2 <= reads.nbytes / X.nbytes < 2.2


def test_reading_ahead_stops_at_the_budget(view, reads):
    batches = iter(view["x"].iter_batches(4))
    assert_same_bits(next(batches), X[:4])
    del batches
    assert 0 < reads.nbytes <= 2e6


def test_rows_in_ram_are_not_read_from_disk(path, reads):
    with spillcache.SpillCache(path) as cache:
        cache.append({"x": X[:100]})
        cache.flush()
        reads.clear()
        assert_same_bits(cache.view()["x"], X[:100])
        assert reads.nbytes == 0


@pytest.mark.parametrize("written", ["ordered", "shuffled"])
@pytest.mark.parametrize(
    "analysis",
    [
        lambda x: x.softmax().lazy.max(axis=1).mean(),
        lambda x: x.T.sum(axis=1),
        lambda x: x.lazy[:, :16].T @ x.lazy[:, :16],
        lambda x: x.reshape(-1, 128).lazy.argmax(axis=1).sum(),
        lambda x: spillcache.stack([x, x * 2], axis=1).lazy.mean(axis=1).max(),
    ],
)
def test_lazy_steps_take_one_pass(folder, reads, written, analysis):
    analysis(spillcache.open(folder / written, budget_gb=0.002)["x"])
    assert 1 <= reads.nbytes / X.nbytes < 1.25


def test_runs_in_different_orders_are_read_in_large_windows_or_warn(tmp_path, reads):
    for seed in range(3):
        order = np.random.default_rng(seed).permutation(len(X))
        store(tmp_path / str(seed), {"x": X[order]}, 256, index=order, compression="none")

    def predictions(budget_gb):
        runs = [spillcache.open(tmp_path / str(seed), budget_gb=budget_gb)["x"] for seed in range(3)]
        return (sum(runs) / 3).argmax(1)

    reads.clear()
    assert_same_bits(predictions(0.25), ((X + X + X) / 3).argmax(1))
    assert reads.nbytes < 3.3 * X.nbytes
    with pytest.warns(spillcache.BudgetWarning, match="passes over the data"):
        predictions(0.002)


@pytest.mark.parametrize("ragged", [False, True])
def test_long_rows_that_are_concatenated_side_by_side_take_one_pass(tmp_path, reads, ragged):
    data = {"x": [X, X[1:]] if ragged else np.stack([X, X])}
    x = store(tmp_path / "preds.zarr", data, view_gb=0.002, compression="none")["x"]
    reads.clear()
    total = spillcache.concatenate([x, x * 2], axis=1).sum(axis=1)
    np.testing.assert_allclose(total[0], 3 * X.sum(axis=0, dtype=np.float64))
    assert reads.nbytes < 1.25 * 4 * X.nbytes


@pytest.mark.parametrize("written", ["ordered", "shuffled"])
@pytest.mark.parametrize(
    ("passes", "analysis"),
    [
        (2, lambda x: np.flatnonzero(x > 3.5)),
        (2, lambda x: np.argwhere(x.T > 3.5)),
        (2, lambda x: np.flatnonzero(x.T.ravel() > 3.5)),
        (3, lambda x: x[x > 3.5]),
        (3, lambda x: x.T[x.T > 3.5]),
        (1, lambda x: x.T.ravel().argmax()),
        (1, lambda x: abs(x.ravel("F")).max(keepdims=True)),
        (1, lambda x: x.T.reshape(512, -1)[:]),
        (1, lambda x: np.histogram(x.T.ravel(), 5, (-1, 1))[0]),
    ],
)
def test_results_in_another_order_than_the_stored_one_take_few_passes(
    folder, reads, written, passes, analysis
):
    assert_same_bits(analysis(spillcache.open(folder / written, budget_gb=0.002)["x"]), analysis(X))
    assert reads.nbytes < 1.25 * passes * X.nbytes


@pytest.mark.parametrize(
    "analysis",
    [
        lambda x: (x.T.ravel() * x.ravel()).max(),
        lambda x: x.T.ravel().topk(3),
        lambda x: list(x.T.iter_batches(32)),
    ],
)
def test_what_takes_many_passes_warns_once_at_the_callers_line(view, reads, analysis):
    with pytest.warns(spillcache.BudgetWarning, match="passes over the data") as caught:
        analysis(view["x"])
    assert reads.nbytes > 4 * X.nbytes
    assert [warning.filename for warning in caught] == [__file__]


def test_tiles_that_take_strips_of_the_same_chunks_share_them(tmp_path, reads):
    images = X.reshape(8, 4, 256, 256)
    x = store(tmp_path / "preds.zarr", {"x": images}, view_gb=0.002, compression="none")["x"]
    reads.clear()
    assert x.transpose(0, 2, 3, 1).reshape(-1, 4).lazy[::2].max() == images[..., ::2].max()
    assert reads.nbytes < 3 * X.nbytes


def test_a_softmax_across_huge_ragged_rows_warns_if_it_is_not_linear(tmp_path):
    rows = [X.reshape(16, -1)[:7], X.reshape(16, -1)[7:]]
    x = store(tmp_path / "preds.zarr", {"x": rows}, view_gb=0.002)["x"]
    with pytest.warns(spillcache.BudgetWarning, match="passes over the data"):
        assert x.softmax(axis=1).sum() == pytest.approx(2 * rows[0].shape[1])
