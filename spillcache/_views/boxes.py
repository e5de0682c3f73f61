"""Pure functions that turn a box of a flat array into runs of consecutive elements."""

import math

import numpy as np

from spillcache._base.selections import Index, Selection, Shape, as_array, shape_of

RUN_OVERHEAD_NBYTES = 160  # what planning one run holds


def box_runs(source: Shape, take: Index, target: Shape, put: Index) -> tuple[np.ndarray, np.ndarray, int]:
    """How `target[put] = source[take]` is done: where each run starts in both, and the length of all."""
    axis, length = len(source), 1
    while axis and unbroken(take[axis - 1]) and unbroken(put[axis - 1]):
        axis -= 1
        length *= len(take[axis])
        if not source[axis] == target[axis] == len(take[axis]):
            break
    return _starts(source, take, axis), _starts(target, put, axis), length


def planning_nbytes(index: Index) -> int:
    """The most that planning the runs of a box takes."""
    lines = index[:-1] if unbroken(index[-1]) else index
    return RUN_OVERHEAD_NBYTES * math.prod(shape_of(lines))


def unbroken(selection: Selection) -> bool:
    return isinstance(selection, range) and (selection.step == 1 or len(selection) == 1)


def _starts(shape: Shape, index: Index, split: int) -> np.ndarray:
    starts = np.zeros(1, np.int64)
    for axis, (length, selection) in enumerate(zip(shape, index, strict=True)):
        starts = np.add.outer(starts * length, as_array(selection if axis < split else selection[:1])).ravel()
    return starts
