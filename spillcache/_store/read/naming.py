"""`NameTable`: every name that a cache knows, each at a position that never changes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spillcache._base.errors import damaged
from spillcache._base.index import STRINGS, Lookup
from spillcache._base.lazily import lazily
from spillcache._base.selections import Selection, as_array, as_key, by_part, cuts, edges_of, shifted
from spillcache._store.columns.reader import ColumnReader, ReadContext
from spillcache._store.format import filenames
from spillcache._store.format.ledger import Tranche
from spillcache._store.format.record import Role
from spillcache._store.read.catalog import FIX
from spillcache._store.read.parts import Part


class _Stretch(NamedTuple):
    part: str | None
    first: int  # among the part's own names


class NameTable:
    """The ledger's blocks, and then the parts' other names, in stored order.

    Writers that ran at once may each have brought a name. Its position is the first that has it.
    """

    def __init__(self, kind: str, placed: Sequence[Tranche], parts: Sequence[Part], budget: int) -> None:
        self.kind, self._placed, self._budget = kind, placed, budget
        self._parts = {part.commit.id: part for part in parts if part.commit.num_names}
        self._context = ReadContext(budget, remote=any(part.store.remote for part in parts))
        self._columns: dict[str, dict[Role, ColumnReader]] = {}
        counts = dict.fromkeys(self._parts, 0)
        for key, size in placed:
            if key and size:
                counts[key] = counts.get(key, 0) + size
                if key not in self._parts or counts[key] > self._parts[key].commit.num_names:
                    where = parts[0].store.locate(filenames.LEDGER)
                    raise damaged(f"the record of part {key} is older than {where}.", FIX)
        rest = (Tranche(key, part.commit.num_names - counts[key]) for key, part in self._parts.items())
        self.blocks = [block for block in (*placed, *rest) if block.size]
        self._edges = edges_of([block.size for block in self.blocks]).tolist()
        self._stretches, done = [], dict.fromkeys([None, *self._parts], 0)
        self._of_part: dict[str | None, list[tuple[int, int]]] = {}  # own first name, and position
        for (key, size), position in zip(self.blocks, self._edges, strict=False):
            self._stretches.append(_Stretch(key, done[key]))
            self._of_part.setdefault(key, []).append((done[key], position))
            done[key] += size

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __reduce__(self) -> tuple[object, ...]:
        parts = [part._replace(live=None) for part in self._parts.values()]
        return NameTable, (self.kind, self._placed, parts, self._budget)

    @property
    def is_plain(self) -> bool:
        """Whether each position has a name of its own, as it does if all came from lists."""
        return None not in self._of_part and all(part.commit.nested_in for part in self._parts.values())

    def digests(self, positions: Selection) -> np.ndarray:
        found = np.zeros((len(positions), 2), np.int64)
        for columns, own, places in self._split(positions):
            found[as_key(places)] = columns[Role.DIGESTS].take(own)
        return found

    def values(self, positions: Selection) -> np.ndarray:
        if self.kind != STRINGS:
            return self.digests(positions)[:, 1].copy()
        found = np.empty(len(positions), object)
        for columns, own, places in self._split(positions):
            for rows, at in zip(cuts(own), cuts(places), strict=True):
                found[as_key(at)] = _strings(columns, as_array(rows))
        return found

    def positions(self, part: str, stored: np.ndarray) -> np.ndarray:
        """Where the values of a part's index column point: -1 - n stands for its own name number n."""
        if stored.min(initial=0) >= 0:
            return stored
        firsts, positions = np.array(self._of_part[part]).T
        at = (firsts.searchsorted(own := -1 - stored, "right") - 1).clip(0)
        return np.where(stored < 0, positions[at] + own - firsts[at], stored)

    def canonical(self, positions: np.ndarray) -> np.ndarray:
        """The first position that has the name at each of these, or -1 if that name was lost."""
        if None in self._of_part:
            lost = np.array([key is None for key, _ in self._stretches])
            positions = np.where(lost[np.searchsorted(self._edges, positions, "right") - 1], -1, positions)
        later, firsts = self._repeats
        if not len(later):
            return positions
        at = later.searchsorted(positions).clip(max=len(later) - 1)
        return np.where(later[at] == positions, firsts[at], positions)

    @lazily
    def _repeats(self) -> tuple[np.ndarray, np.ndarray]:
        """Positions that may repeat an earlier name, and the first that has each."""
        if self.is_plain:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        lookup = Lookup(len(self), self.digests)
        firsts = np.empty_like(later := lookup.crowded())
        for rows in map(as_key, cuts(range(len(later)), 1 << 17)):
            firsts[rows] = lookup.find(self.digests(later[rows]))
        return later, firsts

    def _split(self, positions: Selection) -> Iterator[tuple[dict[Role, ColumnReader], Selection, Selection]]:
        for number, within, places in by_part(positions, self._edges):
            key, first = self._stretches[number]
            if key:
                if key not in self._columns:
                    self._columns[key] = self._parts[key]._replace(only=()).readers(self._context)[None]
                yield self._columns[key], shifted(within, first), places


def _strings(columns: dict[Role, ColumnReader], rows: np.ndarray) -> list[str]:
    ends, data = columns[Role.NAME_ENDS], columns[Role.NAMES]
    stops, starts = ends.take(rows), np.where(rows, ends.take((rows - 1).clip(0)), 0)
    if ((starts < 0) | (starts > stops) | (stops > data.rows)).any():
        raise ends.files.implausible()
    edges, filled = edges_of(lengths := stops - starts), lengths > 0
    joined = np.empty(edges[-1], np.uint8)
    if len(joined):
        data.run(data.begin_runs(starts[filled], lengths[filled], joined, edges[:-1][filled]))
    whole, cut = joined.tobytes(), edges.tolist()
    try:
        return [whole[a:b].decode(errors="surrogatepass") for a, b in itertools.pairwise(cut)]
    except UnicodeDecodeError:
        raise data.files.implausible() from None
