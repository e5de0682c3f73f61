"""What `LazyArray` and `RaggedArray` share, so that one line of analysis serves both."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from spillcache._base.master import Master
from spillcache._base.selections import as_key
from spillcache._lazy import operations, softmax
from spillcache._lazy.array import functions, operands, protocols
from spillcache._lazy.array.output import Output, wrap
from spillcache._lazy.array.reducing import Axes, Lazy, Reductions
from spillcache._lazy.graph.source import Source, walk
from spillcache._lazy.nodes.expressions import is_narrow
from spillcache._lazy.operations import dtype_of, ndim_of
from spillcache._lazy.passes import indexing, iteration
from spillcache._lazy.ragged.source import Ragged
from spillcache._view import display
from spillcache._view.exports import arrow

if TYPE_CHECKING:
    from spillcache._lazy.array.lazy_array import LazyArray

_Operator = Callable[["Array", Any], Any]


def _unary(function: Callable[..., Any]) -> Callable[["Array"], Any]:
    return lambda self: self._apply(function, self)


def _binary(function: Callable[..., Any]) -> _Operator:
    return lambda self, other: self._apply(function, self, other)


def _both(function: Callable[..., Any], outputs: int = 1) -> tuple[_Operator, _Operator]:
    return (
        lambda self, other: self._apply(function, self, other, outputs=outputs),
        lambda self, other: self._apply(function, other, self, outputs=outputs),
    )


class Array(Reductions):
    """A lazy array of either kind. Axis 0 is its rows."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (walk([self._source]), type(self), self._source, self._output)

    def __len__(self) -> int:
        return self._source.shape[0]

    def __repr__(self) -> str:
        return display.text(display.of_source(self._source, type(self).__name__))

    def _repr_html_(self) -> str:
        return display.html(display.of_source(self._source, type(self).__name__))

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """polars takes a view for a mapping, and asks each of its arrays for this."""
        return arrow.chunked_array(self._source).__arrow_c_stream__(requested_schema)

    def __iter__(self) -> Iterator[Any]:
        return (self._output(row) for (row,) in iteration.rows([self._source]))

    @property
    def dtype(self) -> np.dtype:
        """NumPy's dtype, also after `torch()`. Strings are `object`."""
        return dtype_of(self._source)

    @property
    def ndim(self) -> int:
        return ndim_of(self._source)

    @property
    def lazy(self) -> Lazy:
        """Indexing and reductions that stay lazy, as in `a.lazy[:, 1:]` and `a.lazy.argmax(axis=1)`."""
        return Lazy(self._source, self._output)

    def torch(self, device: Any = None) -> Self:
        """The same array, giving tensors when indexed or iterated. Reductions still give NumPy's results."""
        return type(self)(self._source, Output(True, device))

    def histogram(self, bins: Any, range: tuple[float, float] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Counts and edges, as `np.histogram` gives them. Without `range` or edges it takes two passes."""
        if isinstance(bins, str):
            raise TypeError(
                f"bins must be a number of bins or their edges, got {bins!r}, which needs all the data"
            )
        values: Any = self.astype(np.float32) if is_narrow(self.dtype) else self
        return np.histogram(values, bins, range)

    # Rows and tokens

    @functools.cached_property
    def joined(self) -> "LazyArray":
        """The rows joined along their first axis, such as tokens by hidden size. The others must agree."""
        joined: LazyArray = self._wrap(operations.joined(self._numbers("joined")))
        return joined

    def regroup(self, values: Any) -> Any:
        """Values that line up with `joined`, cut back into this array's rows."""
        like = self._numbers("regroup")
        return self._wrap(operations.regrouped(like, operands.array(values, like.budget)))

    def ravel(self, order: str = "C") -> "LazyArray":
        """All values, along one axis."""
        require_c_order(order)
        flat: LazyArray = self._wrap(operations.raveled(self._source))
        return flat

    flatten = ravel

    @property
    def offsets(self) -> np.ndarray:
        """Where each row begins in `joined`, with the total last."""
        return self._offsets.copy()

    @functools.cached_property
    def _offsets(self) -> Master:
        source = self._numbers("offsets")
        if not isinstance(source, Ragged):
            return Master(np.arange(len(self) + 1) * math.prod(source.shape[1:2]))
        offsets = np.zeros(len(self) + 1, np.int64)
        for rows, shapes in source.shape_pages():
            offsets[1:][as_key(rows)] = np.maximum(shapes[:, 0], 0)
        return Master(np.cumsum(offsets, out=offsets))

    # Expressions

    def astype(self, dtype: Any) -> Self:
        return type(self)(operations.converted(self._source, dtype), self._output)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return self._apply(np.clip, self, min, max)

    def round(self, decimals: int = 0) -> Any:
        return self._apply(functools.partial(np.round, decimals=decimals), self)

    def softmax(self, axis: Axes = -1) -> Any:
        """Lazy and stable, as are `log_softmax` and `logsumexp`. Narrower floats give float32."""
        return self._wrap(softmax.softmax(self._source, axis))

    def log_softmax(self, axis: Axes = -1) -> Any:
        return self._wrap(softmax.log_softmax(self._source, axis))

    def logsumexp(self, axis: Axes = -1, keepdims: bool = False) -> Any:
        """A number, if no axis is left."""
        result = self._wrap(softmax.logsumexp(self._source, axis))
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim)
        key = tuple(0 if at in axes else slice(None) for at in range(self.ndim))
        return (
            result
            if keepdims
            else indexing.read(result._source, key)
            if all(item == 0 for item in key)
            else result.lazy[key]
        )

    def map_rows(self, fn: Callable[..., Any], *others: Any, ragged: bool = False) -> Any:
        """A lazy array of `fn` applied to one row of this array, and of each of `others`, at a time.

        Results of differing shapes, or `None`, need `ragged=True`. `fn` is called as `map` calls it.
        """
        sources = [self._source, *(operands.rows(other, self._source.budget) for other in others)]
        return functions.map_rows(fn, sources, self._output, ragged)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return protocols.call_ufunc(self, ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: dict[str, Any]) -> Any:
        return protocols.call_function(self, function, args, options)

    def __matmul__(self, other: Any) -> Any:
        return self.__array_ufunc__(
            np.matmul, "__call__", self, other if isinstance(other, Array) else operands.plain(other)
        )

    def __rmatmul__(self, other: Any) -> Any:
        return self.__array_ufunc__(np.matmul, "__call__", operands.plain(other), self)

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

    def _apply(self, function: Callable[..., Any], *values: Any, outputs: int = 1) -> Any:
        found = list(map(operands.operand, values))
        if outputs == 1:
            return self._wrap(operations.elementwise(function, found))
        each = (functools.partial(_one_result, function, output) for output in range(outputs))
        return tuple(self._wrap(operations.elementwise(one, found)) for one in each)

    def _wrap(self, source: Source) -> Any:
        return wrap(source, self._output)

    def _numbers(self, member: str) -> Source:
        """The source, for a member that needs rows of numbers."""
        return self._source


def _one_result(function: Callable[..., Any], output: int, *blocks: Any) -> Any:
    return function(*blocks)[output]


def require_c_order(order: str) -> None:
    if order != "C":
        raise ValueError(f"only order 'C' can be lazy, got {order!r}. Load the array first, with a[:].")


def _unpickle(graph: list[Source], kind: type[Array], source: Source, output: Output) -> Array:
    return kind(source, output)
