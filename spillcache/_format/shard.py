"""The header of a shard file: Zarr's index, then a stamp in bytes that Zarr ignores.

A shard that was swapped with another, or is out of date, passes every checksum. The stamp says which
shard it is and how far it goes.
"""

import struct
from typing import NamedTuple

import google_crc32c
import numpy as np

from spillcache._format import FormatError

ABSENT = 2**64 - 1
_MAGIC = b"spillcch"
_STAMP = struct.Struct("<8s16sIIQQI")  # the magic, a Stamp's fields, and the index's CRC
_CRC = struct.Struct("<I")


class Stamp(NamedTuple):
    part: bytes
    column: int
    epoch: int
    shard: int
    rows: int  # of the whole column, up to the last valid one in this shard


def header_nbytes(chunks: int) -> int:
    return 16 * chunks + _CRC.size + _STAMP.size + _CRC.size


def empty_index(chunks: int) -> np.ndarray:
    """An (offset, length) for each chunk."""
    return np.full((chunks, 2), ABSENT, "<u8")


def end_of(index: np.ndarray) -> int:
    """Where the last chunk ends in the file, or the header if there is none."""
    return int(index[index[:, 0] != ABSENT].sum(axis=1).max(initial=header_nbytes(len(index))))


def pack_header(index: np.ndarray, stamp: Stamp) -> bytes:
    entries = index.tobytes()
    index_crc = google_crc32c.value(entries)
    packed = _STAMP.pack(_MAGIC, *stamp, index_crc)
    return entries + _CRC.pack(index_crc) + packed + _CRC.pack(google_crc32c.value(packed))


def parse_header(data: bytes, chunks: int) -> tuple[np.ndarray, Stamp]:
    if len(data) != header_nbytes(chunks):
        raise FormatError(f"it has {len(data)} bytes, too few for its index")
    entries, packed = data[: 16 * chunks], data[16 * chunks + _CRC.size : -_CRC.size]
    index_crc = google_crc32c.value(entries)
    if (index_crc,) != _CRC.unpack_from(data, len(entries)):
        raise FormatError("its index fails its checksum")
    magic, *fields, stamped_crc = _STAMP.unpack(packed)
    if (magic, stamped_crc, _CRC.pack(google_crc32c.value(packed))) != (
        _MAGIC,
        index_crc,
        data[-_CRC.size :],
    ):
        raise FormatError("its stamp fails its checksum")
    index = np.frombuffer(entries, "<u8").reshape(chunks, 2)
    offsets, lengths = index[index[:, 0] != ABSENT].T
    if len(offsets):
        order = np.argsort(offsets)
        offsets, lengths = offsets[order], lengths[order]
        if max(offsets[-1], lengths.max()) >= 1 << 62 or offsets[0] < len(data):
            raise FormatError("its index points outside the file")
        if (offsets[:-1] + lengths[:-1] > offsets[1:]).any():
            raise FormatError("its index gives two chunks the same bytes")
    return index, Stamp(*fields)
