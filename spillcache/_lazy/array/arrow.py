"""Sources as Arrow arrays. It is imported on demand, since pyarrow is optional."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spillcache._base import dtypes, text
from spillcache._base.ragged import row_sizes
from spillcache._base.selections import Selection, Shape, as_slice, edges_of, everything, fitting
from spillcache._lazy import operations
from spillcache._lazy.graph.source import Source, budget_of
from spillcache._lazy.passes import iteration, tiling
from spillcache._lazy.ragged.source import Ragged

_LEAST_BATCH_NBYTES, _MOST_BATCH_NBYTES = 1 << 21, 1 << 25  # a batch is also a row group in Parquet
_NUMBER_OVERHEAD_NBYTES = 4
_COPIES = 4  # of a row, while it is read, converted and encoded


def chunked_array(source: Source) -> pa.ChunkedArray:
    """All of one array, in memory."""
    nbytes = tiling.loaded_nbytes(source, everything(source.shape))
    source.budget.announce(nbytes, "converting this array to Arrow", "Stream it with view.to_arrow().")
    kind: str | None = source.facts().dtype
    if source.dtype == object and kind not in dtypes.NUMBERS + dtypes.TEXT:  # only its values can say
        kind = next((text.kind_of(row) for (row,) in iteration.rows([source]) if row is not None), "str")
    column = ArrowColumn(source.name, source, kind)
    return pa.chunked_array([array for (array,) in batches([column])], column.type)


def nested(flat: pa.Array, shape: Shape) -> pa.Array:
    """The values of a dense array, as lists within lists."""
    for axis in reversed(range(1, len(shape))):
        flat = _fixed(flat, shape[axis], math.prod(shape[:axis]))
    return flat


class ArrowColumn:
    """Converts blocks of rows of one source, which errors call `name`."""

    def __init__(self, name: str, source: Source, dtype_name: str | None) -> None:
        source = operations.widened(source)  # Arrow has float16, but DuckDB does not
        self.source, self._name, self._dtype_name = source, name, dtype_name
        self.type = self.convert(np.empty((0, *source.shape[1:]), source.dtype)).type

    def convert(self, rows: np.ndarray) -> pa.Array:
        if self.source.is_text:
            return self._texts(rows)
        if isinstance(self.source, Ragged):
            return self._ragged(self.source, rows)
        return nested(self._numbers(rows.reshape(-1)), rows.shape)

    def _texts(self, rows: np.ndarray) -> pa.Array:
        kind = pa.large_binary() if self._dtype_name == "bytes" else pa.large_string()
        try:
            return pa.array(rows.tolist(), pa.large_list(kind) if self._dtype_name == "str_list" else kind)
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{self._name}: Arrow needs valid UTF-8, got {error.object!r:.100}. Leave the field "
                "out, or assign its rows as bytes, such as with os.fsencode."
            ) from None

    def _numbers(self, values: np.ndarray, missing: np.ndarray | None = None) -> pa.Array:
        if values.dtype.kind != "c":
            return pa.array(values, mask=missing)
        parts = [pa.array(part) for part in (values.real, values.imag)]
        mask = None if missing is None else pa.array(missing)
        return pa.StructArray.from_arrays(parts, ["real", "imag"], mask=mask)

    def _ragged(self, source: Ragged, rows: np.ndarray) -> pa.Array:
        missing = np.fromiter((row is None for row in rows), bool, len(rows))
        if not source.row_ndim:
            values = np.zeros(len(rows), source.row_dtype)
            values[~missing] = rows[~missing]
            return self._numbers(values, missing)
        shapes = np.zeros((len(rows), source.row_ndim), np.int64)
        if present := rows[~missing].tolist():
            shapes[~missing] = [row.shape for row in present]
        array = self._numbers(np.concatenate([np.empty(0, source.row_dtype), *present], axis=None))
        for axis in reversed(range(1, source.row_ndim)):
            lists, length = row_sizes(shapes[:, :axis]), source.row_shape[axis]
            if length is None:
                array = _lists(array, np.repeat(shapes[:, axis], lists))
            else:
                array = _fixed(array, length, int(lists.sum()))
        return _lists(array, shapes[:, 0], pa.array(missing))


def _fixed(array: pa.Array, length: int, count: int) -> pa.Array:
    if not length:  # Parquet has no such lists of a fixed size
        return _lists(array, np.zeros(count, np.int64))
    return pa.FixedSizeListArray.from_arrays(array, length)


def _lists(array: pa.Array, lengths: np.ndarray, missing: pa.Array | None = None) -> pa.Array:
    return pa.LargeListArray.from_arrays(edges_of(lengths), array, mask=missing)


def batches(columns: Sequence[ArrowColumn]) -> Iterator[list[pa.Array]]:
    """A window may be much of the budget, so it is converted a little at a time."""
    windows = iteration.Windows([column.source for column in columns])
    most = min(max(budget_of(windows.sources).nbytes // 16, _LEAST_BATCH_NBYTES), _MOST_BATCH_NBYTES)
    for blocks in windows.read(_announced(windows)):
        edges = edges_of(functools.reduce(np.add, map(_row_nbytes, blocks)))
        for part in map(as_slice, fitting(edges, most)):
            yield [column.convert(block[part]) for column, block in zip(columns, blocks, strict=True)]
        del blocks


def _announced(windows: iteration.Windows) -> Iterator[Selection]:
    """The rows of each window, with a warning for one that is too large: Arrow cannot split it."""
    warned, budget = False, budget_of(windows.sources)
    for rows in windows.cut():
        nbytes = windows.loaded_nbytes(rows) if len(rows) == 1 and not warned else 0
        if nbytes > max(_LEAST_BATCH_NBYTES, budget.nbytes / _COPIES):
            way = "Raise budget_gb, or use explode to give each token a row."
            budget.announce(_COPIES * nbytes, "converting one sample to Arrow", way)
            warned = True
        yield rows


def _row_nbytes(rows: np.ndarray) -> np.ndarray:
    """What each row takes on its way out. Parquet's writer adds some bytes to every number, however small."""

    def nbytes(row: object) -> int:
        if isinstance(row, np.ndarray):
            return row.size * (row.itemsize + _NUMBER_OVERHEAD_NBYTES)
        return len(row) if isinstance(row, str | bytes) else sum(map(len, row)) if type(row) is list else 0

    if rows.dtype != object:
        return np.broadcast_to(nbytes(rows[:1]), len(rows))
    return np.fromiter(map(nbytes, rows), np.int64, len(rows))
