"""One pass over the rows of several sources, a window at a time and read ahead."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from spillcache._base import threads
from spillcache._base.selections import (
    Selection,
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

Blocks = list[np.ndarray]  # the same rows of each source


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


def windows(sources: Sequence[Source], unit: int = 1) -> Iterator[Blocks]:
    """All rows, a multiple of `unit` at a time."""
    return read(sources, plan(sources, unit), unit)


def plan(sources: Sequence[Source], unit: int = 1) -> Iterator[Selection]:
    """The rows of each window."""
    if not sources or not (count := sources[0].shape[0]):
        return iter(())
    sources = [source.loadable for source in sources]
    step = window_rows(sources, unit)
    if all(source.dtype != object for source in sources):
        return cuts(range(count), step)
    return fitted(range(count), functools.partial(fullness, sources), step, unit)


def window_rows(sources: Sequence[Source], unit: int) -> int:
    """How many rows an ordered window has, if they are of the usual size. It is a multiple of `unit`."""
    count, nbytes = sources[0].shape[0], row_nbytes(sources)
    most = max(unit, int(window_nbytes(sources) / nbytes))

    def samples(step: int) -> list[Selection]:
        return [range(at, at + step) for at in np.linspace(0, count - step, 3, dtype=np.int64).tolist()]

    most -= most % unit
    least = min(most, max(1, int(_STREAMING_WINDOW_NBYTES / nbytes) // unit) * unit)
    return least_window(localities(sources), samples, count, least, most)


def fullness(sources: Sequence[Source], rows: Selection) -> float:
    """Above 1 if these rows are too large for a window."""
    return rows_nbytes(sources, rows) / (1.2 * window_nbytes(sources))


def read(sources: Sequence[Source], chosen: Iterable[Selection], unit: int = 1) -> Iterator[Blocks]:
    """These rows of each source, read ahead. Only `unit` rows or fewer may be too large for a window."""
    memo = Memo.current()

    def leaves_room(rows: Selection) -> bool:
        return len(rows) > unit or rows_nbytes(sources, rows) <= 2 * window_nbytes(sources)

    for ahead, run in itertools.groupby(chosen, leaves_room):
        reads = (functools.partial(memo.run, tiling.load_rows, sources, rows) for rows in run)
        yield from threads.read_ahead(reads) if ahead else (call() for call in reads)


def window_nbytes(sources: Sequence[Source]) -> int:
    # The window in use, the next, the last while it is let go of, and the chunks kept from their edges.
    return max(budget_of(sources).nbytes // 4, _LEAST_WINDOW_NBYTES)


def rows_nbytes(sources: Sequence[Source], rows: Selection) -> float:
    return sum(tiling.loaded_nbytes(source, (rows, *everything(source.shape[1:]))) for source in sources)


def localities(sources: Sequence[Source]) -> list[Locality]:
    return localities_of(source.loadable for source in sources if source.loadable.row_axis == 0)


def row_nbytes(sources: Sequence[Source]) -> float:
    """A guess, from several places, since rows may be sorted by their size."""
    count = sources[0].shape[0]
    trial: Selection = range(count)
    if count > _TRIAL_PLACES * _TRIAL_ROWS:
        starts = np.linspace(0, count - _TRIAL_ROWS, _TRIAL_PLACES, dtype=np.int64)
        trial = expand_runs(starts, np.full(_TRIAL_PLACES, _TRIAL_ROWS))
    return rows_nbytes(sources, trial) / max(len(trial), 1) + tiling.SCATTERED_ROW_NBYTES
