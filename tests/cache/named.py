"""Samples whose every field follows from their name, so that a misplaced row always shows."""

import zlib

import numpy as np

from spillcache import Rows, SpillCache
from tests.support import assert_same_bits, assert_same_rows


def number(name):
    return zlib.crc32(str(name).encode(errors="surrogatepass")) % 10_007


def dense(names):
    return np.array([[number(name), -number(name)] for name in names], np.float32).reshape(-1, 2)


def ragged(names):
    return [np.full(number(name) % 3, number(name), np.int32) for name in names]


def batch(names):
    return {"x": dense(names), "tokens": Rows(ragged(names))}


def fill(cache, names, size=3):
    for at in range(0, len(names), size):
        cache.append(batch(names[at : at + size]), index=names[at : at + size])


def update(path, names, share=None, **options):
    """List these names, and store those of `share` that are pending. Returns the latter."""
    with SpillCache(path, mode="a", index=names, **options) as cache:
        fill(cache, todo := cache.pending(names if share is None else share))
    return todo


def stream(path, names, **options):
    """Store these names without a list."""
    with SpillCache(path, mode="a", **options) as cache:
        fill(cache, names)


def assert_holds(view, names):
    assert view.index.tolist() == list(names)
    assert_same_bits(view["x"], dense(names))
    assert_same_rows(view["tokens"][:], ragged(names))
