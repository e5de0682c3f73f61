"""Dense sources over a ragged one: its rows padded, and its rows joined."""

from collections.abc import Sequence

import numpy as np

from spillcache._base import dtypes
from spillcache._base.ragged import RaggedBlock, alike, take_runs
from spillcache._base.selections import (
    Box,
    Selection,
    Shape,
    as_array,
    as_key,
    ascending,
    between,
    compact,
    edges_of,
    outer_key,
    run_positions,
    shape_of,
    shifted,
    unbroken,
)
from spillcache._base.tensors import as_numpy
from spillcache._lazy.graph.evaluation import evaluate
from spillcache._lazy.graph.offsets import RUN_OVERHEAD_NBYTES
from spillcache._lazy.graph.source import Request, Source
from spillcache._lazy.passes.tiling import limit
from spillcache._lazy.ragged.source import Ragged, Reading


class Padded(Reading):
    """Rows of at most `row_shape`, filled up with `value`. With none, every row has that shape."""

    def __init__(self, ragged: Ragged, row_shape: Shape, value: np.ndarray | None, side: str) -> None:
        super().__init__(ragged)
        self.shape, self.dtype = (*ragged.shape, *row_shape), ragged.row_dtype
        self.value, self._side = value, side

    def wanted(self, box: Box) -> tuple[Selection, np.ndarray | bool]:
        return box[0], shape_of(box[1:]) != self.shape[1:]

    def compute(self, box: Box, inputs: list[RaggedBlock]) -> np.ndarray:
        alone = self.division(box).alone
        if self.value is None and not alone.any():
            block = inputs[0].values.reshape(len(box[0]), *self.shape[1:])
            return np.asarray(block[outer_key((range(len(block)), *box[1:]))])
        out = np.full(shape_of(box), 0 if self.value is None else self.value, self.dtype)
        shapes, axes = self._ragged.layout(box[0]).shapes, list(map(ascending, box[1:]))
        together = np.flatnonzero(~alone)
        for places in alike(shapes[together]):
            shape = shapes[together[places[0]]].tolist()
            if boxes := self._overlap(shape, axes):
                block = inputs[0].stacked(places, tuple(shape[: len(axes)]))
                part = block[outer_key((range(len(block)), *boxes[0]))]
                out[outer_key((together[places], *boxes[1]))] = part
        for at in np.flatnonzero(alone).tolist():
            if boxes := self._overlap(shapes[at].tolist(), axes):
                part = self.load_alone(int(box[0][at]), boxes[0], alone.sum())
                out[outer_key((range(at, at + 1), *boxes[1]))] = part
        return out

    def _overlap(self, shape: list[int], axes: list[tuple[Selection, Selection]]) -> tuple[Box, Box] | None:
        """What is wanted of a row of this shape, and where it goes."""
        take, put = [], []
        for (wanted, places), length, largest in zip(axes, shape, self.shape[1:], strict=False):
            first = largest - length if self._side == "left" else 0
            part = between(wanted, first, first + length)
            take.append(shifted(wanted[part], -first))
            put.append(places[part])
        return (tuple(take), tuple(put)) if shape[0] >= 0 and all(map(len, take)) else None


def padded(ragged: Ragged, value: object, side: str) -> Source:
    """The rows padded to the largest. A float field rounds `value`, and any other must hold it exactly."""
    given, dtype = as_numpy(value), ragged.row_dtype
    is_number = not given.ndim and given.dtype.name in dtypes.NUMBERS
    if is_number and (given.dtype.kind != "c" or dtype.kind == "c"):
        with np.errstate(all="ignore"):
            cast = given.astype(dtype)
        if dtype.kind not in "biu" or cast.item() == given.item():
            return Padded(ragged, ragged.bounds.padded[: ragged.row_ndim], cast, side)
    raise ValueError(f"padded needs one number that {dtype} can hold, got {value!r:.100}")


class Joined(Reading):
    """The rows end to end along their first axis, whose entries are called tokens."""

    def __init__(self, ragged: Ragged) -> None:
        super().__init__(ragged)
        least, largest, _ = ragged.bounds
        if least[1:] != largest[1:]:
            raise ValueError(
                f"joined needs rows that differ only in their first axis, and the other axes range from "
                f"shape {least[1:]} to {largest[1:]}. Use ravel() or padded(value), or iterate."
            )
        self._offsets = ragged.offsets
        token = largest[1:] if largest[0] else [length or 0 for length in ragged.row_shape[1:]]
        self.shape, self.dtype = (self._offsets.total, *token), ragged.row_dtype
        self.localities = list(map(self._offsets.locality, ragged.localities))

    def wanted(self, box: Box) -> tuple[Selection, np.ndarray | bool]:
        rows, _, counts = self._offsets.runs(box[0])
        if not unbroken(box[0]):
            rows, numbers = np.unique(rows, return_inverse=True)
            counts = np.bincount(numbers, counts)
        wanted = compact(rows)
        in_part = counts < self._ragged.layout(wanted).shapes[:, 0]
        return wanted, in_part | (shape_of(box[1:]) != self.shape[1:])

    def needs(self, box: Box) -> Sequence[Request]:
        return () if self._too_many(box) else super().needs(box)

    def work_nbytes(self, box: Box, given: float) -> float:
        planning = RUN_OVERHEAD_NBYTES * self._offsets.lookups(box[0])
        return planning if self._too_many(box) else planning + super().work_nbytes(box, given)

    def compute(self, box: Box, inputs: list[RaggedBlock]) -> np.ndarray:
        wanted, alone, _, _ = self.division(box)
        rows, firsts, counts = self._offsets.runs(box[0])
        numbers = np.searchsorted(as_array(wanted), rows)
        apart, targets = alone[numbers], edges_of(counts)[:-1]
        if not alone.all():
            (block,) = inputs or evaluate(super().needs(box))
            begins = edges_of(block.shapes[:, 0])[(np.cumsum(~alone) - 1)[numbers[~apart]]]
            tokens = take_runs(
                block.values.reshape(-1, *self.shape[1:]), begins + firsts[~apart], counts[~apart]
            )
            tokens = tokens[outer_key((range(len(tokens)), *box[1:]))]
            if not alone.any():
                return np.asarray(tokens)
        out = np.empty(shape_of(box), self.dtype)
        if not alone.all():
            out[as_key(run_positions(targets[~apart], counts[~apart]))] = tokens
        for number in np.flatnonzero(alone).tolist():
            own = numbers == number
            part = (run_positions(firsts[own], counts[own]), *box[1:])[: self._ragged.row_ndim]
            out[as_key(run_positions(targets[own], counts[own]))] = self.load_alone(
                int(wanted[number]), part, alone.sum()
            )
        return out

    def _too_many(self, box: Box) -> bool:
        """Whether even looking its rows up would take more than a tile may."""
        return RUN_OVERHEAD_NBYTES * self._offsets.lookups(box[0]) > 2 * limit(self.budget)
