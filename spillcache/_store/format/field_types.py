"""Whether two batches, or two parts, agree on a field's type."""

from spillcache._base.dtypes import STRINGS, TEXT
from spillcache._store.format.record import FieldType, Scope


def describe(kind: FieldType) -> str:
    if kind.scope == Scope.BATCH:
        return f"one {kind.dtype} value per batch"
    if kind.dtype in TEXT:
        return f"one {kind.dtype if kind.dtype in STRINGS else 'list of strings'} per row"
    shape = "" if kind.row_shape is None else f" (rows of shape {kind.row_shape})"
    axes = "" if kind.row_ndim is None else f" with {kind.row_ndim + 1} {'axes' if kind.row_ndim else 'axis'}"
    return f"{kind.dtype or 'rows'}{axes}{shape}{', not per sample' if kind.scope == Scope.OWN else ''}"


def compatible(old: FieldType, new: FieldType) -> bool:
    strings = old.dtype in STRINGS or new.dtype in STRINGS
    if old.row_ndim is None or new.row_ndim is None:  # empty rows suit any rows that can be empty
        return old.scope == new.scope and not strings and 0 not in (old.row_ndim, new.row_ndim)
    same_dtype = old.dtype == new.dtype or (None in (old.dtype, new.dtype) and not strings)
    return same_dtype and (old.scope, old.row_ndim) == (new.scope, new.row_ndim)


def join(old: FieldType, new: FieldType) -> FieldType:
    """The type of a field that has rows of both of two compatible types."""
    optional = old.optional or new.optional
    row_ndim = new.row_ndim if old.row_ndim is None else old.row_ndim
    row_shape = old.row_shape if old.row_shape == new.row_shape and not optional else None
    stacked = old.stacked and new.stacked
    deciding = [kind for kind in (old, new) if kind.row_ndim is not None] or [old, new]
    dtype = deciding[0].dtype or deciding[-1].dtype
    return FieldType(old.keys, old.scope, dtype, row_ndim, row_shape, optional, stacked)
