"""Python numbers, nested lists of them, and strings, as arrays. Long lists are converted in pieces."""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from spillcache._base import dtypes, text
from spillcache._base.errors import UnsuitableError
from spillcache._base.selections import groups
from spillcache._batch import arrays
from spillcache._store.format.record_file import MAX_ROW_NDIM

T = TypeVar("T")

NONE = type(None)
_TEXT_STEP = 1 << 20


def is_number(kind: type) -> bool:
    return issubclass(kind, int | float | complex | np.generic) and not issubclass(kind, str | bytes)


def all_numbers(kinds: Collection[type]) -> bool:
    return all(map(is_number, kinds))


def all_sequences(kinds: Collection[type]) -> bool:
    return all(issubclass(kind, list | tuple) and not hasattr(kind, "__match_args__") for kind in kinds)


def is_lone(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike) or is_number(type(value))


def number_dtype(kinds: Collection[type], known: str | None) -> str:
    """The dtype for numbers of these types. Python's integers also fit a float field."""
    plain = [
        next(t for t in (kind, bool, int, float, complex) if issubclass(kind, t) and _usable(t))
        for kind in kinds
    ]
    if known in dtypes.FLOATS and set(plain) == {int}:
        return str(known)
    typed = [kind for kind in plain if kind is not int]
    if len(typed) == 1 and arrays.dtype_name(np.dtype(typed[0])) in (*dtypes.FLOATS, "uint64"):
        plain = typed
    try:
        return arrays.dtype_name(np.result_type(*plain))
    except TypeError:
        raise UnsuitableError(
            "numbers of one type", " and ".join(sorted(k.__name__ for k in kinds))
        ) from None


def _usable(kind: type) -> bool:
    """Whether NumPy knows it, which it does not for a subclass such as an `IntEnum`."""
    return issubclass(kind, np.generic) or kind in (bool, int, float, complex)


def number_pieces(numbers: Iterable[object], found: str) -> Iterator[np.ndarray]:
    """Numbers that are to fit `found` exactly, as arrays of it."""
    for group in groups(numbers):
        try:
            with np.errstate(over="ignore"):
                piece = np.array(group, dtypes.in_numpy(found))
        except (OverflowError, TypeError):
            piece = None
        if piece is None or (piece.dtype.kind not in "biu" and _rounded(group, piece)):
            raise UnsuitableError(f"numbers that {found} holds exactly", "an integer too large for it")
        yield piece


def _rounded(numbers: Iterable[object], piece: np.ndarray) -> bool:
    pairs = zip(numbers, piece.tolist(), strict=True)
    return any(isinstance(given, int | np.integer) and int(given) != kept for given, kept in pairs)


def as_array(values: Sequence[object]) -> np.ndarray:
    """A list as one array, unless NumPy would unmask or round some of it. Strings stay objects."""
    ndim, kinds = nesting([values])
    if text.dtype_of(kinds - {NONE}):
        return np.array(values, object)
    if not all_numbers(kinds):
        for entry in list_elements([values], ndim):
            arrays.checked(entry)
    array: np.ndarray = arrays.checked(values)
    given = np.array(values, object).flat if array.dtype.kind in "fc" else None
    if given is not None and _rounded(given, array.ravel()):
        raise UnsuitableError(f"numbers that {array.dtype} holds exactly", "an integer too large for it")
    return array


def nesting(rows: Sequence[object]) -> tuple[int, set[type]]:
    """How many axes rows that are lists have, and the types of what lies innermost."""
    level: Iterable[Any] = rows
    for ndim in range(1, MAX_ROW_NDIM + 1):
        kinds = set(map(type, _chain(level)))
        if not (kinds and all_sequences(kinds)):
            return ndim, kinds
        level = list({id(inner): inner for inner in _chain(level)}.values())  # a cycle must not multiply
    raise UnsuitableError(
        f"lists nested at most {MAX_ROW_NDIM} deep", "deeper ones, or one that contains itself"
    )


def list_elements(rows: Iterable[Any], ndim: int) -> Iterable[Any]:
    for _ in range(ndim):
        rows = _chain(rows)
    return rows


def list_shapes(rows: Sequence[Sequence[object] | None], ndim: int) -> Iterator[np.ndarray]:
    for group in groups(rows):
        yield np.array([(-1,) * ndim if row is None else _list_shape(row, ndim) for row in group], np.int64)


def _list_shape(row: Sequence[object], ndim: int) -> tuple[int, ...]:
    shape = [len(row)]
    for axis in range(1, ndim):
        lengths = set(map(len, list_elements([row], axis)))
        if len(lengths) > 1:
            got = f"lists of {min(lengths)} and {max(lengths)} in one row"
            raise UnsuitableError("each row to be a rectangular array", got, "Pad or flatten them")
        shape.append(max(lengths, default=0))
    return tuple(shape)


def text_shapes(rows: Iterable[text.Row | None]) -> Iterator[np.ndarray]:
    for lengths in groups(-1 if row is None else _text_nbytes(row) for row in rows):
        yield np.array(lengths, np.int64)[:, None]


def _text_nbytes(row: text.Row) -> int:
    if isinstance(row, bytes) or (isinstance(row, str) and row.isascii()):
        return len(row)
    return sum(map(len, text.encoded(row)))


def text_pieces(rows: Iterable[text.Row | None]) -> Iterator[np.ndarray]:
    pending = bytearray()
    for data in _chain(map(text.encoded, filter(None, rows))):
        pending += data
        if len(pending) >= _TEXT_STEP:
            yield np.frombuffer(pending, np.uint8)
            pending = bytearray()
    yield np.frombuffer(pending, np.uint8)


def most_text_nbytes(rows: Iterable[text.Row | None]) -> int:
    return sum(
        4 * len(row) if isinstance(row, str | bytes) else _text_nbytes(row) for row in filter(None, rows)
    )


def _chain(iterables: Iterable[Iterable[T] | None]) -> Iterator[T]:
    return itertools.chain.from_iterable(filter(None, iterables))
