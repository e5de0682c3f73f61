"""Make caches from arrays in RAM, and hold what they answer against NumPy's answer."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import spillcache
from tests.support import assert_same_bits

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def noise(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def append_all(cache, data, batch_size=7, index=None):
    """Append `data`, a dict of arrays or lists of equal length. A list of arrays is a ragged field."""

    def leaf(rows):
        ragged = isinstance(rows, list) and any(isinstance(row, np.ndarray) for row in rows)
        return spillcache.Rows(rows) if ragged else rows

    for start in range(0, max(len(next(iter(data.values()))), 1), batch_size):
        rows = slice(start, start + batch_size)
        batch = {key: leaf(values[rows]) for key, values in data.items()}
        cache.append(batch, index=None if index is None else index[rows])


def store(path, data, batch_size=7, *, index=None, chunks=None, view_gb=0.25, **options):
    """Write `data` to `path` and reopen it, so that every read comes from disk."""
    if chunks:
        options["fields"] = {key: spillcache.Field(chunks=shape) for key, shape in chunks.items()}
    with spillcache.SpillCache(path, **options) as cache:
        append_all(cache, data, batch_size, index)
    return spillcache.open(path, budget_gb=view_gb)


def in_ram(data, batch_size=7, chunks=None):
    fields = {key: spillcache.Field(chunks=shape) for key, shape in (chunks or {}).items()}
    with spillcache.SpillCache(fields=fields) as cache:
        append_all(cache, data, batch_size)
    return cache.view()


def pad(rows, value=0, side="right"):
    padded = np.full((len(rows), *np.max([row.shape for row in rows], axis=0)), value, rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        corner = [
            slice(0, n) if side == "right" else slice(size - n, size)
            for n, size in zip(row.shape, target.shape, strict=True)
        ]
        target[tuple(corner)] = row
    return padded


def assert_equal_values(actual, expected):
    """Like `assert_same_bits`, but any NaN equals any other, and the sign of zero is free."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(widen(actual), widen(expected))


def widen(values):
    """Floats in the precision that reductions accumulate in."""
    if values.dtype.kind == "c":
        return values.astype(np.complex128)
    return values.astype(np.float64) if values.dtype.kind == "f" or values.dtype == BFLOAT16 else values


def assert_like_numpy(ours, numpys, compare=assert_same_bits):
    """Two calls give the same result, or raise the same built-in kind of error."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # overflow, NaN and empty means are under test
        try:
            expected = numpys()
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            kind = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
            with pytest.raises(kind):
                ours()
        else:
            compare(ours(), expected)
