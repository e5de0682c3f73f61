"""Feeds the kernel frames that are damaged but pass their checksum, and indices that cannot be true.

As a program, it takes a number of rounds, the path of a build to load, and the instructions to use.
"""

import collections
import contextlib
import importlib.util
import json
import os
import struct
import sys

import numpy as np
from numcodecs import blosc

from tests.base.kernel import arithmetic, chunks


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
        chunk = chunks.items(rng.choice(chunks.KINDS), size, rng.choice([1, 2, 2, 4, 4, 8]), rng)
        for stored in chunks.stored_forms(chunk, module=module):
            assert blosc.decompress(stored) == chunk.tobytes()
            assert np.array_equal(chunks.read(stored, chunk, module=module), chunk)
            for _ in range(8):
                frame = damaged(stored[:-4], rng)
                start, stop = sorted(rng.integers(size + 1, size=2).tolist())
                part = chunks.read(chunks.sealed(frame), chunk, [(start, stop)], module=module)
                whole = chunks.read(chunks.sealed(frame), chunk, module=module)
                widen = rng.choice([None, *chunks.NARROW[chunk.itemsize]])
                if widen:
                    widened = chunks.read(chunks.sealed(frame), chunk, [(start, stop)], True, module, widen)
                outcomes["refused" if whole is None else "accepted"] += 1
                if whole is not None:
                    assert np.array_equal(part, whole[start:stop])
                    if widen:
                        chunks.assert_widened(widened, part, widen)
                    with contextlib.suppress(RuntimeError):  # Blosc is stricter about how a stream ends
                        assert blosc.decompress(frame) == whole.tobytes()
                        outcomes["compared"] += 1
    return outcomes


def spoil(column, chunk, rng):
    """Make one chunk unreadable, by its bytes, its index entry or the length of its file."""
    fd, index = column.shards[chunk // column.shard_chunks]
    offset, nbytes = (entry := index[chunk % column.shard_chunks]).tolist()
    match rng.integers(4):
        case 0:
            column.flip(chunk, rng)
        case 1:
            entry[0] = [offset + 1, 2**40, 2**63 - 1, 2**63, 2**64 - nbytes, 2**64 - 1][rng.integers(6)]
        case 2:
            entry[1] = [0, 3, 4, nbytes - 1, nbytes + 1, 2**28, 2**63, 2**64 - 1][rng.integers(8)]
        case 3:
            os.ftruncate(fd, offset + int(rng.integers(nbytes)))


def fuzz_columns(rounds, module):
    """Any pieces of many chunks in several files, on any threads. What is reported as done must be right."""
    rng, outcomes = np.random.default_rng(0), collections.Counter()
    for _ in range(rounds):
        size, count, itemsize = (
            int(2 ** rng.uniform(2, 15.5)),
            rng.integers(1, 40),
            rng.choice([1, 2, 2, 4, 4, 8]),
        )
        values = chunks.items(rng.choice(chunks.KINDS), count * size, itemsize, rng).reshape(count, size)
        widen = rng.choice([None, *chunks.NARROW[itemsize]])
        with chunks.Column(values, int(rng.integers(1, 30)), rng, rng.random() < 0.8, module) as column:
            numbers = np.sort(rng.integers(count, size=rng.integers(1, 3 * count + 1)))
            starts, stops = np.sort(rng.integers(size + 1, size=(2, len(numbers))), axis=0)
            pieces = column.pieces(numbers, starts, stops)
            wanted = np.concatenate([values[n, a:b] for n, a, b in zip(numbers, starts, stops, strict=True)])
            for spoilt in (None, rng.choice(numbers)):
                if spoilt is not None:
                    spoil(column, spoilt, rng)
                got = column.read(pieces, int(rng.integers(1, 5)), widen)
                assert column.done == len(numbers) if spoilt is None else spoilt not in numbers[: column.done]
                if widen:
                    chunks.assert_widened(got, wanted[: len(got)], widen)
                else:
                    assert np.array_equal(got, wanted[: len(got)])
                outcomes["whole reads" if spoilt is None else "stopped reads"] += 1
    return outcomes


def fuzz_all(rounds, module):
    return fuzz(rounds, module) + fuzz_columns(rounds // 3, module)


if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("_native", sys.argv[2])
    spec.loader.exec_module(build := importlib.util.module_from_spec(spec))
    build.use_avx512(sys.argv[3] == "avx512")
    rounds = int(sys.argv[1])
    sums = {f"arithmetic {name}": count for name, count in arithmetic.fuzz(rounds // 3, build).items()}
    print(json.dumps(fuzz_all(rounds, build) | collections.Counter(sums)))
