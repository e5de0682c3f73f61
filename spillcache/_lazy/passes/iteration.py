"""Passes over rows in a given order, a window at a time and read ahead."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from spillcache._base import threads
from spillcache._base.selections import Selection, cuts, expand_runs, fitted
from spillcache._lazy.graph.evaluation import Memo
from spillcache._lazy.graph.locality import Pace, consecutive_windows, least_window
from spillcache._lazy.graph.source import Source, budget_of, localities_of
from spillcache._lazy.passes import tiling

_LEAST_WINDOW_NBYTES = 500_000
_STREAMING_NBYTES = 1 << 23  # for rows in stored order, more would only fall out of the CPU's cache
_MOST_STORED_NBYTES = 1 << 29  # that go into one window, so that results keep coming

_TRIAL_PLACES, _TRIAL_ROWS = 8, 512

Blocks = list[np.ndarray]  # the same rows of each source


class Windows:
    """Cuts the rows of sources that are read together into windows of about `nbytes`, for one pass."""

    def __init__(self, sources: Sequence[Source], nbytes: int | None = None) -> None:
        self.sources = [source.loadable for source in sources]
        # The window in use, the next, the last while it is let go of, and the chunks kept from their edges.
        self.nbytes = nbytes or max(budget_of(sources).nbytes // 4, _LEAST_WINDOW_NBYTES)
        self.localities = localities_of(source for source in self.sources if source.row_axis == 0)
        self.memo = Memo.current()
        self._all = range(sources[0].shape[0] if sources else 0)

    @functools.cached_property
    def row_nbytes(self) -> float:
        """What a row takes once loaded. Rows may be sorted by size, so several places are tried."""
        trial: Selection = self._all
        if len(trial) > _TRIAL_PLACES * _TRIAL_ROWS:
            starts = np.linspace(0, len(trial) - _TRIAL_ROWS, _TRIAL_PLACES, dtype=np.int64)
            trial = expand_runs(starts, np.full(_TRIAL_PLACES, _TRIAL_ROWS))
        return self.loaded_nbytes(trial) / max(len(trial), 1) + tiling.SCATTERED_ROW_NBYTES

    @property
    def work_nbytes(self) -> float:
        """What a row takes to read: the more of its stored and its loaded bytes."""
        return max(self.row_nbytes, sum(locality.row_nbytes for locality in self.localities))

    def loaded_nbytes(self, rows: Selection) -> float:
        return sum(self.memo.run(tiling.loaded_nbytes, *source.whole_rows(rows)) for source in self.sources)

    def fullness(self, rows: Selection) -> float:
        """Above 1 if these rows are too large for a window."""
        return self.loaded_nbytes(rows) / (1.2 * self.nbytes)

    def plan(self, rows: Selection, unit: int = 1) -> Pace:
        """How many of these rows a window has, if they are of the usual size. It is a multiple of `unit`."""
        most = max(1, int(self.nbytes / self.row_nbytes) // unit) * unit
        least = min(_STREAMING_NBYTES / self.row_nbytes, _MOST_STORED_NBYTES / self.work_nbytes)

        samples = functools.partial(consecutive_windows, rows)
        step = min(most, max(1, int(least) // unit) * unit)
        return least_window(self.localities, samples, len(rows), step, most)

    def step(self, rows: Selection, unit: int = 1) -> int:
        """The planned number of rows, with a warning if that takes many passes."""
        step, passes = self.plan(rows, unit)
        self.memo.meter.expect(passes)
        return step

    def cut(self, rows: Selection | None = None, unit: int = 1) -> Iterator[Selection]:
        """The rows of each window, for these rows or all."""
        if not len(rows := self._all if rows is None else rows):
            return iter(())
        if all(source.dtype != object for source in self.sources):
            return cuts(rows, self.step(rows, unit))
        return fitted(rows, self.fullness, self.step(rows, unit), unit)

    def load(self, rows: Selection) -> Blocks:
        return self.memo.run(tiling.load_rows, self.sources, rows)

    def read(self, windows: Iterable[Selection], unit: int = 1) -> Iterator[Blocks]:
        """Each window, read ahead. Only `unit` rows or fewer may be too large for one."""

        def leaves_room(rows: Selection) -> bool:
            return len(rows) > unit or self.loaded_nbytes(rows) <= 2 * self.nbytes

        for ahead, run in itertools.groupby(windows, leaves_room):
            reads = (functools.partial(self.load, rows) for rows in run)
            yield from threads.read_ahead(reads) if ahead else (call() for call in reads)

    def __iter__(self) -> Iterator[Blocks]:
        return self.read(self.cut())


def rows(sources: Sequence[Source]) -> Iterator[list[object]]:
    """Each row of the sources, in memory that does not keep its window alive."""
    for blocks in Windows(sources):
        alone = len(blocks[0]) == 1
        for at in range(len(blocks[0])):
            yield [block[at] if alone or block.ndim == 1 else block[at].copy() for block in blocks]
        del blocks


def values(source: Source) -> Iterator[np.ndarray]:
    """All of a dense source, in blocks that follow each other in C order."""
    row_nbytes, windows = math.prod(source.shape[1:]) * source.dtype.itemsize, Windows([source])
    scattered = any(locality.scattered for locality in source.localities)
    # Tiles are quickest. Windows of rows suit strings, and rows that were stored in another order.
    if source.dtype == object or (scattered and row_nbytes <= windows.nbytes):
        yield from (block for (block,) in windows)
    else:
        yield from tiling.in_order([source], np.asarray, source.dtype.itemsize)
