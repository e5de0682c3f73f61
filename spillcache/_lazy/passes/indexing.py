"""Reading what a NumPy index expression asks for."""

import math
import operator
from typing import Any

import numpy as np

from spillcache._base import machine, threads
from spillcache._base.selections import (
    PAGE_ROWS,
    Box,
    Selection,
    compact,
    compose,
    cuts,
    fitted,
    shape_of,
)
from spillcache._lazy.graph import keys
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import tiling
from spillcache._lazy.reduce import reductions


def read(source: Source, key: Any) -> Any:
    if source.quick_rows and (type(key) is int or isinstance(key, np.integer)):
        return source.row(keys.position(int(key), source.shape[0]))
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
    count = int(reductions.reduce(mask, "sum", None))
    machine.require_memory(count * source.dtype.itemsize, "loading these elements")
    out = np.empty(count, source.dtype)
    if count:
        done = 0
        for values in tiling.in_order([source, mask], operator.getitem, source.dtype.itemsize):
            out[done : done + len(values)] = values
            done += len(values)
    return out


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
