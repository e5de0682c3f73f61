"""How a field's rows are laid out in columns."""

from collections.abc import Iterable

import numpy as np

from spillcache._base.selections import Shape
from spillcache._columns.column import Column
from spillcache._format import dtypes
from spillcache._format.record import DENSE, ENDS, OFFSETS, OWN, SAMPLE, SHAPES, VALUES, FieldType
from spillcache._part.schema import Batch, Leaf, Tally

Columns = dict[str, Column]  # by role

_STEP_ROWS = 1 << 16


def columns_needed(kind: FieldType) -> dict[str, tuple[str, Shape]]:
    """The dtype and row shape of each column that takes new rows of this type, by role."""
    needed: dict[str, tuple[str, Shape]] = {ENDS: ("int64", ())} if kind.scope == OWN else {}
    if kind.dtype and kind.row_shape is not None:
        needed[DENSE] = (kind.dtype, kind.row_shape)
    elif kind.row_ndim is not None:
        needed |= {OFFSETS: ("int64", ()), SHAPES: ("int64", (kind.shape_width,))}
        if kind.dtype:
            needed[VALUES] = ("uint8" if kind.dtype in dtypes.TEXT else kind.dtype, ())
    return needed


def catch_up(kind: FieldType, columns: Columns, before: Tally, *, blank: bool) -> None:
    """Fill new columns for the batches that came before them.

    Their rows were missing, or, if the field is `blank`, were all empty lists.
    """
    if ENDS in columns and not columns[ENDS].rows:
        columns[ENDS].append(np.broadcast_to(np.int64(0), before.num_batches))
    if OFFSETS in columns and not columns[OFFSETS].rows:
        columns[OFFSETS].append(np.zeros(1, np.int64))
        if kind.scope != OWN:
            rows = (before.num_samples if kind.scope == SAMPLE else before.num_batches) - _rows(columns)
            shape = (rows, kind.shape_width)
            columns[SHAPES].append(np.broadcast_to(np.int64(0 if blank else -1), shape))
            columns[OFFSETS].append(np.broadcast_to(np.int64(0), rows))


def append(kind: FieldType, columns: Columns, leaf: Leaf, batch: Batch) -> None:
    if kind.row_shape is not None:
        _append_pieces(columns[DENSE], leaf.pieces, leaf.rows)
    elif SHAPES in columns and leaf.rows:
        _append_ragged(columns, leaf, kind.shape_width)
    if kind.scope == OWN:
        columns[ENDS].append(np.full(len(batch.ends), _rows(columns)) if leaf.ends is None else leaf.ends)


def _append_ragged(columns: Columns, leaf: Leaf, width: int) -> None:
    values = columns.get(VALUES)
    start = end = values.rows if values else 0
    shape = (0,) * width if leaf.type.row_shape is None else leaf.type.row_shape or (1,)
    groups = leaf.shapes or [np.broadcast_to(np.array(shape, np.int64), (leaf.rows, width))]
    for group in groups:
        for at in range(0, len(group), _STEP_ROWS):
            shapes = group[at : at + _STEP_ROWS]
            offsets = end + np.cumsum(row_sizes(shapes))
            columns[SHAPES].append(shapes)
            columns[OFFSETS].append(offsets)
            end = int(offsets[-1])
    if values:
        _append_pieces(values, leaf.pieces, end - start)


def row_sizes(shapes: np.ndarray) -> np.ndarray:
    """The number of elements in each row."""
    sizes: np.ndarray = np.maximum(shapes, 0).prod(axis=1)
    return sizes


def _append_pieces(column: Column, pieces: Iterable[np.ndarray], rows: int) -> None:
    size = 0
    for piece in pieces:
        column.extend(piece)
        size += piece.size
    if size != rows * column.grid.row_size:
        raise RuntimeError("a value of the batch changed size while it was being appended")
    column.rows += rows


def _rows(columns: Columns) -> int:
    return sum(columns[role].rows for role in (DENSE, SHAPES) if role in columns)
