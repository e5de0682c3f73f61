"""How a column is cut into chunks, and its chunks grouped into shards.

A band is the chunks that cover the same rows. Chunks are numbered in C order from the start of the
column. An element's position is its place in the column, flattened in C order.
"""

import math
from collections.abc import Iterator

import numpy as np

from spillcache._base.selections import Shape, edges_of, expand_runs, tile_shape

MAX_CHUNK_NBYTES = 1 << 28
MAX_SHARD_CHUNKS = 1 << 22


class Grid:
    def __init__(self, dtype: np.dtype, row_shape: Shape, chunk_shape: Shape, shard_rows: int) -> None:
        self.dtype = dtype
        self.row_shape = row_shape
        self.chunk_shape = chunk_shape
        self.shard_rows = shard_rows
        self.row_size = math.prod(row_shape)
        self.chunk_rows = chunk_shape[0]
        self.chunk_size = math.prod(chunk_shape)
        self.chunk_nbytes = self.chunk_size * dtype.itemsize
        self.band_shape = tuple(max(1, -(-n // c)) for n, c in zip(row_shape, chunk_shape[1:], strict=True))
        self.band_chunks = math.prod(self.band_shape)
        self.shard_chunks = shard_rows // self.chunk_rows * self.band_chunks
        # The last axis that is cut. Along it and the axes after it, a chunk's elements are consecutive.
        self._cut = max((axis + 1 for axis, n in enumerate(self.band_shape) if n > 1), default=0)
        # How many chunks at a time make up one unbroken run of positions.
        self.run_chunks = 1 if math.prod(chunk_shape[: self._cut]) == 1 else self.band_chunks

    @classmethod
    def choose(
        cls, dtype: np.dtype, row_shape: Shape, nbytes: int, chunk_shape: Shape | None, shard_nbytes: int
    ) -> "Grid":
        """A grid with chunks of at most `nbytes`, or of the shape given."""
        extents = tuple(max(n, 1) for n in row_shape)
        if chunk_shape is None:
            # Even shares along the axis that is cut leave the least padding.
            rows, *tile = tile_shape((nbytes, *extents), nbytes // dtype.itemsize)
            chunk_shape = (rows, *(-(-n // -(-n // c)) for n, c in zip(extents, tile, strict=True)))
        else:
            chunk_shape = (chunk_shape[0], *map(min, extents, chunk_shape[1:]))
        band = cls(dtype, row_shape, chunk_shape, chunk_shape[0])
        # A writer holds one shard's index for each column, so it must stay smaller than a chunk.
        chunks = min(-(-shard_nbytes // band.chunk_nbytes), max(128, band.chunk_nbytes // 32))
        return cls(dtype, row_shape, chunk_shape, -(-chunks // band.band_chunks) * band.chunk_rows)

    @property
    def shard_shape(self) -> Shape:
        return (self.shard_rows, *(n * c for n, c in zip(self.band_shape, self.chunk_shape[1:], strict=True)))

    def chunks_for(self, rows: int) -> int:
        """How many chunks hold a part of the first `rows` rows."""
        return -(-rows // self.chunk_rows) * self.band_chunks if self.row_size else 0

    def shards_for(self, rows: int) -> int:
        return -(-rows // self.shard_rows) if self.row_size else 0

    def origin(self, chunk: int) -> Shape:
        """The coordinates of a chunk's first element."""
        coordinates = []
        for count, extent in zip(self.band_shape[::-1], self.chunk_shape[:0:-1], strict=True):
            chunk, cell = divmod(chunk, count)
            coordinates.append(cell * extent)
        return (chunk * self.chunk_rows, *coordinates[::-1])

    def start(self, chunk: int) -> int:
        """The position of a chunk's first element."""
        if self.band_chunks == 1:
            return chunk * self.chunk_rows * self.row_size
        position, *inner = self.origin(chunk)
        for coordinate, length in zip(inner, self.row_shape, strict=True):
            position = position * length + coordinate
        return position

    def chunk_at(self, position: int) -> int:
        """The chunk that holds a position."""
        if self.band_chunks == 1:
            return position // self.chunk_size
        return int(self.locate(np.array([position]))[0][0])

    def window(self, data: np.ndarray, start: int, chunk: int) -> np.ndarray:
        """A chunk without its padding, as a view of `data`, which holds the positions from `start` on."""
        origin = self.origin(chunk)
        inner = [
            min(c, n - o) for c, n, o in zip(self.chunk_shape[1:], self.row_shape, origin[1:], strict=True)
        ]
        if self.run_chunks == 1:
            first = self.start(chunk) - start
            return data[first : first + self.chunk_rows * math.prod(inner)].reshape(-1, *inner)
        first = origin[0] * self.row_size - start
        band = data[first : first + self.chunk_rows * self.row_size].reshape(-1, *self.row_shape)
        return band[:, *(slice(o, o + n) for o, n in zip(origin[1:], inner, strict=True))]

    def extract(self, data: np.ndarray, start: int, chunk: int, rows: int | None = None) -> np.ndarray:
        """A whole chunk out of `data`, flat. Padding, and any row past the first `rows`, is zeros."""
        first_row = chunk // self.band_chunks * self.chunk_rows
        valid = self.chunk_rows if rows is None else min(self.chunk_rows, rows - first_row)
        if self.band_chunks == 1 and valid == self.chunk_rows:
            first = chunk * self.chunk_size - start
            return data[first : first + self.chunk_size]
        window = self.window(data, start, chunk)[:valid]
        if window.shape == self.chunk_shape:
            return np.ascontiguousarray(window).reshape(-1)
        padded = np.zeros(self.chunk_shape, self.dtype)
        padded[*map(slice, window.shape)] = window
        return padded.reshape(-1)

    def unpadded(
        self, data: np.ndarray, start: int, chunks: range, rows: int | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The same for several chunks, less any zeros at their ends: flat arrays, and where each is cut.

        Chunks that are runs of positions come all at once, with nothing copied.
        """
        if self.run_chunks > 1:
            for chunk in chunks:
                yield self.extract(data, start, chunk, rows), np.array([0, self.chunk_size], np.int64)
            return
        if self.band_chunks == 1:
            edges = np.arange(chunks.start, chunks.stop + 1, dtype=np.int64) * self.chunk_size
        else:
            edges = np.fromiter(map(self.start, range(chunks.start, chunks.stop + 1)), np.int64)
        yield data, (edges if rows is None else np.minimum(edges, rows * self.row_size)) - start

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chunk that holds each position, and the offset within it."""
        if self.band_chunks == 1:
            return np.divmod(positions, self.chunk_size)
        rows, rest = np.divmod(positions, self.row_size)
        chunks, offsets = np.divmod(rows, self.chunk_rows)
        inner = np.unravel_index(rest, self.row_shape)
        for coordinates, count, extent in zip(inner, self.band_shape, self.chunk_shape[1:], strict=True):
            chunks = chunks * count + coordinates // extent
            offsets = offsets * extent + coordinates % extent
        return chunks, offsets

    def split_runs(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
        """Cut runs of positions into pieces that are each consecutive within one chunk.

        Returns each piece's start and length, and the run that it came from.
        """
        piece = math.prod(self.chunk_shape[self._cut :])
        period = math.prod(self.row_shape[self._cut - 1 :]) if self._cut else piece
        per_period = -(-period // piece)
        stops = starts + lengths
        first, last = (at // period * per_period + at % period // piece for at in (starts, stops - 1))
        counts = last - first + 1
        runs = np.repeat(np.arange(len(starts)), counts)
        numbers = expand_runs(first, counts)
        begins = np.maximum(numbers // per_period * period + numbers % per_period * piece, starts[runs])
        ends = np.roll(begins, -1)
        ends[edges_of(counts)[1:] - 1] = stops
        return begins, ends - begins, runs
