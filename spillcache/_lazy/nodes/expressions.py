"""Sources that are NumPy's elementwise functions of others."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from spillcache._base import kernel
from spillcache._base.dtypes import is_narrow
from spillcache._base.selections import Box
from spillcache._lazy.graph import alignment
from spillcache._lazy.graph.source import Request, Source, unreshaped


class Elementwise(Source):
    def __init__(self, function: Callable[..., np.ndarray], operands: Sequence[object]) -> None:
        """An operand is a source or a scalar."""
        sources = [operand for operand in operands if isinstance(operand, Source)]
        self._function, self._operands = function, operands
        self.dtype = self.compute((), [np.empty(0, source.dtype) for source in sources]).dtype
        try:
            self.shape = np.broadcast_shapes(*(source.shape for source in sources))
        except ValueError:
            shapes = " ".join(str(source.shape) for source in sources)
            raise ValueError(f"operands could not be broadcast together with shapes {shapes}") from None
        ndim = len(self.shape)

        def moved(source: Source, axes: Iterable[int]) -> list[int]:
            return [axis + ndim - len(source.shape) for axis in axes]

        stored = [
            s
            for s in sources
            if (s.localities or s.origin) and s.shape[s.row_axis] == self.shape[moved(s, s.axes)[0]]
        ]
        if stored:
            lead = max(stored, key=lambda source: source.locality.row_nbytes)
            first, *rest = moved(lead, lead.axes)
            self._axes = (first, *range(ndim - len(lead.shape)), *rest)
        alignment.require_paired(sources, lambda source: source.row_axis - source.ndim)
        self._derive(sources, [source for source in stored if moved(source, source.axes)[0] == self.row_axis])
        self.whole = frozenset(axis for source in sources for axis in moved(source, source.whole))
        if (simpler := unreshaped(sources)) != sources:
            operands = [simpler.pop(0) if isinstance(o, Source) else o for o in operands]
            self.unreshaped = Elementwise(function, operands)

    def needs(self, box: Box) -> Sequence[Request]:
        requests = []
        for source in self.inputs:
            axes = zip(source.shape, self.shape[-len(source.shape) :], box[-len(source.shape) :], strict=True)
            own = tuple(wanted if n == whole else range(1) for n, whole, wanted in axes)
            requests.append(Request(source, own))
        return requests

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        blocks = iter(inputs)
        return self._function(*(next(blocks) if isinstance(o, Source) else o for o in self._operands))


def cast(source: Source, dtype: DTypeLike) -> Source:
    converted = Elementwise(functools.partial(as_type, dtype), [source])
    # As `str` or `bytes`, each block of strings would get a width of its own.
    return cast(converted, object) if source.dtype == object and not np.dtype(dtype).itemsize else converted


def as_type(dtype: DTypeLike, block: np.ndarray) -> np.ndarray:
    """`block.astype(dtype)`. NumPy takes several times as long to widen float16 as it took to read it."""
    widens = block.dtype == np.float16 and np.dtype(dtype) == np.float32
    if not (widens and kernel.IN_USE and block.flags.c_contiguous):
        return block.astype(dtype)
    kernel.copy(out := np.empty(block.shape, np.float32), block, kernel.WIDENS["float16"])
    return out


def wide_block(block: np.ndarray) -> np.ndarray:
    """The block in a dtype that NumPy computes well in: narrow floats as float32."""
    return as_type(np.float32, block) if is_narrow(block.dtype) else block


def widened(source: Source) -> Source:
    return cast(source, np.float32) if is_narrow(source.dtype) else source
