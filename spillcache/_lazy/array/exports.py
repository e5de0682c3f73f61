"""Handing data to Dask."""

import os
from typing import TYPE_CHECKING

import numpy as np

from spillcache._base.extras import require
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import indexing, tiling

if TYPE_CHECKING:
    import dask.array

_DASK_BLOCK_NBYTES = 1 << 25


class _Sliceable:
    def __init__(self, source: Source) -> None:
        self.shape, self.dtype, self.ndim = source.shape, source.dtype, len(source.shape)
        self._source = source

    def __getitem__(self, key: object) -> object:
        return indexing.read(self._source, key)


def dask_array(source: Source) -> "dask.array.Array":
    array = require("dask.array", "dask")
    rows, *inner = tiling.chunk_shape(source, min(source.budget.nbytes // 2, _DASK_BLOCK_NBYTES))
    if source.whole:
        inner = [max(length, 1) for length in source.shape[1:]]
    chunks = (rows, *inner)
    meta = np.empty((0,) * len(source.shape), source.dtype)
    # Dask would name it by hashing a pickle, which the view of an open writer refuses.
    return array.from_array(_Sliceable(source), chunks, name=f"spillcache-{os.urandom(16).hex()}", meta=meta)
