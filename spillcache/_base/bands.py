"""`Bands`: a long list of positions that takes no memory for each, since it is made of strides."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, overload

import numpy as np

from spillcache._base.selections import Selection, as_array, compact, edges_of

_MAX_CELLS = 1 << 20


class Bands:
    """Band `b` deals its places in turn to `widths[b]` lanes. A lane counts from its start by its step."""

    def __init__(self, widths: np.ndarray, turns: np.ndarray, starts: np.ndarray, steps: np.ndarray) -> None:
        self._widths, self._turns, self._starts, self._steps = widths, turns, starts, steps
        self._edges, self._first_lanes = edges_of(widths * turns), edges_of(widths)

    def __len__(self) -> int:
        return int(self._edges[-1])

    @overload
    def __getitem__(self, key: int) -> int: ...
    @overload
    def __getitem__(self, key: slice | np.ndarray) -> Selection: ...
    def __getitem__(self, key: int | slice | np.ndarray) -> int | Selection:
        if not isinstance(key, slice):
            return self._at(key) if isinstance(key, np.ndarray) else int(self._at(np.asarray(key)))
        places = range(len(self))[key]
        first, last = self._edges.searchsorted([places[0], places[-1]], "right") if places else (0, 1)
        if first == last and self._widths[first - 1] == 1:
            start, step = self[places[0]], int(self._steps[self._first_lanes[first - 1]]) * places.step
            return range(start, start + step * len(places), step)
        found = np.empty(len(places), np.int64)
        for at in range(0, len(places), _MAX_CELLS >> 4):
            found[at : at + (_MAX_CELLS >> 4)] = self._at(as_array(places[at : at + (_MAX_CELLS >> 4)]))
        return found

    def _at(self, places: np.ndarray) -> np.ndarray:
        bands = self._edges.searchsorted(places, "right") - 1
        turns, lanes = np.divmod(places - self._edges[bands], self._widths[bands])
        lanes += self._first_lanes[bands]
        found: np.ndarray = self._starts[lanes] + self._steps[lanes] * turns
        return found

    def simplest(self) -> "range | Bands":
        """A range, if these are evenly spaced. A lane is, so its first two turns decide."""
        lengths = self._widths * np.minimum(self._turns, 2)
        places = np.repeat(self._edges[:-1] - edges_of(lengths)[:-1], lengths) + np.arange(lengths.sum())
        start = self[0]
        step = self[1] - start if len(self) > 1 else 1
        even = (self._at(places) == start + step * places).all()
        return range(start, start + step * len(self), step) if even else self

    def sorting(self) -> "Bands | None":
        """The places in ascending order of their positions, if no lane's positions lie among another's."""
        bands = np.repeat(np.arange(len(self._widths)), self._widths)
        turns, steps = self._turns[bands], self._widths[bands]
        firsts = self._edges[bands] + np.arange(len(bands)) - self._first_lanes[bands]
        if ((abs(self._steps) != 1) & (turns > 1)).any():
            return None
        falling, order = self._steps < 0, self._starts.argsort()
        firsts, steps = firsts + falling * steps * (turns - 1), np.where(falling, -steps, steps)
        return Bands(np.ones_like(turns), turns[order], firsts[order], steps[order])


class Stride(NamedTuple):
    """Consecutive rows from `row` on, which have these evenly spaced values."""

    row: int
    values: range


def by_value(runs: Sequence[Stride]) -> "tuple[range | Bands, Selection] | None":
    """For each distinct value, ascending: the row of the first run that has it, and the value.

    `None` if the strides have no short period in common.
    """
    # Any two values are evenly spaced, and that says nothing of a stride.
    pairs = (
        (Stride(row + at, values[at : at + 1]) for at in (0, 1))
        if len(values) == 2
        else [Stride(row, values)]
        for row, values in runs
    )
    runs = list(itertools.chain.from_iterable(pairs))
    period = math.lcm(*(abs(run.values.step) for run in runs if len(run.values) > 1))
    if (
        any(max(v[0], v[-1]) >> 62 for _, v in runs)
        or period + sum(min(len(v), period // abs(v.step) + 1) for _, v in runs) > _MAX_CELLS >> 4
    ):
        return None
    lanes = []  # each has one value in every period, from one turn up to another
    for row, values in runs:
        rows = range(row, row + len(values))
        values, rows = (values, rows) if values.step > 0 else (values[::-1], rows[::-1])
        count = max(1, period // values.step)
        for at in range(min(count, len(values))):
            turn, phase = divmod(values[at], period)
            lanes.append((phase, turn, turn + len(values[at::count]), rows[at], rows.step * count))
    phases, begins, ends, starts, steps = np.array(lanes, np.int64).T
    edges = np.unique([begins, ends])
    if len(edges) * period > _MAX_CELLS:
        return None
    owners = np.full((len(edges) - 1, period), -1)
    spans = zip(phases.tolist(), *edges.searchsorted([begins, ends]).tolist(), strict=True)
    for lane, (phase, begin, end) in reversed(list(enumerate(spans))):
        owners[begin:end, phase] = lane
    bands, phases = np.nonzero(owners >= 0)
    owners, (used, widths) = owners[bands, phases], np.unique(bands, return_counts=True)
    turns, starts = np.diff(edges)[used], starts[owners] + steps[owners] * (edges[bands] - begins[owners])
    found = Bands(widths, turns, edges[bands] * period + phases, np.full(len(bands), period)).simplest()
    return Bands(widths, turns, starts, steps[owners]).simplest(), compact(found[:])
