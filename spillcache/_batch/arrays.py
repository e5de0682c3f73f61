"""Tensors and arrays: what they are, and their bits in pieces that the host or the pinned ring can take."""

import functools
import math
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from spillcache._base import dtypes, series
from spillcache._base.errors import UnsuitableError
from spillcache._base.selections import tiles
from spillcache._base.tensors import bits_of, is_tensor, loaded
from spillcache._batch import cuda, uploads
from spillcache._lazy.array.arrays import LazyArray, RaggedArray

if TYPE_CHECKING:
    import torch

AnyArray = Any  # an ndarray, a lazy array, or a tensor on any device
# Elements in a piece that has to be made, by a cast, a mask or a copy from a device.
PIECE_SIZE = 1 << 19
GPU_PIECE_SIZE = 1 << 24  # these take none of the host's memory, and each costs it several launches


def is_lazy(value: object) -> TypeGuard[LazyArray | RaggedArray]:
    return isinstance(value, LazyArray | RaggedArray)


def is_lazy_block(value: object) -> TypeGuard[LazyArray]:
    """Whether `value` is a dense lazy array of numbers, which can go wherever an ndarray can."""
    return isinstance(value, LazyArray) and not dtypes.is_text(value.dtype)


def on_gpu(array: AnyArray) -> bool:
    return is_tensor(array) and cuda.driver.owns(array)


def piece_size(array: AnyArray) -> int:
    return GPU_PIECE_SIZE if on_gpu(array) else PIECE_SIZE


def checked(value: object) -> AnyArray:
    """A tensor or ndarray for anything with `__array__`, unless that would lose some of it."""
    if is_tensor(value):
        torch = sys.modules["torch"]
        # A subclass with its own dispatch, such as DTensor, keeps its data somewhere else.
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UnsuitableError("a plain tensor", f"a {type(value).__name__}")
        if value.is_quantized or value.is_nested or value.is_meta or value.layout is not torch.strided:
            odd = (name for name in ("quantized", "nested", "meta") if getattr(value, f"is_{name}"))
            kind = next(odd, str(value.layout).removeprefix("torch."))
            raise UnsuitableError("a dense tensor", f"a {kind} {type(value).__name__}")
        return value.detach() if value.requires_grad else value
    if type(value) is np.ndarray:
        return value
    try:
        array = series.read(value) if series.is_column(value) else loaded(value)
    except UnsuitableError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise UnsuitableError(
            "an array", f"a {type(value).__name__} that does not convert ({error})"
        ) from error
    if isinstance(array, series.Uneven):
        got = f"a {type(value).__name__} with missing values, or rows of several shapes"
        raise UnsuitableError("an array", got, "Fill them in")
    if isinstance(array, np.ma.MaskedArray):
        raise UnsuitableError("an array", "a MaskedArray", "Pass .filled(value), or Rows(data, mask=...)")
    return np.asarray(array)


def is_shapeless(value: object) -> bool:
    """Like `torch.Tensor([])`, which `torch.cat` joins to anything."""
    if is_tensor(value):
        return not value.is_nested and value.shape == (0,)
    return isinstance(value, np.ndarray) and value.shape == (0,)


def is_nested(value: object) -> TypeGuard["torch.Tensor"]:
    return is_tensor(value) and value.is_nested


@functools.cache
def dtype_name(dtype: object) -> str:
    name = dtypes.name_of(dtype)
    if name not in dtypes.NUMBERS:
        raise UnsuitableError("a bool, integer, float or complex dtype that Zarr can hold", f"dtype {dtype}")
    return name


def pieces(array: AnyArray, dtype: str) -> Iterable[AnyArray]:
    """An array of `dtype`, in C order. A tensor on a GPU stays there; all else comes as NumPy bits."""
    if isinstance(array, np.ndarray):
        return (exported(array, dtype),)
    if array.is_cpu and not (array.is_conj() or array.is_neg() or cuda.driver.owns(array)):
        return (bits_of(array, dtype),)
    # Lazily, or a batch would hold every field's copy at once.
    return (exported(part, dtype) for part in parts(array))


def parts(array: AnyArray) -> Iterable[AnyArray]:
    """Views of the array that follow each other in C order, each small enough to copy."""
    if math.prod(array.shape) <= (most := piece_size(array)):
        return (array,)
    return (array[key] for key in tiles(tuple(array.shape), most))


def exported(array: AnyArray, dtype: str) -> AnyArray:
    if isinstance(array, np.ndarray):
        return array.view(dtypes.stored(dtype)) if dtype in dtypes.AS_BITS else array
    return array.resolve_conj().resolve_neg() if cuda.driver.owns(array) else bits_of(array, dtype)


def bits(tensor: AnyArray) -> np.ndarray:
    """A tensor on the host, in the dtype that it is stored as. This waits for its device."""
    return bits_of(cuda.driver.fetch(tensor) if on_gpu(tensor) else tensor, dtype_name(tensor.dtype))


def on_host(value: object) -> np.ndarray:
    """A mask, lengths or an index as an ndarray. This waits for its device."""
    array = checked(value)
    if isinstance(array, np.ndarray):
        return array
    return bits(array).view(dtypes.in_numpy(dtype_name(array.dtype)))


def batch_first(array: AnyArray, axis: int) -> AnyArray:
    if axis >= array.ndim:
        raise UnsuitableError(
            f"an axis {axis}, its batch_dim", f"shape {tuple(array.shape)}", "Correct batch_dim"
        )
    if not axis:
        return array
    if isinstance(array, LazyArray):
        return array.transpose(axis, *(other for other in range(array.ndim) if other != axis))
    return np.moveaxis(array, axis, 0) if isinstance(array, np.ndarray) else array.movedim(axis, 0)


def gathered(array: AnyArray, positions: np.ndarray, step: int) -> Iterator[AnyArray]:
    """`array[*positions]`, `step` at a time, on the array's device and without waiting for it."""
    starts = range(0, positions.shape[1], step)
    if isinstance(array, np.ndarray):
        return (array[*positions[:, at : at + step]] for at in starts)
    keys = sys.modules["torch"].from_numpy(positions)
    keys = uploads.ring.upload(keys, array.device) if on_gpu(array) else keys.to(array.device)
    plain = array.resolve_conj().resolve_neg().view(signed(array.element_size()))
    return (plain[keys[0, at : at + step], keys[1, at : at + step]].view(array.dtype) for at in starts)


def signed(nbytes: int) -> "torch.dtype":
    """A torch dtype of that width to move bits in, since few kernels are implemented for every dtype."""
    dtype: torch.dtype = getattr(sys.modules["torch"], f"int{8 * nbytes}" if nbytes <= 8 else "complex128")
    return dtype
