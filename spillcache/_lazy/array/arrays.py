"""`LazyArray` and `RaggedArray`, and what they share so that one line of analysis serves both."""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from spillcache._base import checks, dtypes, printing
from spillcache._base.extras import require
from spillcache._base.selections import Axes, Shape, as_key, as_slice, axes_of, cuts
from spillcache._lazy import operations, softmax, stored
from spillcache._lazy.array import exports, functions, operands
from spillcache._lazy.array.operators import Operators
from spillcache._lazy.array.output import Device, Output
from spillcache._lazy.array.reducing import Lazy
from spillcache._lazy.graph import keys
from spillcache._lazy.graph.evaluation import read_only
from spillcache._lazy.graph.source import Source, pickled
from spillcache._lazy.nodes.expressions import cast
from spillcache._lazy.nodes.shaping import in_order, moved, reshaped, transposed
from spillcache._lazy.numpy import calls
from spillcache._lazy.passes import epochs, indexing, iteration, tiling
from spillcache._lazy.ragged.rectangular import padded
from spillcache._lazy.ragged.source import Ragged, RowObjects

if TYPE_CHECKING:
    import dask.array

_MAX_LOADED_MASK = 1 << 20  # loading a short mask of rows first lets the read skip chunks


class Array(Operators):
    """A lazy array of either kind. Axis 0 is its rows."""

    def __reduce__(self) -> tuple[object, ...]:
        return pickled([self._source], type(self), self._source, self._output)

    def __len__(self) -> int:
        return self._source.shape[0]

    def __bool__(self) -> bool:
        raise ValueError(f"the truth value of a {type(self).__name__} is ambiguous. Use .any() or .all().")

    def __contains__(self, value: object) -> bool:
        """As in NumPy, whether any element equals `value`. `None` stands for a missing row."""
        if self.dtype == object and self.ndim == 1:
            return any(row == value for (row,) in iteration.rows([self._shown]))
        if value is None:
            return self._source.optional and bool((self.shapes < 0).any())  # type: ignore[attr-defined]
        return bool((self == value).any())

    def __repr__(self) -> str:
        facts = self._source.facts()
        title = f"{type(self).__name__} {printing.printable(facts.name)}".rstrip()
        return f"<{title}: {', '.join(facts.phrases())}>"

    def _repr_html_(self) -> str:
        facts = self._source.facts()
        return printing.html(type(self).__name__, facts.name, facts.phrases(), [], (), [])

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """polars takes a view for a mapping, and asks each of its arrays for this."""
        require("pyarrow", "arrow")
        from spillcache._lazy.array import arrow

        return arrow.chunked_array(self._source).__arrow_c_stream__(requested_schema)

    def __iter__(self) -> Iterator[Any]:
        return (self._output(row) for (row,) in iteration.rows([self._shown]))

    @property
    def dtype(self) -> np.dtype:
        """NumPy's dtype, also after `torch()`. Strings are `object`."""
        return self._source.row_dtype

    @property
    def stored_dtype(self) -> np.dtype:
        """The dtype that a field's values take on disk. For a computed array it is `dtype`."""
        return stored.stored_dtype(self._source)

    @functools.cached_property
    def _shown(self) -> Source:
        """What indexing and iteration read."""
        return self._output.source(self._source)

    @property
    def ndim(self) -> int:
        return self._source.ndim

    @property
    def lazy(self) -> Lazy:
        """Indexing and reductions that stay lazy, as in `a.lazy[:, 1:]` and `a.lazy.argmax(axis=1)`."""
        return Lazy(self)

    def torch(self, device: Device = None) -> Self:
        """The same array, giving tensors when indexed or iterated. Reductions still give NumPy's results."""
        return type(self)(self._source, Output(True, device))

    def histogram(
        self, bins: ArrayLike, range: tuple[float, float] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Counts and edges, as `np.histogram` gives them. Without `range` or edges it takes two passes."""
        if isinstance(bins, str):
            raise TypeError(
                f"bins must be a number of bins or their edges, got {bins!r}, which needs all the data"
            )
        return np.histogram(self._wrap(operations.widened(self._source)), bins, range)

    # Rows and tokens

    @functools.cached_property
    def joined(self) -> "LazyArray":
        """The rows joined along their first axis, such as tokens by hidden size. The others must agree."""
        return LazyArray(operations.joined(self._numbers("joined")), self._output)

    def regroup(self, values: ArrayLike) -> Any:
        """Values that line up with `joined`, cut back into this array's rows."""
        like = self._numbers("regroup")
        return self._wrap(operations.regrouped(like, operands.array(values, like.budget)))

    def ravel(self, order: str = "C") -> "LazyArray":
        """All values, along one axis."""
        source = self._source
        if isinstance(source, Ragged):
            checks.one_of("the order of a ragged array", order, ("C", "A", "K"))
        else:
            source = in_order(source, order)
        return LazyArray(operations.raveled(source), self._output)

    flatten = ravel

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """Where each row begins in `joined`, with the total last. It is read-only."""
        found = self._numbers("offsets").offsets
        offsets = np.full(len(self) + 1, found.total)
        for rows in cuts(range(len(self))):
            offsets[as_slice(rows)] = found.spans(rows)[0]
        return read_only(offsets)

    # Expressions

    def astype(self, dtype: DTypeLike) -> Self:
        return self._like(operations.converted(self._source, dtype))

    def clip(self, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Any:
        return self._apply(np.clip, self, min, max)

    def round(self, decimals: int = 0) -> Self:
        return self._like(
            operations.elementwise(functools.partial(np.round, decimals=decimals), [self._source])
        )

    def softmax(self, axis: Axes = -1) -> Self:
        """Lazy and stable, as are `log_softmax` and `logsumexp`. Narrower floats give float32."""
        return self._like(softmax.softmax(self._source, axis))

    def log_softmax(self, axis: Axes = -1) -> Self:
        return self._like(softmax.log_softmax(self._source, axis))

    def logsumexp(self, axis: Axes = -1, keepdims: bool = False) -> Any:
        """A number, if no axis is left."""
        result, axes = softmax.logsumexp(self._source, axis), axes_of(axis, self.ndim)
        if keepdims:
            return self._wrap(result)
        key = tuple(0 if at in axes else slice(None) for at in range(self.ndim))
        return indexing.read(result, key) if len(axes) == self.ndim else self._wrap(result).lazy[key]

    def map_rows(self, fn: Callable[..., object], *others: object, ragged: bool = False) -> Any:
        """A lazy array of `fn` applied to one row of this array, and of each of `others`, at a time.

        Results of differing shapes, or `None`, need `ragged=True`. `fn` is called as `map` calls it.
        """
        sources = [self._source, *(operands.rows(other, self._source.budget) for other in others)]
        return self._public(functions.map_rows(fn, sources, self._output, ragged))

    def _wrap(self, source: Source) -> Any:
        return wrap(source, self._output)

    def _like(self, source: Source) -> Self:
        """The public array for a source of this one's kind, dense or ragged."""
        return type(self)(source, self._output)

    def _numbers(self, member: str) -> Source:
        """The source, for a member that needs rows of numbers."""
        return self._source


class LazyArray(Array):
    """A field, or an expression over fields, that is read only when it is indexed or reduced.

        logits[10_000:10_032]                              # reads only those chunks
        (logits.lazy.argmax(axis=1) == label).mean()       # streams, within the view's budget
        logits.map(nll, label).mean()

    Operators, ufuncs and the methods that change the shape or dtype are lazy. Floats are summed in float64.
    """

    @property
    def shape(self) -> Shape:
        return self._source.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            of_ndarray = hasattr(np.ndarray, name) and not name.startswith("_")
            hint = f". Load it first, as in a[:].{name}, or stream it with a.map(...)" if of_ndarray else ""
            raise AttributeError(f"a LazyArray has no {name!r}{hint}")

    # Reading

    def __getitem__(self, key: object) -> Any:
        large = self.ndim > 1 or len(self) > _MAX_LOADED_MASK
        if large and isinstance(key, LazyArray) and key.dtype == bool and key.shape == self.shape:
            return self._output(indexing.read_masked(self._shown, key._source))
        return self._output(indexing.read(self._shown, operands.key_of(self._source, key)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a LazyArray cannot become an ndarray without a copy")
        source = self._source
        if dtype is not None and np.dtype(dtype) != self.dtype and np.dtype(dtype).itemsize:
            source = cast(source, dtype)
        return calls.load(source)

    def tolist(self) -> Any:
        return self.__array__().tolist()

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> object:
        if copy is False:
            raise BufferError("a LazyArray cannot be exported without a copy")
        values = calls.load(stored.for_tensors(self._source))
        # NumPy cannot export bfloat16 or float8.
        return (Output(True)(values) if values.dtype.name in dtypes.AS_BITS else values).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __arrow_array__(self, type: object = None) -> object:
        import pyarrow  # which is what calls this

        from spillcache._lazy.array import arrow

        values = calls.load(stored.as_read(self._source))
        array = arrow.nested(pyarrow.array(values.reshape(-1), type if self.ndim == 1 else None), self.shape)
        return array if type is None else array.cast(type)

    def iter_batches(
        self, size: int, *, shuffle: bool = False, seed: int | None = None, drop_last: bool = False
    ) -> Iterator[Any]:
        """Arrays of `size` rows, read ahead. A shuffle mixes randomly chosen chunks within the budget."""
        batches = epochs.batches([self._shown], size, shuffle, seed, drop_last)
        return (self._output(block) for (block,) in batches)

    def to_dask(self, dtype: DTypeLike | None = None) -> "dask.array.Array":
        """A Dask array, whose blocks fit the view's budget and can be read by other processes."""
        source = stored.as_read(self._source) if dtype is None else operations.converted(self._source, dtype)
        return exports.dask_array(source)

    # What a RaggedArray has, so that one piece of code serves both

    @property
    def shapes(self) -> np.ndarray:
        """Each row's shape."""
        return np.broadcast_to(np.array(self.shape[1:], np.int64), (len(self), self.ndim - 1))

    def padded(self, value: ArrayLike, side: str = "right") -> "LazyArray":
        """This array, whose rows need no padding."""
        checks.one_of("side", side, ("right", "left"))
        return self

    # Shapes

    def reshape(self, *shape: int | Sequence[int], order: str = "C") -> "LazyArray":
        stand_in: Any = np.empty(self.shape, "V0")  # it takes no memory, and NumPy checks the arguments
        if not (new := stand_in.reshape(*shape, order=order).shape):
            raise ValueError("a lazy array has at least one axis. For its one value, use squeeze().")
        if (source := in_order(self._source, order)) is self._source and order not in ("F", "f"):
            return self._like(reshaped(source, new))
        return self._like(transposed(reshaped(source, new[::-1])))

    def transpose(self, *axes: Any) -> "LazyArray":
        given = axes[0] if len(axes) == 1 and not isinstance(axes[0], numbers.Integral) else axes or None
        picks = range(self.ndim)[::-1] if given is None else normalize_axis_tuple(given, self.ndim)
        if len(picks) != self.ndim:
            raise ValueError(f"axes don't match array: it has {self.ndim}, got {given}")
        return self._like(moved(self._source, picks))

    @property
    def T(self) -> "LazyArray":  # noqa: N802
        return self.transpose()

    def swapaxes(self, axis1: int, axis2: int) -> "LazyArray":
        a, b = (normalize_axis_index(axis, self.ndim) for axis in (axis1, axis2))
        return self.transpose([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    def squeeze(self, axis: Axes = None) -> Any:
        """The value itself, if no axis is left."""
        if not (shape := np.broadcast_to(False, self.shape).squeeze(axis).shape):
            return self[(0,) * self.ndim]
        return self._like(reshaped(self._source, shape))

    def map(self, fn: Callable[..., object], *others: object, block_rows: int | None = None) -> Any:
        """A lazy array of `fn` applied to matching blocks of rows of this array and of `others`.

        `fn` keeps the row count, and may change the dtype and the other axes. If it gives a tuple or a dict,
        so does `map`. It is called now on the first row, to learn all that, and later on blocks of at most
        `block_rows` in any order, from several threads. After `torch()` it is given tensors.
        """
        sources = [self._source, *(operands.array(other, self._source.budget) for other in others)]
        return self._public(functions.map_blocks(fn, sources, self._output, block_rows))


class RaggedArray(Array):
    """A field whose rows each have a shape of their own. A row of an optional field may be `None`.

        tokens[3]            # one array
        tokens[3, :, 90]     # reads only that part of it
        tokens[:8]           # a list
        tokens.mean(axis=1)  # one vector for each sample

    Axis 0 is the samples, and axis 1 each row's first axis.
    """

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """Refuse at once, or NumPy would load every row before it found that they differ."""
        raise self._source.not_one_array()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            of_dense = hasattr(LazyArray, name) and not name.startswith("_")
            hint = f". Use its .joined.{name} or .padded(value).{name}, or .map_rows(fn)" if of_dense else ""
            raise AttributeError(f"a RaggedArray has no {name!r}{hint}")

    def __getitem__(self, key: object) -> Any:
        source = self._shown
        if isinstance(key, RaggedArray):  # as for a dense array, the elements that a mask chooses
            if key.dtype != bool:
                raise IndexError(f"a ragged array as an index must hold booleans, got {key.dtype}")
            values, mask = (self._wrap(each).ravel() for each in operations.broadcast(source, key._source))
            return values[mask]
        key = operands.key_of(self._source, key)
        first, *inner = key if isinstance(key, tuple) and key else (key,)
        if first is ...:
            first, inner = slice(None), [..., *inner]
        rows = keys.rows_of(first, len(self))
        if isinstance(rows, int) and not inner and (row := source.row(rows)) is not NotImplemented:
            return self._output(row)
        if inner:
            if not isinstance(source, Ragged) or not source.row_ndim:
                raise IndexError(f"too many indices: each row of {self._source.name} is a single value")
            source = RowObjects(source, tuple(inner))
        box = (range(rows, rows + 1) if isinstance(rows, int) else rows,)
        found = self._output.rows(tiling.load(source, box))
        return found[0] if isinstance(rows, int) else found

    def tolist(self) -> list[Any]:
        rows = calls.load(self._source)
        return [row.tolist() if isinstance(row, np.ndarray | np.generic) else row for row in rows]

    @functools.cached_property
    def shapes(self) -> np.ndarray:
        """Each row's shape, read-only, and -1s for a row that is `None`. A number counts as shape (1,)."""
        source = self._numbers("shapes")
        shapes = np.empty((len(self), max(source.row_ndim, 1)), np.int64)
        for rows, page in source.shape_pages():
            shapes[as_key(rows)] = page
        return read_only(shapes)

    def reshape(self, *shape: int | Sequence[int]) -> LazyArray:
        """All rows as one array, as in `reshape(-1, vocabulary)`. Only axes that never vary can be kept."""
        source = self._numbers("reshape")
        first, *rest = np.ravel(np.array(shape)).tolist() or [None]
        fixed = list(itertools.takewhile(lambda length: length is not None, source.row_shape[::-1]))
        if first != -1 or min(rest, default=1) < 1 or math.prod(filter(None, fixed)) % math.prod(rest):
            raise ValueError(
                f"{self._source.name} has shape {source.full_shape}, so a reshape must merge the axes "
                f"that vary into a first one of -1, got {(first, *rest)}. Use padded(value) or map_rows."
            )
        tokens = None not in source.row_shape[1:] and tuple(rest) == source.row_shape[1:]
        return self.joined if tokens else self.ravel().reshape(-1, *rest)

    def padded(self, value: ArrayLike, side: str = "right") -> LazyArray:
        """The rows padded with `value` to the largest on every axis, on the "right" or the "left"."""
        checks.one_of("side", side, ("right", "left"))
        return LazyArray(padded(self._numbers("padded"), value, side), self._output)

    def _numbers(self, member: str) -> Ragged:
        if not isinstance(self._source, Ragged):
            raise TypeError(f"{member} needs rows of numbers, and {self._source.name} holds strings")
        return self._source


def wrap(source: Source, output: Output) -> LazyArray | RaggedArray:
    """The public array for a source."""
    return (RaggedArray if isinstance(source, Ragged) else LazyArray)(source, output)
