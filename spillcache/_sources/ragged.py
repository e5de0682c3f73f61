"""A ragged field, or one of strings, as a source."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from spillcache._base.ragged import RaggedBlock, row_sizes
from spillcache._base.selections import PAGE_ROWS, Box, Selection, compose
from spillcache._format import dtypes, text
from spillcache._read.snapshot import Subset
from spillcache._sources.dense import DenseSource
from spillcache._sources.stored import FieldSource

_ROW_OVERHEAD_NBYTES = 320  # a Python object, and the planning of its read


class RaggedSource(FieldSource):
    """One object for each row: an array, a string or `None`."""

    uneven = True

    def __init__(self, subset: Subset, path: str, as_written: bool = False) -> None:
        super().__init__(subset, path, as_written)
        self.shape = (len(self.order.rows),)
        self.dtype = np.dtype(object)
        self.text = self.field.dtype_name in dtypes.TEXT
        self.row_dtype = dtypes.as_read(self.field.dtype_name)
        self.scalars = self.field.type.row_ndim == 0

    def locate(self, positions: Selection) -> tuple[np.ndarray, np.ndarray]:
        return self.field.locate(compose(self.order.rows, positions))

    def shape_pages(self) -> Iterator[tuple[Selection, np.ndarray]]:
        """Positions, and the shapes of their rows, until all were given."""
        return ((places, self.locate(places)[1]) for places in self.visit(range(self.shape[0]), PAGE_ROWS))

    def nbytes(self, box: Box, exact: bool) -> float:
        rows = box[0]
        values = len(rows) * self.field.row_nbytes
        if exact:
            values = row_sizes(self.locate(rows)[1]).sum() * self.field.stored_dtype.itemsize
        return 2 * values + len(rows) * _ROW_OVERHEAD_NBYTES

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        block = self.field.block(compose(self.order.rows, box[0]))
        out = np.fromiter(self._texts(block) if self.text else self._arrays(block), object, len(box[0]))
        out[block.shapes[:, 0] < 0] = None
        return out

    def _arrays(self, block: RaggedBlock) -> Iterator[Any]:
        rows = block._replace(values=block.values.view(self.row_dtype)).flat_rows()
        if self.scalars:
            return (row[0] if len(row) else None for row in rows)
        rows = map(np.ndarray.reshape, rows, np.maximum(block.shapes, 0).tolist())
        return map(np.ndarray.copy, rows) if len(block.shapes) > 1 else rows  # one must not keep the others

    def _texts(self, block: RaggedBlock) -> Iterator[str | bytes | list[str]]:
        data, dtype = block.values.data, self.field.dtype_name
        try:
            for a, b in itertools.pairwise(block.offsets.tolist()):
                yield text.decode(dtype, data[a:b])
        except UnicodeDecodeError:
            raise self.field.implausible() from None


def field_source(subset: Subset, path: str, *, as_written: bool = False) -> DenseSource | RaggedSource:
    return (RaggedSource if subset.fields[path].row_shape is None else DenseSource)(subset, path, as_written)
