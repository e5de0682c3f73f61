"""Pure functions that turn a box of a flat array into runs of consecutive elements."""

import math

import numpy as np

from spillcache._base.selections import Box, Selection, Shape, as_array, shape_of

RUN_OVERHEAD_NBYTES = 160  # what planning one run holds


def box_runs(source: Shape, take: Box, target: Shape, put: Box) -> tuple[np.ndarray, np.ndarray, int]:
    """How `target[put] = source[take]` is done: where each run starts in both, and the length of all."""
    axis, length = len(source), 1
    while axis and unbroken(take[axis - 1]) and unbroken(put[axis - 1]):
        axis -= 1
        length *= len(take[axis])
        if not source[axis] == target[axis] == len(take[axis]):
            break
    return _starts(source, take, axis), _starts(target, put, axis), length


def planning_nbytes(box: Box) -> int:
    """The most that planning the runs of a box takes."""
    lines = box[:-1] if unbroken(box[-1]) else box
    return RUN_OVERHEAD_NBYTES * math.prod(shape_of(lines))


def unbroken(selection: Selection) -> bool:
    return isinstance(selection, range) and (selection.step == 1 or len(selection) == 1)


def _starts(shape: Shape, box: Box, split: int) -> np.ndarray:
    starts = np.zeros(1, np.int64)
    for axis, (length, selection) in enumerate(zip(shape, box, strict=True)):
        starts = np.add.outer(starts * length, as_array(selection if axis < split else selection[:1])).ravel()
    return starts
