"""Rows of differing shapes, in memory."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class RaggedBlock(NamedTuple):
    """Row `i` is `values[offsets[i] : offsets[i + 1]]`, in the shape `shapes[i]`: -1s if it is missing."""

    values: np.ndarray
    offsets: np.ndarray
    shapes: np.ndarray

    def flat_rows(self) -> Iterator[np.ndarray]:
        return (self.values[a:b] for a, b in itertools.pairwise(self.offsets.tolist()))


def row_sizes(shapes: np.ndarray) -> np.ndarray:
    """The number of elements in each row."""
    sizes: np.ndarray = np.maximum(shapes, 0).prod(axis=1)
    return sizes
