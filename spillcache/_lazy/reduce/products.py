"""Products of matrices that stream along their shared axis, such as `a.T @ b` and a covariance."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from spillcache._base.dtypes import is_narrow
from spillcache._base.selections import Box, as_slice, cuts
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.locality import Locality, least_window
from spillcache._lazy.graph.source import Source, budget_of, localities_of
from spillcache._lazy.nodes.expressions import cast, widened
from spillcache._lazy.nodes.shaping import Moved, transposed
from spillcache._lazy.passes import tiling
from spillcache._lazy.passes.tiling import TILE_NBYTES, Tiling, allowance
from spillcache._lazy.reduce import blas
from spillcache._lazy.reduce.catalog import accumulator

_WIDE = 64  # with as many columns on both sides, the arithmetic outweighs the reading
_BLOCK_NBYTES = 4 * TILE_NBYTES  # BLAS has threads of its own, and likes long blocks


def contract(left: Source, right: Source, caller: str) -> np.ndarray:
    """`left @ right`, of one or two axes each, in one pass over the axis that they share."""
    if left.shape[-1] != right.shape[0]:
        raise ValueError(
            f"matmul needs a shared axis of one length, got shapes {left.shape} and {right.shape}"
        )
    dtype = (np.empty((0, 0), left.dtype) @ np.empty((0, 0), right.dtype)).dtype
    sources = [transposed(left), right]
    alignment.require_aligned(source.origin for source in sources if source.row_axis == 0)
    # Given one array twice, BLAS does half the work.
    twice = isinstance(left, Moved) and left.ndim == right.ndim and left.inputs[0].identity == right.identity
    sources = [cast(source, np.float64) if is_narrow(source.dtype) else source for source in sources]
    # Each block's product has the precision of its dtype, and their sum loses no more.
    total = _zeros(sources, accumulator(np.add, dtype), caller)
    narrow = min(total.shape) < _WIDE and total.nbytes <= allowance(budget_of(sources))
    if narrow and not any(map(_crosswise, sources)):
        rows = range(right.shape[0])
        for product in Tiling(sources, (rows,)).map(_tile_product) if rows and total.size else ():
            total += product.reshape(total.shape)
    else:
        for blocks in _blocks(sources[twice:], sum(source.dtype.itemsize for source in sources)):
            _add_product(total, blocks[0], blocks[-1])
    result: np.ndarray = total.reshape(left.shape[:-1] + right.shape[1:]).astype(dtype, copy=False)[()]
    return result


def scatter(observed: Source, caller: str) -> np.ndarray:
    """`centred.T @ centred` in one pass, by Chan's update: a large mean does not swamp a small spread."""
    total = _zeros([observed, observed], np.dtype(np.float64), caller)
    count, mean, buffer = 0, np.zeros(len(total)), np.empty((0, 0))
    for (block,) in _blocks([widened(observed)], 8 + widened(observed).dtype.itemsize):
        buffer = buffer if len(buffer) > len(block) else np.empty((len(block) + 1, len(total)))
        centred, own = buffer[: len(block) + 1], buffer[: len(block)]
        own[...] = block
        own -= (own_mean := own.mean(axis=0))
        share = len(block) / (count + len(block))
        centred[-1] = (own_mean - mean) * math.sqrt(count * share)  # the spread between the two means
        _add_product(total, centred, centred)
        count, mean = count + len(block), mean + (own_mean - mean) * share
    return total


def _tile_product(tile: Box, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return blas.matmul(a.T, b)


def _zeros(sources: Sequence[Source], dtype: np.dtype, caller: str) -> np.ndarray:
    shape = [math.prod(source.shape[1:]) for source in sources]
    way = "Take some columns at a time, with a.lazy[:, i:j]."
    budget_of(sources).announce(math.prod(shape) * dtype.itemsize, f"the result of {caller}", way)
    return np.zeros(shape, dtype)


def _blocks(sources: Sequence[Source], itemsize: int) -> Iterator[list[np.ndarray]]:
    """The same places along the shared axis of each source, as matrices, in stored order."""
    shared, widest = range(sources[0].shape[0]), max(math.prod(source.shape[1:]) for source in sources)
    step = max(1, _BLOCK_NBYTES // (itemsize * widest))
    most = max(step, budget_of(sources).nbytes // (3 * itemsize * widest))
    # A locality is that of the stored rows, which in a transposed operand are not the shared axis.
    localities = localities_of(source for source in sources if source.row_axis == 0)
    lead = localities[0] if localities else Locality.sequential(len(shared))
    if any(map(_crosswise, sources)):
        step = most
    if len(localities) > 1:  # only one of several orders can be followed
        step = least_window(localities, lambda n: [next(lead.visit(shared, n))], len(shared), step, most).step
    for rows in lead.visit(shared, step):
        yield [block.reshape(len(block), -1) for block in tiling.load_rows(sources, rows)]


def _crosswise(source: Source) -> bool:
    """Whether each block of the shared axis takes a part of every stored row."""
    return source.row_axis != 0 and bool(source.localities)


def _add_product(total: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """A panel at a time, so that a large product is not held twice."""
    for panel in map(as_slice, cuts(range(len(total)), max(1, _BLOCK_NBYTES // total[0].nbytes))):
        total[panel] += a[:, panel].T @ b
