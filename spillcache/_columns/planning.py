"""Pure functions that turn a read into copies out of single chunks. A plan is plain data."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from spillcache._base.selections import (
    Box,
    Selection,
    Shape,
    as_key,
    ascending,
    by_cell,
    expand_runs,
    outer_key,
    run_edges,
)
from spillcache._format.grid import Grid

# A gather by index costs about as much for this many elements as one more slice copy does.
_SHORT_RUN = 128


class Keyed(NamedTuple):
    """`out[put] = chunk[take]`, with NumPy keys."""

    out: np.ndarray
    put: Any
    chunk_shape: Shape
    take: Any

    def fill(self, chunk: np.ndarray) -> None:
        self.out[self.put] = chunk.reshape(self.chunk_shape)[self.take]


class Runs(NamedTuple):
    """Runs of `counts` elements, from the `offsets` of a chunk to the `targets` of flat `out`."""

    out: np.ndarray
    targets: np.ndarray
    offsets: np.ndarray
    counts: np.ndarray

    def fill(self, chunk: np.ndarray) -> None:
        out, targets, offsets, counts = self
        if len(counts) > 32 and counts.mean() < _SHORT_RUN:
            out[expand_runs(targets, counts)] = chunk[expand_runs(offsets, counts)]
        else:
            for put, take, count in zip(targets.tolist(), offsets.tolist(), counts.tolist(), strict=True):
                out[put : put + count] = chunk[take : take + count]


class Copy(NamedTuple):
    """What to do with a chunk's elements from `start` to `stop`."""

    chunk: int
    start: int
    stop: int
    target: (
        np.ndarray | Keyed | Runs | None
    )  # an array is contiguous, so they can be decoded straight into it
    edge: bool = False  # the next read of a scan will probably want the rest of this chunk

    def run(self, chunk: np.ndarray) -> None:
        if isinstance(self.target, np.ndarray):
            self.target[...] = chunk[self.start : self.stop].reshape(self.target.shape)
        elif self.target:
            self.target.fill(chunk)


def plan_box(grid: Grid, rows: Selection, inner: Box, out: np.ndarray, at: Selection) -> Iterator[Copy]:
    """Copy ascending `rows`, and `inner` within each, to the rows `at` of `out`, which is contiguous."""
    boxes = _boxes(grid, inner) if grid.band_chunks > 1 else [(0, inner, tuple(map(range, map(len, inner))))]
    entire = grid.band_chunks == 1 and all(
        isinstance(selection, range) and selection == range(length)
        for selection, length in zip(inner, grid.row_shape, strict=True)
    )
    row_size = grid.chunk_size // grid.chunk_rows
    scanning = rows[-1] - rows[0] < 2 * (len(rows) - 1)  # it takes more than every other row
    for band, within, part in by_cell(rows, grid.chunk_rows):
        start, stop = int(within[0]) * row_size, (int(within[-1]) + 1) * row_size
        edge = scanning and len(within) < grid.chunk_rows
        put = at[part]
        if entire:
            if len(put) == 1:
                yield Copy(band, start, stop, out[put[0], ...], edge)
            elif isinstance(within, range) and isinstance(put, range) and within.step == put.step == 1:
                yield Copy(band, start, stop, out[put.start : put.stop], edge)
            else:
                yield Copy(band, start, stop, Keyed(out, as_key(put), grid.chunk_shape, as_key(within)), edge)
            continue
        all_rows = isinstance(within, range) and len(within) == grid.chunk_rows and isinstance(put, range)
        for number, source, places in boxes:
            chunk, key = band * grid.band_chunks + number, outer_key((put, *places))
            if all_rows and _fills(source, places, grid) and out[key].flags.c_contiguous:
                yield Copy(chunk, 0, grid.chunk_size, out[key])
            else:
                span = (start, stop) if grid.chunk_rows > 1 else _span(source, grid)
                yield Copy(
                    chunk, *span, Keyed(out, key, grid.chunk_shape, outer_key((within, *source))), edge
                )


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


def _fills(source: Box, places: Box, grid: Grid) -> bool:
    return all(
        isinstance(taken, range) and isinstance(put, range) and taken == range(extent)
        for taken, put, extent in zip(source, places, grid.chunk_shape[1:], strict=True)
    )


def _span(source: Box, grid: Grid) -> tuple[int, int]:
    first = last = 0
    for selection, extent in zip(source, grid.chunk_shape[1:], strict=True):
        ends = (selection[0], selection[-1]) if isinstance(selection, range) else selection
        first, last = first * extent + int(np.min(ends)), last * extent + int(np.max(ends))
    return first, last + 1


def plan_runs(
    grid: Grid, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray, at: np.ndarray
) -> Iterator[Copy]:
    """Copy non-empty runs of consecutive positions to the offsets `at` of flat `out`."""
    begins, counts, runs = grid.split_runs(starts, lengths)
    targets = at[runs] + (begins - starts[runs])
    chunks, offsets = grid.locate(begins)
    order = np.argsort(chunks, kind="stable")
    chunks, offsets, counts, targets = chunks[order], offsets[order], counts[order], targets[order]
    edges = run_edges(chunks)
    firsts = np.minimum.reduceat(offsets, edges[:-1]).tolist()
    lasts = np.maximum.reduceat(offsets + counts, edges[:-1]).tolist()
    groups = zip(chunks[edges[:-1]].tolist(), firsts, lasts, itertools.pairwise(edges.tolist()), strict=True)
    for chunk, start, stop, (a, b) in groups:
        edge = stop - start < grid.chunk_size and len(chunks) > 1 and (a == 0 or b == len(chunks))
        if b - a == 1:
            yield Copy(chunk, start, stop, out[targets[a] : targets[a] + stop - start], edge)
        else:
            yield Copy(chunk, start, stop, Runs(out, targets[a:b], offsets[a:b], counts[a:b]), edge)
