"""A table as a lazy xarray `Dataset`."""

import copy
import os
from collections.abc import Collection
from typing import Any, Self

import numpy as np
import xarray
from xarray.backends import BackendArray
from xarray.core import indexing

from spillcache._base.selections import compact
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import tiling
from spillcache._view.exports import columns
from spillcache._view.fields.table import Table


def dataset(table: Table, dropped: Collection[str] = ()) -> xarray.Dataset:
    paths = [path for path in table.types if path not in dropped]
    dimensions = {path: columns.dimensions(table, path, path) for path in paths}
    reserved, variables = {"sample"}.union(*dimensions.values()), {}
    for path in paths:
        name, source = path, table.source(path)
        while name in reserved or (name != path and name in table.types):  # or it would be a coordinate
            name += "_"
        encoding = {"preferred_chunks": dict(zip(dimensions[path], columns.chunk_shape(source), strict=True))}
        values = indexing.LazilyIndexedArray(_Values(source))
        variables[name] = _Variable(dimensions[path], values, encoding=encoding)
    coordinates = (
        {} if table.index is None or "sample" in dropped else {"sample": table.index.values().copy()}
    )
    return xarray.Dataset(variables, coordinates, copy.deepcopy(table.subset.snapshot.attrs))


class _Variable(xarray.Variable):
    """xarray names Dask arrays after a path and its time, which do not change when a cache's fields do."""

    __slots__ = ()

    def chunk(self, *arguments: Any, **options: Any) -> Self:
        if name := (given := options.get("from_array_kwargs") or {}).get("name"):
            options["from_array_kwargs"] = given | {"name": f"{name}-{os.urandom(8).hex()}"}
        return super().chunk(*arguments, **options)


class _Values(BackendArray):
    """Ragged rows and strings are objects, one for each sample."""

    def __init__(self, source: Source) -> None:
        self.shape, self.dtype, self._source = source.shape, source.dtype, source

    def __deepcopy__(self, memo: object) -> "_Values":
        return self

    def __getitem__(self, key: indexing.ExplicitIndexer) -> object:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[int | slice | np.ndarray, ...]) -> np.ndarray:
        axes = [
            compact(part.astype(np.int64)) if isinstance(part, np.ndarray) else range(length)[part]
            for part, length in zip(key, self.shape, strict=True)
        ]
        box = tuple(range(axis, axis + 1) if isinstance(axis, int) else axis for axis in axes)
        shape = [len(axis) for axis in axes if not isinstance(axis, int)]
        return tiling.load(self._source, box).reshape(shape)
