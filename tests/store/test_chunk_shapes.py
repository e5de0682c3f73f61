"""Reads are right whatever the shape of the chunks, and whether the rows are in RAM or on disk."""

import numpy as np
import pytest

import spillcache
from spillcache import Field, SpillCache
from tests.store.durability import SOAK
from tests.support import assert_same_bits


def any_key(length, rng):
    start, stop = np.sort(rng.integers(length + 1, size=2)).tolist()
    choices = [
        slice(None),
        slice(None),
        start % length,
        slice(start, stop),
        slice(start, None, rng.integers(2, 9)),
    ]
    return [*choices, slice(stop, None, -1)][rng.integers(6)]


@pytest.mark.parametrize("seed", range(300 if SOAK else 12))
def test_any_index_of_any_grid(path, seed):
    rng = np.random.default_rng(seed)
    shape = [(3000, 300), (900, 3, 400), (100, 5, 7, 300), (50_000, 2)][seed % 4]
    values = rng.standard_normal(shape).astype(["f4", "f2", "f8"][seed % 3])
    chunks = [int(rng.integers(1, 6)) if len(values) < 5000 else 99, *shape[1:]]
    for axis in range(1, len(shape)):
        if rng.random() < 0.3:
            chunks[axis] = int(rng.integers(shape[axis] // 4 + 1, shape[axis] + 1))
    options = Field(chunks=tuple(chunks), compression=rng.choice(["fast", "fast", "none"]).item())

    def check(stored):
        expected = values[: len(stored)]
        for _ in range(25):
            rows, *inner = (any_key(length, rng) for length in expected.shape)
            if rng.random() < 0.4:
                rows = rng.integers(
                    len(expected), size=rng.integers(1, 2 * len(expected)) // rng.choice([1, 30])
                )
            key = (rows, *inner[: rng.integers(len(shape))])
            assert_same_bits(stored[key], expected[key])

    with SpillCache(path, budget_gb=0.003, fields={"x": options}) as cache:
        for number, batch in enumerate(np.array_split(values, 7)):
            cache.append({"x": batch})
            if number in (1, 2, 3):
                cache.flush()
        check(cache.view()["x"])
    check(spillcache.open(path)["x"])
