"""Lazy arrays as leaves to store: a window of rows of all of them at a time, so that they share reads."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from spillcache._base import dtypes, text
from spillcache._base.errors import SchemaError
from spillcache._base.selections import Selection, tiles
from spillcache._batch.casts import Cast
from spillcache._lazy import stored
from spillcache._lazy.graph.evaluation import Memo
from spillcache._lazy.graph.locality import Locality
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import iteration, tiling
from spillcache._lazy.ragged.objects import FromObjects, shapes_of
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.format import topk, tree
from spillcache._store.format.record import FieldType
from spillcache._store.format.record_file import MAX_ROW_NDIM
from spillcache._store.format.tree import Keys
from spillcache._store.write.failures import passing_through
from spillcache._store.write.schema import Leaf
from spillcache._view.fields.types import EachRow, known_kinds

R = TypeVar("R")

_MAX_PASSES = 2


class Computed(NamedTuple):
    """A source to store: `source` has the rows, with text as its bytes, and `cast` converts them."""

    source: Source
    type: FieldType  # as the record will have it
    cast: Cast

    @classmethod
    def of(cls, source: Source, kind: FieldType, keys: Keys) -> "Computed":
        """`kind` is the field's type in a table, but the source has the last word on its rows' shape."""
        _check_limits(keys, source.row_ndim)
        if kind.dtype in dtypes.TEXT:
            source, dtype, optional = _as_bytes(source, kind)
            return cls(
                source, dataclasses.replace(kind, keys=keys, dtype=dtype, optional=optional), Cast("uint8")
            )
        cast = Cast(kind.dtype or source.row_dtype.name, kind.read_dtype, kind.packed_topk)
        kind = dataclasses.replace(
            kind,
            keys=keys,
            dtype=cast.dtype,
            row_ndim=source.row_ndim,
            row_shape=None if isinstance(source, Ragged) else source.shape[1:],
            optional=source.optional,
        )
        narrow = stored.as_stored(source)
        return cls(narrow if narrow.row_dtype.name == cast.dtype else source, topk.as_stored(kind), cast)

    def leaf(
        self, rows: int = 0, blocks: Iterable[np.ndarray] = (), shapes: np.ndarray | None = None
    ) -> Leaf:
        """`blocks` have the elements of the rows, in C order."""
        if shapes is not None and self.cast.packed_topk:
            shapes = topk.stored_shapes(shapes)
        pieces = (piece for block in blocks for piece in self.cast.pieces(block))
        path = tree.field_path(self.type.keys)
        return Leaf(path, self.type, rows, pieces=pieces, shapes=[] if shapes is None else [shapes])


class Stream:
    """Several fields, to be read in windows of at most `window_nbytes`."""

    def __init__(self, fields: Sequence[Computed], window_nbytes: int) -> None:
        self._fields = fields
        self._windows = windows = iteration.Windows([field.source for field in fields], window_nbytes)
        self._run = functools.partial(_run, windows.memo)
        self.work_nbytes = self._run(lambda: windows.work_nbytes)  # a row's

    @property
    def locality(self) -> Locality:
        """That of the heaviest of the stored fields beneath."""
        return self._windows.localities[0]

    def is_linear(self, positions: Selection) -> bool:
        """Whether these rows are stored close enough together to be read in this order."""
        return self._windows.plan(positions).passes <= _MAX_PASSES

    def leaves(self, positions: Selection) -> Iterator[list[Leaf]]:
        """For each window of these rows, a leaf of each field."""
        windows = self._windows.cut(positions)
        while (rows := self._run(next, windows, None)) is not None:
            if len(rows) == 1 and self._run(self._windows.fullness, rows) > 1:
                yield [self._large_row(field, rows) for field in self._fields]
            else:
                blocks = self._run(self._windows.load, rows)
                yield [
                    self._leaf(field, rows, block) for field, block in zip(self._fields, blocks, strict=True)
                ]
                del blocks

    def _leaf(self, field: Computed, rows: Selection, block: np.ndarray) -> Leaf:
        if not isinstance(field.source, Ragged):
            return field.leaf(len(rows), [block])
        # The shapes come from these very rows: asking for the layout would run a caller's function again.
        values = [row for row in block if row is not None]
        blocks = (np.concatenate(values[at : at + 1024], axis=None) for at in range(0, len(values), 1024))
        return field.leaf(len(rows), blocks, shapes_of(block, field.source.row_ndim))

    def _large_row(self, field: Computed, rows: Selection) -> Leaf:
        """One row, which is computed piece by piece as it is stored."""
        source, first, shapes = field.source, rows, None
        is_text = field.type.dtype in dtypes.TEXT  # a string is in memory whole anyway
        if isinstance(source, Ragged) and not is_text and (row := self._run(source.lazy_row, int(rows[0]))):
            shapes = self._run(source.layout, rows).shapes
            source, first = row, range(1)
        if source.dtype == object:
            return self._leaf(field, rows, self._run(tiling.load, source, (rows,)))
        shape = source.shape[1:]
        keys = tiles(shape, max(1, field.cast.packed_topk, self._windows.nbytes // source.dtype.itemsize))
        boxes = ((first, *(range(n)[part] for n, part in zip(shape, key, strict=True))) for key in keys)
        return field.leaf(1, (self._run(tiling.load, source, box) for box in boxes), shapes)


def _as_bytes(source: Source, kind: FieldType) -> tuple[Source, str | None, bool]:
    """Text as ragged rows of bytes, with its dtype and whether any row is missing.

    Only all its rows can say what a caller's function gives, so those are computed into a temporary file.
    """
    kinds: set[str] = set()

    def encoded(row: Any) -> np.ndarray | None:
        kinds.add(found := text.kind_of(row))
        return np.frombuffer(b"".join(text.encoded(row)), np.uint8) if found in dtypes.TEXT else None

    rows = FromObjects(EachRow(source, encoded), np.dtype(np.uint8), 1)
    if known_kinds(source) is not None:
        return rows, kind.dtype, kind.optional
    with passing_through():
        rows.layout(range(min(rows.shape[0], 1)))
    return rows, *text.type_of(kinds)


def _check_limits(keys: Keys, row_ndim: int) -> None:
    """A view may hold what no record can."""
    path = tree.field_path(keys)
    if (
        len(path) > tree.MAX_PATH_CHARS
        or path.count("/") >= tree.MAX_DEPTH
        or row_ndim > MAX_ROW_NDIM
        or any(isinstance(key, bool) for key in keys)
    ):
        raise SchemaError(
            f"field {path!r:.100}: expected a path of strings and integers, of at most "
            f"{tree.MAX_PATH_CHARS:,} characters and {tree.MAX_DEPTH} levels, and rows of at most "
            f"{MAX_ROW_NDIM} axes. Rename or reshape it."
        )


def _run(memo: Memo, function: Callable[..., R], *args: Any) -> R:
    with passing_through():
        return memo.run(function, *args)
