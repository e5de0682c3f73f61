"""Cutting work into tiles that fit the budget, and loading a box of a source by them."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from spillcache._base import machine, threads
from spillcache._base.budget import Budget
from spillcache._base.selections import (
    PAGE_ROWS,
    Box,
    Selection,
    compact,
    compose,
    cuts,
    everything,
    fitted,
    outer_key,
    shape_of,
    tile_shape,
)
from spillcache._compute.source import Request, Source, evaluate, footprint

# Tiles stay in the CPU's cache between decoding and use, and are large enough to hide Python's overhead.
LEAST_TILE_NBYTES, TILE_NBYTES = 1 << 20, 1 << 22
SCATTERED_ROW_NBYTES = 64  # for the positions of a row that is not read in stored order
_TRIAL_ROWS = 256


def allowance(budget: Budget) -> int:
    """The bytes that one tile may take."""
    return min(max(budget.nbytes // (8 * budget.threads), LEAST_TILE_NBYTES), TILE_NBYTES)


class Tiling:
    """A grid over `box`. A tile is a box of places within `box`, ascending on every axis."""

    def __init__(self, source: Source, box: Box, work_nbytes: int = 0, extra: Sequence[Source] = ()) -> None:
        """`work_nbytes` is what the caller needs for each element. `extra` are read along with `source`."""
        self._sources, self._box = [source, *extra], box
        budget, width = source.budget
        self._allowance = allowance(source.budget)
        trial = (box[0][:_TRIAL_ROWS], *box[1:])
        row_shape = shape_of(box[1:])
        row_nbytes = footprint(self._requests(trial)) / len(trial[0]) + work_nbytes * math.prod(row_shape)
        order = source.locality.order
        if not isinstance(box[0], range) or (order and not isinstance(order.rows, range)):
            row_nbytes += SCATTERED_ROW_NBYTES
        rows, chunk_rows = int(self._allowance / max(row_nbytes, 1)), source.locality.chunk_rows
        self._steps = (rows - rows % chunk_rows or rows or 1, *row_shape)
        if not rows and all(each.splittable for each in self._sources):
            self._steps = (
                1,
                *tile_shape(row_shape, int(math.prod(row_shape) * self._allowance / row_nbytes)),
            )
        elif not rows:
            width = min(width, int(budget / (2 * row_nbytes)))
        self.width = max(width, 1)

    def cuts(self, axis: int) -> Iterator[Selection]:
        if axis:
            return cuts(range(len(self._box[axis])), self._steps[axis])
        visits = self._sources[0].visit(self._box[0], self._steps[0])
        return itertools.chain.from_iterable(self._fitted(_sorted(places)) for places in visits)

    def product(self, axes: Sequence[int]) -> Iterator[Box]:
        """Every combination of cuts of these axes. Unlike `itertools.product`, it holds none of them."""
        if not axes:
            return iter([()])
        return ((first, *rest) for first in self.cuts(axes[0]) for rest in self.product(axes[1:]))

    def in_order(self) -> Iterator[Box]:
        """All tiles in C order, whatever that costs."""
        inner = range(1, len(self._box))
        blocks = (
            part for rows in cuts(range(len(self._box[0])), self._steps[0]) for part in self._fitted(rows)
        )
        return ((rows, *rest) for rows in blocks for rest in self.product(inner))

    def evaluate(self, tile: Box) -> list[np.ndarray]:
        return evaluate(self._requests(tuple(map(compose, self._box, tile))))

    def _requests(self, box: Box) -> list[Request]:
        return [Request(source, box) for source in self._sources]

    def _fitted(self, places: Selection) -> Iterator[Selection]:
        return fitted(places, self._fits) if any(s.uneven for s in self._sources) else iter([places])

    def _fits(self, places: Selection) -> bool:
        box = (compose(self._box[0], places), *self._box[1:])
        return footprint(self._requests(box), exact=True) <= 2 * self._allowance


def load(source: Source, box: Box) -> np.ndarray:
    """The values at `box`, in new memory. Rows are read in stored order."""
    shape = shape_of(box)
    nbytes = math.prod(shape) * source.dtype.itemsize
    if source.dtype == object and source.nbytes(box, False) > machine.HARMLESS_NBYTES:
        machine.require_memory(nbytes, "loading this array")
        nbytes = int(sum(source.nbytes((page, *box[1:]), True) for page in _pages(source, box[0])) / 2)
    machine.require_memory(nbytes, "loading this array")
    if source.direct and all(shape) and source.nbytes(box, False) <= nbytes + 2 * TILE_NBYTES:
        return source.compute(box, [])
    out = np.empty(shape, source.dtype)
    if not out.size:
        return out
    if out.size == 1:
        out[...] = evaluate([Request(source, box)])[0]
    else:
        tiling = Tiling(source, box)

        def fill(tile: Box) -> None:
            out[outer_key(tile)] = tiling.evaluate(tile)[0]

        threads.run_all(fill, tiling.product(range(len(box))), tiling.width)
    return out


def load_rows(source: Source, rows: Selection) -> np.ndarray:
    return load(source, (rows, *everything(source.shape[1:])))


def _pages(source: Source, rows: Selection) -> Iterator[Selection]:
    return (compose(rows, places) for places in source.visit(rows, PAGE_ROWS))


def _sorted(places: Selection) -> Selection:
    if isinstance(places, range):
        return places if places.step > 0 else places[::-1]
    return compact(np.sort(places))
