"""Calling the kernel directly, whatever SPILLCACHE_NO_KERNEL says, and data that takes it down every path."""

import contextlib
import os
import struct
import tempfile

import ml_dtypes
import numpy as np
from google_crc32c import value as crc32c
from numcodecs import blosc

from spillcache._base.kernel import WIDENS, _native

KINDS = ("normal", "logits", "widened", "sparse", "constant", "periodic", "noise")
FLOAT8 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
WIDENINGS = {None: 0, **WIDENS, "float8_e4m3fn": FLOAT8.tobytes()}
NARROW = {1: ["float8_e4m3fn"], 2: list(WIDENS), 4: [], 8: []}  # by item size


def items(kind, size, itemsize, rng):
    """The bits of floats, as unsigned integers."""
    values = rng.standard_normal(size, np.float32)
    if kind == "logits":
        values = 3 * values - 90
    elif kind == "sparse":
        values[rng.random(size) > 0.01] = 0
    elif kind == "constant":
        values[:] = values[0]
    elif kind == "periodic":  # gives LZ4 matches that overlap themselves at every short offset
        values = np.resize(values[: 8 * rng.integers(1, 40)], size)
    bits = rng.integers(2**32, size=size, dtype=np.uint32) if kind == "noise" else values.view(np.uint32)
    if kind == "widened":
        bits &= 0xFF000000
    if itemsize == 8:
        return bits.astype(np.uint64) << 32 | rng.integers(
            2 ** int(rng.integers(33)), size=size, dtype=np.uint64
        )
    return (bits >> 32 - 8 * int(itemsize)).astype(f"u{itemsize}")


def sealed(payload):
    return bytes(payload) + struct.pack("<I", crc32c(bytes(payload)))


def by_numcodecs(chunk, blocksize=1 << 13):
    return sealed(blosc.compress(chunk, b"lz4", 5, blosc.BITSHUFFLE, blocksize))


def by_kernel(chunk, compressed=True, module=_native):
    out = np.empty(chunk.nbytes + 20, np.uint8)
    sizes = module.encode((len(chunk), chunk.itemsize, compressed), chunk, np.array([0, len(chunk)]), out)
    return out[: struct.unpack("Q", sizes)[0]].tobytes()


def stored_forms(chunk, compressed=True, module=_native):
    """By each writer that takes it."""
    forms = [by_numcodecs(chunk)] if compressed else []
    return (
        [by_kernel(chunk, compressed, module), *forms]
        if chunk.itemsize in (2, 4) or not compressed
        else forms
    )


def read(stored, like, spans=None, compressed=True, module=_native, widen=None):
    """The (start, stop) spans of a chunk with the size and dtype of `like`, joined. `None` if refused."""
    pieces, size = [], 0
    for start, stop in spans or [(0, len(like))]:
        pieces.append((0, start, stop - start, size))
        size += stop - start
    out, layout = np.empty(size, np.float32 if widen else like.dtype), (len(like), like.itemsize, compressed)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(stored)
        shards = [(file.fileno(), np.array([[0, len(stored)]]))]
        done = module.read(layout, shards, np.array(pieces), out, WIDENINGS[widen], 1)
    return out if done == len(pieces) else None


def assert_widened(got, bits, name):
    """Bit for bit, but that a CPU may make a signalling NaN of float16 a quiet one."""
    with np.errstate(invalid="ignore"):
        wanted = bits.view(getattr(ml_dtypes, name, name)).astype(np.float32)
    quiet = np.isnan(wanted).astype(np.uint32) << 22
    assert np.array_equal(got.view(np.uint32) | quiet, wanted.view(np.uint32) | quiet)


class Column(contextlib.ExitStack):
    """Each row of `values` as a chunk, in files where some runs of chunks are out of order, or apart."""

    def __init__(self, values, shard_chunks, rng, compressed=True, module=_native):
        super().__init__()
        self.values, self.shard_chunks, self.shards = values, shard_chunks, []
        self._layout, self._module = (values.shape[1], values.itemsize, compressed), module
        for first in range(0, len(values), shard_chunks):
            file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            index = np.full((shard_chunks, 2), 2**64 - 1, np.uint64)
            runs = np.array_split(range(first, min(first + shard_chunks, len(values))), 3)
            for run in rng.permutation(3):
                file.write(bytes(int(rng.choice([0, 1, 4096]))))
                for chunk in runs[run]:
                    index[chunk - first] = (
                        file.tell(),
                        file.write(stored_forms(values[chunk], compressed, module)[0]),
                    )
            self.shards.append((file.fileno(), index))

    def pieces(self, chunks, starts=0, stops=None):
        counts = np.broadcast_to((self.values.shape[1] if stops is None else stops) - starts, len(chunks))
        return np.column_stack(np.broadcast_arrays(chunks, starts, counts, counts.cumsum() - counts))

    def read(self, pieces, threads, widen=None):
        """What the pieces that were done hold."""
        shards = [self.shards[number] for number in np.unique(pieces[:, 0] // self.shard_chunks)]
        out = np.empty(pieces[:, 2].sum(), np.float32 if widen else self.values.dtype)
        self.done = self._module.read(self._layout, shards, pieces, out, WIDENINGS[widen], threads)
        return out[: pieces[: self.done, 2].sum()]

    def flip(self, chunk, rng):
        fd, index = self.shards[chunk // self.shard_chunks]
        offset, nbytes = index[chunk % self.shard_chunks].tolist()
        at = offset + int(rng.integers(nbytes))
        os.pwrite(fd, bytes([os.pread(fd, 1, at)[0] ^ 1 << int(rng.integers(8))]), at)
