"""One value of a batch, as the leaf that stores it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from spillcache._base import dtypes, series, text
from spillcache._base.errors import UnsuitableError
from spillcache._base.selections import Shape
from spillcache._base.tensors import is_array
from spillcache._batch import arrays, containers, lists, runs
from spillcache._batch.arrays import AnyArray
from spillcache._batch.casts import Cast
from spillcache._batch.options import Rows, Rule
from spillcache._lazy.array.arrays import LazyArray, RaggedArray
from spillcache._store.format import topk
from spillcache._store.format.record import FieldType, Scope
from spillcache._store.format.record_file import MAX_ROW_NDIM
from spillcache._store.format.tree import Keys
from spillcache._store.write.schema import Leaf

T = TypeVar("T")


class Reader(Protocol):
    """Reads lazy arrays, as only the layers above this one can."""

    def adopted(self, value: T) -> T | LazyArray:
        """A lazy array for another library's array that is too large to load. Any other value as it is."""

    def stream(self, array: LazyArray | RaggedArray) -> "LazyRows": ...


class LazyRows(NamedTuple):
    """A lazy array, ready to be read."""

    type: FieldType
    size: int  # a guess at its elements
    windows: Callable[[Cast], Iterator[Leaf]]  # its rows in order, some at a time


class Context(NamedTuple):
    """What the leaves of all of a cache's batches share."""

    reader: Reader
    trailing: dict[str, Shape]  # by path, the other axes of the latest row, which a shapeless one then takes
    elsewhere: Mapping[str, FieldType]  # the fields of the cache's other parts


class LeafMaker:
    """Makes one leaf, and raises `UnsuitableError` if the value is not sound."""

    def __init__(self, keys: Keys, rule: Rule, known: FieldType | None, context: Context) -> None:
        self.lazy = False
        self.on_gpu = False
        self.squeezed = False  # a ragged field's value was taken for one row, which the batch must bear out
        self._keys = keys
        self._rule = rule
        self._known = known and topk.as_read(known)
        self._cast: Cast | None = None
        self._context = context
        self._optional = rule.field.optional or bool(known and known.optional)
        self._scope = Scope.SAMPLE if rule.field.per_sample else Scope.OWN

    def leaf(self, value: object) -> Leaf:
        """The leaf of an array, a lone value, `Rows` of an array, or a list with one item for each row."""
        if isinstance(value, list | tuple):
            return self._items(value)
        if isinstance(value, Rows):
            return self._rows(value)
        if lists.is_lone(value):
            return self._lone(value)
        if arrays.is_lazy(value) and not arrays.is_lazy_block(value):
            return self._streamed(value)
        if series.is_column(value):
            value = series.read(value)
            if isinstance(value, series.Uneven):
                return self._uneven(value)
            if value.dtype == object and value.ndim == 1:
                return self._cells(value)
        array = self._array(value)
        if _is_text(array):
            return self._text_array(array)
        if self._is_one_row(tuple(array.shape)):
            array = array.reshape(1, *array.shape)
        elif not array.ndim:
            self._scope, array = Scope.BATCH, array[None]
        elif self._rule.field.batch_dim:
            array = arrays.batch_first(array, self._rule.field.batch_dim)
        return self._dense(array)

    def _dense(self, array: AnyArray) -> Leaf:
        cast, shape = self._cast_for(array), tuple(array.shape)
        pieces = self._pieces(array, cast)
        return self._leaf(cast.dtype, shape[0], math.prod(shape), pieces, row_shape=shape[1:])

    def _streamed(self, value: LazyArray | RaggedArray) -> Leaf:
        """A lazy array of ragged rows, or of text."""
        (kind, size, windows), self.lazy = self._context.reader.stream(value), True
        self._optional |= kind.optional
        cast = self._cast_of(kind.read_as, kind)
        leaf = self._leaf(cast.dtype, len(value), size, (), kind.row_ndim)
        leaf.windows = windows(cast)
        return leaf

    def _pieces(self, array: AnyArray, cast: Cast) -> Iterable[AnyArray]:
        if not arrays.is_lazy(array):
            return cast.pieces(array)
        return (piece for leaf in self._context.reader.stream(array).windows(cast) for piece in leaf.pieces)

    def _lone(self, value: object) -> Leaf:
        """A number or a string: one value for the batch, or a batch of one that was squeezed."""
        known = self._known
        if not (known and known.scope != Scope.BATCH and (known.row_ndim == 0 or known.dtype in dtypes.TEXT)):
            self._scope = Scope.BATCH
        return self._items([value])

    def _items(self, items: Sequence[object]) -> Leaf:
        """The leaf with one row for each item."""
        kinds = set(map(type, items))
        gaps = lists.NONE in kinds
        kinds.discard(lists.NONE)
        if gaps and not self._optional:
            fix = f"If that is to be expected, pass fields={{{self._rule.path!r}: Field(optional=True)}}"
            raise UnsuitableError("a value for every sample", "None, or no such key, for one", fix)
        if dtype := text.dtype_of(kinds):
            return self._texts(dtype, items)
        if lists.all_sequences(kinds):
            return self._lists(items)
        if lists.all_numbers(kinds):
            dtype, pieces = self._numbers((item for item in items if item is not None), kinds)
            if not gaps:
                return self._leaf(dtype, len(items), len(items), pieces, row_shape=())
            shapes = np.fromiter((-1 if item is None else 1 for item in items), np.int64)[:, None]
            return self._leaf(dtype, len(items), len(items), pieces, 0, [shapes])
        return self._arrays(items, gaps)

    def _texts(self, dtype: str, rows: Sequence[Any]) -> Leaf:
        most = lists.most_text_nbytes(rows)
        return self._leaf(dtype, len(rows), most, lists.text_pieces(rows), 1, lists.text_shapes(rows))

    def _uneven(self, rows: series.Uneven) -> Leaf:
        """A column's own type says that nulls are to be expected, here and in `_cells`."""
        values, shapes, row_ndim = rows
        self._optional |= bool((shapes < 0).any())
        cast = self._cast_for(values)
        return self._leaf(cast.dtype, len(shapes), len(values), cast.pieces(values), row_ndim, [shapes])

    def _cells(self, cells: np.ndarray) -> Leaf:
        """A column of objects."""
        missing = sum(cell is None for cell in cells)
        self._optional |= bool(missing)
        if missing < len(cells):
            return self._items(cells.tolist())
        # With no value, only the earlier batches can say what it holds.
        known = self._known if self._known and self._known.dtype else None
        dtype, ndim = (known.dtype, known.row_ndim) if known else ("str", 1)
        self._cast = Cast(dtype or "str", known.read_dtype, known.packed_topk) if known else None
        return self._leaf(dtype, missing, 0, (), ndim, [np.full((missing, ndim or 1), -1)])

    def _rows(self, rows: Rows) -> Leaf:
        """`Rows` of one array."""
        array, axis = self._array(rows.items), self._rule.field.batch_dim
        if rows.mask is not None:
            array, mask = runs.masked(array, rows.mask, axis)
            if _is_text(array):
                return self._items([row[kept != 0].tolist() for row, kept in zip(array, mask, strict=True)])
            return self._runs(array, mask.sum(axis=1, dtype=np.int64), 2, runs.kept(array, mask))
        if rows.lengths is None:
            if _is_text(array):
                return self._text_array(array)
            return self._runs(array, np.broadcast_to(array.shape[1], len(array)), 2, [array])
        array = arrays.batch_first(array, axis)
        runs.check_lengths(rows.lengths, tuple(array.shape))
        if _is_text(array):
            return self._items([run.tolist() for run in runs.split(array, rows.lengths)])
        if not rows.lengths.ndim:
            return self._dense(runs.grouped(array, int(rows.lengths)))
        return self._runs(array, rows.lengths, 1, [array])

    def _runs(self, array: AnyArray, lengths: np.ndarray, axes: int, blocks: Iterable[AnyArray]) -> Leaf:
        """Ragged rows that were cut from the first `axes` axes of the array."""
        cast, rest = self._cast_for(array), tuple(array.shape[axes:])
        if cast.packed_topk and not rest:  # the cut goes through the runs of a top-k field
            cast = self._cast_of("float32")
        self._context.trailing[self._rule.path] = rest
        size = int(lengths.sum()) * math.prod(rest)
        pieces = (piece for block in blocks for piece in self._pieces(block, cast))
        return self._leaf(cast.dtype, len(lengths), size, pieces, 1 + len(rest), runs.shapes(lengths, rest))

    def _arrays(self, items: Sequence[object], gaps: bool) -> Leaf:
        found = [None if item is None else self._array(item) for item in items]
        present = [array for array in found if array is not None]
        texts = list(filter(_is_text, present))
        if texts and all(_is_text(array) or arrays.is_shapeless(array) for array in present):
            return self._lists([None if array is None else np.atleast_1d(array).tolist() for array in found])
        shaped = [array for array in present if array.shape != (0,)]
        if not shaped:
            return self._shapeless(found, arrays.dtype_name(present[0].dtype))
        kinds = {
            (arrays.dtype_name(array.dtype), array.ndim) for array in (shaped if shaped[0].ndim else present)
        }
        if len(kinds) > 1:
            got = " and ".join(f"{name} with {ndim} axes" for name, ndim in sorted(kinds))
            raise UnsuitableError("rows of one dtype and one number of axes", got, "Convert or reshape them")
        name, ndim = kinds.pop()
        cast = self._cast_of(name)
        dtype, pieces = cast.dtype, (piece for array in shaped for piece in self._pieces(array, cast))
        if ndim == 0 and not gaps:
            return self._leaf(dtype, len(found), len(found), pieces, row_shape=())
        rest = self._context.trailing[self._rule.path] = tuple(shaped[-1].shape[1:])
        shapes = _shapes(found, rest)
        return self._leaf(dtype, len(found), int(abs(shapes.prod(axis=1)).sum()), pieces, ndim, [shapes])

    def _shapeless(self, rows: Sequence[AnyArray | None], dtype: str) -> Leaf:
        """Rows like `torch.Tensor([])`. Their dtype stands only until a row with a shape comes."""
        if self._may_stay_unsettled():
            wanted = self._rule.field.dtype if self._rule.named else None
            return self._leaf(wanted or self._wanted(dtype) or dtype, len(rows), 0, (), None)
        known = self._known
        ndim = (known and known.row_ndim) or 1
        latest = self._context.trailing.get(self._rule.path, ())
        rest = known.row_shape[1:] if known and known.row_shape else latest
        rest = rest if len(rest) == ndim - 1 else (0,) * (ndim - 1)
        return self._leaf(None, len(rows), 0, (), ndim, [_shapes(rows, rest)])

    def _lists(self, rows: Sequence[Any]) -> Leaf:
        ndim, kinds = lists.nesting(rows)
        if ndim == 1 and text.dtype_of(kinds) == "str":
            return self._texts("str_list", rows)
        if not lists.all_numbers(kinds):
            names = " and ".join(sorted(kind.__name__ for kind in kinds))
            fix = "Make one string of each list, as with json.dumps" if str in kinds else "Convert it"
            expected = "lists of numbers, equally deep, or flat lists of strings"
            raise UnsuitableError(expected, f"lists {ndim} deep that hold {names}", fix)
        if not kinds:  # only empty lists, which settle nothing that they need not
            known = self._known.row_ndim if self._known else None
            if ndim == 1 and self._may_stay_unsettled():
                return self._leaf(None, len(rows), 0, (), None)
            ndim = max(ndim, known or 0)
            return self._leaf(None, len(rows), 0, (), ndim, lists.list_shapes(rows, ndim))
        dtype, pieces = self._numbers(lists.list_elements(rows, ndim), kinds)
        size = sum(map(len, filter(None, lists.list_elements(rows, ndim - 1))))
        return self._leaf(dtype, len(rows), size, pieces, ndim, lists.list_shapes(rows, ndim))

    def _numbers(self, numbers: Iterable[object], kinds: set[type]) -> tuple[str, Iterator[np.ndarray]]:
        found = lists.number_dtype(kinds, self._known.dtype if self._known else None)
        cast = self._cast_of(found)
        groups = lists.number_pieces(numbers, found)
        return cast.dtype, (piece for group in groups for piece in cast.pieces(group))

    def _text_array(self, array: np.ndarray) -> Leaf:
        kinds = set(map(type, array.flat)) - {lists.NONE}
        if array.ndim == 2 and array.dtype.kind != "S":
            return self._items(array.tolist())
        if array.ndim > 1 or not (text.dtype_of(kinds) or (array.dtype.kind != "O" and not array.size)):
            got = f"an array of dtype {array.dtype} and shape {array.shape}"
            raise UnsuitableError("numbers, or a string or a row of strings for each sample", got)
        if not array.size:
            return self._leaf("bytes" if array.dtype.kind == "S" else "str", 0, 0, (), 1)
        return self._items(array) if array.ndim else self._lone(array.item())  # type: ignore[arg-type]

    def _array(self, value: object) -> AnyArray:
        if arrays.is_lazy_block(value):
            self.lazy = True
            return value
        if not (is_array(value) or isinstance(value, list | tuple) or lists.is_number(type(value))):
            raise UnsuitableError("a tensor, an array, numbers or strings", f"a {type(value).__name__}")
        array = lists.as_array(value) if isinstance(value, list | tuple) else arrays.checked(value)
        containers.check_attributes(value)
        self.on_gpu = self.on_gpu or arrays.on_gpu(array)
        return array

    def _may_stay_unsettled(self) -> bool:
        """Whether empty rows can be stored with no columns, which leaves their number of axes open."""
        known = self._known.row_ndim if self._known else None
        return known is None and self._scope == Scope.SAMPLE and not self._optional

    def _is_one_row(self, shape: Shape) -> bool:
        known = self._known
        if known is None or known.scope == Scope.BATCH or known.dtype in dtypes.TEXT:
            return False
        if known.row_ndim != len(shape):
            return False
        self.squeezed = known.row_shape is None and bool(shape)
        return known.row_shape in (None, shape)

    def _cast_for(self, array: AnyArray) -> Cast:
        if not arrays.is_lazy(array):
            return self._cast_of(arrays.dtype_name(array.dtype))
        kind = self._context.reader.stream(array).type
        return self._cast_of(kind.read_as, kind)

    def _cast_of(self, found: str, stored: FieldType | None = None) -> Cast:
        """How to store values of the dtype `found`. `stored` is their type in another cache, if any."""
        rule, known = self._rule, self._known or self._context.elsewhere.get(self._rule.path)
        known = known if known and known.dtype else None
        dtype = self._wanted(found)
        if rule.topk_part == "indices":
            self._cast = Cast(dtype or found, "int64")
        elif dtype is None and stored and stored.dtype and not (known and known.dtype == found):
            self._cast = Cast(stored.dtype, stored.read_dtype, stored.packed_topk)
        elif rule.topk_part == "values" and dtype in topk.UNITS:
            # A field that an earlier release began stays unpacked.
            packs = known is None or known.packed_topk
            self._cast = Cast(dtype, "float32", (rule.field.topk or 0) if packs else 0)
        else:
            narrows = dtype in dtypes.INTEGERS and not np.can_cast(found, dtype)
            self._cast = Cast(dtype or found, found if narrows else None)
        return self._cast

    def _wanted(self, found: str) -> str | None:
        """The `Field`'s dtype, if it applies to values of the dtype `found`."""
        wanted: str | None = self._rule.field.dtype
        if wanted is None:
            return None
        narrows = wanted in dtypes.INTEGERS
        suits = found in (dtypes.INTEGERS if narrows else dtypes.FLOATS)
        if self._rule.named and not suits:
            expected = f"{'integers' if narrows else 'floats'}, for Field(dtype={wanted!r})"
            raise UnsuitableError(expected, found, "Drop that option")
        return wanted if suits and (self._rule.named or not narrows) else None

    def _leaf(
        self,
        dtype: str | None,
        rows: int,
        size: int,
        pieces: Iterable[AnyArray],
        row_ndim: int | None = None,
        shapes: Iterable[np.ndarray] = (),
        *,
        row_shape: Shape | None = None,
    ) -> Leaf:
        """A dense leaf has a `row_shape`. A ragged one has a `row_ndim`, and `shapes`."""
        rule, optional, stacked = self._rule, self._optional, row_shape is not None
        if row_shape is not None:
            row_ndim = len(row_shape)
        if (row_ndim or 0) > MAX_ROW_NDIM:
            raise UnsuitableError(f"at most {MAX_ROW_NDIM + 1} axes", "more", "Flatten some")
        chunks = tuple(rule.field.chunks or ())
        if chunks and row_shape is not None and len(chunks) != len(row_shape) + 1:
            if rule.named:
                got = f"shape {(rows, *row_shape)}"
                raise UnsuitableError(
                    f"{len(chunks)} axes, for Field(chunks={chunks})", got, "Correct chunks"
                )
            chunks = ()  # a pattern's chunks apply to the fields that they fit
        if optional and row_shape is not None:
            shapes = [np.broadcast_to(np.array(row_shape or (1,), np.int64), (rows, row_ndim or 1))]
            row_shape = None
        cast = self._cast or Cast("uint8")
        read = (cast.read_dtype, cast.packed_topk)
        kind = FieldType(self._keys, self._scope, dtype, row_ndim, row_shape, optional, stacked, *read)
        if k := cast.packed_topk:
            kind, shapes, size = topk.as_stored(kind), list(map(topk.stored_shapes, shapes)), size + size // k
        nbytes = size * dtypes.stored(dtype).itemsize if dtype else 0
        leaf = Leaf(rule.path, kind, rows, nbytes, pieces, shapes, chunks or None, rule.field.compression)
        if self.on_gpu:
            leaf.pieces, leaf.check = cast.reporting(pieces), cast.check
        return leaf


def _is_text(array: AnyArray) -> bool:
    return isinstance(array, np.ndarray) and dtypes.is_text(array.dtype)


def _shapes(rows: Sequence[AnyArray | None], rest: Shape) -> np.ndarray:
    """Each row's shape. A shapeless one gets `rest` as its other axes."""
    width = 1 + len(rest)
    stand_ins: dict[Shape | None, Shape] = {None: (-1,) * width, (): (1,), (0,): (0, *rest)}
    shapes = (None if row is None else row.shape for row in rows)
    axes = itertools.chain.from_iterable(stand_ins.get(shape, shape) or () for shape in shapes)
    return np.fromiter(axes, np.int64, len(rows) * width).reshape(-1, width)
