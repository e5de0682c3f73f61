"""A running checksum of each input, for a run that has no index. It is the same wherever batches are cut."""

from dataclasses import dataclass, field

import google_crc32c
import numpy as np

from spillcache._predict.loading import contents
from spillcache._predict.store import Facts

_HEAD_ROWS = 16  # the first rows have a checksum each
_LEAST_ROWS = 4  # fewer may escape a random augmentation
_MAX_INPUTS = 256


@dataclass
class _Input:
    crc: int = 0
    num_rows: int = 0
    readable: bool = True
    head: list[int] = field(default_factory=list)
    first: tuple[tuple[int, ...], int] | None = None  # the shape and the checksum that it began with
    padded: bool = False  # its rows have had other shapes
    varies: bool = False  # among the samples, unlike a constant, a count of the batches or a place in one

    def add(self, array: np.ndarray | None, has_rows: bool) -> None:
        if array is None:
            self.readable = False
            return
        rows = contents.as_bytes(array)
        self.crc = google_crc32c.extend(self.crc, rows.reshape(-1))
        self.head += map(google_crc32c.value, rows[: _HEAD_ROWS - len(self.head)])
        if self.first is None:
            self.first = array.shape, self.crc
            self.varies = has_rows and len(set(self.head)) > 1
        elif self.num_rows == self.first[0][0] or not self.varies:  # a second batch shows more than one
            repeats = contents.checksum(array) == self.first[1] or len(array) != self.first[0][0]
            self.varies = has_rows and (not repeats or (self.varies and len(array) != self.first[0][0]))
        self.padded |= array.shape[1:] != self.first[0][1:]
        self.num_rows += len(rows)


class Checksums:
    """Of the batches so far. Tensors on a GPU count only with `fetch`, since reading them waits for it."""

    def __init__(self, *, fetch: bool) -> None:
        self._fetch = fetch
        self._inputs: dict[str, _Input] = {}

    def add(self, batch: object, *, countable: bool) -> None:
        """`countable`: every value of the whole batch has a row for each sample."""
        for path, value in contents.values(batch, fold=not countable):
            if path not in self._inputs and len(self._inputs) >= _MAX_INPUTS:
                path = "/..."
            has_rows = "*" in path or not np.isscalar(value)
            self._inputs.setdefault(path, _Input()).add(contents.as_array(value, self._fetch), has_rows)

    def to_json(self) -> Facts:
        """For each readable input: its count of rows, their checksum, and those of the first few."""
        return {
            path: [each.num_rows, each.crc, list(each.head)] if each.readable else None
            for path, each in self._inputs.items()
        }

    def begins_as(self, stored: Facts) -> bool:
        """Whether every input's rows so far are the stored ones."""
        pairs = ((stored[path][2], each.head) for path, each in self._inputs.items() if stored.get(path))
        return all(old[: len(new)] == new[: len(old)] for old, new in pairs)

    def matches(self, stored: Facts) -> bool:
        now = self.to_json()
        return now == stored and None not in now.values()

    def tells_apart(self, stored: Facts) -> bool:
        """Whether an input that varies among the samples is the same again, such as an id or a label."""
        now = self.to_json()
        return any(
            each.varies and now[path] and now[path] == stored.get(path) for path, each in self._inputs.items()
        )

    def changes(self, stored: Facts, recut: bool) -> dict[str, str]:
        """The inputs that show other samples, and how. One that differs from the start may just be random."""
        found = {}
        for path, now in self.to_json().items():
            old, each = stored.get(path), self._inputs[path]
            if not (old and now and each.first) or old == now or (recut and each.padded):
                continue
            begun = max(each.first[0][0], _LEAST_ROWS)
            gone = [row for row, new in zip(old[2], each.head, strict=False) if row != new]
            if old[2][:begun] == each.head[:begun] or 0 < 8 * len(gone) <= len(old[2]):
                found[path] = "begins as it did, and then differs"
            elif (
                len(set(old[2])) == len(old[2]) and 2 * sum(row in each.head for row in gone) >= len(gone) > 0
            ):
                found[path] = "has its rows in another order"
        return found
