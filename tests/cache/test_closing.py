"""What `flush`, checkpoints, `close`, `with` and the end of the process each leave on disk."""

import contextlib
import itertools
import shutil
import sys
import time

import numpy as np
import pytest

import spillcache
from spillcache import IncompleteCacheError, SpillCache
from tests.cache.data import BUDGET_GB, fill, megabyte
from tests.support import assert_same_bits, run_python


def test_flush_commits_but_does_not_finish(path):
    with SpillCache(path) as cache:
        committed = fill(cache, range(2))
        cache.flush()
        fill(cache, [2])
        with pytest.raises(IncompleteCacheError, match="500"):
            spillcache.open(path)
        so_far = spillcache.open(path, partial=True)
        assert not so_far.complete
    assert_same_bits(so_far["x"], committed)
    assert spillcache.open(path).complete


def test_a_checkpoint_commits_without_being_asked(path):
    with SpillCache(path, checkpoint_s=0.01) as cache:
        give_up = time.monotonic() + 60
        while spillcache.open(path, partial=True).num_batches == 0:
            assert time.monotonic() < give_up
            cache.append(np.full(3, cache.num_batches))
            time.sleep(0.01)
        view = spillcache.open(path, partial=True)
        assert_same_bits(view["output"], np.arange(view.num_batches).repeat(3))


def test_without_checkpoints_spilling_commits_nothing(path):
    with SpillCache(path, budget_gb=BUDGET_GB, checkpoint_s=None) as cache:
        fill(cache, range(30))
        assert cache.stats().spilled
        assert spillcache.open(path, partial=True).num_samples == 0


def test_a_closed_cache_refuses_batches_and_loses_nothing(path):
    cache = SpillCache(path)
    expected = fill(cache, [0])
    cache.close()
    cache.close()
    with pytest.raises(ValueError, match="closed"):
        cache.append({"x": megabyte(1)})
    assert (cache.num_samples, cache.num_batches) == (250, 1)
    assert cache.view().complete
    assert_same_bits(cache.view()["x"], expected)
    assert_same_bits(spillcache.open(path)["x"], expected)


def test_a_cache_with_no_batches_is_finished_and_empty(path):
    SpillCache(path).close()
    view = spillcache.open(path)
    assert (view.num_samples, view.num_batches, dict(view), view.complete) == (0, 0, {}, True)
    assert list(view.samples) == list(view.batches) == []


@pytest.mark.parametrize("exception", [RuntimeError("out of memory"), KeyboardInterrupt()], ids=repr)
def test_an_exception_keeps_the_batches_and_leaves_the_cache_unfinished(path, exception):
    def run():
        with SpillCache(path) as cache:
            cache.append({"x": megabyte(0)})
            raise exception

    with pytest.raises(type(exception)) as raised:
        run()
    assert raised.value is exception
    with pytest.raises(IncompleteCacheError):
        spillcache.open(path)
    assert_same_bits(spillcache.open(path, partial=True)["x"], megabyte(0))


@pytest.mark.parametrize("ending", ["pass", "del cache"])
def test_a_process_that_forgets_to_close_keeps_its_batches(path, ending):
    run_python(
        f"""
        import sys, numpy as np, spillcache
        cache = spillcache.SpillCache(sys.argv[1], budget_gb=0.016)
        for start in range(0, 3_000_000, 100_000):
            cache.append(np.arange(start, start + 100_000))
        {ending}
        """,
        path,
    )
    view = spillcache.open(path, partial=True)
    assert not view.complete
    assert_same_bits(view["output"], np.arange(3_000_000))


def test_closing_short_of_num_samples_does_not_finish(path):
    with SpillCache(path, num_samples=500) as cache:
        fill(cache, [0])
    with pytest.raises(IncompleteCacheError, match=r"250.*500"):
        spillcache.open(path)
    with SpillCache(path, mode="a", num_samples=500) as cache:
        fill(cache, [1])
    assert spillcache.open(path).num_samples == 500


def test_writing_and_reading_arrays_never_imports_torch(path):
    imported = run_python(
        """
        import sys, numpy as np, spillcache
        with spillcache.SpillCache(sys.argv[1]) as cache:
            cache.append({"x": np.ones((2, 3)), "id": ["a", "b"], "tokens": [[1], [2, 3]]})
        spillcache.open(sys.argv[1]).samples[1]
        print("torch" in sys.modules)
        """,
        path,
    )
    assert imported.strip() == "False"


def interrupt(call, number):
    """Raise Ctrl-C at the `number`th place in `call` where Python could. False if there are fewer."""
    places = itertools.count(1)

    def profile(frame, event, _):
        if (
            event in ("call", "c_return")
            and "spillcache" in frame.f_code.co_filename
            and next(places) == number
        ):
            sys.setprofile(None)
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Ctrl-C in a finalizer
def test_going_on_after_ctrl_c_anywhere_in_close_loses_nothing(tmp_path):
    rows = np.arange(100_000).reshape(-1, 100)
    for number in itertools.count(1):
        cache = SpillCache(tmp_path / str(number), budget_gb=0.002)
        cache.append(rows)
        if not interrupt(cache.close, number):
            break
        with contextlib.suppress(ValueError):  # it got as far as closing
            cache.append(rows)
        cache.close()
        assert_same_bits(
            spillcache.open(tmp_path / str(number))["output"], np.tile(rows, (cache.num_batches, 1))
        )
        shutil.rmtree(tmp_path / str(number))
    assert number > 20


def test_a_writer_whose_folder_was_deleted_leaves_its_successor_alone(path):
    old = SpillCache(path)
    old.append(np.zeros(2))
    shutil.rmtree(path)
    with SpillCache(path) as new:
        new.append(np.ones(5))
    with pytest.raises(spillcache.WriteError, match="deleted or moved"):
        old.close()
    assert_same_bits(spillcache.open(path)["output"], np.ones(5))
    assert spillcache.verify(path) == []
