"""Fields as a stream of Arrow record batches."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spillcache._base.extras import require
from spillcache._base.ragged import row_sizes
from spillcache._base.selections import Selection, edges_of, everything
from spillcache._lazy import operations
from spillcache._lazy.graph.source import Source, budget_of
from spillcache._lazy.passes import iteration, tiling
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.format import names
from spillcache._view.exports.columns import is_text
from spillcache._view.fields.stored import FieldSource
from spillcache._view.fields.table import Table
from spillcache._view.fields.types import as_field

_LEAST_BATCH_NBYTES, _MOST_BATCH_NBYTES = 1 << 21, 1 << 25  # a batch is also a row group in Parquet
_NUMBER_OVERHEAD_NBYTES = 4
_COPIES = 4  # of a row, while it is read, converted and encoded


def reader(table: Table, paths: Sequence[str]) -> Any:
    pa = require("pyarrow", "arrow")
    columns = [_Column(pa, path, table.source(path), table.types[path].dtype) for path in paths]
    schema = pa.schema([(column.path, column.type) for column in columns])
    return pa.RecordBatchReader.from_batches(
        schema, (pa.record_batch(arrays, schema=schema) for arrays in _batches(columns))
    )


def chunked_array(source: Source) -> Any:
    """All of one array, in memory."""
    pa = require("pyarrow", "arrow")
    nbytes = tiling.loaded_nbytes(source, everything(source.shape))
    source.budget.announce(nbytes, "converting this array to Arrow", "Stream it with view.to_arrow().")
    source, kind = as_field(source.field.type.keys if isinstance(source, FieldSource) else ("array",), source)
    column = _Column(pa, names.field_path(kind.keys), source, kind.dtype)
    return pa.chunked_array([array for (array,) in _batches([column])], column.type)


class _Column:
    def __init__(self, pa: Any, path: str, source: Source, dtype_name: str | None) -> None:
        if source.row_dtype == np.float16:  # Arrow has float16, but DuckDB does not
            source = operations.converted(source, np.float32)
        self.path, self.source, self._pa, self._dtype_name = path, source, pa, dtype_name
        self.type = self.convert(np.empty((0, *source.shape[1:]), source.dtype)).type

    def convert(self, rows: np.ndarray) -> Any:
        if is_text(self.source):
            return self._texts(rows)
        if isinstance(self.source, Ragged):
            return self._ragged(self.source, rows)
        array = self._numbers(rows.reshape(-1))
        for axis in reversed(range(1, rows.ndim)):
            array = self._fixed(array, rows.shape[axis], math.prod(rows.shape[:axis]))
        return array

    def _texts(self, rows: np.ndarray) -> Any:
        pa = self._pa
        kind = pa.large_binary() if self._dtype_name == "bytes" else pa.large_string()
        try:
            return pa.array(rows.tolist(), pa.large_list(kind) if self._dtype_name == "str_list" else kind)
        except UnicodeEncodeError as error:
            raise ValueError(
                f"field {self.path!r}: Arrow needs valid UTF-8, got {error.object!r:.100}. Leave the field "
                "out, or assign its rows as bytes, such as with os.fsencode."
            ) from None

    def _numbers(self, values: np.ndarray, missing: Any = None) -> Any:
        if values.dtype.kind != "c":
            return self._pa.array(values, mask=missing)
        parts = [self._pa.array(part) for part in (values.real, values.imag)]
        mask = None if missing is None else self._pa.array(missing)
        return self._pa.StructArray.from_arrays(parts, ["real", "imag"], mask=mask)

    def _ragged(self, source: Ragged, rows: np.ndarray) -> Any:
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
                array = self._lists(array, np.repeat(shapes[:, axis], lists))
            else:
                array = self._fixed(array, length, int(lists.sum()))
        return self._lists(array, shapes[:, 0], self._pa.array(missing))

    def _fixed(self, array: Any, length: int, count: int) -> Any:
        if not length:  # Parquet has no such lists of a fixed size
            return self._lists(array, np.zeros(count, np.int64))
        return self._pa.FixedSizeListArray.from_arrays(array, length)

    def _lists(self, array: Any, lengths: np.ndarray, missing: Any = None) -> Any:
        return self._pa.LargeListArray.from_arrays(edges_of(lengths), array, mask=missing)


def _batches(columns: list[_Column]) -> Iterator[list[Any]]:
    """A window may be much of the budget, so it is converted a little at a time."""
    sources = [column.source for column in columns]
    most = min(max(budget_of(sources).nbytes // 16, _LEAST_BATCH_NBYTES), _MOST_BATCH_NBYTES)
    for blocks in iteration.read(sources, _announced(sources)):
        edges, start = edges_of(functools.reduce(np.add, map(_row_nbytes, blocks))), 0
        while start < len(edges) - 1:
            stop = max(start + 1, int(np.searchsorted(edges, edges[start] + most, "right")) - 1)
            yield [column.convert(block[start:stop]) for column, block in zip(columns, blocks, strict=True)]
            start = stop
        del blocks


def _announced(sources: list[Source]) -> Iterator[Selection]:
    """The windows. Arrow cannot split a row."""
    warned, budget = False, budget_of(sources)
    for rows in iteration.plan(sources):
        nbytes = iteration.rows_nbytes(sources, rows) if len(rows) == 1 and not warned else 0
        if nbytes > max(_LEAST_BATCH_NBYTES, budget.nbytes / _COPIES):
            way = "Raise budget_gb, or use explode to give each token a row."
            budget.announce(_COPIES * nbytes, "converting one sample to Arrow", way)
            warned = True
        yield rows


def _row_nbytes(rows: np.ndarray) -> np.ndarray:
    """What each takes on its way out. Parquet's writer adds some bytes to every number, however small."""

    def nbytes(row: Any) -> int:
        if isinstance(row, np.ndarray):
            return row.size * (row.itemsize + _NUMBER_OVERHEAD_NBYTES)
        return len(row) if isinstance(row, str | bytes) else sum(map(len, row)) if type(row) is list else 0

    if rows.dtype != object:
        return np.broadcast_to(nbytes(rows[:1]), len(rows))
    return np.fromiter(map(nbytes, rows), np.int64, len(rows))
