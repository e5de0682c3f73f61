"""The reducers that find positions: `argmax` and its kin, and `topk`."""

import numpy as np

from spillcache._base.selections import Box, Selection, Shape, as_array, compose, replaced
from spillcache._lazy.reduce import arithmetic
from spillcache._lazy.reduce.arithmetic import Where
from spillcache._lazy.reduce.reducers import Partial, Reducer


class ArgExtreme(Reducer):
    """`argmin` and `argmax`, over one axis or all. As in NumPy, the first of equals wins, as does NaN."""

    compiles = True
    finds = True

    def __init__(self, axes: tuple[int, ...], largest: bool, shape: Shape) -> None:
        super().__init__(axes)
        self._largest, self._shape = largest, shape
        self.work_nbytes = 0 if axes[-1] == len(shape) - 1 else 8  # NumPy copies the axis to the end

    def summarise(self, block: np.ndarray, tile: Box, where: Where) -> Partial:
        if len(self.axes) == 1:
            values, found = arithmetic.peaks(block, self.axes[0], self._largest)
            return values, _positions(tile[self.axes[0]], found)
        found = np.full((1,) * block.ndim, block.argmax() if self._largest else block.argmin())
        places = np.unravel_index(found, block.shape)
        return block[places], np.ravel_multi_index(tuple(map(_positions, tile, places)), self._shape)

    def combine(self, a: Partial, b: Partial) -> Partial:
        wins = self._beats(b[0], a[0]) | ((b[1] < a[1]) & ~self._beats(a[0], b[0]))
        for ours, theirs in zip(a, b, strict=True):
            np.copyto(ours, theirs, where=wins)
        return a

    def finish(self, summary: Partial) -> Partial:
        return summary[1:]

    def _beats(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # of complex NaN
            beats: np.ndarray = ~(a <= b if self._largest else a >= b) & (b == b)
        return beats


class NanArgExtreme(ArgExtreme):
    """`nanargmin` and `nanargmax`."""

    def summarise(self, block: np.ndarray, tile: Box, where: Where) -> Partial:
        missing = np.isnan(block)
        if missing.any():
            block = np.where(missing, -np.inf if self._largest else np.inf, block)
        return *super().summarise(block, tile, where), missing.all(self.axes, keepdims=True)

    def combine(self, a: Partial, b: Partial) -> Partial:
        return *super().combine(a[:2], b[:2]), a[2] & b[2]

    def finish(self, summary: Partial) -> Partial:
        if summary[2].any():
            raise ValueError("All-NaN slice encountered")
        return summary[1:2]


class _TopK(Reducer):
    """The `k` largest or least values along an axis, best first, and their positions."""

    tiles_together = 1  # only one summary knows the best so far
    finds = True

    def __init__(self, axis: int, k: int, largest: bool) -> None:
        super().__init__((axis,))
        self.length, self._axis, self._largest = k, axis, largest


class Top(_TopK):
    """`topk`. NaN counts as the largest value, as it does in sorting.

    A summary is a list of pieces, which are values and positions, and the worst value that is among the
    best so far, if that is known. Pieces pile up until they are worth a selection, so a large `k` is linear.
    """

    work_nbytes = 8

    def summarise(self, block: np.ndarray, tile: Box, where: Where) -> Partial:
        places = self._best(block)
        return [(np.take_along_axis(block, places, self._axis), _positions(tile[self._axis], places))], None

    def combine(self, a: Partial, b: Partial) -> Partial:
        pieces, worst = a
        for piece in b[0]:
            if worst is not None:
                beaten = piece[0] <= worst if self._largest else piece[0] >= worst
                kept = ~beaten.all(tuple(at for at in range(beaten.ndim) if at != self._axis))
                piece = tuple(array.compress(kept, self._axis) for array in piece)
            pieces += [piece] * bool(piece[0].size)
        if sum(values.shape[self._axis] for values, _ in pieces) < 1.2 * self.length:
            return pieces, worst
        best = self._selected(pieces)
        return [best], (np.fmin if self._largest else np.maximum).reduce(best[0], self._axis, keepdims=True)

    def finish(self, summary: Partial) -> Partial:
        best = self._selected(summary[0]) if len(summary[0]) > 1 else summary[0][0]
        if (count := best[0].shape[self._axis]) < self.length:
            raise too_many(self.length, count, self._axis)
        ranks = np.argsort(best[0], self._axis)
        return self._picked(best, np.flip(ranks, self._axis) if self._largest else ranks)

    def _selected(self, pieces: list[Partial]) -> Partial:
        """The best of the pieces, which are let go of first."""
        joined = tuple(np.concatenate(arrays, self._axis) for arrays in zip(*pieces, strict=True))
        pieces.clear()
        return self._picked(joined, self._best(joined[0]))

    def _best(self, values: np.ndarray) -> np.ndarray:
        count = values.shape[self._axis]
        if count <= (k := self.length):
            return np.indices(values.shape, sparse=True)[self._axis] + np.zeros(values.shape, np.int64)
        best = slice(count - k, count) if self._largest else slice(k)
        places = np.argpartition(values, count - k if self._largest else k - 1, self._axis)
        return places[(*[slice(None)] * self._axis, best)].copy()

    def _picked(self, arrays: Partial, places: np.ndarray) -> Partial:
        return tuple(np.take_along_axis(array, places, self._axis) for array in arrays)


class Leaders(_TopK):
    """`topk` of a few values, by the kernel. It keeps the best so far, and looks only at what beats them.

    A summary is those leaders, if there are any yet, and a block that has still to challenge them.
    """

    @staticmethod
    def suits(k: int, length: int) -> bool:
        """Whether so few values will ever lead that this is quicker than a selection."""
        return 0 < k <= min(max(16, length // 32), 128) and k <= length

    def summarise(self, block: np.ndarray, tile: Box, where: Where) -> Partial:
        return None, (block, as_array(tile[self._axis]))

    def combine(self, a: Partial, b: Partial) -> Partial:
        return self._challenged(self._challenged(*a), b[1]), None

    def finish(self, summary: Partial) -> Partial:
        values, positions = self._challenged(*summary)
        if positions.size and positions.flat[-1] < 0:
            raise too_many(self.length, int(np.count_nonzero(positions.flat[: self.length] >= 0)), self._axis)
        return np.moveaxis(values, -1, self._axis), np.moveaxis(positions, -1, self._axis)

    def _challenged(self, leaders: Partial | None, challenger: Partial | None) -> Partial:
        if challenger:
            block, positions = challenger
            shape = (*replaced(block.shape, self._axis), self.length)
            leaders = leaders or (np.full(shape, np.nan, np.float32), np.full(shape, -1, np.int64))
            arithmetic.challenge(leaders, block, self._axis, positions, self._largest)
        assert leaders
        return leaders


def too_many(k: int, count: int, axis: int) -> ValueError:
    return ValueError(f"k must be at most {count}, the length of axis {axis}, got {k}")


def _positions(selection: Selection, places: np.ndarray) -> np.ndarray:
    return as_array(compose(selection, places))
