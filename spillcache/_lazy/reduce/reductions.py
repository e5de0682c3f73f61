"""Streaming a source through a reducer."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from spillcache._base import machine, threads
from spillcache._base.selections import Box, compose, groups, outer_key, shape_of, tile_shape, tiles
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.evaluation import Memo, footprint
from spillcache._lazy.graph.source import Request, Source
from spillcache._lazy.nodes.constants import Constant
from spillcache._lazy.nodes.expressions import Elementwise
from spillcache._lazy.nodes.selecting import sliced
from spillcache._lazy.passes.tiling import Tiling, allowance, limit
from spillcache._lazy.reduce.reducers import Partial, Reducer

_SUMMARY_NBYTES = 48  # for each element of a summary: its parts, and those of the next few tiles
_SHARED_ROW_NBYTES = 1 << 22
_MAX_STRIPS = 32  # a tile may be this many strips of storage, which each keep a chunk open


def mask_for(source: Source, where: Source) -> Source:
    """`where`, broadcast to the source."""
    alignment.require_paired([source, where], lambda each: each.row_axis - each.ndim)
    try:
        if where.dtype == bool and np.broadcast_shapes(source.shape, where.shape) == source.shape:
            return Elementwise(np.logical_and, [where, Constant(np.broadcast_to(True, source.shape))])
    except ValueError:
        pass
    raise ValueError(
        f"where must be booleans that broadcast to {source.shape}, got {where.dtype} {where.shape}"
    )


def collect(source: Source, reducer: Reducer, where: Source | None = None) -> list[np.ndarray]:
    """The reducer's results, which keep every axis."""
    shape = reducer.result_shape(source.shape)
    machine.require_memory(math.prod(shape) * sum(dtype.itemsize for dtype in reducer.dtypes), "the result")
    if not all(source.shape):
        return [
            reducer.of_block(at, np.empty(source.shape, source.dtype)) for at in range(len(reducer.dtypes))
        ]
    results = [np.empty(shape, dtype) for dtype in reducer.dtypes]
    for box in _strips(source, reducer) if all(shape) else ():
        _one_pass(source, box, reducer, where, results)
    return results


def _strips(source: Source, reducer: Reducer) -> Iterator[Box]:
    """The box of each pass. Over the rows, a summary is kept for every column, which may be too much."""
    across = [axis for axis in source.axes if axis not in reducer.axes]
    most = max(1, source.budget.nbytes // (_SUMMARY_NBYTES * reducer.length))
    if source.row_axis not in reducer.axes or reducer.length == 1:  # tiles are narrow enough as they are
        across = []
    for key in tiles(tuple(source.shape[axis] for axis in across), most):
        parts = dict(zip(across, key, strict=True))
        yield tuple(range(n)[parts.get(axis, slice(None))] for axis, n in enumerate(source.shape))


def _one_pass(
    source: Source, box: Box, reducer: Reducer, where: Source | None, results: list[np.ndarray]
) -> None:
    # A tile's summary is as large as the tile unless the tile is long on a reduced axis.
    most = allowance(source.budget) // (2 * source.dtype.itemsize)
    extents = tile_shape(tuple(source.shape[at] for at in source.axes), most)
    shrinks = math.prod(extents[source.axes.index(axis)] for axis in reducer.axes)
    summary_nbytes = _SUMMARY_NBYTES * reducer.length // max(shrinks, 4 * reducer.length)
    # Shorter tiles mean more summaries to combine, so those first take what room there is beside a tile.
    share = 2 * allowance(source.budget) / limit(source.budget)
    grid = Tiling([source, where] if where else [source], box, reducer.work_nbytes + share * summary_nbytes)
    kept, reduced = ([at for at in grid.axes if (at in reducer.axes) == among] for among in (False, True))

    def summarise(tile: Box) -> Partial:
        block, *mask = grid.evaluate(tile)
        return reducer.summarise(block, tile, mask[0] if mask else True)

    def finish(tile: Box, summary: Partial) -> None:
        places = (
            range(reducer.length) if at in reduced else compose(box[at], s) for at, s in enumerate(tile)
        )
        key = outer_key(tuple(places))
        for result, values in zip(results, reducer.finish(summary), strict=True):
            result[key] = values

    def summarise_all(job: tuple[int, list[Box]]) -> tuple[int, Box, Partial]:
        """Some tiles of one numbered part of the result."""
        return job[0], job[1][0], functools.reduce(reducer.combine, map(summarise, job[1]))

    if source.row_axis in kept and all(grid.steps[axis] >= len(box[axis]) for axis in reduced):
        threads.run_all(lambda tile: finish(tile, summarise(tile)), grid.tiles(), grid.width)
        return
    # Each part of the result is finished before the next is begun, unless that would compute a row that only
    # comes whole once for each part. Then all parts are gathered side by side.
    cut = {axis for axis in grid.axes if grid.steps[axis] < len(box[axis])}
    side_by_side = source.row_axis in reduced and bool(cut.intersection(source.whole, kept))
    outer, inner = (reduced[:1], reduced[1:]) if side_by_side else ([], reduced)
    # A thread combines several tiles of whole rows itself, as long as each thread gets several such jobs.
    count = len(box[source.row_axis]) // grid.steps[source.row_axis] if cut == {source.row_axis} else 1
    together = max(1, min(count // (4 * grid.width), reducer.tiles_together))
    jobs = (
        (number, [tuple((rows | part | rest)[axis] for axis in range(len(box))) for rest in rests])
        for rows in grid.product(outer)
        for number, part in enumerate(grid.product(kept))
        for rests in groups(grid.product(inner), together)
    )
    parts: dict[int, tuple[Box, Partial]] = {}
    for number, tile, summary in threads.map_in_order(summarise_all, jobs, grid.width):
        if number in parts:
            summary = reducer.combine(parts[number][1], summary)
        elif parts and not side_by_side:
            finish(*parts.popitem()[1])
        parts[number] = tile, summary
    while parts:
        finish(*parts.popitem()[1])


class Reduced(Source):
    """One of a reducer's results, which keeps every axis.

    A tile of it is worked out from a tile of the source. Where that would be too large, the source is
    streamed instead, and the result is kept for other tiles.
    """

    def __init__(
        self, source: Source, reducer: Reducer, output: int = 0, where: Source | None = None
    ) -> None:
        self._reducer, self._output = reducer, output
        self.shape, self.dtype = reducer.result_shape(source.shape), reducer.dtypes[output]
        self._axes = source.axes
        inputs = [source, where] if where else [source]
        self._derive(inputs, [] if source.row_axis in reducer.axes else [source])
        self._streams = source.row_axis in reducer.axes or not all(source.shape) or self._too_large()
        self.whole = source.whole - set(reducer.axes) if self._streams else source.whole | set(reducer.axes)

    def needs(self, box: Box) -> Sequence[Request]:
        return () if self._streams else [Request(source, self._beneath(box)) for source in self.inputs]

    def nbytes(self, box: Box, given: float) -> float:
        return math.prod(self._reducer.result_shape(shape_of(box))) * self.dtype.itemsize

    def work_nbytes(self, box: Box, given: float) -> float:
        nbytes = self._reducer.summary_nbytes * math.prod(self._reducer.result_shape(shape_of(box)))
        size = 0 if self._streams else math.prod(shape_of(self._beneath(box)))
        return nbytes + self._reducer.work_nbytes * size

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        given = set(self._reducer.axes)  # the axes of which the block has all
        if self._streams:
            # All of a small row, so that tiles which want different parts of it share one pass.
            if math.prod(self.shape[at] for at in self.axes[1:]) * self.dtype.itemsize <= _SHARED_ROW_NBYTES:
                given = given.union(self.axes[1:])
            kept = tuple(range(self.shape[at]) if at in given else s for at, s in enumerate(box))
            block = Memo.current().get(self, kept, self.nbytes(kept, 0), lambda: self._stream(kept))
        else:
            block = self._reducer.of_block(self._output, *inputs)
        wanted = tuple(s if axis in given else range(len(s)) for axis, s in enumerate(box))
        return np.asarray(block[outer_key(wanted)])

    def _stream(self, box: Box) -> np.ndarray:
        source, *where = (sliced(source, self._beneath(box)) for source in self.inputs)
        return collect(source, self._reducer, *where)[self._output]

    def _beneath(self, box: Box) -> Box:
        shape = self.inputs[0].shape
        return tuple(range(shape[axis]) if axis in self._reducer.axes else s for axis, s in enumerate(box))

    def _too_large(self) -> bool:
        """Whether the least part of storage that holds all of the reduced axes is too large for a tile."""
        source, axes = self.inputs[0], self._reducer.axes
        if math.prod(source.shape[axis] for axis in axes) <= _MAX_STRIPS:
            return False
        outer = set(itertools.takewhile(lambda axis: axis not in axes, source.axes))
        box = tuple(range(1 if axis in outer else n) for axis, n in enumerate(source.shape))
        nbytes = footprint([Request(each, box) for each in self.inputs]).peak
        return nbytes + self._reducer.work_nbytes * math.prod(shape_of(box)) > limit(self.budget) / 2
