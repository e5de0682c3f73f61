"""Pure functions that turn a box of a flat array into runs of consecutive elements."""

import math

import numpy as np

from spillcache._base.selections import Box, Shape, as_array, shape_of, unbroken

RUN_OVERHEAD_NBYTES = 160  # what planning one run holds


def box_runs(shape: Shape, box: Box) -> tuple[np.ndarray, int]:
    """Where each run of the box starts, in C order, and the length of all."""
    split = _outer_axes(shape, box)
    starts = np.zeros(1, np.int64)
    for axis, (length, selection) in enumerate(zip(shape, box, strict=True)):
        starts = np.add.outer(starts * length, as_array(selection if axis < split else selection[:1])).ravel()
    return starts, math.prod(shape_of(box[split:]))


def planning_nbytes(shape: Shape, box: Box) -> int:
    return RUN_OVERHEAD_NBYTES * math.prod(shape_of(box[: _outer_axes(shape, box)]))


def _outer_axes(shape: Shape, box: Box) -> int:
    """How many axes lie outside a run."""
    axis = len(shape)
    while axis and unbroken(box[axis - 1]):
        axis -= 1
        if len(box[axis]) != shape[axis]:
            break
    return axis
