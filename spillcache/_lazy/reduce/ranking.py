"""Exact quantiles of more values than fit, by radix selection.

Each value has a key: an unsigned integer that sorts as it does. A pass counts the next few bits of the keys
that begin as a wanted one does, which tells what those bits of the wanted one are. Once few keys begin so,
a last pass gathers them. Two or three passes usually do.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from spillcache._base.dtypes import is_narrow
from spillcache._base.selections import Box, as_array, everything, tiles
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.expressions import widened
from spillcache._lazy.nodes.selecting import sliced
from spillcache._lazy.passes.tiling import Tiling

T = TypeVar("T")

# Where quantile `q` lies among `n` sorted values, for the methods of `np.quantile`.
POSITIONS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "linear": lambda n, q: (n - 1) * q,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.around((n - 1) * q),
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "averaged_inverted_cdf": lambda n, q: (np.ceil(n * q - 1) + np.floor(n * q)) / 2,
    "interpolated_inverted_cdf": lambda n, q: n * q - 1,
    "hazen": lambda n, q: n * q - 1 / 2,
    "weibull": lambda n, q: (n + 1) * q - 1,
    "median_unbiased": lambda n, q: (n + 1 / 3) * q - 2 / 3,
    "normal_unbiased": lambda n, q: (n + 1 / 4) * q - 5 / 8,
}
_LEAST_BITS, _MOST_BITS = 6, 16  # of a key that one pass settles
_WORK_NBYTES = 32  # for each element of a tile
_COUNTER_NBYTES = 24


def passes(source: Source, axes: Sequence[int], count: int) -> float:
    """About how often `count` quantiles of each lane read the source."""
    lanes = math.prod(n for axis, n in enumerate(source.shape) if axis not in axes)
    groups = math.ceil(lanes / _lanes_at_once(source, count))
    return groups * 8 * widened(source).dtype.itemsize / _bits(source, 2 * count * lanes // groups)


def quantiles(
    source: Source, axes: Sequence[int], q: np.ndarray, method: str, skip_nan: bool, out: np.ndarray
) -> None:
    """Fill `out`, which has an axis for `q` and then all of the source's. `method` may be "median"."""
    for key in tiles(out.shape[1:], _lanes_at_once(source, len(q))) if len(q) else ():
        box = tuple(range(n) if at in axes else range(n)[key[at]] for at, n in enumerate(source.shape))
        search = _Search(widened(sliced(source, box)), axes)
        counts = search.counts[:, None]
        last = np.maximum(counts - 1, 0)
        positions = np.clip(POSITIONS.get(method, POSITIONS["linear"])(counts, q), 0, last)
        below = positions.astype(np.int64)
        low, high = np.hsplit(search.find(np.hstack([below, np.minimum(below + 1, last)])), 2)
        values = low if out.dtype.kind in "iu" else _between(low, high, positions - below, method, out.dtype)
        if source.dtype.kind not in "iu":
            lane = math.prod(source.shape[axis] for axis in axes)
            values = np.where(counts < (1 if skip_nan else lane), np.nan, values)
        out[:, *key] = values.T.reshape(out[:, *key].shape)


def _between(
    low: np.ndarray, high: np.ndarray, share: np.ndarray, method: str, dtype: np.dtype
) -> np.ndarray:
    """With NumPy's steps and precision, so that the last bit agrees."""
    if low.dtype.kind != "f":
        low, high = low.astype(np.float64), high.astype(np.float64)
    precision = np.float32 if is_narrow(dtype) else dtype
    with np.errstate(invalid="ignore", over="ignore"):  # of infinities, most of which are not chosen
        if method == "median":
            return np.where(share > 0, (low + high) / 2, low)
        step = np.where(share < 0.5, share, share - 1).astype(precision)
        return np.where(share > 0, np.where(share < 0.5, low, high) + (high - low) * step, low)


class _Search:
    """Finds values by their ranks in each lane. A cell is the keys of a lane that share their first bits."""

    def __init__(self, source: Source, axes: Sequence[int]) -> None:
        """Makes the first pass, which also `counts` the values of each lane that are not NaN."""
        self._source = source
        shape = [1 if axis in axes else n for axis, n in enumerate(source.shape)]
        self._lanes = np.arange(math.prod(shape)).reshape(shape)
        self._unknown = 8 * source.dtype.itemsize  # bits
        self._steps: list[tuple[int, int, np.ndarray]] = []  # a shift, its bits, and each counter's next cell
        self._tally = self._count(self._lanes.size)
        self.counts = self._tally.sum(axis=1)

    def find(self, ranks: np.ndarray) -> np.ndarray:
        """`ranks` has a row for each lane."""
        cells = np.broadcast_to(self._lanes.reshape(-1, 1), ranks.shape)
        keys = np.zeros(ranks.shape, np.uint64)
        while True:
            tally, width = self._tally.ravel(), self._tally.shape[1]
            before = np.cumsum(tally) - tally
            ranks = ranks + before[cells * width]
            counters = np.minimum(np.searchsorted(before, ranks, "right") - 1, (cells + 1) * width - 1)
            ranks -= before[counters]
            keys = keys * np.uint64(width) + (counters % width).astype(np.uint64)
            if not self._unknown:
                return _values(keys, self._source.dtype)
            chosen, cells = np.unique(counters, return_inverse=True)
            cells, table = cells.reshape(ranks.shape), np.full(tally.size, -1, np.int32)
            table[chosen] = np.arange(len(chosen))
            self._steps.append((self._unknown, width.bit_length() - 1, table))
            left = int(tally[chosen].sum())
            del tally, before, self._tally
            if 0 < left <= _counters(self._source) // 2:
                return _values(self._gathered(cells, ranks), self._source.dtype)
            self._tally = self._count(len(chosen))

    def _count(self, cells: int) -> np.ndarray:
        bits = min(_bits(self._source, cells), self._unknown)
        self._unknown -= bits

        def counters(cell: np.ndarray, keys: np.ndarray) -> np.ndarray:
            return _counter(cell, keys, self._unknown, bits).ravel("K")

        tally = np.zeros(cells << bits, np.int64)
        for found in self._pass(counters):
            np.add.at(tally, found, 1)
        return tally.reshape(cells, -1)

    def _gathered(self, cells: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The keys that have these ranks in these cells."""
        found, keys = map(np.concatenate, zip(*self._pass(lambda *both: both), strict=True))
        order = np.lexsort([keys, found])
        # The cell of a lane that is all NaN is empty, and any key will do for it.
        chosen: np.ndarray = keys[order.take(np.searchsorted(found[order], cells) + ranks, mode="clip")]
        return chosen

    def _pass(self, function: Callable[[np.ndarray, np.ndarray], T]) -> Iterator[T]:
        """`function(cells, keys)` of each tile's values that lie in the latest cells."""

        def of_tile(tile: Box, block: np.ndarray) -> T:
            own = (as_array(s) if n > 1 else [0] for s, n in zip(tile, self._lanes.shape, strict=True))
            keys, cell = _keys(block), self._lanes[np.ix_(*own)]
            if block.dtype.kind == "f" and (missing := np.isnan(block)).any():
                keys, cell = keys[~missing], np.broadcast_to(cell, keys.shape)[~missing]
            for shift, size, table in self._steps:
                cell = table.take(_counter(cell, keys, shift, size))
                kept = cell >= 0
                keys, cell = keys[kept], cell[kept]
            return function(cell, keys)

        return Tiling([self._source], everything(self._source.shape), _WORK_NBYTES).map(of_tile)


def _counter(cell: np.ndarray, keys: np.ndarray, shift: int, bits: int) -> np.ndarray:
    digits: np.ndarray = ((keys >> shift) & ((1 << bits) - 1)).astype(np.intp)
    digits += cell << bits
    return digits


def _counters(source: Source) -> int:
    return min(max(source.budget.nbytes // (2 * _COUNTER_NBYTES), 1 << 19), 1 << 22)


def _bits(source: Source, cells: int) -> int:
    return min(max((_counters(source) // max(cells, 1)).bit_length() - 1, 1), _MOST_BITS)


def _lanes_at_once(source: Source, count: int) -> int:
    return max(1, (_counters(source) >> _LEAST_BITS) // max(2 * count, 1))


def _keys(values: np.ndarray) -> np.ndarray:
    size = values.dtype.itemsize
    unsigned, top = values.view(f"u{size}"), 1 << (8 * size - 1)
    if values.dtype.kind != "f":
        return unsigned ^ top if values.dtype.kind == "i" else unsigned
    flips: np.ndarray = (values.view(f"i{size}") >> (8 * size - 1)).view(unsigned.dtype)  # all, if negative
    flips |= top
    flips ^= unsigned
    return flips


def _values(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    keys, top = keys.astype(f"u{dtype.itemsize}"), 1 << (8 * dtype.itemsize - 1)
    if dtype.kind == "f":
        return np.where(keys >= top, keys ^ top, ~keys).view(dtype)
    return (keys ^ top if dtype.kind == "i" else keys).view(dtype)
