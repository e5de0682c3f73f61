"""The one row mapping that serves indices, ranks and `take`."""

from collections.abc import Callable, Iterator

import numpy as np

from spillcache._base.selections import Selection, as_key, compact, compose, sorting

Pages = Callable[[], Iterator[tuple[int, np.ndarray]]]


class Order:
    """For each position of a view, the stored row that it shows, and that sample's index."""

    def __init__(self, rows: Selection, index: Selection | None = None) -> None:
        self.rows = rows
        self.index = index
        self._visit: Selection | None = None

    def take(self, positions: Selection) -> "Order":
        return Order(
            compose(self.rows, positions), None if self.index is None else compose(self.index, positions)
        )

    def has(self, indices: np.ndarray) -> np.ndarray:
        """Which of these are in the index, which must be ascending and not empty."""
        index = self.index
        assert index is not None
        if isinstance(index, range):
            places = (indices - index.start) // index.step
        else:
            places = np.searchsorted(index, indices)
        found: np.ndarray = np.equal(compose(index, np.clip(places, 0, len(index) - 1)), indices)
        return found

    def without_repeats(self, stored: int) -> "Order":
        """The same order, over a copy of the `stored` rows from which those that it never shows are cut."""
        if len(self.rows) == stored:
            return self
        rows = np.empty(len(self.rows), np.int64)
        rows[as_key(self.arrange(range(len(rows))))] = np.arange(len(rows))
        return Order(compact(rows), self.index)

    def arrange(self, positions: Selection) -> Selection:
        """The places within `positions`, in the order that their rows are stored."""
        if not (isinstance(positions, range) and positions == range(len(self.rows))):
            return sorting(compose(self.rows, positions))
        if self._visit is None:
            self._visit = sorting(self.rows)
        return self._visit


def as_stored(pages: Pages, count: int) -> Order:
    """Every stored row, with whatever index it has."""
    return Order(range(count), compact(_whole(pages, count)))


def by_index(pages: Pages, count: int) -> Order:
    """Ascending indices, each with the first of the `count` stored rows that has it."""
    span, unmoved = 0, True
    for first, page in pages():
        span = max(span, int(page.max()) + 1)
        unmoved = unmoved and np.array_equal(page, np.arange(first, first + len(page)))
    if unmoved:
        return Order(range(count), range(count))
    rows, index = _scattered(pages, count, span) if span <= 1.5 * count else _sorted(pages, count)
    return Order(compact(rows), compact(index))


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
