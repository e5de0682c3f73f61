"""Files that pass their checksums and still cannot be true."""

import json

import numpy as np
import pytest

import spillcache
from spillcache import CorruptCacheError, SpillCache
from tests.store.durability import SOAK, forge
from tests.support import ROOT, assert_same_bits, run_python


def test_no_lie_crashes_hangs_or_takes_much_memory(scratch):
    program = (
        "import sys; from tests.store.durability.fuzzer import main; main(sys.argv[1], int(sys.argv[2]))"
    )
    count = 600 if SOAK else 20
    refused = json.loads(run_python(program, scratch(), count, cwd=ROOT, timeout=max(240, 3 * count)))
    print(f"\nforged files: {refused.pop('tried')}, of which refused: {refused}")
    assert all(refused.values())


@pytest.fixture
def forged(path):
    with SpillCache(path) as cache:
        cache.append({"x": np.arange(6).reshape(2, 3)})

    def change(edit):
        commit = forge.read_record((path / forge.RECORD).read_bytes())
        edit(commit, commit["fields"][0]["columns"]["dense"])
        (path / forge.RECORD).write_bytes(forge.pack_record(json.dumps(commit).encode()))
        return path

    return change


def test_forging_alone_changes_nothing(forged):
    path = forged(lambda commit, column: None)
    data = (path / "x/c.0.0").read_bytes()
    index = forge.read_index(data, forge.chunks_per_shard((path / "x/zarr.json").read_bytes()))
    assert forge.with_header(data, index, forge.read_stamp(data)) == data
    assert_same_bits(spillcache.open(path)["x"], np.arange(6).reshape(2, 3))


def test_a_later_format_is_refused(forged):
    with pytest.raises(CorruptCacheError, match=r"format 3.*upgrade"):
        spillcache.open(forged(lambda commit, column: commit.update(format=3)))


@pytest.mark.parametrize(
    ("lie", "reason"),
    [
        ({"dtype": "object"}, "'object' is not one of"),
        ({"codec": ["pickle", 5, "shuffle", 0]}, "'pickle' is not one of"),
        ({"chunk_shape": [2**40, 3], "shard_rows": 2**40}, "chunk is too large"),
        ({"chunk_shape": [1, 3], "shard_rows": 2**40}, "too many chunks"),
        ({"row_shape": [2**56]}, "column is too large"),
        ({"rows": 3}, "do not match"),
    ],
)
def test_an_absurd_column_is_refused_on_opening(forged, lie, reason):
    with pytest.raises(CorruptCacheError, match=rf"commit-0\.json.*{reason}"):
        spillcache.open(forged(lambda commit, column: column.update(lie)))


def test_a_record_nested_without_end_is_refused(forged):
    path = forged(lambda commit, column: None)
    (path / forge.RECORD).write_bytes(forge.pack_record(b"[" * 100_000 + b"]" * 100_000))
    with pytest.raises(CorruptCacheError, match=r"commit-0\.json"):
        spillcache.open(path)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_key_cannot_lead_out_of_the_cache(forged, path, absolute):
    outside = (path / "x").rename(path.parent / "outside")
    key = str(outside) if absolute else "../outside"

    def point_outside(commit, column):
        commit["fields"][0]["keys"], commit["tree"] = [key], {"map": [[key, "field"]]}

    with pytest.raises(CorruptCacheError, match="missing"):
        spillcache.open(forged(point_outside))[key][:]
