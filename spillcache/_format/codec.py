"""A chunk as it is stored: a Blosc frame or the raw bytes, then a CRC32C.

Blosc crashes or returns wrong values on damaged input, so nothing reaches it unchecked.
"""

import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np
from numcodecs import blosc

from spillcache._format import FormatError

COMPRESSIONS = ("fast", "small", "none")
COMPRESSORS = ("lz4", "zstd")
SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")

_HEADER = struct.Struct("<BBBBIII")  # version, codec version, flags, type size, raw, block and frame bytes
_NOT_COMPRESSED = 0x2
_CRC_NBYTES = 4
_CRC_RESIDUE = 0x48674BC7  # the CRC32C of any bytes followed by their own CRC32C
MAX_OVERHEAD = _HEADER.size + _CRC_NBYTES

# Blosc's own threads share one context. The library brings its own, as zarr does.
blosc.use_threads = False
if getattr(blosc, "_MUTEX_IS_INIT", True) is False:
    # numcodecs 0.16 would make a multiprocessing lock, which fixes the program's start method.
    blosc._MUTEX, blosc._MUTEX_IS_INIT = threading.Lock(), True


class Codec(NamedTuple):
    cname: str
    clevel: int
    shuffle: str
    blocksize: int

    def compress(self, chunk: np.ndarray) -> bytes:
        shuffle = SHUFFLES.index(self.shuffle)
        frame: bytes = blosc.compress(chunk, self.cname.encode(), self.clevel, shuffle, self.blocksize)
        return frame


# In order of preference. LZ4's small inner blocks stay in the CPU's cache, and let one row decode alone.
_CANDIDATES = {
    "fast": [Codec("lz4", 5, shuffle, 1 << 13) for shuffle in ("bitshuffle", "shuffle", "noshuffle")],
    "small": [Codec("zstd", 3, shuffle, 1 << 18) for shuffle in ("shuffle", "bitshuffle", "noshuffle")],
}


def usual(compression: str) -> Codec | None:
    """The codec to name for a column that has no data to judge by."""
    return None if compression == "none" else _CANDIDATES[compression][0]


def choose(compression: str, sample: Sequence[np.ndarray]) -> Codec | None:
    """The candidate that suits these chunks best. A later one must win by 1% to be worth a change."""
    if compression == "none":
        return None
    candidates = _CANDIDATES[compression]
    sizes = [sum(len(codec.compress(chunk)) for chunk in sample) for codec in candidates]
    return next(codec for codec, size in zip(candidates, sizes, strict=True) if size <= 1.01 * min(sizes))


def encode(codec: Codec | None, chunk: np.ndarray, out: np.ndarray) -> int:
    """Put the stored form of a flat chunk at the start of `out`, and return its length."""
    payload = chunk.view(np.uint8) if codec is None else np.frombuffer(codec.compress(chunk), np.uint8)
    nbytes = len(payload)
    out[:nbytes] = payload
    struct.pack_into("<I", out.data, nbytes, google_crc32c.value(payload))
    return nbytes + _CRC_NBYTES


def decode(stored: bytes, compressed: bool, nbytes: int, out: np.ndarray, start: int = 0) -> None:
    """Fill `out`, which is contiguous, from byte `start` on of a chunk of `nbytes`."""
    frame_nbytes = len(stored) - _CRC_NBYTES
    if frame_nbytes < 0 or google_crc32c.value(stored) != _CRC_RESIDUE:
        raise FormatError("a chunk fails its checksum")
    if not compressed:
        if frame_nbytes != nbytes:
            raise FormatError(f"a chunk holds {frame_nbytes} bytes, not {nbytes}")
        out[...] = np.ndarray(out.shape, out.dtype, stored, start)
        return
    header = _HEADER.unpack_from(stored) if frame_nbytes >= _HEADER.size else None
    if header is None or header[4] != nbytes or header[6] != frame_nbytes:
        raise FormatError("a chunk's Blosc header gives the wrong sizes")
    try:
        if out.nbytes == nbytes:
            blosc.decompress(stored, out)
        else:
            frame, first = _inner_blocks(stored, header, start, start + out.nbytes) or (stored, 0)
            out[...] = np.ndarray(out.shape, out.dtype, blosc.decompress(frame), start - first)
    except (RuntimeError, ValueError) as error:
        raise FormatError(f"a chunk does not decode ({error})") from None


def _inner_blocks(stored: bytes, header: tuple[int, ...], start: int, stop: int) -> tuple[bytes, int] | None:
    """A smaller frame of only the blocks that cover `[start, stop)`, and the byte that it decodes from.

    Blosc compresses each block on its own, and lists their offsets after the header. A frame that is
    laid out in any other way gives `None`, and is decoded whole.
    """
    version, _, flags, _, nbytes, blocksize, frame_nbytes = header
    if version != 2 or flags & _NOT_COMPRESSED or not 0 < blocksize < nbytes:
        return None
    count = -(-nbytes // blocksize)
    # Blosc refuses a frame shorter than one block, so a short last block takes its neighbour along.
    first, last = min(start // blocksize, nbytes // blocksize - 1), -(-stop // blocksize)
    if last - first == count or _HEADER.size + 4 * count > frame_nbytes:
        return None
    offsets = [*struct.unpack_from(f"<{count}I", stored, _HEADER.size), frame_nbytes]
    if offsets != sorted(offsets):
        return None
    start, stop = first * blocksize, min(last * blocksize, nbytes)
    shift = _HEADER.size + 4 * (last - first) - offsets[first]
    table = struct.pack(f"<{last - first}I", *[offset + shift for offset in offsets[first:last]])
    head = _HEADER.pack(*header[:4], stop - start, blocksize, offsets[last] + shift)
    return b"".join((head, table, memoryview(stored)[offsets[first] : offsets[last]])), start
