"""What the sources of stored fields share: a field, and the order of its rows in a view."""

from collections.abc import Hashable

from spillcache._base.order import Order
from spillcache._lazy.graph.alignment import Origin
from spillcache._lazy.graph.locality import Locality
from spillcache._lazy.graph.source import Source
from spillcache._store.format.record import Scope
from spillcache._store.read.snapshot import Subset


class FieldSource(Source):
    def __init__(self, subset: Subset, path: str, as_written: bool) -> None:
        """`as_written` is for all stored rows, repeats included, in place of the view's order."""
        self.subset = subset
        self.field = field = subset.fields[path]
        self.budget = field.context.budget
        self._as_written = as_written or field.type.scope != Scope.SAMPLE
        self.order = Order(range(field.rows)) if self._as_written else subset.order_of(path)
        self.shape = (len(self.order.rows), *(field.row_shape or ()))
        self.localities = [Locality(self.order, field.row_nbytes, field.chunk_rows, field.rows)]
        if self.order.index is not None:
            self.origin = Origin(subset.snapshot.root, self.order.index)

    @property
    def name(self) -> str:
        return f"field {self.field.path!r}"

    @property
    def identity(self) -> Hashable:
        return id(self.subset), self.field.path, self._as_written
