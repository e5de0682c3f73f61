"""Each file of a small cache is damaged in each way. A read gives the right values or names the file."""

import collections
import contextlib
import os
import random
import shutil

import numpy as np
import pytest

import spillcache
from spillcache import CorruptCacheError, Field, SpillCache
from tests.store.durability import SOAK, batches, forge
from tests.store.durability.disk import files_of, restore
from tests.store.durability.run import NAME, Run
from tests.store.durability.storage import Storage
from tests.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:spilling to .* in memory")
# The first sitting publishes more rows than the second commits, so only the epoch tells their shards apart.
STEPS = [(1, "flush"), (2, "flush"), (3, "flush"), (12, "kill"), (4, "flush"), (6, "close")]
FIELDS = list(batches.values(0, 0))


class Victim:
    """A finished cache, every earlier version of its files, and the files of two caches just like it.

    The twin was written from the start, and the diverged one from a copy that was made half-way.
    """

    def __init__(self, folder):
        self.path = folder / NAME
        self.versions = collections.defaultdict(set)
        with Storage(folder).watching() as storage:
            run = Run(storage)
            for step in STEPS:
                run.step(*step)
                if step[1] == "kill":
                    copied = files_of(self.path)
                for name, data in files_of(self.path).items():
                    self.versions[name.replace("turns/c.", "turns/dense/c.")].add(data)
        self.history = run.promise.accepted
        self.files = {name: data for name, data in files_of(self.path).items() if data}
        with SpillCache(folder / "twin", **batches.OPTIONS) as twin:
            for number in range(len(self.history)):
                twin.append(batches.batch(number, sitting=9))
        self.twin = files_of(folder / "twin")
        restore(folder / "twin", copied)
        with SpillCache(folder / "twin", mode="a", **batches.OPTIONS) as diverged:
            for number in range(diverged.num_batches, len(self.history)):
                diverged.append(batches.batch(number, sitting=9))
        self.diverged = files_of(folder / "twin")

    @contextlib.contextmanager
    def damaged(self, changes):
        for name, data in changes.items():
            (self.path / name).unlink()
            if data is not None:
                (self.path / name).write_bytes(data)
        try:
            yield
        finally:
            for name in changes:
                (self.path / name).unlink(missing_ok=True)
                (self.path / name).write_bytes(self.files[name])


@pytest.fixture(scope="module")
def victim(scratch):
    return Victim(scratch())


def places(data, rng):
    """Where to strike: at both ends, in a shard's index, stamp and chunks, and at random."""
    stamp = max(data.find(b"spillcch"), 0)
    count = 40 if SOAK else 1
    chosen = {0, len(data) - 1, *rng.sample(range(len(data)), min(count, len(data)))}
    if stamp:
        chosen |= {*rng.sample(range(stamp - 4, stamp + 56), count), rng.randrange(stamp + 56, len(data))}
    return sorted(chosen)


def delete(victim, name, rng):
    yield {name: None}


def empty(victim, name, rng):
    yield {name: b""}


def truncate(victim, name, rng):
    for at in places(victim.files[name], rng)[1:]:
        yield {name: victim.files[name][:at]}


def flip_a_bit(victim, name, rng):
    for at in places(victim.files[name], rng):
        data = bytearray(victim.files[name])
        data[at] ^= 1 << rng.randrange(8)
        yield {name: bytes(data)}


def swap(victim, name, rng):
    """With each sibling in its folder, and with each file of its name in another."""
    folder, base = os.path.split(name)
    others = [
        other
        for other in victim.files
        if other > name and victim.files[other] != victim.files[name]
        if SOAK or os.path.dirname(other) == folder or os.path.basename(other) == base != "zarr.json"
    ]
    for other in others:
        yield {name: victim.files[other], other: victim.files[name]}


def use_an_older_version(victim, name, rng):
    if name != forge.RECORD:
        for data in sorted(victim.versions[name] - {victim.files[name]}):
            yield {name: data}


def use_another_caches(victim, name, rng):
    if name != forge.RECORD and victim.twin[name] != victim.files[name]:
        yield {name: victim.twin[name]}


def use_a_diverged_copys(victim, name, rng):
    if name != forge.RECORD and victim.diverged[name] != victim.files[name]:
        yield {name: victim.diverged[name]}


def errors_of_reading(victim):
    """Every field is read and compared. What could not be read is returned."""
    try:
        view = spillcache.open(victim.path)
    except CorruptCacheError as error:
        return [str(error)]
    errors = []
    for name in FIELDS:
        try:
            batches.assert_field(view, name, victim.history)
        except CorruptCacheError as error:
            errors.append(str(error))
    try:
        for number in (0, len(victim.history) - 1):
            assert_same_bits(view.batches[number]["x"], batches.values(number, victim.history[number])["x"])
    except CorruptCacheError as error:
        errors.append(str(error))
    return errors


@pytest.mark.parametrize(
    "damage",
    [
        delete,
        empty,
        truncate,
        flip_a_bit,
        swap,
        use_an_older_version,
        use_another_caches,
        use_a_diverged_copys,
    ],
)
def test_damage_is_an_error_that_names_the_file(victim, damage):
    assert (errors_of_reading(victim), spillcache.verify(victim.path)) == ([], [])
    rng, count = random.Random(0), 0
    for name in sorted(victim.files):
        for changes in damage(victim, name, rng):
            count += 1
            with victim.damaged(changes):
                errors, problems = errors_of_reading(victim), list(map(str, spillcache.verify(victim.path)))
            for message in errors + problems:
                assert any(str(victim.path / changed) in message for changed in changes), changes.keys()
            needed = [changed for changed in changes if not changed.endswith("zarr.json")]
            assert bool(errors) == bool(needed), changes.keys()
            # A changed zarr.json may still be valid, such as a group's with other attributes.
            listed = changes if damage in (delete, empty, truncate) else needed
            for changed in [forge.RECORD] if forge.RECORD in needed else listed:
                assert any(str(victim.path / changed) in problem for problem in problems), changed
    assert count > 10
    print(f"\ndamaged files ({damage.__name__}): {count}")


def test_an_older_record_opens_as_that_commit(victim):
    found = set()
    for data in victim.versions[forge.RECORD]:
        with victim.damaged({forge.RECORD: data}):
            found.add(batches.committed(victim.path))
    assert found == {victim.history[:count] for count, action in STEPS if action != "kill"}


def test_the_record_of_another_cache_gives_none_of_these_rows(victim):
    with victim.damaged({forge.RECORD: victim.twin[forge.RECORD]}):
        assert len(errors_of_reading(victim)) > len(FIELDS)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink(path, path)])
@pytest.mark.parametrize("name", ["x/c.0.0", forge.RECORD])
def test_something_that_is_no_file_neither_hangs_nor_crashes(victim, name, make):
    with victim.damaged({name: None}):
        make(victim.path / name)
        try:
            with pytest.raises(OSError, match=name):
                spillcache.open(victim.path)["x"][:]
            if name != forge.RECORD:
                assert name in str(spillcache.verify(victim.path))
        finally:
            (os.rmdir if make is os.mkdir else os.unlink)(victim.path / name)


def test_verify_names_the_field_the_rows_and_the_file(victim):
    with victim.damaged({"x/c.1.0": None}):
        (problem,) = spillcache.verify(victim.path)
        assert_same_bits(spillcache.open(victim.path)["x"][:32], batches.rows(victim.history, "x")[:32])
    assert all(part in str(problem) for part in ("'x'", "32", "35", "x/c.1.0"))


def test_reopening_writes_damaged_zarr_metadata_again(victim, scratch):
    with victim.damaged({name: b"{" for name in victim.files if name.endswith("zarr.json")}):
        copy = shutil.copytree(victim.path, scratch() / "copy")
    assert "repair" in spillcache.verify(copy)[0]
    SpillCache(copy, mode="a").close()
    assert spillcache.verify(copy) == []
    batches.assert_holds(spillcache.open(copy), victim.history)


def test_a_deleted_file_is_an_error_and_real_zeros_are_zeros(path):
    values = np.repeat([0.0, 1.0, 0.0], 128)
    with SpillCache(path, fields={"x": Field(chunks=(1,))}) as cache:
        cache.append({"x": values})
    (path / "x/c.2").unlink()
    x = spillcache.open(path)["x"]
    assert_same_bits(x[:256], values[:256])
    with pytest.raises(CorruptCacheError, match=r"x/c\.2"):
        x[256:]


@pytest.mark.parametrize("damage", [delete, empty, flip_a_bit, use_an_older_version, use_a_diverged_copys])
def test_resuming_never_gives_a_damaged_tail_valid_checksums(victim, damage, scratch):
    for changes in damage(victim, "x/c.1.0", random.Random(0)):
        with victim.damaged(changes):
            copy = shutil.copytree(victim.path, scratch() / "copy")
        with pytest.raises(CorruptCacheError, match=r"x/c\.1\.0"):  # noqa: PT012
            with SpillCache(copy, mode="a", **batches.OPTIONS) as cache:
                cache.append(batches.batch(len(victim.history)))
            spillcache.open(copy)["x"][:]
