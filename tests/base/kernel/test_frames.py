"""The kernel and numcodecs each read what the other wrote, and the kernel refuses what is unsound."""

import hashlib
import itertools
import json
import os
import subprocess
import sysconfig

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import blosc

from spillcache._base.kernel import _native
from tests.base.kernel import chunks, fuzzer
from tests.store.durability import SOAK
from tests.support import ROOT, assert_same_bits, run_python

pytestmark = pytest.mark.usefixtures("_each_instruction_set")


def check_both_ways(chunk, spans):
    expected = np.concatenate([chunk[start:stop] for start, stop in spans])
    for stored in chunks.stored_forms(chunk):
        assert stored == chunks.sealed(stored[:-4])
        assert blosc.decompress(stored[:-4]) == chunk.tobytes()
        assert_same_bits(chunks.read(stored, chunk, spans), expected)


@pytest.mark.parametrize("itemsize", chunks.NARROW)
def test_every_small_size_and_every_size_around_a_block(itemsize):
    rng = np.random.default_rng(0)
    around = [nbytes // itemsize + more for nbytes in (1 << 15, 1 << 16) for more in range(-9, 18)]
    for size in [*range(1, 600), *around]:
        check_both_ways(chunks.items(rng.choice(chunks.KINDS), size, itemsize, rng), [(0, size)])


@settings(max_examples=3000 if SOAK else 150)
@given(
    st.sampled_from(chunks.KINDS), st.integers(1, 70_000), st.sampled_from([1, 2, 4, 8]), st.integers(0, 999)
)
def test_any_parts_of_any_chunk(kind, size, itemsize, seed):
    rng = np.random.default_rng(seed)
    spans = np.sort(rng.integers(size + 1, size=(4, 2))).tolist()
    check_both_ways(chunks.items(kind, size, itemsize, rng), [*spans, (size - 1, size), (0, size)])


def test_the_checksum_of_every_short_length_at_every_alignment():
    data = np.random.default_rng(0).integers(256, size=1300, dtype=np.uint8)
    for size, start in itertools.product(range(1, 1200), (0, 1, 31, 63)):
        chunk = data[(start := (start + size) % 64) : start + size]
        assert chunks.by_kernel(chunk, compressed=False) == chunks.sealed(chunk)


def test_every_cpu_makes_the_same_frames():
    rng, digest = np.random.default_rng(0), hashlib.sha256()
    for size, dtype in itertools.product([1, 200, 264, 8200, 16_128, 50_257], [np.uint16, np.uint32]):
        noise = rng.integers(2**32, size=size, dtype=np.uint32).astype(dtype)
        for chunk in (noise, noise >> 5, noise * (noise % 64 == 0), np.sort(noise)):
            digest.update(chunks.by_kernel(chunk))
    assert digest.hexdigest()[:16] == "ed0eab6874054846"


@pytest.mark.parametrize("size", [1, 7, 3071, 3072, 3073, 50_001])
def test_an_uncompressed_chunk_is_its_bytes_and_their_checksum(size):
    chunk = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    stored = chunks.by_kernel(chunk, compressed=False)
    assert stored == chunks.sealed(chunk)
    assert_same_bits(chunks.read(stored, chunk, [(size // 2, size)], compressed=False), chunk[size // 2 :])
    assert chunks.read(chunks.sealed(chunk[1:]), chunk, compressed=False) is None


@pytest.mark.parametrize("kind", ["normal", "logits"])
@pytest.mark.parametrize("itemsize", [2, 4])
def test_floats_take_little_more_room_than_with_numcodecs(kind, itemsize):
    chunk = chunks.items(kind, 50_257, itemsize, np.random.default_rng(0))
    assert len(chunks.by_kernel(chunk)) <= 1.04 * len(chunks.by_numcodecs(chunk))


def test_short_chunks_are_padded_with_zeros():
    data, out = np.arange(1, 1001, dtype=np.uint32), np.empty(3 * 2020, np.uint8)
    sizes = np.frombuffer(_native.encode((500, 4, True), data, np.array([10, 510, 810, 811]), out), np.int64)
    found = [blosc.decompress(stored) for stored in np.split(out, sizes.cumsum())[:-1]]
    wanted = [np.pad(part, (0, 500 - len(part))) for part in (data[10:510], data[510:810], data[810:811])]
    assert found == [chunk.tobytes() for chunk in wanted]


def test_any_flipped_bit_is_refused():
    rng = np.random.default_rng(0)
    chunk = chunks.items("normal", 2000, 4, rng)
    stored = np.frombuffer(chunks.by_kernel(chunk), np.uint8)
    for at in [*range(0, len(stored), 13), -1]:
        flipped = stored.copy()
        flipped[at] ^= 1 << at % 8
        assert chunks.read(flipped.tobytes(), chunk) is None


@pytest.mark.parametrize("entry", [(0, 0), (0, 3), (0, 10**6), (1, 2), (2**63, 50), (2**64 - 1, 2**64 - 1)])
def test_reading_stops_at_an_impossible_index_entry(tmp_path, entry):
    chunk = np.arange(100, dtype=np.uint32)
    (tmp_path / "shard").write_bytes(stored := chunks.by_kernel(chunk))
    index, out = np.array([(0, len(stored)), entry], np.uint64), np.zeros(300, np.uint32)
    pieces = np.array([(0, 0, 100, 0), (1, 0, 100, 100), (0, 0, 100, 200)])
    with (tmp_path / "shard").open("rb") as file:
        assert _native.read((100, 4, True), [(file.fileno(), index)], pieces, out, 0, 1) == 1
    assert_same_bits(out, np.pad(chunk, (0, 200)))


@pytest.mark.parametrize(
    "piece", [(0, 0, 11, 0), (0, 10, 1, 0), (0, 0, 10, 11), (0, -1, 2, 0), (0, 1, 1, -1)]
)
def test_a_piece_outside_the_chunk_or_the_result_is_an_error(piece):
    with pytest.raises(ValueError, match="a piece is out of range"):
        _native.read(
            (10, 4, True), [(-1, np.array([[0, 9]]))], np.array([piece]), np.empty(20, np.uint32), 0, 1
        )


@pytest.mark.parametrize(
    ("layout", "edges", "room", "message"),
    [
        ((10, 4, True), [0, 11], 99, "an edge"),
        ((10, 4, True), [5, 4], 99, "an edge"),
        ((10, 4, True), [15, 21], 99, "an edge"),
        ((10, 4, True), [0, 10], 59, "too small"),
        ((10, 4, True), [], 99, "a table"),
        ((10, 8, True), [0, 1], 999, "2 or 4 bytes"),
        ((10, 3, True), [0, 1], 999, "1, 2, 4 or 8 bytes"),
        ((0, 4, True), [0, 0], 99, "from 1 byte"),
        ((2**62, 4, False), [0, 1], 99, "from 1 byte"),
    ],
)
def test_encoding_checks_its_arguments(layout, edges, room, message):
    with pytest.raises(ValueError, match=message):
        _native.encode(layout, np.ones(20, np.uint32), np.array(edges, np.int64), np.empty(room, np.uint8))


def test_a_copy_is_exact_at_every_alignment_and_touches_nothing_else():
    source = np.random.default_rng(0).integers(1, 256, 300, np.uint8)
    for start, count in itertools.product(range(65), (0, 1, 63, 64, 65, 200)):
        target = np.zeros(300, np.uint8)
        _native.copy(target[start : start + count], source[3 : 3 + count])
        assert_same_bits(target, np.pad(source[3 : 3 + count], (start, 300 - start - count)))
    with pytest.raises(ValueError, match="the sizes differ"):
        _native.copy(target[1:], source)


def sanitized(rounds, folder, instructions):
    """Fuzz a build with AddressSanitizer and UBSan, either of which ends the process at a fault."""
    flags = "-O1 -g1 -shared -pthread -fPIC -fsanitize=address,undefined -fno-sanitize-recover=all"
    source, build = ROOT / "spillcache/_base/kernel/module.c", folder / "_native.so"
    include = sysconfig.get_path("include")
    subprocess.run(["gcc", *flags.split(), "-I", include, source, "-o", build], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    env = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    env["PYTHONPATH"] = os.fspath(ROOT)
    program = ROOT / "tests/base/kernel/fuzzer.py"
    return json.loads(run_python(program, rounds, build, instructions, env=env, timeout=None))


def test_damage_behind_a_valid_checksum_is_refused_or_read_as_blosc_reads_it(tmp_path, request):
    rounds = 2000 if SOAK else 90
    instructions = request.node.callspec.params["_each_instruction_set"]
    outcomes = sanitized(rounds, tmp_path, instructions) if SOAK else fuzzer.fuzz_all(rounds, _native)
    print(outcomes)
    assert outcomes["refused"] > rounds
    assert outcomes["compared"] > rounds
    assert outcomes["stopped reads"] == rounds // 3
