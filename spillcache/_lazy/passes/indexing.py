"""Reading what a NumPy index expression asks for."""

import collections
import functools
import math
import operator
from typing import Any

import numpy as np

from spillcache._base import machine, threads
from spillcache._base.selections import (
    PAGE_ROWS,
    Box,
    Selection,
    Shape,
    compact,
    compose,
    cuts,
    everything,
    fitted,
    shape_of,
    unbroken,
)
from spillcache._lazy.graph import alignment, keys
from spillcache._lazy.graph.source import Source, unreshaped
from spillcache._lazy.passes import tiling

_FINDING_NBYTES = 24  # for each element of a tile


def read(source: Source, key: object) -> Any:
    """`source[key]`, loaded."""
    if type(key) is int or isinstance(key, np.integer):
        row = source.row(keys.position(operator.index(key), source.shape[0]))
        if row is not NotImplemented:
            return row
    axes, basic_shape, _, points_shape, points_axis, scalar = keys.parse(key, source.shape)
    box = [range(axis, axis + 1) if isinstance(axis, int) else axis for axis in axes]
    if points_shape is None:
        block = tiling.load(source, tuple(box)).reshape(basic_shape)
        return block[()] if scalar else block
    paired = [axis for axis, taken in enumerate(box) if isinstance(taken, np.ndarray)]
    shape = (*points_shape, *basic_shape)
    if not all(shape):
        block = np.empty(shape, source.dtype)
    else:
        for axis in paired:
            box[axis] = np.broadcast_to(box[axis], points_shape).reshape(-1)
        if len(paired) > 1:
            block = _pointwise(source, tuple(box), paired)
        else:
            block = tiling.load(source, tuple(box))
            block = np.moveaxis(block, paired[0], 0) if any(paired) else block
    block, count = block.reshape(shape), len(points_shape)
    return np.moveaxis(block, range(count), range(points_axis, points_axis + count)) if points_axis else block


def read_masked(source: Source, mask: Source) -> np.ndarray:
    """`source[mask]` for a lazy mask of the same shape. It counts first, and never holds the mask whole."""
    alignment.require_paired([source, mask])
    source, mask = unreshaped([source, mask])
    count = count_true(mask)
    machine.require_memory(count * source.dtype.itemsize, "loading these elements")
    out, done = np.empty(count, source.dtype), 0
    if not count:
        return out
    if all(s.axes == tuple(range(s.ndim)) and not s.locality.scattered for s in (source, mask)):
        for values in tiling.in_order([source, mask], operator.getitem, source.dtype.itemsize):
            out[done : (done := done + len(values))] = values
        return out
    machine.require_memory(count * (source.dtype.itemsize + 8), "loading these elements")
    find_true(mask, positions := np.empty(count, np.intp))

    def put(tile: Box, values: np.ndarray, chosen: np.ndarray) -> None:
        out[np.searchsorted(positions, _flat_positions(mask.shape, tile, chosen))] = values[chosen]

    collections.deque(tiling.Tiling([source, mask], everything(mask.shape), _FINDING_NBYTES).map(put), 0)
    return out


def count_true(mask: Source) -> int:
    if not all((mask := mask.unreshaped or mask).shape):
        return 0
    grid = tiling.Tiling([mask], everything(mask.shape))
    return sum(grid.map(lambda _, block: int(np.count_nonzero(block))))


def find_true(mask: Source, out: np.ndarray) -> None:
    """Fill `out` with the mask's true positions, counted in C order. It is read in stored order."""
    mask, done, ordered = mask.unreshaped or mask, 0, True
    grid = tiling.Tiling([mask], everything(mask.shape), _FINDING_NBYTES)
    for found in filter(len, grid.map(functools.partial(_flat_positions, mask.shape))):
        ordered = ordered and (not done or out[done - 1] < found[0])
        out[done : (done := done + len(found))] = found
    if not ordered:
        out.sort()


def _flat_positions(shape: Shape, tile: Box, chosen: np.ndarray) -> np.ndarray:
    found = np.flatnonzero(chosen)
    if all(map(unbroken, tile)) and chosen.shape[1:] == shape[1:]:
        return found + tile[0][0] * math.prod(shape[1:])
    places = np.unravel_index(found, chosen.shape)
    return np.asarray(np.ravel_multi_index(tuple(map(compose, tile, places)), shape))


def _pointwise(source: Source, box: Box, paired: list[int]) -> np.ndarray:
    """Pair up the positions on several axes, as NumPy does. The result has the points first."""
    rest = [len(selection) for axis, selection in enumerate(box) if axis not in paired]
    count, point_nbytes = len(box[paired[0]]), math.prod(rest) * source.dtype.itemsize
    machine.require_memory(count * point_nbytes, "loading these elements")
    out = np.empty((count, *rest), source.dtype)

    def around(points: Selection) -> Box:
        """The least box that holds these points."""
        return tuple(np.unique(compose(s, points)) if axis in paired else s for axis, s in enumerate(box))

    def fullness(points: Selection) -> float:
        # A box grows with the square of its points.
        return math.sqrt(math.prod(shape_of(around(points))) * source.dtype.itemsize / tiling.TILE_NBYTES)

    def fill(points: Selection) -> None:
        held = around(points)
        places = tuple(np.searchsorted(held[axis], compose(box[axis], points)) for axis in paired)
        block = tiling.load(source, tuple(map(compact, held)))
        out[points] = np.moveaxis(block, paired, range(len(paired)))[places]

    axis = source.row_axis
    pages = (
        source.locality.visit(box[axis], PAGE_ROWS) if axis in paired else cuts(np.argsort(box[paired[0]]))
    )
    pieces = (points for page in pages for points in fitted(page, fullness, len(page)))
    threads.run_all(fill, pieces, source.budget.threads)
    return out
