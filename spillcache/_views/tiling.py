"""Cutting work into tiles that fit the budget, and loading a box of a source by them."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from spillcache._base import machine, threads
from spillcache._base.selections import (
    Index,
    Selection,
    compact,
    compose,
    cuts,
    everything,
    outer_key,
    shape_of,
    tile_shape,
)
from spillcache._columns.reader import Resources
from spillcache._views.source import Request, Source, evaluate, footprint
from spillcache._views.stored import PAGE_ROWS, Dense

# Tiles stay in the CPU's cache between decoding and use, and are large enough to hide Python's overhead.
LEAST_TILE_NBYTES, TILE_NBYTES = 1 << 20, 1 << 22
SCATTERED_ROW_NBYTES = 64  # for the positions of a row that is not read in stored order
_TRIAL_ROWS = 256


def allowance(resources: Resources) -> int:
    """The bytes that one tile may take."""
    return min(max(resources.budget // (8 * resources.width), LEAST_TILE_NBYTES), TILE_NBYTES)


class Tiling:
    """A grid over `index`. A tile is an index of places within `index`, ascending on every axis."""

    def __init__(
        self, source: Source, index: Index, work_nbytes: int = 0, extra: Sequence[Source] = ()
    ) -> None:
        """`work_nbytes` is what the caller needs for each element. `extra` are read along with `source`."""
        self._sources, self._index = [source, *extra], index
        budget, width = source.resources.budget, source.resources.width
        self._allowance = allowance(source.resources)
        trial = (index[0][:_TRIAL_ROWS], *index[1:])
        row_shape = shape_of(index[1:])
        row_nbytes = footprint(self._requests(trial)) / len(trial[0]) + work_nbytes * math.prod(row_shape)
        order = source.locality.order
        if not isinstance(index[0], range) or (order and not isinstance(order.rows, range)):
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
            return cuts(range(len(self._index[axis])), self._steps[axis])
        visits = self._sources[0].visit(self._index[0], self._steps[0])
        return itertools.chain.from_iterable(self._fitted(_sorted(places)) for places in visits)

    def product(self, axes: Sequence[int]) -> Iterator[Index]:
        """Every combination of cuts of these axes. Unlike `itertools.product`, it holds none of them."""
        if not axes:
            return iter([()])
        return ((first, *rest) for first in self.cuts(axes[0]) for rest in self.product(axes[1:]))

    def in_order(self) -> Iterator[Index]:
        """All tiles in C order, whatever that costs."""
        inner = range(1, len(self._index))
        blocks = (
            part for rows in cuts(range(len(self._index[0])), self._steps[0]) for part in self._fitted(rows)
        )
        return ((rows, *rest) for rows in blocks for rest in self.product(inner))

    def evaluate(self, tile: Index) -> list[np.ndarray]:
        return evaluate(self._requests(tuple(map(compose, self._index, tile))))

    def _requests(self, index: Index) -> list[Request]:
        return [Request(source, index) for source in self._sources]

    def _fitted(self, places: Selection) -> Iterator[Selection]:
        if len(places) > 1 and any(source.uneven for source in self._sources):
            index = (compose(self._index[0], places), *self._index[1:])
            if footprint(self._requests(index), exact=True) > 2 * self._allowance:
                for half in cuts(places, -(-len(places) // 2)):
                    yield from self._fitted(half)
                return
        yield places


def load(source: Source, index: Index) -> np.ndarray:
    """The values at `index`, in new memory. Rows are read in stored order."""
    shape = shape_of(index)
    nbytes = math.prod(shape) * source.dtype.itemsize
    if source.dtype == object and source.nbytes(index, False) > machine.HARMLESS_NBYTES:
        machine.require_memory(nbytes, "loading this array")
        nbytes = int(sum(source.nbytes((page, *index[1:]), True) for page in _pages(source, index[0])) / 2)
    machine.require_memory(nbytes, "loading this array")
    if source.direct and all(shape) and source.nbytes(index, False) <= nbytes + 2 * TILE_NBYTES:
        return source.compute(index, [])
    out = np.empty(shape, source.dtype)
    if not out.size:
        return out
    if isinstance(source, Dense):
        few = len(out) <= PAGE_ROWS
        for places in [range(len(out))] if few else source.visit(index[0], 8 * PAGE_ROWS):
            source.read(index if few else (compose(index[0], places), *index[1:]), out, places)
    elif out.size == 1:
        out[...] = evaluate([Request(source, index)])[0]
    else:
        tiling = Tiling(source, index)

        def fill(tile: Index) -> None:
            out[outer_key(tile)] = tiling.evaluate(tile)[0]

        threads.run_all(fill, tiling.product(range(len(index))), tiling.width)
    return out


def load_rows(source: Source, rows: Selection) -> np.ndarray:
    return load(source, (rows, *everything(source.shape[1:])))


def _pages(source: Source, rows: Selection) -> Iterator[Selection]:
    return (compose(rows, places) for places in source.visit(rows, PAGE_ROWS))


def _sorted(places: Selection) -> Selection:
    if isinstance(places, range):
        return places if places.step > 0 else places[::-1]
    return compact(np.sort(places))
