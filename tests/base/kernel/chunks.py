"""Calling the kernel directly, whatever SPILLCACHE_NO_KERNEL says, and data that takes it down every path."""

import struct
import tempfile

import numpy as np
from google_crc32c import value as crc32c
from numcodecs import blosc

from spillcache._base.kernel import _native

KINDS = ("normal", "logits", "widened", "sparse", "constant", "periodic", "noise")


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
    return bits if itemsize == 4 else (bits >> 16).astype(np.uint16)


def sealed(payload):
    return bytes(payload) + struct.pack("<I", crc32c(bytes(payload)))


def by_numcodecs(chunk, blocksize=1 << 13):
    return sealed(blosc.compress(chunk, b"lz4", 5, blosc.BITSHUFFLE, blocksize))


def by_kernel(chunk, compressed=True, module=_native):
    out = np.empty(chunk.nbytes + 20, np.uint8)
    sizes = module.encode((len(chunk), chunk.itemsize, compressed), chunk, np.array([0, len(chunk)]), out)
    return out[: struct.unpack("Q", sizes)[0]].tobytes()


def read(stored, like, spans=None, compressed=True, module=_native):
    """The (start, stop) spans of a chunk with the size and dtype of `like`, joined. `None` if refused."""
    pieces, size = [], 0
    for start, stop in spans or [(0, len(like))]:
        pieces.append((0, start, stop - start, size))
        size += stop - start
    out, layout = np.empty(size, like.dtype), (len(like), like.itemsize, compressed)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(stored)
        done = module.read(
            layout, [(file.fileno(), np.array([[0, len(stored)]]))], np.array(pieces), out, 0, 1
        )
    return out if done == len(pieces) else None
