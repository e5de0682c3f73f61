"""How a field's rows are laid out in columns."""

from collections.abc import Iterable

import numpy as np

from spillcache._base import dtypes
from spillcache._base.ragged import row_sizes
from spillcache._base.selections import Shape, cuts
from spillcache._store.columns.writer import ColumnWriter
from spillcache._store.format.record import FieldType, Role, Scope
from spillcache._store.write.schema import Leaf, Tally

Columns = dict[Role, ColumnWriter]


def columns_needed(kind: FieldType) -> dict[Role, tuple[str, Shape]]:
    """The dtype and row shape of each column that takes new rows of this type, by role."""
    needed: dict[Role, tuple[str, Shape]] = {Role.ENDS: ("int64", ())} if kind.scope == Scope.OWN else {}
    if kind.dtype and kind.row_shape is not None:
        needed[Role.DENSE] = (kind.dtype, kind.row_shape)
    elif kind.row_ndim is not None:
        needed |= {Role.OFFSETS: ("int64", ()), Role.SHAPES: ("int64", (kind.shape_width,))}
        if kind.dtype:
            needed[Role.VALUES] = ("uint8" if kind.dtype in dtypes.TEXT else kind.dtype, ())
    return needed


def catch_up(kind: FieldType, columns: Columns, before: Tally, *, blank: bool) -> None:
    """Fill new columns for the batches that came before them.

    Their rows were missing, or, if the field is `blank`, were all empty lists.
    """
    if Role.ENDS in columns and not columns[Role.ENDS].rows:
        columns[Role.ENDS].append(np.broadcast_to(np.int64(0), before.num_batches))
    if Role.OFFSETS in columns and not columns[Role.OFFSETS].rows:
        columns[Role.OFFSETS].append(np.zeros(1, np.int64))
        if kind.scope != Scope.OWN:
            rows = (before.num_samples if kind.scope == Scope.SAMPLE else before.num_batches) - row_count(
                columns
            )
            shape = (rows, kind.shape_width)
            columns[Role.SHAPES].append(np.broadcast_to(np.int64(0 if blank else -1), shape))
            columns[Role.OFFSETS].append(np.broadcast_to(np.int64(0), rows))


def append(kind: FieldType, columns: Columns, leaf: Leaf) -> None:
    for window in leaf.windows or (leaf,):
        if kind.row_shape is not None:
            _append_pieces(columns[Role.DENSE], window.pieces, window.rows)
        elif Role.SHAPES in columns and window.rows:
            _append_ragged(columns, window, kind.shape_width)
    if leaf.check:
        leaf.check()


def _append_ragged(columns: Columns, leaf: Leaf, width: int) -> None:
    values = columns.get(Role.VALUES)
    start = end = values.rows if values else 0
    shape = (0,) * width if leaf.type.row_shape is None else leaf.type.row_shape or (1,)
    groups = leaf.shapes or [np.broadcast_to(np.array(shape, np.int64), (leaf.rows, width))]
    for group in groups:
        for shapes in cuts(group):
            offsets = end + np.cumsum(row_sizes(shapes))
            columns[Role.SHAPES].append(shapes)
            columns[Role.OFFSETS].append(offsets)
            end = int(offsets[-1])
    if values:
        _append_pieces(values, leaf.pieces, end - start)


def _append_pieces(column: ColumnWriter, pieces: Iterable[np.ndarray], rows: int) -> None:
    size = 0
    for piece in pieces:
        column.extend(piece)
        size += piece.size
    if size != rows * column.grid.row_size:
        raise RuntimeError("a value of the batch changed size while it was being appended")
    column.rows += rows


def row_count(columns: Columns) -> int:
    return sum(columns[role].rows for role in (Role.DENSE, Role.SHAPES) if role in columns)
