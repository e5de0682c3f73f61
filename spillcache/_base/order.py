"""The one row mapping that serves indices, ranks and `take`."""

from collections.abc import Iterator

from spillcache._base.bands import Bands
from spillcache._base.index import Index
from spillcache._base.selections import Selection, as_key, compose, cuts, is_all, sorting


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

    def sweep(self, places: Selection) -> Selection:
        """The positions that a pass over all rows, in stored order, meets at these places."""
        if self._visit is None:
            strides = self.rows.sorting() if isinstance(self.rows, Bands) else None
            self._visit = strides or sorting(self.stored())
        return _pick(self._visit, places)

    def visit(self, positions: Selection, step: int) -> Iterator[Selection]:
        """The places within `positions`, `step` at a time, in the order that their rows are stored."""
        if is_all(positions, len(self)):
            return map(self.sweep, cuts(positions, step))
        return cuts(sorting(self.stored(positions)), step)


def _pick(rows: Selection | Bands, positions: Selection) -> Selection:
    return rows[as_key(positions)] if isinstance(rows, Bands) else compose(rows, positions)
