"""The fields with one value for each sample, as a pandas `DataFrame`."""

import math
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from spillcache._base import dtypes, machine
from spillcache._base.extras import require
from spillcache._base.selections import everything
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.source import Ragged
from spillcache._view.fields.table import Table

if TYPE_CHECKING:
    from pandas import DataFrame


def data_frame(table: Table, keys: object) -> "DataFrame":
    pandas = require("pandas", "pandas")
    paths = table.matching(keys)
    sources = {path: table.source(path) for path in paths if _is_column(table.source(path))}
    if keys is not None and (others := [path for path in paths if path not in sources]):
        raise ValueError(
            f"field {others[0]!r} has more than one value for each sample, so it cannot be a column. "
            "Use to_arrow, which has lists."
        )
    nbytes = sum(tiling.loaded_nbytes(source, everything(source.shape)) for source in sources.values())
    machine.require_memory(math.ceil(nbytes), "this DataFrame")
    labels = pandas.RangeIndex(table.num_samples)
    if table.index is not None:
        labels = pandas.Index(table.index.values().copy(), name="index")
    blocks = tiling.load_rows(list(sources.values()), range(table.num_samples))
    columns = {
        path: _column(pandas, source, block.reshape(-1))
        for (path, source), block in zip(sources.items(), blocks, strict=True)
    }
    return pandas.DataFrame(columns, index=labels, copy=False).infer_objects()


def _is_column(source: Source) -> bool:
    if not isinstance(source, Ragged) or not source.row_ndim:
        return math.prod(source.shape[1:]) == 1
    # An optional field is ragged whatever its rows are.
    return source.optional and {*source.bounds.least, *source.bounds.largest} == {1}


def _column(pandas: ModuleType, source: Source, values: np.ndarray) -> object:
    dtype = source.row_dtype
    if dtype == np.float16:  # pandas cannot sort or describe those
        dtype = np.dtype(np.float32)
    if not isinstance(source, Ragged):
        return values.astype(dtype, copy=False)
    rows = [None if row is None else dtype.type(row.flat[0]) for row in values]
    present = [row for row in rows if row is not None]
    # Beside a missing row pandas makes integers floats, which would round these.
    has_gaps = dtype.kind in "iu" and len(present) < len(rows)
    if has_gaps and any(abs(int(n)) > dtypes.EXACT_INTEGERS for n in present):
        return pandas.array(rows, "Int64" if dtype.kind == "i" else "UInt64")
    return np.fromiter(rows, object, len(rows))
