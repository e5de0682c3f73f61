"""A dense field as a source."""

from typing import Any

import numpy as np

from spillcache._base import dtypes, machine
from spillcache._base.selections import PAGE_ROWS, Box, ascending, compose, shape_of, unbroken
from spillcache._store.read.snapshot import Subset
from spillcache._view.fields.stored import FieldSource


class DenseSource(FieldSource):
    direct = True

    def __init__(self, subset: Subset, path: str, as_written: bool) -> None:
        super().__init__(subset, path, as_written)
        self.dtype = dtypes.as_read(self.field.dtype_name)
        self.quick_rows = self.field.row_nbytes <= machine.HARMLESS_NBYTES

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        out = np.empty(shape_of(box), self.dtype)
        if out.size and out.shape[1:] == self.shape[1:] and all(map(unbroken, (self.order.rows, *box))):
            self.field.read_run(self.order.rows[box[0][0]], out.view(self.field.stored_dtype))
            return out
        for at in [range(len(out))] if len(out) <= PAGE_ROWS else self.locality.visit(box[0], 8 * PAGE_ROWS):
            rows, places = ascending(compose(self.order.rows, compose(box[0], at)))
            self.field.read_dense(rows, box[1:], out.view(self.field.stored_dtype), compose(at, places))
        return out

    def row(self, position: int) -> Any:
        return self.field.dense_row(int(self.order.rows[position])).view(self.dtype)[()]
