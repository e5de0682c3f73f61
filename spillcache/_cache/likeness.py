"""Whether rows that were computed again are those that were stored, apart from rounding and chance.

A row's difference is measured against how far the samples lie from one another. Its own size is a poor
measure alone: logits share a large offset, by which another prompt moves them only 1%.
"""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Fields = Mapping[str, Sequence[object]]  # the rows of each path: arrays, numbers, text or None

# What rounding may move a typical row by. bfloat16 against float32 takes up to a quarter of each.
_OF_SPREAD, _OF_SIZE = 0.1, 0.05
_OF_ONE_RUN = 0.2  # of that, within one run, where only the batches and their padding differ
_OF_ONE_ROW = 3  # a single row may move this many times as far
_OF_NEIGHBOUR = 0.6  # but not most of the way to the next sample
_OF_THE_OTHERS = 100  # or this many times as far as most rows, since rounding moves all alike
_OF_FLIPS = 0.3  # the discrete values that may flip, of those in which two samples differ
_OF_LENGTH = 0.1  # the entries that a row without padding may gain or lose
_MAX_ROWS, _MAX_VALUES = 1024, 1 << 21  # of a field. More are thinned out evenly.


class Discrepancy(NamedTuple):
    path: str
    row: int
    how: str


class Verdict(NamedTuple):
    difference: Discrepancy | None
    telling: set[str]  # the fields that agree, and would not have with other samples
    random: set[str]  # those that differ so much from run to run that they show nothing
    compared: list[str]  # all that had rows
    steady: bool = False  # two fresh runs gave the same in the field that differs


class _Thinned(NamedTuple):
    values: np.ndarray  # float64, or else discrete
    shape: tuple[int, ...]  # before it was thinned out


def compare(
    stored: Fields,
    fresh: Fields,
    again: Callable[[], Fields],
    exact: Collection[str] = (),
    loose: Collection[str] = (),
    *,
    unpadded: Collection[str] = (),
    one_run: bool = False,
) -> Verdict:
    """Compare the fields of `stored` with those of `fresh`, row by row.

    Stored rows beyond the fresh ones help to show how far apart samples lie.

    Args:
        again: Computes the rows once more, or only the first ones. It is called at most once, if a field
            differs. Where two fresh runs differ, the stored rows need only be about as near.
        exact: The paths whose discrete values cannot flip under rounding, such as labels.
        loose: Those whose rows are no samples, such as losses. They are measured against their own size.
        unpadded: Those whose rows came each with a length of its own, which padding cannot have changed.
        one_run: Both come from one model at one precision, so that rounding explains less.
    """
    verdict, second = Verdict(None, set(), set(), []), None
    for path, rows in stored.items():
        if not len(fresh[path]):
            continue
        verdict.compared.append(path)
        field = _Comparison(path, rows, fresh[path], path in exact, path in loose, one_run)
        noise = 0.0
        if path in unpadded:
            field.require_lengths()
        if (row := field.outlier(noise)) is not None:
            second = again() if second is None else second
            noise = field.noise(second.get(path, ()))
            row = field.outlier(noise)
        if row is not None:
            return verdict._replace(
                difference=Discrepancy(path, field.numbers[row], field.describe(row)), steady=not noise
            )
        if noise < field.apart:
            verdict.telling.add(path)
        elif noise:
            verdict.random.add(path)
    return verdict


class _Comparison:
    """The stored and the fresh rows of one field, and the distances between them."""

    def __init__(
        self,
        path: str,
        stored: Sequence[object],
        fresh: Sequence[object],
        exact: bool,
        loose: bool,
        one_run: bool,
    ) -> None:
        self.numbers = range(0, len(stored), math.ceil(len(stored) / _MAX_ROWS))
        self._exact, self._loose = exact, loose
        self._leeway = _OF_ONE_RUN if one_run else 1
        self._ranked = path.rpartition("/")[2] == "indices"  # a top k, in which near ties change places
        self._steps: dict[int, int] = {}
        self._stored, self._fresh = self._read(stored), self._read(fresh)
        present = [row for row in self._stored if row]
        del self._stored[len(self._fresh) :]
        self._floats = any(row.values.dtype.kind == "f" for row in present)
        self._ragged = any(_vary_in_length(rows) for rows in (self._stored, self._fresh))
        self._errors = np.array(list(map(self._error, self._stored, self._fresh)))
        near = [gap for gap in self._gaps(present, 1) if gap]
        self._neighbour = float(np.median(near)) if near else 0.0
        far = [*self._gaps(present, 1), *self._gaps(present, len(present) // 2)]
        self.apart = float(np.mean(far)) if far else 0.0  # the distance between two samples

    def require_lengths(self) -> None:
        """Rounding may take a few rows' entries across a threshold, as with detections, but no more."""
        pairs = zip(self._stored, self._fresh, strict=False)
        sizes = np.array([[math.prod(row.shape[:1]) if row else 0 for row in pair] for pair in pairs])
        change = np.ptp(sizes, axis=1)
        allowed = 0 if np.count_nonzero(change) > len(sizes) / 2 else 1 + _OF_LENGTH * sizes.max(axis=1)
        if self._floats:
            self._errors[change > allowed] = math.inf

    def noise(self, rows: Sequence[object]) -> float:
        """How far a row may lie from the stored one by chance alone, given a second fresh run."""
        errors = [self._distance(a, b) for a, b in zip(self._fresh, self._read(rows), strict=False)]
        if not (moved := np.count_nonzero(errors)):
            return 0.0
        # Few values give a rough estimate. Those of one row move together, so they count for little.
        count = sum(min(row.values.size, 8) if row else 1 for row in self._fresh[: len(errors)])
        rare = 8 * (1 / moved - 1 / len(errors))  # as do few rows, where chance leaves most alone
        return float(np.mean(errors) * (1.4 + 12 / max(count, 1) ** 0.75 + rare))

    def outlier(self, noise: float) -> int | None:
        """The row that differs most, if rounding and this much noise do not explain the differences."""
        errors = self._errors
        if noise:  # the lengths may be random too
            errors = np.array(list(map(self._distance, self._stored, self._fresh)))
        worst = int(errors.argmax())
        if noise == math.inf or not errors[worst]:
            return None
        if errors[worst] == math.inf:
            return worst
        if not self._floats:
            sizes = np.array([row.values.size if row else 0 for row in self._stored])
            one_flip = round(errors @ sizes) == 1 and sizes.sum() >= 8
            allowed = max(noise, 0 if self._exact else _OF_FLIPS * self.apart)
            return None if errors.mean() <= allowed or (one_flip and not self._exact) else worst
        sizes = np.array([_size(row.values) if row else 0 for row in self._stored])
        rounding = sizes * max(map(_precision, (self._stored, self._fresh)))
        typical = np.minimum(_OF_SPREAD * self.apart / 2**0.5, _OF_SIZE * np.maximum(sizes, self._neighbour))
        typical *= self._leeway
        if self._loose:
            rounding = _OF_SIZE * np.maximum(sizes, self.apart)
        if noise:
            return None if errors.mean() <= noise + np.maximum(typical, rounding).mean() else worst
        most = np.maximum(np.minimum(_OF_ONE_ROW * typical, _OF_NEIGHBOUR * self._neighbour), 2 * rounding)
        if (errors > most).any():
            return int((errors > most).argmax())
        beyond = errors > np.maximum(typical, rounding)
        stands_out = errors[beyond].max(initial=0) > _OF_THE_OTHERS * np.median(errors)
        return int(beyond.argmax()) if beyond.mean() >= 0.5 or stands_out else None

    def describe(self, number: int) -> str:
        old, new = self._stored[number], self._fresh[number]
        if not (old and new):
            return "it is empty or missing now" if old else "it was empty or missing, and has a value now"
        if old.shape != new.shape:
            return f"it had the shape {old.shape}, and has {new.shape} now"
        a, b = old.values.ravel(), new.values.ravel()
        if a.dtype.kind == b.dtype.kind == "f":
            at = int(np.abs(_finite(a) - _finite(b)).argmax()) if self._errors[number] < math.inf else 0
            at = at or int((np.isfinite(a) != np.isfinite(b)).argmax())
            return f"it held {a[at]:.6g} where it has {b[at]:.6g} now"
        at = int((a.astype(object) != b.astype(object)).argmax())
        return f"it held {a.tolist()[at]!r:.80} where it has {b.tolist()[at]!r:.80} now"

    def _read(self, rows: Sequence[object]) -> list[_Thinned | None]:
        return [self._thinned(number, rows[number]) for number in self.numbers if number < len(rows)]

    def _thinned(self, number: int, row: object) -> _Thinned | None:
        if row is None:
            return None
        values = np.asarray(row, object if isinstance(row, str | bytes | list) else None)
        if not values.size:  # an empty list settles no field, so a fresh run may lack it
            return None
        shape, values = values.shape, np.atleast_1d(values)
        wanted = 1 if self._ranked else math.ceil(values.size * len(self.numbers) / _MAX_VALUES)
        values = values[..., :: self._steps.setdefault(number, max(wanted, 1))]
        if values.dtype.kind == "c":
            values = np.concatenate([values.real, values.imag], axis=-1)
        if values.dtype.kind in "biuO":
            return _Thinned(values.copy(), shape)
        values = values.astype(np.float64)
        values[np.abs(values) > 1e30] *= math.inf  # the least float of a type stands for a mask
        return _Thinned(values, shape)

    def _gaps(self, rows: list[_Thinned], shift: int) -> list[float]:
        pairs = (_overlap(a.values, b.values, False) for a, b in zip(rows, rows[shift or 1 :], strict=False))
        return [self._between(*map(_finite, pair)) for pair in pairs]

    def _error(self, old: _Thinned | None, new: _Thinned | None) -> float:
        """The distance, or infinity if padding does not explain another shape."""
        if old and new and old.shape != new.shape and old.shape[:-1] == new.shape[:-1] and self._floats:
            short, long = sorted((old.values, new.values), key=np.size)
            extra = long.shape[-1] - short.shape[-1]
            filled = any(len(np.unique(end)) <= 1 for end in (long[..., :extra], long[..., -extra:]))
            if not (filled or self._ragged):  # it is another number of features
                return math.inf
        return self._distance(old, new)

    def _distance(self, old: _Thinned | None, new: _Thinned | None) -> float:
        if not (old and new):
            return 0.0 if old is new else math.inf
        a, b = old.values, new.values
        if len(old.shape) != len(new.shape) or (a.dtype.kind == "f") != (b.dtype.kind == "f"):
            return math.inf
        if a.shape == b.shape:
            return self._between(a, b)
        if a.ndim == 1 and not self._floats:
            return _between_sequences(a, b)
        return min(self._between(*_overlap(a, b, from_end)) for from_end in (False, True))

    def _between(self, a: np.ndarray, b: np.ndarray) -> float:
        """The root of the mean square of the differences, or the share of discrete values that differ."""
        if not a.size:
            return 0.0
        if a.dtype.kind == "f":
            odd = ~(np.isfinite(a) & np.isfinite(b))
            return _size(_finite(a) - _finite(b)) if np.array_equal(a[odd], b[odd], True) else math.inf
        if self._ranked:
            both = np.sort(np.concatenate([a, b], axis=-1))
            return max(0.0, 1 - np.count_nonzero(both[..., 1:] == both[..., :-1]) / a.size)
        return float(np.mean(a != b))


def _between_sequences(a: np.ndarray, b: np.ndarray) -> float:
    """The share of tokens that differ, without the padding that the longer may have at either end."""
    longer = max(a, b, key=len)

    def without(filler: object) -> float:
        kept = (np.flatnonzero(row != filler) for row in (a, b))
        x, y = (row[at[0] : at[-1] + 1] if len(at) else () for row, at in zip((a, b), kept, strict=True))
        return float(np.mean([p != q for p, q in itertools.zip_longest(x, y)] or [0]))

    return min(without(longer[0]), without(longer[-1]))


def _overlap(a: np.ndarray, b: np.ndarray, from_end: bool) -> tuple[np.ndarray, np.ndarray]:
    extents = map(min, a.shape, b.shape)
    key = tuple(slice(-extent, None) if from_end and extent else slice(extent) for extent in extents)
    return a[key], b[key]


def _vary_in_length(rows: list[_Thinned | None]) -> bool:
    return len({row.shape[-1:] for row in rows if row}) > 1


def _finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, posinf=0, neginf=0) if values.dtype.kind == "f" else values


def _size(values: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(_finite(values)))) if values.size else 0.0


def _precision(rows: list[_Thinned | None]) -> float:
    """The relative error of the narrowest type that holds these floats, whatever type they have now."""
    fractions = np.frexp(np.concatenate([[0.0], *(_finite(row.values).ravel() for row in rows if row)]))[0]
    return next((1.5 / 2**bits for bits in (8, 11) if not (fractions * 2**bits % 1).any()), 1e-5)
