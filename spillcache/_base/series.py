"""Tables and columns of pandas, Arrow and polars, whose `__array__` would round or box their values."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from spillcache._base.errors import UnsuitableError
from spillcache._base.extras import require
from spillcache._base.selections import edges_of

if TYPE_CHECKING:
    import pandas
    import pyarrow

Series: TypeAlias = "pandas.Series | pyarrow.Array | pyarrow.ChunkedArray"  # or polars'

# Asking a class for what it lacks builds an exception, which is slow.
_defines: Callable[[type, str], bool] = functools.lru_cache(256)(hasattr)


class Uneven(NamedTuple):
    """Rows of numbers that differ in shape, or may be missing. `shapes` is as in a `RaggedBlock`."""

    values: np.ndarray
    shapes: np.ndarray
    row_ndim: int


def is_column(value: object) -> bool:
    return _defines(type(value), "isna") or _defines(type(value), "is_null")


def is_blank(column: Series) -> bool:
    """Whether a column has no rows, and no type but `object` to say what later rows will be."""
    return not len(column) and getattr(read(column), "dtype", None) == np.dtype(object)


def columns_of(table: Any) -> dict[Hashable, Series] | None:
    """A table's columns by name. `None` for anything else."""
    if not (_defines(type(table), "columns") and _defines(type(table), "__array__")):
        return None
    names = list(getattr(table, "column_names", table.columns))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UnsuitableError("columns with distinct names", f"two named {repeated[0]!r}", "Rename one")
    return {name: table[name] for name in names}


def read(column: Series) -> np.ndarray | Uneven:
    """A column's values, exactly. Text is objects, with `None` for a null. A null float is NaN."""
    try:
        return _values(column)
    except (UnsuitableError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own
        raise UnsuitableError("an array", f"a column that does not convert ({error})") from error


def _values(column: Series) -> np.ndarray | Uneven:
    of_pandas = _defines(type(column), "isna")
    if (nested := _nested(column)) is not None:
        return _of_arrow(nested)
    missing = np.asarray(column.isna() if of_pandas else column.is_null())
    if missing.ndim != 1 or not missing.any():
        missing, present = np.zeros(len(column), bool), np.asarray(column)
    else:
        present = np.asarray(column[~missing] if of_pandas else column.filter(~missing))
    if present.dtype == object and len(present) and isinstance(present[0], np.ndarray):
        return _of_cells(present, missing)
    if not missing.any():
        return present
    return _with_gaps(present, missing)


def _with_gaps(present: np.ndarray, missing: np.ndarray) -> np.ndarray | Uneven:
    if present.dtype.kind in "biu":
        return Uneven(present, np.where(missing, -1, 1)[:, None], 0)
    floats = present.dtype.kind in "fc"
    rows = np.full(len(missing), np.nan if floats else None, present.dtype if floats else object)
    rows[~missing] = present
    return rows


def _of_cells(cells: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """pandas keeps a vector as an ndarray in each cell, and a matrix as an ndarray of those."""
    rows = np.fromiter(map(_unboxed, cells), object, len(cells))
    kinds = {(row.shape, row.dtype) if isinstance(row, np.ndarray) else None for row in rows}
    if len(kinds) == 1 and None not in kinds and not missing.any():
        return np.stack(list(rows))
    found = np.full(len(missing), None, object)
    found[~missing] = rows
    return found


def _unboxed(cell: object) -> object:
    if not isinstance(cell, np.ndarray) or cell.dtype != object:
        return cell
    inner = list(map(_unboxed, cell))
    rows = [each for each in inner if isinstance(each, np.ndarray)]
    return np.stack(rows) if len(rows) == len(inner) and len({row.shape for row in rows}) == 1 else inner


def _nested(column: Series) -> "pyarrow.Array | None":
    """A column of lists or structs as one Arrow array. `None` for any other column."""
    dtype = getattr(column, "dtype", None)
    if hasattr(dtype, "is_nested") and dtype.is_nested():  # type: ignore[union-attr]
        require("pyarrow", "arrow")
        column = column.to_arrow()
    if not (pa := sys.modules.get("pyarrow")):
        return None
    column = pa.array(column) if hasattr(dtype, "pyarrow_dtype") else column
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        return None
    if not pa.types.is_nested(getattr(column.type, "storage_type", column.type)):
        return None
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _of_arrow(column: "pyarrow.Array") -> np.ndarray | Uneven:
    pa, missing = sys.modules["pyarrow"], np.asarray(column.is_null())
    if isinstance(column, pa.FixedShapeTensorArray):
        if missing.any():
            raise UnsuitableError("a tensor in every row", "nulls", "Fill them in")
        return np.asarray(column.to_numpy_ndarray())
    if isinstance(column, pa.ExtensionArray):
        return read(column.storage)
    inner, axes, fixed = column.drop_null(), [], not missing.any()
    counts = np.ones(len(inner), np.int64)  # of each row's lists at this depth
    while hasattr(inner.type, "value_type") and not pa.types.is_dictionary(inner.type):
        if inner.null_count:
            raise UnsuitableError("nulls only for whole rows", "one inside a row", "Fill them in")
        size = getattr(inner.type, "list_size", None)
        lengths = np.asarray(inner.value_lengths(), np.int64)
        axis = np.where(counts > 0, np.append(lengths, 0)[edges_of(counts)[:-1]], size or 0)
        if (np.repeat(axis, counts) != lengths).any():
            raise UnsuitableError(
                "each row to be a rectangular array", "lists of several lengths", "Pad them"
            )
        axes.append((axis, size))
        inner, counts, fixed = inner.flatten(), counts * axis, fixed and size is not None
    values = _innermost(inner)
    if values.dtype == object:
        return np.fromiter(column.to_pylist(), object, len(column))
    if not axes:
        return _with_gaps(values, missing) if missing.any() else values
    if fixed:
        return values.reshape(len(column), *(size for _, size in axes))
    shapes = np.full((len(column), len(axes)), -1, np.int64)
    shapes[~missing] = np.stack([axis for axis, _ in axes], axis=1)
    return Uneven(values, shapes, len(axes))


def _innermost(array: "pyarrow.Array") -> np.ndarray:
    if not sys.modules["pyarrow"].types.is_nested(array.type):
        if isinstance(values := read(array), Uneven):
            raise UnsuitableError("integers that stay exact", "a null inside a row", "Fill them in")
        return values
    if [array.type.field(at).name for at in range(array.type.num_fields)] != ["real", "imag"]:
        raise UnsuitableError("a column that converts exactly", f"a column of {array.type}", "Unnest it")
    real, imag = map(np.asarray, array.flatten())
    values = real.astype(np.result_type(real, np.complex64))
    values.imag = imag
    return values
