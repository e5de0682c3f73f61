"""Whether two batches, or two parts, agree on a field's type."""

from spillcache._format.dtypes import TEXT
from spillcache._format.record import FieldType, Scope


def describe(kind: FieldType) -> str:
    if kind.scope == Scope.BATCH:
        return f"one {kind.dtype} value per batch"
    if kind.dtype in TEXT:
        return f"one {kind.dtype} per row"
    shape = "" if kind.row_shape is None else f" (rows of shape {kind.row_shape})"
    axes = "" if kind.row_ndim is None else f" with {kind.row_ndim + 1} {'axes' if kind.row_ndim else 'axis'}"
    return f"{kind.dtype or 'rows'}{axes}{shape}{', not per sample' if kind.scope == Scope.OWN else ''}"


def compatible(old: FieldType, new: FieldType) -> bool:
    if old.row_ndim is None or new.row_ndim is None:  # rows of empty lists suit any rows of numbers
        return old.scope == new.scope and not any(k.row_ndim == 0 or k.dtype in TEXT for k in (old, new))
    same_dtype = old.dtype == new.dtype or None in (old.dtype, new.dtype)
    return same_dtype and (old.scope, old.row_ndim) == (new.scope, new.row_ndim)


def join(old: FieldType, new: FieldType) -> FieldType:
    """The type of a field that has rows of both of two compatible types."""
    optional = old.optional or new.optional
    row_ndim = new.row_ndim if old.row_ndim is None else old.row_ndim
    row_shape = old.row_shape if old.row_shape == new.row_shape and not optional else None
    stacked = old.stacked and new.stacked
    return FieldType(old.keys, old.scope, old.dtype or new.dtype, row_ndim, row_shape, optional, stacked)
