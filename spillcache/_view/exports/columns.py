"""What every format needs to know of a field."""

from collections.abc import Callable

import numpy as np

from spillcache._base.index import STRINGS, Index
from spillcache._base.selections import Box, Shape
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import tiling
from spillcache._store.format.record import Scope
from spillcache._view.fields.table import Table


def dimensions(table: Table, path: str, name: str) -> list[str]:
    """Names for the axes of a field that goes by `name`. Only those of samples and of batches are shared."""
    scope, source = table.types[path].scope, table.source(path)
    rows = f"{name}_rows" if scope == Scope.OWN else str(scope)
    return [rows, *(f"{name}_axis{axis}" for axis in range(1, len(source.shape)))]


def chunk_shape(source: Source) -> Shape:
    return tiling.chunk_shape(source, tiling.allowance(source.budget))


class Generated(Source):
    """Integers, or strings, that a function gives for any box."""

    def __init__(self, shape: Shape, function: Callable[[Box], np.ndarray], text: bool = False) -> None:
        self.shape, self._function, self.dtype = shape, function, np.dtype(object if text else np.int64)

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        return self._function(box)


def index_source(index: Index) -> Source:
    return Generated((len(index),), lambda box: index.take(box[0]).values().copy(), index.kind == STRINGS)
