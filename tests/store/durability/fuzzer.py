"""Reads caches whose files lie and have valid checksums. Run as a process of its own, under a memory cap."""

import collections
import contextlib
import json
import math
import random
import resource
import signal
import struct
import sys
from pathlib import Path

import numpy as np
import psutil

import spillcache
from spillcache import Field, SpillCache, SpillCacheError
from tests.store.durability import batches, forge
from tests.store.durability.disk import files_of

HEADROOM_NBYTES = 1 << 29
CPU_S = 20  # for one file, which takes milliseconds unless a loop trusts an absurd count
NUMBERS = [
    -(2**63),
    -1,
    0,
    1,
    2,
    3,
    255,
    *(2**n + d for n in (16, 22, 28, 31, 32, 40, 55, 63) for d in (-1, 0)),
]
WORDS = [
    "",
    "..",
    "../../x",
    "/x",
    "\0",
    "\ud800",
    "object",
    "str",
    "int64",
    "bfloat16",
    "own",
    "batch",
    "field",
]
VALUES = [*NUMBERS, 10**30, 1.5, math.inf, math.nan, None, True, *WORDS, "a" * 5000, [], {}, [[]], [1] * 100]


def make(path, compression):
    """A resumed cache with every kind of column."""
    fields = batches.OPTIONS["fields"] | {
        "nodes": Field(per_sample=False),
        "maybe": Field(optional=True),
    }
    first = 0
    for numbers in range(2), range(2, 4):
        with SpillCache(
            path, mode="a", budget_gb=0.001, fields=fields, num_samples=23, compression=compression
        ) as cache:
            for number in numbers:
                batch = batches.batch(number)
                size = len(batch["x"])
                batch |= {
                    "nodes": np.ones((number + 1, 2)),
                    "maybe": None if number % 2 else np.ones((size, 2)),
                }
                cache.append(batch, index=np.arange(first, first + size)[::-1])
                first += size


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


def mutated(document, rng):
    for _ in range(rng.choice([1, 1, 2])):
        node, key = rng.choice(list(slots(document)))
        way, old = rng.random(), node[key]
        if way < 0.1:
            del node[key]
        elif way < 0.7 and type(old) is int:
            node[key] = rng.choice([*NUMBERS, old - 1, old + 1, old * 2, old * 128])
        else:
            node[key] = json.loads(json.dumps(rng.choice(VALUES)))
    return json.dumps(document).encode()


def record(files, rng):
    return forge.RECORD, forge.pack_record(mutated(forge.read_record(files[forge.RECORD]), rng))


def counts(files, rng):
    """A lie told in every place at once, so that no count contradicts another."""
    commit = forge.read_record(files[forge.RECORD])
    true = rng.choice([node[key] for node, key in slots(commit) if type(node[key]) is int and node[key] > 1])
    lie = rng.choice([true - 1, true + 1, 2 ** rng.randrange(10, 56)])
    neighbours = rng.random() < 0.8
    for node, key in slots(commit):
        if type(node[key]) is int and key != "id" and node[key] - true in (0, neighbours):
            node[key] += lie - true
    if rng.random() < 0.5:
        commit["index"] = None
    return forge.RECORD, forge.pack_record(json.dumps(commit).encode())


def metadata(files, rng):
    name = rng.choice([name for name in files if name.endswith("zarr.json")])
    deep = b"[" * 100_000 + b"]" * 100_000
    return name, deep if rng.random() < 0.05 else mutated(json.loads(files[name]), rng)


def shard(files, rng, among=""):
    name = rng.choice([name for name in files if "/c." in name and among in name])
    chunks = forge.chunks_per_shard(files[f"{name.rpartition('/')[0]}/zarr.json"])
    index = forge.read_index(files[name], chunks)
    return name, index, [entry for entry in index if entry[0] < 2**63], forge.read_stamp(files[name])


def index(files, rng):
    name, index, used, stamp = shard(files, rng)
    entry, at = rng.choice(used), rng.randrange(2)
    entry[at] = rng.choice([*NUMBERS, entry[at] - 1, entry[at] + 1, rng.choice(used)[at]]) % 2**64
    return name, forge.with_header(files[name], index, stamp)


def stamp(files, rng):
    name, index, _, stamp = shard(files, rng)
    at = rng.randrange(6)
    stamp[at] = rng.randbytes(len(stamp[at])) if at < 2 else rng.choice(NUMBERS) % 2 ** (32 if at < 4 else 64)
    return name, forge.with_header(files[name], index, stamp)


def _rewritten(files, rng, change, among=""):
    name, _, used, _ = shard(files, rng, among)
    data, (offset, length) = files[name], rng.choice(used)
    payload = bytearray(data[offset : offset + length - 4])
    change(payload)
    return name, data[:offset] + forge.with_crc(bytes(payload)) + data[offset + length :]


def frame(files, rng):
    """Blosc's header, its table of blocks, or the compressed bytes."""

    def change(payload):
        at = rng.choice([rng.randrange(8) * 4, rng.randrange(len(payload))]) % (len(payload) - 1)
        lie = rng.choice([struct.pack("<I", rng.choice(NUMBERS) % 2**32), rng.randbytes(1)])[
            : len(payload) - at
        ]
        payload[at : at + len(lie)] = lie

    return _rewritten(files, rng, change)


def bookkeeping(files, rng):
    """Offsets, shapes, batch ends and indices, which an uncompressed cache lets us write."""

    def change(payload):
        for _ in range(rng.choice([1, 2])):
            struct.pack_into("<Q", payload, 8 * rng.randrange(24), rng.choice(NUMBERS) % 2**64)

    return _rewritten(files, rng, change, rng.choice(["/offsets/", "/shapes/", "_spillcache/"]))


def read_all(path):
    """Whether every read worked. A read may fail only with one of the library's errors."""
    reads = [lambda: spillcache.verify(path) == []]
    with contextlib.suppress(SpillCacheError):
        view = spillcache.open(path, partial=True)
        for field in view.fields.values():
            # Loading what claims to be huge is the caller's own doing.
            rows = len(field) if getattr(field, "nbytes", 0) <= (1 << 20) * len(field) else 0
            for key in (0, -1, slice(50)) if rows else ():
                reads.append(lambda field=field, key=key: field[key])
        if all(getattr(field, "nbytes", 0) <= 1 << 20 for field in view.fields.values()):
            reads += [lambda at=at: view.batches[at] for at in range(min(len(view.batches), 4))]
    worked = []
    for read in reads:
        with contextlib.suppress(SpillCacheError):
            worked.append(read() is not False)
    return len(reads) > 1 and worked == [True] * len(reads)


def main(folder, count):
    paths = {compression: Path(folder, compression) for compression in ("fast", "none")}
    for compression, path in paths.items():
        make(path, compression)
        assert read_all(path)
    cap = psutil.Process().memory_info().vms + HEADROOM_NBYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    refused = collections.Counter()
    for lie in record, counts, metadata, index, stamp, frame, bookkeeping:
        path = paths["none" if lie is bookkeeping else "fast"]
        files = dict(sorted(item for item in files_of(path).items() if item[1]))
        for seed in range(count * (5 if lie is record else 1)):
            name, data = lie(files, random.Random(seed))
            (path / name).write_bytes(data)
            signal.setitimer(signal.ITIMER_VIRTUAL, CPU_S)
            try:
                refused[lie.__name__] += not read_all(path)
            except BaseException as error:
                error.add_note(f"{lie.__name__}, seed {seed}: {path / name}")
                raise
            refused["tried"] += 1
            (path / name).write_bytes(files[name])
    print(json.dumps(refused))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
