"""Functions that need whole lanes, such as a sort. A lane is all of some axes, at one place on the others."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from spillcache._base.budget import SPARE_NBYTES, Budget
from spillcache._base.dtypes import is_narrow
from spillcache._base.selections import Box, Shape, by_part, outer_key, shape_of, tile_shape
from spillcache._lazy.graph.evaluation import Memo
from spillcache._lazy.graph.source import Request, Source
from spillcache._lazy.nodes.constants import Constant
from spillcache._lazy.nodes.expressions import wide_block
from spillcache._lazy.passes import tiling

_COPIES = 2  # that NumPy's functions make of what they are given


class Kernel:
    """A function of blocks that have all of `axes`. Its result keeps every axis, and the others' lengths."""

    def __init__(self, function: Callable[..., np.ndarray], axes: tuple[int, ...]) -> None:
        self._function, self.axes = function, axes

    def __call__(self, *blocks: np.ndarray) -> np.ndarray:
        return self._function(*(b.astype(np.float64) if is_narrow(b.dtype) else b for b in blocks))

    def probe(self, shapes: Sequence[Shape], dtypes: Sequence[np.dtype]) -> np.ndarray:
        """The result for one lane of zeros. So NumPy checks the arguments, and says what comes out."""
        lanes = [[n if axis in self.axes else 1 for axis, n in enumerate(shape)] for shape in shapes]
        return probed(self._function, *map(np.zeros, lanes, dtypes))


def probed(function: Callable[..., np.ndarray], *stand_ins: np.ndarray) -> np.ndarray:
    """A function's result. Where NumPy cannot do it for bfloat16 or float8, its result for float32."""
    with np.errstate(all="ignore"):
        try:
            return np.asarray(function(*stand_ins))
        except TypeError:
            return np.asarray(function(*map(wide_block, stand_ins)))


def working_itemsize(dtype: np.dtype) -> int:
    """What a kernel takes for each element that it is given."""
    return _COPIES * dtype.itemsize if not is_narrow(dtype) else (1 + _COPIES) * 8


def lane_nbytes(shape: Shape, dtype: np.dtype, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes) * (dtype.itemsize + working_itemsize(dtype))


def announce_lane(budget: Budget, nbytes: int, caller: str) -> None:
    if nbytes > budget.nbytes + 2 * SPARE_NBYTES:
        way = "Stream it with a.topk(...), a.map(...) or a.iter_batches(...), or go along a shorter axis."
        budget.announce(nbytes, f"holding the whole of the axis for {caller}", way)


def strip_nbytes(budget: Budget) -> int:
    """Two strips are held at a time, beside the tiles."""
    return max(min(budget.nbytes, budget.nbytes // 4 + SPARE_NBYTES // 2), tiling.LEAST_TILE_NBYTES)


class Along(Source):
    """A kernel's result. The sources have as many axes each, and broadcast on those that it leaves alone."""

    def __init__(self, kernel: Kernel, sources: Sequence[Source]) -> None:
        self.kernel, axes = kernel, kernel.axes
        sources = [_for_lanes(source, axes) for source in sources]
        lane = kernel.probe([source.shape for source in sources], [source.dtype for source in sources])
        others = ([1 if axis in axes else n for axis, n in enumerate(s.shape)] for s in sources)
        self.shape, self.dtype = np.broadcast_shapes(lane.shape, *others), lane.dtype
        self.whole = frozenset(axes).union(*(source.whole for source in sources))
        self._axes = tuple(sorted(sources[0].axes, key=axes.__contains__))
        main = self.row_axis
        self._derive(
            sources, [s for s in sources if s.row_axis == main and s.shape[main] == self.shape[main]]
        )

    def needs(self, box: Box) -> Sequence[Request]:
        return [Request(source, self._lanes(box, source.shape)) for source in self.inputs]

    def nbytes(self, box: Box, given: float) -> float:
        return math.prod(shape_of(self._lanes(box, self.shape))) * self.dtype.itemsize

    def work_nbytes(self, box: Box, given: float) -> float:
        sizes = (math.prod(shape_of(part)) * working_itemsize(s.dtype) for s, part in self.needs(box))
        return sum(sizes) + self.nbytes(box, given)

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        block = np.broadcast_to(self.kernel(*inputs), shape_of(self._lanes(box, self.shape)))
        wanted = tuple(s if axis in self.kernel.axes else range(len(s)) for axis, s in enumerate(box))
        return np.asarray(block[outer_key(wanted)], self.dtype)

    def _lanes(self, box: Box, shape: Shape) -> Box:
        """The box that holds these lanes of an array of this shape."""
        return tuple(
            range(n) if axis in self.kernel.axes or n != self.shape[axis] else box[axis]
            for axis, n in enumerate(shape)
        )


class Strips(Source):
    """A source whose lanes cut across its chunks. Tiles share strips, so it is read once for each strip."""

    def __init__(self, source: Source, axes: Sequence[int]) -> None:
        self.shape, self.dtype, self._axes = source.shape, source.dtype, source.axes
        self._derive([source], [source])
        inner = _from_first_of(source, axes)
        across = [axis for axis in inner if axis not in axes]
        most = strip_nbytes(self.budget) // (math.prod(self.shape[at] for at in axes) * self.dtype.itemsize)
        steps = {axis: self.shape[axis] for axis in axes}
        steps |= zip(across, tile_shape(tuple(self.shape[at] for at in across), max(most, 1)), strict=True)
        self._edges = [np.r_[: n : steps.get(axis, 1), n] for axis, n in enumerate(self.shape)]

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        out = np.empty(shape_of(box), self.dtype)
        for parts in itertools.product(*map(by_part, box, self._edges)):
            numbers, own, places = zip(*parts, strict=True)
            strip = tuple(range(*edges[at : at + 2]) for edges, at in zip(self._edges, numbers, strict=True))
            load = functools.partial(tiling.load, self.inputs[0], strip)
            held = Memo.current().get(self, strip, self.budget.nbytes + SPARE_NBYTES, load)
            out[outer_key(places)] = held[outer_key(own)]
        return out


def _from_first_of(source: Source, axes: Sequence[int]) -> list[int]:
    """The axes of the least part of storage that holds all of `axes`."""
    return list(itertools.dropwhile(lambda axis: axis not in axes, source.axes))


def _for_lanes(source: Source, axes: Sequence[int]) -> Source:
    inner = _from_first_of(source, axes)
    fits = lane_nbytes(source.shape, source.dtype, inner) <= tiling.allowance(source.budget)
    needless = len(inner) == len(axes) or (fits and source.row_axis not in axes) or not all(source.shape)
    return source if needless or isinstance(source, Constant | Strips) else Strips(source, axes)


def load(along: Along) -> np.ndarray:
    """All of a kernel's result, in fewer passes than its tiles would take."""
    if len(along.kernel.axes) == len(along.shape):
        return np.asarray(along.kernel(*map(tiling.load_all, along.inputs)), along.dtype)
    out, first = np.empty(along.shape, along.dtype), along.inputs[0]
    if isinstance(first, Strips) and (first.shape, first.dtype) == (out.shape, out.dtype):
        tiling.fill([out], first.inputs)  # the result has room for every strip at once
        along = Along(along.kernel, [Constant(out, along.budget), *along.inputs[1:]])
    tiling.fill([out], [along])
    return out
