"""A product of matrices whose shared axis is the rows, such as `a.T @ b`."""

import math
from typing import Any

import numpy as np

from spillcache._compute import alignment
from spillcache._compute.expressions import cast, is_narrow
from spillcache._compute.shaping import moved
from spillcache._compute.source import Source, budget_of
from spillcache._compute.tiling import Tiling, allowance


def contract(left: Source, right: Source) -> Any:
    """`left @ right`, of one or two axes each, in one pass over the axis that they share."""
    count, shape = right.shape[0], (*left.shape[:-1], *right.shape[1:])
    if left.shape[-1] != count:
        raise ValueError(
            f"matmul needs a shared axis of one length, got shapes {left.shape} and {right.shape}"
        )
    dtype = (np.empty((0, 0), left.dtype) @ np.empty((0, 0), right.dtype)).dtype
    # Each tile's product has the precision of its dtype, and their sum loses no more.
    wide = np.result_type(dtype, np.float64) if dtype.kind in "fc" or is_narrow(dtype) else dtype
    sources = [moved(left, range(len(left.shape))[::-1]), right]
    alignment.warn_if_misaligned(source.origin for source in sources)
    sources = [cast(source, np.float64) if is_narrow(source.dtype) else source for source in sources]
    budget = budget_of(sources)
    budget.announce(
        math.prod(shape) * dtype.itemsize,
        "the result of @",
        "Multiply some columns at a time, with a.lazy[:, i:j].",
    )
    total = np.zeros(shape, wide)
    if count and total.size:
        grid = Tiling(sources, (range(count),))
        if total.nbytes > allowance(budget):  # each thread would hold a product of its own
            grid.width = 1
        for product in grid.map(lambda _, a, b: a.T @ b):
            total += product
    return total.astype(dtype)[()]
