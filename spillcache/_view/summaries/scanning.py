"""One pass over whole fields, in stored order, in pieces that stay in the CPU's cache."""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from spillcache._base import progress, threads
from spillcache._base.ragged import RaggedBlock
from spillcache._base.selections import (
    Box,
    Selection,
    Shape,
    as_array,
    as_key,
    compact,
    compose,
    everything,
    fitting,
    tiles,
)
from spillcache._lazy.graph.evaluation import Memo, evaluate
from spillcache._lazy.graph.source import Request, Source, walk
from spillcache._lazy.nodes.expressions import wide_block
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.rows import as_ragged, row_footprint
from spillcache._lazy.ragged.source import Ragged
from spillcache._view.fields.stored import FieldSource

_ROW_NBYTES = 24  # a row's position and offsets

Pieces = Iterator[Sequence[np.ndarray]]


class Summable(Protocol):
    def __add__(self, other: Self, /) -> Self: ...


T = TypeVar("T", bound=Summable)


class Scan(Source, Generic[T]):
    """Tallies the rows of sources of one length. Its value for a box is the sum of those rows' tallies.

    The sources are all text or all numbers. Narrow floats come as float32.
    """

    dtype = np.dtype(object)
    nothing: T
    piece_size = 1 << 16  # in values, so that NumPy's temporary arrays stay in the CPU's cache

    def __init__(self, *sources: Source) -> None:
        self.shape, self._text = sources[0].shape[:1], sources[0].is_text
        self._most = tiling.limit(sources[0].budget) / 2  # a row that takes more is read alone, in tiles
        self._ragged: list[Ragged] = []
        if not self._text and (
            any(isinstance(s, Ragged) for s in sources) or sum(map(row_footprint, sources)) > self._most
        ):
            self._ragged = list(map(as_ragged, sources))
        self._derive(self._ragged or sources, [source for source in sources if source.row_axis == 0])

    def texts(self, positions: np.ndarray, *rows: np.ndarray) -> T:
        raise NotImplementedError

    def small_rows(self, positions: np.ndarray, *blocks: RaggedBlock) -> T:
        raise NotImplementedError

    def large_row(self, position: int, shapes: list[Shape | None], pieces: Pieces) -> T:
        """`pieces` come in C order, and only rows of one shape have any. A missing row has no shape."""
        raise NotImplementedError

    def needs(self, box: Box) -> Sequence[Request]:
        rows = self._together(box[0])
        return [each.whole_rows(rows) for each in self.inputs if len(rows)]

    def nbytes(self, box: Box, given: float) -> float:
        return 0

    def work_nbytes(self, box: Box, given: float) -> float:
        nbytes = self._row_nbytes(box[0])
        # A row that goes alone weighs something, so that the threads share such rows.
        weights = np.where(nbytes > self._most, tiling.allowance(self.budget) // 2, nbytes)
        return float(weights.sum()) + _ROW_NBYTES * len(box[0])

    def compute(self, box: Box, inputs: list[Any]) -> T:
        if self._text:
            return self.texts(as_array(box[0]), *inputs)
        with np.errstate(all="ignore"):
            tally = sum(self._in_memory(self._together(box[0]), list(map(_block, inputs))), self.nothing)
            for at in np.flatnonzero(self._row_nbytes(box[0]) > self._most):
                tally += threads.helped(functools.partial(self._alone, int(box[0][at])))
        return tally

    def _row_nbytes(self, rows: Selection) -> np.ndarray:
        return np.atleast_1d(sum(each.layout(rows).nbytes for each in self._ragged))

    def _together(self, rows: Selection) -> Selection:
        alone = self._row_nbytes(rows) > self._most
        return compact(as_array(rows)[~alone]) if alone.any() else rows

    def _in_memory(self, rows: Selection, blocks: list[RaggedBlock]) -> Iterator[T]:
        edges = np.sum([block.offsets for block in blocks], axis=0)
        for run in fitting(edges, self.piece_size * len(blocks)) if blocks else ():
            parts = [_cut(block, run) for block in blocks]
            if len(run) > 1 or all(part.values.size <= self.piece_size for part in parts):
                yield self.small_rows(as_array(compose(rows, run)), *map(_widened, parts))
            else:
                found = [next(part.rows()) for part in parts]
                shapes = [None if row is None else row.shape for row in found]
                yield self.large_row(int(rows[run.start]), shapes, self._pieces(found))

    def _alone(self, position: int) -> T:
        rows = [each.lazy_row(position) for each in self._ragged]

        def pieces() -> Pieces:
            present = list(filter(None, rows))
            for blocks in tiling.in_order(present, lambda *blocks: blocks, present[0].dtype.itemsize):
                yield from self._pieces(blocks)

        return self.large_row(position, [(row.shape[1:] or (1,)) if row else None for row in rows], pieces())

    def _pieces(self, arrays: Sequence[Any]) -> Pieces:
        return (
            [wide_block(array[key]) for array in arrays] for key in tiles(arrays[0].shape, self.piece_size)
        )


def run(scans: Sequence[Scan[T]], report: progress.Report) -> list[T]:
    """The tally of each. Those that come from the same stored fields read them together."""
    tallies = {scan: scan.nothing for scan in scans}
    groups = _sharing([scan for scan in scans if scan.shape[0]])
    total = sum(map(_stored_nbytes, groups))
    for group in groups:
        row_nbytes = _stored_nbytes(group) / group[0].shape[0]
        for count, found in _pass(group):
            tallies.update({scan: tallies[scan] + tally for scan, tally in zip(group, found, strict=True)})
            report(count * row_nbytes, total)
    return list(tallies.values())


def _pass(scans: Sequence[Scan[T]]) -> Iterator[tuple[int, list[T]]]:
    grid, memo = tiling.Tiling(scans, everything(scans[0].shape)), Memo.current()

    def tallies(tile: Box) -> tuple[int, list[T]]:
        return len(tile[0]), memo.run(evaluate, [Request(scan, tile) for scan in scans])

    return threads.map_in_order(tallies, grid.tiles(), grid.width)


def _stored(scans: Sequence[Source]) -> dict[Hashable, FieldSource]:
    return {source.identity: source for source in walk(scans) if isinstance(source, FieldSource)}


def _stored_nbytes(scans: Sequence[Source]) -> float:
    return sum(source.shape[0] * source.field.row_nbytes for source in _stored(scans).values())


def _sharing(scans: Sequence[Scan[T]]) -> list[list[Scan[T]]]:
    """In groups that have no stored field in common."""
    groups: dict[Scan[T], list[Scan[T]]] = {}
    readers: dict[Hashable, Scan[T]] = {}
    for scan in scans:
        earlier = {readers.setdefault((field, scan.shape), scan) for field in _stored([scan])} - {scan}
        group = [*dict.fromkeys(member for other in earlier for member in groups[other]), scan]
        groups.update(dict.fromkeys(group, group))
    return list({id(group): group for group in groups.values()}.values())


def _block(rows: np.ndarray | RaggedBlock) -> RaggedBlock:
    if isinstance(rows, RaggedBlock):
        return rows
    shape = rows.shape[1:] or (1,)
    offsets = np.arange(len(rows) + 1) * math.prod(shape)
    return RaggedBlock(rows.reshape(-1), offsets, np.broadcast_to(shape, (len(rows), len(shape))))


def _cut(block: RaggedBlock, run: range) -> RaggedBlock:
    offsets = block.offsets[run.start : run.stop + 1]
    return RaggedBlock(
        block.values[offsets[0] : offsets[-1]], offsets - offsets[0], block.shapes[as_key(run)]
    )


def _widened(block: RaggedBlock) -> RaggedBlock:
    return block._replace(values=wide_block(block.values))
