"""A process grows by at most its budget plus 64 MB, whatever the amount and the shape of the data."""

import shutil

import numpy as np
import pytest

import spillcache
from tests.support import SLACK_GB, assert_same_bits, peak_growth_gb

LOGITS = "logits = np.random.default_rng(0).standard_normal((1000, 1000), dtype=np.float32)"


@pytest.fixture(autouse=True)
def _free_the_disk(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def growth_gb(path, setup, *appends, budget_gb=0.016):
    """Peak growth over opening a cache, running the lines `appends`, and closing it."""
    opening = f"with spillcache.SpillCache(sys.argv[1], mode='w', budget_gb={budget_gb}) as cache:"
    return peak_growth_gb(setup, "\n    ".join([opening, *appends]), path)


def logits_growth_gb(path, budget_gb, data_gb):
    appends = f"for _ in range({round(data_gb / 0.004)}): cache.append(logits)"
    growth = growth_gb(path, LOGITS, appends, "assert cache.stats().spilled", budget_gb=budget_gb)
    assert spillcache.open(path)["output"].nbytes == pytest.approx(data_gb * 1e9)
    return growth


@pytest.mark.parametrize(("budget_gb", "data_gb"), [(0.016, 0.064), (0.25, 0.28)])
def test_ten_times_the_data_takes_no_more_memory(path, budget_gb, data_gb):
    once, ten_times = (logits_growth_gb(path, budget_gb, factor * data_gb) for factor in (1, 10))
    assert max(once, ten_times) <= budget_gb + SLACK_GB
    assert ten_times <= once + 0.016


def test_a_large_budget_is_used_and_not_exceeded(path):
    assert 1.5 < logits_growth_gb(path, budget_gb=2, data_gb=2.4) <= 2 + SLACK_GB


@pytest.mark.parametrize("row_shape", [(384,), (70_001,)], ids=["whole rows", "rows cut in two"])
def test_the_short_block_that_ends_a_shard_wastes_none_of_the_budget(tmp_path, row_shape):
    # Full blocks of these rows nearly fill their huge pages, so rounding up to those costs little.
    batch = np.ones((2_500_000 // row_shape[0], *row_shape), np.float32)
    with spillcache.SpillCache(budget_gb=1, threads=2, tmp_dir=tmp_path) as cache:
        for _ in range(int(0.95e9 / batch.nbytes)):
            cache.append(batch)
        assert not cache.stats().spilled


def test_a_budget_is_a_limit_and_not_an_allocation(path):
    assert growth_gb(path, LOGITS, "cache.append(logits)", budget_gb=8) <= SLACK_GB


def test_twenty_times_the_budget_is_written_and_read_exactly_within_it(path):
    work = """
        with spillcache.SpillCache(sys.argv[1], budget_gb=0.016) as cache:
            for number in range(80):
                cache.append({"logits": logits + number})
        del cache
        stored = spillcache.open(sys.argv[1], budget_gb=0.016)["logits"]
        assert stored.nbytes == 20 * 0.016e9
        for number, batch in enumerate(stored.iter_batches(1000)):
            assert np.array_equal(batch, logits + number)
        assert number == 79
        assert stored.max() == logits.max() + 79
    """
    assert peak_growth_gb(LOGITS, work, path) <= 0.016 + SLACK_GB


def test_memory_stays_flat_with_the_garbage_collector_off(path):
    appends = [
        "for number in range(150):",
        "    cache.append({'a': (logits + 1, {'b': spillcache.Rows(list(logits[:, :number] + 1))})})",
        "    cache.view()['a/0'][-500:]",
        "    try: cache.append({'wrong': logits + 2})",
        "    except spillcache.SchemaError: pass",
    ]
    assert growth_gb(path, f"import gc; gc.disable(); {LOGITS}", *appends) <= 2 * 0.016 + SLACK_GB


@pytest.mark.parametrize("width", ["512", "500 + number % 13"], ids=["dense", "ragged"])
def test_five_hundred_fields_fit_the_smallest_budget(path, width):
    setup = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); {LOGITS}"
    batch = f"{{f'layer{{k}}': logits[k : k + 4, :{width}] for k in range(500)}}"
    assert growth_gb(path, setup, f"for number in range(25): cache.append({batch})") <= 0.016 + SLACK_GB
    view = spillcache.open(path)
    logits = np.random.default_rng(0).standard_normal((1000, 1000), dtype=np.float32)
    assert (len(view.fields), view.num_samples) == (500, 100)
    for k in (0, 257, 499):
        assert_same_bits(view[f"layer{k}"][99][:500], logits[k + 3, :500])


@pytest.mark.parametrize(("batches", "size"), [(60, 100_000), (1, 6_000_000)], ids=["many batches", "one"])
def test_millions_of_tiny_ragged_rows(path, batches, size):
    setup = f"lengths = np.arange({size}) % 4; values = np.arange(lengths.sum()).astype(np.int16)"
    appends = f"for _ in range({batches}): cache.append(spillcache.Rows(values, lengths=lengths))"
    assert growth_gb(path, setup, appends) <= 0.016 + SLACK_GB

    read = """
        rows = spillcache.open(sys.argv[1], budget_gb=0.016)["output"]
        assert (len(rows), len(rows.joined)) == (6_000_000, 9_000_000)
        assert [len(row) for row in rows[-4:]] == [0, 1, 2, 3]
        assert rows[5_000_001].shape == (1,)
    """
    assert peak_growth_gb("", read, path) <= 0.016 + SLACK_GB


@pytest.mark.parametrize(("batches", "size"), [(40, 50_000), (1, 2_000_000)], ids=["many batches", "one"])
def test_millions_of_strings(path, batches, size):
    setup = f"ids = [f'val/image-{{number}}.jpg' for number in range({size})]"
    assert growth_gb(path, setup, f"for _ in range({batches}): cache.append(ids)") <= 0.016 + SLACK_GB
    ids = spillcache.open(path)["output"]
    assert (len(ids), ids[-1]) == (2_000_000, f"val/image-{size - 1}.jpg")


@pytest.mark.parametrize(
    "batch",
    [
        pytest.param("big", id="a batch"),
        pytest.param("big[None]", id="one row"),
        pytest.param("big.reshape(1, -1)", id="one flat row"),
        pytest.param("big.T", id="transposed"),
        pytest.param("big.T[None]", id="one transposed row"),
        pytest.param("big[::-1, 1:]", id="reversed and sliced"),
        pytest.param("np.broadcast_to(big[0], big.shape)", id="broadcast"),
    ],
)
def test_input_far_larger_than_the_budget(path, batch):
    setup = f"big = np.arange(30_000_000, dtype=np.int32).reshape(6000, 5000); batch = {batch}"
    work = """
        with spillcache.SpillCache(sys.argv[1], budget_gb=0.016) as cache:
            cache.append(batch)
        stored = spillcache.open(sys.argv[1], budget_gb=0.016)["output"]
        assert stored.shape == batch.shape
        for part in np.s_[..., :3], np.s_[..., -3:], np.s_[-1, ..., 1234]:
            assert np.array_equal(stored[part], batch[part])
    """
    assert peak_growth_gb(setup, work, path) <= 0.016 + SLACK_GB


@pytest.mark.parametrize(
    ("batch", "field"),
    [
        pytest.param("Rows([big.T, big[:2]])", "Field()", id="a ragged row"),
        pytest.param("Rows(big.reshape(60, 100, -1), mask=big[:60, :100] % 9 > 0)", "Field()", id="masked"),
        pytest.param(
            "Rows(big[None], mask=big[:1, :1].repeat(6000, 1) == 0)", "Field()", id="one masked row"
        ),
        pytest.param("big", "Field(dtype='float32')", id="rounded"),
        pytest.param("big", "Field(batch_dim=1)", id="time-major"),
        pytest.param("big", "Field(optional=True)", id="optional"),
    ],
)
def test_options_never_copy_a_large_batch_whole(path, batch, field):
    setup = """
        from spillcache import Field, Rows
        big = np.arange(24_000_000, dtype=np.float64).reshape(6000, 4000)
    """
    work = f"""
        with spillcache.SpillCache(sys.argv[1], budget_gb=0.016, fields={{"output": {field}}}) as cache:
            cache.append({batch})
        assert cache.stats().total_gb > 0.09
    """
    assert peak_growth_gb(setup, work, path) <= 0.016 + SLACK_GB


def test_turning_ragged_after_millions_of_rows(path):
    appends = "for _ in range(10): cache.append(rows)", "cache.append(rows[:1, :1])"
    assert growth_gb(path, "rows = np.ones((1_000_000, 2), np.int32)", *appends) <= 0.016 + SLACK_GB
    assert [row.tolist() for row in spillcache.open(path)["output"][-2:]] == [[1, 1], [1]]


@pytest.mark.parametrize(
    ("setup", "batch"),
    [
        ("x = np.ones((1_000_000, 2), 'f4')", "Rows(x)"),
        ("x, ones = np.ones((8_000_000, 1), 'f4'), np.ones(8_000_000, 'i1')", "Rows(x, lengths=ones)"),
        ("x = np.ones((4000, 16_000), 'i1')", "Rows(x, mask=x)"),
    ],
    ids=["an array", "lengths", "a mask of integers"],
)
def test_millions_of_rows_in_one_batch(path, setup, batch):
    assert growth_gb(path, setup, f"cache.append(spillcache.{batch})") <= 0.016 + SLACK_GB


def test_rounding_hundreds_of_fields_holds_one_at_a_time(path):
    work = """
        fields = {"*": spillcache.Field(dtype="float32")}
        with spillcache.SpillCache(sys.argv[1], budget_gb=0.016, fields=fields) as cache:
            cache.append(dict.fromkeys(range(100), x))
    """
    assert peak_growth_gb("x = np.ones((500, 1000))", work, path) <= 0.016 + SLACK_GB
