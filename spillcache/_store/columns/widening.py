"""Stored bits into a result of a wider type, by the kernel or by NumPy."""

import functools

import numpy as np

from spillcache._base import dtypes, kernel


@functools.cache
def for_kernel(stored: str, wanted: np.dtype) -> int | bytes | None:
    """The `widening` that has the kernel give the type `stored` as `wanted`, if it can."""
    if wanted == dtypes.stored(stored):
        return 0
    if wanted != np.float32:
        return None
    return _every_value(stored).tobytes() if stored.startswith("float8") else kernel.WIDENS.get(stored)


def values(bits: np.ndarray, stored: str, wanted: np.dtype) -> np.ndarray:
    """`bits` of the type `stored`, in a form that assigning to an array of `wanted` converts exactly."""
    if wanted == bits.dtype or stored not in dtypes.AS_BITS:
        return bits
    if bits.itemsize == 1:  # ml_dtypes works out each float8 afresh, which is several times as slow
        return _every_value(stored).take(bits)
    return _as_floats(bits, stored)


@functools.cache
def _every_value(stored: str) -> np.ndarray:
    return _as_floats(np.arange(256, dtype=np.uint8), stored).astype(np.float32)


def _as_floats(bits: np.ndarray, stored: str) -> np.ndarray:
    return bits.view(dtypes.in_numpy(stored))
