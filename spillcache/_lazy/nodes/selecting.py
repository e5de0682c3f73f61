"""Sources that choose among the values of others: slices, repeated rows, and concatenations."""

from collections.abc import Sequence

import numpy as np

from spillcache._base.selections import (
    Box,
    Selection,
    as_key,
    by_part,
    compact,
    compose,
    edges_of,
    is_all,
    replaced,
    shape_of,
)
from spillcache._lazy.graph import alignment, keys
from spillcache._lazy.graph.locality import end_to_end
from spillcache._lazy.graph.source import Request, Source
from spillcache._lazy.nodes.shaping import moved

_MAX_SPANNED = 32


class Sliced(Source):
    """A box of a source."""

    def __init__(self, source: Source, box: Box) -> None:
        self.source, self.box = source, box
        self.shape, self.dtype = shape_of(box), source.dtype
        self._axes, self.whole = source.axes, source.whole
        self._derive([source], [source])
        rows, count = box[self.row_axis], source.shape[self.row_axis]
        if not is_all(rows, count):
            self.localities = [locality.taken(rows) for locality in source.localities]
            self.origin = source.origin and source.origin.taken(rows, count)

    def needs(self, box: Box) -> Sequence[Request]:
        return [Request(self.source, tuple(map(compose, self.box, box)))]

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        return inputs[0]


def sliced(source: Source, box: Box) -> Source:
    """Successive slices fold into one."""
    if isinstance(source, Sliced):
        return Sliced(source.source, tuple(map(compose, source.box, box)))
    return Sliced(source, box)


def taken(source: Source, rows: Selection) -> Source:
    return sliced(*source.whole_rows(rows))


def indexed(source: Source, key: object) -> Source:
    """`source[key]`, for a key with at most one array, of one axis."""
    parsed = keys.parse(key, source.shape)
    arrays = [axis for axis, taken in enumerate(parsed.axes) if isinstance(taken, np.ndarray)]
    if parsed.points_shape is not None and (len(arrays) != 1 or len(parsed.points_shape) != 1):
        raise IndexError(
            "lazy[...] takes slices, integers, None, and one array of positions or booleans with one axis. "
            "For other keys, load with a[key], or index inside a.map(...)."
        )
    picks = list(parsed.basic_axes)
    picks[parsed.points_axis : parsed.points_axis] = arrays
    if not picks:
        raise IndexError("lazy[...] must leave an axis. For one value, use a[key].")
    box = tuple(range(axis, axis + 1) if isinstance(axis, int) else compact(axis) for axis in parsed.axes)
    return moved(sliced(source, box), picks)


class Repeated(Source):
    """A row of a source for each token: that of the token's sample."""

    def __init__(self, source: Source, samples: Source) -> None:
        self.shape, self.dtype = (*samples.shape, *source.shape[1:]), source.dtype
        self.whole = source.whole - {0}
        self._derive([source, samples], [samples])
        self.uneven = self.dtype == object or self.uneven

    def needs(self, box: Box) -> Sequence[Request]:
        return [Request(self.inputs[0], (compact(np.unique(self._rows(box))), *box[1:]))]

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        return inputs[0].take(np.unique(self._rows(box), return_inverse=True)[1], axis=0)

    def work_nbytes(self, box: Box, given: float) -> float:
        return self.inputs[1].work_nbytes(box[:1], 0)

    def _rows(self, box: Box) -> np.ndarray:
        rows: np.ndarray = self.inputs[1].compute(box[:1], [])
        return rows


class Concatenated(Source):
    def __init__(self, sources: Sequence[Source], axis: int) -> None:
        # NumPy itself checks the shapes, and says what dtype comes out.
        empties = [np.empty(replaced(s.shape, axis, 0), s.dtype) for s in sources]
        self.dtype = np.concatenate(empties, axis).dtype
        self._axis, self._edges = axis, edges_of([source.shape[axis] for source in sources]).tolist()
        self.shape = replaced(sources[0].shape, axis, self._edges[-1])
        self._axes = max(sources, key=lambda source: source.locality.row_nbytes).axes
        self.whole = frozenset().union(*(source.whole for source in sources))
        # The parts may differ in what they cost, so a tile is either measured or spans them all. To span a
        # long axis it would have to be narrow on the others, and read each chunk many times.
        self.uneven = axis == self.row_axis or self.shape[axis] > _MAX_SPANNED
        self.whole |= set() if self.uneven else {axis}
        aligned = [source for source in sources if source.row_axis == self.row_axis]
        self._derive(sources, aligned if axis != self.row_axis else [])
        if axis == self.row_axis and len(aligned) == len(sources):
            self.localities = [end_to_end([source.locality for source in sources])]
            self.origin = alignment.concatenated([source.origin for source in sources])

    def needs(self, box: Box) -> Sequence[Request]:
        parts = by_part(box[self._axis], self._edges)
        return [Request(self.inputs[number], replaced(box, self._axis, own)) for number, own, _ in parts]

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        out = np.empty(shape_of(box), self.dtype)
        for (_, _, places), block in zip(by_part(box[self._axis], self._edges), inputs, strict=True):
            out[(*[slice(None)] * self._axis, as_key(places))] = block
        return out
