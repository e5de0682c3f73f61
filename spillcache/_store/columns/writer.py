"""A column that is being written: its blocks in RAM, and its shards that are not final yet."""

import dataclasses
import os
import sys
import threading
from collections.abc import Iterator

import numpy as np

from spillcache._base.errors import IncompleteCacheError
from spillcache._store.columns.blocks import Block, mapped_nbytes
from spillcache._store.columns.pool import BlockPool
from spillcache._store.columns.shard_reader import ColumnFiles, OpenShard
from spillcache._store.columns.shard_writer import Encoded, ShardWriter
from spillcache._store.columns.sizing import Size
from spillcache._store.files.local import Folder
from spillcache._store.format import FormatError, codec, filenames
from spillcache._store.format.record import Author, ColumnRecord

_SAMPLE_NBYTES = 1 << 18  # of the chunks that a codec is chosen by
_SMALL_PIECE_SIZE = 1 << 13  # below this, choosing how to copy takes longer than a second copy would


class ColumnWriter:
    """Appends rows to blocks in RAM, and writes full blocks to shards.

    The methods are grouped by the threads that may call them.
    """

    def __init__(
        self, found: ColumnRecord, size: Size, files: ColumnFiles, folder: Folder, pool: BlockPool
    ) -> None:
        """`found` is the column as this writer found it: empty, unless the part is being resumed."""
        self.size = size
        self.grid = size.grid
        self.rows = found.rows  # with those of a batch that is still being appended
        self.accepted_rows = found.rows  # these can no longer be rolled back; it may lag
        self.committed_rows = found.rows
        self.ended = False
        self.blocks: dict[int, Block] = {}  # by first chunk
        self.id = found.id
        self._found = found
        self._inherited: tuple[Author, ...] = ()  # the authors in the shard that it found unfilled
        self._files = files
        self._folder = folder
        self._pool = pool
        self._pid = os.getpid()
        self._position = found.rows * self.grid.row_size
        self._open: Block | None = None
        self._shards: dict[int, ShardWriter] = {}  # a shard that was begun and is not here is final
        self._final_nbytes = found.disk_nbytes
        self._encoder = codec.Encoder(found.codec)
        self._encoder_settled = False
        self._choosing = threading.Lock()

    # The appending thread

    def append(self, rows: np.ndarray) -> None:
        self.extend(rows)
        self.rows += len(rows)

    def extend(self, piece: np.ndarray) -> None:
        """Copy in the next elements. Whoever calls this adds to `rows`."""
        while size := piece.size:
            block = self._open or self._open_block()
            at, room = self._position - block.start, block.stop - self._position
            if size < room:
                if size < _SMALL_PIECE_SIZE:
                    block.data[at : at + size] = piece.ravel()
                else:
                    block.put(at, piece)
                self._position += size
                return
            if piece.flags.c_contiguous:
                piece = piece.reshape(-1)
            # Strided data is cut along its leading axes, so that it is never copied twice.
            head = piece[: room // (size // len(piece))]
            if not len(head):
                self.extend(piece[0])
                piece = piece[1:]
                continue
            block.put(at, head)
            self._position += head.size
            piece = piece[len(head) :]
            if head.size == room:
                self._open = None
                self._pool.filled(self, block)

    def truncate(self, rows: int) -> None:
        """Forget everything past the first `rows` rows. The workers must be idle."""
        position = rows * self.grid.row_size
        self._open = None
        for first, block in list(self.blocks.items()):
            if block.start >= position:
                del self.blocks[first]
            elif block.stop > position:
                block.clean = False
                self._open = block
        for number in [number for number in self._shards if number >= self.grid.shards_for(rows)]:
            self._shards.pop(number).discard()
        self.rows = self.accepted_rows = rows
        self._position = position

    def resume(self) -> None:
        """Take up the last shard where the commit left it."""
        number, rest = divmod(self.rows, self.grid.shard_rows)
        if rest and self.grid.row_size:
            last = self._published(number)
            self._inherited = last.authors
            writer = self._shard(number)
            writer.adopt(last.entries, self._full_chunks(self.rows) % self.grid.shard_chunks, self.rows)
            self._final_nbytes = max(0, self._final_nbytes - writer.nbytes)
            if self.grid.start(self._next_chunks().start) < self._position:
                self._open_block()

    def end(self, *, release: bool) -> None:
        """No more will be appended. `release`: all is committed, so readers need nothing from here."""
        self.ended = True
        if release:
            self._final_nbytes = self.disk_nbytes
            self._shards = {}
            self.blocks, self._open = {}, None

    def full_blocks(self) -> list[Block]:
        return [block for block in list(self.blocks.values()) if block.stop <= self._position]

    def _next_chunks(self) -> range:
        """The chunks of the block that the next element belongs in."""
        return self.block_chunks(self.grid.chunk_at(self._position))

    def _open_block(self) -> Block:
        grid, chunks = self.grid, self._next_chunks()
        memory = self._pool.allocate(mapped_nbytes(len(chunks) * grid.chunk_nbytes))
        block = Block(memory, grid.dtype, chunks, grid.start(chunks.start), grid.start(chunks.stop))
        self._shard(chunks.start // grid.shard_chunks)
        if block.start < self._position:  # after a resume, or a rollback that went back past a spill
            self._reload(block)
        self._open = self.blocks[chunks.start] = block
        return block

    def _reload(self, block: Block) -> None:
        grid = self.grid
        number = block.chunks.start // grid.shard_chunks
        chunks = range(block.chunks.start, grid.chunks_for(self._position // grid.row_size))
        whole = np.empty(grid.chunk_shape, grid.dtype)
        try:
            source = self.open_working(number) or self._published(number)
            for chunk, stored in zip(chunks, source.fetch(chunks, grid), strict=True):
                codec.decode(stored, self._found.codec is not None, grid.chunk_nbytes, whole)
                window = grid.window(block.data, block.start, chunk)
                window[...] = whole[*map(slice, window.shape)]
        except FormatError as error:
            raise self._files.explain(error, grid, number, self.rows) from None

    def _published(self, number: int) -> OpenShard:
        try:
            return self._files.open(self._found, self.grid, number, self._found.rows)
        except (FormatError, FileNotFoundError) as error:
            raise self._files.explain(error, self.grid, number, self.rows) from None

    def _shard(self, number: int) -> ShardWriter:
        if number not in self._shards:
            part = self._files.part
            working = filenames.working(part.slot, f"{part.generation}-{self.id}-{number}")
            name = self._files.name(number, self.grid)
            self._shards[number] = ShardWriter(self._folder, name, working, self.grid.shard_chunks)
        return self._shards[number]

    # The workers

    def write(self, block: Block) -> None:
        """Put a full block on disk, unless it is there, and publish the shards that are now complete."""
        with block.writing:
            if not block.clean:
                writer = self._shards[block.chunks.start // self.grid.shard_chunks]
                with writer.add(self._encode(block, self._unsaved(block, writer))):
                    block.clean = True
        for number, writer in list(self._shards.items()):
            end = (number + 1) * self.grid.shard_rows
            if end > self.accepted_rows:
                break
            # The other workers go on writing, and do not queue behind this one's sync.
            if not any(self._unwritten(number, end)) and writer.finishing.acquire(blocking=False):
                try:
                    self._publish(number, end)
                finally:
                    writer.finishing.release()

    def publish(self, rows: int) -> None:
        """Have the first `rows` rows in published files."""
        position = rows * self.grid.row_size
        for block in self.full_blocks():
            if not block.clean and block.stop <= position:
                self.write(block)  # in most cases this only waits for the worker that is at it
        for number in list(self._shards):
            if number < self.grid.shards_for(rows):
                self._publish(number, min(rows, (number + 1) * self.grid.shard_rows))

    def _publish(self, number: int, rows: int) -> None:
        writer = self._shards.get(number)
        if writer is None:
            return
        with writer.paused():  # while it is held, no block of this shard turns clean, so none is evicted
            if writer.published_rows >= rows:
                return
            unwritten = (
                self._encode(block, self._unsaved(block, writer, self.grid.chunks_for(rows)), rows)
                for block in self._unwritten(number, rows)
            )
            trailer = self._files.trailer(self._found, number, self._inherited)
            full = self._full_chunks(rows) - number * self.grid.shard_chunks
            writer.publish(self._files.stamp(self.id, number, rows), trailer, unwritten, full)
            if rows == (number + 1) * self.grid.shard_rows and not any(self._unwritten(number, rows)):
                self._final_nbytes += writer.nbytes
                del self._shards[number]

    def committed(self, rows: int) -> None:
        """A commit that counts `rows` rows is durable."""
        self.committed_rows = rows
        for writer in list(self._shards.values()):
            writer.committed(rows)

    def discard_spares(self) -> None:
        for writer in list(self._shards.values()):
            writer.discard_spare()

    def _full_chunks(self, rows: int) -> int:
        return rows // self.grid.chunk_rows * self.grid.band_chunks

    def _unsaved(self, block: Block, writer: ShardWriter, limit: int = sys.maxsize) -> range:
        """A block's chunks, less those that were full when their shard was last published."""
        saved = self._full_chunks(writer.published_rows)
        return range(max(block.chunks.start, saved), min(block.chunks.stop, limit))

    def _unwritten(self, number: int, rows: int) -> Iterator[Block]:
        firsts = range(number * self.grid.shard_chunks, self.grid.chunks_for(rows), self.size.block_chunks)
        return (block for block in map(self.blocks.get, firsts) if block and not block.clean)

    def _encode(self, block: Block, chunks: range, rows: int | None = None) -> Encoded:
        """Any row past the first `rows` is stored as zeros."""
        grid, memory = self.grid, self._pool.encoding_buffer(self.size.encoded_nbytes)
        with self._choosing:  # or the size on disk would depend on which worker chose last
            if not self._encoder_settled:
                # Blosc frames describe themselves, so a choice made from a few rows can be improved on.
                step = -(-len(chunks) // max(1, _SAMPLE_NBYTES // grid.chunk_nbytes))
                sample = [
                    grid.extract(block.data, block.start, at, rows) for at in chunks[(step - 1) // 2 :: step]
                ]
                self._encoder = codec.choose(self._found.compression, self._found.dtype, sample, memory)
                self._encoder_settled = len(chunks) > 1 or rows is None
        lengths: list[int] = []
        room = memory
        for data, edges in grid.unpadded(block.data, block.start, chunks, rows):
            lengths += (more := self._encoder.encode(data, edges, grid.chunk_size, room))
            room = room[sum(more) :]
        return Encoded(chunks.start % grid.shard_chunks, lengths, memory)

    # Any thread

    @property
    def disk_nbytes(self) -> int:
        return self._final_nbytes + sum(writer.nbytes for writer in list(self._shards.values()))

    def describe(self, rows: int) -> ColumnRecord:
        authors = self._files.authors(self._found, rows)
        return dataclasses.replace(
            self._found, rows=rows, codec=self._encoder.codec, disk_nbytes=self.disk_nbytes, authors=authors
        )

    def serves(self, rows: int) -> bool:
        """Whether a view of the first `rows` rows must look here, and not only in the published files."""
        if os.getpid() == self._pid:
            return bool(self._shards or self.blocks) or rows > self.committed_rows
        if rows > self.committed_rows and not self.ended:
            raise IncompleteCacheError(
                "this view holds rows that its writer has not committed, so a forked process cannot use it. "
                "Call cache.flush() or cache.close() before the fork."
            )
        return rows > self.committed_rows

    def block_chunks(self, chunk: int) -> range:
        within = chunk % self.grid.shard_chunks
        first = chunk - within % self.size.block_chunks
        return range(first, min(first + self.size.block_chunks, chunk - within + self.grid.shard_chunks))

    def is_writing(self, number: int) -> bool:
        return number in self._shards

    def open_working(self, number: int) -> OpenShard | None:
        """The working file of a shard, if it has one. Else the published file has all that was written."""
        writer = self._shards.get(number)
        if writer is None:
            return None
        entries, working = writer.entries.copy(), writer.working  # in this order: a later file has all these
        try:
            return (
                OpenShard(self._folder.open(working), entries, self._files.part.generation)
                if working
                else None
            )
        except FileNotFoundError:
            return None
