"""Whatever stops `add_fields` or `drop_fields`, the cache has all of the change or none of it."""

import contextlib
import itertools
import random
import re
import signal
import time

import numpy as np
import pytest

import spillcache
from spillcache import CorruptCacheError, IncompleteCacheError, SpillCache, WriteError
from tests.store.durability import SOAK, writer
from tests.store.durability.disk import Disk, files_of, restore
from tests.store.durability.storage import Storage
from tests.store.durability.test_damage import delete, empty, flip_a_bit, swap, truncate
from tests.store.durability.test_power_cuts import power_cuts

pytestmark = pytest.mark.filterwarnings("ignore:spilling to .* in memory")
BASE = {"x": [0, 1, 2]}
FIRST = {"a": [3, 4, 5], "b": [6, 7, 8]}
SECOND = {"a": [9, 9, 9], "c": ["p", "", "q"] if SOAK else [1, 1, 1]}
# Each change, and the added fields that it leaves.
CHANGES = [
    (lambda path: spillcache.add_fields(path, FIRST), FIRST),
    (lambda path: spillcache.add_fields(path, SECOND, overwrite=True), FIRST | SECOND),
    (lambda path: spillcache.drop_fields(path, ["b", "c"]), {"a": SECOND["a"]}),
    (lambda path: spillcache.drop_fields(path, "a"), {}),
]


def write(path):
    with SpillCache(path) as cache:
        cache.append({"x": [2, 0, 1]}, index=[2, 0, 1])


def added(path):
    found = {name: field[:].tolist() for name, field in spillcache.open(path).items()}
    assert found.pop("x") == BASE["x"]
    return found


def data_of(files):
    """Without the locks, the ledger, and what was on its way into the ledger."""
    return {n: data for n, data in files.items() if data != b"" and not re.search("/ledger|/work-spare", n)}


@pytest.fixture(scope="module")
def states(scratch):
    """The files before each change, and the added fields that they hold."""
    write((folder := scratch()) / "cache")
    found = [(files_of(folder), {})]
    for change, fields in CHANGES:
        change(folder / "cache")
        found.append((files_of(folder), fields))
    return found


def assert_can_be_cleared(folder, states):
    spillcache.drop_fields(folder / "cache", "*")
    assert data_of(files_of(folder)) == data_of(states[0][0])


@pytest.mark.parametrize("step", range(len(CHANGES)))
def test_a_failed_operation_is_an_error_after_which_the_cache_reads_as_before(scratch, states, step):
    (files, before), (change, after), folder, errors = states[step], CHANGES[step], scratch(), 0
    for number in itertools.count(1):
        restore(folder, files)
        with Storage(folder, number).watching() as storage:
            try:
                change(folder / "cache")
            except WriteError as error:
                errors += 1
                assert error.errno is not None  # noqa: PT017
                assert added(folder / "cache") == before, storage.failed
            else:  # only tidying up can have failed
                assert added(folder / "cache") == after, storage.failed
            if not storage.failed:
                break
            assert_can_be_cleared(folder, states)
    assert errors > 3


@pytest.mark.parametrize("step", range(len(CHANGES)))
def test_a_power_cut_leaves_all_of_the_change_or_none(scratch, states, step):
    (files, before), (change, after), folder = states[step], CHANGES[step], scratch()
    restore(folder, files)
    with Storage(folder).watching() as storage:
        change(folder / "cache")
    disk, rng, verdicts = Disk(files), random.Random(0), {}
    for operation in storage.journal:
        disk.apply(operation)
        found = []
        for left in power_cuts(disk, rng):
            state = frozenset(
                item for item in left.items() if not ("/work-" in item[0] or "zarr.json" in item[0])
            )
            if state not in verdicts:
                restore(folder, left)
                verdicts[state] = added(folder / "cache")
                assert spillcache.verify(folder / "cache") == []
                with Storage(folder).watching():
                    assert_can_be_cleared(folder, states)
            found.append(verdicts[state])
        assert all(fields in (before, after) for fields in found), operation[:3]
    assert found == [after] * len(found), "it was not durable when the call returned"
    assert before in verdicts.values()


class Victim:
    def __init__(self, folder):
        self.files = {
            n: data for n, data in files_of(folder).items() if data and "added" in n and "zarr" not in n
        }


def take_from_another_cache(victim, name, rng):
    yield from ({name: data} for other, data in victim.twin.items() if other[-9:] == name[-9:])


@pytest.mark.parametrize("damage", [delete, empty, truncate, flip_a_bit, swap, take_from_another_cache])
def test_damage_is_an_error_that_names_the_file_and_dropping_mends_it(scratch, states, damage):
    files, folder, twin, count = states[1][0], scratch(), scratch(), 0
    write(twin)
    spillcache.add_fields(twin, FIRST)
    restore(folder, files)
    victim, path = Victim(folder), folder / "cache"
    victim.twin = Victim(twin).files
    for name in victim.files:
        for changes in damage(victim, name, random.Random(0)):
            count += 1
            restore(
                folder,
                {n: data for n, data in (files | changes).items() if data or n not in changes or data == b""},
            )
            assert any(changed in str(spillcache.verify(path)) for changed in changes)
            with contextlib.suppress(CorruptCacheError):
                assert added(path) == FIRST
                assert all(
                    re.search("/(batches|index)/", changed) for changed in changes
                )  # no read needs those
            with Storage(folder).watching():
                assert_can_be_cleared(folder, states)
    assert count >= 1


def test_a_kill_at_any_moment_leaves_all_the_fields_or_none(path):
    code = """
        for number in range(10_000):
            writer.say(number)
            fields = {name: [number] * 3 for name in "abc"}
            spillcache.add_fields(path, fields, overwrite=True)
            if number % 2:
                spillcache.drop_fields(path, "*")
    """
    write(path)
    rng = random.Random(0)
    for _ in range(40 if SOAK else 4):
        with writer.started(code, path) as process:
            for _ in range(rng.randint(2, 4)):
                assert process.stdout.readline(), process.stderr.read()
            time.sleep(rng.uniform(0, 0.03))
            process.kill()
            assert process.wait() == -signal.SIGKILL
        fields = added(path)
        assert fields in ({}, dict.fromkeys("abc", fields.get("a")))
        assert spillcache.verify(path) == []
    spillcache.drop_fields(path, "*")
    assert not list(path.rglob("add*[0-9a-f][0-9a-f][0-9a-f][0-9a-f]"))


PAUSED = """
    import threading
    waited = threading.Event()

    def pause(block):
        if len(block) == 3 and waited.is_set():
            writer.say("computing")
            sys.stdin.readline()
        return block + 10

    field = spillcache.open(path)["x"].map(pause)
    waited.set()
    try:
        spillcache.add_fields(path, {"theirs": field, sys.argv[2]: field + 0})
    except spillcache.SchemaError:
        writer.say("taken")
"""


@pytest.mark.parametrize("name", ["other", "a"])
def test_two_processes_add_at_once_and_lose_nothing(path, name):
    write(path)
    with writer.started(PAUSED, path, name) as process:
        assert process.stdout.readline() == "computing\n", process.stderr.read()
        spillcache.add_fields(path, FIRST)
        spillcache.drop_fields(path, "b")
        assert process.communicate(timeout=200) == ("taken\n" if name == "a" else "", "")
    theirs = {} if name == "a" else {"theirs": [10, 11, 12], "other": [10, 11, 12]}
    assert added(path) == {"a": FIRST["a"]} | theirs
    assert spillcache.verify(path) == []


def test_processes_that_race_lose_nothing_and_readers_see_no_damage(path):
    code = """
        writer.say("ready")
        sys.stdin.readline()
        for number in range(6):
            spillcache.add_fields(path, {f"{sys.argv[2]}{number}": [number] * 3})
            if number % 2:
                spillcache.drop_fields(path, f"{sys.argv[2]}{number}")
    """
    write(path)
    with writer.started(code, path, "p") as first, writer.started(code, path, "q") as second:
        for process in first, second:
            assert process.stdout.readline(), process.stderr.read()
        first.stdin.close(), second.stdin.close()
        while first.poll() is None or second.poll() is None:
            assert "x" in spillcache.open(path)
            time.sleep(0.002)
        assert (first.stderr.read(), second.stderr.read()) == ("", "")
    assert added(path) == {f"{name}{number}": [number] * 3 for name in "pq" for number in (0, 2, 4)}


def test_samples_that_another_rank_appends_meanwhile_lack_the_field(path):
    for rank in range(2):
        with SpillCache(path, rank=rank, world_size=2) as cache:
            cache.append({"x": np.arange(2)})
    armed = []

    def append(block):
        if armed and armed.pop():
            with SpillCache(path, mode="a", rank=1, world_size=2) as cache:
                cache.append({"x": np.arange(2)})
        return block

    field = spillcache.open(path)["x"].map(append)
    armed.append(True)
    view = spillcache.add_fields(path, {"y": field})
    assert view["y"][:4].tolist() == [0, 1, 0, 1]
    with pytest.raises(IncompleteCacheError, match="resume=True"):
        view["y"][4]


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("replace", [False, True])
def test_adding_to_a_cache_that_is_deleted_meanwhile_fails_and_leaves_nothing(path, replace, resume):
    with SpillCache(path) as cache:
        cache.append({"x": [7]})
    if resume:
        spillcache.add_fields(path, {"y": [7]})
    with SpillCache(path, mode="a") as cache:
        cache.append({"x": [8, 9]})

    def delete(block):
        if 9 in block:
            spillcache.remove(path)
            if replace:
                write(path)
        return block

    with pytest.raises(WriteError):
        spillcache.add_fields(path, {"y": spillcache.open(path)["x"].map(delete)}, resume=resume)
    assert added(path) == {} if replace else not path.exists()
