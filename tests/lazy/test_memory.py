"""Reading stays within the view's budget, however large the data, a row or an intermediate value."""

import json

import numpy as np
import psutil
import pytest

import spillcache
from tests.lazy.caches import noise, store
from tests.support import SLACK_GB, run_python

BUDGET_GB = 0.016

# One process runs each step in turn. Memory that a step leaves behind counts against the later ones.
PEAKS = """
import json, sys
import ml_dtypes, numpy as np, spillcache

def status_gb(name):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(name)) * 1024 / 1e9

def drain(items):
    for _ in items:
        pass

start_gb, peaks = status_gb("VmRSS"), {}
view = spillcache.open(sys.argv[1], budget_gb=float(sys.argv[2]))
x = view["x"]
for step in sys.argv[3:]:
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    eval(step)
    peaks[step] = status_gb("VmHWM") - start_gb
print(json.dumps(peaks))
"""


def assert_within_budget(path, *steps, announced=False):
    """A `BudgetWarning` fails, unless the result and its passes are known to be `announced`."""
    allow = "import warnings; warnings.filterwarnings('ignore', 'the result of|.* passes')\n" * announced
    peaks = json.loads(run_python(allow + PEAKS, path, BUDGET_GB, *steps))
    assert len(peaks) == len(steps)
    assert {step: gb for step, gb in peaks.items() if gb > BUDGET_GB + SLACK_GB} == {}


def write(path, batches):
    with spillcache.SpillCache(path, budget_gb=0.05) as cache:
        for batch in batches:
            cache.append(batch)


def test_a_field_of_ten_budgets(path):
    batch = {"x": noise(1000, 1000).round(), "label": np.arange(1000)}
    write(path, [batch] * 40)
    assert_within_budget(
        path,
        "x.mean(axis=0)",
        "np.std(x)",
        "(np.argmax(x, 1) == view['label']).mean()",
        "x.topk(3)",
        "x.max(axis=1).argmax(), x.argmin(axis=0)",
        "x.histogram(10, range=(0, 1))",
        "x[:, 5], x[::-100], x[np.arange(len(x)), view['label'][:]]",
        "x[x > 4]",
        "x.map(lambda block, label: block[np.arange(len(block)), label], view['label']).mean()",
        "view.take(np.arange(len(x))[::-1])['x'].sum()",
        "drain(x)",
        "drain(view.samples)",
        "drain(view.batches)",
        "drain(view.iter_batches(256))",
        "drain(view.iter_batches(256, shuffle=True))",
    )


def test_expressions_that_widen_their_data(path):
    write(path, [{"x": np.ones((1000, 1000), np.int8), "label": np.ones((1000, 1), np.int8)}] * 16)
    assert_within_budget(
        path,
        "x.var(axis=0)",
        "x.astype(np.complex128).sum()",
        "x.topk(2, axis=0)",
        "(view['label'] * np.ones(1500)).max()",
        "sum(x * float(i) for i in range(8)).max()",
        "view['label'].map(lambda block: np.repeat(block.astype(float), 1500, axis=1)).max()",
        "drain((x * 1.0).iter_batches(100, shuffle=True))",
    )


def test_a_row_of_several_budgets(path):
    write(path, [{"x": np.tile(noise(1, 1, 25_000).round(), (1, 1000, 1))}])
    assert_within_budget(
        path,
        "x.sum()",
        "x.std(axis=1)",
        "x.argmax(axis=-1), x.argmax()",
        "x.topk(2)",
        "x.histogram(4, range=(0, 1))",
        "(x * np.float64(2) > x).any(axis=(0, 1))",
        "x[0, :, 90], x[:, -1], (x + 1)[0, ::50, ::50]",
        "x.joined.max(axis=0)",
    )


def test_ragged_rows_of_any_size(path):
    token = noise(1, 1, 1000).round()
    write(path, [{"x": np.tile(token, (rows, length, 1))} for rows, length in [(1, 25_000), (1, 3)]])
    assert_within_budget(
        path, "x.joined.mean(axis=0)", "x[0, :, 90]", "x.padded(0).max(axis=-1)", "x.padded(0)[:, -1]"
    )


def test_many_strings(path):
    write(path, [{"x": [f"{i:0>2000}" for i in range(1000)]}] * 50)
    assert_within_budget(
        path, "drain(x)", "(x == '7').sum()", "x[::1000]", "drain(view.iter_batches(64, shuffle=True))"
    )


@pytest.fixture(scope="module")
def too_large(tmp_path_factory):
    """Lazy arrays of eight times the machine's memory: one long row pads all the others."""
    length = 1_000_000
    rows = psutil.virtual_memory().total // length + 1
    path = tmp_path_factory.mktemp("large") / "preds.zarr"
    write(path, [{"x": np.ones((1, length)), "y": np.ones((1, 1))}, dict.fromkeys("xy", np.ones((rows, 1)))])
    view = spillcache.open(path)
    return [view["x"].padded(0), view["y"] * np.ones(length)]


@pytest.mark.parametrize(
    "load",
    [np.asarray, np.linalg.svd, np.sort, np.flip, np.cumsum, lambda a: a[:], lambda a: a[::2, 1:]],
)
def test_loading_more_than_the_machine_holds_fails_at_once_and_names_the_streaming_way(
    too_large, load, reads
):
    for lazy in too_large:
        with pytest.raises(MemoryError, match=r"iter_batches|map"):
            load(lazy)
    assert reads.nbytes < 1e6


def test_small_parts_of_such_an_array_still_read(too_large):
    padded, broadcast = too_large
    assert padded[:3, :2].tolist() == [[1, 1], [1, 0], [1, 0]]
    assert broadcast[-1].sum() == 1_000_000


def test_long_use_grows_neither_memory_nor_open_files_nor_threads(path):
    store(path, {"x": noise(600, 1000), "name": ["a"] * 600}, 100)
    code = """
        import gc, sys, threading, numpy as np, psutil, spillcache
        gc.disable()
        kept, process = spillcache.open(sys.argv[1], budget_gb=0.002), psutil.Process()

        def use(rounds):
            for i in range(rounds):
                for view in [kept, spillcache.open(sys.argv[1], budget_gb=0.002)]:
                    view["x"][i], view.samples[-i], view.take([i, 5])["x"].sum(), (view["x"] > i).any()
                    next(iter(view.iter_batches(8, shuffle=i % 2 == 0)))  # a pass that is abandoned
            for thread in threading.enumerate():  # an abandoned pass ends once its last read has
                if "ahead" in thread.name:
                    thread.join()
            print(process.memory_info().rss, process.num_fds(), process.num_threads())

        use(10)
        use(80)
    """
    early, late = np.loadtxt(run_python(code, path).splitlines())
    rss_growth, more_files, more_threads = late - early
    assert rss_growth < 10e6
    assert more_files <= 2
    assert more_threads <= 2


def test_many_readers_at_once_share_the_threads_that_one_would_use(path):
    store(path, {"x": noise(4000, 1000)}, 1000)
    code = """
        import sys, threading, spillcache
        from concurrent.futures import ThreadPoolExecutor
        x = spillcache.open(sys.argv[1], budget_gb=0.016)["x"]  # a budget that is worth two threads
        with ThreadPoolExecutor(12) as readers:
            assert set(readers.map(lambda _: len(x[:]), range(36))) == {4000}
        print(threading.active_count() - 1)
    """
    assert int(run_python(code, path)) <= 2


def test_many_fields_read_under_a_low_limit_on_open_files(path):
    store(path, {f"f{i}": np.full(3, i) for i in range(300)})
    code = """
        import resource, sys, spillcache
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        view = spillcache.open(sys.argv[1])
        print(sum(view.samples[1].values()), sum(field.max() for field in view.values()))
    """
    assert run_python(code, path).split() == [str(sum(range(300)))] * 2


def test_a_lazy_mask_of_millions_of_rows(path):
    store(path, {"x": np.arange(12_000_000, dtype=np.int8)}, 1_000_000)
    assert_within_budget(path, "x[x != 0]")


@pytest.mark.filterwarnings("ignore:.*passes over the data")
def test_the_top_rows_of_every_column(path):
    x = noise(3000, 2000)
    view = store(path, {"x": x}, 1000, view_gb=BUDGET_GB)
    assert_within_budget(path, "x.topk(1000, axis=0)", announced=True)
    with pytest.warns(spillcache.BudgetWarning, match="the result of topk takes 24.0 MB"):
        values, rows = view["x"].topk(1000, axis=0)
    np.testing.assert_array_equal(values, np.sort(x, axis=0)[:-1001:-1])
    np.testing.assert_array_equal(values, np.take_along_axis(x, rows, 0))


def test_lazy_steps_on_a_field_of_ten_budgets(path):
    mask = np.arange(256 * 256).reshape(1, 256, 256) % 3 == 0
    write(
        path, [{"x": np.tile(noise(1, 2, 256, 256).round(), (20, 1, 1, 1)), "mask": mask.repeat(20, 0)}] * 16
    )
    assert_within_budget(
        path,
        "(x.lazy.argmax(axis=1) == view['mask']).mean()",
        "x.softmax(axis=0).lazy[:, 1].max()",
        "x.transpose(0, 2, 3, 1).reshape(-1, 2).lazy[::2].sum()",
        "x.T.mean(axis=-1)",
        "spillcache.stack([x, -x], axis=1).lazy.max(axis=1).max()",
        "spillcache.concatenate([view, view])['x'].ravel().min()",
    )


def test_lazy_steps_within_a_row_of_several_budgets(path):
    write(path, [{"x": np.tile(noise(1, 1, 25_000).round(), (1, 1000, 1)), "h": noise(1, 1024, 16)}])
    assert_within_budget(
        path,
        "x.log_softmax().lazy.max(axis=-1).sum()",
        "x.reshape(1, -1).softmax().max()",
        "x.swapaxes(1, 2).lazy.mean(axis=-1).sum()",
        "(view['h'] @ np.ones((16, 32_000), np.float32)).argmax(-1)",
        "(view['h'].map(np.tanh) @ np.ones((16, 32_000), np.float32)).lazy.argmax(-1).map(np.sqrt)[:]",
    )


def test_ragged_analysis_with_one_row_of_several_budgets(path):
    token = noise(1, 1, 1000).round()
    write(path, [{"x": np.tile(token, (rows, n, 1))} for rows, n in [(300, 3), (1, 25_000), (300, 5)]])
    assert_within_budget(
        path,
        "x.mean(axis=1)",
        "x.argmax(axis=-1)[:]",
        "(x - x.mean(axis=1, keepdims=True)).max()",
        "x.regroup(x.joined.map(np.negative)).lazy[:, 1:].joined.sum()",
        "drain(view.explode(['x']).iter_batches(256, shuffle=True))",
    )


def test_millions_of_short_rows_before_long_ones(path):
    short = {"x": spillcache.Rows(np.ones(10**6, np.uint8), lengths=np.ones(10**6, int))}
    write(path, [short, short, *[{"x": np.ones((10, 10**6), np.uint8)}] * 15])
    assert_within_budget(path, "x.joined[:2_000_000]")


def test_expressions_of_long_strings(path):
    write(path, [{"x": [f"{i:0>10000}" for i in range(1000)]}] * 12)
    assert_within_budget(path, "drain((x + '!').iter_batches(32))", "drain(spillcache.concatenate([x, x]))")
