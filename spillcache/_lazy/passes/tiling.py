"""Cutting work into tiles that fit the budget, and loading by them."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from spillcache._base import machine, threads
from spillcache._base.budget import Budget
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
    outer_key,
    replaced,
    shape_of,
    tile_shape,
    tiles,
    unbroken,
)
from spillcache._lazy.graph.evaluation import Memo, evaluate, footprint
from spillcache._lazy.graph.locality import Locality, least_window
from spillcache._lazy.graph.source import OBJECT_NBYTES, Request, Source, budget_of, localities_of, walk

T = TypeVar("T")

# Tiles stay in the CPU's cache between decoding and use, and are large enough to hide Python's overhead.
LEAST_TILE_NBYTES, TILE_NBYTES = 1 << 20, 1 << 22
SCATTERED_ROW_NBYTES = 64  # for the positions of a row that is not read in stored order
TRIAL_ROWS = 256  # that are measured, to judge all by
_UNEVEN_TRIALS = 4


def allowance(budget: Budget) -> int:
    """The bytes that a tile should take."""
    return min(max(budget.nbytes // (8 * budget.threads), LEAST_TILE_NBYTES), TILE_NBYTES)


def limit(budget: Budget) -> int:
    """The bytes that a tile may take, if cutting it further would repeat work."""
    return max(2 * allowance(budget), budget.nbytes // (2 * budget.threads))


class Tiling:
    """A grid over `box`, for sources that are read together. What they share is computed once.

    A tile is a box of places within `box`, ascending on every axis. Axes beyond the box's are taken whole.
    """

    def __init__(
        self, sources: Sequence[Source], box: Box, work_nbytes: float = 0, whole: Iterable[int] = ()
    ) -> None:
        """The caller needs `work_nbytes` for each element of a tile, and all of the axes `whole`."""
        self._sources, self._box, self._work_nbytes = sources, box, work_nbytes
        self._memo = Memo.current()
        self._budget = budget = budget_of(sources)
        self._uneven = any(source.uneven for source in sources)
        self.axes = [axis for axis in sources[0].axes if axis < len(box)]
        self._main = main = self.axes[0]
        localities = localities_of(source for source in sources if source.row_axis == main)
        self._locality = localities[0] if localities else Locality.sequential(sources[0].shape[main])
        self._scattered = self._locality.scattered or not isinstance(box[main], range)
        self._fixed = frozenset(whole)
        self._room: float = 2 * allowance(budget)  # for a tile of several rows
        self.steps = list(shape_of(box))
        self._nbytes = self._cut_between_rows(localities) or self._cut_within_rows()
        self.width = 1 if any(source.serial for source in sources) else budget.threads
        if self._nbytes > 2 * allowance(budget):
            self.width = max(1, min(self.width, int(budget.nbytes / (2 * self._nbytes))))

    def cuts(self, axis: int) -> Iterator[Selection]:
        """The places of the tiles along one axis, in the order that is best to read them in."""
        if axis != self._main or axis in self._fixed:
            return cuts(range(len(self._box[axis])), self.steps[axis])
        rows, step = self._box[axis], self.steps[axis]
        if not self._uneven or any(self.steps[at] < len(self._box[at]) for at in self.axes[1:]):
            return map(_sorted, self._locality.visit(rows, step))

        def fullness(places: Selection) -> float:
            return self._tile_nbytes(axis, _sorted(places)) / self._room

        pages = self._locality.visit(rows, max(step, PAGE_ROWS) if self._scattered else len(rows))
        return (_sorted(places) for page in pages for places in fitted(page, fullness, step))

    def product(self, axes: Sequence[int]) -> Iterator[dict[int, Selection]]:
        """Every combination of cuts of these axes. Unlike `itertools.product`, it holds none of them."""
        if not axes:
            return iter([{}])
        return ({axes[0]: first} | rest for first in self.cuts(axes[0]) for rest in self.product(axes[1:]))

    def tiles(self) -> Iterator[Box]:
        return (tuple(cut[axis] for axis in range(len(cut))) for cut in self.product(self.axes))

    def evaluate(self, tile: Box) -> list[np.ndarray]:
        """The values of each source. A tile that is too large as it is gets a grid of its own."""
        requests = self._requests(tile)
        finer = any(len(box) > len(tile) for _, box in requests)
        if finer or (self._uneven and shape_of(tile) != shape_of(self._box)):
            measured = self._uneven and len(tile[self._main]) == 1  # several rows are known to fit
            nbytes = footprint(requests).peak if measured else self._nbytes
            if nbytes > max(limit(self._budget), self._room):
                return [self._memo.run(threads.helped, functools.partial(load, *each)) for each in requests]
        return self._memo.run(evaluate, requests)

    def map(self, function: Callable[..., T]) -> Iterator[T]:
        """`function(tile, *blocks)` of every tile, worked out on the reading threads."""
        return threads.map_in_order(
            lambda tile: function(tile, *self.evaluate(tile)), self.tiles(), self.width
        )

    def _requests(self, tile: Box) -> list[Request]:
        box = tuple(map(compose, self._box, tile))
        return [Request(source, box + everything(source.shape[len(box) :])) for source in self._sources]

    def _tile_nbytes(self, axis: int, places: Selection) -> float:
        """The size of the first tile, if it had these places on one axis."""
        tile = tuple(places if at == axis else range(step) for at, step in enumerate(self.steps))
        nbytes = footprint(self._requests(tile)).peak + self._work_nbytes * math.prod(shape_of(tile))
        return nbytes + self._scattered * SCATTERED_ROW_NBYTES * len(tile[self._main])

    def _cut_between_rows(self, localities: Sequence[Locality]) -> float | None:
        """Choose how many rows a tile has, and return its size, or `None` if one row is too large."""
        main, rows = self._main, self._box[self._main]
        if main in self._fixed:
            return None
        step = TRIAL_ROWS
        # A tile's fixed costs make the rows of a short trial seem dearer than they are, so try longer ones.
        for _ in range(_UNEVEN_TRIALS if self._uneven else 1):
            trial = range(min(len(rows), step))
            row_nbytes = max(self._tile_nbytes(main, trial) / len(trial), 1)
            step = int(allowance(self._budget) / row_nbytes)
            if step < 4 * len(trial) or len(trial) == len(rows):
                break
        if (chunk := self._locality.chunk_rows) <= 2 * step:
            step = max(step - step % chunk, chunk)  # threads that share a chunk may each decode it
        if step and len(localities) > 1:  # only one of several orders can be followed

            def first_tile(step: int) -> list[Selection]:
                return [compose(rows, next(self._locality.visit(rows, step)))]

            most = max(step, int(self._budget.nbytes / 2 / row_nbytes))
            step, passes = least_window(localities, first_tile, len(rows), step, most)
            self._memo.meter.expect(passes)
            self._room = max(self._room, 1.2 * step * row_nbytes)
        self.steps[main] = step or 1
        return min(step, len(rows)) * row_nbytes or None

    def _cut_within_rows(self) -> float:
        """Cut the other axes, last those where that repeats work, and return the size of a tile."""
        nbytes = self._tile_nbytes(self._main, range(self.steps[self._main]))
        costly = frozenset().union(*(source.whole for source in self._sources))
        for axis in sorted((at for at in self.axes[1:] if at not in self._fixed), key=costly.__contains__):
            if nbytes <= (limit if axis in costly else allowance)(self._budget):
                break
            least = self._tile_nbytes(axis, range(1))
            if least < 0.75 * nbytes:  # otherwise the memory goes to something that this cut leaves whole
                each = (nbytes - least) / (self.steps[axis] - 1)
                self.steps[axis] = min(max(1, int(allowance(self._budget) / each)), self.steps[axis])
                nbytes = least + each * (self.steps[axis] - 1)
        return nbytes


def chunk_shape(source: Source, nbytes: int) -> Shape:
    """A box of about `nbytes` that is worth a read of its own, for a reader that cuts the source itself."""
    itemsize = source.locality.row_nbytes + OBJECT_NBYTES if source.dtype == object else source.dtype.itemsize
    rows, *inner = tile_shape(source.shape, max(1, int(nbytes / itemsize)))
    if rows < source.shape[0]:
        rows = rows - rows % source.locality.chunk_rows or rows
    return rows, *inner


def load(source: Source, box: Box) -> np.ndarray:
    """The values at `box`, in new memory. Rows are read in stored order."""
    source = source.loadable
    if source.unreshaped and all(map(unbroken, box)) and shape_of(box) == source.shape:
        return load_all(source.unreshaped).reshape(source.shape)
    nbytes = loaded_nbytes(source, box)
    machine.require_memory(nbytes, "loading this array")
    if source.direct and nbytes and source.work_nbytes(box, 0) <= 2 * TILE_NBYTES:
        values: np.ndarray = source.compute(box, [])
        return values
    return _fill([source], box)[0]


def load_all(source: Source) -> np.ndarray:
    return load(source, everything(source.shape))


def load_rows(sources: Sequence[Source], rows: Selection) -> list[np.ndarray]:
    """The same rows of several sources. What they share is read once."""
    sources = [source.loadable for source in sources]
    computed = [source for source in sources if source.inputs and source.row_axis == 0]
    beneath = {source.identity for source in walk(computed)}
    together = [s for s in sources if s.identity in beneath and s.row_axis == 0 and all(s.shape[1:])]
    found: dict[int, np.ndarray] = {}
    if len(together) > 1:
        nbytes = sum(loaded_nbytes(*s.whole_rows(rows)) for s in together)
        machine.require_memory(nbytes, "loading these rows")
        found = dict(zip(map(id, together), _fill(together, (rows,)), strict=True))
    return [found.pop(id(s)) if id(s) in found else load(*s.whole_rows(rows)) for s in sources]


def loaded_nbytes(source: Source, box: Box) -> float:
    """The size of what `load` gives."""
    source = source.loadable
    if source.dtype != object or not all(shape_of(box)):
        return math.prod(shape_of(box)) * source.dtype.itemsize
    axis = source.row_axis
    pages = (compose(box[axis], places) for places in source.locality.visit(box[axis], PAGE_ROWS))
    return sum(footprint([Request(source, replaced(box, axis, page))]).result for page in pages)


def in_order(sources: Sequence[Source], function: Callable[..., T], work_nbytes: float = 0) -> Iterator[T]:
    """`function(*blocks)` of consecutive pieces of sources of one shape, in C order, whatever that costs."""
    shape, budget = sources[0].shape, budget_of(sources)
    trial = (range(min(shape[0], TRIAL_ROWS)), *(range(min(n, 1)) for n in shape[1:]))
    each = sum(loaded_nbytes(source, trial) for source in sources) / max(len(trial[0]), 1)
    nbytes = max(1, work_nbytes + each)
    memo = Memo.current()

    def piece(key: tuple[slice, ...]) -> T:
        box = tuple(range(n)[part] for n, part in zip(shape, key, strict=True))
        return function(*memo.run(_fill, sources, box))

    width = 1 if any(source.serial for source in sources) else budget.threads
    return threads.map_in_order(piece, tiles(shape, max(1, int(allowance(budget) / nbytes))), width)


def fill(outs: Sequence[np.ndarray], sources: Sequence[Source], box: Box | None = None) -> None:
    """Load a box of each source, or all of it, into memory that is already there."""
    box = everything(sources[0].shape) if box is None else box
    if outs[0].size == len(outs) == 1:
        outs[0][...] = evaluate([Request(sources[0], box)])[0]
    elif outs[0].size:
        grid = Tiling(sources, box)

        def put(tile: Box) -> None:
            for out, values in zip(outs, grid.evaluate(tile), strict=True):
                out[outer_key(tile)] = values

        threads.run_all(put, grid.tiles(), grid.width)


def _fill(sources: Sequence[Source], box: Box) -> list[np.ndarray]:
    outs = [np.empty(shape_of(box) + source.shape[len(box) :], source.dtype) for source in sources]
    fill(outs, sources, box)
    return outs


def _sorted(places: Selection) -> Selection:
    if isinstance(places, range):
        return places if places.step > 0 else places[::-1]
    return compact(np.sort(places))
