"""What the sources of dense and ragged fields share: a field, and the order of its rows in a view."""

from collections.abc import Hashable
from typing import Any

from spillcache._compute.source import Locality, Source
from spillcache._format.record import Scope
from spillcache._read.order import Order
from spillcache._read.snapshot import Subset


class FieldSource(Source):
    def __init__(self, subset: Subset, path: str, as_written: bool = False) -> None:
        """`as_written` is for all stored rows, repeats included, in place of the view's order."""
        self.subset = subset
        self.field = field = subset.fields[path]
        self.budget = field.context.budget
        self._as_written = as_written or field.type.scope != Scope.SAMPLE
        self.order = Order(range(field.rows)) if self._as_written else subset.order
        self.locality = Locality(field.row_nbytes, field.chunk_rows, field.rows, self.order)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.subset, self.field.path, self._as_written)

    @property
    def identity(self) -> Hashable:
        return id(self.subset), self.field.path, self._as_written
