"""Reading what a NumPy index expression asks for."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from spillcache._base import machine, threads
from spillcache._base.selections import Index, Selection, compact, compose, cuts, everything
from spillcache._views import keys, reductions, tiling
from spillcache._views.derived import Elementwise
from spillcache._views.source import Source
from spillcache._views.stored import PAGE_ROWS, Dense


def read(source: Source, key: Any) -> Any:
    one_row = type(key) is int or isinstance(key, np.integer)
    if one_row and isinstance(source, Dense) and source.field.row_nbytes <= machine.HARMLESS_NBYTES:
        return source.row(keys.position(int(key), source.shape[0]))
    axes, basic_shape, points_shape, points_axis, scalar = keys.parse(key, source.shape)
    index = [range(axis, axis + 1) if isinstance(axis, int) else axis for axis in axes]
    if points_shape is None:
        block = tiling.load(source, tuple(index)).reshape(basic_shape)
        return block[()] if scalar else block
    paired = [axis for axis, taken in enumerate(index) if isinstance(taken, np.ndarray)]
    shape = (*points_shape, *basic_shape)
    if not all(shape):
        block = np.empty(shape, source.dtype)
    else:
        for axis in paired:
            index[axis] = np.broadcast_to(index[axis], points_shape).reshape(-1)
        if len(paired) > 1:
            block = _pointwise(source, tuple(index), paired)
        else:
            block = tiling.load(source, tuple(index))
            block = np.moveaxis(block, paired[0], 0) if any(paired) else block
    block, count = block.reshape(shape), len(points_shape)
    return np.moveaxis(block, range(count), range(points_axis, points_axis + count)) if points_axis else block


def read_masked(source: Source, mask: Source) -> np.ndarray:
    """`source[mask]` for a lazy mask of the same shape. It counts first, and never holds the mask whole."""
    count = int(reductions.reduce(mask, "sum", None))
    machine.require_memory(count * source.dtype.itemsize, "loading these elements")
    out = np.empty(count, source.dtype)
    if count:
        grid = tiling.Tiling(
            source, everything(source.shape), source.dtype.itemsize, [Elementwise(np.copy, [mask])]
        )
        done = 0
        for values in threads.map_in_order(
            lambda tile: _masked(*grid.evaluate(tile)), grid.in_order(), grid.width
        ):
            out[done : done + len(values)] = values
            done += len(values)
    return out


def _masked(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.extract(mask, values)


def _pointwise(source: Source, index: Index, paired: list[int]) -> np.ndarray:
    """Pair up the positions on several axes, as NumPy does. The result has the points first."""
    rest = [len(selection) for axis, selection in enumerate(index) if axis not in paired]
    count, point_nbytes = len(index[paired[0]]), math.prod(rest) * source.dtype.itemsize
    machine.require_memory(count * point_nbytes, "loading these elements")
    out = np.empty((count, *rest), source.dtype)

    def boxes(points: Selection) -> Iterator[tuple[Selection, Index, list[np.ndarray]]]:
        """Groups of points, each with a box that holds them and fits a tile, and their places in it."""
        box, places = list(index), []
        for axis in paired:
            values, inverse = np.unique(compose(index[axis], points), return_inverse=True)
            box[axis] = compact(values)
            places.append(inverse)
        if (
            len(points) == 1
            or math.prod(len(box[axis]) for axis in paired) * point_nbytes <= tiling.TILE_NBYTES
        ):
            yield points, tuple(box), places
        else:
            for half in cuts(points, -(-len(points) // 2)):
                yield from boxes(half)

    def fill(job: tuple[Selection, Index, list[np.ndarray]]) -> None:
        points, box, places = job
        out[points] = np.moveaxis(tiling.load(source, box), paired, range(len(paired)))[tuple(places)]

    if paired[0] == 0:
        pages = source.locality.visit(index[0], PAGE_ROWS)
    else:
        pages = cuts(np.argsort(index[paired[0]]), PAGE_ROWS)
    threads.run_all(fill, (job for page in pages for job in boxes(page)), source.resources.width)
    return out
