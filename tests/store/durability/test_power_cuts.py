"""The power fails after each storage operation of a run, and what was not synced is lost or garbled."""

import collections
import functools
import json
import random
import re

import pytest
import zarr
from zarr.core.buffer.cpu import Buffer

import spillcache
from spillcache import (
    CacheNotFoundError,
    CorruptCacheError,
    IncompleteCacheError,
    SpillCache,
    SpillCacheError,
)
from tests.store.durability import SOAK, batches, forge
from tests.store.durability.disk import Disk, at_random, restore
from tests.store.durability.run import NAME, STEPS, Promise, Run
from tests.store.durability.storage import Operation, Storage
from tests.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:spilling to .* in memory")
SHARD = re.compile(r"(.*)/c\.[\d.]+")
GUARD = "read_with_spillcache_open_or_as_zarr"
stock_arrays = functools.cache(batches.stock_arrays)


def record(folder, steps=STEPS, **options):
    with Storage(folder).watching() as storage:
        Run(storage, **options).play(steps)
    return storage.journal


def replay(journal):
    """The disk, and the promise that holds, after each entry."""
    disk, promise = Disk(), Promise()
    for entry in journal:
        if isinstance(entry, Operation):
            disk.apply(entry)
        else:
            promise = entry
        yield disk, promise


def power_cuts(disk, rng):
    """What may be left. Losing nothing is a kill."""
    unsynced = disk.unsynced
    yield disk.after_power_cut()
    yield disk.after_power_cut(lost=unsynced)
    yield disk.after_power_cut(garbled=unsynced)
    if SOAK:
        for node in dict.fromkeys(change.node for change in unsynced):
            yield disk.after_power_cut(lost=[change for change in unsynced if change.node is not node])
        for change in unsynced:
            yield disk.after_power_cut(lost=[change])
    if unsynced:
        yield disk.after_power_cut(lost=[change for change in unsynced[:-2] if change.node.is_directory])
    for _ in range(6 if SOAK else 1):
        yield disk.after_power_cut(*at_random(unsynced, rng))


class Judge:
    """Checks what a power cut left. Most cuts leave what an earlier one did, so verdicts are remembered."""

    def __init__(self, folder):
        self.folder = folder
        self.path = folder / NAME
        self.opened = {}
        self._passed = set()

    def check(self, files, promise):
        cache = {
            name.removeprefix(NAME): data
            for name, data in files.items()
            if name.startswith(NAME) and data is not None and "/state/work-" not in name
        }
        state = frozenset(cache.items())
        if (state, promise) in self._passed:
            return
        # Metadata without a record would make the folder one that no writer may touch.
        assert f"/{forge.RECORD}" in cache or not any(name.endswith("zarr.json") for name in cache)
        # Opening reads no zarr.json; test_damage.py shows that.
        own = frozenset(item for item in state if not item[0].endswith("zarr.json"))
        if own not in self.opened:
            self.opened[own] = self._open(files, cache)
        history, complete = self.opened[own]
        promise.check(history, complete)
        check_stock_arrays(cache, history or (), len(history) if complete else promise.flushed)
        # A writer that adds to a finished cache guards its arrays before it changes the record.
        if complete and history == promise.accepted:
            assert not any(GUARD.encode() in data for data in cache.values())
        self._passed.add((state, promise))

    def _open(self, files, cache):
        restore(self.folder, files)
        try:
            view = spillcache.open(self.path, partial=True)
        except (CacheNotFoundError, IncompleteCacheError):
            return None, False
        history = batches.history_of(view)
        # An epoch that was used and is not on record would be used again, for other rows.
        epoch = forge.read_record(cache[f"/{forge.RECORD}"])["epoch"]
        for data in (data for name, data in cache.items() if SHARD.fullmatch(name)):
            assert b"spillcch" in data, "a published shard is not whole"
            assert forge.read_stamp(data)[3] <= epoch
        return history, view.complete


def check_stock_arrays(cache, history, promised):
    """Each array is a true prefix of at least `promised` batches, and is guarded unless it is whole."""
    folders = collections.defaultdict(dict)
    for name, data in cache.items():
        directory, _, entry = name.rpartition("/")
        folders[directory[1:]][entry] = data
    folders["_spillcache/state"].pop("commit-0.json", None)
    nodes = {
        directory: read_with_zarr(frozenset(files.items()))
        for directory, files in folders.items()
        if "zarr.json" in files
    }
    most, least = stock_arrays(history), stock_arrays(history[: promised or 0])
    for directory, array in nodes.items():
        if array is not None and len(array):
            wanted = most.get(directory, most.get(f"{directory}/dense"))
            assert wanted is not None, f"{directory} is ahead of the record"
            assert_same_bits(array, wanted[: len(array)])
            guarded = GUARD.encode() in folders[directory]["zarr.json"]
            assert guarded or directory.startswith("_spillcache") or len(array) == len(wanted), directory
    if promised is not None:
        for directory in least.keys() & most.keys():  # but for a field that is turning ragged
            assert nodes.get(directory) is not None, f"{directory} is not an array"
            assert len(nodes[directory]) >= len(least[directory]), f"{directory} is behind"
    if promised == len(history):
        groups = {"", "_spillcache", *(directory.rpartition("/")[0] for directory in most)}
        assert set(nodes) == {*groups, *most, "_spillcache/state"}
        assert all(nodes[group] is None and list(folders[group]) == ["zarr.json"] for group in groups)


@functools.cache
def read_with_zarr(files):
    """An array's values, whether it is guarded or not, or `None` for a group."""
    if (document := json.loads(dict(files)["zarr.json"]))["node_type"] == "group":
        return None
    document.pop(GUARD, None)
    files = dict(files) | {"zarr.json": json.dumps(document).encode()}
    store = zarr.storage.MemoryStore(
        {n: Buffer.from_bytes(data) for n, data in files.items()}, read_only=True
    )
    return zarr.open_array(store, mode="r", zarr_format=3)[:]


@pytest.fixture(scope="module")
def journal(scratch):
    return record(scratch())


@pytest.fixture(scope="module")
def judge(scratch):
    return Judge(scratch())


def cut_everywhere(journal, judge, start=0):
    rng, cuts = random.Random(0), 0
    for at, (disk, promise) in enumerate(replay(journal)):
        for files in power_cuts(disk, rng) if at >= start else ():
            cuts += 1
            try:
                judge.check(files, promise)
            except BaseException as error:
                error.add_note(f"the power failed after entry {at}: {journal[at][:3]}")
                raise
    return cuts


def test_a_power_cut_anywhere_leaves_a_commit_no_older_than_the_last_flush(journal, judge):
    cuts = cut_everywhere(journal, judge)
    flushed = {count for count, action in STEPS if action != "kill"}
    assert {len(history) for history, _ in judge.opened.values() if history} >= flushed
    print(f"\npower cuts: {cuts} at {len(journal)} points, leaving {len(judge.opened)} different caches")


def test_leaving_out_any_one_sync_is_noticed(journal, judge):
    noticed, unnoticed = 0, []
    pending = set()
    for at, (disk, _) in enumerate(replay(journal)):
        # A sync with nothing to write is for what a dead writer may have left, which test_faults.py covers.
        if journal[at][0] == "fsync" and pending.difference(disk.unsynced):
            try:
                cut_everywhere(journal[:at] + journal[at + 1 :], judge, start=at)
                unnoticed.append((at, journal[at].name))
            except (AssertionError, CorruptCacheError, json.JSONDecodeError, UnicodeDecodeError):
                noticed += 1
        pending = {change for change in disk.unsynced if not str(change.where).startswith(("lock-", "work-"))}
    print(f"\nsyncs left out: {noticed}")
    assert unnoticed == []
    assert noticed > 50


def test_resuming_after_a_power_cut_equals_an_unbroken_run(journal, scratch):
    folder, rng, count = scratch(), random.Random(0), 0
    for at, (disk, promise) in enumerate(replay(journal)):
        if SOAK or at % 16 == 0:
            restore(folder, disk.after_power_cut(*at_random(disk.unsynced, rng)))
            with Storage(folder).watching() as storage:
                run = Run(storage)
                run.promise, run.sitting = promise, 100
                run.step(len(promise.accepted) + 1, "close")
            assert batches.history_of(spillcache.open(run.path)) == run.promise.accepted
            assert spillcache.verify(run.path) == []
            count += 1
    print(f"\nresumes after a power cut: {count}")


@pytest.mark.parametrize("replace", [True, False], ids=["mode='w'", "remove"])
def test_a_cache_that_was_being_deleted_is_whole_or_does_not_open(scratch, replace):
    with Storage(scratch()).watching() as storage:
        run = Run(storage).play([(3, "close")])
        start = len(storage.journal)
        SpillCache(run.path, mode="w").close() if replace else spillcache.remove(run.path)
    folder, rng, outcomes = scratch(), random.Random(0), set()
    for at, (disk, _) in enumerate(replay(storage.journal)):
        if at >= start - 1:
            restore(folder, disk.after_power_cut(*at_random(disk.unsynced, rng)))
            try:
                view = spillcache.open(folder / NAME)
            except SpillCacheError:
                outcomes.add(None)
            else:
                outcomes.add(batches.history_of(view))
            with Storage(folder).watching():
                spillcache.remove(folder / NAME)
            assert not (folder / NAME).exists()
    assert {run.promise.accepted, None} <= outcomes <= {run.promise.accepted, None, ()}
