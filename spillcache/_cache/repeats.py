"""A repeated index within a part, which must be the same sample again."""

from collections.abc import Callable, Iterable

import numpy as np

from spillcache._base.selections import as_array, compact, cuts
from spillcache._cache import likeness
from spillcache._lazy.passes import tiling
from spillcache._store.read.snapshot import Snapshot, Subset
from spillcache._view.fields.table import field_source

_NONE = np.empty(0, np.int64)
_MAX_PAIRS = 256  # that are compared at a time


class Seen:
    """The keys of a part's rows. They take no memory for as long as they rise, and then 16 bytes each."""

    def __init__(self, top: int | None) -> None:
        self._top = top  # no key so far is larger
        self._levels: list[tuple[np.ndarray, np.ndarray]] = []  # sorted keys and their rows, largest first
        self._covered = 0  # how many rows they have
        self._last = _NONE  # the keys of a batch that may have been refused since

    def repeats(
        self, keys: np.ndarray, first_row: int, read: Callable[[int], Iterable[np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows that a batch repeats, and its own rows that do. `read` gives keys from a row on."""
        if self._covered + len(self._last) == first_row:
            self._add(self._last)
        self._last, top = _NONE, self._top
        if not len(keys):
            return _NONE, _NONE
        if top is not None:
            rising = keys[0] > top and (keys[1:] > keys[:-1]).all()
            self._top = int(keys[-1] if rising else max(top, keys.max()))
            if rising:
                return _NONE, _NONE
        for page in read(self._covered) if self._covered < first_row else ():
            self._add(page)
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        earlier, self._last = first_row + firsts[groups], keys
        for known, rows in reversed(self._levels):
            at = known.searchsorted(keys).clip(max=len(known) - 1)
            earlier = np.where(known[at] == keys, rows[at], earlier)
        later = np.flatnonzero(earlier != first_row + np.arange(len(keys)))
        return earlier[later], first_row + later

    def _add(self, keys: np.ndarray) -> None:
        levels, covered = list(self._levels), self._covered + len(keys)
        rows = np.arange(self._covered, covered)
        # Merging takes as much memory again, so large levels are left as they are.
        while levels and len(levels[-1][0]) <= min(2 * len(keys), 1 << 19):
            keys, rows = map(np.concatenate, zip(levels.pop(), (keys, rows), strict=True))
        if len(keys):
            order = keys.argsort(kind="stable")
            self._levels, self._covered = [*levels, (keys[order], rows[order])], covered


def difference(snapshot: Snapshot, earlier: np.ndarray, later: np.ndarray) -> tuple[str, int, str] | None:
    """A field in which these stored rows differ by more than rounding, the later row, and how."""
    subset = Subset(snapshot)
    sources = {path: field_source(subset, path, as_written=True) for path in subset.per_sample}
    # A label or an argmax may flip under rounding, which only the floats beside it can rule out.
    exact = () if any(source.row_dtype.kind in "fc" for source in sources.values()) else list(sources)
    row_nbytes = sum(field.row_nbytes for field in subset.per_sample.values())
    step = int(min(max(1, snapshot.context.budget.nbytes // max(8 * row_nbytes, 1)), _MAX_PAIRS))

    def load(rows: np.ndarray) -> likeness.Fields:
        blocks = tiling.load_rows([source.loadable for source in sources.values()], compact(rows))
        return dict(zip(sources, map(list, blocks), strict=True))

    for old, new in zip(cuts(as_array(earlier), step), cuts(as_array(later), step), strict=True):
        fresh = load(new)
        if found := likeness.compare(load(old), fresh, dict, exact, one_run=True).difference:
            return found.path, int(new[found.row]), found.how
    return None
