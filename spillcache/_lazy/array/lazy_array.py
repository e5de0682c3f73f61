"""`LazyArray`."""

import math
import numbers
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from spillcache._base import checks, dtypes
from spillcache._base.selections import Shape
from spillcache._lazy.array import exports, functions, operands, protocols
from spillcache._lazy.array.arrays import Array, require_c_order
from spillcache._lazy.array.output import Output
from spillcache._lazy.array.reducing import Axes
from spillcache._lazy.graph import alignment
from spillcache._lazy.nodes.expressions import cast
from spillcache._lazy.nodes.shaping import moved, reshaped
from spillcache._lazy.passes import indexing, iteration

_MAX_LOADED_MASK = 1 << 20  # loading a short mask of rows first lets the read skip chunks


class LazyArray(Array):
    """A field, or an expression over fields, that is read only when it is indexed or reduced.

        logits[10_000:10_032]                              # reads only those chunks
        (logits.lazy.argmax(axis=1) == label).mean()       # streams, within the view's budget
        logits.map(nll, label).mean()

    Operators, ufuncs and the methods that change the shape or dtype are lazy. An ndarray operand is not
    copied, so leave it unchanged until the result has been read. Floats are summed in float64.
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

    def __bool__(self) -> bool:
        raise ValueError("the truth value of a LazyArray is ambiguous. Use .any() or .all().")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            of_ndarray = hasattr(np.ndarray, name) and not name.startswith("_")
            hint = f". Load it first, as in a[:].{name}, or stream it with a.map(...)" if of_ndarray else ""
            raise AttributeError(f"a LazyArray has no {name!r}{hint}")

    # Reading

    def __getitem__(self, key: Any) -> Any:
        lazy_mask = isinstance(key, LazyArray) and key.dtype == bool and key.shape == self.shape
        if lazy_mask and (self.ndim > 1 or len(self) > _MAX_LOADED_MASK):
            alignment.warn_if_misaligned([self._source.origin, key._source.origin])
            return self._output(indexing.read_masked(self._source, key._source))
        return self._output(indexing.read(self._source, operands.key(key, self._source.origin)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a LazyArray cannot become an ndarray without a copy")
        source = self._source
        if dtype is not None and np.dtype(dtype) != self.dtype and np.dtype(dtype).itemsize:
            source = cast(source, dtype)
        return protocols.load_for_caller(source)

    def tolist(self) -> Any:
        return self.__array__().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        values = self.__array__()
        # NumPy cannot export bfloat16 or float8.
        return (Output(True)(values) if self.dtype.name in dtypes.AS_BITS else values).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __arrow_array__(self, type: Any = None) -> Any:
        values = self.__array__(np.float32 if self.dtype.name in dtypes.AS_BITS else None)
        pyarrow = sys.modules["pyarrow"]  # which is what calls this
        array = pyarrow.array(values.reshape(-1), type if self.ndim == 1 else None)
        for length in reversed(self.shape[1:]):
            array = pyarrow.FixedSizeListArray.from_arrays(array, length)
        return array if type is None else array.cast(type)

    def iter_batches(
        self, size: int, *, shuffle: bool = False, seed: int | None = None, drop_last: bool = False
    ) -> Iterator[Any]:
        """Arrays of `size` rows, read ahead. A shuffle mixes randomly chosen chunks within the budget."""
        return (
            self._output(block)
            for (block,) in iteration.batches([self._source], size, shuffle, seed, drop_last)
        )

    def to_dask(self, dtype: Any = None) -> Any:
        """A Dask array, whose blocks fit the view's budget and can be read by other processes.

        Without `dtype`, bfloat16 and float8 become float32, since Dask would add in them.
        """
        if dtype is None:
            dtype = np.float32 if self.dtype.name in dtypes.AS_BITS else self.dtype
        return exports.dask_array(self._source if dtype == self.dtype else cast(self._source, dtype))

    # What a RaggedArray has, so that one piece of code serves both

    @property
    def shapes(self) -> np.ndarray:
        """Each row's shape."""
        return np.broadcast_to(np.array(self.shape[1:], np.int64), (len(self), self.ndim - 1))

    def padded(self, value: Any, side: str = "right") -> "LazyArray":
        """This array, whose rows need no padding."""
        checks.one_of("side", side, ("right", "left"))
        return self

    # Shapes

    def reshape(self, *shape: Any, order: str = "C") -> "LazyArray":
        """It keeps the rows, or merges or splits them, as in `reshape(-1, vocabulary)`."""
        require_c_order(order)
        # NumPy itself checks the shape, on an array that takes no memory.
        new = np.broadcast_to(False, self.shape).reshape(*shape).shape
        if not new or (self.size and new[0] % len(self) and len(self) % new[0]):
            raise ValueError(
                f"a reshape from {self.shape} to {new} cannot be lazy, since it neither keeps, merges nor "
                f"splits the rows. Load the array first, as in a[:].reshape{new}."
            )
        return LazyArray(reshaped(self._source, new), self._output)

    def transpose(self, *axes: Any) -> "LazyArray":
        given = axes[0] if len(axes) == 1 and not isinstance(axes[0], numbers.Integral) else axes or None
        picks = range(self.ndim)[::-1] if given is None else normalize_axis_tuple(given, self.ndim)
        if len(picks) != self.ndim:
            raise ValueError(f"axes don't match array: it has {self.ndim}, got {given}")
        return LazyArray(moved(self._source, picks), self._output)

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
        return LazyArray(reshaped(self._source, shape), self._output)

    def map(self, fn: Callable[..., Any], *others: Any, block_rows: int | None = None) -> Any:
        """A lazy array of `fn` applied to matching blocks of rows of this array and of `others`.

        `fn` keeps the row count, and may change the dtype and the other axes. If it gives a tuple or a dict,
        so does `map`. It is called now on the first row, to learn all that, and later on blocks of at most
        `block_rows` in any order, from several threads. After `torch()` it is given tensors.
        """
        sources = [self._source, *map(operands.array, others)]
        return functions.map_blocks(fn, sources, self._output, block_rows)
