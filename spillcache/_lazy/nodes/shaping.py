"""Sources that give the values of another in a new shape."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from spillcache._base.selections import (
    Box,
    Selection,
    Shape,
    as_array,
    as_key,
    ascending,
    between,
    by_cell,
    compact,
    replaced,
    shape_of,
    unbroken,
)
from spillcache._lazy.graph.offsets import Offsets
from spillcache._lazy.graph.source import Request, Source
from spillcache._lazy.nodes.constants import Constant

_SMALL_ROW_NBYTES = 1 << 18
_POSITION_NBYTES = 64  # for each position that has to be listed


class Moved(Source):
    """Axis `i` is the source's axis `picks[i]`, or a new one for `None`. Those left out have length 1."""

    def __init__(self, source: Source, picks: Sequence[int | None]) -> None:
        self._picks, self.dtype = picks, source.dtype
        self.shape = tuple(1 if axis is None else source.shape[axis] for axis in picks)
        kept = [picks.index(axis) for axis in source.axes if axis in picks]
        self._axes = (*kept[:1], *(at for at, axis in enumerate(picks) if axis is None), *kept[1:])
        self.whole = frozenset(at for at, axis in enumerate(picks) if axis in source.whole)
        self._derive([source], [source] if source.row_axis in picks else [])
        long = [axis for axis in picks if axis is not None and source.shape[axis] != 1]
        self.unreshaped = source.unreshaped if long == sorted(long) else None

    def needs(self, box: Box) -> Sequence[Request]:
        source, wanted = self.inputs[0], dict(zip(self._picks, box, strict=True))
        return [Request(source, tuple(wanted.get(axis, range(1)) for axis in range(len(source.shape))))]

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        kept = [axis for axis in self._picks if axis is not None]
        block = np.moveaxis(inputs[0], kept, range(len(kept)))
        block = block.reshape(
            [1 if axis is None else len(s) for axis, s in zip(self._picks, box, strict=True)]
        )
        # An index may ask for the one position of a new axis several times.
        return block if block.shape == shape_of(box) else np.broadcast_to(block, shape_of(box))


def moved(source: Source, picks: Sequence[int | None]) -> Source:
    return source if list(picks) == list(range(len(source.shape))) else Moved(source, list(picks))


def transposed(source: Source) -> Source:
    return moved(source, range(source.ndim)[::-1])


def in_order(source: Source, order: str) -> Source:
    """The source with its axes moved so that C order is NumPy's `order`. Storage counts as memory."""
    np.empty(0).ravel(order)  # type: ignore[arg-type]  # checks it
    order, stored = (order or "C").upper(), [axis for axis in source.axes if source.shape[axis] > 1]
    if order == "F" or (order == "A" and stored == sorted(stored, reverse=True)):
        return transposed(source)
    return moved(source, source.axes) if order == "K" else source


def squeezed(source: Source, axes: Iterable[int]) -> Source:
    dropped = set(axes)
    return moved(source, [axis for axis in range(len(source.shape)) if axis not in dropped])


class Merged(Source):
    """A source with `axis` and the next made one."""

    def __init__(self, source: Source, axis: int) -> None:
        self._axis, self._length = axis, source.shape[axis + 1]
        self.shape = replaced(source.shape, axis, source.shape[axis] * self._length, count=2)
        self.dtype = source.dtype
        self._small = math.prod(source.shape[axis + 1 :]) * self.dtype.itemsize <= _SMALL_ROW_NBYTES
        self._axes = tuple(dict.fromkeys(at - (at > axis) for at in source.axes))
        self.whole = frozenset(at - (at > axis) for at in source.whole - {axis + 1})
        self._derive([source], [] if source.row_axis == axis + 1 else [source])
        self.unreshaped = source.unreshaped or source
        if source.row_axis == axis:
            offsets = Offsets(source.shape[axis], self._length)
            self.localities = list(map(offsets.locality, source.localities))

    def needs(self, box: Box) -> Sequence[Request]:
        pieces = self._pieces(box[self._axis])
        return [
            Request(self.inputs[0], replaced(box, self._axis, rows, within)) for rows, within, _, _ in pieces
        ]

    def work_nbytes(self, box: Box, given: float) -> float:
        return 0 if unbroken(box[self._axis]) else _POSITION_NBYTES * len(box[self._axis])

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        shape, before = shape_of(box), [slice(None)] * self._axis
        blocks = [block.reshape(replaced(shape, self._axis, -1)) for block in inputs]
        if len(blocks) == 1 and unbroken(box[self._axis]):
            return blocks[0]
        out = np.empty(shape, self.dtype)
        for (_, _, wanted, places), block in zip(self._pieces(box[self._axis]), blocks, strict=True):
            out[(*before, as_key(places))] = block[(*before, as_key(wanted))]
        return out

    def _pieces(self, selection: Selection) -> list[tuple[Selection, Selection, Selection, Selection]]:
        """Boxes of the two axes, each with what is wanted of it once merged, and where that goes."""
        length = self._length
        tokens, places = ascending(selection)
        inner = between(tokens, -(-tokens[0] // length) * length, (tokens[-1] + 1) // length * length)
        if not (self._small or unbroken(tokens)) or inner.start >= inner.stop:
            inner = slice(0, 0)
        # The rows at either end are shared with other tiles, so only their own part is asked for.
        pieces: list[tuple[Selection, Selection, Selection, Selection]] = [
            (range(row, row + 1), within, range(len(within)), places[end][part])
            for end in (slice(inner.start), slice(inner.stop, None))
            for row, within, part in by_cell(tokens[end], length)
        ]
        if len(middle := tokens[inner]):
            if unbroken(tokens):
                rows: Selection = range(middle[0] // length, middle[-1] // length + 1)
                wanted: Selection = range(len(middle))
            else:
                rows, numbers = np.unique(as_array(middle) // length, return_inverse=True)
                wanted = compact(numbers * length + as_array(middle) % length)
            pieces.append((compact(rows), range(length), wanted, places[inner]))
        return pieces


class Split(Source):
    """A source with `axis` made two, of which the second has this `length`."""

    def __init__(self, source: Source, axis: int, length: int) -> None:
        self._axis, self._length = axis, length
        self.shape = replaced(source.shape, axis, source.shape[axis] // length, length)
        self.dtype = source.dtype

        def now(axes: Iterable[int]) -> list[int]:
            return [new for at in axes for new in ([at, at + 1] if at == axis else [at + (at > axis)])]

        self._axes, self.whole = tuple(now(source.axes)), frozenset(now(source.whole))
        self._derive([source], [source])
        self.unreshaped = source.unreshaped or source
        if source.row_axis == axis:
            self.localities = [locality.scaled(self.shape[axis]) for locality in source.localities]

    def needs(self, box: Box) -> Sequence[Request]:
        rows, within = box[self._axis : self._axis + 2]
        if self._unbroken(box):
            first = int(rows[0]) * self._length + within[0]
            joined: Selection = range(first, first + len(rows) * len(within))
        else:
            joined = compact(np.add.outer(as_array(rows) * self._length, as_array(within)).ravel())
        return [Request(self.inputs[0], replaced(box, self._axis, joined, count=2))]

    def work_nbytes(self, box: Box, given: float) -> float:
        rows, within = box[self._axis : self._axis + 2]
        return 0 if self._unbroken(box) else _POSITION_NBYTES * len(rows) * len(within)

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        return inputs[0].reshape(shape_of(box))

    def _unbroken(self, box: Box) -> bool:
        rows, within = box[self._axis : self._axis + 2]
        return unbroken(within) and (len(rows) == 1 or (unbroken(rows) and len(within) == self._length))


def reshaped(source: Source, shape: Shape) -> Source:
    """The source in a shape of the same size. Axes that stay as they are pass through untouched."""
    if not math.prod(shape):
        return Constant(np.empty(shape, source.dtype), source.budget)
    for axis, length in enumerate(shape):
        while length > 1 and source.shape[axis] == 1:
            source = squeezed(source, [axis])
        if length == 1 and source.shape[axis : axis + 1] != (1,):
            source = moved(source, [*range(axis), None, *range(axis, len(source.shape))])
        last = axis
        while math.prod(source.shape[axis : last + 1]) % length:
            last += 1
        inner, spare = divmod(length, math.prod(source.shape[axis:last]))
        if last > axis and not spare and inner < source.shape[last]:  # so the rows keep their order
            source = Split(source, last, source.shape[last] // inner)
        for at in reversed(range(axis, last)):
            source = Merged(source, at)
        if source.shape[axis] != length:
            source = Split(source, axis, source.shape[axis] // length)
    return squeezed(source, range(len(shape), len(source.shape)))
