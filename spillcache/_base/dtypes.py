"""The dtypes that a field may have, by the names that NumPy, torch and the commit record share."""

import functools

import numpy as np

# Zarr has none of these, so they are stored as unsigned integers of the same width.
AS_BITS = {
    "bfloat16": "uint16",
    "float8_e4m3fn": "uint8",
    "float8_e4m3fnuz": "uint8",
    "float8_e5m2": "uint8",
    "float8_e5m2fnuz": "uint8",
    "float8_e8m0fnu": "uint8",
}
STRINGS = ("str", "bytes")  # one for each row
TEXT = (*STRINGS, "str_list")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOATS = ("float16", "float32", "float64", *AS_BITS)
EXACT_INTEGERS = 2**53  # the largest up to which a float64 holds every integer
NUMBERS = ("bool", *INTEGERS, *FLOATS, "complex64", "complex128")


def name_of(dtype: object) -> str:
    """The name of a dtype of NumPy's or of torch's, or of a scalar type. A name stays as it is."""
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        return np.dtype(dtype).name
    return str(dtype).removeprefix("torch.")


def is_text(dtype: np.dtype) -> bool:
    """Whether `dtype` holds strings, or objects, which a field may have only as text."""
    return dtype.kind in "OUST"


def is_narrow(dtype: np.dtype) -> bool:
    """Whether `dtype` is a float below float32. NumPy is slow with those, adds in them, and sorts few."""
    return dtype == np.float16 or dtype.name in AS_BITS


def safe(name: str) -> str:
    """A dtype that NumPy can compute in, and that holds every value of this one."""
    return "float32" if name in AS_BITS else name


@functools.cache
def stored(name: str) -> np.dtype:
    """The dtype of the bits on disk."""
    return np.dtype("uint8" if name in TEXT else AS_BITS.get(name, name))


@functools.cache
def in_numpy(name: str) -> np.dtype:
    """NumPy's dtype of this name. Text is objects."""
    if name in AS_BITS:
        import ml_dtypes  # slow to import, and most caches never need it

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(object if name in TEXT else name)
