"""What callers pass beside lazy arrays, as sources."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from spillcache._base import checks
from spillcache._base.budget import Budget
from spillcache._base.tensors import as_numpy
from spillcache._lazy.graph.alignment import Origin, warn_if_misaligned
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.expressions import Constant
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.objects import from_list
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.format import names
from spillcache._store.format.names import Keys
from spillcache._view.fields import tables
from spillcache._view.fields.table import Given, Table


def source_of(value: Any) -> Source | None:
    """That of a lazy array of either kind."""
    source = vars(value).get("_source") if hasattr(value, "__dict__") else None
    return source if isinstance(source, Source) else None


def plain(value: Any) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            "a MaskedArray would lose its mask here. Pass .filled(np.nan), or its .data with where=~mask."
        )
    return as_numpy(value)


def array(value: Any, budget: Budget | None = None) -> Source:
    return source_of(value) or Constant(np.atleast_1d(plain(value)), budget)


def loaded(value: Any) -> Any:
    return np.asarray(value) if source_of(value) else value


def operand(value: Any) -> Any:
    """A source, or a scalar. Python's own stay as they are, so that they do not widen the dtype."""
    if value is None or isinstance(value, int | float | complex | str | bytes | np.generic):
        return value
    return source_of(value) or (Constant(values) if (values := plain(value)).ndim else values)


def key(value: Any, origin: Origin | None = None) -> Any:
    """An index, with its lazy arrays loaded: indexing is the caller's own request, so size never warns.

    A mask of the rows should be of the samples that `origin` has.
    """
    if isinstance(value, tuple):
        return tuple(key(item, None if at else origin) for at, item in enumerate(value))
    source = source_of(value)
    if source and source.dtype == bool:
        warn_if_misaligned([origin, source.origin])
    return tiling.load_all(source) if source and not isinstance(source, Ragged) else value


def rows(value: Any, budget: Budget) -> Source:
    """Anything with a row for each sample. A list may hold strings, rows of differing shapes and `None`."""
    if source := source_of(value):
        return source
    if not isinstance(value, list | tuple | range):
        values = plain(value)
        if not values.ndim:
            raise TypeError(f"expected an array or a list with a row for each sample, got {value!r:.100}")
        if values.dtype.kind not in "OUST":
            return Constant(values, budget)
        value = values.tolist()
    if any(map(_is_text, value)):
        if len(
            kinds := {
                type(row).__name__ for row in value if row is not None and not _is_text(row) and row != []
            }
        ):
            raise TypeError(f"expected strings in every row, as in the others, got {checks.listed(kinds)}")
        return Constant(np.fromiter(value, object, len(value)), budget)
    found = [None if row is None else plain(row) for row in value]
    shapes = {None if row is None else row.shape for row in found}
    source = (
        from_list(found, budget) if None in shapes or len(shapes) > 1 else Constant(np.array(found), budget)
    )
    if (dtype := source.row_dtype).kind in "fc" and (rounded := _rounded(value)):
        raise ValueError(
            f"together these numbers make {dtype}, which would round {rounded}. "
            "Give them a dtype, as in np.array(values, np.uint64)."
        )
    return source


def fields(
    table: Table, values: Mapping[Any, Any], *, within_cache: bool = False, keys: Keys = ()
) -> list[Given]:
    """New fields for a table, checked against it. A name with slashes is a path."""
    if not isinstance(values, Mapping):
        raise TypeError(f"fields must be a dict from names to arrays, got {values!r:.100}")
    found = []
    for name, value in values.items():
        if not isinstance(name, str | int) or name == "":
            raise TypeError(f"a field's name must be a string that is not empty, got {name!r:.100}")
        own = (*keys, *(name.split("/") if isinstance(name, str) else [name]))
        path = names.field_path(own)
        own = table.types[path].keys if path in table.types else own
        if isinstance(value, tuple) and value and all(map(source_of, value)):  # such as what `topk` gives
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            found += fields(table, value, within_cache=within_cache, keys=own)
            continue
        try:
            source = rows(value, table.budget)
        except (TypeError, ValueError) as error:
            raise type(error)(f"field {path!r}: {error}") from None
        found.append(tables.given(table, own, source, within_cache=within_cache))
    return found


def _rounded(value: Any) -> int:
    """The first integer in nested lists that a float64 cannot hold, or 0."""
    if isinstance(value, list | tuple):
        return next(filter(None, map(_rounded, value)), 0)
    return int(value) if isinstance(value, int | np.integer) and float(value) != int(value) else 0


def _is_text(row: Any) -> bool:
    return isinstance(row, str | bytes) or (
        isinstance(row, list) and any(isinstance(each, str) for each in row)
    )
