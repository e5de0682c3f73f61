"""Reads that take many chunks and files, on several threads, as stored or widened."""

import contextlib
import os
import signal
import threading
import warnings

import ml_dtypes
import numpy as np
import pytest

import spillcache
from spillcache import CorruptCacheError, Field, SpillCache
from spillcache._base import kernel
from spillcache._base.kernel import _native
from tests.base.kernel import chunks
from tests.support import assert_same_bits

pytestmark = pytest.mark.usefixtures("_each_instruction_set", "_kernel_in_use")

NARROW = [(name, itemsize) for itemsize, names in chunks.NARROW.items() for name in names]
EVERY_PATTERN = np.arange(1 << 16, dtype=np.uint16)
HIDDEN = np.random.default_rng(0).standard_normal((9000, 129), np.float32)
SMALL_SHARDS = Field(chunks=(8, 129))  # 1,032 rows each


def write(path, values, field=SMALL_SHARDS):
    with SpillCache(path, fields={"x": field}) as cache:
        cache.append({"x": values})
    return spillcache.open(path)["x"]


@pytest.mark.parametrize(("name", "itemsize"), NARROW)
@pytest.mark.parametrize("compressed", [True, False])
def test_every_narrow_float_is_widened_exactly(name, itemsize, compressed):
    bits = np.random.default_rng(0).permutation(EVERY_PATTERN).astype(f"u{itemsize}")
    bits[20_000:] = np.sort(bits[20_000:])  # so that it compresses
    spans = [(0, len(bits)), (3, 4), (5, 1030), (16_379, 19_000), (65_535, 65_536)]
    for stored in chunks.stored_forms(bits, compressed):
        got = chunks.read(stored, bits, spans, compressed, widen=name)
        chunks.assert_widened(got, np.concatenate([bits[start:stop] for start, stop in spans]), name)


@pytest.mark.parametrize(("name", "itemsize"), NARROW)
def test_a_widening_copy_is_exact_and_touches_nothing_else(name, itemsize):
    bits = EVERY_PATTERN.astype(f"u{itemsize}")
    for count in [*range(40), len(bits) - 1]:
        target = np.full(count + 2, 7, np.float32)
        _native.copy(target[1:-1], bits[1 : count + 1], chunks.WIDENINGS[name])
        chunks.assert_widened(target[1:-1], bits[1 : count + 1], name)
        assert target[0] == target[-1] == 7
    with pytest.raises(ValueError, match="the sizes differ"):
        _native.copy(target, bits, chunks.WIDENINGS[name])


@pytest.mark.parametrize(
    ("itemsize", "shards", "room", "widening", "error"),
    [
        (2, 2, 19, 1, "a piece is out of range"),
        (4, 2, 20, 1, "items of another size"),
        (2, 2, 20, bytes(1024), "items of another size"),
        (1, 2, 20, bytes(1020), "256 float32"),
        (2, 2, 20, 3, "no such widening"),
        (2, 1, 20, 0, "index out of range"),
    ],
    ids=lambda value: "table" if isinstance(value, bytes) else None,
)
def test_reading_checks_its_arguments(itemsize, shards, room, widening, error):
    pieces, files = np.array([(0, 0, 10, 0), (1, 0, 10, 10)]), [(-1, np.array([[0, 9]]))] * shards
    with pytest.raises((ValueError, IndexError), match=error):
        _native.read((10, itemsize, True), files, pieces, np.empty(room, np.float32), widening, 1)


@pytest.mark.parametrize("threads", [0, 1, 2, 5, 255])
def test_any_number_of_threads_stops_at_the_first_bad_chunk(threads):
    rng = np.random.default_rng(threads)
    with chunks.Column(chunks.items("normal", 8000 * 120, 4, rng).reshape(120, -1), 25, rng) as column:
        pieces = column.pieces(range(120))
        assert_same_bits(column.read(pieces, threads), column.values.ravel())
        for chunk in (119, 80, 79, 26, 0):
            column.flip(chunk, rng)
            assert_same_bits(column.read(pieces, threads), column.values[:chunk].ravel())


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("compression", ["fast", "small", "none"])
def test_narrow_floats_read_alike_from_ram_and_disk_with_and_without_the_kernel(
    path, monkeypatch, name, compression
):
    values = HIDDEN[:2500].astype(getattr(ml_dtypes, name, name))
    rng, widened = np.random.default_rng(0), values.astype(np.float32)
    keys = [np.s_[:], 7, np.s_[5:9], rng.permutation(2500)[:300], np.s_[::3, 4:90], np.s_[:, 5]]

    def check(x):
        for in_use in (True, False):
            monkeypatch.setattr(kernel, "IN_USE", in_use)
            fresh = x()
            for key in keys:
                assert_same_bits(fresh[key].astype(np.float32), widened[key])
            np.testing.assert_allclose(fresh.sum(axis=0, dtype="float32"), widened.sum(0, "f8"), atol=1e-3)
        monkeypatch.setattr(kernel, "IN_USE", True)

    with SpillCache(path, compression=compression, fields={"x": SMALL_SHARDS}) as cache:
        cache.append({"x": values})
        check(lambda: cache.view()["x"])
    check(lambda: spillcache.open(path)["x"])


@pytest.mark.parametrize("when", ["between reads", "during a read"])
def test_a_file_cut_short_under_a_reader_is_an_error_that_names_it(path, monkeypatch, when):
    x, shard = write(path, HIDDEN), path / "x/c.5.0"
    assert_same_bits(x[:], HIDDEN)

    def cut():
        os.truncate(shard, min(shard.stat().st_size, 200_000))

    if when == "between reads":
        cut()
    else:
        monkeypatch.setattr(kernel, "read", lambda *args: cut() or _native.read(*args))
    with pytest.raises(CorruptCacheError, match=r"x/c\.5\.0 is damaged"):
        x[:]
    assert_same_bits(x[:5000], HIDDEN[:5000])


def test_a_child_that_is_forked_in_the_middle_of_reads_can_read(path):
    x, stop = write(path, HIDDEN), threading.Event()

    def read_on():
        while not stop.is_set():
            x[:]

    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):  # of forking with threads
        (thread := threading.Thread(target=read_on)).start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        for _ in range(5):
            if not (pid := os.fork()):
                same = False
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(60)
                    same = np.array_equal(x[:], HIDDEN)
                finally:
                    os._exit(not same)
            assert os.waitpid(pid, 0)[1] == 0
