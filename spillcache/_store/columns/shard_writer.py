"""A shard that is still being written."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from spillcache._store.columns.blocks import round_up
from spillcache._store.files.local import ALIGNMENT, Folder
from spillcache._store.format import shard

# Below this, padding to the alignment would waste more than direct I/O saves.
_LEAST_ALIGNED_NBYTES = 1 << 17


class Encoded(NamedTuple):
    """Consecutive chunks of a shard, end to end at the start of page-aligned memory."""

    first: int
    lengths: list[int]
    memory: np.ndarray

    def enter(self, entries: np.ndarray, offset: int) -> int:
        """Note in `entries` that they were written at `offset`, and return where they end."""
        edges = list(itertools.accumulate(self.lengths, initial=offset))
        entries[self.first : self.first + len(self.lengths)] = list(zip(edges, self.lengths, strict=False))
        return edges[-1]


class _Spare(NamedTuple):
    """The version before the published one, under the name of the next working file."""

    lasting_end: int
    retired: bool = False  # a commit has replaced it for good, so no power cut can bring it back


class ShardWriter:
    """Chunks are added to a working file in any order. Publishing renames that file into place.

    A published file is never changed, so the next chunk starts a new working file as a copy. Frequent commits
    would copy the same bytes again and again. So the file that was replaced last is kept as a spare, and
    if no one can see it any more, it is the next working file and needs only the chunks that it lacks.

    Several workers may `add` at once. Call `publish` only within `paused`, which waits for those writes.
    """

    def __init__(self, folder: Folder, name: str, working_prefix: str, chunks: int) -> None:
        self.lock = threading.Condition()  # only workers take it
        self.finishing = threading.Lock()  # held by the worker that found the shard complete
        self.name = name
        self.working: str | None = None
        self.entries = shard.empty_entries(chunks)
        self.end = self._header_nbytes = shard.header_nbytes(chunks)
        self.published_rows = 0
        self.published_nbytes = 0
        self._folder = folder
        self._working_prefix = working_prefix
        self._versions = 0
        self._writing = 0
        self._spare: _Spare | None = None
        self._lasting_end = 0  # up to here, every later version has the bytes of the published file

    @property
    def nbytes(self) -> int:
        return max(self.end if self.working else 0, self.published_nbytes)

    def adopt(self, entries: np.ndarray, chunks: int, rows: int) -> None:
        """Carry on from the first `chunks` chunks of the published file, which has this index."""
        self.entries[:chunks] = entries[:chunks]
        self.end = self._lasting_end = shard.end_of(self.entries)
        self.published_nbytes = shard.end_of(entries)
        self.published_rows = rows

    @contextlib.contextmanager
    def add(self, encoded: Encoded) -> Iterator[None]:
        """Write them, and give the caller `lock` once they are in the index. Several may write at once."""
        nbytes = sum(encoded.lengths)
        aligned = nbytes >= _LEAST_ALIGNED_NBYTES
        if aligned:
            padding = bytes(-nbytes % ALIGNMENT)
            encoded.memory.data[nbytes : nbytes + len(padding)] = padding  # NumPy would hand the GIL over
            nbytes += len(padding)
        with self.lock:
            working, offset = self._open(), round_up(self.end, ALIGNMENT if aligned else 1)
            self.end = offset + nbytes
            self._writing += 1
        try:
            self._folder.write(working, offset, encoded.memory[:nbytes], aligned=aligned)
            with self.lock:
                encoded.enter(self.entries, offset)
                yield
        except BaseException:
            with self.lock:
                if self._writing == 1:  # or each retry on a full disk would leave a hole for commits to copy
                    self.end = shard.end_of(self.entries)
            raise
        finally:
            with self.lock:
                self._writing -= 1
                self.lock.notify_all()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Hold `lock`, with no write under way."""
        with self.lock:
            self.lock.wait_for(lambda: not self._writing)
            yield

    def publish(self, stamp: shard.Stamp, trailer: bytes, unwritten: Iterable[Encoded], full: int) -> None:
        """Replace the shard's file with the chunks added so far, and those of blocks still in RAM.

        The first `full` chunks will not change, and keep their place. The rest of those from RAM go past
        `end`, where the next version starts writing, so that commits leave no dead bytes behind.
        """
        working, entries, end = self._open(), self.entries.copy(), self.end
        for encoded in unwritten:
            self._folder.write(working, end, encoded.memory[: sum(encoded.lengths)])
            end = encoded.enter(entries, end)
        if trailer:
            self._folder.write(working, shard.end_of(entries), trailer)
        self._folder.write(working, 0, shard.pack_header(entries, stamp))
        if self.published_rows and full < len(entries) and self._folder.link(self.name, self._next_name()):
            self._spare = _Spare(self._lasting_end)
        self._folder.publish(working, self.name)
        self.entries[:full] = entries[:full]
        self.working = None
        self._lasting_end = shard.end_of(self.entries)
        self.end = max(self.end, self._lasting_end)
        self.published_rows, self.published_nbytes = stamp.rows, end

    def committed(self, rows: int) -> None:
        """The column's first `rows` rows are durable, in the files that were published."""
        with self.lock:
            if self._spare and rows >= self.published_rows:
                self._spare = self._spare._replace(retired=True)

    def discard(self) -> None:
        if self.working:
            self._folder.discard(self.working)
        self.discard_spare()

    def discard_spare(self) -> None:
        if self._spare:
            self._folder.discard(self._next_name())
            self._spare = None

    def _next_name(self) -> str:
        return f"{self._working_prefix}-{self._versions}"

    def _open(self) -> str:
        if self.working is None:
            working, spare, start = self._next_name(), self._spare, 0
            self._spare = None
            if spare and spare.retired and self._folder.is_unseen(working):
                start = spare.lasting_end
            else:
                self._folder.discard(working)  # a spare, or what a copy that failed left behind
            if self.end > self._header_nbytes:
                self._folder.copy(self.name, working, start, self.end)
            self._versions += 1
            self.working = working
        return self.working
