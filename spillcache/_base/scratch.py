"""Scratch files, for what one call has to set aside and read again."""

import mmap
import os
import pickle
import struct
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

import google_crc32c

from spillcache._base import machine
from spillcache._base.errors import CorruptCacheError, WriteError

T = TypeVar("T")

# Before each value: where the one before it under its key begins, or -1; its length; and its CRC32C.
_HEAD = struct.Struct("<qQI")


class Scratch(Generic[T]):
    """Lists of values by key, in a file without a name, which goes with this object or its process.

    Memory holds one number for each key. Any thread may add and read, and a forked child may read.
    """

    def __init__(self, folder: str | None = None) -> None:
        self._folder, self._lock = folder or disk_folder(), threading.Lock()
        self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        self._last: dict[Hashable, int] = {}
        self._end = 0
        weakref.finalize(self, self._file.close)

    def add(self, value: T, key: Hashable = None) -> None:
        data = pickle.dumps(value, 5)
        with self._lock:
            try:
                self._file.seek(self._end)
                self._write(_HEAD.pack(self._last.get(key, -1), len(data), google_crc32c.value(data)))
                self._write(data)
            except OSError as error:
                problem = f"a scratch file in {self._folder} could not be written ({error.strerror})"
                raise WriteError(error.errno, f"{problem}. Free some space there, or set TMPDIR.") from error
            self._last[key], self._end = self._end, self._end + _HEAD.size + len(data)

    def read(self, key: Hashable = None) -> Iterator[T]:
        """The values under `key`, in the order that they were added."""
        records, at = [], self._last.get(key, -1)
        while at >= 0:
            before, nbytes, crc = _HEAD.unpack(self._bytes(at, _HEAD.size))
            self._require(-1 <= before < at and at + _HEAD.size + nbytes <= self._end)
            records.append((at + _HEAD.size, nbytes, crc))
            at = before
        return (self._value(*record) for record in reversed(records))

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]

    def _value(self, start: int, nbytes: int, crc: int) -> T:
        data = self._bytes(start, nbytes)
        self._require(google_crc32c.value(data) == crc)
        value: T = pickle.loads(data)
        return value

    def _bytes(self, start: int, nbytes: int) -> bytes:
        """Forked processes share the file's position, and a mapping needs none."""
        skip = start % mmap.ALLOCATIONGRANULARITY
        with mmap.mmap(
            self._file.fileno(), skip + nbytes, access=mmap.ACCESS_READ, offset=start - skip
        ) as pages:
            return pages[skip:]

    def _require(self, intact: bool) -> None:
        if not intact:
            raise CorruptCacheError(
                f"a scratch file in {self._folder} did not read back as written. Try again."
            )


def disk_folder() -> str:
    """The usual folder for temporary files, or another if that one is held in RAM."""
    # tempfile.gettempdir() proves its answer by writing a file, so it comes last.
    usual = [tempfile.tempdir, *map(os.environ.get, ("TMPDIR", "TEMP", "TMP")), "/tmp", "/var/tmp"]
    for folder in filter(None, [*usual, os.path.expanduser("~/.cache")]):
        if os.access(folder, os.W_OK | os.X_OK) and not machine.memory_backed(folder):
            return os.path.abspath(folder)
    return tempfile.gettempdir()
