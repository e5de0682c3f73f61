"""One pass over the rows of several sources, in order or shuffled, a window at a time and read ahead."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from spillcache._base import checks, threads
from spillcache._base.order import Order
from spillcache._base.selections import (
    Selection,
    as_key,
    compact,
    cuts,
    everything,
    expand_runs,
    fitted,
)
from spillcache._lazy.graph.evaluation import Memo
from spillcache._lazy.graph.locality import Locality, least_window
from spillcache._lazy.graph.source import Source, budget_of, localities_of
from spillcache._lazy.passes import tiling

_LEAST_WINDOW_NBYTES = 500_000
_STREAMING_WINDOW_NBYTES = 1 << 23  # for rows in stored order, more would only fall out of the CPU's cache

_TRIAL_PLACES, _TRIAL_ROWS = 8, 512
_MAX_UNSTORED_CHUNKS = 1 << 18  # so that listing them takes little memory

Blocks = list[np.ndarray]  # the same rows of each source


def batches(
    sources: Sequence[Source], size: int, shuffle: bool, seed: Any, drop_last: bool
) -> Iterator[Blocks]:
    size = checks.integer("size", size, least=1)
    rng = np.random.default_rng(seed) if shuffle else None
    return _batches(windows(sources, size, rng), size, rng, drop_last)


def _batches(
    found: Iterator[Blocks], size: int, rng: np.random.Generator | None, drop_last: bool
) -> Iterator[Blocks]:
    mixer = rng.spawn(1)[0] if rng else None  # `rng` is drawn from as windows are read ahead
    batch: Blocks = []
    for blocks in found:
        count = len(blocks[0])
        places: Selection = mixer.permutation(count) if mixer else range(count)
        while len(places):
            # A shuffled window ends with a chunk, so its last batch is filled up from the next.
            room = size - (len(batch[0]) if batch else 0)
            picked, places = [pick(block, places[:room]) for block in blocks], places[room:]
            batch = list(map(np.concatenate, zip(batch, picked, strict=True))) if batch else picked
            if len(batch[0]) == size:
                yield batch
                batch = []
        del blocks
    if batch and not drop_last:
        yield batch


def pick(block: np.ndarray, places: Selection) -> np.ndarray:
    """Those rows, in memory that does not keep the others alive."""
    if not isinstance(places, range):
        return block.take(places, axis=0)
    return block if len(places) == len(block) else block[as_key(places)].copy()


def rows(sources: Sequence[Source]) -> Iterator[list[Any]]:
    for blocks in windows(sources):
        alone = len(blocks[0]) == 1
        for at in range(len(blocks[0])):
            yield [block[at] if alone or block.ndim == 1 else block[at].copy() for block in blocks]
        del blocks


def values(source: Source) -> Iterator[np.ndarray]:
    """All of a dense source, in blocks that follow each other in C order."""
    row_nbytes = math.prod(source.shape[1:]) * source.dtype.itemsize
    scattered = any(locality.scattered for locality in source.localities)
    # Tiles are quickest. Windows of rows suit strings, and rows that were stored in another order.
    if source.dtype == object or (scattered and row_nbytes <= window_nbytes([source])):
        yield from (block for (block,) in windows([source]))
    else:
        yield from tiling.in_order([source], np.asarray, source.dtype.itemsize)


def windows(
    sources: Sequence[Source], unit: int = 1, rng: np.random.Generator | None = None
) -> Iterator[Blocks]:
    """All rows, a multiple of `unit` at a time. With `rng`, a window is randomly chosen chunks instead."""
    return read(sources, plan(sources, unit, rng), unit)


def plan(
    sources: Sequence[Source], unit: int = 1, rng: np.random.Generator | None = None
) -> Iterator[Selection]:
    """The rows of each window."""
    if not sources or not (count := sources[0].shape[0]):
        return iter(())
    sources = [source.loadable for source in sources]
    step = window_rows(sources, unit, shuffle=bool(rng))
    chosen = _shuffled(locality_of(sources), count, step, rng) if rng else cuts(range(count), step)
    if all(source.dtype != object for source in sources):
        return chosen
    stretches = chosen if rng else [range(count)]  # in order, a window can also grow where rows are small
    return (
        part for rows in stretches for part in fitted(rows, functools.partial(fullness, sources), step, unit)
    )


def window_rows(sources: Sequence[Source], unit: int, *, shuffle: bool) -> int:
    """How many rows a window has, if they are of the usual size. In order, it is a multiple of `unit`."""
    count, nbytes = sources[0].shape[0], _row_nbytes(sources)
    most = max(unit, int(window_nbytes(sources) / nbytes))
    if shuffle:
        return most

    def samples(step: int) -> list[Selection]:
        return [range(at, at + step) for at in np.linspace(0, count - step, 3, dtype=np.int64).tolist()]

    most -= most % unit
    least = min(most, max(1, int(_STREAMING_WINDOW_NBYTES / nbytes) // unit) * unit)
    return least_window(_localities(sources), samples, count, least, most)


def locality_of(sources: Sequence[Source]) -> Locality:
    """The one that a shuffled pass follows: that of the heaviest stored field, if there is any."""
    if found := _localities(sources):
        return found[0]
    return Locality(
        Order(range(sources[0].shape[0])), chunk_rows=1 + sources[0].shape[0] // _MAX_UNSTORED_CHUNKS
    )


def fullness(sources: Sequence[Source], rows: Selection) -> float:
    """Above 1 if these rows are too large for a window."""
    return rows_nbytes(sources, rows) / (1.2 * window_nbytes(sources))


def read(sources: Sequence[Source], chosen: Iterable[Selection], unit: int = 1) -> Iterator[Blocks]:
    """These rows of each source. The next are read ahead, if `unit` rows leave room for that."""
    memo = Memo.current()
    reads = (functools.partial(memo.run, tiling.load_rows, sources, rows) for rows in chosen)
    if sources and unit * _row_nbytes(sources) <= 2 * window_nbytes(sources):
        return threads.read_ahead(reads)
    return (call() for call in reads)


def window_nbytes(sources: Sequence[Source]) -> int:
    # The window in use, the next, the last while it is let go of, and the chunks kept from their edges.
    return max(budget_of(sources).nbytes // 4, _LEAST_WINDOW_NBYTES)


def rows_nbytes(sources: Sequence[Source], rows: Selection) -> float:
    return sum(tiling.loaded_nbytes(source, (rows, *everything(source.shape[1:]))) for source in sources)


def _localities(sources: Sequence[Source]) -> list[Locality]:
    return localities_of(source.loadable for source in sources if source.loadable.row_axis == 0)


def _row_nbytes(sources: Sequence[Source]) -> float:
    """A guess, from several places, since rows may be sorted by their size."""
    count = sources[0].shape[0]
    trial: Selection = range(count)
    if count > _TRIAL_PLACES * _TRIAL_ROWS:
        starts = np.linspace(0, count - _TRIAL_ROWS, _TRIAL_PLACES, dtype=np.int64)
        trial = expand_runs(starts, np.full(_TRIAL_PLACES, _TRIAL_ROWS))
    return rows_nbytes(sources, trial) / max(len(trial), 1) + tiling.SCATTERED_ROW_NBYTES


def _shuffled(locality: Locality, count: int, step: int, rng: np.random.Generator) -> Iterator[Selection]:
    """Chunks in random order, in windows of at most `step` positions."""
    group = max(1, min(locality.chunk_rows, step // 2))  # a window always mixes several places
    for numbers in cuts(rng.permutation(-(-count // group)), step // group):
        starts = np.sort(numbers) * group
        yield compact(locality.sweep(expand_runs(starts, np.minimum(group, count - starts))))
