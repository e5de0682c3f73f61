"""Handing data to Dask and pandas."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from spillcache._base import machine
from spillcache._base.selections import Selection, as_array, tile_shape
from spillcache._compute import indexing, tiling
from spillcache._compute.source import Source
from spillcache._extras import require
from spillcache._format import dtypes

_DASK_BLOCK_NBYTES = 1 << 25


class _Sliceable:
    def __init__(self, source: Source) -> None:
        self.shape, self.dtype, self.ndim = source.shape, source.dtype, len(source.shape)
        self._source = source

    def __getitem__(self, key: Any) -> Any:
        return indexing.read(self._source, key)


def dask_array(source: Source) -> Any:
    array = require("dask.array", "dask")
    nbytes = min(source.budget.nbytes // 2, _DASK_BLOCK_NBYTES)
    itemsize = source.locality.row_nbytes + 64 if source.dtype == object else source.dtype.itemsize
    rows, *inner = tile_shape(source.shape, max(1, int(nbytes / itemsize)))
    if source.whole:
        inner = [max(length, 1) for length in source.shape[1:]]
    chunks = (rows - rows % source.locality.chunk_rows or rows, *inner)
    meta = np.empty((0,) * len(source.shape), source.dtype)
    # Dask would name it by hashing a pickle, which the view of an open writer refuses.
    return array.from_array(_Sliceable(source), chunks, name=f"spillcache-{os.urandom(16).hex()}", meta=meta)


def data_frame(sources: Mapping[str, Source], count: int, index: Selection | None) -> Any:
    pandas = require("pandas", "pandas")
    nbytes = sum(tiling.loaded_nbytes(source, (range(count),)) for source in sources.values())
    machine.require_memory(math.ceil(nbytes), "this DataFrame")
    columns = {}
    for path, source in sources.items():
        values = tiling.load_all(source)
        if values.dtype == object:
            values = np.array([_widened(value) for value in values], object)
        columns[path] = _widened(values)
    labels = pandas.RangeIndex(count) if index is None else pandas.Index(as_array(index).copy(), name="index")
    return pandas.DataFrame(columns, index=labels, copy=False).infer_objects()


def _widened(values: Any) -> Any:
    """pandas cannot sort or describe floats narrower than float32, which holds them all exactly."""
    narrow = hasattr(values, "dtype") and values.dtype.name in ("float16", *dtypes.AS_BITS)
    return values.astype(np.float32) if narrow else values
