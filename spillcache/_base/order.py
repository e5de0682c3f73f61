"""The one row mapping that serves indices, ranks and `take`."""

from collections.abc import Callable, Iterator

import numpy as np

from spillcache._base.bands import Bands
from spillcache._base.index import Index
from spillcache._base.selections import Selection, as_key, compact, compose, cuts, sorting

Pages = Callable[[], Iterator[tuple[int, np.ndarray]]]


class Order:
    """For each position of a view, the stored row that it shows, and that sample's index."""

    def __init__(self, rows: Selection | Bands, index: Index | None = None) -> None:
        self.rows = rows
        self.index = index
        self._visit: Selection | Bands | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __reduce__(self) -> tuple[object, ...]:
        return Order, (self.rows, self.index)

    def stored(self, positions: Selection | None = None) -> Selection:
        """The stored rows of these positions, or of all."""
        return _pick(self.rows, range(len(self)) if positions is None else positions)

    def take(self, positions: Selection) -> "Order":
        return Order(self.stored(positions), None if self.index is None else self.index.take(positions))

    def without_repeats(self, stored: int) -> "Order":
        """The same order, over a copy of the `stored` rows from which those that it never shows are cut."""
        if len(self.rows) == stored:
            return self
        rows = np.empty(len(self.rows), np.int64)
        rows[as_key(self.sweep(range(len(rows))))] = np.arange(len(rows))
        return Order(compact(rows), self.index)

    def sweep(self, places: Selection) -> Selection:
        """The positions that a pass over all of them, in stored order, meets at these places."""
        if self._visit is None:
            strides = self.rows.sorting() if isinstance(self.rows, Bands) else None
            self._visit = strides or sorting(self.stored())
        return _pick(self._visit, places)

    def visit(self, positions: Selection, step: int) -> Iterator[Selection]:
        """The places within `positions`, `step` at a time, in the order that their rows are stored."""
        if isinstance(positions, range) and positions == range(len(self)):
            return map(self.sweep, cuts(positions, step))
        return cuts(sorting(self.stored(positions)), step)


def _pick(rows: Selection | Bands, positions: Selection) -> Selection:
    return rows[as_key(positions)] if isinstance(rows, Bands) else compose(rows, positions)


def as_stored(pages: Pages, count: int) -> Order:
    """Every stored row, with whatever index it has."""
    return Order(range(count), Index(compact(_whole(pages, count))))


def by_index(pages: Pages, count: int) -> Order:
    """Ascending indices, each with the first of the `count` stored rows that has it."""
    span, unmoved = 0, True
    for first, page in pages():
        span = max(span, int(page.max()) + 1)
        unmoved = unmoved and np.array_equal(page, np.arange(first, first + len(page)))
    if unmoved:
        return Order(range(count), Index(range(count)))
    rows, index = _scattered(pages, count, span) if span <= 1.5 * count else _sorted(pages, count)
    return Order(compact(rows), Index(compact(index)))


def _scattered(pages: Pages, count: int, span: int) -> tuple[np.ndarray, Selection]:
    rows = np.full(span, count)
    for first, page in pages():
        np.minimum.at(rows, page, np.arange(first, first + len(page)))
    if rows.max() < count:
        return rows, range(span)
    index = np.flatnonzero(rows < count)
    return rows[index], index


def _sorted(pages: Pages, count: int) -> tuple[np.ndarray, Selection]:
    index = _whole(pages, count)
    rows = np.argsort(index, kind="stable")
    index.sort()
    firsts = np.concatenate([[True], index[1:] != index[:-1]])
    rows = rows[firsts]
    return rows, index[firsts]


def _whole(pages: Pages, count: int) -> np.ndarray:
    index = np.empty(count, np.int64)
    for first, page in pages():
        index[first : first + len(page)] = page
    return index
