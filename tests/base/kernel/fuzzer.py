"""Feeds the kernel frames that are damaged but pass their checksum.

As a program, it takes a number of rounds and the path of a build to load.
"""

import collections
import contextlib
import importlib.util
import json
import struct
import sys

import numpy as np
from numcodecs import blosc

from tests.base.kernel import chunks


def size_fields(frame):
    """Where a sound frame keeps a size or an offset."""
    fields = [4, 8, 12]
    if not frame[2] & 2:
        nbytes, blocksize = struct.unpack_from("<II", frame, 4)
        at = 16 + 4 * -(-nbytes // blocksize)
        fields += range(16, at, 4)
        while at < len(frame):
            fields.append(at)
            at += 4 + struct.unpack_from("<I", frame, at)[0]
    return fields


def damaged(frame, rng):
    fields, frame = size_fields(frame), bytearray(frame)
    for _ in range(rng.integers(1, 4)):
        field, anywhere = fields[rng.integers(len(fields))], int(rng.integers(len(frame)))
        match rng.integers(6):
            case 0:
                (old,) = struct.unpack_from("<I", frame, field)
                new = [0, 1, old - 1, old + 1, old // 2, old + 32, len(frame) - 4, 2**31, -4, -1, anywhere]
                struct.pack_into("<I", frame, field, new[rng.integers(len(new))] % 2**32)
            case 1:
                frame[rng.integers(4)] ^= 1 << rng.integers(8)
            case 2:  # the first sequences of a stream
                frame[min(field + 4 + rng.integers(12), len(frame) - 1)] = rng.integers(256)
            case 3:
                count = len(frame[anywhere : anywhere + rng.integers(1, 300)])
                frame[anywhere : anywhere + count] = bytes([rng.choice([0, 15, 240, 255])]) * count
            case 4:
                frame[anywhere] = rng.integers(256)
            case 5:
                del frame[anywhere:]
                if len(frame) >= 16:
                    struct.pack_into("<I", frame, 12, len(frame))
                break
    return bytes(frame)


def fuzz(rounds, module):
    """Counts the outcomes. What both the kernel and Blosc accept, they must agree on."""
    rng, outcomes = np.random.default_rng(0), collections.Counter()
    for _ in range(rounds):
        size = int(2 ** rng.uniform(0, 16))
        size += -size % rng.choice([1, 8, 256])
        chunk = chunks.items(rng.choice(chunks.KINDS), size, rng.choice([2, 4]), rng)
        ours = chunks.by_kernel(chunk, module=module)
        assert blosc.decompress(ours) == chunk.tobytes()
        for stored in (ours, chunks.by_numcodecs(chunk)):
            assert np.array_equal(chunks.read(stored, chunk, module=module), chunk)
            for _ in range(8):
                frame = damaged(stored[:-4], rng)
                start, stop = sorted(rng.integers(size + 1, size=2).tolist())
                part = chunks.read(chunks.sealed(frame), chunk, [(start, stop)], module=module)
                whole = chunks.read(chunks.sealed(frame), chunk, module=module)
                outcomes["refused" if whole is None else "accepted"] += 1
                if whole is not None:
                    assert np.array_equal(part, whole[start:stop])
                    with contextlib.suppress(RuntimeError):  # Blosc is stricter about how a stream ends
                        assert blosc.decompress(frame) == whole.tobytes()
                        outcomes["compared"] += 1
    return outcomes


if __name__ == "__main__":
    build = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("_native", sys.argv[2])
    )
    spec.loader.exec_module(build)
    print(json.dumps(fuzz(int(sys.argv[1]), build)))
