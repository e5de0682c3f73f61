"""Takes a cache's files apart and puts them together with valid checksums. It follows docs/format.md."""

import json
import math
import struct

import google_crc32c

STAMP = struct.Struct("<8s16sIIQQ")
RECORD = "_spillcache/state/commit-0.json"


def with_crc(data):
    return data + struct.pack("<I", google_crc32c.value(data))


def read_record(data):
    return json.loads(data)["commit"]


def pack_record(text):
    return b'{"crc32c":"%08x","commit":%s}\n' % (google_crc32c.value(text), text)


def chunks_per_shard(metadata):
    """From the bytes of an array's zarr.json."""
    array = json.loads(metadata)
    outer, inner = array["chunk_grid"], array["codecs"][0]
    return math.prod(outer["configuration"]["chunk_shape"]) // math.prod(
        inner["configuration"]["chunk_shape"]
    )


def read_stamp(shard):
    """The magic, part id, column id, epoch, shard number and rows."""
    return list(STAMP.unpack_from(shard, shard.index(b"spillcch")))


def read_index(shard, chunks):
    return [list(entry) for entry in struct.iter_unpack("<QQ", shard[: 16 * chunks])]


def with_header(shard, index, stamp):
    entries = with_crc(b"".join(struct.pack("<QQ", *entry) for entry in index))
    header = entries + with_crc(STAMP.pack(*stamp) + entries[-4:])
    return header + shard[len(header) :]
