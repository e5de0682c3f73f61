"""Rounding, narrowing or packing values into a field's stored type, and refusing those that do not fit."""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from spillcache._base import dtypes
from spillcache._base.errors import UnsuitableError
from spillcache._base.tensors import bits_of
from spillcache._batch import arrays, cuda
from spillcache._batch.arrays import AnyArray
from spillcache._store.format import topk

if TYPE_CHECKING:
    import torch

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000}


class Cast:
    """Converts the arrays of one leaf, on their own device. The arguments are as in a `FieldType`."""

    def __init__(self, dtype: str, read_dtype: str | None = None, packed_topk: int = 0) -> None:
        self.dtype, self.read_dtype, self.packed_topk = dtype, read_dtype, packed_topk
        self._overflows: dict[torch.device, torch.Tensor] = {}  # whether any value on that GPU overflowed
        self._landing: list[torch.Tensor] = []  # the same, on their way to the host

    def pieces(self, array: AnyArray) -> Iterable[AnyArray]:
        """The array as it is stored, in C order. A tensor on a GPU stays there; the rest is NumPy bits."""
        if k := self.packed_topk:
            runs = array.reshape(math.prod(array.shape) // k, k)
            step = max(1, arrays.piece_size(array) // k)
            converted = (self._packed(runs[at : at + step]) for at in range(0, len(runs), step))
        elif arrays.dtype_name(array.dtype) == self.dtype:
            return arrays.pieces(array, self.dtype)
        else:
            converted = (self._converted(part, self.dtype) for part in arrays.parts(array))
        return (arrays.exported(part, self.dtype) for part in converted)

    def reporting(self, pieces: Iterable[AnyArray]) -> Iterator[AnyArray]:
        """These pieces, after which each GPU's verdict is queued behind their copies."""
        yield from pieces
        while self._overflows:
            _, overflow = self._overflows.popitem()
            self._landing.append(cuda.driver.pinned(1))
            cuda.driver.copy(self._landing[-1].view(overflow.dtype), overflow.reshape(1))

    def check(self) -> None:
        """Once the pieces of `reporting` have landed, refuse them if a value overflowed."""
        if any(flag.numpy()[0] for flag in self._landing):
            raise _overflow(self.dtype, "a larger one")

    def _converted(self, array: AnyArray, dtype: str) -> AnyArray:
        found = arrays.dtype_name(array.dtype)
        if found == dtype:
            return array
        if dtype in dtypes.INTEGERS:
            if not np.can_cast(found, dtype):
                _check_range(array, dtype)
            return _as(array, dtype)
        rounded = _as(array, dtype)
        in_range = found == "float16" or (dtype != "float16" and found != "float64")
        # bfloat16 has float32's range but for the last half step, where masks put their `finfo.min`.
        saturates = (found, dtype) == ("float32", "bfloat16")
        if (in_range and not saturates) or (not arrays.on_gpu(array) and _all_finite(rounded, dtype)):
            return rounded
        overflow = _is_infinite(rounded) & ~_is_infinite(array)
        if saturates:  # the bits of the largest finite number are one less than infinity's
            return (_view(rounded, "int16") - _as(overflow, "int16")).view(rounded.dtype)
        if arrays.on_gpu(array):
            earlier = self._overflows.get(array.device)
            self._overflows[array.device] = overflow.any() if earlier is None else earlier | overflow.any()
        elif overflow.any():
            given = arrays.on_host(array)[arrays.on_host(overflow)]
            raise _overflow(
                dtype, "one further below its row's largest" if self.packed_topk else f"{given[0]}"
            )
        return rounded

    def _packed(self, runs: AnyArray) -> AnyArray:
        """Runs of top values, laid out as `format.topk` says."""
        library = np if isinstance(runs, np.ndarray) else sys.modules["torch"]
        wide = self._converted(runs, "float32")
        largest, unit = wide[:, :1], topk.UNITS[self.dtype]
        shift = library.nan_to_num(largest, posinf=0, neginf=0)
        with np.errstate(all="ignore"):
            distances = self._converted(wide[:, 1:] / unit - shift / unit, self.dtype)
        doubled = library.concatenate([largest, largest], 1)  # a view needs a plain layout
        halves = _view(doubled, "int16")[:, :2]
        return library.concatenate([halves, _view(distances, "int16")], 1).view(distances.dtype)


def _overflow(dtype: str, got: str) -> UnsuitableError:
    fix = (
        'Use Field(dtype="bfloat16"), which has the range of float32' if dtype == "float16" else "Drop dtype="
    )
    return UnsuitableError(f"finite values that {dtype} can hold", got, fix)


def _as(array: AnyArray, dtype: str) -> AnyArray:
    if not isinstance(array, np.ndarray):
        return array.to(getattr(sys.modules["torch"], dtype))
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtypes.in_numpy(dtype))


def _view(array: AnyArray, dtype: str) -> AnyArray:
    if isinstance(array, np.ndarray):
        return array.view(dtype)
    return array.resolve_neg().view(getattr(sys.modules["torch"], dtype))


def _is_infinite(array: AnyArray) -> AnyArray:
    if isinstance(array, np.ndarray):
        with np.errstate(invalid="ignore"):
            return np.isinf(array)
    return (array.float() if array.element_size() == 1 else array).isinf()  # float8 has no kernels


def _all_finite(array: AnyArray, dtype: str) -> bool:
    """By comparing bits, which is many times as fast as comparing 16-bit floats."""
    bits = array if isinstance(array, np.ndarray) else bits_of(array, dtype)
    infinity, sign = _INFINITY_BITS[dtype], 1 << 8 * bits.itemsize - 1
    positive, negative = (bits.view(f"{kind}{bits.itemsize}").max(initial=0) for kind in "iu")
    return bool(positive < infinity and negative < sign + infinity)


def _check_range(array: AnyArray, dtype: str) -> None:
    """Refuse integers that `dtype` cannot hold. This waits for the array's device."""
    if not math.prod(array.shape):
        return
    if not isinstance(array, np.ndarray):  # torch cannot compare its wide unsigned integers
        array = arrays.bits(sys.modules["torch"].stack(array.aminmax()) if array.dtype.is_signed else array)
    limits = np.iinfo(dtype)
    for value in (int(array.min()), int(array.max())):
        if not limits.min <= value <= limits.max:
            expected = f"integers from {limits.min} to {limits.max}, which is what {dtype} holds"
            raise UnsuitableError(expected, str(value), "Store the field with a wider Field(dtype=)")
