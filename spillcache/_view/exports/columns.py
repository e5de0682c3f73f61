"""What every format needs to know of a field."""

from spillcache._base.selections import Shape, tile_shape
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.format.record import Scope
from spillcache._view.fields.table import Table

_OBJECT_NBYTES = 64


def is_text(source: Source) -> bool:
    return source.row_dtype.kind == "O"


def dimensions(table: Table, path: str, name: str) -> list[str]:
    """Names for the axes of a field that goes by `name`. Only those of samples and of batches are shared."""
    scope, source = table.types[path].scope, table.source(path)
    rows = f"{name}_rows" if scope == Scope.OWN else str(scope)
    return [rows, *(f"{name}_axis{axis}" for axis in range(1, len(source.shape)))]


def chunk_shape(source: Source) -> Shape:
    """A box that is worth a read of its own."""
    objects = isinstance(source, Ragged) or is_text(source)
    itemsize = source.locality.row_nbytes + _OBJECT_NBYTES if objects else source.dtype.itemsize
    rows, *inner = tile_shape(source.shape, max(1, int(tiling.allowance(source.budget) / itemsize)))
    if rows < source.shape[0]:
        rows = rows - rows % source.locality.chunk_rows or rows
    return rows, *inner
