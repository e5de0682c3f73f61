"""How the largest k of some logits are stored in 16 bits each, without their offset costing precision.

Each run of k values, largest first, becomes k + 1 elements: the two halves of the largest as a float32, and
the others' distances from it. Stored rows can so be copied like any others.
"""

import dataclasses

import numpy as np

from spillcache._base import dtypes
from spillcache._store.format.record import FieldType

PARTS = ("values", "indices", "logsumexp")
# The unit of a distance, by dtype. Halved, the distance between any two float16 numbers is one too.
UNITS = {"float16": 2, "bfloat16": 1}


def unpacked(bits: np.ndarray, dtype: str) -> np.ndarray:
    """The float32 values of runs that lie along the last axis."""
    largest = np.ascontiguousarray(bits[..., :2]).view(np.float32)
    values: np.ndarray = bits[..., 1:].view(dtypes.in_numpy(dtype)).astype(np.float32)
    values[..., 0] = 0
    values *= UNITS[dtype]
    values += np.nan_to_num(largest, posinf=0, neginf=0)
    values[..., :1] = largest
    return values


def as_read(kind: FieldType) -> FieldType:
    """A type from a record, with the shape that its rows are read in."""
    return _with_last_axis(kind, kind.packed_topk)


def as_stored(kind: FieldType) -> FieldType:
    return _with_last_axis(kind, kind.packed_topk + 1)


def stored_shapes(shapes: np.ndarray) -> np.ndarray:
    """The shapes of packed ragged rows, given those of their values."""
    return np.hstack([shapes[:, :-1], shapes[:, -1:] + (shapes[:, -1:] > 0)])


def _with_last_axis(kind: FieldType, length: int) -> FieldType:
    if not (kind.packed_topk and kind.row_shape):
        return kind
    return dataclasses.replace(kind, row_shape=(*kind.row_shape[:-1], length))
