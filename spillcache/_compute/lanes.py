"""Functions that need whole lanes, such as a sort. A lane is all of some axes, at one place on the others."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from spillcache._base import threads
from spillcache._base.budget import Budget
from spillcache._base.selections import Box, Shape, everything, outer_key, shape_of, tiles
from spillcache._compute import tiling
from spillcache._compute.expressions import Constant, is_narrow
from spillcache._compute.source import Request, Source

_SPARE_NBYTES = 1 << 24  # of what any operation may take beside its budget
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
            return np.asarray(
                function(*(s.astype(np.float32) if is_narrow(s.dtype) else s for s in stand_ins))
            )


def working_itemsize(dtype: np.dtype) -> int:
    """What a kernel takes for each element that it is given."""
    return _COPIES * dtype.itemsize if not is_narrow(dtype) else (1 + _COPIES) * 8


def lane_nbytes(shape: Shape, dtype: np.dtype, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes) * (dtype.itemsize + working_itemsize(dtype))


def announce_lane(budget: Budget, nbytes: int, caller: str) -> None:
    if nbytes > budget.nbytes + 2 * _SPARE_NBYTES:
        way = "Stream it with a.topk(...), a.map(...) or a.iter_batches(...), or go along a shorter axis."
        budget.announce(nbytes, f"holding the whole of the axis for {caller}", way)


def strip_nbytes(budget: Budget) -> int:
    """How much to hold of lanes that go along the stored rows."""
    return max(min(budget.nbytes, budget.nbytes // 2 + _SPARE_NBYTES), tiling.LEAST_TILE_NBYTES)


class Along(Source):
    """A kernel's result. The sources have as many axes each, and broadcast on those that it leaves alone."""

    fresh = False

    def __init__(self, kernel: Kernel, sources: Sequence[Source]) -> None:
        self._kernel, axes = kernel, kernel.axes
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
        block = np.broadcast_to(self._kernel(*inputs), shape_of(self._lanes(box, self.shape)))
        wanted = tuple(s if axis in self._kernel.axes else range(len(s)) for axis, s in enumerate(box))
        return np.asarray(block[outer_key(wanted)], self.dtype)

    def load(self) -> np.ndarray:
        out, first, axes = np.empty(self.shape, self.dtype), self.inputs[0], self._kernel.axes
        if first.row_axis not in axes:
            fill(out, self)
            return out
        # Each strip of lanes is a pass over the rows, unless the result has room for them all.
        sources = list(self.inputs)
        if (first.shape, first.dtype) == (self.shape, self.dtype):
            fill(out, first)
            sources[0] = Constant(out)
        for box in self._strips():
            held = [Constant(tiling.load(s, self._lanes(box, s.shape)), self.budget) for s in sources]
            strip, place = Along(self._kernel, held), out[outer_key(box)]
            if len(axes) < len(box):
                fill(place, strip)
            else:
                place[...] = self._kernel(*(source.compute(everything(source.shape), []) for source in held))
            del held, strip
        return out

    def _strips(self) -> Iterator[Box]:
        axes = self._kernel.axes
        nbytes = sum(math.prod(s.shape[axis] for axis in axes) * s.dtype.itemsize for s in self.inputs)
        others = tuple(1 if axis in axes else n for axis, n in enumerate(self.shape))
        for key in tiles(others, max(1, strip_nbytes(self.budget) // nbytes)):
            yield self._lanes(tuple(range(n)[part] for n, part in zip(others, key, strict=True)), self.shape)

    def _lanes(self, box: Box, shape: Shape) -> Box:
        """The box that holds these lanes of an array of this shape."""
        return tuple(
            range(n) if axis in self._kernel.axes or n != self.shape[axis] else box[axis]
            for axis, n in enumerate(shape)
        )


def fill(out: np.ndarray, source: Source) -> None:
    """Load a source into memory that is already there."""
    if out.size:
        grid = tiling.Tiling([source], everything(source.shape))
        threads.run_all(lambda t: out.__setitem__(outer_key(t), *grid.evaluate(t)), grid.tiles(), grid.width)
