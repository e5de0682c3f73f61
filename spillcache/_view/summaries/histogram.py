"""An exact histogram in one pass, without knowing the range.

Bin `k` holds the values from `k * 2**exponent` up to the next. Any two such histograms merge without error:
the finer one halves its bins until both fit.
"""

import math
from typing import NamedTuple

import numpy as np

from spillcache._lazy.reduce import arithmetic

_FINE_BINS, _SHOWN_BINS = 512, 16
_MANTISSA_BITS, _LEAST_EXPONENT = 52, -1022


class Histogram(NamedTuple):
    exponent: int
    first: int  # the number of the first bin
    counts: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, low: float, high: float) -> "Histogram":
        """`low` and `high` are the least and the largest of the values."""
        exponent = finest(low, high)
        scale = math.ldexp(1, -exponent)
        if isinstance(low, int) and isinstance(high, int):  # shifted, before a float can round them
            exponent, scale = max(exponent, 0), 1
            values, low, high = values >> exponent, low >> exponent, high >> exponent
        first, last = math.floor(low * scale), math.floor(high * scale)
        return cls(exponent, first, arithmetic.bin_counts(values, scale, first, last - first + 1))

    def merged(self, other: "Histogram", low: float, high: float) -> "Histogram":
        """`low` and `high` are the least and the largest value of both."""
        exponent = max(self.exponent, other.exponent, finest(low, high))
        bins = np.concatenate(
            [(h.first + np.arange(len(h.counts))) >> min(exponent - h.exponent, 63) for h in (self, other)]
        )
        first = int(bins.min())
        counts = np.bincount(bins - first, np.concatenate([self.counts, other.counts]))
        return Histogram(exponent, first, counts.astype(np.int64))

    def shown(self) -> tuple[np.ndarray, np.ndarray]:
        """Counts and edges, as `np.histogram` gives them, of a few bins of one width."""
        step = -(-len(self.counts) // _SHOWN_BINS)
        starts = np.arange(0, len(self.counts) + step, step)
        with np.errstate(over="ignore"):
            edges = np.ldexp((self.first + starts).astype(np.float64), self.exponent)
        return np.add.reduceat(self.counts, starts[:-1]), edges


def finest(low: float, high: float) -> int:
    """The exponent of the finest bins that cover this range, and whose edges a float64 holds exactly."""
    spacing = math.frexp(max(-low, high))[1] - _MANTISSA_BITS if low or high else _LEAST_EXPONENT
    width = (high / 2 - low / 2) / _FINE_BINS  # halved, or it may overflow
    return max(spacing, math.frexp(width)[1] + 1 if width else spacing, _LEAST_EXPONENT)
