"""Holds the kernel's arithmetic against NumPy's, on shapes and values that reach the edges of its loops."""

import collections

import numpy as np

LENGTHS = [1, 2, 3, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 255, 256, 257, 300, 1025, 2081, 4200]
AWKWARD = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 3.4e38, -3.4e38]


def block(rng):
    """Runs, by rows, by columns."""
    length = rng.choice(LENGTHS)
    width = rng.choice([n for n in LENGTHS if n * length < 20_000]) if rng.random() < 0.6 else 1
    values = rng.standard_normal((rng.integers(1, 4), length, width), np.float32)
    values = [values, values.round(), np.sort(values, 1), -np.sort(values, 1), values.clip(2)][
        rng.integers(5)
    ]
    for value in rng.choice(AWKWARD, rng.integers(3)):
        values[rng.random(values.shape) < rng.choice([0.002, 0.1, 0.97])] = value
    return values


def sums(kernel, values, rng):
    rows = values.reshape(-1, values.shape[2])
    edges = np.sort(np.append(rng.integers(len(rows) + 1, size=rng.integers(4)), [0, len(rows)]))
    runs = np.split(rows.astype(np.float64), edges[1:-1])
    centres, totals = rng.standard_normal((2, len(runs), rows.shape[1]))
    largest = np.array([run.max(axis=0, initial=0) for run in runs])
    for term, given, terms, precision in [
        (0, None, runs, 1e-13),
        (1, centres, [(run - own) ** 2 for run, own in zip(runs, centres, strict=True)], 1e-13),
        (
            2,
            largest,
            [np.exp(np.float32(run - own), dtype="f8") for run, own in zip(runs, largest, strict=True)],
            1.2e-7,
        ),
    ]:
        kernel.sum_runs(rows, rows.shape[1], edges, term, given, totals)
        for ours, run, meant in zip(totals, terms, np.isfinite(largest) | (term < 2), strict=True):
            theirs, scale = run.sum(axis=0), np.abs(run).sum(axis=0, where=np.isfinite(run))
            close = np.isclose(ours, theirs, rtol=0, atol=precision * scale + 1e-33, equal_nan=True)
            assert close[meant].all(), (term, ours[~close], theirs[~close])


def peaks(kernel, values, rng):
    for largest, find in [(True, np.argmax), (False, np.argmin)]:
        best, rows = (np.empty(values[:, :1].shape, dtype) for dtype in (np.float32, np.uint32))
        kernel.find_peaks((*values.shape, largest), values, best, rows)
        np.testing.assert_array_equal(rows, find(values, 1, keepdims=True))
        assert best.tobytes() == np.take_along_axis(values, rows, 1).tobytes()


def leaders(kernel, values, rng):
    count, length, width = values.shape
    k, largest = min(rng.choice([1, 2, 5, 31, 32, 33, 128]), length), rng.random() < 0.5
    best, places = np.full((count, width, k), np.nan, np.float32), np.full((count, width, k), -1)
    order = rng.permutation(length) if rng.random() < 0.3 else np.arange(length)
    for rows in np.split(order, np.sort(rng.integers(length + 1, size=rng.integers(3)))):
        if len(rows):
            kernel.challenge_leaders(
                (count, len(rows), width, largest), values.take(rows, 1), rows, best, places
            )
    lanes = values.transpose(0, 2, 1)
    np.testing.assert_array_equal(best, np.sort(lanes)[..., :: -1 if largest else 1][..., :k])
    assert best.tobytes() == np.take_along_axis(lanes, places, 2).tobytes()
    assert (np.diff(np.sort(places), prepend=-1) > 0).all()


def bins(kernel, values, rng):
    scale, first, counts = 2.0 ** rng.integers(-130, 9), -int(rng.integers(300)), np.zeros(512, np.int64)
    scale = scale if rng.random() < 0.3 else 64.0
    kernel.count_bins(values, scale, first, counts)
    numbers = np.floor(values.ravel().astype(np.float64) * scale) - first
    numbers = np.where((numbers >= 0) & (numbers < 512), numbers, 511).astype(int)
    np.testing.assert_array_equal(counts, np.bincount(numbers, minlength=512))


class Misfitting:
    """A kernel that is first given each call with one of its arrays cut short or set askew."""

    def __init__(self, kernel, outcomes):
        self._kernel, self._outcomes = kernel, outcomes

    def __getattr__(self, name):
        function = getattr(self._kernel, name)

        def call(*arguments):
            for at, array in enumerate(arguments):
                if isinstance(array, np.ndarray):
                    for wrong in [bytearray(array.nbytes - 1), np.zeros(array.nbytes + 1, np.uint8)[1:]]:
                        try:
                            function(*arguments[:at], wrong, *arguments[at + 1 :])
                        except ValueError:
                            self._outcomes["refused"] += 1
                        else:
                            raise AssertionError(f"{name} took a wrong array as argument {at}")
            function(*arguments)
            self._outcomes["compared"] += 1

        return call


def fuzz(rounds, kernel):
    outcomes = collections.Counter()
    for seed in range(rounds):
        rng = np.random.default_rng(seed)
        values = block(rng)
        for check in (sums, peaks, leaders, bins):
            with np.errstate(all="ignore"):
                check(Misfitting(kernel, outcomes), values, rng)
    return outcomes
