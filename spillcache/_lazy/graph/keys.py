"""NumPy's index expressions, checked and put in one form. Nothing here reads."""

import operator
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from spillcache._base.selections import Selection, Shape
from spillcache._base.tensors import as_numpy, is_array

Item = int | slice | np.ndarray | EllipsisType | None  # one part of a key

_VALID = "only integers, slices (`:`), ellipsis (`...`), None and integer or boolean arrays are valid indices"


class ParsedKey(NamedTuple):
    axes: list[int | range | np.ndarray]  # what is taken of each axis; arrays are yet to be broadcast
    basic_shape: Shape  # the result's axes that come from slices and `None`
    basic_axes: list[int | None]  # the array's axis that each of those is
    points_shape: Shape | None  # those that come from arrays, if there are any
    points_axis: int  # where these go among the others
    scalar: bool


def parse(key: object, shape: Shape) -> ParsedKey:
    items, spare = _items(key, len(shape))
    ellipses = any(item is ... for item in items)
    axes: list[int | range | np.ndarray] = []
    basic: list[int] = []
    picks: list[int | None] = []
    shapes: list[Shape] = []
    advanced: list[tuple[int, int]] = []  # each integer or array: its place in the key, and in the result
    for place, item in enumerate(items if ellipses else [*items, ...]):
        if item is None:
            basic.append(1)
            picks.append(None)
        elif item is ... or isinstance(item, slice):
            for part in [slice(None)] * spare if item is ... else [item]:
                picks.append(len(axes))
                axes.append(positions := range(shape[len(axes)])[part])
                basic.append(len(positions))
        else:
            advanced.append((place, len(basic)))
            if isinstance(item, int):
                axes.append(position(item, shape[len(axes)], len(axes)))
            elif item.dtype == bool:
                _check_mask(item.shape, shape, len(axes))
                axes += item.nonzero() if item.ndim else ()
                shapes.append((int(np.count_nonzero(item)),))
            else:
                axes.append(item)
                shapes.append(item.shape)
    if not shapes:
        return ParsedKey(axes, tuple(basic), picks, None, 0, not basic and not ellipses)
    points = _broadcast(shapes)
    if all(points):
        axes = [
            _wrapped(a, shape[axis], axis) if isinstance(a, np.ndarray) else a for axis, a in enumerate(axes)
        ]
    together = advanced[-1][0] - advanced[0][0] == len(advanced) - 1
    return ParsedKey(axes, tuple(basic), picks, points, advanced[0][1] if together else 0, False)


def rows_of(key: object, count: int) -> int | Selection:
    """A key for one axis: an integer, a slice, positions or a mask."""
    item = item_of(key)
    if isinstance(item, int):
        return position(item, count)
    if item is None or item is ... or (isinstance(item, np.ndarray) and item.ndim != 1):
        raise IndexError(
            f"rows are chosen by an integer, a slice, or one axis of positions or booleans, got {key!r}"
        )
    return parse(item, (count,)).axes[0]


def of_ragged(key: object, count: int, row_ndim: int) -> tuple[int | Selection, tuple[Item, ...]]:
    """A key for rows of differing shapes: which rows, and an item for each of their axes."""
    items, spare = _items(key, 1 + row_ndim)
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * spare
    return rows_of(items[0], count), tuple(items[1:])


def position(value: int, length: int, axis: int = 0) -> int:
    if not -length <= value < length:
        raise IndexError(f"index {value} is out of bounds for axis {axis} with size {length}")
    return value + length if value < 0 else value


def _items(key: object, ndim: int) -> tuple[list[Item], int]:
    """The parts of a key, and how many axes they leave."""
    items = [item_of(item) for item in (key if isinstance(key, tuple) else (key,))]
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if (used := sum(map(axes_used, items))) > ndim:
        raise IndexError(f"too many indices for array: array is {ndim}-dimensional, but {used} were indexed")
    return items, ndim - used


def item_of(item: Any) -> Item:
    if item is None or item is ... or isinstance(item, slice) or type(item) is int:
        return item
    array = as_numpy(item)
    if not array.size and not is_array(item):  # an empty list
        return array.astype(np.int64)
    if array.dtype == bool or (array.dtype.kind in "iu" and array.ndim):
        return array
    try:
        return operator.index(item)
    except TypeError:
        raise IndexError(f"{_VALID}, got {item!r:.100}") from None


def axes_used(item: object) -> int:
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _check_mask(mask: Shape, shape: Shape, first: int) -> None:
    for axis, length in enumerate(mask, first):
        if length and length != shape[axis]:
            raise IndexError(
                f"boolean index did not match indexed array along axis {axis}; size of axis is {shape[axis]} "
                f"but size of corresponding boolean axis is {length}"
            )


def _broadcast(shapes: list[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes[0]
    except ValueError:
        listed = " ".join(map(str, shapes))
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together: {listed}"
        ) from None


def _wrapped(positions: np.ndarray, length: int, axis: int) -> np.ndarray:
    """A private copy, with negative positions counted from the end."""
    least = int(positions.min())
    position(least, length, axis)
    position(int(positions.max()), length, axis)
    positions = positions.astype(np.int64)
    if least < 0:
        positions[positions < 0] += length
    return positions
