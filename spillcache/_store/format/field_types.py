"""Whether two batches, or two parts, agree on a field's type."""

import numpy as np

from spillcache._base.dtypes import STRINGS, TEXT
from spillcache._store.format.record import FieldType, Scope


def describe(kind: FieldType) -> str:
    if kind.scope == Scope.BATCH:
        return f"one {kind.dtype} value per batch"
    if kind.dtype in TEXT:
        return f"one {kind.dtype if kind.dtype in STRINGS else 'list of strings'} per row"
    if kind.packed_topk:
        return f"{kind.dtype} of Field(topk={kind.packed_topk}), with {(kind.row_ndim or 0) + 1} axes"
    shape = "" if kind.row_shape is None else f" (rows of shape {kind.row_shape})"
    axes = "" if kind.row_ndim is None else f" with {kind.row_ndim + 1} {'axes' if kind.row_ndim else 'axis'}"
    return f"{kind.dtype or 'rows'}{axes}{shape}{', not per sample' if kind.scope == Scope.OWN else ''}"


def compatible(old: FieldType, new: FieldType) -> bool:
    strings = old.dtype in STRINGS or new.dtype in STRINGS
    if old.row_ndim is None or new.row_ndim is None:  # empty rows suit any rows that can be empty
        return old.scope == new.scope and not strings and 0 not in (old.row_ndim, new.row_ndim)
    same_dtype = (old.dtype, old.packed_topk) == (new.dtype, new.packed_topk) or (
        None in (old.dtype, new.dtype) and not strings
    )
    return same_dtype and (old.scope, old.row_ndim) == (new.scope, new.row_ndim)


def join(old: FieldType, new: FieldType) -> FieldType:
    """The type of a field that has rows of both of two compatible types."""
    optional = old.optional or new.optional
    row_ndim = new.row_ndim if old.row_ndim is None else old.row_ndim
    row_shape = old.row_shape if old.row_shape == new.row_shape and not optional else None
    stacked = old.stacked and new.stacked
    deciding = [kind for kind in (old, new) if kind.row_ndim is not None] or [old, new]
    first = deciding[0] if deciding[0].dtype else deciding[-1]
    read_dtype = _read_dtype(first, deciding[-1]) if deciding[-1].dtype == first.dtype else first.read_dtype
    return FieldType(
        old.keys,
        old.scope,
        first.dtype,
        row_ndim,
        row_shape,
        optional,
        stacked,
        read_dtype,
        first.packed_topk,
    )


def _read_dtype(old: FieldType, new: FieldType) -> str | None:
    """One that holds the values of both, which are stored alike."""
    if old.read_dtype == new.read_dtype:
        return old.read_dtype
    common = np.promote_types(old.read_as, new.read_as).name
    # No integer type holds both int64 and uint64, but the values all fit the stored one.
    return common if common != "float64" else "uint64" if old.dtype == "uint64" else "int64"
