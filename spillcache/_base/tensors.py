"""Telling tensors from other arrays, and reading either as an ndarray. Nothing here imports torch."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from spillcache._base import dtypes

if TYPE_CHECKING:
    import torch


def is_tensor(value: object) -> TypeGuard["torch.Tensor"]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return hasattr(type(value), "__array__") and not isinstance(value, str | bytes)


def is_chunked(value: Any) -> bool:
    """Whether `value` is an array that can be read in parts, as those of Dask, Zarr, h5py and xarray can."""
    members = ("chunks", "shape", "dtype", "__getitem__", "__array__")
    return all(hasattr(type(value), name) for name in members) and bool(value.shape)


def loaded(value: Any) -> np.ndarray:
    """Any array but a tensor as an ndarray, or a subclass. Dask's `__array__` would drop a mask."""
    array: np.ndarray = np.asanyarray(
        value.compute() if is_chunked(value) and hasattr(value, "compute") else value
    )
    return array


def as_numpy(value: object) -> np.ndarray:
    """Anything array-like as an ndarray of the same dtype. For a tensor, this waits for its device."""
    if not is_tensor(value):
        return np.asarray(value)
    name = dtypes.name_of(value.dtype)
    return bits_of(value, name).view(dtypes.in_numpy(name))


def bits_of(tensor: "torch.Tensor", dtype: str) -> np.ndarray:
    """A tensor of `dtype` on the host, as unsigned integers if NumPy lacks that dtype."""
    if stand_in := dtypes.AS_BITS.get(dtype):
        tensor = tensor.resolve_neg().view(getattr(sys.modules["torch"], stand_in))
    return tensor.numpy(force=True)
