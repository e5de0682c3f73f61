"""Pure functions that turn a read into copies of pieces of chunks. A plan is plain data.

Long runs of elements are decoded straight into the result. Anything else is decoded into a scratch array,
for NumPy to pick from. Only where rows are cut into tiles and read in part is there a step for each chunk.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spillcache._base.selections import (
    Box,
    Selection,
    Shape,
    as_array,
    as_key,
    ascending,
    between,
    by_cell,
    edges_of,
    outer_key,
    run_edges,
    shifted,
)
from spillcache._store.columns.pieces import AT, CHUNK, COUNT, START, Pieces, single, table
from spillcache._store.format.grid import Grid

ALL_CHUNKS = range(1 << 62)
_LONG_RUN = 256  # the kernel decodes this many elements at a time
_FEW_CHUNKS = 8  # up to here, a list of pieces is quicker to make than their columns
_MANY_ROWS = 512  # from here, looking for neighbours costs little beside the read


class Pick(NamedTuple):
    """`out[put] = array[take]`, for the array of this shape that begins at `start` of the scratch."""

    start: int
    shape: Shape
    take: tuple[slice | np.ndarray, ...]
    put: tuple[slice | np.ndarray, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


class Copy(NamedTuple):
    """Pieces go to `out`, which is then flat, or to a scratch array if there are `picks`."""

    pieces: Pieces
    out: np.ndarray
    picks: Sequence[Pick] = ()
    used_up: range = ALL_CHUNKS  # the next read of a scan will probably want the rest of any other chunk


class Planner(NamedTuple):
    grid: Grid
    most_chunks: int  # in one copy
    consecutive: bool  # whether a copy's chunks must be, so that one request fetches them

    def straight(self, rows: Selection, inner: Box, out: np.ndarray, at: Selection) -> Copy | None:
        """Ascending `rows`, and `inner` within each, to the rows `at` of `out`, if that needs no scratch."""
        pieces = self._straight(rows, inner, at) if out.flags.c_contiguous else None
        return None if pieces is None else Copy(pieces, out.reshape(-1), (), self._used_up(rows))

    def picked(self, rows: Selection, inner: Box, out: np.ndarray, at: Selection) -> Iterator[Copy]:
        """The same through scratch arrays, already cut."""
        plan, used_up = (
            self._from_rows if self.grid.band_chunks == 1 else self._from_tiles,
            self._used_up(rows),
        )
        return (Copy(some, out, picks, used_up) for some, picks in plan(rows, inner, at))

    def runs(self, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray, at: np.ndarray) -> Copy:
        """Non-empty runs of consecutive positions, to the offsets `at` of flat `out`."""
        pieces, used_up = self._split(starts, lengths, at), ALL_CHUNKS
        if len(pieces) > 1:
            (first, start, _, _), (last, offset, count, _) = pieces[0].tolist(), pieces[-1].tolist()
            used_up = range(first + (start > 0), last + (offset + count == self.grid.chunk_size))
        return Copy(pieces, out, (), used_up)

    def cut(self, pieces: Pieces, out: np.ndarray, used_up: range = ALL_CHUNKS) -> Iterator[Copy]:
        """Copies of a few chunks of one shard each."""
        return (Copy(pieces[part], out, (), used_up) for part in self._parts(pieces[:, CHUNK]))

    def _used_up(self, rows: Selection) -> range:
        first, last = int(rows[0]), int(rows[-1])
        dense = last - first < 2 * (len(rows) - 1)  # it takes more than every other row
        return chunks_within(self.grid, first, last + 1) if dense else ALL_CHUNKS

    def _parts(self, chunks: np.ndarray) -> Iterator[slice]:
        """Cut ascending chunk numbers, which may repeat, into those of each copy."""
        first, last, shard_chunks = chunks.item(0), chunks.item(-1), self.grid.shard_chunks
        few = last - first < (1 if self.consecutive else self.most_chunks)
        if few and first // shard_chunks == last // shard_chunks:
            yield slice(None)
            return
        edges = run_edges(chunks)
        distinct = chunks[edges[:-1]]
        groups = distinct // shard_chunks
        if self.consecutive:
            groups += distinct - np.arange(len(distinct))
        for a, b in itertools.pairwise(run_edges(groups).tolist()):
            for head in range(a, b, self.most_chunks):
                yield slice(edges.item(head), edges.item(min(head + self.most_chunks, b)))

    def _straight(self, rows: Selection, inner: Box, at: Selection) -> Pieces | None:
        """The pieces of a read that takes one run of each row, if those runs are worth a piece each."""
        grid = self.grid
        run = _as_run(inner, grid.row_shape)
        if run is None or grid.run_chunks > 1:
            return None
        in_order = len(run) == grid.row_size and _is_run(at)  # whole rows, which stay in order
        if in_order and grid.band_chunks == 1 and _is_run(rows):
            return consecutive_rows(grid, int(rows[0]), int(rows[-1]) + 1, int(at[0]))
        if in_order and isinstance(rows, np.ndarray) and len(rows) >= _MANY_ROWS:
            edges = run_edges(rows - np.arange(len(rows)))  # neighbours, as in a shuffled pass, go as one
            if len(edges) * _LONG_RUN <= len(rows) * len(run):
                heads, counts = edges[:-1], np.diff(edges)
                return self._split(rows[heads] * len(run), counts * len(run), (heads + int(at[0])) * len(run))
        spanned = (int(rows[-1]) + 1 - int(rows[0])) * grid.row_size
        scattered = not isinstance(rows, range) and len(rows) * _LONG_RUN <= spanned
        if len(run) < _LONG_RUN and grid.chunk_rows > 1 and not scattered:
            return None
        starts, targets = as_array(rows) * grid.row_size + run.start, as_array(at) * len(run)
        if grid.band_chunks == 1:
            chunks, offsets = grid.locate(starts)
            return table(chunks, offsets, len(run), targets)
        return self._split(starts, np.full(len(rows), len(run)), targets)

    def _split(self, starts: np.ndarray, lengths: np.ndarray, at: np.ndarray) -> Pieces:
        begins, counts, runs = self.grid.split_runs(starts, lengths)
        chunks, offsets = self.grid.locate(begins)
        pieces = table(chunks, offsets, counts, at[runs] + (begins - starts[runs]))
        return pieces.take(np.argsort(chunks * self.grid.chunk_size + offsets, kind="stable"), axis=0)

    def _from_rows(self, rows: Selection, inner: Box, at: Selection) -> Iterator[tuple[Pieces, list[Pick]]]:
        """The scratch has each chunk's rows from the first that is wanted to the last, end to end."""
        grid = self.grid
        if isinstance(rows, range) and rows.step <= grid.chunk_rows:
            spans, places = consecutive_rows(grid, rows[0], rows[-1] + 1, 0), shifted(rows, -rows[0])
        else:
            chunks, within = np.divmod(as_array(rows), grid.chunk_rows)
            edges = run_edges(chunks)
            firsts = within[edges[:-1]]
            counts = within[edges[1:] - 1] + 1 - firsts
            packed = edges_of(counts)[:-1]
            spans = table(chunks[edges[:-1]], firsts, counts, packed)
            spans[:, START:] *= grid.row_size
            places = within + np.repeat(packed - firsts, np.diff(edges))
        for part in self._parts(spans[:, CHUNK]):
            pieces = spans[part]
            first, count = pieces.item(0, AT) // grid.row_size, int(pieces[:, COUNT].sum()) // grid.row_size
            pieces[:, AT] -= first * grid.row_size
            own = between(places, first, first + count)
            take = outer_key((shifted(places[own], -first), *inner))
            yield pieces, [Pick(0, (count, *grid.row_shape), take, (as_key(at[own]),))]

    def _from_tiles(self, rows: Selection, inner: Box, at: Selection) -> Iterator[tuple[Pieces, list[Pick]]]:
        """The scratch has room for each chunk, whole."""
        grid, boxes = self.grid, _boxes(self.grid, inner)
        tiles = (
            (band * grid.band_chunks + number, (within, *take), (at[part], *put))
            for band, within, part in by_cell(rows, grid.chunk_rows)
            for number, take, put in boxes
        )
        while some := list(itertools.islice(tiles, self.most_chunks)):
            for part in self._parts(np.array([chunk for chunk, _, _ in some])):
                pieces, picks = [], []
                for slot, (chunk, take, put) in zip(itertools.count(0, grid.chunk_size), some[part]):
                    start, stop = _span(take, grid.chunk_shape)
                    pieces.append((chunk, start, stop - start, slot + start))
                    picks.append(Pick(slot, grid.chunk_shape, outer_key(take), outer_key(put)))
                yield np.array(pieces, np.int64), picks


def _is_run(selection: Selection) -> bool:
    return len(selection) == 1 or (isinstance(selection, range) and selection.step == 1)


def _as_run(box: Box, shape: Shape) -> range | None:
    """The positions that a box takes of a flattened array, if they are consecutive."""
    start, size = 0, 1
    for selection, length in zip(box, shape, strict=True):
        if not _is_run(selection) or (size > 1 and len(selection) < length):
            return None
        start, size = start * length + int(selection[0]), size * len(selection)
    return range(start, start + size)


def chunks_within(grid: Grid, first: int, stop: int) -> range:
    """The chunks that hold no rows but those from `first` to `stop`."""
    return range(-(-first // grid.chunk_rows) * grid.band_chunks, stop // grid.chunk_rows * grid.band_chunks)


def consecutive_rows(grid: Grid, first: int, stop: int, at: int) -> Pieces:
    """Whole rows from `first` to `stop`, of chunks that hold whole rows, bound for the rows from `at`."""
    head, skipped = divmod(first * grid.row_size, grid.chunk_size)
    if stop <= (head + 1) * grid.chunk_rows:
        return single(head, skipped, (stop - first) * grid.row_size, at * grid.row_size)
    chunks, shift = range(head, (stop - 1) // grid.chunk_rows + 1), (at - first) * grid.row_size
    if len(chunks) <= _FEW_CHUNKS:
        pieces = np.array([(n, 0, grid.chunk_size, n * grid.chunk_size + shift) for n in chunks], np.int64)
    else:
        pieces = table(numbers := as_array(chunks), 0, grid.chunk_size, numbers * grid.chunk_size + shift)
    pieces[0] = head, skipped, grid.chunk_size - skipped, at * grid.row_size
    pieces[-1, COUNT] -= -stop % grid.chunk_rows * grid.row_size
    return pieces


def _boxes(grid: Grid, inner: Box) -> list[tuple[int, Box, Box]]:
    """For each chunk of a band that `inner` touches: its number, what to take, and where to put it."""
    axes = []
    for selection, extent in zip(inner, grid.chunk_shape[1:], strict=True):
        wanted, places = ascending(selection)
        axes.append([(cell, within, places[part]) for cell, within, part in by_cell(wanted, extent)])
    boxes: list[tuple[int, Box, Box]] = []
    for cells in itertools.product(*axes):
        number = 0
        for (cell, _, _), count in zip(cells, grid.band_shape, strict=True):
            number = number * count + cell
        boxes.append((number, tuple(take for _, take, _ in cells), tuple(put for _, _, put in cells)))
    return boxes


def _span(box: Box, shape: Shape) -> tuple[int, int]:
    """Where an ascending box starts and stops in a flattened array."""
    first = last = 0
    for selection, length in zip(box, shape, strict=True):
        first, last = first * length + int(selection[0]), last * length + int(selection[-1])
    return first, last + 1
