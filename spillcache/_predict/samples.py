"""The samples within a loader's batch: counting them and cutting some out, where that takes no guess."""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from spillcache._base.tensors import is_array
from spillcache._batch import structure


def size_of(batch: Any) -> int | None:
    """How many samples a batch holds, if every value of it plainly has a row for each."""
    values = list(_values(batch))
    sizes = {len(value) if _has_rows(value) or is_plain_list(value) else None for value in values}
    size = sizes.pop() if len(sizes) == 1 else None
    return None if _has_list_of(size, batch) else size


def cut(batch: Any, rows: np.ndarray) -> Any:
    """These rows of a batch that has a `size_of`."""
    if _has_rows(batch):
        return batch[rows]
    if is_plain_list(batch):
        return type(batch)(batch[row] for row in rows)
    return structure.rebuilt(batch, lambda value: cut(value, rows))


def _has_rows(value: Any) -> bool:
    return is_array(value) and getattr(value, "ndim", 0) > 0


def is_plain_list(value: Any) -> bool:
    """Whether it is a list of strings or numbers, as a collate function makes of those."""
    listed = isinstance(value, list | tuple) and bool(value)
    return listed and all(issubclass(kind, str | bytes | numbers.Number) for kind in set(map(type, value)))


def _children(value: Any) -> Iterable[Any]:
    is_rows = structure.members(value) is None and is_plain_list(value)
    return () if is_rows else (member for _, member in structure.children(value) or ())


def _values(batch: Any) -> Iterator[Any]:
    """The arrays, plain lists and other objects of a batch. Lone numbers and strings are no one's rows."""
    if structure.children(batch) is not None and not is_plain_list(batch):
        for child in _children(batch):
            yield from _values(child)
    elif _has_rows(batch) or not (batch is None or np.isscalar(batch) or is_array(batch)):
        yield batch


def _has_list_of(size: int | None, batch: Any) -> bool:
    """Whether a list within it may be one entry for each sample, such as three images of three channels."""
    return any(
        (isinstance(child, list) and len(child) == size and not is_plain_list(child))
        or _has_list_of(size, child)
        for child in _children(batch)
    )
