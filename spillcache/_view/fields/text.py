"""A field of strings as a source."""

import itertools
from collections.abc import Iterator

import numpy as np

from spillcache._base import text
from spillcache._base.ragged import RaggedBlock, row_sizes
from spillcache._base.selections import Box
from spillcache._view.fields.stored import FieldSource

_ROW_OVERHEAD_NBYTES = 160  # a Python object, or the planning of its read


class TextSource(FieldSource):
    """One object for each row, or `None`."""

    dtype = np.dtype(object)
    uneven = True

    def nbytes(self, box: Box, given: float) -> float:
        shapes = self.field.locate(self.order.stored(box[0]))[1]
        return float(row_sizes(shapes).sum() + len(shapes) * _ROW_OVERHEAD_NBYTES)

    def work_nbytes(self, box: Box, given: float) -> float:
        return self.nbytes(box, given)

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        block = self.field.block(self.order.stored(box[0]))
        out = np.fromiter(self._texts(block), object, len(box[0]))
        out[block.shapes[:, 0] < 0] = None
        return out

    def _texts(self, block: RaggedBlock) -> Iterator[str | bytes | list[str]]:
        data, dtype = block.values.data, self.field.dtype_name
        try:
            for a, b in itertools.pairwise(block.offsets.tolist()):
                yield text.decode(dtype, data[a:b])
        except UnicodeDecodeError:
            raise self.field.implausible() from None
