"""Which sample each row of a collated batch is, since a `collate_fn` may sort, drop or refill.

The function is tried on copies of the samples. Each is collated without the others, and looked for in the
batch. Once that has shown the order to be kept, one call is enough: rotated samples must give rotated rows.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from spillcache._predict.loading import contents, randomness
from spillcache._predict.loading.batches import copied

Collate = Callable[[Any], object]
Values = dict[str, np.ndarray]  # of a batch, by path
Rows = Sequence[np.ndarray]
Finding = list[int] | str | None  # the sample in each row, or why that is unknown. None: the order is kept.

_REDRAWS = 4  # to tell which values are random
_COMPARED = 256  # values of a row, where rows are only near
_DROPS = "drops a sample, or puts another in its place"
_HIDES = "reorders the samples, and they cannot be told apart in the batch"
_UNDOES = "reorders the samples and adds their old places, so the model may put them back"


class Watched:
    """A collate function that returns its `Finding` beside each batch. It runs in the loader's workers."""

    def __init__(self, collate: Collate) -> None:
        self._collate = collate
        self._telling: list[_Packing] = []  # the values that last showed the order to be kept

    def __call__(self, samples: object) -> tuple[Finding, object]:
        # Anything but a list is a whole batch, which the data set has made.
        if not isinstance(samples, list) or (len(samples) == 1 and samples[0] is not None):
            return None, self._collate(samples)
        spare = copied(samples)  # a collate function may change its samples
        batch = self._collate(samples)
        with randomness.kept():
            trial = _Trial(copy.copy(self._collate), spare, _values(batch))
            if self._telling and len(spare) > 2 and trial.rotates(self._telling):
                return None, batch
            finding, telling = trial.search()
        self._telling = telling if len(spare) > 2 else []
        return finding, batch


class _Packing(NamedTuple):
    """Where a value has its samples: along an axis, in the entries of a list, or else end to end."""

    path: str
    axis: int | None = None
    entry: int | None = None  # the key of the path that counts the entries

    def rows(self, values: Values, count: int) -> Rows:
        if self.entry is not None:
            return [values[path] for at in range(count) if (path := self.sibling(at)) in values]
        whole = values.get(self.path)
        if whole is None or whole.ndim <= (self.axis or 0):
            return []
        return (
            np.array_split(whole.ravel(), count)
            if self.axis is None
            else list(np.moveaxis(whole, self.axis, 0))
        )

    def sibling(self, number: int) -> str:
        return "/".join(
            str(number) if at == self.entry else key for at, key in enumerate(self.path.split("/"))
        )


class _Evidence(NamedTuple):
    packing: _Packing
    alone: Rows  # what each sample gives without the others
    rows: Rows
    equal: np.ndarray  # for each sample and row


class _Trial:
    def __init__(self, collate: Collate, samples: list[object], batch: Values) -> None:
        self._collate, self._samples, self._batch, self._count = collate, samples, batch, len(samples)

    def rotates(self, packings: list[_Packing]) -> bool:
        rotated = self._rotated()
        pairs = (
            (packing.rows(self._batch, self._count), packing.rows(rotated, self._count))
            for packing in packings
        )
        return all(len(a) == self._count and _same([*a[1:], a[0]], b) for a, b in pairs)

    def search(self) -> tuple[Finding, list[_Packing]]:
        """What became of the order, and the values that show it to be kept."""
        pairs = self._pairs()
        if any(pairs) and not all(pairs):
            return _DROPS, []
        every = columns = self._columns(pairs)
        finding = self._match(pairs, columns)
        if isinstance(finding, str):  # a random value may have matched by chance
            draws = [self._pairs() for _ in range(_REDRAWS)]
            columns = [c for c in columns if all(_same(_alone(c.packing, draw), c.alone) for draw in draws)]
            finding = self._match(pairs, columns)
        kept = [c for c in columns if c.equal.diagonal().all()]
        if finding is None and not all(c.equal.all() for c in kept):
            return None, [c.packing for c in kept if (c.packing.axis, c.packing.entry) != (None, None)]
        return finding or (_HIDES if self._count > 1 and self._looks_moved(pairs, every) else None), []

    def _run(self, samples: list[object]) -> Values:
        try:
            values = _values(self._collate(copied(samples)))
        except Exception:  # it took the real batch, so it only cannot take these samples
            return {}
        return values if any(map(len, values.values())) else {}

    def _rotated(self) -> Values:
        return self._run([*self._samples[1:], self._samples[0]])

    def _pairs(self) -> list[Values]:
        """Each sample goes in twice, so that no axis is squeezed and the samples' axis shows."""
        return [self._run([sample, sample]) for sample in self._samples]

    def _columns(self, pairs: list[Values]) -> list[_Evidence]:
        columns, entries = [], set()
        for path in pairs[0]:
            if path in self._batch and path not in entries and all(path in pair for pair in pairs):
                packing = self._packing(path, pairs)
                entries.add(packing.sibling(1))
                alone, rows = _alone(packing, pairs), packing.rows(self._batch, self._count)
                if packing.axis is None and packing.entry is None:
                    rows = _runs(self._batch[path].ravel(), alone)
                if len(rows) == len(alone) == self._count:
                    columns.append(_Evidence(packing, alone, rows, _equal(alone, rows)))
        return columns

    def _packing(self, path: str, pairs: list[Values]) -> _Packing:
        batch, pair, count = self._batch, pairs[0], self._count
        for packing in (_Packing(path, entry=at) for at, key in enumerate(path.split("/")) if key == "0"):
            twice = packing.rows(pair, 3)
            fits = len(twice) == 2 and len(packing.rows(batch, count + 1)) == count
            if fits and (count != 2 or np.array_equal(twice[0], twice[1])):
                return packing
        axes = (axis for axis, extent in enumerate(batch[path].shape) if extent == count)
        doubled = [axis for axis in axes if all(each[path].shape[axis : axis + 1] == (2,) for each in pairs)]
        alike = [axis for axis in doubled if np.array_equal(*np.moveaxis(pair[path], axis, 0))]
        return _Packing(path, next(iter(alike + doubled), None))

    def _match(self, pairs: list[Values], columns: list[_Evidence]) -> Finding:
        """A row that is exactly another sample's is not this one's. One that is no sample's says nothing."""
        count = self._count
        allowed, seen = np.ones((count, count), bool), np.zeros((count, count), bool)
        columns = [c for c in columns if np.count_nonzero(~c.equal.any(axis=0)) <= max(1, count // 4)]
        for column in columns:
            allowed &= column.equal | ~column.equal.any(axis=0)
            seen |= column.equal
        gaps = [at for at, sample in enumerate(self._samples) if sample is None]
        if allowed.diagonal().all() and seen.diagonal()[gaps].all():
            return None
        if (order := _assign(allowed & seen)) is None:
            return _DROPS
        for a, b in np.argwhere(np.triu(allowed[order] & allowed[order].T, 1)):  # they could change places
            if not _same(list(pairs[order[a]].values()), list(pairs[order[b]].values())):
                return _HIDES
        own = {c.packing.path for c in columns if c.equal[order, range(count)].all()}
        places = (
            value.tolist() for path, value in self._batch.items() if path not in own and value.size == count
        )
        return _UNDOES if any(each in (order, np.argsort(order).tolist()) for each in places) else order

    def _looks_moved(self, pairs: list[Values], columns: list[_Evidence]) -> bool:
        """For values that depend on chance or on the whole batch, and so are exactly no sample's."""
        rotated, alike = self._rotated(), self._run([self._samples[0]] * self._count)
        if _same(list(self._batch.values()), list(rotated.values())):  # the order makes no difference
            return not _same(list(self._batch.values()), list(alike.values()))
        draws = [pairs, *(self._pairs() for _ in range(_REDRAWS))]
        for column in columns:
            apart = np.mean([_apart(_alone(column.packing, draw), column.rows) for draw in draws], axis=0)
            if np.ptp(apart, axis=0).any() and _is_off_diagonal(apart):  # unless all are alike when alone
                return True
        return self._turns_otherwise(columns, rotated, alike)

    def _turns_otherwise(self, columns: list[_Evidence], rotated: Values, alike: Values) -> bool:
        """For values that a sample alone says nothing of, as when each batch is standardized."""
        astray = []
        for column in columns:
            rows, turned = column.rows, column.packing.rows(rotated, self._count)
            # What is the same for any samples, such as each row's number, is no sign of them.
            if len(turned) == self._count and not _same(rows, column.packing.rows(alike, self._count)):
                apart = _apart([*rows[1:], rows[0]], turned)
                if np.all(3 * apart.diagonal() < np.sort(apart)[:, 1]):
                    return False
                astray.append(_is_off_diagonal(apart))
        return any(astray)


def _is_off_diagonal(apart: np.ndarray) -> bool:
    """Whether several rows lie much nearer to other samples than to their own."""
    own, nearest = apart.diagonal(), apart.min(axis=1)
    return bool(own.mean() > 3 * nearest.mean() and np.count_nonzero(own > 3 * nearest) > 1)


def _values(batch: object) -> Values:
    found = ((path, contents.as_array(value)) for path, value in contents.values(batch) if value is not None)
    return {path: array for path, array in found if array is not None}


def _alone(packing: _Packing, pairs: list[Values]) -> Rows:
    return [next(iter(packing.rows(pair, 2)), np.empty(0)) for pair in pairs]


def _same(first: Rows, second: Rows) -> bool:
    pairs = zip(first, second, strict=True)
    return len(first) == len(second) and all(
        a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs
    )


def _runs(flat: np.ndarray, alone: Rows) -> Rows:
    """Cut samples that lie end to end, or give none if these are not they."""
    rows: list[np.ndarray] = []
    longest_first = sorted(alone, key=len, reverse=True)
    for expected in alone:
        run = next((run for run in (expected, *longest_first) if _same([flat[: len(run)]], [run])), None)
        if run is None:
            return []
        rows.append(run)
        flat = flat[len(run) :]
    return [] if len(flat) else rows


def _equal(alone: Rows, rows: Rows) -> np.ndarray:
    """Whether each row holds each sample, before or after any padding."""
    equal = np.zeros((len(alone), len(rows)), bool)
    largest = np.max([row.shape for row in rows], axis=0) if len({row.ndim for row in rows}) == 1 else ()
    for from_end in False, True:
        by_shape: dict[tuple[int, ...], dict[bytes, list[int]]] = {}
        for at, sample in enumerate(alone):
            cut = _cut(sample, largest, from_end)
            by_shape.setdefault(cut.shape, {}).setdefault(cut.tobytes(), []).append(at)
        for shape, known in by_shape.items():
            for at, row in enumerate(rows):
                equal[known.get(_cut(row, shape, from_end).tobytes(), []), at] = True
    return equal


def _cut(row: np.ndarray, shape: Sequence[int] | np.ndarray, from_end: bool) -> np.ndarray:
    ends = (slice(-n, None) if from_end and n else slice(n) for n in shape[: row.ndim])
    return np.asarray(row[tuple(ends)])


def _apart(alone: Rows, rows: Rows) -> np.ndarray:
    """How far each sample is from each row, by some of the values that all have."""
    if len({row.ndim for row in (*alone, *rows)}) > 1:
        return np.zeros((len(alone), len(rows)))
    shape = np.min([row.shape for row in (*alone, *rows)], axis=0)
    step = max(1, int(shape.prod()) // _COMPARED)
    a, b = (np.array([_cut(row, shape, False).ravel()[::step] for row in each]) for each in (alone, rows))
    if a.dtype.kind in "fV":
        return np.array([np.abs(np.nan_to_num(b.astype(float) - row.astype(float))).sum(axis=1) for row in a])
    return np.array([(b != row).sum(axis=1) + 1 for row in a])


def _assign(allowed: np.ndarray) -> list[int] | None:
    """A sample for each row, each once. Whichever row has the fewest to choose from goes next."""
    allowed, order = allowed.copy(), [-1] * len(allowed)
    choices = allowed.sum(axis=0).astype(float)
    for _ in order:
        row = int(choices.argmin())
        if not choices[row]:
            return None
        order[row] = sample = int(allowed[:, row].argmax())
        choices -= allowed[sample]
        allowed[sample], choices[row] = False, np.inf
    return order
