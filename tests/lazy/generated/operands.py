"""Arrays of given values in many forms. How one is written, and what is done to it after, vary separately."""

import math

import numpy as np

import spillcache
from tests.lazy.caches import append_all


def _quarters(rng, shape):
    """They add up exactly in any order."""
    return (rng.integers(-8, 8, shape) / 4).astype(rng.choice([np.float32, np.float64]))


def _with_nans(values, rng):
    values[rng.random(values.shape) < 0.05] = np.nan
    return values


def _complex_with_nans(rng, shape):
    values = np.empty(shape, np.complex128)
    values.real, values.imag = (_with_nans(_quarters(rng, shape), rng) for _ in range(2))
    return values


KINDS = {
    "f": _quarters,
    "g": lambda rng, shape: _with_nans(_quarters(rng, shape), rng),
    "w": lambda rng, shape: abs(_quarters(rng, shape)) + 1,
    "u": lambda rng, shape: rng.permutation(math.prod(shape)).reshape(shape).astype(np.float32),  # unique
    "s": lambda rng, shape: rng.choice([-1.0, 1.0], shape),  # signs
    "i": lambda rng, shape: rng.integers(0, 4, shape).astype(rng.choice([np.int16, np.int64])),
    "b": lambda rng, shape: rng.random(shape) < 0.3,
    "c": lambda rng, shape: _quarters(rng, shape) + 1j * _quarters(rng, shape),
    "z": _complex_with_nans,
}


# Each gives what to store, and how to get the values from that.
def plain(values, rng, indexed):
    return values, lambda x: x


def transposed(values, rng, indexed):
    axes = np.roll(np.arange(values.ndim), rng.integers(1, max(values.ndim, 2)))
    return values.transpose(axes), lambda x: x.transpose(np.argsort(axes).tolist())


def sliced(values, rng, indexed):
    """Rows that have an index keep theirs, since arrays of different samples do not combine."""
    key = [[np.s_[1:], np.s_[:0:-1], np.s_[:-1]][rng.integers(3)] for _ in values.shape]
    key[0] = np.s_[:-1] if indexed else key[0]
    stored = np.ones([length + 1 for length in values.shape], values.dtype)
    stored[tuple(key)] = values
    return stored, lambda x: x.lazy[tuple(key)]


def computed(values, rng, indexed):
    flip = np.logical_not if values.dtype == bool else np.negative
    return flip(values), flip if rng.integers(2) else lambda x: x.map(flip)


def reshaped(values, rng, indexed):
    rows = rng.choice([count for count in range(2, 12) if values.size % count == 0] or [values.size])
    return values.reshape(-1, rows), lambda x: x.reshape(values.shape)


def joined(values, rng, indexed):
    return np.split(values, np.sort(rng.integers(0, len(values), len(values) // 3 + 1))), lambda x: x.joined


DERIVATIONS = [plain, transposed, sliced, computed, reshaped, joined]
WRITINGS = ["in order", "in random order", "over ranks"]


def write(path, stored, writing, chunk_nbytes, rng):
    """Uncompressed, so that the bytes read say how many passes were made."""
    count, ranks = len(stored), 2 if writing == "over ranks" else 1
    order = rng.permutation(count) if writing == "in random order" else np.arange(count)
    fields = {}
    if isinstance(stored, np.ndarray):
        chunks, room = [], max(chunk_nbytes // stored.itemsize, 1)
        for length in stored.shape[::-1]:
            chunks.insert(0, max(1, min(length, room)))
            room //= length
        fields["x"] = spillcache.Field(chunks=tuple(chunks))
    for rank in range(ranks):
        own = order[rank::ranks]
        rows = stored[own] if fields else [stored[at] for at in own]
        options = {"rank": rank, "world_size": ranks, "fields": fields, "compression": "none"}
        with spillcache.SpillCache(path, **options) as cache:
            append_all(cache, {"x": rows}, max(count, 1), None if writing == "in order" else own)
