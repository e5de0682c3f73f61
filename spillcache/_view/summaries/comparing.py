"""`compare`: lining two tables up, and saying where they differ."""

import contextlib
import math
import numbers
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from spillcache._base import checks, globs, progress
from spillcache._base.index import POSITIONS, Index
from spillcache._base.printing import Row, counted, printable
from spillcache._base.selections import Selection, as_array, compact, compose, is_all
from spillcache._store.format import field_types
from spillcache._view.fields.table import Table
from spillcache._view.summaries import scanning
from spillcache._view.summaries.differences import WORST, Differences, Findings
from spillcache._view.summaries.reports import Entry, Report, listed, number

_WORST_SHOWN = 3


@dataclass(frozen=True, eq=False)
class Difference(Entry):
    """How one field differs. Counts are of samples. A figure that does not apply to the field is `None`."""

    equal: bool
    max_abs_diff: float | None
    mean_abs_diff: float | None
    differing: int
    worst: list[int]
    argmax_changed: int | None
    other_shape: int  # those of the differing whose rows have two shapes, or are missing on one side
    mismatch: str | None  # why its rows could not be compared at all


class Comparison(Report[Difference]):
    """The `Difference` of each field that both sides have, over the `num_samples` that both have."""

    _HEADINGS = (
        "field",
        "differing",
        "max abs diff",
        "mean abs diff",
        "argmax changed",
        "other shape",
        "worst",
    )

    def __init__(
        self,
        entries: dict[str, Difference],
        num_samples: int,
        fields: list[list[str]],
        samples: list[np.ndarray],
        worst_names: dict[str, list[int | str]],
    ) -> None:
        """`worst_names` are printed in place of positions, for the fields whose samples have names."""
        super().__init__(entries)
        self.num_samples, self._worst_names = num_samples, worst_names
        self.fields_only_in_a, self.fields_only_in_b = self._fields = fields
        self.samples_only_in_a, self.samples_only_in_b = self._samples = samples

    @property
    def equal(self) -> bool:
        """Whether both have the same fields and samples, and every value is within the tolerance."""
        unpaired = any(self._fields) or any(map(len, self._samples))
        return not unpaired and all(entry.equal for entry in self.values())

    def __bool__(self) -> NoReturn:
        raise TypeError("a comparison is neither true nor false. Use its .equal.")

    def _facts(self) -> list[str]:
        differing = sum(not entry.equal for entry in self.values())
        return [
            "equal" if self.equal else "not equal",
            f"{counted(self.num_samples, 'sample', 'samples')} compared",
            f"{differing:,} of {counted(len(self), 'field differs', 'fields differ')}",
        ]

    def _shown(self, most: int | None) -> list[str]:
        kept = set(sorted(self, key=lambda path: self[path].equal)[:most])
        return [path for path in self if path in kept]

    def _cells(self, path: str) -> Row:
        entry = self[path]
        worst = [] if path in self._worst_names else entry.worst[:_WORST_SHOWN]
        gaps = (entry.max_abs_diff, entry.mean_abs_diff)
        figures = (entry.differing, *gaps, entry.argmax_changed, entry.other_shape or None)
        return *map(number, figures), " ".join(map(str, worst))

    def _notes(self, paths: list[str]) -> list[str]:
        notes = [f"{printable(path)}: {self[path].mismatch}" for path in paths if self[path].mismatch]
        for path in paths:  # a name may be too long for a cell
            if names := self._worst_names.get(path):
                notes.append(f"{printable(path)}: the worst are {checks.listed(names)}")
        for side, fields, samples in zip("ab", self._fields, self._samples, strict=True):
            if fields:
                notes.append(f"{counted(len(fields), 'field', 'fields')} only in {side}: {listed(fields)}")
            if len(samples):
                first = ", ".join(map(repr, samples[:8].tolist())) + ", ..." * (len(samples) > 8)
                notes.append(f"{counted(len(samples), 'sample', 'samples')} only in {side}: {first}")
        return notes


def compare(a: Table, b: Table, keys: object, rtol: float, atol: float, show_progress: bool) -> Comparison:
    rtol, atol = _tolerance("rtol", rtol), _tolerance("atol", atol)
    ours, theirs = _matching(a, b, keys)
    rows, unpaired = _lined_up(a, b)
    # Fields with rows of their own go by position, and `take` leaves them out.
    taken = [t if is_all(r, t.num_samples) else t.take(r) for t, r in zip((a, b), rows, strict=True)]
    mismatches = {path: _mismatch(a, b, path) for path in ours if path in theirs}
    scans = {}
    for path in (path for path, mismatch in mismatches.items() if not mismatch):
        first, second = taken if path in a.per_sample else (a, b)
        scans[path] = Differences(first.source(path), second.source(path), rtol, atol)
    with progress.bar("comparing", show_progress) as report:
        tallies = dict(zip(scans, scanning.run(list(scans.values()), report), strict=True))
    entries = {}
    for path, mismatch in mismatches.items():
        positions = rows[0] if path in a.per_sample else range(a.source(path).shape[0])
        if mismatch:
            worst = as_array(positions[:WORST]).tolist()
            entries[path] = Difference(False, None, None, len(positions), worst, None, 0, mismatch)
        else:
            entries[path] = _difference(tallies[path], positions, scans[path].has_argmax)
    fields = [[path for path in paths if path not in entries] for paths in (ours, theirs)]
    return Comparison(entries, len(rows[0]), fields, unpaired, _worst_names(a, entries))


def _worst_names(a: Table, entries: dict[str, Difference]) -> dict[str, list[int | str]]:
    if a.index is None or a.index.kind == POSITIONS:
        return {}
    paths = filter(a.per_sample.__contains__, entries)
    return {path: list(map(a.index.value, entries[path].worst[:_WORST_SHOWN])) for path in paths}


def _tolerance(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r:.100}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite, and zero or more, got {value}")
    return float(value)


def _matching(a: Table, b: Table, keys: object) -> list[dict[str, None]]:
    """The paths of each, in order. A pattern needs to match on one side only."""
    chosen = {*a.types, *b.types} if keys is None else set()
    for pattern in () if keys is None else globs.patterns("keys", keys):
        found = []
        for table in (a, b):
            with contextlib.suppress(KeyError):
                found += table.matching([pattern], per_sample=False)
        if not found:
            raise KeyError(f"{pattern!r} matches no field. Those are: {checks.listed(a.types | b.types)}.")
        chosen.update(found)
    if keys is not None and not chosen:
        raise ValueError("keys is empty, so nothing would be compared. Pass None for all fields.")
    return [dict.fromkeys(path for path in table.types if path in chosen) for table in (a, b)]


def _lined_up(a: Table, b: Table) -> tuple[list[Selection], list[np.ndarray]]:
    """For each side: the positions of the samples that both have, and the others' indices or positions."""
    if a.index is None or b.index is None or _same(a.index, b.index):
        both = range(min(a.num_samples, b.num_samples))
        return [both, both], [np.arange(len(both), table.num_samples) for table in (a, b)]
    ours, theirs = a.index.find(a.index), a.index.find(b.index)  # a sample goes by its first row in `a`
    our_order, their_order = np.argsort(ours, kind="stable"), np.argsort(theirs, kind="stable")
    wanted, known = ours[our_order], theirs[their_order]
    # The second repeat of an index meets the second on the other side, and so on.
    places = np.searchsorted(known, wanted) + np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
    found = places < np.searchsorted(known, wanted, "right")
    partners = np.full(len(ours), -1)
    partners[our_order[found]] = their_order[places[found]]
    rows = np.flatnonzero(partners >= 0)
    alone = np.flatnonzero(partners < 0), np.delete(np.arange(len(theirs)), partners[rows])
    unpaired = [index.take(own).values() for index, own in zip((a.index, b.index), alone, strict=True)]
    return [compact(rows), compact(partners[rows])], unpaired


def _same(a: Index, b: Index) -> bool:
    return len(a) == len(b) and a.first_difference(b) is None


def _mismatch(a: Table, b: Table, path: str) -> str | None:
    ours, theirs, sources = a.types[path], b.types[path], (a.source(path), b.source(path))
    if (path in a.per_sample) != (path in b.per_sample):
        return f"only {'a' if path in a.per_sample else 'b'} has a row for each sample"
    if path not in a.per_sample and sources[0].shape[0] != sources[1].shape[0]:
        return f"a has {sources[0].shape[0]:,} rows, and b has {sources[1].shape[0]:,}"
    any_text = any(source.is_text for source in sources)
    if sources[0].ndim != sources[1].ndim or (any_text and ours.dtype != theirs.dtype):
        return f"a has {field_types.describe(ours)}, and b has {field_types.describe(theirs)}"
    return None


def _difference(tally: Findings, positions: Selection, has_argmax: bool) -> Difference:
    worst = compose(positions, np.array([place for _, place in tally.worst], np.int64))
    return Difference(
        equal=not tally.differing,
        max_abs_diff=tally.largest if tally.values else None,
        mean_abs_diff=tally.total / tally.values if tally.values else None,
        differing=tally.differing,
        worst=as_array(worst).tolist(),
        argmax_changed=tally.argmax_changed if has_argmax else None,
        other_shape=tally.other_shape,
        mismatch=None,
    )
