"""Proof that a loader gives the same samples again, for a run that resumes by count.

A run keeps a checksum of each value of its batches, such as the images or the labels. A resumed run takes
them again over what it skips. If all agree, that is proof. If some differ, as under random augmentation, one
that agrees must tell the samples apart, and those that differ must not be the old rows in new places.
"""

import datetime
import inspect
import itertools
import numbers
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import google_crc32c
import numpy as np

from spillcache._base.errors import UnsuitableError
from spillcache._base.tensors import is_array, is_tensor
from spillcache._batch import arrays, structure
from spillcache._predict import samples
from spillcache._store.format import names

_HEAD_ROWS = 16  # the first rows have a checksum each, by which they are known if they move
_MAX_STUDIED_ROWS = 1 << 18
_MAX_VALUES = 256
_PLAIN = (str, bytes, numbers.Number, os.PathLike, range, slice, datetime.date)
# An object of the caller's may refer to anything, such as its whole data set.
_OBJECT_DEPTH, _OBJECT_MEMBERS, _OBJECT_NBYTES = 4, 1024, 1 << 26


@dataclass
class _Value:
    crc: int = 0
    num_rows: int = 0
    first_batch_rows: int = 0
    readable: bool = True
    rows: list[int] = field(default_factory=list)  # a checksum for each of the first

    def add(self, rows: np.ndarray | None, most_rows: int) -> None:
        if rows is None:
            self.readable = False
            return
        self.crc = google_crc32c.extend(self.crc, rows.reshape(-1))  # the same wherever the batches are cut
        self.rows += map(google_crc32c.value, rows[: most_rows - len(self.rows)])
        self.num_rows += len(rows)


class Checksums:
    """Of the batches so far. Tensors on a GPU count only with `fetch`, since reading them waits for it."""

    def __init__(self, *, fetch: bool, study: bool = False) -> None:
        self._fetch = fetch
        self._most_rows = _MAX_STUDIED_ROWS if study else _HEAD_ROWS
        self._values: dict[str, _Value] = {}
        self._num_batches = 0

    def add(self, batch: Any, *, countable: bool) -> None:
        """`countable`: every value of the whole batch has a row for each sample."""
        for path, value in _values(batch, "", fold=not countable):
            if path not in self._values:
                path = path if len(self._values) < _MAX_VALUES else "..."
                self._values.setdefault(path, _Value())
            self._values[path].add(_rows(value, self._fetch), self._most_rows)
        if not self._num_batches:
            for value in self._values.values():
                value.first_batch_rows = value.num_rows
        self._num_batches += 1

    def stop_studying(self) -> None:
        self._most_rows = _HEAD_ROWS
        for value in self._values.values():
            del value.rows[_HEAD_ROWS:]

    def to_json(self) -> dict[str, Any]:
        """For each readable path: its count of rows, their checksum, and those of the first few."""
        return {
            path: [value.num_rows, value.crc, value.rows[:_HEAD_ROWS]] if value.readable else None
            for path, value in self._values.items()
        }

    def doubt(self, stored: Any, skipped: Any, *, num_samples: int | None, shuffled: bool) -> str | None:
        """What keeps `skipped` from being the samples of `stored`, given that their `to_json` differ.

        These checksums have studied the skipped batches, and perhaps a few more. `num_samples` is how many
        were skipped, if they could be counted.
        """
        same = [path for path in stored if stored[path] and stored[path] == skipped.get(path)]
        other = [path for path in stored | skipped if path not in same]
        for path in other:
            if stored.get(path) and path in self._values and _moved(stored[path][2], self._values[path].rows):
                return f"the rows of {_named(path)} come in another order"
        for path in same:
            num_rows = stored[path][0]
            if num_samples in (None, num_rows) and _identifies(
                self._values[path], num_rows, countable=num_samples is not None, need_ids=shuffled
            ):
                return None
        how = (
            "differs" if stored.get(other[0], True) and skipped.get(other[0], True) else "cannot be compared"
        )
        return f"{_named(other[0])} {how}, and no value that is the same again tells the samples apart"


def _identifies(value: _Value, num_rows: int, *, countable: bool, need_ids: bool) -> bool:
    """Whether other samples would have given other rows."""
    rows, period = value.rows, value.first_batch_rows
    if need_ids and _counts_up(rows[:_HEAD_ROWS]):  # shuffled ids do not, so it numbers them as they come
        return False
    if len(rows) > period and rows[period:] == rows[: len(rows) - period]:  # every batch has the same
        if not countable or _are_distinct(rows[:period]):  # an input that all share, or places in the batch
            return False
    elif len(rows) > 1 and _are_distinct(rows[:256]):
        return True
    return not need_ids and num_rows >= 4 and len(set(rows[:num_rows])) > 1


def _counts_up(rows: list[int]) -> bool:
    counters = (np.arange(first, first + len(rows))[:, None].view(np.uint8) for first in (0, 1))
    return any(rows == list(map(google_crc32c.value, counter)) for counter in counters)


def _moved(head: list[int], rows: list[int]) -> bool:
    """Whether most of the first rows that are not in their place turn up in another."""
    gone = [row for row, now in zip(head, rows, strict=False) if row != now]
    counts = Counter(rows)
    found = [counts[row] for row in gone]
    # Rows that recur, such as the offsets of a random crop, turn up anywhere.
    return _are_distinct(head) and max(found, default=0) == 1 and 2 * sum(found) >= len(found)


def _are_distinct(rows: list[int]) -> bool:
    return len(set(rows)) == len(rows)


def _named(path: str) -> str:
    return f"the batch's {path[1:]!r}" if path else "the batch"


def _values(value: Any, path: str, fold: bool, objects: int = 0) -> Iterator[tuple[str, Any]]:
    """The values of a batch, by path. With `fold`, like entries of a list share one, as samples do."""
    if is_tensor(value) and value.is_nested:
        value = list(value.unbind())
    elif isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    members = (
        None
        if samples.is_plain_list(value) and structure.members(value) is None
        else structure.children(value)
    )
    if members is None and not _is_data(value) and (attributes := _attributes(value)) is not None:
        members, objects = attributes.items(), objects + 1
    if members is None:
        yield path, object() if objects and getattr(value, "nbytes", 0) > _OBJECT_NBYTES else value
    elif objects > _OBJECT_DEPTH or path.count("/") > names.MAX_DEPTH:
        yield path, object()
    else:
        folded = fold and isinstance(value, list | tuple) and len(set(map(_kind, value[:64])) - {None}) == 1
        for key, member in itertools.islice(members, _OBJECT_MEMBERS if objects else None):
            yield from _values(member, f"{path}/{'*' if folded else key}", fold, objects)


def _attributes(value: Any) -> dict[str, Any] | None:
    declared = (vars(kind).items() for kind in type(value).__mro__ if "__slots__" in vars(kind))
    slots = (name for name, slot in itertools.chain(*declared) if inspect.ismemberdescriptor(slot))
    found = {name: getattr(value, name, None) for name in slots}
    return found | vars(value) if hasattr(value, "__dict__") else found or None


def _kind(value: Any, depth: int = 3) -> Any:
    if isinstance(value, list | tuple) and depth:
        return frozenset(_kind(entry, depth - 1) for entry in value[:8]) or None
    if isinstance(value, dict):
        return frozenset(value)
    return (
        None if value is None else (type(value), str(getattr(value, "dtype", "")), getattr(value, "ndim", 0))
    )


def _is_data(value: Any) -> bool:
    plain = value is None or isinstance(value, _PLAIN)
    return plain or is_array(value) or hasattr(type(value), "__array_interface__")


def _rows(value: Any, fetch: bool) -> np.ndarray | None:
    """Its bytes, with a row for each of its own. `None` if they cannot be read."""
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
        array = np.array([google_crc32c.value(repr(row).encode()) for row in array.tolist()], np.uint32)
    return np.ascontiguousarray(array).reshape(len(array), array[:1].size).view(np.uint8)
