"""Samples whose every field follows from one number, so that a misplaced row always shows."""

import numpy as np

import spillcache
from spillcache import Field, Rows
from tests.support import assert_same_bits, assert_same_rows

SMALL_CHUNKS = {"dense": Field(chunks=(3, 2))}


def dense(numbers):
    return (np.array(numbers, np.int64)[:, None] * [1, -1, 2]).astype(np.float32)


def ragged(numbers):
    return [np.full((number % 4, 2), number, np.int32) for number in numbers]


def texts(numbers):
    return ["é" * (number % 3) + str(number) for number in numbers]


def batch(numbers):
    return {"dense": dense(numbers), "ragged": Rows(ragged(numbers)), "text": texts(numbers)}


def write(path, *batches, indexed=True, **options):
    """Write and close one part. Each batch is a list of numbers, which are also its index."""
    with spillcache.SpillCache(path, **options) as cache:
        for numbers in batches:
            cache.append(batch(numbers), index=numbers if indexed else None)


def assert_holds(view, numbers):
    numbers = list(numbers)
    assert view.num_samples == len(numbers)
    assert_same_bits(view["dense"], dense(numbers))
    assert_same_rows(view["ragged"][:], ragged(numbers))
    assert list(view["text"]) == texts(numbers)
