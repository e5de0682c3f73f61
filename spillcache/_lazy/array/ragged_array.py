"""`RaggedArray`."""

import functools
import itertools
import math
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from spillcache._base import checks
from spillcache._base.master import Master
from spillcache._base.selections import as_key
from spillcache._lazy import operations
from spillcache._lazy.array import operands, protocols
from spillcache._lazy.array.arrays import Array
from spillcache._lazy.array.lazy_array import LazyArray
from spillcache._lazy.graph import keys
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.rectangular import padded
from spillcache._lazy.ragged.source import Ragged, RowObjects
from spillcache._view.fields.stored import FieldSource


class RaggedArray(Array):
    """A field whose rows each have a shape of their own. A row of an optional field may be `None`.

        tokens[3]            # one array
        tokens[3, :, 90]     # reads only that part of it
        tokens[:8]           # a list
        tokens.mean(axis=1)  # one vector for each sample

    Axis 0 is the samples, and axis 1 each row's first axis.
    """

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        if self._source.inputs and self.dtype == bool:
            raise ValueError("the truth value of a RaggedArray is ambiguous. Use .any() or .all().")
        return len(self) > 0

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Without this, NumPy would load every row before it found that they differ."""
        raise TypeError(
            f"{self._name} is ragged, so it is not one array. Use its .padded(value) or "
            ".joined, .map_rows(fn), or [:] for a list of its rows."
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            of_dense = hasattr(LazyArray, name) and not name.startswith("_")
            hint = f". Use its .joined.{name} or .padded(value).{name}, or .map_rows(fn)" if of_dense else ""
            raise AttributeError(f"a RaggedArray has no {name!r}{hint}")

    def __getitem__(self, key: Any) -> Any:
        source = self._source
        if isinstance(key, RaggedArray):  # as for a dense array, the elements that a mask chooses
            if key.dtype != bool:
                raise IndexError(f"a ragged array as an index must hold booleans, got {key.dtype}")
            values, mask = (self._wrap(each).ravel() for each in operations.broadcast(source, key._source))
            return values[mask]
        key = operands.key(key, source.origin)
        first, *inner = key if isinstance(key, tuple) and key else (key,)
        if first is ...:
            first, inner = slice(None), [..., *inner]
        rows = keys.rows_of(first, len(self))
        if isinstance(rows, int) and source.quick_rows and not inner:
            return self._output(source.row(rows))
        if inner:
            if not isinstance(source, Ragged) or not source.row_ndim:
                raise IndexError(f"too many indices: each row of {self._name} is a single value")
            source = RowObjects(source, tuple(inner))
        found = self._output.rows(
            tiling.load(source, (range(rows, rows + 1) if isinstance(rows, int) else rows,))
        )
        return found[0] if isinstance(rows, int) else found

    def tolist(self) -> list[Any]:
        rows = protocols.load_for_caller(self._source)
        return [row.tolist() if isinstance(row, np.ndarray | np.generic) else row for row in rows]

    @property
    def shapes(self) -> np.ndarray:
        """Each row's shape, and -1s for a row that is `None`. A single number counts as shape (1,)."""
        return self._shapes.copy()

    @functools.cached_property
    def _shapes(self) -> Master:
        source = self._numbers("shapes")
        shapes = np.empty((len(self), max(source.row_ndim, 1)), np.int64)
        for rows, page in source.shape_pages():
            shapes[as_key(rows)] = page
        return Master(shapes)

    def reshape(self, *shape: Any) -> LazyArray:
        """All rows as one array, as in `reshape(-1, vocabulary)`. Only axes that never vary can be kept."""
        source = self._numbers("reshape")
        first, *rest = np.atleast_1d(shape[0] if len(shape) == 1 else shape).tolist() or [None]
        fixed = list(itertools.takewhile(lambda length: length is not None, source.row_shape[::-1]))
        if first != -1 or min(rest, default=1) < 1 or math.prod(filter(None, fixed)) % math.prod(rest):
            raise ValueError(
                f"{self._name} has shape {operations.shape_of_any(source)}, so a reshape must merge the axes "
                f"that vary into a first one of -1, got {(first, *rest)}. Use padded(value) or map_rows."
            )
        tokens = None not in source.row_shape[1:] and tuple(rest) == source.row_shape[1:]
        return self.joined if tokens else self.ravel().reshape(-1, *rest)

    def padded(self, value: Any, side: str = "right") -> LazyArray:
        """The rows padded with `value` to the largest on every axis, on the "right" or the "left"."""
        checks.one_of("side", side, ("right", "left"))
        return LazyArray(padded(self._numbers("padded"), value, side), self._output)

    @property
    def _name(self) -> str:
        return f"field {self._source.field.path!r}" if isinstance(self._source, FieldSource) else "this array"

    def _numbers(self, member: str) -> Ragged:
        if not isinstance(self._source, Ragged):
            raise TypeError(f"{member} needs rows of numbers, and {self._name} holds strings")
        return self._source
