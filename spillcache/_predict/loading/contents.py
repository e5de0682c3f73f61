"""The values within any batch or sample, whatever holds them, and their checksums."""

import datetime
import inspect
import itertools
import numbers
import os
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np
from torch.nn.utils.rnn import unpack_sequence

from spillcache._base.errors import UnsuitableError
from spillcache._base.tensors import is_array, is_tensor
from spillcache._batch import arrays, structure
from spillcache._predict.loading.batches import is_plain_list
from spillcache._store.format import tree

_PLAIN = (str, bytes, numbers.Number, os.PathLike, range, slice, datetime.date)
# An object of the caller's may refer to anything, such as its whole data set.
_OBJECT_DEPTH, _OBJECT_MEMBERS, _OBJECT_NBYTES = 4, 1024, 1 << 26


def values(value: Any, fold: bool = False, path: str = "", objects: int = 0) -> Iterator[tuple[str, object]]:
    """The values of a batch, by path. With `fold`, like entries of a list share one, as samples do."""
    if is_tensor(value) and value.is_nested:
        value = list(value.unbind())
    elif structure.is_packed(value):
        value = (
            unpack_sequence(value)
            if value.data.is_cpu and value.batch_sizes.sum() == len(value.data)
            else value._asdict()
        )
    elif isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    is_rows = is_plain_list(value) and structure.members(value) is None
    members = None if is_rows else structure.children(value)
    if members is None and not _is_data(value) and (attributes := _attributes(value)) is not None:
        members, objects = attributes.items(), objects + 1
    if members is None:
        yield path, object() if objects and getattr(value, "nbytes", 0) > _OBJECT_NBYTES else value
    elif objects > _OBJECT_DEPTH or path.count("/") > tree.MAX_DEPTH:
        yield path, object()
    else:
        folded = fold and isinstance(value, list | tuple) and len(set(map(_kind, value[:64])) - {None}) == 1
        for key, member in itertools.islice(members, _OBJECT_MEMBERS if objects else None):
            yield from values(member, fold, f"{path}/{'*' if folded else key}", objects)


def as_array(value: Any, fetch: bool = True) -> np.ndarray | None:
    """A value with at least one axis, and with checksums for text. `None` if it cannot be read.

    A tensor on a GPU is read only with `fetch`, since that waits for it.
    """
    if not (_is_data(value) or isinstance(value, list | tuple)):
        return None
    if is_tensor(value) and not (value.is_cpu or fetch):
        return None
    try:
        if is_tensor(value):
            value = arrays.on_host(value.to_dense())
        array = np.atleast_1d(np.asarray(value, object if isinstance(value, str | bytes) else None))
    except (UnsuitableError, TypeError, ValueError, RuntimeError):  # the model may still take it
        return None
    if array.dtype.kind in "UST" or array.dtype.hasobject:  # their bytes are padded, or only addresses
        return np.array([google_crc32c.value(repr(row).encode()) for row in array.tolist()], np.uint32)
    return array


def as_bytes(array: np.ndarray) -> np.ndarray:
    """With a row of bytes for each of its own."""
    return np.ascontiguousarray(array).reshape(len(array), array[:1].size).view(np.uint8)


def checksums(batch: object, fetch: bool = True) -> dict[str, int]:
    """Of each value that can be read, by path."""
    found = ((path, as_array(value, fetch)) for path, value in values(batch))
    return {path: checksum(array) for path, array in found if array is not None}


def checksum(array: np.ndarray) -> int:
    return int(google_crc32c.value(as_bytes(array).reshape(-1)))


def named(path: str) -> str:
    """A path of `values`, for a message."""
    return f"the input {path[1:]!r}" if path else "the input"


def _attributes(value: object) -> dict[str, object] | None:
    declared = (vars(kind).items() for kind in type(value).__mro__ if "__slots__" in vars(kind))
    slots = (name for name, slot in itertools.chain(*declared) if inspect.ismemberdescriptor(slot))
    found = {name: getattr(value, name, None) for name in slots}
    return found | vars(value) if hasattr(value, "__dict__") else found or None


def _kind(value: object, depth: int = 3) -> object:
    if isinstance(value, list | tuple) and depth:
        return frozenset(_kind(entry, depth - 1) for entry in value[:8]) or None
    if isinstance(value, dict):
        return frozenset(value)
    return (
        None if value is None else (type(value), str(getattr(value, "dtype", "")), getattr(value, "ndim", 0))
    )


def _is_data(value: object) -> bool:
    plain = value is None or isinstance(value, _PLAIN)
    return plain or is_array(value) or hasattr(type(value), "__array_interface__")
