"""A chunk as it is stored: a Blosc frame or the raw bytes, then a CRC32C.

Blosc crashes or returns wrong values on damaged input, so nothing reaches it unchecked.
"""

import itertools
import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np
from numcodecs import blosc

from spillcache._base import kernel
from spillcache._store.format import FormatError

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


# The kernel reads frames of this codec, and makes them for these dtypes.
_KERNEL_CODEC = _CANDIDATES["fast"][0]
_KERNEL_DTYPES = ("bfloat16", "float16", "float32")
_KERNEL_ALLOWANCE = 1.05  # it is several times as fast, and takes 3% more on bfloat16, give or take 1%


class Encoder(NamedTuple):
    codec: Codec | None
    compiled: bool = False

    def encode(self, data: np.ndarray, edges: np.ndarray, chunk_size: int, out: np.ndarray) -> list[int]:
        """Put stored chunks end to end in `out`, and return their lengths.

        Chunk `i` is `data[edges[i] : edges[i + 1]]`, padded with zeros. `edges` are int64.
        """
        if self.compiled:
            lengths = kernel.encode((chunk_size, data.itemsize, self.codec is not None), data, edges, out)
            return memoryview(lengths).cast("Q").tolist()
        found = []
        for start, stop in itertools.pairwise(edges.tolist()):
            chunk = data[start:stop]
            if len(chunk) < chunk_size:
                chunk = np.zeros(chunk_size, data.dtype)
                chunk[: stop - start] = data[start:stop]
            found.append(self._encode_one(chunk, out))
            out = out[found[-1] :]
        return found

    def _encode_one(self, chunk: np.ndarray, out: np.ndarray) -> int:
        payload = np.frombuffer(self.codec.compress(chunk), np.uint8) if self.codec else chunk.view(np.uint8)
        out[: len(payload)] = payload
        struct.pack_into("<I", out.data, len(payload), google_crc32c.value(payload))
        return len(payload) + _CRC_NBYTES


def usual(compression: str) -> Codec | None:
    """The codec to name for a column that has no data to judge by."""
    return None if compression == "none" else _CANDIDATES[compression][0]


def choose(compression: str, dtype: str, sample: Sequence[np.ndarray], scratch: np.ndarray) -> Encoder:
    """What suits these flat chunks best. `scratch` has room for the stored form of one."""
    if compression == "none":
        return Encoder(None, kernel.IN_USE)

    def nbytes(encoder: Encoder) -> int:
        edges = np.array([0, size := len(sample[0])], np.int64)
        return sum(encoder.encode(chunk, edges, size, scratch)[0] for chunk in sample)

    sizes = {encoder: nbytes(encoder) for encoder in map(Encoder, _CANDIDATES[compression])}
    least = min(sizes.values())
    if kernel_writes(compression, dtype):
        compiled = Encoder(_KERNEL_CODEC, compiled=True)
        if nbytes(compiled) <= _KERNEL_ALLOWANCE * least:
            return compiled
    # A later candidate must win by 1% to be worth a change.
    return next(encoder for encoder, size in sizes.items() if size <= 1.01 * least)


def kernel_writes(compression: str, dtype: str) -> bool:
    return kernel.IN_USE and (compression == "none" or (compression == "fast" and dtype in _KERNEL_DTYPES))


def kernel_reads(codec: Codec | None, itemsize: int) -> bool:
    """Whether the kernel is worth trying on the chunks of a column."""
    return kernel.IN_USE and (codec is None or (codec == _KERNEL_CODEC and itemsize in (1, 2, 4, 8)))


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
