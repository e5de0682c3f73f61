"""A cache without a path touches no disk until it must, and cleans up after itself."""

import gc
import tempfile
from pathlib import Path

import pytest

from spillcache import SpillCache
from tests.cache.data import BUDGET_GB, fill
from tests.support import assert_same_bits, files_in, run_python

SPILL = """
import os, sys, numpy as np, spillcache
cache = spillcache.SpillCache(budget_gb=0.016, tmp_dir=sys.argv[1] if sys.argv[1:] else None)
cache.append(np.arange(4_000_000))
assert cache.stats().spilled
"""


@pytest.fixture
def memory_backed():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def test_under_its_budget_it_creates_no_file(tmp_path):
    with SpillCache(budget_gb=BUDGET_GB, tmp_dir=tmp_path, checkpoint_s=1e-6) as cache:
        expected = fill(cache, range(10))
    assert_same_bits(cache.view()["x"], expected)
    assert not list(tmp_path.iterdir())
    assert (cache.stats().spilled, cache.stats().disk_gb) == (False, 0)


def test_flush_writes_it(tmp_path):
    with SpillCache(tmp_dir=tmp_path) as cache:
        expected = fill(cache, range(2))
        cache.flush()
        assert sum(files_in(tmp_path).values()) > expected.nbytes / 2
    assert_same_bits(cache.view()["x"], expected)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_its_files_last_as_long_as_its_last_view(tmp_path, closed):
    gc.disable()  # a reference cycle would leave gigabytes on disk until some later collection
    try:
        cache = SpillCache(budget_gb=BUDGET_GB, tmp_dir=tmp_path)
        expected = fill(cache, range(30))
        if closed:
            cache.close()
        field = cache.view()["x"]
        del cache
        assert files_in(tmp_path)
        assert_same_bits(field, expected)
        del field
        assert not list(tmp_path.iterdir())
    finally:
        gc.enable()


def test_two_of_them_share_a_folder(tmp_path):
    folder = tmp_path / "not" / "there" / "yet"
    with (
        SpillCache(budget_gb=BUDGET_GB, tmp_dir=folder) as one,
        SpillCache(budget_gb=BUDGET_GB, tmp_dir=folder) as other,
    ):
        expected = fill(one, range(20)), fill(other, range(20, 40))
    assert_same_bits(one.view()["x"], expected[0])
    assert_same_bits(other.view()["x"], expected[1])


def test_it_is_removed_when_the_process_ends(tmp_path):
    run_python(SPILL + "view = cache.view()\nassert os.listdir(sys.argv[1])", tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_forked_child_does_not_remove_it(tmp_path):
    after_fork = """
import warnings
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
cache.close()
if os.fork() == 0:
    sys.exit()  # runs the finalizers that it inherited
assert os.wait()[1] == 0
assert np.array_equal(cache.view()["output"], np.arange(4_000_000))
"""
    run_python(SPILL + after_fork, tmp_path)
    assert not list(tmp_path.iterdir())


def test_spilling_to_a_memory_backed_folder_warns_once(memory_backed):
    with SpillCache(budget_gb=BUDGET_GB, tmp_dir=memory_backed) as cache:
        fill(cache, range(5))
        with pytest.warns(UserWarning, match="tmp_dir") as caught:
            fill(cache, range(5, 40))
    assert len(caught) == 1
    assert cache.view().num_batches == 40


def test_the_default_folder_is_not_memory_backed(memory_backed):
    run_python(SPILL + "assert not os.listdir(os.environ['TMPDIR'])", env={"TMPDIR": str(memory_backed)})


def test_the_default_folder_is_tmpdir_where_that_is_a_disk():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        run_python(SPILL + "assert os.listdir(os.environ['TMPDIR'])", env={"TMPDIR": folder})
