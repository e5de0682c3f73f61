"""One pass of a batch sampler, drawn up front, so that stored samples can be left out of it."""

import itertools
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Self

import numpy as np

from spillcache._base.selections import edges_of


class Plan:
    """A batch sampler over fixed positions."""

    def __init__(self, positions: np.ndarray, edges: np.ndarray) -> None:
        self.positions, self.edges = positions, edges

    @classmethod
    def of(cls, batches: Iterable[Collection[int]]) -> Self:
        sizes: list[int] = []

        def counted(batch: Collection[int]) -> Collection[int]:
            sizes.append(len(batch))
            return batch

        flat = itertools.chain.from_iterable(map(counted, batches))
        try:
            return cls(np.fromiter(map(operator.index, flat), np.int64), edges_of(sizes))
        except TypeError:
            raise TypeError(
                "this index needs a sampler of integers. Pass index=None, or a key of the batch as index."
            ) from None

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __iter__(self) -> Iterator[list[int]]:
        return (self.positions[a:b].tolist() for a, b in itertools.pairwise(self.edges))

    @property
    def batch_size(self) -> int:
        return int(np.diff(self.edges).max(initial=1))

    def batches(self, numbers: range) -> Self:
        edges = self.edges[numbers.start : numbers.stop + 1]
        return type(self)(self.positions[edges[0] : edges[-1]], edges - edges[0])

    def only(self, wanted: np.ndarray, batch_size: int | None) -> Self:
        """The samples of this mask: in the batches that they had, or else in full ones of `batch_size`."""
        positions = self.positions[wanted]
        if batch_size is None:
            return type(self)(positions, np.unique(edges_of(wanted)[self.edges]))
        return type(self)(positions, np.append(np.arange(0, len(positions), batch_size), len(positions)))

    def without_padding(self, num_real: int | None) -> tuple[Self, list[list[int]]]:
        """Its first `num_real` samples, and the batches that hold only what follows them."""
        if num_real is None or num_real >= len(self.positions):
            return self, []
        real = self.only(np.arange(len(self.positions)) < num_real, None)
        return real, list(self.batches(range(len(real), len(self))))

    def repeated(self) -> np.ndarray:
        """The positions that come more than once."""
        ordered = np.sort(self.positions)  # np.unique would hash them, at 60 bytes each
        return np.asarray(ordered[1:][ordered[1:] == ordered[:-1]])
