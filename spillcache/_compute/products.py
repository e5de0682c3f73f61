"""A product of matrices whose shared axis is the rows, such as `a.T @ b`."""

import math
from typing import Any

import numpy as np

from spillcache._base.selections import as_slice, cuts
from spillcache._compute import alignment, tiling
from spillcache._compute.expressions import cast, is_narrow
from spillcache._compute.shaping import moved
from spillcache._compute.source import Source, budget_of
from spillcache._compute.tiling import Tiling, allowance, limit

_MOST_ROWS = 2048  # of a block, beyond which BLAS gets no faster


def contract(left: Source, right: Source, caller: str) -> Any:
    """`left @ right`, of one or two axes each, in one pass over the axis that they share."""
    if left.shape[-1] != right.shape[0]:
        raise ValueError(
            f"matmul needs a shared axis of one length, got shapes {left.shape} and {right.shape}"
        )
    dtype = (np.empty((0, 0), left.dtype) @ np.empty((0, 0), right.dtype)).dtype
    sources = [moved(left, range(len(left.shape))[::-1]), right]
    alignment.warn_if_misaligned(source.origin for source in sources)
    left, right = (cast(source, np.float64) if is_narrow(source.dtype) else source for source in sources)
    announce(left, right, dtype, caller)
    return total(left, right).astype(dtype, copy=False)[()]


def announce(left: Source, right: Source, dtype: np.dtype, caller: str) -> None:
    nbytes = math.prod(left.shape[1:] + right.shape[1:]) * dtype.itemsize
    way = "Take some columns at a time, with a.lazy[:, i:j]."
    budget_of([left, right]).announce(nbytes, f"the result of {caller}", way)


def total(left: Source, right: Source) -> np.ndarray:
    """`left.T @ right`. Each tile's product has the precision of its dtype, and their sum loses no more."""
    dtype, budget = np.result_type(left.dtype, right.dtype), budget_of([left, right])
    wide = np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype
    out, rows = np.zeros(left.shape[1:] + right.shape[1:], wide), range(right.shape[0])
    if not (rows and out.size):
        return out
    if out.nbytes <= allowance(budget):
        for product in Tiling([left, right], (rows,)).map(lambda _, a, b: a.T @ b):
            out += product
        return out
    # Threads cannot each hold so large a product. BLAS has its own, and gets long blocks and narrow panels.
    row_nbytes = sum(math.prod(source.shape[1:]) * source.dtype.itemsize for source in (left, right))
    step = min(max(1, max(budget.nbytes // 2, limit(budget)) // row_nbytes), _MOST_ROWS)
    panels = out.reshape(len(out), -1) if len(left.shape) > 1 else out[None]
    for places in (left if left.localities else right).locality.visit(rows, step):
        a, b = (block.reshape(len(block), -1) for block in tiling.load_rows([left, right], places))
        for panel in map(
            as_slice, cuts(range(len(panels)), max(1, 2 * allowance(budget) // panels[0].nbytes))
        ):
            panels[panel] += a[:, panel].T @ b
        del a, b
    return out
