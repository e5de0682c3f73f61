"""A dense field as a source."""

import numpy as np

from spillcache._base import machine
from spillcache._base.selections import PAGE_ROWS, Box, as_key, ascending, compose, shape_of, unbroken
from spillcache._store.format import topk
from spillcache._store.read.snapshot import Subset
from spillcache._view.fields.stored import NumberSource


class DenseSource(NumberSource):
    direct = True

    def __init__(self, subset: Subset, path: str, as_written: bool, widen: bool = True) -> None:
        super().__init__(subset, path, as_written, widen)
        self.dtype = self.row_dtype
        self._small_rows = self.field.row_nbytes <= machine.HARMLESS_NBYTES  # others need a check for room

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        return self._read(box).view(self.dtype)

    def row(self, position: int) -> object:
        if not self._small_rows:
            return NotImplemented
        return self.field.dense_row(int(self.order.rows[position]), self.decoded).view(self.dtype)[()]

    def _read(self, box: Box) -> np.ndarray:
        out = np.empty(shape_of(box), self.decoded)
        whole_rows = out.size and out.shape[1:] == self.field.row_shape and all(map(unbroken, box))
        if whole_rows and unbroken(run := self.order.stored(box[0])):
            self.field.read_run(run[0], out)
            return out
        for at in [range(len(out))] if len(out) <= PAGE_ROWS else self.locality.visit(box[0], 8 * PAGE_ROWS):
            rows, places = ascending(self.order.stored(compose(box[0], at)))
            self.field.read_dense(rows, box[1:], out, compose(at, places))
        return out


class DenseTopK(DenseSource):
    """Packed top-k values, whose stored last axis is one longer."""

    direct = False

    def __init__(self, subset: Subset, path: str, as_written: bool) -> None:
        super().__init__(subset, path, as_written)
        self.shape = (*self.shape[:-1], self.field.type.packed_topk)
        self.whole = frozenset([len(self.shape) - 1])

    def work_nbytes(self, box: Box, given: float) -> float:
        return 2 * self.nbytes((*box[:-1], range(self.shape[-1])), given)

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        bits = self._read((*box[:-1], range(self.shape[-1] + 1)))
        return topk.unpacked(bits, self.field.dtype_name)[..., as_key(box[-1])]

    def row(self, position: int) -> object:
        if not self._small_rows:
            return NotImplemented
        return topk.unpacked(self.field.dense_row(int(self.order.rows[position])), self.field.dtype_name)
