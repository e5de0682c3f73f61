"""The header of a shard file: Zarr's index, then a stamp in bytes that Zarr ignores.

A shard that was swapped with another, or is out of date, passes every checksum. The stamp says which
shard it is and how far it goes. In a part that was reopened, a trailer after the last chunk says which
writers its rows came from.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np

from spillcache._store.format import FormatError, grid
from spillcache._store.format.record import Author

ABSENT = 2**64 - 1
ENTRY_NBYTES = 16
_MAGIC = b"spillcch"
_STAMP = struct.Struct("<8s16sIIQQI")  # the magic, a Stamp's fields, and the index's CRC
_CRC = struct.Struct("<I")
MAX_TRAILER_NBYTES = 1 << 26
_TRAILER_MAGIC = b"spillorg"
_TRAILER = struct.Struct("<8sI")  # the magic, and how many authors follow
_AUTHOR = struct.Struct("<IQQ")


class Stamp(NamedTuple):
    part: bytes
    column: int
    generation: int
    shard: int
    rows: int  # of the whole column, up to the last valid one in this shard


def header_nbytes(chunks: int) -> int:
    return 16 * chunks + _CRC.size + _STAMP.size + _CRC.size


def empty_entries(chunks: int) -> np.ndarray:
    """The entries of an index with no chunks: an (offset, length) for each."""
    return np.full((chunks, 2), ABSENT, "<u8")


def end_of(entries: np.ndarray) -> int:
    """Where the last chunk ends in the file, or the header if there is none."""
    return int(entries[entries[:, 0] != ABSENT].sum(axis=1).max(initial=header_nbytes(len(entries))))


def pack_header(entries: np.ndarray, stamp: Stamp) -> bytes:
    index = entries.tobytes()
    index_crc = google_crc32c.value(index)
    packed = _STAMP.pack(_MAGIC, *stamp, index_crc)
    return index + _CRC.pack(index_crc) + packed + _CRC.pack(google_crc32c.value(packed))


def parse_header(data: bytes, chunks: int) -> tuple[np.ndarray, Stamp]:
    if len(data) != header_nbytes(chunks):
        raise FormatError(f"it has {len(data)} bytes, too few for its index")
    index, packed = data[: 16 * chunks], data[16 * chunks + _CRC.size : -_CRC.size]
    index_crc = google_crc32c.value(index)
    if (index_crc,) != _CRC.unpack_from(data, len(index)):
        raise FormatError("its index fails its checksum")
    magic, *fields, stamped_crc = _STAMP.unpack(packed)
    if (magic, stamped_crc, _CRC.pack(google_crc32c.value(packed))) != (
        _MAGIC,
        index_crc,
        data[-_CRC.size :],
    ):
        raise FormatError("its stamp fails its checksum")
    entries = np.frombuffer(index, "<u8").reshape(chunks, 2)
    offsets, lengths = entries[entries[:, 0] != ABSENT].T
    if len(offsets):
        order = np.argsort(offsets)
        offsets, lengths = offsets[order], lengths[order]
        if max(offsets[-1], lengths.max()) >= 1 << 62 or offsets[0] < len(data):
            raise FormatError("its index points outside the file")
        if (offsets[:-1] + lengths[:-1] > offsets[1:]).any():
            raise FormatError("its index gives two chunks the same bytes")
    return entries, Stamp(*fields)


def most_header_nbytes(first_entry: bytes) -> int:
    """A bound on the header of a file that begins so, or 0 if it is no shard. Its first chunk lies beyond."""
    if len(first_entry) < ENTRY_NBYTES:
        return 0
    offset, length = struct.unpack("<QQ", first_entry)
    return min(offset, header_nbytes(grid.MAX_SHARD_CHUNKS)) if length < 2 * grid.MAX_CHUNK_NBYTES else 0


def find_stamp(data: bytes) -> Stamp | None:
    """The stamp in the start of a file whose number of chunks is not known, if it is a shard."""
    chunks = max(data.find(_MAGIC), 0) // ENTRY_NBYTES
    try:
        return parse_header(data[: header_nbytes(chunks)], chunks)[1]
    except FormatError:
        return None


def pack_trailer(authors: Sequence[Author]) -> bytes:
    if not authors:
        return b""
    packed = _TRAILER.pack(_TRAILER_MAGIC, len(authors)) + b"".join(_AUTHOR.pack(*o) for o in authors)
    return packed + _CRC.pack(google_crc32c.value(packed))


def parse_trailer(data: bytes) -> tuple[Author, ...]:
    """`data` is all that follows the last chunk. It need not begin with a trailer."""
    if len(data) < _TRAILER.size or not data.startswith(_TRAILER_MAGIC):
        return ()
    end = _TRAILER.size + _TRAILER.unpack_from(data)[1] * _AUTHOR.size
    if data[end : end + _CRC.size] != _CRC.pack(google_crc32c.value(data[:end])):
        raise FormatError("its trailer fails its checksum")
    return tuple(map(Author._make, _AUTHOR.iter_unpack(data[_TRAILER.size : end])))
