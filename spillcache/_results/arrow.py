"""Fields as a stream of Arrow record batches."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spillcache._base.ragged import row_sizes
from spillcache._base.selections import Selection, edges_of
from spillcache._compute import iteration
from spillcache._compute.expressions import is_narrow
from spillcache._compute.source import Source
from spillcache._extras import require
from spillcache._ragged import operations
from spillcache._ragged.source import Ragged
from spillcache._results.columns import is_text
from spillcache._sources.table import Table

_BATCH_NBYTES = 1 << 22
_COPIES = 4  # of a row, while it is read, converted and encoded


def reader(table: Table, paths: Sequence[str]) -> Any:
    pa = require("pyarrow", "arrow")
    columns = [_Column(pa, table, path) for path in paths]
    schema = pa.schema([(column.path, column.convert(column.no_rows).type) for column in columns])
    return pa.RecordBatchReader.from_batches(
        schema, (pa.record_batch(arrays, schema=schema) for arrays in _batches(columns))
    )


class _Column:
    def __init__(self, pa: Any, table: Table, path: str) -> None:
        source = table.source(path)
        if is_narrow(operations.dtype_of(source)):  # Arrow has float16, but few of its readers do
            source = operations.converted(source, np.float32)
        self.path, self.source, self._pa = path, source, pa
        self.no_rows = np.empty((0, *source.shape[1:]), source.dtype)
        self._dtype_name = table.types[path].dtype

    def convert(self, rows: np.ndarray) -> Any:
        if is_text(self.source):
            return self._texts(rows)
        if isinstance(self.source, Ragged):
            return self._ragged(self.source, rows)
        array = self._numbers(rows.reshape(-1))
        for axis in reversed(range(1, rows.ndim)):
            array = self._fixed(array, rows.shape[axis], math.prod(rows.shape[:axis]))
        return array

    def row_nbytes(self, rows: np.ndarray) -> np.ndarray:
        if rows.dtype != object:
            return np.broadcast_to(rows[:1].nbytes, len(rows))
        return np.fromiter(map(_nbytes, rows), np.int64, len(rows))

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
    for blocks in iteration.read(sources, _announced(sources)):
        pairs = list(zip(columns, blocks, strict=True))
        start, left = 0, len(blocks[0])
        while left:
            step = min(left, 1 << 16)
            ends = np.cumsum(sum(column.row_nbytes(block[start : start + step]) for column, block in pairs))
            step = max(1, int(np.searchsorted(ends, _BATCH_NBYTES, "right")))
            yield [column.convert(block[start : start + step]) for column, block in pairs]
            start, left = start + step, left - step
        del blocks, pairs


def _announced(sources: list[Source]) -> Iterator[Selection]:
    """The windows. Arrow cannot split a row."""
    warned = False
    for rows in iteration.plan(sources):
        if not warned and len(rows) == 1 and (nbytes := iteration.rows_nbytes(sources, rows)) > _BATCH_NBYTES:
            budget = sources[0].budget
            way = "Raise budget_gb, or use explode to give each token a row."
            budget.announce(_COPIES * nbytes, "converting one sample to Arrow", way)
            warned = _COPIES * nbytes > budget.nbytes
        yield rows


def _nbytes(row: Any) -> int:
    if isinstance(row, list):
        return sum(map(len, row))
    return len(row) if isinstance(row, str | bytes) else getattr(row, "nbytes", 0)
