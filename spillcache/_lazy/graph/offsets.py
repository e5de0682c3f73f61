"""Where each row begins once the rows are joined along their first axis, whose entries are called tokens."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from spillcache._base.order import Order
from spillcache._base.selections import (
    PAGE_ROWS,
    Selection,
    as_array,
    compact,
    cuts,
    edges_of,
    expand_runs,
    is_all,
    unbroken,
)
from spillcache._lazy.graph.locality import Locality

RUN_OVERHEAD_NBYTES = 160  # what planning the read of one run of tokens holds
_MAX_TABLE_ROWS = 1 << 18
_MAX_SORTED_TOKENS = 1 << 20
_SORTING_NBYTES = 256  # sorting a token takes as long as reading this much

Lengths = Callable[[Selection], np.ndarray]


class Offsets:
    """The offsets of `count` rows of `length` tokens each."""

    def __init__(self, count: int, length: int) -> None:
        self.count, self.total, self._length = count, count * length, length

    def spans(self, rows: Selection) -> tuple[np.ndarray, np.ndarray]:
        """Each row's first token, and how many it has."""
        return as_array(rows) * self._length, np.full(len(rows), self._length)

    def find(self, tokens: Selection) -> tuple[np.ndarray, np.ndarray]:
        """Each token's row, and its position there."""
        return np.divmod(as_array(tokens), max(self._length, 1))

    def swept(self, locality: Locality) -> "Offsets":
        """The offsets of the same rows in stored order."""
        return self

    def locality(self, rows: Locality) -> Locality:
        """How the tokens lie in storage."""
        even = rows.scaled(self.total)
        # Read as they come, tokens bring the other rows of their chunks along.
        wasted_nbytes = (rows.chunk_rows - 1) * even.row_nbytes if rows.scattered else 0
        found = _TokenLocality(rows, self) if wasted_nbytes > _SORTING_NBYTES else even
        found.find_shared = lambda: self.locality(rows.shared)
        return found


class UnevenOffsets(Offsets):
    """Offsets of ragged rows. In stored order they are cheap to look up, so each page keeps only one."""

    def __init__(self, lengths: Lengths, locality: Locality) -> None:
        self._lengths, self.count = lengths, len(locality.order.rows)
        self._page = 1 if locality.scattered else -(-self.count // _MAX_TABLE_ROWS) or 1
        self._table = np.zeros(-(-self.count // self._page) + 1, np.int64)
        for rows in locality.visit(range(self.count), PAGE_ROWS):
            np.add.at(self._table, as_array(rows) // self._page + 1, lengths(rows))
        np.cumsum(self._table, out=self._table)
        self.total = int(self._table[-1])

    def spans(self, rows: Selection) -> tuple[np.ndarray, np.ndarray]:
        rows = as_array(rows)
        if self._page == 1:
            return self._table[rows], self._table[rows + 1] - self._table[rows]
        known, begins, ends = self._open(np.unique(rows // self._page))
        places = np.searchsorted(known, rows)
        return begins[places], (ends - begins)[places]

    def find(self, tokens: Selection) -> tuple[np.ndarray, np.ndarray]:
        rows, firsts, counts = self.runs(tokens)
        return np.repeat(rows, counts), expand_runs(firsts, counts)

    def runs(self, tokens: Selection) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens, as runs within one row each: the row, the first position there, and how many."""
        if unbroken(tokens) and len(tokens):
            rows, begins, ends = self._open(self._pages_under(tokens))
            a, b = np.maximum(begins, tokens[0]), np.minimum(ends, tokens[-1] + 1)
            return rows[b > a], (a - begins)[b > a], (b - a)[b > a]
        tokens = as_array(tokens)
        rows, begins, ends = self._open(np.unique(np.searchsorted(self._table, tokens, "right") - 1))
        places = np.searchsorted(ends, tokens, "right")
        heads = np.flatnonzero((np.diff(tokens, prepend=-2) != 1) | (tokens == begins[places]))
        return rows[places[heads]], (tokens - begins[places])[heads], np.diff(heads, append=len(tokens))

    def lookups(self, tokens: Selection) -> int:
        """About the most rows that `runs` handles."""
        if unbroken(tokens) and len(tokens):
            return len(self._pages_under(tokens)) * self._page
        return len(tokens) + min(len(tokens) * (self._page - 1), self.count)

    def swept(self, locality: Locality) -> Offsets:
        return UnevenOffsets(lambda at: self.spans(locality.sweep(at))[1], Locality.sequential(self.count))

    def _pages_under(self, tokens: Selection) -> np.ndarray:
        first, last = self._table.searchsorted((tokens[0], tokens[-1]), "right") - 1
        edges = self._table[first : last + 2]
        pages: np.ndarray = first + (edges[1:] > edges[:-1]).nonzero()[0]
        return pages

    def _open(self, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of these ascending pages, with the first token of each and of the next."""
        if self._page == 1:
            return pages, self._table[pages], self._table[pages + 1]
        counts = np.minimum(self._page, self.count - pages * self._page)
        rows = expand_runs(pages * self._page, counts)
        edges = edges_of(self._lengths(compact(rows)))
        shift = np.repeat(self._table[pages] - edges[edges_of(counts)[:-1]], counts)
        return rows, edges[:-1] + shift, edges[1:] + shift


class _TokenLocality(Locality):
    """The tokens of small rows that were written in another order. They are too many to list."""

    def __init__(self, rows: Locality, offsets: Offsets) -> None:
        self._rows, self._offsets = rows, offsets
        self._length = offsets.total / max(offsets.count, 1)
        even = rows.scaled(offsets.total)
        super().__init__(even.order, even.row_nbytes, even.chunk_rows, int(rows.stored_rows * self._length))
        self.scattered = True

    @functools.cached_property
    def _swept(self) -> Offsets:
        return self._offsets.swept(self._rows)

    def stored(self, positions: Selection) -> Selection:
        rows = self._rows.stored(self._offsets.find(positions)[0])
        tokens: np.ndarray = (as_array(rows) * self._length).astype(np.int64)
        return tokens

    def sweep(self, places: Selection) -> Selection:
        numbers, within = self._swept.find(places)
        tokens: np.ndarray = self._offsets.spans(self._rows.sweep(numbers))[0] + within
        return tokens

    def visit(self, rows: Selection, step: int) -> Iterator[Selection]:
        if is_all(rows, len(self.order)):
            return map(self.sweep, cuts(rows, step))
        return self.taken(rows).visit(range(len(rows)), step)

    def taken(self, positions: Selection) -> Locality:
        if isinstance(positions, range) and len(positions) > _MAX_SORTED_TOKENS:
            return self._in_order(Order(positions), positions)
        return super().taken(positions)
