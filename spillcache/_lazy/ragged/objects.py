"""Ragged sources made of rows that come as Python objects: a list, or the results of a caller's function."""

import copy
import threading
from collections.abc import Iterable, Sequence

import numpy as np

from spillcache._base import checks, dtypes, threads
from spillcache._base.budget import Budget
from spillcache._base.scratch import Scratch
from spillcache._base.selections import (
    Box,
    Selection,
    as_array,
    as_key,
    by_part,
    compact,
    cuts,
    edges_of,
    everything,
)
from spillcache._lazy.graph.source import Request, Source
from spillcache._lazy.nodes.constants import Constant, plain, snapshot
from spillcache._lazy.passes.tiling import Tiling
from spillcache._lazy.ragged.rows import Forwarded, Listed, TakenRows
from spillcache._lazy.ragged.source import Ragged

_PAGE_SIZE = 1 << 16  # values that are read from the scratch file together


def from_rows(value: object, budget: Budget) -> Source:
    """A copy of an array or a list. A list may hold strings, rows of differing shapes and `None`."""
    if not isinstance(value, list | tuple | range):
        values = plain(value)
        if not values.ndim:
            raise TypeError(f"expected an array or a list with a row for each sample, got {value!r:.100}")
        if not dtypes.is_text(values.dtype):
            return Constant(snapshot(values, budget), budget)
        return from_rows(values.tolist(), budget)
    if any(map(_is_text, value)):
        if kinds := {type(row).__name__ for row in value if not (row is None or _is_text(row) or row == [])}:
            raise TypeError(f"expected strings in every row, as in the others, got {checks.listed(kinds)}")
        return Constant(np.fromiter(map(copy.copy, value), object, len(value)), budget)
    found = [None if row is None else plain(row) for row in value]
    shapes = {None if row is None else row.shape for row in found}
    ragged = None in shapes or len(shapes) > 1
    source = _from_arrays(found, budget) if ragged else Constant(np.array(found), budget)
    if (dtype := source.row_dtype).kind in "fc" and (rounded := _rounded(value)):
        raise ValueError(
            f"together these numbers make {dtype}, which would round {rounded}. "
            "Give them a dtype, as in np.array(values, np.uint64)."
        )
    return source


def _rounded(value: object) -> int:
    """The first integer in nested lists that a float64 cannot hold, or 0."""
    if isinstance(value, list | tuple):
        return next(filter(None, map(_rounded, value)), 0)
    return int(value) if isinstance(value, int | np.integer) and float(value) != int(value) else 0


def _is_text(row: object) -> bool:
    return isinstance(row, str | bytes) or (
        isinstance(row, list) and any(isinstance(each, str) for each in row)
    )


def _from_arrays(rows: Sequence[np.ndarray | None], budget: Budget) -> Ragged:
    present = [row for row in rows if row is not None]
    telling = [row for row in present if row.size] or present
    if len(counts := {row.ndim for row in telling}) > 1:
        raise ValueError(f"all rows must have the same number of axes, got {sorted(counts)}")
    row_ndim = counts.pop() if counts else 1
    values = np.concatenate([row.reshape(-1) for row in telling] or [np.empty(0)])
    return Listed(Constant(values, budget), shapes_of(rows, row_ndim), row_ndim)


class FromObjects(Forwarded):
    """The rows of a source of objects, whose shapes are unknown until they are computed.

    Plain reading goes straight to that source. Anything that needs the shapes computes all rows once, into a
    scratch file, which goes when this source does.
    """

    optional = True

    def __init__(self, objects: Source, row_dtype: np.dtype, row_ndim: int) -> None:
        self.shape, self.row_dtype, self.row_ndim = objects.shape, row_dtype, row_ndim
        self._objects, self._lock = objects, threading.Lock()
        self._kept: Ragged | None = None
        self._derive([objects], [])
        self.origin = objects.origin

    @property
    def loadable(self) -> Source:
        return self._kept.loadable if self._kept else self._objects

    def operands(self, rows: Selection) -> Sequence[Request]:
        with self._lock:
            self._kept = self._kept or threads.helped(self._keep)
        return [Request(self._kept, (rows,))]

    def _keep(self) -> Ragged:
        scratch, sizes = Scratch[np.ndarray](), list[int]()
        shapes = [np.empty((0, max(self.row_ndim, 1)), np.int64)]
        visited = [np.empty(0, np.int64)]

        def packed(tile: Box, rows: np.ndarray) -> tuple[Selection, np.ndarray, np.ndarray]:
            flat = [np.empty(0, self.row_dtype), *(np.ravel(row) for row in rows if row is not None)]
            return tile[0], shapes_of(rows, self.row_ndim), np.concatenate(flat)

        tiles = Tiling([self._objects], everything(self.shape)).map(packed) if self.shape[0] else ()
        for rows, found, values in tiles:
            for page in cuts(values, _PAGE_SIZE):
                scratch.add(page, len(sizes))
                sizes.append(len(page))
            shapes.append(found)
            visited.append(as_array(rows))
        pages = _Pages(scratch, edges_of(sizes).tolist(), self.row_dtype, self.budget)
        kept = Listed(pages, np.concatenate(shapes), self.row_ndim)
        return TakenRows(kept, compact(np.argsort(np.concatenate(visited))))


class _Pages(Source):
    """Values that lie in a scratch file, in numbered pages between these `edges`."""

    def __init__(
        self, scratch: Scratch[np.ndarray], edges: list[int], dtype: np.dtype, budget: Budget
    ) -> None:
        self._scratch, self._edges = scratch, edges
        self.shape, self.dtype, self.budget = (edges[-1],), dtype, budget

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        out = np.empty(len(box[0]), self.dtype)
        for number, own, places in by_part(box[0], self._edges):
            out[as_key(places)] = next(self._scratch.read(number))[as_key(own)]
        return out


def shapes_of(rows: Iterable[np.ndarray | None], row_ndim: int) -> np.ndarray:
    width = max(row_ndim, 1)
    missing, shapeless = (-1,) * width, (0,) * width
    shapes = [missing if r is None else r.shape or (1,) if r.ndim == row_ndim else shapeless for r in rows]
    return np.array(shapes, np.int64).reshape(-1, width)
