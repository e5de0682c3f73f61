"""Rectangular sources over a ragged field: one row, the rows padded, and the rows joined."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from spillcache._base.selections import (
    Box,
    Selection,
    Shape,
    as_array,
    ascending,
    between,
    compact,
    edges_of,
    everything,
    expand_runs,
    run_cuts,
    run_edges,
    shape_of,
    shifted,
)
from spillcache._batch.arrays import as_numpy
from spillcache._compute.boxes import RUN_OVERHEAD_NBYTES, box_runs, planning_nbytes, unbroken
from spillcache._compute.source import Locality, Source
from spillcache._format import dtypes
from spillcache._sources.ragged import RaggedSource

_MAX_TABLE_ROWS = 1 << 18


class Copies(NamedTuple):
    starts: np.ndarray  # in the field's flat sequence
    lengths: np.ndarray
    targets: np.ndarray  # in the flat result


class _OverRows(Source):
    direct = True

    def __init__(self, rows: RaggedSource) -> None:
        self.dtype = rows.row_dtype
        self.budget = rows.budget
        self._rows = rows

    def nbytes(self, box: Box, exact: bool) -> float:
        return super().nbytes(box, exact) + planning_nbytes(box)

    def _fill(self, out: np.ndarray, copies: Copies) -> np.ndarray:
        field = self._rows.field
        field.read_runs(
            copies.starts, copies.lengths, out.reshape(-1).view(field.stored_dtype), copies.targets
        )
        return out


class Row(_OverRows):
    def __init__(self, rows: RaggedSource, start: int, shape: Shape) -> None:
        super().__init__(rows)
        self.shape = shape
        self._start = start

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        out = np.empty(shape_of(box), self.dtype)
        zero = np.zeros(1, np.int64)
        return self._fill(
            out, _boxes(zero + self._start, self.shape, box, zero, out.shape, everything(out.shape))
        )


class Padded(_OverRows):
    def __init__(self, rows: RaggedSource, value: Any, side: str) -> None:
        super().__init__(rows)
        self.locality = rows.locality
        self._value = _fill_value(value, self.dtype, rows.field.path)
        self._side = side
        largest = np.zeros(rows.field.type.shape_width, np.int64)
        for _, shapes in rows.shape_pages():
            largest = np.maximum(largest, shapes.max(axis=0))
        self._largest = tuple(largest.tolist())
        self.shape = rows.shape if rows.scalars else (*rows.shape, *self._largest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Padded, (self._rows, self._value, self._side)

    def nbytes(self, box: Box, exact: bool) -> float:
        return super().nbytes(box, exact) + RUN_OVERHEAD_NBYTES * len(box[0])

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        out = np.full(shape_of(box), self._value)
        inner = box[1:] or (range(1),)
        axes, target = list(map(ascending, inner)), shape_of(inner)
        starts, shapes = self._rows.locate(box[0])
        alike = np.lexsort(shapes.T)
        edges = run_edges(np.cumsum(np.diff(shapes[alike], axis=0, prepend=0).any(axis=1)))
        found = []
        for rows in np.split(alike, edges[1:-1]):
            shape = tuple(shapes[rows[0]].tolist())
            take, put = [], []
            for (wanted, places), length, largest in zip(axes, shape, self._largest, strict=True):
                first = largest - length if self._side == "left" else 0
                part = between(wanted, first, first + length)
                take.append(shifted(wanted[part], -first))
                put.append(places[part])
            if all(map(len, take)):
                found.append(
                    _boxes(starts[rows], shape, tuple(take), rows * math.prod(target), target, tuple(put))
                )
        return self._fill(out, Copies(*map(np.concatenate, zip(*found, strict=True)))) if found else out


class JoinedRagged(_OverRows):
    """The rows end to end along their first axis, each entry of which is called a token here."""

    def __init__(self, rows: RaggedSource) -> None:
        super().__init__(rows)
        count = rows.shape[0]
        # Rows in stored order are cheap to look up again, so the table need not grow with their number.
        self._page = -(-count // _MAX_TABLE_ROWS) or 1 if isinstance(rows.order.rows, range) else 1
        self._table = np.zeros(-(-count // self._page) + 1, np.int64)  # each page's first token
        token: Shape | None = None
        largest = np.zeros(rows.field.type.shape_width, np.int64)
        for positions, shapes in rows.shape_pages():
            np.add.at(self._table, as_array(positions) // self._page + 1, np.maximum(shapes[:, 0], 0))
            largest = np.maximum(largest, shapes.max(axis=0))
            token = _common_shape(shapes[shapes[:, 0] > 0, 1:], token, rows.field.path)
        np.cumsum(self._table, out=self._table)
        self.shape = (int(self._table[-1]), *(largest[1:].tolist() if token is None else token))
        self._token_size = math.prod(self.shape[1:])
        self._mean_length = max(self.shape[0], 1) / max(count, 1)
        token_nbytes = self._token_size * self.dtype.itemsize
        self.locality = Locality(token_nbytes, max(1, rows.field.chunk_nbytes // max(token_nbytes, 1)))

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedRagged, (self._rows,)

    def nbytes(self, box: Box, exact: bool) -> float:
        in_runs = unbroken(box[0]) and isinstance(self._rows.order.rows, range)
        lookups = 1 / self._mean_length if in_runs else self._page
        return super().nbytes(box, exact) + RUN_OVERHEAD_NBYTES * len(box[0]) * lookups

    def visit(self, rows: Selection, step: int) -> Iterator[Selection]:
        if (
            isinstance(self._rows.order.rows, range)
            or not isinstance(rows, range)
            or rows != range(self.shape[0])
        ):
            yield from super().visit(rows, step)
            return
        for positions in self._rows.visit(range(self._rows.shape[0]), max(1, int(step / self._mean_length))):
            positions = as_array(positions)
            yield from run_cuts(
                self._table[positions], self._table[positions + 1] - self._table[positions], step
            )

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        out = np.empty(shape_of(box), self.dtype)
        tokens, inner, size = box[0], box[1:], self._token_size
        if not out.size:
            return out
        if unbroken(tokens) and all(map(unbroken, inner)) and shape_of(inner) == self.shape[1:]:
            first, last = np.searchsorted(self._table, (tokens[0], tokens[-1]), side="right") - 1
            starts, begins, ends = self._look_up(np.arange(first, last + 1))
            a, b = (np.clip(edge, tokens[0], tokens[-1] + 1) for edge in (begins, ends))
            return self._fill(
                out, Copies(starts + (a - begins) * size, (b - a) * size, (a - tokens[0]) * size)
            )
        tokens = as_array(tokens)
        starts, begins, ends = self._look_up(
            np.unique(np.searchsorted(self._table, tokens, side="right") - 1)
        )
        rows = np.searchsorted(ends, tokens, side="right")
        sources, targets = (
            starts[rows] + (tokens - begins[rows]) * size,
            np.arange(len(out)) * (out.size // len(out)),
        )
        return self._fill(
            out, _boxes(sources, self.shape[1:], inner, targets, out.shape[1:], everything(out.shape[1:]))
        )

    def _look_up(self, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row of these pages: its start in the flat sequence, its first token, and the next's."""
        pages = pages[self._table[pages + 1] > self._table[pages]]
        counts = np.minimum(self._page, self._rows.shape[0] - pages * self._page)
        starts, shapes = self._rows.locate(compact(expand_runs(pages * self._page, counts)))
        edges = edges_of(np.maximum(shapes[:, 0], 0))
        shift = np.repeat(self._table[pages] - edges[edges_of(counts)[:-1]], counts)
        return starts, edges[:-1] + shift, edges[1:] + shift


def _boxes(
    starts: np.ndarray, shape: Shape, take: Box, targets: np.ndarray, target: Shape, put: Box
) -> Copies:
    """The runs that copy the same box out of each of several arrays of one shape."""
    sources, places, length = box_runs(shape, take, target, put)
    sources, places = np.add.outer(starts, sources).ravel(), np.add.outer(targets, places).ravel()
    return Copies(sources, np.full(len(sources), length), places)


def _fill_value(value: Any, dtype: np.dtype, path: str) -> np.ndarray:
    """`value` as `dtype`. A float field rounds it, and any other must hold it exactly."""
    given = as_numpy(value)
    if (
        not given.ndim
        and given.dtype.name in dtypes.NUMBERS
        and (given.dtype.kind != "c" or dtype.kind == "c")
    ):
        with np.errstate(all="ignore"):
            cast = given.astype(dtype)
        if dtype.kind not in "biu" or cast.item() == given.item():
            return cast
    raise ValueError(f"field {path!r}: padded needs one number that {dtype} can hold, got {value!r:.100}")


def _common_shape(shapes: np.ndarray, known: Shape | None, path: str) -> Shape | None:
    if not len(shapes):
        return known
    known = tuple(shapes[0].tolist()) if known is None else known
    if len(others := shapes[(shapes != known).any(axis=1)]):
        raise ValueError(
            f"field {path!r}: joined needs rows that differ only in their first axis, and the other axes "
            f"have shape {known} in one and {tuple(others[0].tolist())} in another. "
            "Use padded(value), or iterate."
        )
    return known
