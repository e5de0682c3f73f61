"""Views pickle small, and work in other threads and processes."""

import copy
import gc
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import spillcache
from tests.lazy.caches import append_all, noise, store
from tests.support import assert_same_bits, assert_same_rows, files_in, run_python

X = noise(4000, 250)
DATA = {"x": X, "tokens": [np.arange(i % 4) for i in range(4000)], "name": [f"n{i}" for i in range(4000)]}

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    return store(tmp_path_factory.mktemp("shared") / "preds.zarr", DATA, 500, view_gb=0.002)


def in_a_fork(function):
    """What `function` returns or raises in a forked child."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def answer():
        try:
            sender.send(function())
        except Exception as error:
            sender.send(error)

    child = context.Process(target=answer)
    child.start()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def small_copy(thing):
    payload = pickle.dumps(thing)
    assert len(payload) < 5000
    return pickle.loads(payload)


def test_a_view_and_all_it_gives_pickle_small_even_after_use(view):
    assert_same_bits(view["x"], X)
    assert_same_bits(small_copy(view)["x"], X)
    assert_same_bits(small_copy(view["x"]), X)
    assert_same_bits(small_copy(np.abs(view["x"] - 1).map(np.sqrt)), np.sqrt(np.abs(X - 1)))
    assert_same_bits(small_copy(view.take(slice(5, None, 2)))["x"], X[5::2])
    assert_same_bits(small_copy(view.take([9, 2]))["x"], X[[9, 2]])
    assert_same_rows(small_copy(view["tokens"])[:9], DATA["tokens"][:9])
    assert_same_bits(small_copy(view["tokens"].joined), np.concatenate(DATA["tokens"]))
    assert small_copy(view["tokens"].padded(-1))[1].tolist() == [0, -1, -1]
    assert small_copy(view.samples)[7]["name"] == "n7"
    assert_same_bits(small_copy(view.batches)[1]["x"], X[500:1000])
    assert_same_bits(copy.deepcopy(view)["x"][3], X[3])


def test_an_indexed_view_pickles_without_its_index(path):
    order = np.random.default_rng(0).permutation(len(X))
    assert_same_bits(small_copy(store(path, {"x": X[order]}, 500, index=order))["x"], X)


def test_a_pickle_opens_in_another_process_and_folder_without_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "view.pickle").write_bytes(pickle.dumps(store("preds.zarr", {"x": np.arange(9)})))
    code = """
        import pathlib, pickle, sys
        print(pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())["x"].sum(), "torch" in sys.modules)
    """
    assert run_python(code, tmp_path / "view.pickle", cwd=tmp_path.parent).split() == ["36", "False"]


def test_a_view_keeps_working_after_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    view = store("preds.zarr", {"x": X[:9]})
    monkeypatch.chdir(tmp_path.parent)
    assert_same_bits(view["x"], X[:9])


def test_a_pickle_keeps_its_rows_when_the_cache_grows_and_goes_stale_when_it_is_replaced(path):
    payload = pickle.dumps(store(path, {"x": X[:9]}))
    store(path, {"x": X[9:30]}, mode="a")
    assert_same_bits(pickle.loads(payload)["x"], X[:9])
    store(path, {"x": -X[:9]}, mode="w")
    with pytest.raises(spillcache.StaleCacheError):
        pickle.loads(payload)["x"][:]


def test_uncommitted_rows_refuse_pickling_and_forks_until_they_are_flushed(path):
    with spillcache.SpillCache(path) as cache:
        cache.append({"x": X[:9]})
        view = cache.view()
        with pytest.raises(Exception, match=r"flush|close"):
            pickle.dumps(view)
        error = in_a_fork(lambda: view["x"][:])
        assert isinstance(error, Exception)
        assert "fork" in str(error)

        cache.flush()
        view = cache.view()
        assert_same_bits(small_copy(view)["x"], X[:9])
        assert_same_bits(in_a_fork(lambda: view["x"][:]), X[:9])


def test_pickling_writes_a_closed_temporary_cache_and_copies_do_not_remove_it(tmp_path):
    with spillcache.SpillCache(tmp_dir=tmp_path) as cache:
        cache.append({"x": X})
    view = cache.view()
    assert_same_bits(in_a_fork(lambda lazy=view["x"]: lazy[-3:]), X[-3:])
    assert not files_in(tmp_path)

    code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1]))['x'].argmax())"
    assert int(run_python(code, pickle.dumps(view).hex())) == X.argmax()
    assert_same_bits(small_copy(view)["x"], X)
    assert files_in(tmp_path)
    del cache, view
    gc.collect()
    assert not files_in(tmp_path)


def read_in_every_way(view, seed):
    rows = np.random.default_rng(seed).integers(len(X), size=40)
    assert_same_bits(view["x"][rows], X[rows])
    assert_same_bits(view["x"].argmax(axis=1), X.argmax(axis=1))
    assert_same_rows(view["tokens"][rows], [DATA["tokens"][i] for i in rows])
    assert [view.samples[i]["name"] for i in rows] == [f"n{i}" for i in rows]
    assert sum(map(len, view["x"].iter_batches(300, shuffle=True))) == len(X)
    return seed


def test_many_threads_share_one_view(view):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read_in_every_way, [view] * 16, range(16))) == list(range(16))


@pytest.mark.filterwarnings("ignore:.*passes over the data")
def test_a_mapped_function_may_itself_read_the_view(view):
    centred = view["x"].map(lambda block: block - view["x"].min(axis=0))
    assert_same_bits(centred.max(axis=0), (X - X.min(axis=0)).max(axis=0))


def test_forking_while_another_thread_reads(view):
    stop = threading.Event()

    def keep_reading():
        while not stop.is_set():
            read_in_every_way(view, 0)

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(keep_reading)
        try:
            assert [in_a_fork(lambda i=i: read_in_every_way(view, i)) for i in range(5)] == list(range(5))
        finally:
            stop.set()
        reader.result()


def test_a_view_stays_exact_while_its_rows_spill(path):
    with spillcache.SpillCache(path, budget_gb=0.002) as cache, ThreadPoolExecutor(2) as pool:
        checks = []
        for stop in range(200, len(X) + 1, 200):
            append_all(cache, {"x": X[stop - 200 : stop]}, 50)
            checks.append(pool.submit(assert_same_bits, cache.view()["x"], X[:stop]))
        for check in checks:
            check.result()
        assert cache.stats().spilled
