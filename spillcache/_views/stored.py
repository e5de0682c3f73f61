"""Sources that read a field."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from spillcache._base.selections import Index, Selection, ascending, compose, edges_of, shape_of
from spillcache._format import dtypes
from spillcache._format.record import SAMPLE
from spillcache._part.encoding import row_sizes
from spillcache._views.order import Order
from spillcache._views.snapshot import Excerpt
from spillcache._views.source import Locality, Source

PAGE_ROWS = 1 << 15
_ROW_OVERHEAD_NBYTES = 320  # a Python object, and the planning of its read


class FieldSource(Source):
    def __init__(self, excerpt: Excerpt, path: str, as_written: bool) -> None:
        self.excerpt = excerpt
        self.field = field = excerpt.fields[path]
        self.resources = field.resources
        self._as_written = as_written or field.type.scope != SAMPLE
        self.order = Order(range(field.rows)) if self._as_written else excerpt.order
        self.locality = Locality(field.row_nbytes, field.chunk_rows, field.rows, self.order)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.excerpt, self.field.path, self._as_written)

    @property
    def identity(self) -> Hashable:
        return id(self.excerpt), self.field.path, self._as_written


class Dense(FieldSource):
    def __init__(self, excerpt: Excerpt, path: str, as_written: bool) -> None:
        super().__init__(excerpt, path, as_written)
        self.shape = (len(self.order.rows), *(self.field.row_shape or ()))
        self.dtype = dtypes.as_read(self.field.dtype_name)

    def compute(self, index: Index, inputs: list[np.ndarray]) -> np.ndarray:
        out = np.empty(shape_of(index), self.dtype)
        self.read(index, out, range(len(out)))
        return out

    def row(self, position: int) -> Any:
        """`self[position]`."""
        return self.field.dense_row(int(self.order.rows[position])).view(self.dtype)[()]

    def read(self, index: Index, out: np.ndarray, at: Selection) -> None:
        """Put the values at `index` straight into the rows `at` of `out`."""
        rows, places = ascending(compose(self.order.rows, index[0]))
        self.field.read_dense(rows, index[1:], out.view(self.field.stored_dtype), compose(at, places))


class Listed(FieldSource):
    """A ragged field or strings, as one object for each row: an array, a string or `None`."""

    uneven = True

    def __init__(self, excerpt: Excerpt, path: str, as_written: bool) -> None:
        super().__init__(excerpt, path, as_written)
        self.shape = (len(self.order.rows),)
        self.dtype = np.dtype(object)
        self.text = self.field.dtype_name in dtypes.TEXT
        self.row_dtype = dtypes.as_read(self.field.dtype_name)
        self.scalars = self.field.type.row_ndim == 0

    def layout(self, positions: Selection) -> tuple[np.ndarray, np.ndarray]:
        return self.field.layout(compose(self.order.rows, positions))

    def shape_pages(self) -> Iterator[tuple[Selection, np.ndarray]]:
        """Positions, and the shapes of their rows, until all were given."""
        return ((places, self.layout(places)[1]) for places in self.visit(range(self.shape[0]), PAGE_ROWS))

    def nbytes(self, index: Index, exact: bool) -> float:
        rows = index[0]
        values = len(rows) * self.field.row_nbytes
        if exact:
            values = row_sizes(self.layout(rows)[1]).sum() * self.field.stored_dtype.itemsize
        return 2 * values + len(rows) * _ROW_OVERHEAD_NBYTES

    def compute(self, index: Index, inputs: list[np.ndarray]) -> np.ndarray:
        starts, shapes = self.layout(index[0])
        sizes = row_sizes(shapes)
        flat = self.field.take_runs(starts, sizes)
        spans = itertools.pairwise(edges_of(sizes).tolist())
        rows: Iterator[Any]
        if self.field.dtype_name == "str":
            rows = self._strings(flat.data, spans)
        elif self.text:
            rows = (flat.data[a:b].tobytes() for a, b in spans)
        elif self.scalars:
            rows = (flat.view(self.row_dtype)[a] if a < b else None for a, b in spans)
        else:
            flat, extents = flat.view(self.row_dtype), np.maximum(shapes, 0).tolist()
            rows = (flat[a:b].reshape(shape) for (a, b), shape in zip(spans, extents, strict=True))
            if len(sizes) > 1:  # a row that is kept must not keep its neighbours
                rows = map(np.ndarray.copy, rows)
        out = np.fromiter(rows, object, len(sizes))
        out[shapes[:, 0] < 0] = None
        return out

    def _strings(self, data: memoryview, spans: Iterator[tuple[int, int]]) -> Iterator[str]:
        try:
            yield from (str(data[a:b], "utf-8", "surrogatepass") for a, b in spans)
        except UnicodeDecodeError:
            raise self.field.columns[-1].files.implausible() from None


def field_source(excerpt: Excerpt, path: str, *, as_written: bool = False) -> Dense | Listed:
    """`as_written` is for all stored rows, repeats included, in place of the view's order."""
    return (Listed if excerpt.fields[path].row_shape is None else Dense)(excerpt, path, as_written)
