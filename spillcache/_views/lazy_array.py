"""`LazyArray`."""

import contextvars
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from spillcache._base import checks, machine
from spillcache._base.selections import Shape, everything
from spillcache._batch.arrays import as_numpy
from spillcache._compute import indexing, iteration, reductions, tiling
from spillcache._compute.expressions import Constant, Elementwise, JoinedDense, Mapped
from spillcache._compute.source import Source
from spillcache._views import display, exports
from spillcache._views.output import NUMPY, Output

Axes = int | tuple[int, ...] | None
_Operator = Callable[["LazyArray", Any], Any]

_MAX_LOADED_MASK = 1 << 20  # loading a short mask of rows first lets the read skip chunks
# NumPy functions that are not ufuncs, but are elementwise with this many positional arguments.
_ELEMENTWISE: dict[Any, tuple[int, ...]] = {
    np.where: (3,),
    np.clip: (1, 3),
    np.round: (1, 2),
    np.nan_to_num: (1,),
    np.isclose: (2,),
}
# How many times its size a load must find free. NumPy's functions, such as median, copy what they load.
_copies = contextvars.ContextVar("copies", default=1)


def _unary(function: Callable[..., Any]) -> Callable[["LazyArray"], Any]:
    return lambda self: self._apply(function, self)


def _binary(function: Callable[..., Any]) -> _Operator:
    return lambda self, other: self._apply(function, self, other)


def _both(function: Callable[..., Any], outputs: int = 1) -> tuple[_Operator, _Operator]:
    return (
        lambda self, other: self._apply(function, self, other, outputs=outputs),
        lambda self, other: self._apply(function, other, self, outputs=outputs),
    )


class LazyArray:
    """A field, or an expression over fields, that is read only when it is indexed or reduced.

        logits[10_000:10_032]                              # reads only those chunks
        (logits.argmax(axis=1) == label).mean()            # streams, within the view's budget
        logits.map(nll, label).mean()

    Operators, ufuncs and `astype` are lazy. An ndarray operand is not copied, so leave it unchanged
    until the result has been read. Floats are summed in float64.
    """

    def __init__(self, source: Source, output: Output = NUMPY) -> None:
        self._source = source
        self._output = output

    @property
    def shape(self) -> Shape:
        return self._source.shape

    @property
    def dtype(self) -> np.dtype:
        """NumPy's dtype, also after `torch()`. Strings are `object`."""
        return self._source.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return display.text(display.of_source(self._source, "LazyArray"))

    def _repr_html_(self) -> str:
        return display.html(display.of_source(self._source, "LazyArray"))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            of_ndarray = hasattr(np.ndarray, name) and not name.startswith("_")
            hint = f". Load it first, as in a[:].{name}, or stream it with a.map(...)" if of_ndarray else ""
            raise AttributeError(f"a LazyArray has no {name!r}{hint}")

    # Reading

    def __getitem__(self, key: Any) -> Any:
        lazy_mask = isinstance(key, LazyArray) and key.dtype == bool and key.shape == self.shape
        if lazy_mask and (self.ndim > 1 or len(self) > _MAX_LOADED_MASK):
            return self._output(indexing.read_masked(self._source, key._source))
        return self._output(indexing.read(self._source, key))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a LazyArray cannot become an ndarray without a copy")
        source = self._source
        if dtype is not None and np.dtype(dtype) != self.dtype and np.dtype(dtype).itemsize:
            source = reductions.cast(source, dtype)
        machine.require_memory(_copies.get() * self.size * source.dtype.itemsize, "loading this array")
        return tiling.load(source, everything(self.shape))

    def __iter__(self) -> Iterator[Any]:
        return (self._output(row) for (row,) in iteration.rows([self._source]))

    def iter_batches(
        self, size: int, *, shuffle: bool = False, seed: int | None = None, drop_last: bool = False
    ) -> Iterator[Any]:
        """Arrays of `size` rows, read ahead. A shuffle mixes randomly chosen chunks within the budget."""
        return (
            self._output(block)
            for (block,) in iteration.batches([self._source], size, shuffle, seed, drop_last)
        )

    def torch(self, device: Any = None) -> "LazyArray":
        """The same array, giving tensors when indexed or iterated. Reductions still give NumPy's results."""
        return LazyArray(self._source, Output(True, device))

    def to_dask(self) -> Any:
        """A Dask array, whose blocks fit the view's budget and can be read by other processes."""
        return exports.dask_array(self._source)

    # What a RaggedArray has, so that one piece of code serves both

    @property
    def shapes(self) -> np.ndarray:
        """Each row's shape."""
        return np.broadcast_to(np.array(self.shape[1:], np.int64), (len(self), self.ndim - 1))

    @property
    def offsets(self) -> np.ndarray:
        """Where each row begins in `joined`, with the total last."""
        return np.arange(len(self) + 1) * (self.shape[1] if self.ndim > 1 else 1)

    @property
    def joined(self) -> "LazyArray":
        """The rows joined along their first axis, such as tokens by hidden size."""
        return LazyArray(JoinedDense(self._source), self._output) if self.ndim > 1 else self

    def padded(self, value: Any, side: str = "right") -> "LazyArray":
        """This array, whose rows need no padding."""
        checks.one_of("side", side, ("right", "left"))
        return self

    # Reductions

    def sum(
        self,
        axis: Axes = None,
        dtype: Any = None,
        out: np.ndarray | None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        return self._reduce("sum", axis, out, keepdims, where, dtype=dtype, initial=initial)

    def mean(
        self,
        axis: Axes = None,
        dtype: Any = None,
        out: np.ndarray | None = None,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Any:
        return self._reduce("mean", axis, out, keepdims, where, dtype=dtype)

    def std(
        self,
        axis: Axes = None,
        dtype: Any = None,
        out: np.ndarray | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Any:
        return self._reduce("std", axis, out, keepdims, where, dtype=dtype, ddof=ddof)

    def var(
        self,
        axis: Axes = None,
        dtype: Any = None,
        out: np.ndarray | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Any:
        return self._reduce("var", axis, out, keepdims, where, dtype=dtype, ddof=ddof)

    def min(
        self,
        axis: Axes = None,
        out: np.ndarray | None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        return self._reduce("min", axis, out, keepdims, where, initial=initial)

    def max(
        self,
        axis: Axes = None,
        out: np.ndarray | None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        return self._reduce("max", axis, out, keepdims, where, initial=initial)

    def any(
        self, axis: Axes = None, out: np.ndarray | None = None, keepdims: bool = False, *, where: Any = True
    ) -> Any:
        return self._reduce("any", axis, out, keepdims, where)

    def all(
        self, axis: Axes = None, out: np.ndarray | None = None, keepdims: bool = False, *, where: Any = True
    ) -> Any:
        return self._reduce("all", axis, out, keepdims, where)

    def argmin(
        self, axis: int | None = None, out: np.ndarray | None = None, *, keepdims: bool = False
    ) -> Any:
        return self._reduce("argmin", axis, out, keepdims, True)

    def argmax(
        self, axis: int | None = None, out: np.ndarray | None = None, *, keepdims: bool = False
    ) -> Any:
        return self._reduce("argmax", axis, out, keepdims, True)

    def topk(self, k: int, axis: int = -1, largest: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The `k` largest or smallest along an axis, best first, and their positions.

        NaN counts as the largest. Equal values come in no set order.
        """
        return reductions.topk(self._source, k, axis, largest)

    def histogram(self, bins: Any, range: tuple[float, float] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Counts and edges, as `np.histogram` gives them. Without `range` or edges it takes two passes."""
        return reductions.histogram(self._source, bins, range)

    def _reduce(self, name: str, axis: Axes, out: Any, keepdims: bool, where: Any, **options: Any) -> Any:
        where = where if where is True else _operand(where)
        return reductions.reduce(self._source, name, axis, out=out, keepdims=keepdims, where=where, **options)

    # Expressions

    def map(self, fn: Callable[..., Any], *others: Any) -> "LazyArray":
        """A lazy array of `fn` applied to matching blocks of rows of this array and of `others`.

        `fn` keeps the row count, and may change the dtype and the other axes. It is called now on the
        first row, to learn those, and later on blocks in any order, from several threads. It is given
        tensors if this array came from `torch()`.
        """
        sources = [a._source if isinstance(a, LazyArray) else Constant(as_numpy(a)) for a in (self, *others)]
        return LazyArray(
            Mapped(functools.partial(_call_with_output, fn, self._output), sources), self._output
        )

    def astype(self, dtype: Any) -> "LazyArray":
        return LazyArray(reductions.cast(self._source, dtype), self._output)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outs = options.get("out", ())
        if any(isinstance(out, LazyArray) for out in outs) or (method == "at" and inputs[0] is self):
            raise TypeError("a LazyArray is read-only, so it cannot be a ufunc's output")
        if method == "__call__" and not ufunc.signature and not outs and "where" not in options:
            return self._apply(functools.partial(ufunc, **options), *inputs, outputs=ufunc.nout)
        name = next((name for name, fold in reductions.FOLDS.items() if fold is ufunc), None)
        if method == "reduce" and name and inputs[0] is self and not outs:
            return self._reduce(name, **{"axis": 0, "out": None, "keepdims": False, "where": True} | options)
        if ufunc is np.matmul and method == "__call__" and not options and _keeps_rows(self, *inputs):
            return self.map(functools.partial(_times, as_numpy(inputs[1])))
        loaded = {
            key: np.asarray(value) if isinstance(value, LazyArray) else value
            for key, value in options.items()
        }
        return getattr(ufunc, method)(
            *(np.asarray(x) if isinstance(x, LazyArray) else x for x in inputs), **loaded
        )

    def __array_function__(self, function: Any, types: Any, args: Any, options: dict[str, Any]) -> Any:
        if len(args) in _ELEMENTWISE.get(function, ()) and all(map(np.isscalar, options.values())):
            # Blocks are shared within an expression, so nan_to_num must not work in place.
            options = {name: value for name, value in options.items() if name != "copy"}
            return self._apply(functools.partial(function, **options), *args)
        context = contextvars.copy_context()
        context.run(_copies.set, 3)
        return context.run(getattr(function, "_implementation", function), *args, **options)

    def _apply(self, function: Callable[..., Any], *operands: Any, outputs: int = 1) -> Any:
        found = [_operand(operand) for operand in operands]
        if outputs == 1:
            return LazyArray(Elementwise(function, found), self._output)
        return tuple(
            LazyArray(Elementwise(function, found, output), self._output) for output in range(outputs)
        )

    def __bool__(self) -> bool:
        raise ValueError("the truth value of a LazyArray is ambiguous. Use .any() or .all().")

    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __add__, __radd__ = _both(operator.add)
    __sub__, __rsub__ = _both(operator.sub)
    __mul__, __rmul__ = _both(operator.mul)
    __truediv__, __rtruediv__ = _both(operator.truediv)
    __floordiv__, __rfloordiv__ = _both(operator.floordiv)
    __mod__, __rmod__ = _both(operator.mod)
    __divmod__, __rdivmod__ = _both(divmod, outputs=2)
    __pow__, __rpow__ = _both(operator.pow)
    __and__, __rand__ = _both(operator.and_)
    __or__, __ror__ = _both(operator.or_)
    __xor__, __rxor__ = _both(operator.xor)
    __lshift__, __rlshift__ = _both(operator.lshift)
    __rshift__, __rrshift__ = _both(operator.rshift)

    def __matmul__(self, other: Any) -> Any:
        return np.matmul(self, other if isinstance(other, LazyArray) else as_numpy(other))


def _operand(value: Any) -> Any:
    """A source, or a scalar. Python's own stay as they are, so that they do not widen the dtype."""
    if isinstance(value, LazyArray):
        return value._source
    if value is None or isinstance(value, int | float | complex | str | bytes | np.generic):
        return value
    array = as_numpy(value)
    return Constant(array) if array.ndim else array


def _call_with_output(function: Callable[..., Any], output: Output, *blocks: np.ndarray) -> np.ndarray:
    if not output.tensors:
        return as_numpy(function(*blocks))
    import torch

    with torch.no_grad():  # the caller's own does not reach the reading threads
        return as_numpy(function(*map(output, blocks)))


def _keeps_rows(lazy: LazyArray, left: Any, right: Any) -> bool:
    return left is lazy and lazy.ndim > 1 and np.ndim(right) <= 2


def _times(matrix: np.ndarray, block: Any) -> Any:
    return as_numpy(block) @ matrix
