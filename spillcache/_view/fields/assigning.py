"""What a caller passes to `assign` or `add_fields`, as fields of a table."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from spillcache._base import dtypes, series
from spillcache._base.budget import Budget
from spillcache._base.tensors import is_array, is_chunked
from spillcache._lazy.array import operands
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.chunked import Chunked
from spillcache._lazy.nodes.constants import Constant, plain
from spillcache._lazy.ragged.rows import Listed
from spillcache._store.format import tree
from spillcache._store.format.tree import Keys
from spillcache._view.fields.table import Given, Table
from spillcache._view.fields.tables import with_origin
from spillcache._view.fields.types import as_field


def fields(
    table: Table,
    values: Mapping[Any, object],
    check: Callable[[Table, Given], Given] | None = None,
    keys: Keys = (),
) -> list[Given]:
    """New fields for a table, checked against it. A name with slashes is a path.

    Whoever brings their own `check` is about to store them, so arrays are not copied.
    """
    if not isinstance(values, Mapping):
        raise TypeError(f"fields must be a dict from names to arrays, got {values!r:.100}")
    found = []
    for name, value in values.items():
        if not isinstance(name, str | int) or name == "":
            raise TypeError(f"a field's name must be a string that is not empty, got {name!r:.100}")
        own = (*keys, *(name.split("/") if isinstance(name, str) else [name]))
        path = tree.field_path(own)
        own = table.types[path].keys if path in table.types else own
        if isinstance(value, tuple) and value and all(map(operands.source_of, value)):  # as `topk` gives
            value = dict(enumerate(value))
        if (members := value if isinstance(value, Mapping) else series.columns_of(value)) is not None:
            found += fields(table, members, check, own)
            continue
        try:
            field = as_field(own, _source(value, table.budget, check is not None))
            found.append(check(table, field) if check else _of_these_samples(table, checked(table, field)))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"field {path!r}: {error}") from None
    return found


def _source(value: object, budget: Budget, read_at_once: bool) -> Source:
    if is_chunked(value):
        return Chunked(value, budget)
    if series.is_column(value) and isinstance(value := series.read(value), series.Uneven):
        return Listed(Constant(value.values.copy(), budget), value.shapes, value.row_ndim)
    if read_at_once and is_array(value) and not operands.source_of(value):  # so it needs no copy
        value = plain(value)
        if value.ndim and not dtypes.is_text(value.dtype):
            return Constant(value, budget)
    if isinstance(value, list | tuple):
        value = [os.fsdecode(row) if isinstance(row, os.PathLike) else row for row in value]
    return operands.rows(value, budget)


def _of_these_samples(table: Table, field: Given) -> Given:
    """Plain rows are those of the table's samples from now on, wherever they go."""
    unknown = table.origin and not field.source.origin
    return field._replace(source=with_origin(field.source, table.origin)) if unknown else field


def checked(table: Table, field: Given, *, within_cache: bool = False) -> Given:
    if (rows := field.source.shape[0]) != table.num_samples:
        raise ValueError(
            f"expected a row for each of the {table.num_samples:,} samples, got {rows:,}. "
            "For a value for each token, use regroup."
        )
    if problem := alignment.mismatch([table.origin, field.source.origin], within_cache=within_cache):
        raise ValueError(problem)
    return field
