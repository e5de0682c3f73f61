"""Batches that are cheap to make, hard to compress, and all different."""

import numpy as np

BUDGET_GB = 0.016


def megabyte(number):
    """Batch `number` of an endless run: 250 rows of 4,000 bytes."""
    return np.random.default_rng(number).random((250, 1000), dtype=np.float32)


def fill(cache, numbers):
    """Append those batches as the field "x", and return what a list would have kept."""
    batches = [megabyte(number) for number in numbers]
    for batch in batches:
        cache.append({"x": batch})
    return np.concatenate(batches)
