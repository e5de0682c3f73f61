"""A column's published shard files: opening one, and proving that it is the one the commit means."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spillcache._base.errors import CorruptCacheError, StaleCacheError, damaged
from spillcache._store.files.store import File, Readable, ReplacedError, read_whole
from spillcache._store.format import FormatError, codec, filenames, record_file, shard
from spillcache._store.format.grid import Grid
from spillcache._store.format.parsing import MAX_NBYTES
from spillcache._store.format.record import Author, ColumnRecord, Role, author_of


class PartId(NamedTuple):
    id: str
    slot: str
    generation: int
    token: int = 0  # its writer's


class _DivergedError(FormatError):
    def __init__(self, column: ColumnRecord, row: int) -> None:
        super().__init__("it is not of this commit, but of a copy of the cache that was continued separately")
        self.column, self.row = column, row


def label(path: str | None, role: Role) -> str:
    """A column, for messages."""
    if path is None:
        return f"the cache's {role}"
    return f"field {path!r}" if role == Role.DENSE else f"the {role} of field {path!r}"


class OpenShard(NamedTuple):
    file: File
    entries: np.ndarray  # its index
    generation: int
    authors: tuple[Author, ...] = ()

    def fetch(self, chunks: Sequence[int], grid: Grid) -> Iterator[bytes]:
        """The stored form of these chunks, which are numbered as in the column."""
        ranges = []
        for chunk in chunks:
            ranges.append(self.entries[chunk % grid.shard_chunks].tolist())
            if ranges[-1][1] > grid.chunk_nbytes + codec.MAX_OVERHEAD:
                raise FormatError("its index lacks a chunk, or gives one an impossible size")
        return self.file.read(ranges)


class ColumnFiles:
    """The shard files of one column: their names, their stamps, and the errors that name them."""

    def __init__(self, store: Readable, part: PartId, directories: Sequence[str], label: str) -> None:
        """`directories` are those that the files may lie in, in the order that they move through them."""
        self.store = store
        self.part = part
        self.directories = directories
        self.label = label

    def name(self, number: int, grid: Grid, directory: int = 0) -> str:
        return f"{self.directories[directory]}/{filenames.shard(number, len(grid.row_shape))}"

    def open(self, column: ColumnRecord, grid: Grid, number: int, rows: int) -> OpenShard:
        """Open a shard that must hold its share of the column's first `rows` rows."""
        file, header = self._header(number, grid)
        index, stamp = shard.parse_header(header, grid.shard_chunks)
        if (stamp.part.hex(), stamp.column, stamp.shard) != (self.part.id, column.id, number):
            raise FormatError("its stamp is that of another shard")
        rows = min(rows, (number + 1) * grid.shard_rows)
        wanted = author_of(column.authors, rows - 1)
        if stamp.rows < rows or stamp.generation < wanted.generation:
            raise FormatError("it is older than the commit")
        authors: tuple[Author, ...] = ()
        if stamp.generation:
            authors = shard.parse_trailer(next(file.read([(shard.end_of(index), shard.MAX_TRAILER_NBYTES)])))
        # A writer has one history, so if it wrote the last row in both, all the rows before agree too.
        found = author_of(authors, rows - 1)
        if found != wanted if wanted.token else found.generation not in (0, wanted.generation):
            raise _DivergedError(column, rows - 1)
        return OpenShard(file, index, stamp.generation, authors)

    def stamp(self, column: int, number: int, rows: int) -> shard.Stamp:
        """For a shard that this part's writer is publishing."""
        return shard.Stamp(bytes.fromhex(self.part.id), column, self.part.generation, number, rows)

    def trailer(self, found: ColumnRecord, number: int, inherited: Sequence[Author]) -> bytes:
        """For the same. `inherited` are the authors in the shard that the writer found unfilled."""
        if not self.part.generation:
            return b""
        earlier = inherited if number == found.rows // found.shard_rows else ()
        return shard.pack_trailer([*(o for o in earlier if o.first < found.rows), self._author(found)])

    def authors(self, found: ColumnRecord, rows: int) -> tuple[Author, ...]:
        """Those of a column that this part's writer has grown to `rows` rows."""
        if not self.part.generation or rows <= found.rows:
            return found.authors
        # An earlier resume within the same shard says nothing that this one does not, but to a `Mark`.
        has_marks = self.label == label(None, Role.BATCHES)
        shard_start = found.rows - (0 if has_marks else found.rows % found.shard_rows)
        return (*(author for author in found.authors if author.first < shard_start), self._author(found))

    def _author(self, found: ColumnRecord) -> Author:
        return Author(self.part.generation, found.rows, self.part.token)

    def is_later(self, opened: OpenShard) -> bool:
        """Whether a later writer than this part's published it."""
        return opened.generation > self.part.generation

    def explain(self, error: Exception, grid: Grid, number: int, rows: int) -> Exception:
        """What to raise for a shard that could not be read."""
        if not isinstance(error, FormatError | FileNotFoundError | IsADirectoryError | ReplacedError):
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            return kind(getattr(error, "errno", None), f"reading {self._found(number, grid)}: {error}")
        if self._replaced(error):
            return self.stale()
        first = number * grid.shard_rows
        problem = "it is missing" if isinstance(error, FileNotFoundError) else error
        return damaged(
            f"{self._found(number, grid)} is damaged: {problem}. It holds rows {first:,} to "
            f"{min(rows, first + grid.shard_rows) - 1:,} of {self.label}.",
            "Restore that file from a copy, or have spillcache.repair(path) forget its samples.",
        )

    def implausible(self) -> CorruptCacheError:
        """What to raise for bookkeeping that passes its checksums and still cannot be true."""
        where = self.store.locate(self.directories[0])
        return CorruptCacheError(
            f"{where} is damaged: there are impossible values in {self.label}. Restore it from a copy."
        )

    def stale(self) -> StaleCacheError:
        return StaleCacheError(
            f"the cache at {self.store.root} was replaced or removed after this view was made. Open it again."
        )

    def _header(self, number: int, grid: Grid, directory: int = 0) -> tuple[File, bytes]:
        try:
            file = self.store.open(self.name(number, grid, directory))
            return file, next(file.read([(0, shard.header_nbytes(grid.shard_chunks))]))
        except FileNotFoundError:
            if directory + 1 == len(self.directories):
                raise
        return self._header(number, grid, directory + 1)

    def _found(self, number: int, grid: Grid) -> str:
        moved = len(self.directories) > 1 and self.store.names(self.directories[-1])
        return self.store.locate(self.name(number, grid, -1 if moved else 0))

    def _replaced(self, error: Exception) -> bool:
        """Whether the record has moved on too, so that the view is at fault and not the file."""
        with contextlib.suppress(FormatError):
            try:
                data = read_whole(self.store, filenames.record(self.part.slot), MAX_NBYTES)
            except FileNotFoundError:
                return True
            now = record_file.parse(data)
            if now.id == self.part.id and isinstance(error, _DivergedError):
                return not any(
                    author_of(column.authors, error.row) == author_of(error.column.authors, error.row)
                    for *_, column in now.places()
                    if column.id == error.column.id and column.rows > error.row
                )
            return now.id != self.part.id
        return False
