"""`describe`: what each field's values come to."""

import itertools
import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from spillcache._base import progress
from spillcache._base.printing import Bars, Row, counted
from spillcache._base.ragged import RaggedBlock
from spillcache._base.selections import Shape
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import tiling
from spillcache._lazy.reduce import arithmetic
from spillcache._view.fields.table import Table
from spillcache._view.summaries import scanning
from spillcache._view.summaries.histogram import Histogram
from spillcache._view.summaries.reports import Entry, Report, listed, number


@dataclass(frozen=True, eq=False)
class Statistics(Entry):
    """One field's figures. `missing` counts rows. From `min` to `std`, only finite values count."""

    count: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    inf: int
    missing: int
    histogram: tuple[np.ndarray, np.ndarray]
    of: str  # "values"; "lengths" for strings; "magnitudes" for complex numbers

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Statistics):
            return NotImplemented
        figures = all(self[name] == other[name] for name in self if name != "histogram")
        return figures and all(map(np.array_equal, self.histogram, other.histogram))


class Summary(Report[Statistics]):
    """The `Statistics` of each field, by its path."""

    _HEADINGS = ("field", "count", "min", "mean", "std", "max", "nan", "inf", "missing", "histogram")

    def __init__(self, entries: dict[str, Statistics], num_samples: int) -> None:
        super().__init__(entries)
        self._num_samples = num_samples

    def _facts(self) -> list[str]:
        return [counted(self._num_samples, "sample", "samples"), counted(len(self), "field", "fields")]

    def _cells(self, path: str) -> Row:
        entry = self[path]
        figures = (entry.count, entry.min, entry.mean, entry.std, entry.max)
        flaws = (entry.nan or None, entry.inf or None, entry.missing or None)
        return *map(number, figures + flaws), Bars(entry.histogram[0].tolist())

    def _notes(self, paths: list[str]) -> list[str]:
        kinds = {of: [path for path in paths if self[path].of == of] for of in ("lengths", "magnitudes")}
        return [f"figures are of {of} for: {listed(found)}" for of, found in kinds.items() if found]


def describe(table: Table, keys: object, show_progress: bool) -> Summary:
    sources = {path: table.source(path) for path in table.matching(keys, per_sample=False)}
    with progress.bar("describing", show_progress) as report:
        tallies = scanning.run(list(map(_Describing, sources.values())), report)
    entries = dict(zip(sources, map(_statistics, sources.values(), tallies), strict=True))
    return Summary(entries, table.num_samples)


@dataclass(frozen=True)
class _Figures:
    finite: int = 0
    nan: int = 0
    inf: int = 0
    missing: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: Fraction = Fraction(0)  # a float could not tell large integers apart
    std: float = 0
    histogram: Histogram | None = None

    def __add__(self, other: "_Figures") -> "_Figures":
        flaws = self.nan + other.nan, self.inf + other.inf, self.missing + other.missing
        if not (self.histogram and other.histogram):
            return replace(self if self.histogram else other, nan=flaws[0], inf=flaws[1], missing=flaws[2])
        finite, low, high = self.finite + other.finite, min(self.low, other.low), max(self.high, other.high)
        ours, theirs = self.finite / finite, other.finite / finite
        half = float((other.mean - self.mean) / 2)  # nothing here overflows, however large the values
        std = math.hypot(ours**0.5 * self.std, theirs**0.5 * other.std, 2 * (ours * theirs) ** 0.5 * half)
        histogram = self.histogram.merged(other.histogram, low, high)
        return _Figures(finite, *flaws, low, high, self.mean + 2 * Fraction(theirs * half), std, histogram)


class _Describing(scanning.Scan[_Figures]):
    nothing = _Figures()

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if arithmetic.is_compiled(source.row_dtype):
            self.piece_size = tiling.TILE_NBYTES // 4

    def texts(self, positions: np.ndarray, *rows: np.ndarray) -> _Figures:
        present = [row for row in rows[0] if row is not None]
        strings = itertools.chain.from_iterable(row if isinstance(row, list) else [row] for row in present)
        lengths = np.fromiter(map(len, strings), np.int64)
        return _tally(lengths) + _Figures(missing=len(positions) - len(present))

    def small_rows(self, positions: np.ndarray, *blocks: RaggedBlock) -> _Figures:
        tally, missing = _tally(blocks[0].values), int(np.count_nonzero(blocks[0].shapes[:, 0] < 0))
        return replace(tally, missing=missing) if missing else tally

    def large_row(self, position: int, shapes: list[Shape | None], pieces: scanning.Pieces) -> _Figures:
        if shapes[0] is None:
            return _Figures(missing=1)
        return sum((_tally(values.reshape(-1)) for (values,) in pieces), self.nothing)


def _tally(values: np.ndarray) -> _Figures:
    if not len(values):
        return _Figures()
    if values.dtype.kind in "bc":
        values = values.view(np.uint8) if values.dtype == bool else np.abs(values.astype(np.complex128))
    low, high = values.min().item(), values.max().item()
    if not (math.isfinite(low) and math.isfinite(high)):
        finite, nan = values[np.isfinite(values)], int(np.count_nonzero(np.isnan(values)))
        return replace(_tally(finite), nan=nan, inf=len(values) - len(finite) - nan)
    histogram, origin, unit = Histogram.of(values, low, high), 0, 1.0
    if values.dtype == np.float64:  # in units of a bin, squares neither overflow nor vanish
        values = values * (1 / (unit := math.ldexp(1, histogram.exponent)))
    elif values.dtype.kind != "f":  # counted from the least, before a float can round them
        origin, values = low, (values - low).view(f"u{values.itemsize}")
    mean = arithmetic.total(values, (0,), np.dtype(np.float64)).item() / len(values)
    mean = min(max(mean, (low - origin) / unit), (high - origin) / unit)
    std = math.sqrt(arithmetic.squares(values, (0,), np.array([mean])).item() / len(values))
    return _Figures(len(values), 0, 0, 0, low, high, origin + Fraction(mean * unit), std * unit, histogram)


def _statistics(source: Source, tally: _Figures) -> Statistics:
    count, flaws = tally.finite + tally.nan + tally.inf, (tally.nan, tally.inf, tally.missing)
    of = {"O": "lengths", "c": "magnitudes"}.get(source.row_dtype.kind, "values")
    if not tally.histogram:
        return Statistics(count, None, None, None, None, *flaws, (np.zeros(0, np.int64), np.zeros(1)), of)
    return Statistics(
        count, tally.low, tally.high, float(tally.mean), tally.std, *flaws, tally.histogram.shown(), of
    )
