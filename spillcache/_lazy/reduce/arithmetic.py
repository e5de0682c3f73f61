"""Sums and searches of one block. The kernel does those of contiguous float32, and NumPy all others.

Results keep every axis.
"""

import enum
import itertools
import math
from typing import Literal

import numpy as np

from spillcache._base import kernel
from spillcache._base.dtypes import is_narrow

Where = np.ndarray | Literal[True]

_LONG_RUN_SIZE = 1024


class Term(enum.IntEnum):
    """What a value adds to a sum in the kernel."""

    VALUE, SQUARE, EXPONENTIAL = range(3)


def is_compiled(dtype: np.dtype) -> bool:
    """Whether the kernel takes values of this dtype, once narrow floats are widened."""
    return kernel.IN_USE and (dtype == np.float32 or is_narrow(dtype))


def total(
    block: np.ndarray, axes: tuple[int, ...], dtype: np.dtype | None, where: Where = True
) -> np.ndarray:
    if where is True and dtype == np.float64 and (runs := _runs(block, axes)):
        return _sum_runs(block, axes, runs, Term.VALUE, None)
    result: np.ndarray = np.add.reduce(block, axes, dtype, keepdims=True, where=where)
    return result


def squares(block: np.ndarray, axes: tuple[int, ...], centres: np.ndarray, where: Where = True) -> np.ndarray:
    """The sum of squared distances from `centres`, which have the result's shape and precision."""
    if where is True and centres.dtype == np.float64 and (runs := _runs(block, axes)):
        return _sum_runs(block, axes, runs, Term.SQUARE, centres)
    result: np.ndarray = np.add.reduce(squared(block - centres), axes, keepdims=True, where=where)
    return result


def exponentials(block: np.ndarray, axes: tuple[int, ...], largest: np.ndarray) -> np.ndarray:
    """The sum of `exp(block - largest)` in float64. It means nothing where the largest is not finite."""
    if runs := _runs(block, axes):
        return _sum_runs(block, axes, runs, Term.EXPONENTIAL, largest)
    powers = block - largest
    return total(np.exp(powers, out=powers), axes, np.dtype(np.float64))


def squared(values: np.ndarray) -> np.ndarray:
    """The squared magnitudes. `values` is overwritten."""
    if values.dtype.kind == "c":
        return np.asarray(values.real**2 + values.imag**2)
    np.square(values, out=values)
    return values


def fold_runs(ufunc: np.ufunc, values: np.ndarray, starts: np.ndarray, dtype: np.dtype | None) -> np.ndarray:
    """`ufunc.reduceat`, of runs that are not empty."""
    out = np.empty((len(starts), *values.shape[1:]), dtype or values.dtype)
    edges = np.append(starts, len(values))
    if ufunc is np.add and out.dtype == np.float64 and _is_plain(values):
        kernel.sum_runs(values, values[0].size, edges, Term.VALUE, None, out)
    elif values.size < _LONG_RUN_SIZE * len(starts):  # `reduceat` is slow by the element, a loop by the run
        ufunc.reduceat(values, starts, dtype=dtype, out=out)
    else:
        for at, (start, stop) in enumerate(itertools.pairwise(edges.tolist())):
            ufunc.reduce(values[start:stop], 0, dtype, out[at, ...])
    return out


def peaks(block: np.ndarray, axis: int, largest: bool) -> tuple[np.ndarray, np.ndarray]:
    """The largest or least values along an axis, and the places that `argmax` or `argmin` gives for them."""
    if (runs := _runs(block, (axis,))) and runs[2] > 1:  # NumPy is quick along contiguous lanes only
        values, places = (np.empty(reduced_shape(block, (axis,)), each) for each in (np.float32, np.uint32))
        kernel.find_peaks((*runs, largest), block, values, places)
        return values, places.astype(np.int64)
    places = (block.argmax if largest else block.argmin)(axis, keepdims=True)
    return np.take_along_axis(block, places, axis), places


def challenge(
    leaders: tuple[np.ndarray, np.ndarray], block: np.ndarray, axis: int, positions: np.ndarray, largest: bool
) -> None:
    """Merge a block, with these `positions` along an axis, into the best values and their positions.

    `leaders` have that axis last. A free place there holds NaN, at position -1. This needs the kernel.
    """
    if runs := _runs(block := np.require(block, requirements=["C", "A"]), (axis,)):
        kernel.challenge_leaders((*runs, largest), block, np.ascontiguousarray(positions), *leaders)


def bin_counts(values: np.ndarray, scale: float, first: int, bins: int) -> np.ndarray:
    """How often `floor(value * scale)` is each of `bins` numbers from `first`, which cover all the values."""
    if _is_plain(values):
        kernel.count_bins(values, scale, first, counts := np.zeros(bins, np.int64))
        return counts
    scaled = np.multiply(values, scale, dtype=np.float64)
    numbers = np.floor(scaled, out=np.empty(len(values), np.int64), casting="unsafe")
    numbers -= first
    return np.bincount(numbers)


def reduced_shape(block: np.ndarray, axes: tuple[int, ...]) -> list[int]:
    return [1 if axis in axes else length for axis, length in enumerate(block.shape)]


def _is_plain(block: np.ndarray) -> bool:
    contiguous = block.flags.c_contiguous and block.flags.aligned
    return kernel.IN_USE and block.dtype == np.float32 and contiguous and block.size > 0


def _runs(block: np.ndarray, axes: tuple[int, ...]) -> tuple[int, int, int] | None:
    """A block that the kernel takes as runs of rows: how many, their length, and a row's width."""
    if not (axes and axes[-1] - axes[0] < len(axes) and _is_plain(block)):
        return None
    runs, width = math.prod(block.shape[: axes[0]]), math.prod(block.shape[axes[-1] + 1 :])
    return runs, block.size // (runs * width), width


def _sum_runs(
    block: np.ndarray,
    axes: tuple[int, ...],
    runs: tuple[int, int, int],
    term: Term,
    centres: np.ndarray | None,
) -> np.ndarray:
    count, length, width = runs
    out = np.empty(reduced_shape(block, axes))
    centres = None if centres is None else np.ascontiguousarray(centres, np.float64)
    kernel.sum_runs(block, width, np.arange(0, count * length + 1, length), term, centres, out)
    return out
