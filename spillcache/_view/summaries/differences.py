"""How the rows of two sources differ."""

import math
from dataclasses import dataclass, replace

import numpy as np

from spillcache._base import dtypes
from spillcache._base.ragged import RaggedBlock
from spillcache._base.selections import Shape, edges_of
from spillcache._lazy.graph.source import Source
from spillcache._view.summaries import scanning

WORST = 10


@dataclass(frozen=True)
class Findings:
    """How some rows differ. `values`, `total` and `largest` are of the gaps, and the rest count rows."""

    values: int = 0
    total: float = 0.0
    largest: float = 0.0
    differing: int = 0
    other_shape: int = 0
    argmax_changed: int = 0
    worst: tuple[tuple[float, int], ...] = ()  # minus the gap and the position, so that they sort

    def __add__(self, other: "Findings") -> "Findings":
        return Findings(
            self.values + other.values,
            self.total + other.total,
            max(self.largest, other.largest),
            self.differing + other.differing,
            self.other_shape + other.other_shape,
            self.argmax_changed + other.argmax_changed,
            tuple(sorted(self.worst + other.worst)[:WORST]),
        )


class Differences(scanning.Scan[Findings]):
    nothing = Findings()

    def __init__(self, a: Source, b: Source, rtol: float, atol: float) -> None:
        super().__init__(a, b)
        self._rtol, self._atol = rtol, atol
        self.has_argmax = a.ndim > 1 and {a.row_dtype.name, b.row_dtype.name} <= set(dtypes.FLOATS)

    def texts(self, positions: np.ndarray, *rows: np.ndarray) -> Findings:
        return _ranked(positions[rows[0] != rows[1]], math.inf)

    def small_rows(self, positions: np.ndarray, *blocks: RaggedBlock) -> Findings:
        a, b = blocks
        # A row without tokens may have come as an empty list, which has no other axes.
        unlike = (a.shapes != b.shapes).any(axis=1) & ((a.shapes[:, 0] != 0) | (b.shapes[:, 0] != 0))
        tally = _other_shape(positions[unlike])
        if not len(places := np.flatnonzero(~unlike & (np.diff(a.offsets) > 0))):
            return tally
        if len(places) < len(positions):
            a, b, positions = a.take(places), b.take(places), positions[places]
        gaps, starts = _gaps(a.values, b.values), a.offsets[:-1]
        if not (total := float(gaps.sum())):
            return tally + Findings(len(gaps))
        largest = np.maximum.reduceat(gaps, starts)
        differ = largest > self._atol
        if self._rtol:
            differ = np.logical_or.reduceat(self._beyond(gaps, b.values), starts)
        changed = _argmax_changed(a, b) if self.has_argmax else 0
        figures = Findings(len(gaps), total, float(largest.max()), argmax_changed=changed)
        return tally + figures + _ranked(positions[differ], largest[differ])

    def large_row(self, position: int, shapes: list[Shape | None], pieces: scanning.Pieces) -> Findings:
        if shapes[0] is None or shapes[0] != shapes[1]:
            return Findings() if shapes[0] == shapes[1] else _other_shape(np.array([position]))
        tally, differs, watch = Findings(), False, _ArgmaxWatch(shapes[0][-1])
        for a, b in pieces:
            gaps = _gaps(a.reshape(-1), b.reshape(-1))
            tally += Findings(len(gaps), float(gaps.sum()), float(gaps.max()))
            differs = differs or bool(self._beyond(gaps, b.reshape(-1)).any())
            if self.has_argmax and not watch.changed:
                watch.see(a, b)
        tally += Findings(argmax_changed=int(watch.changed))
        return tally + _ranked(np.array([position] * differs), tally.largest)

    def _beyond(self, gaps: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Which are not close, as `np.isclose` has it."""
        if not self._rtol:
            return gaps > self._atol
        beyond: np.ndarray = gaps > self._atol + self._rtol * np.abs(b.astype(np.result_type(b, np.float64)))
        beyond |= gaps == math.inf
        return beyond


def _gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The absolute differences, as float64. NaN equals NaN, and is infinitely far from a number."""
    signed = np.subtract(a, b, dtype=np.result_type(a, b, np.float64))
    gaps: np.ndarray = np.abs(signed, out=signed).real
    for side in (a, b):
        if side.dtype.kind in "iu" and side.itemsize == 8:  # Python's integers are not rounded
            large = (side > dtypes.EXACT_INTEGERS) | (side < -dtypes.EXACT_INTEGERS)
            at = np.flatnonzero(large & (a != b) if {a.dtype.kind, b.dtype.kind} <= set("iu") else large)
            x, y = a[at].astype(object), b[at].astype(object)
            gaps[at] = np.maximum(np.abs(x - y).astype(np.float64), x != y)
    if len(at := np.flatnonzero(np.isnan(gaps))):
        gaps[at] = np.where((a[at] == b[at]) | (np.isnan(a[at]) & np.isnan(b[at])), 0, math.inf)
    return gaps


def _ranked(positions: np.ndarray, gaps: np.ndarray | float) -> Findings:
    """The tally of rows that differ. `positions` ascend, so the earliest wins a tie."""
    if not len(positions):
        return Findings()
    ranks = -np.broadcast_to(gaps, len(positions))
    few = np.flatnonzero(ranks <= np.partition(ranks, kth := min(WORST, len(ranks)) - 1)[kth])
    few = few[np.argsort(ranks[few], kind="stable")[:WORST]]
    worst = tuple(zip(ranks[few].tolist(), positions[few].tolist(), strict=True))
    return Findings(differing=len(positions), worst=worst)


def _other_shape(positions: np.ndarray) -> Findings:
    return replace(_ranked(positions, math.inf), other_shape=len(positions))


def _argmax_changed(a: RaggedBlock, b: RaggedBlock) -> int:
    """In how many rows any vector along the last axis has its largest value elsewhere. No row is empty."""
    lengths = a.shapes[:, -1]
    vectors = np.diff(a.offsets) // lengths
    if (lengths == lengths[0]).all():
        found = [block.values.reshape(-1, lengths[0]).argmax(axis=1) for block in (a, b)]
    else:
        found = [_argmax_of_runs(block.values, np.repeat(lengths, vectors)) for block in (a, b)]
    return int(np.count_nonzero(np.logical_or.reduceat(found[0] != found[1], edges_of(vectors)[:-1])))


def _argmax_of_runs(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    starts = edges_of(lengths)[:-1]
    peaks = np.flatnonzero(
        (values == np.repeat(np.maximum.reduceat(values, starts), lengths)) | np.isnan(values)
    )
    return peaks[np.searchsorted(peaks, starts)]


class _ArgmaxWatch:
    """Follows one row in pieces. Each has whole vectors of `length`, or the next part of one."""

    def __init__(self, length: int) -> None:
        self.changed = False
        self._length, self._seen = length, 0
        self._peaks: list[list[tuple[float, int]]] = [[], []]

    def see(self, a: np.ndarray, b: np.ndarray) -> None:
        if a.shape[-1] == self._length:
            self.changed = bool((a.argmax(axis=-1) != b.argmax(axis=-1)).any())
            return
        for peaks, part in zip(self._peaks, (a, b), strict=True):
            peaks.append((part.max(), self._seen + int(part.argmax())))
        self._seen += a.size
        if self._seen == self._length:
            ours, theirs = (peaks[np.argmax([value for value, _ in peaks])][1] for peaks in self._peaks)
            self.changed, self._seen, self._peaks = ours != theirs, 0, [[], []]
