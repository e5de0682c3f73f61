"""Sources that a function of the caller's computes from whole rows."""

import copy
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from spillcache._base.selections import Box, Selection, Shape, as_key, cuts, outer_key, shape_of
from spillcache._lazy.graph.evaluation import Memo, evaluate, footprint, read_only
from spillcache._lazy.graph.source import Request, Source
from spillcache._lazy.passes import tiling

# Blocks of rows in, and one or more blocks of as many rows out.
BlockFunction = Callable[..., list[np.ndarray]]


def mapped(function: BlockFunction, sources: Sequence[Source], block_rows: int | None = None) -> list[Source]:
    """A source for each of the function's results. It is called on the first row, to learn what they are."""
    count = sources[0].shape[0]
    if others := [source.shape for source in sources if source.shape[:1] != (count,)]:
        raise ValueError(
            f"map needs {count:,} rows in every array, as in the first, and got shape {others[0]}"
        )
    sources = [source.loadable for source in sources]
    samples = _checked_call(function, tiling.load_rows(sources, range(min(count, 1))))
    kinds = [
        _Kind(s.shape[1:], s.dtype, s.nbytes + sum(map(_object_nbytes, s.flat if s.dtype == object else ())))
        for s in samples
    ]
    calls = _Calls(function, sources, kinds, block_rows)
    return [_Result(calls, number) for number in range(len(kinds))]


class _Kind(NamedTuple):
    row_shape: Shape
    dtype: np.dtype
    row_nbytes: int


class _Calls(Source):
    """All results of the function, as a list."""

    foreign = True

    def __init__(
        self,
        function: BlockFunction,
        sources: Sequence[Source],
        kinds: Sequence[_Kind],
        block_rows: int | None,
    ) -> None:
        self.shape, self.dtype, self.kinds = sources[0].shape[:1], np.dtype(object), kinds
        self._function, self._block_rows = function, block_rows
        self._derive(sources, [source for source in sources if source.row_axis == 0])
        row_nbytes = sum(kind.row_nbytes for kind in kinds)
        row_nbytes += sum(math.prod(source.shape[1:]) * source.dtype.itemsize for source in sources)
        self.serial = self.serial or row_nbytes > tiling.limit(self.budget)

    def needs(self, box: Box) -> Sequence[Request]:
        if len(box[0]) == 1 and self._too_wide(box[0]):
            return ()
        return self._rows(box[0])

    def nbytes(self, box: Box, given: float) -> float:
        nbytes = len(box[0]) * sum(kind.row_nbytes for kind in self.kinds)
        return max(nbytes, given) if any(kind.dtype == object for kind in self.kinds) else nbytes

    def work_nbytes(self, box: Box, given: float) -> float:
        """The function is allowed temporaries as large as its inputs."""
        return given or footprint(self._rows(box[0])).result * 2

    def compute(self, box: Box, inputs: list[np.ndarray]) -> list[np.ndarray]:
        inputs = list(map(_writable, inputs)) or tiling.load_rows(self.inputs, box[0])
        parts = cuts(range(len(box[0])), self._block_rows or len(box[0]))
        results = [self._call([block[as_key(part)] for block in inputs]) for part in parts]
        return results[0] if len(results) == 1 else list(map(np.concatenate, zip(*results, strict=True)))

    def _rows(self, rows: Selection) -> list[Request]:
        return [source.whole_rows(rows) for source in self.inputs]

    def _too_wide(self, row: Selection) -> bool:
        """Whether the inputs, though they must be whole, are best computed in tiles."""
        peak, result = footprint(self._rows(row))
        return peak > result + tiling.limit(self.budget)

    def _call(self, blocks: list[np.ndarray]) -> list[np.ndarray]:
        results = _checked_call(self._function, blocks)
        for block, (row_shape, dtype, _) in zip(results, self.kinds, strict=True):
            if (block.shape[1:], block.dtype) != (row_shape, dtype):
                raise ValueError(
                    f"map's function must always give rows of one shape and dtype: it gave {dtype} "
                    f"{row_shape} for the first row, and {block.dtype} {block.shape[1:]} for a later one. "
                    "For rows of differing shapes, use map_rows(fn, ragged=True)."
                )
        return results


class _Result(Source):
    def __init__(self, calls: _Calls, number: int) -> None:
        self._calls, self._number = calls, number
        row_shape, self.dtype, _ = calls.kinds[number]
        self.shape = (*calls.shape, *row_shape)
        self.whole = frozenset(range(1, len(self.shape)))
        self._derive([calls], [calls])

    def needs(self, box: Box) -> Sequence[Request]:
        return () if self._part_of_a_row(box) else [Request(self._calls, box[:1])]

    def compute(self, box: Box, inputs: list[list[np.ndarray]]) -> np.ndarray:
        if not inputs:  # other tiles will want the rest of this row
            call = functools.partial(evaluate, [Request(self._calls, box[:1])])
            inputs = Memo.current().get(self._calls, box[:1], self._calls.nbytes(box, 0), call)
        block = read_only(inputs[0][self._number])  # the function may have kept it
        return np.asarray(block[outer_key((range(len(box[0])), *box[1:]))])

    def _part_of_a_row(self, box: Box) -> bool:
        return len(box[0]) == 1 and shape_of(box[1:]) != self.shape[1:]


def _writable(block: np.ndarray) -> np.ndarray:
    """The caller's function may change what it is given, rows that are objects included."""
    if block.flags.writeable:
        return block
    return np.frompyfunc(copy.copy, 1, 1)(block) if block.dtype == object else block.copy()


def _checked_call(function: BlockFunction, blocks: list[np.ndarray]) -> list[np.ndarray]:
    count = len(blocks[0])
    results = function(*blocks)
    if others := [result.shape for result in results if result.shape[:1] != (count,)]:
        raise ValueError(
            f"map's function must keep the number of rows: it was given {count:,}, and gave shape "
            f"{others[0]}. To reduce over rows, call sum() or mean() on the mapped array."
        )
    # The width of a string dtype differs between blocks.
    return [result.astype(object) if result.dtype.kind in "US" else result for result in results]


def _object_nbytes(value: object) -> int:
    return int(getattr(value, "nbytes", 0)) + sys.getsizeof(value if isinstance(value, str | bytes) else ())
