"""Operations on each row of ragged sources.

Each is a dense operation, on rows that have a first axis put before them. NumPy does it on many rows at
once: all of a block's if it leaves the varying axes alone, and otherwise all of one shape. A row that is too
large for that gets the same operation as a dense source, which is tiled like any other.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from spillcache._base.ragged import RaggedBlock, alike, row_sizes, take_runs
from spillcache._base.selections import Box, Selection, Shape, edges_of, replaced
from spillcache._lazy.graph.source import Request, RowShape, Source
from spillcache._lazy.nodes.constants import Constant
from spillcache._lazy.nodes.expressions import Elementwise
from spillcache._lazy.nodes.selecting import Concatenated, indexed
from spillcache._lazy.nodes.shaping import moved, reshaped, squeezed
from spillcache._lazy.ragged.source import Ragged, RowLayout
from spillcache._lazy.reduce.reducers import Reducer
from spillcache._lazy.reduce.reductions import Reduced, mask_for

L = TypeVar("L")  # the length of an axis: one for all rows, one for each, or `None` if it varies


class RowWise(Ragged):
    """An operation on each row of its operands."""

    _work_nbytes = 0  # for each element of an operand

    def __init__(
        self, operands: Sequence[Ragged], row_shape: RowShape, dtype: np.dtype, untouched: int
    ) -> None:
        """The operation leaves the first `untouched` axes of a row alone."""
        self.shape, self.row_dtype = operands[0].shape, dtype
        self.row_shape, self.row_ndim = row_shape, len(row_shape)
        self.optional = any(operand.optional for operand in operands)
        self._operands = operands
        self._derive(operands, operands)
        leading = {operand.row_shape[:untouched] for operand in operands}
        fixed = all(None not in operand.row_shape[untouched:] for operand in operands)
        self._joinable = untouched if fixed and len(leading) == 1 else None

    def on_block(self, *blocks: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def on_source(self, *rows: Source) -> Source:
        raise NotImplementedError

    def on_tokens(self, tokens: np.ndarray, lengths: np.ndarray, out: RaggedBlock) -> np.ndarray | np.bool_:
        """Do at once what it can of rows that differ only in their `lengths`, and say which it did."""
        return np.False_

    def axes_from(self, *shapes: np.ndarray) -> list[np.ndarray | int]:
        """The length of each axis of the resulting rows, given the shapes of the operands' rows."""
        raise NotImplementedError

    def operands(self, rows: Selection) -> Sequence[Request]:
        return [Request(operand, (rows,)) for operand in self._operands]

    def layout_from(self, rows: Selection, layouts: list[RowLayout]) -> RowLayout:
        given, shapes = self._shapes([layout.shapes for layout in layouts])
        nbytes = 2.0 * row_sizes(shapes) * self.row_dtype.itemsize
        for operand, each in zip(self._operands, given, strict=True):
            nbytes += row_sizes(each) * (operand.row_dtype.itemsize + self._work_nbytes)
        return RowLayout(shapes, functools.reduce(np.maximum, (layout.nbytes for layout in layouts), nbytes))

    def compute(self, box: Box, inputs: list[RaggedBlock]) -> RaggedBlock:
        given, shapes = self._shapes([block.shapes for block in inputs])
        edges = edges_of(row_sizes(shapes))
        pending = shapes[:, 0] >= 0
        complete = all(((block.shapes[:, 0] >= 0) == pending).all() for block in inputs)
        if edges[-1] and self._joinable is not None and complete and all(b.values.size for b in inputs):
            joined = (
                block.values.reshape(-1, *[1] * self._joinable, *operand.row_shape[self._joinable :])
                for operand, block in zip(self._operands, inputs, strict=True)
            )
            return RaggedBlock(np.ascontiguousarray(self.on_block(*joined)).reshape(-1), edges, shapes)
        out = RaggedBlock(np.empty(edges[-1], self.row_dtype), edges, shapes)
        token = self._operands[0].row_shape[1:]
        if len(inputs) == 1 and None not in token and inputs[0].values.size and edges[-1]:
            tokens = inputs[0].values.reshape(-1, *token)
            pending &= ~self.on_tokens(tokens, np.maximum(given[0][:, 0], 0), out)
        present = np.flatnonzero(pending)
        for group in alike(np.hstack(given)[present]) if len(present) else ():
            places = present[group]
            stacks = [
                block.stacked(places, tuple(each[places[0], : operand.row_ndim].tolist()))
                for operand, block, each in zip(self._operands, inputs, given, strict=True)
            ]
            try:
                out.put(places, self.on_block(*stacks))
            except (IndexError, ValueError) as error:
                raise _naming(error, int(box[0][places[0]]), stacks[0].shape[1:]) from error
        return out

    def row_from(self, rows: Selection, operands: list[Source | None]) -> Source | None:
        return self.on_source(*filter(None, operands)) if all(operands) else None

    def _shapes(self, given: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
        """The shapes of the operands' rows as the operation sees them, and those of its results."""
        given = [operand.regular(each) for operand, each in zip(self._operands, given, strict=True)]
        shapes = np.ones((len(given[0]), max(self.row_ndim, 1)), np.int64)
        for axis, lengths in enumerate(self.axes_from(*given)):
            shapes[:, axis] = lengths
        for each in given if self.optional else ():
            shapes[each[:, 0] < 0] = -1
        return given, shapes


def _naming(error: Exception, position: int, shape: Shape) -> Exception:
    kind = IndexError if isinstance(error, IndexError) else ValueError
    return kind(f"sample {position:,}, whose row has shape {shape}: {error}")


class RowsElementwise(RowWise):
    def __init__(self, function: Callable[..., np.ndarray], operands: Sequence[Any]) -> None:
        """An operand is a ragged source, a scalar, or an ndarray that meets the last axes of every row."""
        self._function, self._all = function, operands
        ragged = [operand for operand in operands if isinstance(operand, Ragged)]
        ndim = ragged[0].row_ndim
        constants = [o.shape for o in operands if isinstance(o, np.ndarray) and o.ndim]
        shapes = [r.row_shape for r in ragged] + [(1,) * (ndim - len(shape)) + shape for shape in constants]
        # For each axis, the first operand that is not broadcast along it.
        self._deciding = [
            next((at for at, s in enumerate(shapes) if s[axis] != 1), 0) for axis in range(ndim)
        ]
        self._constants = shapes[len(ragged) :]
        row_shape = tuple(
            None if any(s[axis] is None for s in shapes) else shapes[at][axis]
            for axis, at in enumerate(self._deciding)
        )
        empties = (
            np.empty(0, o.row_dtype if isinstance(o, Ragged) else o.dtype) if _has_axes(o) else o
            for o in operands
        )
        untouched = ndim - max(map(len, constants), default=0)
        super().__init__(ragged, row_shape, function(*empties).dtype, untouched)

    def on_block(self, *blocks: np.ndarray) -> np.ndarray:
        given = iter(blocks)
        return self._function(*(next(given) if isinstance(o, Ragged) else o for o in self._all))

    def on_source(self, *rows: Source) -> Source:
        given = iter(rows)
        operands = [
            next(given) if isinstance(o, Ragged) else Constant(o) if _has_axes(o) else o for o in self._all
        ]
        return Elementwise(self._function, operands)

    def axes_from(self, *shapes: np.ndarray) -> list[np.ndarray | int]:
        lengths: list[Any] = [*(each.T for each in shapes), *self._constants]
        return [lengths[at][axis] for axis, at in enumerate(self._deciding)]


def _has_axes(operand: object) -> bool:
    return isinstance(operand, Ragged) or (isinstance(operand, np.ndarray) and operand.ndim > 0)


class RowsReduced(RowWise):
    """One of a reducer's results, with or without the reduced axes. An operand after the first is `where`."""

    def __init__(self, operands: Sequence[Ragged], reducer: Reducer, output: int, keepdims: bool) -> None:
        self._reducer, self._output, self._keepdims = reducer, output, keepdims
        self._work_nbytes = reducer.work_nbytes
        row_shape = tuple(self._result(operands[0].row_shape))
        untouched = reducer.axes[0] - 1 if reducer.axes else 0
        super().__init__(operands, row_shape, reducer.dtypes[output], untouched)

    def on_block(self, *blocks: np.ndarray) -> np.ndarray:
        if blocks[0].size:
            return self._reducer.of_block(self._output, *blocks)
        with np.errstate(invalid="ignore", divide="ignore"):  # the mean of an empty row is NaN, and no mishap
            return self._reducer.of_block(self._output, *blocks)

    def on_tokens(self, tokens: np.ndarray, lengths: np.ndarray, out: RaggedBlock) -> np.ndarray | np.bool_:
        filled = lengths > 0
        if self._reducer.axes != (1,):
            return np.False_
        if (results := self._reducer.of_runs(tokens, edges_of(lengths)[:-1][filled])) is None:
            return np.False_
        out.put(np.flatnonzero(filled), results)
        return filled

    def on_source(self, *rows: Source) -> Source:
        reduced = Reduced(rows[0], self._reducer, self._output, mask_for(*rows) if rows[1:] else None)
        return squeezed(reduced, () if self._keepdims else self._reducer.axes)

    def axes_from(self, *shapes: np.ndarray) -> list[np.ndarray | int]:
        return self._result(shapes[0].T[: self._operands[0].row_ndim])

    def _result(self, lengths: Iterable[L]) -> list[L | int]:
        axes, length = self._reducer.axes, self._reducer.length
        return [
            length if at in axes else n for at, n in enumerate(lengths, 1) if self._keepdims or at not in axes
        ]


class RowsSliced(RowWise):
    def __init__(self, ragged: Ragged, key: tuple[int | slice | None, ...]) -> None:
        """`key` has an integer or a slice for each axis of a row, and `None` for each new one."""
        self._key = key
        untouched = sum(1 for _ in itertools.takewhile(lambda item: item == slice(None), key))
        row_shape = tuple(self._result(ragged.row_shape))
        super().__init__([ragged], row_shape, ragged.row_dtype, untouched)

    def on_block(self, *blocks: np.ndarray) -> np.ndarray:
        return blocks[0][:, *self._key]

    def on_tokens(self, tokens: np.ndarray, lengths: np.ndarray, out: RaggedBlock) -> np.ndarray | np.bool_:
        part, *rest = self._key
        if not isinstance(part, slice) or part.step not in (None, 1):
            return np.False_
        starts = edges_of(lengths)[:-1] + _sliced_length(lengths, slice(part.start or 0))
        out.values[:] = take_runs(tokens, starts, _sliced_length(lengths, part))[:, *rest].reshape(-1)
        return np.True_

    def on_source(self, *rows: Source) -> Source:
        return indexed(rows[0], (slice(None), *self._key))

    def axes_from(self, *shapes: np.ndarray) -> list[np.ndarray | int]:
        return self._result(np.maximum(shapes[0].T, 0))

    def _result(self, lengths: Iterable[Any]) -> list[Any]:
        given = iter(lengths)
        pairs = [(item, 1 if item is None else next(given)) for item in self._key]
        return [_sliced_length(n, item or slice(None)) for item, n in pairs if not isinstance(item, int)]


def _sliced_length(lengths: Any, part: slice) -> Any:
    if lengths is None or part == slice(None):
        return lengths
    if not isinstance(lengths, np.ndarray):
        return len(range(lengths)[part])
    if part.step not in (None, 1):
        distinct, places = np.unique(lengths, return_inverse=True)
        return np.array([len(range(length)[part]) for length in distinct.tolist()], np.int64)[places]
    ends = [
        lengths if end is None else np.clip(lengths + end if end < 0 else end, 0, lengths)
        for end in (part.start or 0, part.stop)
    ]
    return np.maximum(ends[1] - ends[0], 0)


class RowsFlattened(RowWise):
    """Some axes of each row made one, which goes first."""

    def __init__(self, ragged: Ragged, axes: Sequence[int]) -> None:
        self._merged, self._kept = list(axes), [at for at in range(1, ragged.row_ndim + 1) if at not in axes]
        row_shape = (None, *(ragged.row_shape[at - 1] for at in self._kept))
        super().__init__([ragged], row_shape, ragged.row_dtype, 0)

    def compute(self, box: Box, inputs: list[RaggedBlock]) -> RaggedBlock:
        if self._merged != list(range(1, len(self._merged) + 1)):
            return super().compute(box, inputs)
        return inputs[0]._replace(shapes=self._shapes([inputs[0].shapes])[1])  # no value moves

    def on_block(self, *blocks: np.ndarray) -> np.ndarray:
        return blocks[0].transpose(0, *self._merged, *self._kept)

    def on_source(self, *rows: Source) -> Source:
        shape = rows[0].shape
        flat = (1, math.prod(shape[at] for at in self._merged), *(shape[at] for at in self._kept))
        return reshaped(moved(rows[0], [0, *self._merged, *self._kept]), flat)

    def axes_from(self, *shapes: np.ndarray) -> list[np.ndarray | int]:
        merged = row_sizes(shapes[0][:, [at - 1 for at in self._merged]])
        return [merged, *(shapes[0][:, at - 1] for at in self._kept)]


class RowsConcatenated(RowWise):
    def __init__(self, operands: Sequence[Ragged], axis: int) -> None:
        self._axis = axis
        by_axis = list(zip(*(operand.row_shape for operand in operands), strict=True))
        row_shape = tuple(
            None if None in lengths else sum(lengths) if at == axis else lengths[0]
            for at, lengths in enumerate(by_axis, 1)
        )
        super().__init__(operands, row_shape, np.result_type(*(o.row_dtype for o in operands)), axis - 1)

    def on_block(self, *blocks: np.ndarray) -> np.ndarray:
        return np.concatenate(blocks, self._axis)

    def on_source(self, *rows: Source) -> Source:
        return Concatenated(rows, self._axis)

    def axes_from(self, *shapes: np.ndarray) -> list[np.ndarray | int]:
        return [
            sum(s[:, at - 1] for s in shapes) if at == self._axis else n
            for at, n in enumerate(shapes[0].T, 1)
        ]


class Emptied(Ragged):
    """Missing rows as empty ones, for a reduction along `axis`."""

    def __init__(self, ragged: Ragged, axis: int) -> None:
        self.shape, self.row_dtype, self.row_ndim = ragged.shape, ragged.row_dtype, ragged.row_ndim
        self.row_shape = replaced(ragged.row_shape, axis - 1, None)
        self._ragged, self._empty = ragged, np.array([length or 0 for length in self.row_shape])
        self._derive([ragged], [ragged])

    def operands(self, rows: Selection) -> Sequence[Request]:
        return [Request(self._ragged, (rows,))]

    def layout_from(self, rows: Selection, layouts: list[RowLayout]) -> RowLayout:
        return layouts[0]._replace(shapes=self._filled(layouts[0].shapes))

    def compute(self, box: Box, inputs: list[RaggedBlock]) -> RaggedBlock:
        return inputs[0]._replace(shapes=self._filled(inputs[0].shapes))

    def row_from(self, rows: Selection, operands: list[Source | None]) -> Source | None:
        return operands[0] or Constant(np.empty((1, *self._empty), self.row_dtype))

    def _filled(self, shapes: np.ndarray) -> np.ndarray:
        return np.where(shapes < 0, self._empty, self._ragged.regular(shapes))
