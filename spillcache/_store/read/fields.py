"""Reading one field's rows, in stored order.

A field is a run of segments: one for each part, or two where the field turned ragged. The elements of all
its segments form one flat sequence, in which a row is a start and a shape.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from spillcache._base import dtypes
from spillcache._base.ragged import RaggedBlock, row_sizes
from spillcache._base.selections import (
    Box,
    Selection,
    Shape,
    as_array,
    as_key,
    by_part,
    compact,
    compose,
    edges_of,
    everything,
)
from spillcache._store.columns.reader import ColumnReader, ReadContext, Task
from spillcache._store.format.parsing import MAX_COUNT
from spillcache._store.format.record import FieldType, Role


class Segment(NamedTuple):
    rows: int
    values: ColumnReader | None = None  # the dense column, if there are no shapes
    offsets: ColumnReader | None = None
    shapes: ColumnReader | None = None
    fill: int = 0  # the shape of every row if there is no column: 0 for empty lists, -1 for missing

    @property
    def size(self) -> int:
        return self.values.rows * self.values.grid.row_size if self.values else 0

    def locate(self, rows: Selection) -> tuple[np.ndarray | int, np.ndarray | Shape | int]:
        if self.offsets and self.shapes:
            starts, shapes = self.offsets.take(rows), self.shapes.take(rows)
            # The floats cannot overflow, so the exact sizes are safe to work out once they have passed.
            if (
                (starts < 0).any()
                or np.maximum(shapes, 1).prod(axis=1, dtype=np.float64).max() > MAX_COUNT
                or ((shapes < 0) != (shapes[:, :1] == -1)).any()
                or (row_sizes(shapes) > self.size - starts).any()
            ):
                raise self.shapes.files.implausible()
            return starts, shapes
        if self.values:
            return as_array(rows) * self.values.grid.row_size, self.values.grid.row_shape or (1,)
        return 0, self.fill


def segments_of(readers: dict[Role, ColumnReader] | None, rows: int) -> list[Segment]:
    """One part's segments of a field. `readers` is `None` if it lacks the field, for its `rows` rows."""
    if not readers or not {Role.DENSE, Role.SHAPES} & set(readers):
        return [Segment(rows, fill=-1 if readers is None else 0)]
    segments = [Segment(readers[Role.DENSE].rows, readers[Role.DENSE])] if Role.DENSE in readers else []
    if Role.SHAPES in readers:
        segments.append(
            Segment(
                readers[Role.SHAPES].rows,
                readers.get(Role.VALUES),
                readers[Role.OFFSETS],
                readers[Role.SHAPES],
            )
        )
    return segments


class FieldReader:
    """One field over all parts. Its rows are numbered in stored order, repeats included.

    A result has `stored_dtype`, or a wider dtype that holds each value: float32 for a narrow float.
    """

    def __init__(
        self, path: str, kind: FieldType, parts: Sequence[Sequence[Segment]], context: ReadContext
    ) -> None:
        self.path = path
        self.type = kind
        self.context = context
        self.part_edges = [0, *itertools.accumulate(sum(s.rows for s in part) for part in parts)]
        self.rows = self.part_edges[-1]
        segments = [segment for part in parts for segment in part]
        self._segments = [segment for segment in segments if segment.rows]
        self._edges = [0, *itertools.accumulate(segment.rows for segment in self._segments), self.rows + 1]
        self.lacking: Callable[[], Exception] = IndexError  # for the row past the last, which stands for none
        self._flat_edges = edges_of([segment.size for segment in self._segments])
        self.size = int(self._flat_edges[-1])
        self.dtype_name = kind.dtype or "float64"  # as NumPy has it for an empty list
        self.stored_dtype = dtypes.stored(self.dtype_name)
        self.columns = [r for s in segments for r in (s.values, s.offsets, s.shapes) if r]
        self._largest_chunk_nbytes = max((reader.grid.chunk_nbytes for reader in self.columns), default=0)
        # A part with no rows has no say in the shape, unless no part has any.
        deciding = self._segments or [segment for segment in segments if segment.values][:1]
        grids = [s.values.grid if s.values and not s.shapes else None for s in deciding]
        shapes = {grid.row_shape if grid else None for grid in grids}
        self.row_shape = shapes.pop() if len(shapes) == 1 and not kind.optional else None
        self.row_nbytes = self.size * self.stored_dtype.itemsize / max(self.rows, 1)  # on average
        grid = next((segment.values.grid for segment in reversed(deciding) if segment.values), None)
        self.chunk_nbytes = grid.chunk_nbytes if grid else 1
        self.chunk_rows = max(1, int(self.chunk_nbytes / max(self.row_nbytes, 1)))
        if grid and self.row_shape is not None:
            self.chunk_rows = grid.chunk_rows

    def read_dense(self, rows: Selection, inner: Box, out: np.ndarray, at: Selection) -> None:
        """Copy ascending `rows`, and `inner` within each, to the rows `at` of `out`."""
        tasks = [
            self._values(number).begin(local, inner, out, compact(compose(at, places)))
            for number, local, places in by_part(rows, self._edges)
        ]
        self.context.run(itertools.chain.from_iterable(tasks), self._largest_chunk_nbytes)

    def read_run(self, first: int, out: np.ndarray) -> None:
        """Fill contiguous `out` with whole rows from `first` on."""
        number = bisect.bisect_right(self._edges, first) - 1
        if first + len(out) <= self._edges[number + 1]:
            self._values(number).read_run(first - self._edges[number], out)
        else:
            self.read_dense(range(first, first + len(out)), everything(out.shape[1:]), out, range(len(out)))

    def dense_row(self, row: int, dtype: np.dtype | None = None) -> np.ndarray:
        number = bisect.bisect_right(self._edges, row) - 1
        column = self._values(number)
        out = np.empty(column.grid.row_shape, self.stored_dtype if dtype is None else dtype)
        column.read_row(row - self._edges[number], out)
        return out

    def locate(self, rows: Selection) -> tuple[np.ndarray, np.ndarray]:
        """Where each row starts in the flat sequence, and its shape: -1s if it is missing."""
        starts = np.empty(len(rows), np.int64)
        shapes = np.empty((len(rows), self.type.shape_width), np.int64)
        for number, local, places in by_part(rows, self._edges):
            at = as_key(places)
            starts[at], shapes[at] = self._segment(number).locate(local)
            starts[at] += self._flat_edges[number]
        if (self.type.row_ndim == 0 and (abs(shapes) != 1).any()) or (
            not self.type.optional and (shapes < 0).any()
        ):
            raise self.implausible()
        return starts, shapes

    def implausible(self) -> Exception:
        return self.columns[-1].files.implausible()

    def block(self, rows: Selection, dtype: np.dtype | None = None) -> RaggedBlock:
        """These rows of a ragged field."""
        starts, shapes = self.locate(rows)
        sizes = row_sizes(shapes)
        return RaggedBlock(self.take_runs(starts, sizes, dtype), edges_of(sizes), shapes)

    def take_runs(self, starts: np.ndarray, lengths: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
        """These runs of the flat sequence, each within one segment, end to end."""
        out = np.empty(lengths.sum(), self.stored_dtype if dtype is None else dtype)
        if not len(out):
            return out
        if not lengths.all():
            starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        numbers = np.searchsorted(self._flat_edges, starts, side="right") - 1
        fresh = (starts[1:] != starts[:-1] + lengths[:-1]) | (numbers[1:] != numbers[:-1])
        heads = np.flatnonzero(np.concatenate([[True], fresh]))
        starts, numbers, lengths = starts[heads], numbers[heads], np.add.reduceat(lengths, heads)
        at = edges_of(lengths)[:-1]

        def begin(number: int) -> Iterable[Task]:
            own = numbers == number
            return self._values(number).begin_runs(
                starts[own] - self._flat_edges[number], lengths[own], out, at[own]
            )

        tasks = [begin(number) for number in np.flatnonzero(np.bincount(numbers)).tolist()]
        self.context.run(itertools.chain.from_iterable(tasks), self._largest_chunk_nbytes)
        return out

    def _segment(self, number: int) -> Segment:
        if number == len(self._segments):
            raise self.lacking()
        return self._segments[number]

    def _values(self, segment: int) -> ColumnReader:
        column = self._segment(segment).values
        assert column
        return column
