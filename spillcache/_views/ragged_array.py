"""`RaggedArray`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from spillcache._base import checks
from spillcache._base.selections import as_key
from spillcache._compute import indexing, iteration, keys, tiling
from spillcache._sources.ragged import RaggedSource
from spillcache._sources.rectangular import JoinedRagged, Padded, Row
from spillcache._views import display
from spillcache._views.lazy_array import LazyArray
from spillcache._views.output import NUMPY, Output


class RaggedArray:
    """A field whose rows each have a shape of their own. A row of an optional field may be `None`.

    tokens[3]            # one array
    tokens[3, :, 90]     # reads only that part of it
    tokens[:8]           # a list
    tokens.joined.mean(axis=0)
    """

    def __init__(self, source: RaggedSource, output: Output = NUMPY) -> None:
        self._source = source
        self._output = output
        self._joined: JoinedRagged | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RaggedArray, (self._source, self._output)

    @property
    def dtype(self) -> np.dtype:
        return self._source.row_dtype

    def __len__(self) -> int:
        return self._source.shape[0]

    def __repr__(self) -> str:
        return display.text(display.of_source(self._source, "RaggedArray"))

    def _repr_html_(self) -> str:
        return display.html(display.of_source(self._source, "RaggedArray"))

    def __iter__(self) -> Iterator[Any]:
        return (self._output(row) for (row,) in iteration.rows([self._source]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Without this, NumPy would load every row before it found that they differ."""
        raise TypeError(
            f"field {self._source.field.path!r} is ragged, so it is not one array. Use its .padded(value) or "
            ".joined, or [:] for a list of its rows."
        )

    def __eq__(self, other: object) -> Any:
        """Python would answer False, where a dense field gives a mask."""
        return self.__array__()

    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> Any:
        first, *inner = key if isinstance(key, tuple) and key else (key,)
        rows = keys.rows_of(first, len(self))
        if isinstance(rows, int):
            return self._row(rows, tuple(inner))
        if inner:
            return [self._row(int(row), tuple(inner)) for row in rows]
        return self._output.rows(tiling.load(self._source, (rows,)))

    def _row(self, position: int, inner: tuple[Any, ...]) -> Any:
        source = self._source
        if source.text or source.scalars:
            if inner:
                raise IndexError(
                    f"too many indices: each row of field {source.field.path!r} is a single value"
                )
            return self._output(tiling.load(source, (range(position, position + 1),))[0])
        (start,), (shape,) = (array.tolist() for array in source.locate(range(position, position + 1)))
        return None if shape[0] < 0 else self._output(indexing.read(Row(source, start, tuple(shape)), inner))

    def torch(self, device: Any = None) -> "RaggedArray":
        """The same rows, as tensors."""
        return RaggedArray(self._source, Output(True, device))

    @property
    def shapes(self) -> np.ndarray:
        """Each row's shape, and -1s for a row that is `None`. A single number counts as shape (1,)."""
        shapes = np.empty((len(self), self._source.field.type.shape_width), np.int64)
        for positions, page in self._arrays("shapes").shape_pages():
            shapes[as_key(positions)] = page
        return shapes

    @property
    def offsets(self) -> np.ndarray:
        """Where each row begins in `joined`, with the total last."""
        offsets = np.zeros(len(self) + 1, np.int64)
        for positions, page in self._arrays("offsets").shape_pages():
            offsets[1:][as_key(positions)] = np.maximum(page[:, 0], 0)
        return np.cumsum(offsets, out=offsets)

    @property
    def joined(self) -> LazyArray:
        """The rows joined along their first axis, such as tokens by hidden size. The others must agree."""
        self._joined = self._joined or JoinedRagged(self._arrays("joined"))
        return LazyArray(self._joined, self._output)

    def padded(self, value: Any, side: str = "right") -> LazyArray:
        """The rows padded with `value` to the largest on every axis, on the "right" or the "left"."""
        checks.one_of("side", side, ("right", "left"))
        return LazyArray(Padded(self._arrays("padded"), value, side), self._output)

    def _arrays(self, member: str) -> RaggedSource:
        if self._source.text:
            raise TypeError(
                f"{member} needs rows of numbers, and field {self._source.field.path!r} holds strings"
            )
        return self._source
