"""How a budget is shared out: the sizes of chunks and blocks, and what a set of columns must set aside."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spillcache._base import dtypes
from spillcache._base.selections import Shape
from spillcache._store.columns.blocks import BLOCK_OVERHEAD_NBYTES, PAGE_NBYTES, mapped_nbytes, round_up
from spillcache._store.format import codec, shard
from spillcache._store.format.grid import Grid

CHUNK_NBYTES = 1 << 18
SMALL_CHUNK_NBYTES = 1 << 16  # for offsets and the like, which are mostly read a few at a time
_MAX_BLOCK_NBYTES = 1 << 23  # a block is one write, and the writes to one file take turns
_COLUMN_OVERHEAD_NBYTES = 1024
_THREAD_NBYTES = 2_000_000  # the least budget that is worth a writing thread


class ColumnSpec(NamedTuple):
    """A column that is yet to be made. One that is being resumed has its grid already."""

    dtype: np.dtype
    row_shape: Shape
    chunk_shape: Shape | None = None
    grid: Grid | None = None
    chunk_nbytes: int = CHUNK_NBYTES
    shard_nbytes: int = 0


class Size(NamedTuple):
    grid: Grid
    block_chunks: int

    @property
    def block_nbytes(self) -> int:
        return mapped_nbytes(self.block_chunks * self.grid.chunk_nbytes) + BLOCK_OVERHEAD_NBYTES

    @property
    def bookkeeping_nbytes(self) -> int:
        return shard.header_nbytes(self.grid.shard_chunks) + _COLUMN_OVERHEAD_NBYTES

    @property
    def encoded_nbytes(self) -> int:
        """The most that a block takes once encoded."""
        return round_up(self.block_chunks * (self.grid.chunk_nbytes + codec.MAX_OVERHEAD), PAGE_NBYTES)


def chunk_nbytes(dtype: str, row_shape: Shape, compression: str) -> int:
    """The most that a chunk of a field's values should hold.

    Reading a row costs its whole chunk. So chunks are small where the kernel makes their number cost nothing.
    """
    if not codec.kernel_writes(compression, dtype):
        return CHUNK_NBYTES
    return min(max(math.prod(row_shape) * dtypes.stored(dtype).itemsize, SMALL_CHUNK_NBYTES), CHUNK_NBYTES)


def thread_count(budget: int, wanted: int) -> int:
    return max(1, min(wanted, budget // _THREAD_NBYTES))


def plan(specs: Sequence[ColumnSpec], existing: Sequence[Size], budget: int, threads: int) -> list[Size]:
    """Size new columns so that all open blocks take about a quarter of the budget."""
    unclaimed = budget // 2 - sum(size.block_nbytes for size in existing)
    share = min(budget // (4 * (len(existing) + len(specs))), unclaimed // (2 * max(len(specs), 1)))
    share = min(share, budget // (7 * max(4, thread_count(budget, threads))))  # each encodes into as much
    block_nbytes = max(PAGE_NBYTES, _power_of_two(min(share, _MAX_BLOCK_NBYTES)))
    sizes = []
    for dtype, row_shape, chunk_shape, grid, most_nbytes, shard_nbytes in specs:
        grid = grid or Grid.choose(
            dtype, row_shape, min(block_nbytes, most_nbytes), chunk_shape, shard_nbytes
        )
        runs = max(1, block_nbytes // (grid.chunk_nbytes * grid.run_chunks))
        sizes.append(Size(grid, min(runs * grid.run_chunks, grid.shard_chunks)))
    return sizes


def overhead_nbytes(sizes: Sequence[Size], threads: int) -> int:
    """What is held besides blocks: shard indices, and each thread's room to pad and encode."""
    encoding = max((size.encoded_nbytes + 2 * size.grid.chunk_nbytes for size in sizes), default=0)
    return sum(size.bookkeeping_nbytes for size in sizes) + threads * encoding


def least_nbytes(sizes: Sequence[Size], threads: int) -> int:
    """What these columns cannot work without: the overhead, an open block each, and one in flight."""
    blocks = [size.block_nbytes for size in sizes]
    return overhead_nbytes(sizes, threads) + sum(blocks) + max(blocks, default=0)


def least_budget(specs: Sequence[ColumnSpec], budget: int, threads: int) -> int:
    """The first budget from `budget` up, in steps of 0.0001 GB, that a new cache of these columns fits."""
    while True:
        budget = round_up(budget, 100_000)
        need = least_nbytes(plan(specs, [], budget, threads), thread_count(budget, threads))
        if need <= budget:
            return budget
        budget = need


def _power_of_two(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)
