"""A loader's batch: copying it, picking from it, and counting and cutting its samples without a guess."""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from spillcache._base.checks import listed
from spillcache._base.tensors import is_array, is_tensor
from spillcache._batch import structure

Key = str | int  # of a part of a batch


def copied(value: Any) -> Any:
    """A copy that no later in-place operation can change."""
    if is_tensor(value):
        return value.detach().clone()
    if type(value) is list and set(map(type, value)) <= {int, float, str}:  # such as token ids
        return value.copy()
    return value.copy() if isinstance(value, np.ndarray) else structure.rebuilt(value, copied)


def pick(batch: Any, key: object, argument: str) -> object:
    """The part of a batch that `argument` names by a key or a position."""
    members = structure.members(batch)
    if members is not None and key in members.keys():  # noqa: SIM118 (a TensorDict refuses `in`)
        return members[key]
    if structure.is_sequence(batch) and isinstance(key, int) and -len(batch) <= key < len(batch):
        return batch[key]
    if members is None and isinstance(key, str) and not is_array(batch) and hasattr(batch, key):
        return getattr(batch, key)
    has = f"is a {type(batch).__name__}"
    if members is not None or structure.is_sequence(batch):
        has = f"has {listed(range(len(batch)) if members is None else members.keys())}"
    raise ValueError(f"{argument} names {key!r}, and the batch {has}")


def size_of(batch: object) -> int | None:
    """How many samples a batch holds, if every value of it plainly has a row for each."""
    values = list(_values(batch))
    sizes = {len(value) if _has_rows(value) or is_plain_list(value) else None for value in values}
    size = sizes.pop() if len(sizes) == 1 else None
    return None if _has_list_of(size, batch) else size


def cut(batch: Any, rows: np.ndarray) -> object:
    """These rows of a batch that has a `size_of`."""
    if _has_rows(batch):
        return batch[rows]
    if is_plain_list(batch):
        return type(batch)(batch[row] for row in rows)
    return structure.rebuilt(batch, lambda value: cut(value, rows))


def _has_rows(value: object) -> bool:
    return is_array(value) and getattr(value, "ndim", 0) > 0


def is_plain_list(value: object) -> bool:
    """Whether a value is a list of strings or numbers, as a collate function makes of those."""
    kinds = set(map(type, value)) if isinstance(value, list | tuple) else set()
    return bool(kinds) and all(issubclass(kind, str | bytes | numbers.Number) for kind in kinds)


def _children(value: object) -> Iterable[object]:
    is_rows = structure.members(value) is None and is_plain_list(value)
    return () if is_rows else (member for _, member in structure.children(value) or ())


def _values(batch: object) -> Iterator[Any]:
    """The arrays, plain lists and other objects of a batch. Lone numbers and strings are no one's rows."""
    if structure.children(batch) is not None and not is_plain_list(batch):
        for child in _children(batch):
            yield from _values(child)
    elif _has_rows(batch) or not (batch is None or np.isscalar(batch) or is_array(batch)):
        yield batch


def _has_list_of(size: int | None, batch: object) -> bool:
    """Whether a list within it may be one entry for each sample, such as three images of three channels."""
    return any(
        (isinstance(child, list) and len(child) == size and not is_plain_list(child))
        or _has_list_of(size, child)
        for child in _children(batch)
    )
