"""Sources as leaves to store: a window of rows of all of them at a time, so that they share their reads."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from spillcache._base import dtypes, text
from spillcache._base.errors import SchemaError
from spillcache._base.selections import PAGE_ROWS, Selection, cuts, fitted, tiles
from spillcache._cache.errors import passing_through
from spillcache._lazy.graph.evaluation import Memo
from spillcache._lazy.graph.locality import Locality, passes_over
from spillcache._lazy.graph.source import Source, localities_of
from spillcache._lazy.passes import iteration, tiling
from spillcache._lazy.ragged.objects import shapes_of
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.format import names
from spillcache._store.format.names import Keys
from spillcache._store.format.record import FieldType
from spillcache._store.format.record_file import MAX_ROW_NDIM
from spillcache._store.write.schema import Leaf

R = TypeVar("R")

_STREAMING_NBYTES = 1 << 23  # of results. More would only fall out of the CPU's cache.
_PROGRESS_NBYTES = 1 << 29  # of stored rows that go into one window, so that a progress bar moves
_MAX_PASSES = 2


class Computed(NamedTuple):
    source: Source
    type: FieldType

    @classmethod
    def of(cls, source: Source, kind: FieldType, keys: Keys) -> "Computed":
        """`kind` says what text it has, if any. Numbers are stored as the source gives them."""
        kind = dataclasses.replace(kind, keys=keys)
        _check_limits(keys, source.ndim - 1)
        if isinstance(source, Ragged):
            dtype, ndim, shape, optional = source.row_dtype.name, source.row_ndim, None, source.optional
        elif source.dtype != object:
            dtype, ndim, shape, optional = source.dtype.name, len(source.shape) - 1, source.shape[1:], False
        else:
            return cls(source, kind)
        return cls(
            source, dataclasses.replace(kind, dtype=dtype, row_ndim=ndim, row_shape=shape, optional=optional)
        )

    def leaf(self, rows: int = 0, **data: Any) -> Leaf:
        return Leaf(names.field_path(self.type.keys), self.type, rows, **data)


class Stream:
    """Several fields, to be read in windows of at most `window_nbytes`."""

    def __init__(self, fields: Sequence[Computed], window_nbytes: int) -> None:
        self._fields, self._window_nbytes = fields, window_nbytes
        self._sources = [field.source.loadable for field in fields]
        self._localities = localities_of(source for source in self._sources if source.row_axis == 0)
        self._run = functools.partial(_run, Memo())
        trial = range(min(self._sources[0].shape[0], PAGE_ROWS))
        self._row_nbytes = self._nbytes(trial) / max(len(trial), 1) + tiling.SCATTERED_ROW_NBYTES
        self.work_nbytes = max(self._row_nbytes, sum(each.row_nbytes for each in self._localities))  # a row's

    @property
    def locality(self) -> Locality:
        """That of the heaviest of the stored fields beneath."""
        return self._localities[0]

    def step(self, positions: Selection) -> int | None:
        """How many of these rows to read at a time, or `None` if they are stored too far apart."""
        most = max(1, int(self._window_nbytes / self._row_nbytes))
        step = max(
            1, min(most, int(_STREAMING_NBYTES / self._row_nbytes), int(_PROGRESS_NBYTES / self.work_nbytes))
        )
        while step < len(positions):
            firsts = np.linspace(0, len(positions) - step, 3, dtype=np.int64).tolist()
            found = passes_over(
                self._localities, [positions[at : at + step] for at in firsts], len(positions) / step
            )
            if found <= (_MAX_PASSES if step == most else 1.1):
                break
            if step == most:
                return None
            step = min(2 * step, most)
        return step

    def leaves(self, positions: Selection) -> Iterator[list[Leaf]]:
        """For each window of these rows, a leaf of each field."""
        step = self.step(positions) or max(1, int(self._window_nbytes / self._row_nbytes))
        windows = cuts(positions, step)
        if any(source.dtype == object for source in self._sources):
            windows = (
                part
                for rows in windows
                for part in fitted(rows, lambda part: self._nbytes(part) / self._window_nbytes, step)
            )
        for rows in windows:
            if len(rows) == 1 and self._nbytes(rows) > self._window_nbytes:
                yield [self._large_row(field, rows) for field in self._fields]
            else:
                blocks = self._run(tiling.load_rows, self._sources, rows)
                yield [
                    self._leaf(field, rows, block) for field, block in zip(self._fields, blocks, strict=True)
                ]
                del blocks

    def _nbytes(self, rows: Selection) -> float:
        return self._run(iteration.rows_nbytes, self._sources, rows)

    def _leaf(self, field: Computed, rows: Selection, block: np.ndarray) -> Leaf:
        if isinstance(field.source, Ragged):
            # The shapes come from these very rows: asking for the layout would run a caller's function again.
            values, shapes = (
                [row for row in block if row is not None],
                shapes_of(block, field.source.row_ndim),
            )
            pieces = (
                _bits(field, np.concatenate(values[at : at + 1024], axis=None))
                for at in range(0, len(values), 1024)
            )
            return field.leaf(len(rows), pieces=pieces, shapes=[shapes])
        if block.dtype != object:
            return field.leaf(len(rows), pieces=[_bits(field, block)])
        encoded = [_encoded(field, row) for row in block]
        shapes = np.array([[-1 if row is None else len(row)] for row in encoded], np.int64)
        data = np.frombuffer(b"".join(filter(None, encoded)), np.uint8)
        return field.leaf(len(rows), pieces=[data], shapes=[shapes])

    def _large_row(self, field: Computed, rows: Selection) -> Leaf:
        """One row, which is computed piece by piece as it is stored."""
        source, first, shapes = field.source, rows, []
        if isinstance(source, Ragged) and (row := self._run(source.lazy_row, int(rows[0]))):
            shapes = [self._run(source.layout, rows).shapes]
            source, first = row, range(1)
        if source.dtype == object:
            return self._leaf(field, rows, self._run(tiling.load, source, (rows,)))
        shape = source.shape[1:]
        keys = tiles(shape, max(1, self._window_nbytes // source.dtype.itemsize))
        boxes = ((first, *(range(n)[part] for n, part in zip(shape, key, strict=True))) for key in keys)
        pieces = (_bits(field, self._run(tiling.load, source, box)) for box in boxes)
        return field.leaf(1, pieces=pieces, shapes=shapes)


def _check_limits(keys: Keys, row_ndim: int) -> None:
    """A view may hold what no record can."""
    path = names.field_path(keys)
    if (
        len(path) > names.MAX_PATH_CHARS
        or path.count("/") >= names.MAX_DEPTH
        or row_ndim > MAX_ROW_NDIM
        or any(isinstance(key, bool) for key in keys)
    ):
        raise SchemaError(
            f"field {path!r:.100}: expected a path of strings and integers, of at most "
            f"{names.MAX_PATH_CHARS:,} characters and {names.MAX_DEPTH} levels, and rows of at most "
            f"{MAX_ROW_NDIM} axes. Rename or reshape it."
        )


def _run(memo: Memo, function: Callable[..., R], *args: Any) -> R:
    with passing_through():
        return memo.run(function, *args)


def _bits(field: Computed, values: np.ndarray) -> np.ndarray:
    name = field.type.dtype or ""
    return values.astype(dtypes.as_read(name), copy=False).view(dtypes.stored(name))


def _encoded(field: Computed, row: Any) -> bytes | None:
    match field.type.dtype, row:
        case _, None if field.type.optional:
            return None
        case "str", str():
            return text.encode(row)
        case "bytes", bytes():
            return bytes(row)
        case "str_list", list() if all(isinstance(string, str) for string in row):
            return b"".join(text.encode(string) + text.END for string in row)
    raise SchemaError(
        f"field {field.leaf().path!r}: expected {field.type.dtype} in every row, as in its first rows, got "
        f"{row!r:.100}. Give all its rows one type."
    )
