"""An epoch's batches, dealt to ranks and to their workers. Any batch can be found without reading another.

Ranks agree on their shares without talking, so a share depends on the rows and the seed alone: never on a
rank's budget or its workers. Within a rank, batch `n` is read by worker `n % workers`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spillcache._base.selections import (
    Selection,
    as_array,
    ascending,
    between,
    compact,
    cuts,
    edges_of,
    expand_runs,
    fitted,
    shifted,
)
from spillcache._lazy.graph.locality import Locality
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import iteration
from spillcache._lazy.passes.iteration import Blocks

_LEAST_RUNS = 16  # in a share, so that even a few chunks are dealt differently in each epoch


class Position(NamedTuple):
    """A place in an epoch, with all else that decides the order of a rank's shuffled batches."""

    epoch: int
    batch: int
    workers: int
    window_rows: int


class _Piece(NamedTuple):
    """What is read at one time."""

    rows: Selection
    picks: Selection  # places within `rows`, batch after batch
    edges: np.ndarray  # of the batches, within `picks`


class _Runs:
    """A sequence of numbers, as runs of consecutive ones."""

    def __init__(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        self.starts, self.lengths = starts, lengths

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        return edges_of(self.lengths)

    def between(self, start: int, stop: int) -> "_Runs":
        first, last = np.searchsorted(self._edges, start, "right") - 1, np.searchsorted(self._edges, stop)
        edges = np.clip(self._edges[first : last + 1], start, stop)
        return _Runs(self.starts[first:last] + edges[:-1] - self._edges[first:last], np.diff(edges))

    def shuffled(self, most: int, rng: np.random.Generator) -> "_Runs":
        """The same numbers, in runs of at most `most`, which come in random order."""
        counts = -(-self.lengths // most)
        order = rng.permutation(int(counts.sum()))
        runs = np.repeat(np.arange(len(counts)), counts)[order]
        skipped = (order - edges_of(counts)[runs]) * most
        return _Runs(self.starts[runs] + skipped, np.minimum(most, self.lengths[runs] - skipped))


class Epochs:
    """One rank's batches. With no `seed`, they are a stretch of the rows, in order."""

    def __init__(
        self, sources: Sequence[Source], size: int, seed: int | None, drop_last: bool, rank: int, ranks: int
    ) -> None:
        self._sources = [source.loadable for source in sources]
        self._size, self._seed, self._rank = size, seed, rank
        self._count = count = sources[0].shape[0]
        dealt = count - count % (size * ranks) if drop_last else count
        self.num_batches = -(-dealt // (size * ranks))
        if dealt // ranks < self.num_batches:
            raise ValueError(
                f"{count:,} samples cannot give each of {ranks:,} ranks the same number of batches of "
                f"at most {size:,}, without an empty batch or a repeated sample. "
                + ("Pass drop_last=True, or a larger batch_size." if count > ranks else "Use fewer ranks.")
            )
        each, extra = divmod(dealt, ranks)
        self._first, self._share = rank * each + min(rank, extra), each + (rank < extra)
        self.run_rows = max(1, min(iteration.locality_of(sources).chunk_rows, count // (_LEAST_RUNS * ranks)))
        self.window_rows = iteration.window_rows(self._sources, size, shuffle=seed is not None)

    def read(self, start: Position) -> Iterator[Blocks]:
        """The batch at `start`, and every `workers`th after it."""
        if start.batch >= self.num_batches:
            return
        pieces: list[_Piece] = []  # planned, and not yet read

        def planned() -> Iterator[Selection]:
            for piece in self._in_order(start) if self._seed is None else self._shuffled(start):
                pieces.append(piece)
                yield piece.rows

        for blocks in iteration.read(self._sources, planned(), self._size):
            _, picks, edges = pieces.pop(0)
            for a, b in itertools.pairwise(edges.tolist()):
                yield [iteration.pick(block, picks[a:b]) for block in blocks]
            del blocks

    def _begins(self, batches: Selection) -> np.ndarray:
        """How many rows come before each. The last is short, and the last two if it would be empty."""
        numbers = as_array(batches)
        begins: np.ndarray = np.minimum(numbers * self._size, self._share - (self.num_batches - numbers))
        return begins

    def _sizes(self, batches: Selection) -> np.ndarray:
        sizes: np.ndarray = self._begins(shifted(batches, 1)) - self._begins(batches)
        return sizes

    def _in_order(self, start: Position) -> Iterator[_Piece]:
        def piece(batches: Selection) -> _Piece:
            sizes = self._sizes(batches)
            rows = compact(expand_runs(self._first + self._begins(batches), sizes))
            return _Piece(rows, range(len(rows)), edges_of(sizes))

        own = range(start.batch, self.num_batches, start.workers)
        for window in cuts(own, self.window_rows // self._size):
            yield from self._fitted(window, piece)

    def _shuffled(self, start: Position) -> Iterator[_Piece]:
        """Each worker has a stretch of the share, so that no two read the same chunks."""
        done, worker = divmod(start.batch, start.workers)
        *others, own = (range(number, self.num_batches, start.workers) for number in range(worker + 1))
        runs, locality = self._runs(start), iteration.locality_of(self._sources)
        step = max(1, start.window_rows // self._size)
        passed = done - done % step
        first = sum(map(self._count_rows, [*others, own[:passed]]))
        for window in cuts(own[passed:], step):
            edges = edges_of(self._sizes(window))
            chosen = runs.between(first, first := first + int(edges[-1]))
            places = expand_runs(chosen.starts, chosen.lengths)
            self._rng(start.epoch, self._rank, window.start).shuffle(places)
            left = range(between(window, start.batch, self.num_batches).start, len(window))
            yield from self._fitted(left, functools.partial(_mixed, locality, places, edges))

    def _count_rows(self, batches: range) -> int:
        return len(batches[:-2]) * self._size + int(self._sizes(batches[-2:]).sum())

    def _runs(self, start: Position) -> _Runs:
        """The share, as places in stored order."""
        every = _Runs(np.array([0]), np.array([self._count])).shuffled(self.run_rows, self._rng(start.epoch))
        share = every.between(self._first, self._first + self._share)
        most = max(1, min(start.window_rows // 2, self._share // (_LEAST_RUNS * start.workers)))
        return share.shuffled(most, self._rng(start.epoch, self._rank)) if most < self.run_rows else share

    def _fitted(self, batches: range, piece: Callable[[Selection], _Piece]) -> Iterator[_Piece]:
        """A window that is too large is read in parts, so the size of its rows never changes the order."""
        whole = piece(batches)
        if iteration.fullness(self._sources, whole.rows) <= 1:
            return iter([whole])
        parts = fitted(
            batches, lambda part: iteration.fullness(self._sources, piece(part).rows), len(batches) // 2
        )
        return map(piece, parts)

    def _rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))


def _mixed(locality: Locality, places: np.ndarray, edges: np.ndarray, batches: Selection) -> _Piece:
    """Consecutive batches of a window, which are read in stored order and then picked."""
    edges = edges[batches[0] : batches[-1] + 2]
    wanted, came_from = ascending(places[edges[0] : edges[-1]])
    picks = np.empty(len(wanted), np.int64)
    picks[as_array(came_from)] = np.arange(len(wanted))
    return _Piece(compact(locality.sweep(wanted)), picks, edges - edges[0])
