"""Another library's chunked array, such as Dask's, Zarr's or h5py's, as a source."""

import math
import numbers
import threading
from typing import Any

import numpy as np

from spillcache._base import dtypes
from spillcache._base.budget import SPARE_NBYTES, Budget
from spillcache._base.errors import UnsuitableError
from spillcache._base.selections import Box, as_key, ascending, by_cell, outer_key, shape_of
from spillcache._base.tensors import loaded
from spillcache._lazy.graph.locality import Locality
from spillcache._lazy.graph.source import Source

_MOST_BAND_NBYTES = 1 << 25  # enough to hide what a call of Dask's or Zarr's costs


class Chunked(Source):
    """An array that is read in bands of whole chunks, since Dask cannot compute part of one."""

    foreign = True

    def __init__(self, array: Any, budget: Budget) -> None:
        if not all(isinstance(length, numbers.Integral) for length in array.shape):
            raise UnsuitableError("a known shape", f"{array.shape}", "Call its compute_chunk_sizes()")
        self._array, self.budget, self.shape = array, budget, tuple(map(int, array.shape))
        self.dtype = np.dtype(object) if dtypes.is_text(array.dtype) else array.dtype.newbyteorder("=")
        chunk = [max(1, int(np.max(extents))) for extents in array.chunks or (1, *self.shape[1:])]
        chunk_nbytes = math.prod(chunk) * self.dtype.itemsize
        if chunk_nbytes > SPARE_NBYTES:
            budget.announce(chunk_nbytes, "reading one chunk of this array", "Give it smaller chunks.")
        row_nbytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        rows = max(1, max(chunk_nbytes, min(budget.nbytes // 4, _MOST_BAND_NBYTES)) // row_nbytes)
        self._band_rows = rows - rows % chunk[0] or rows
        self.localities = [Locality.sequential(self.shape[0], row_nbytes, self._band_rows)]
        self._lock, self._last = threading.Lock(), (-1, np.empty(0))

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        out = np.empty(shape_of(box), self.dtype)
        rows, places = ascending(box[0])
        for number, within, part in by_cell(rows, self._band_rows):
            out[as_key(places[part])] = self._band(number)[outer_key((within, *box[1:]))]
        return out

    def _band(self, number: int) -> np.ndarray:
        with self._lock:
            if self._last[0] != number:
                self._last = -1, np.empty(0)  # or two would be in memory at once
                band = loaded(self._array[number * self._band_rows : (number + 1) * self._band_rows])
                if isinstance(band, np.ma.MaskedArray):
                    raise UnsuitableError("an array", "masked chunks", "Fill them in")
                self._last = number, band
            return self._last[1]
