"""Storage operation 1 fails, then operation 2, and so on through a whole run."""

import collections
import itertools

import pytest

import spillcache
from spillcache import CacheNotFoundError, IncompleteCacheError, WriteError
from tests.store.durability import SOAK, batches
from tests.store.durability.disk import Disk, files_of, restore
from tests.store.durability.run import STEPS, Run
from tests.store.durability.storage import CHANGES, Operation, Storage

pytestmark = pytest.mark.filterwarnings("ignore:spilling to .* in memory")
KINDS = (*CHANGES, "open", "close") if SOAK else CHANGES
OPTIONS = {} if SOAK else {"fields": {"x": batches.OPTIONS["fields"]["x"]}}  # fewer chunks, for speed


def check_promise(run):
    try:
        view = spillcache.open(run.path, partial=True)
    except (CacheNotFoundError, IncompleteCacheError):
        run.promise.check(None, False)
    else:
        run.promise.check(batches.history_of(view), view.complete)


def recover(run, error):
    """Do what the error says to do."""
    assert run.path in str(error)
    assert error.errno is not None
    check_promise(run)
    if run.cache is None:
        return
    if run.storage.failed.kind in ("fsync", "replace"):
        assert "mode='a'" in str(error)
        with pytest.raises(WriteError):
            run.cache.flush()
        run.cache = None
    else:
        assert "flush()" in str(error)
        assert run.cache.num_batches >= len(run.promise.accepted) - 1
        run.flush()


def play_with_recovery(run, steps):
    """Returns whether the fault was met before the first sitting's end. If so, the cache is closed."""
    for at, (count, action) in enumerate(steps):
        try:
            run.step(count, action)
        except WriteError as error:
            recover(run, error)
            rest = steps[at:] if SOAK else [(min(count, 3), "close")]
            break
        if action == "kill" and run.storage.failed:  # in the background, with no call left to report it
            rest = steps[at + 1 :]
            break
        assert not run.storage.failed, "the fault was not reported"
        if action != "flush":
            return False
    run.play(rest)
    return True


def assert_all_is_synced(storage):
    disk = Disk()
    for entry in storage.journal:
        if isinstance(entry, Operation):
            disk.apply(entry)
    files = files_of(storage.root)
    assert disk.after_power_cut() == files, "the journal missed a change"
    assert not [name for name in files if "/work-" in name]
    left = disk.after_power_cut(lost=disk.unsynced)
    assert [name for name in files if left.get(name, 0) != files[name]] == []


def fail_one(number, before, steps, folder):
    """Go on from the run `before`, in a copy of its folder. Returns the operation that failed, if any."""
    restore(folder, files_of(before.storage.root))
    with Storage(folder, number, KINDS).watching() as storage:
        storage.journal += before.storage.journal
        run = Run(storage, **OPTIONS)
        run.promise, run.sitting = before.promise, before.sitting
        try:
            if play_with_recovery(run, steps):
                assert run.promise.complete
                check_promise(run)
                assert_all_is_synced(storage)
        except BaseException as error:
            error.add_note(f"operation {number} of sitting {before.sitting + 1} had failed: {storage.failed}")
            raise
    return storage.failed


def test_every_failure_is_reported_loses_nothing_flushed_and_can_be_recovered_from(scratch):
    failed, folder = collections.Counter(), scratch()
    unbroken = Run(Storage(scratch()), **OPTIONS)
    for at, step in enumerate(STEPS):
        for number in itertools.count(1) if unbroken.cache is None else ():
            if not (operation := fail_one(number, unbroken, STEPS[at:], folder)):
                break
            failed[operation.kind] += 1
        with unbroken.storage.watching():
            unbroken.step(*step)
    assert unbroken.spilled
    assert {"write", "fsync", "replace", "mkdir", "unlink"} <= set(failed)
    print(f"\nfault points: {failed.total()} {dict(failed)}")
