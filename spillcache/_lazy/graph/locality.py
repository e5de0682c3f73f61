"""How an array's rows lie in storage, which decides the order to read them in, and how many at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spillcache._base.order import Order
from spillcache._base.selections import Selection, as_array, edges_of


class Locality:
    """`order` gives the stored row of each position."""

    def __init__(
        self,
        order: Order,
        row_nbytes: float = 0,
        chunk_rows: int = 1,
        stored_rows: int = 0,
        find_shared: Callable[[], "Locality"] | None = None,
    ) -> None:
        self.order, self.row_nbytes, self.chunk_rows = order, row_nbytes, chunk_rows
        self.stored_rows = stored_rows or len(order.rows)
        self.scattered = not isinstance(order.rows, range)
        self.find_shared = find_shared

    @staticmethod
    def sequential(count: int, row_nbytes: float = 0, chunk_rows: int = 1) -> "Locality":
        """The locality of `count` rows that are read as they are stored."""
        return Locality(Order(range(count)), row_nbytes, chunk_rows)

    @property
    def shared(self) -> "Locality":
        """The locality of the same rows in all the fields of their cache, which a shuffle follows."""
        return self.find_shared() if self.find_shared else self

    def stored(self, positions: Selection) -> Selection:
        return self.order.stored(positions)

    def sweep(self, places: Selection) -> Selection:
        """The positions that a pass over all rows, in stored order, meets at these places."""
        return self.order.sweep(places)

    def visit(self, rows: Selection, step: int) -> Iterator[Selection]:
        """The places within `rows`, at most `step` at a time, so that each chunk is needed once."""
        return self.order.visit(rows, step)

    def taken(self, positions: Selection) -> "Locality":
        return self._in_order(Order(self.stored(positions)), positions)

    def scaled(self, count: int) -> "Locality":
        """The locality of the same bytes as `count` rows, which are read as they come."""
        ratio = max(count, 1) / max(len(self.order.rows), 1)
        scaled = self.sequential(count, self.row_nbytes / ratio, max(1, int(self.chunk_rows * ratio)))
        scaled.find_shared = lambda: self.shared.scaled(count)
        return scaled

    def _in_order(self, order: Order, positions: Selection) -> "Locality":
        return Locality(
            order, self.row_nbytes, self.chunk_rows, self.stored_rows, lambda: self.shared.taken(positions)
        )


def end_to_end(parts: Sequence[Locality]) -> Locality:
    """The locality of several arrays, one after another."""
    heaviest = max(parts, key=lambda part: part.row_nbytes)
    rows: Selection = range(sum(len(part.order.rows) for part in parts))
    firsts = edges_of([part.stored_rows for part in parts])
    if any(not isinstance(part.order.rows, range) for part in parts):
        rows = np.concatenate([as_array(part.order.stored()) + firsts[at] for at, part in enumerate(parts)])
    return Locality(
        Order(rows),
        heaviest.row_nbytes,
        heaviest.chunk_rows,
        int(firsts[-1]),
        lambda: end_to_end([part.shared for part in parts]),
    )


class Pace(NamedTuple):
    step: int  # rows at a time
    passes: float  # over the stored data


def least_window(
    localities: Sequence[Locality],
    samples: Callable[[int], Sequence[Selection]],
    count: int,
    step: int,
    most: int,
) -> Pace:
    """The fewest of `count` rows to read at a time so that each chunk is read about once, or else `most`.

    `samples` gives a few of the windows that a pass with some step would read.
    """
    while step < count and any(locality.scattered for locality in localities):
        if (passes := _passes_over(localities, samples(step), count / step)) <= 1.3 or step >= most:
            return Pace(step, passes)
        step = min(2 * step, most)
    return Pace(step, 1)


def rereads(rows: Selection, step: int, chunk_rows: int, stored_rows: int) -> float:
    """About how many times over a column is read if `rows` of it are gathered `step` at a time."""
    samples = functools.partial(consecutive_windows, range(len(rows)))
    column = Locality(Order(rows), 1, chunk_rows, stored_rows)
    return least_window([column], samples, len(rows), step, step).passes


def consecutive_windows(rows: Selection, step: int) -> list[Selection]:
    """The first, middle and last window of a pass that takes `rows` in turn, `step` at a time."""
    return [rows[at : at + step] for at in np.linspace(0, len(rows) - step, 3, dtype=np.int64).tolist()]


def _passes_over(localities: Sequence[Locality], windows: Sequence[Selection], count: float) -> float:
    """About how many times over the fields are read by `count` windows like these."""
    read = size = 0.0
    for locality in localities:
        chunks = (as_array(locality.stored(window)) // locality.chunk_rows for window in windows)
        # A window's last chunk is kept for the next.
        touched = sum(len(np.unique(numbers)) - 1 for numbers in chunks) / len(windows)
        chunk_nbytes = locality.row_nbytes * min(locality.chunk_rows, locality.stored_rows)
        read += touched * count * chunk_nbytes
        size += -(-locality.stored_rows // locality.chunk_rows) * chunk_nbytes
    return read / max(size, 1)
