"""Rows of differing shapes, in memory."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spillcache._base.selections import Shape, edges_of, expand_runs

_LONG_RUN = 128  # from this length a slice is cheaper than listing the positions


class RaggedBlock(NamedTuple):
    """Row `i` is `values[offsets[i] : offsets[i + 1]]`, in the shape `shapes[i]`.

    The shape is -1s if the row is missing, and [1] if it is a single number. `values` is contiguous.
    """

    values: np.ndarray
    offsets: np.ndarray
    shapes: np.ndarray

    def flat_rows(self) -> Iterator[np.ndarray]:
        return (self.values[a:b] for a, b in itertools.pairwise(self.offsets.tolist()))

    def rows(self) -> Iterator[np.ndarray | None]:
        """Views of the rows, in their shapes."""
        for row, shape in zip(self.flat_rows(), self.shapes.tolist(), strict=True):
            yield None if shape[0] < 0 else row.reshape(shape)

    def take(self, places: np.ndarray) -> "RaggedBlock":
        starts, sizes = self.offsets[places], np.diff(self.offsets)[places]
        return RaggedBlock(take_runs(self.values, starts, sizes), edges_of(sizes), self.shapes[places])

    def stacked(self, places: np.ndarray, shape: Shape) -> np.ndarray:
        """The rows at `places`, which all have this shape, as one array."""
        size = math.prod(shape)
        if len(places) == 1:
            start = self.offsets[places[0]]
            return self.values[start : start + size].reshape(1, *shape)
        block: np.ndarray = _windows(self.values, size)[self.offsets[places]]
        return block.reshape(len(places), *shape)

    def put(self, places: np.ndarray, rows: np.ndarray) -> None:
        """The reverse of `stacked`."""
        size = self.offsets[places[0] + 1] - self.offsets[places[0]]
        _windows(self.values, size)[self.offsets[places]] = rows.reshape(len(places), size)


def block_of(values: np.ndarray, shapes: np.ndarray) -> RaggedBlock:
    return RaggedBlock(np.ascontiguousarray(values).reshape(-1), edges_of(row_sizes(shapes)), shapes)


def take_runs(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """These runs along the first axis, end to end."""
    if len(starts) and (starts[1:] == (starts + lengths)[:-1]).all():
        return values[starts[0] : starts[-1] + lengths[-1]]
    if lengths.sum() * math.prod(values.shape[1:]) > _LONG_RUN * len(lengths):
        return np.concatenate(
            [values[a:b] for a, b in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)]
        )
    return values.take(expand_runs(starts, lengths), axis=0)


def alike(shapes: np.ndarray) -> list[np.ndarray]:
    """The places of the rows, in ascending groups that each have one shape."""
    order = np.lexsort(shapes.T)
    edges = np.flatnonzero(np.diff(shapes[order], axis=0).any(axis=1)) + 1
    return [order[a:b] for a, b in itertools.pairwise([0, *edges.tolist(), len(order)]) if a < b]


def _windows(values: np.ndarray, size: int) -> np.ndarray:
    """Every run of `size` values, without a copy, so that an index moves whole runs at a time."""
    step = values.itemsize
    return np.ndarray((len(values) - size + 1, size), values.dtype, values.view(np.uint8), 0, (step, step))


def row_sizes(shapes: np.ndarray) -> np.ndarray:
    """The number of elements in each row."""
    sizes: np.ndarray = functools.reduce(np.multiply, np.maximum(shapes.T, 0), np.ones(len(shapes), np.int64))
    return sizes
