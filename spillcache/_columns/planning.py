"""Pure functions that turn a read into copies out of single chunks."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from spillcache._base.selections import (
    Index,
    Selection,
    ascending,
    by_cell,
    expand_runs,
    outer_key,
    run_edges,
)
from spillcache._format.grid import Grid

# A gather by index costs about as much for this many elements as one more slice copy does.
_SHORT_RUN = 128


class Copy(NamedTuple):
    chunk: int
    start: int  # it needs only the chunk's elements from `start` to `stop`
    stop: int
    run: Callable[[np.ndarray], None]  # given the flat chunk
    whole: np.ndarray | None = None  # memory that the chunk can be decoded straight into, instead of `run`
    edge: bool = False  # the next read of a scan will probably want the rest of this chunk


def plan_index(grid: Grid, rows: Selection, inner: Index, out: np.ndarray, at: Selection) -> Iterator[Copy]:
    """Copy ascending `rows`, and `inner` within each, to the rows `at` of `out`."""
    boxes = _boxes(grid, inner) if grid.band_chunks > 1 else [(0, inner, tuple(map(range, map(len, inner))))]
    entire = grid.band_chunks == 1 and all(
        isinstance(selection, range) and selection == range(length)
        for selection, length in zip(inner, grid.row_shape, strict=True)
    )
    row_size = grid.chunk_size // grid.chunk_rows
    scanning = len(rows) > 1 and rows[-1] - rows[0] < 2 * len(rows)
    for band, within, part in by_cell(rows, grid.chunk_rows):
        target = at[part]
        start, stop = int(within[0]) * row_size, (int(within[-1]) + 1) * row_size
        edge = scanning and stop - start < grid.chunk_size and (part.start == 0 or part.stop == len(rows))
        all_rows = isinstance(within, range) and len(within) == grid.chunk_rows
        for number, source, places in boxes:
            whole = None
            if all_rows and isinstance(target, range) and (entire or _fills(source, places, grid)):
                whole = out[outer_key((target, *places))]
                whole = whole if whole.flags.c_contiguous else None
            keys = ((within,), (target,)) if entire else ((within, *source), (target, *places))
            span = (start, stop) if grid.chunk_rows > 1 or entire else _span(source, grid)
            run = _copier(out, outer_key(keys[1]), grid, outer_key(keys[0]))
            yield Copy(band * grid.band_chunks + number, *span, run, whole, edge)


def _boxes(grid: Grid, inner: Index) -> list[tuple[int, Index, Index]]:
    """For each chunk of a band that `inner` touches: its number, what to take, and where to put it."""
    axes = []
    for selection, extent in zip(inner, grid.chunk_shape[1:], strict=True):
        wanted, places = ascending(selection)
        axes.append([(cell, within, places[part]) for cell, within, part in by_cell(wanted, extent)])
    boxes: list[tuple[int, Index, Index]] = []
    for cells in itertools.product(*axes):
        number = 0
        for (cell, _, _), count in zip(cells, grid.band_shape, strict=True):
            number = number * count + cell
        boxes.append((number, tuple(take for _, take, _ in cells), tuple(put for _, _, put in cells)))
    return boxes


def _fills(source: Index, places: Index, grid: Grid) -> bool:
    return all(
        isinstance(taken, range) and isinstance(put, range) and taken == range(extent)
        for taken, put, extent in zip(source, places, grid.chunk_shape[1:], strict=True)
    )


def _span(source: Index, grid: Grid) -> tuple[int, int]:
    first = last = 0
    for selection, extent in zip(source, grid.chunk_shape[1:], strict=True):
        ends = (selection[0], selection[-1]) if isinstance(selection, range) else selection
        first, last = first * extent + int(np.min(ends)), last * extent + int(np.max(ends))
    return first, last + 1


def _copier(out: np.ndarray, put: Any, grid: Grid, take: Any) -> Callable[[np.ndarray], None]:
    def run(chunk: np.ndarray) -> None:
        out[put] = chunk.reshape(grid.chunk_shape)[take]

    return run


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
        partial = stop - start < grid.chunk_size
        whole = None if partial or b - a > 1 else out[targets[a] : targets[a] + stop]
        edge = partial and len(chunks) > 1 and (a == 0 or b == len(chunks))
        yield Copy(chunk, start, stop, _run_copier(out, targets[a:b], offsets[a:b], counts[a:b]), whole, edge)


def _run_copier(
    out: np.ndarray, targets: np.ndarray, offsets: np.ndarray, counts: np.ndarray
) -> Callable[[np.ndarray], None]:
    def run(chunk: np.ndarray) -> None:
        if len(counts) > 32 and counts.mean() < _SHORT_RUN:
            out[expand_runs(targets, counts)] = chunk[expand_runs(offsets, counts)]
        else:
            for put, take, count in zip(targets.tolist(), offsets.tolist(), counts.tolist(), strict=True):
                out[put : put + count] = chunk[take : take + count]

    return run
