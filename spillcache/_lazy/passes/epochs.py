"""An epoch's batches, dealt to ranks and to their workers. Any batch can be found without reading another.

1. Ranks agree on their shares without talking, so a share depends on the rows, the seed and the epoch alone:
   never on a rank's budget, its workers or how many passes it has made.
2. Within a rank, batch `n` is read by worker `n % workers`, whose samples do not depend on the pass either.
3. The order follows a `Locality.shared`, and so never depends on which of a cache's fields are read.
"""

import functools
import math
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spillcache._base import checks
from spillcache._base.selections import (
    Selection,
    as_array,
    as_key,
    ascending,
    compact,
    cuts,
    edges_of,
    expand_runs,
    fitted,
    run_positions,
    shifted,
)
from spillcache._lazy.graph.locality import Locality
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import tiling
from spillcache._lazy.passes.iteration import Blocks, Windows

_LEAST_RUNS = 16  # in a share, so that even a few chunks are dealt differently in each epoch
_MAX_RUN_NBYTES = 4_000_000  # over all fields, so that a window of the default budget mixes 16 places
_SLACK = 1.1  # by which a window may be larger than planned, and still be read at once
_MAX_UNSTORED_RUNS = 1 << 18  # so that listing them takes little memory


class Position(NamedTuple):
    """A place in a pass, with all else that decides the order of a rank's shuffled batches."""

    epoch: int
    passes: int  # that came before this one, since the epoch was set
    batch: int
    workers: int
    window_rows: int
    run_rows: int
    whole_runs: int = 1  # 0 in stored states whose windows hold whole batches instead


class _Piece(NamedTuple):
    """What is read at one time."""

    rows: Selection
    picks: Selection  # places within `rows`, in the order that they are given


class _Runs:
    """A sequence of numbers, as runs of consecutive ones."""

    def __init__(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        self.starts, self.lengths = starts, lengths

    @functools.cached_property
    def edges(self) -> np.ndarray:
        return edges_of(self.lengths)

    def between(self, start: int, stop: int) -> "_Runs":
        first, last = np.searchsorted(self.edges, start, "right") - 1, np.searchsorted(self.edges, stop)
        edges = np.clip(self.edges[first : last + 1], start, stop)
        return _Runs(self.starts[first:last] + edges[:-1] - self.edges[first:last], np.diff(edges))

    def then(self, other: "_Runs") -> "_Runs":
        return _Runs(np.append(self.starts, other.starts), np.append(self.lengths, other.lengths))

    def shuffled(self, most: int, rng: np.random.Generator) -> "_Runs":
        """The same numbers, in runs of at most `most`, which come in random order."""
        counts = -(-self.lengths // most)
        order = rng.permutation(int(counts.sum()))
        runs = np.repeat(np.arange(len(counts)), counts)[order]
        skipped = (order - edges_of(counts)[runs]) * most
        return _Runs(self.starts[runs] + skipped, np.minimum(most, self.lengths[runs] - skipped))


def batches(
    sources: Sequence[Source],
    size: int,
    shuffle: bool,
    seed: int | None,
    drop_last: bool,
    beside: Locality | None = None,
) -> Iterator[Blocks]:
    """One pass over all rows. With no `seed`, each shuffled pass has an order of its own."""
    size = checks.integer("size", size, least=1)
    seed = secrets.randbits(64) if seed is None else checks.integer("seed", seed, least=0)
    if not sources:
        return iter(())
    epochs = Epochs(sources, size, seed if shuffle else None, drop_last, beside)
    return epochs.read(epochs.start)


class Epochs:
    """One rank's batches. With no `seed`, they are a stretch of the rows, in order.

    `beside` is the shared locality of a cache whose samples these are, which sources in RAM do not know.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        size: int,
        seed: int | None,
        drop_last: bool,
        beside: Locality | None,
        rank: int = 0,
        ranks: int = 1,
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
        spare = count - dealt
        self._dropped = dealt + spare * rank // ranks, dealt + spare * (rank + 1) // ranks
        self._locality = shared = shared_locality(self._sources, beside)
        nbytes = shared.row_nbytes + tiling.SCATTERED_ROW_NBYTES
        run_rows = min(shared.chunk_rows, count // (_LEAST_RUNS * ranks), int(_MAX_RUN_NBYTES / nbytes))
        window_rows = int(Windows(self._sources).nbytes / nbytes)
        self.start = Position(0, 0, 0, 1, max(1, window_rows), max(1, run_rows))

    def read(self, start: Position) -> Iterator[Blocks]:
        """The batch at `start`, and every `workers`th after it."""
        own = range(start.batch, self.num_batches, start.workers)
        if not own:
            return iter(())
        windows = Windows(self._sources)
        sizes = (size for page in cuts(own) for size in self._sizes(page).tolist())
        if self._seed is None:
            return _batched(windows, self._in_order(windows, own), self._size, sizes)
        return _batched(windows, self._shuffled(windows, start), 1, sizes)

    def _begins(self, batches: Selection) -> np.ndarray:
        """How many rows come before each batch. The last is short, and the last two if it would be empty."""
        numbers = as_array(batches)
        begins: np.ndarray = np.minimum(numbers * self._size, self._share - (self.num_batches - numbers))
        return begins

    def _sizes(self, batches: Selection) -> np.ndarray:
        sizes: np.ndarray = self._begins(shifted(batches, 1)) - self._begins(batches)
        return sizes

    def _in_order(self, windows: Windows, own: range) -> Iterator[_Piece]:
        def piece(batches: Selection) -> _Piece:
            rows = run_positions(self._first + self._begins(batches), self._sizes(batches))
            return _Piece(rows, range(len(rows)))

        return _fitted(windows, own, piece, windows.step(range(self._count), self._size) // self._size)

    def _shuffled(self, windows: Windows, start: Position) -> Iterator[_Piece]:
        """A shuffled pass. Each window is mixed by itself, and light fields read several at once."""
        done, worker = divmod(start.batch, start.workers)
        own = range(worker, self.num_batches, start.workers)
        most = max(1, min(start.window_rows // 2, self._share // (_LEAST_RUNS * start.workers)))
        runs = self._stretch(start, most).between(0, count := self._count_rows(own))
        locality = self._locality
        if start.whole_runs:
            step, firsts = max(1, start.window_rows // min(most, start.run_rows)), runs.edges[:-1]
        else:
            step, firsts = max(1, start.window_rows // self._size), edges_of(self._sizes(own))[:-1]
            locality = next(iter(windows.localities), Locality.sequential(self._count))
        edges, passed = np.append(firsts[::step], count), self._count_rows(own[:done])
        room = windows.nbytes / windows.row_nbytes
        left = range(int(np.searchsorted(edges, passed, "right")) - 1, len(edges) - 1)
        for numbers in cuts(left, max(1, int(room / start.window_rows))):
            chosen = runs.between(first := int(edges[numbers.start]), edges[numbers.stop])
            places = expand_runs(chosen.starts, chosen.lengths)
            for window in numbers:
                rng = self._rng(start, self._rank, worker + window * step * start.workers)
                rng.shuffle(places[edges[window] - first : edges[window + 1] - first])
            wanted = range(max(0, passed - first), len(places))
            parts = max(1, math.ceil(len(wanted) / (_SLACK * room)))  # if the rows outweigh what is stored
            mixed = functools.partial(_mixed, locality, places)
            yield from _fitted(windows, wanted, mixed, -(-len(wanted) // parts))

    def _count_rows(self, batches: range) -> int:
        return len(batches[:-2]) * self._size + int(self._sizes(batches[-2:]).sum())

    def _stretch(self, start: Position, most: int) -> _Runs:
        """A worker's part of the share, as places in stored order, so that no two read the same chunks."""
        worker, dealing = start.batch % start.workers, start._replace(passes=0)
        every = _Runs(np.array([0]), np.array([self._count])).shuffled(start.run_rows, self._rng(dealing))
        runs = every.between(self._first, self._first + self._share)
        if most < start.run_rows:
            runs = runs.shuffled(most, self._rng(dealing, self._rank))
        counts = [self._count_rows(range(at, self.num_batches, start.workers)) for at in range(worker + 1)]
        runs = runs.between(sum(counts[:-1]), sum(counts))
        if not start.passes:
            return runs
        if not worker:  # so that `drop_last` leaves out other samples in each pass
            runs = runs.then(every.between(*self._dropped))
        return runs.shuffled(most, self._rng(start, self._rank, worker, most))

    def _rng(self, at: Position, *key: int) -> np.random.Generator:
        spawn_key = (at.epoch, *key, at.passes) if at.passes else (at.epoch, *key)
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=spawn_key))


def shared_locality(sources: Sequence[Source], beside: Locality | None = None) -> Locality:
    """The shared locality of the heaviest cache beneath the sources, if there is any."""
    found = [*([beside] if beside else []), *(each.shared for each in Windows(sources).localities)]
    if found:
        return max(found, key=lambda locality: locality.row_nbytes)
    count = sources[0].shape[0] if sources else 0
    return Locality.sequential(count, chunk_rows=1 + count // _MAX_UNSTORED_RUNS)


def _fitted(
    windows: Windows, wanted: range, piece: Callable[[Selection], _Piece], step: int
) -> Iterator[_Piece]:
    """As much at a time as fits, so that the size of the rows never changes the order."""
    latest: Callable[..., _Piece] = functools.lru_cache(1)(piece)  # what fits was just measured
    for window in cuts(wanted, step):
        parts = fitted(window, lambda part: windows.fullness(latest(part).rows), step)
        yield from map(latest, parts)


def _mixed(locality: Locality, places: np.ndarray, part: Selection) -> _Piece:
    """Some consecutive ones of the `places`, which are read in stored order and then picked."""
    wanted, came_from = ascending(places[as_key(part)])
    picks = np.empty(len(wanted), np.int64)
    picks[as_array(came_from)] = np.arange(len(wanted))
    return _Piece(compact(locality.sweep(wanted)), picks)


def _batched(windows: Windows, pieces: Iterator[_Piece], unit: int, sizes: Iterator[int]) -> Iterator[Blocks]:
    """The pieces' rows, in batches of these sizes. A batch that a piece cannot fill goes on in the next."""
    waiting: deque[Selection] = deque()  # the picks of what is planned, and not yet read

    def planned() -> Iterator[Selection]:
        for piece in pieces:
            waiting.append(piece.picks)
            yield piece.rows

    size = filled = 0
    batch: Blocks = []
    for blocks in windows.read(planned(), unit):
        picks = waiting.popleft()
        while len(picks):
            size = size if filled else next(sizes)
            chosen, picks = picks[: size - filled], picks[size - filled :]
            if len(chosen) == size:
                batch = [_pick(block, chosen) for block in blocks]
            else:
                batch = batch if filled else [np.empty((size, *b.shape[1:]), b.dtype) for b in blocks]
                for at in range(len(blocks)):
                    batch[at][filled : filled + len(chosen)] = blocks[at][as_key(chosen)]
            if not (filled := (filled + len(chosen)) % size):
                yield batch
        del blocks


def _pick(block: np.ndarray, places: Selection) -> np.ndarray:
    """Some rows of a block, in memory that does not keep the others alive."""
    if not isinstance(places, range):
        return block.take(places, axis=0)
    return block if len(places) == len(block) else block[as_key(places)].copy()
