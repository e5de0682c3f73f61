"""Pieces of chunks, and copying or decoding them into a flat result.

Pieces are the rows of an int64 table, in the order that they lie in the column: a chunk's number, the first
element wanted of it, how many, and where in the result they go. The kernel takes that table as it is.
"""

import bisect
from collections.abc import Sequence

import numpy as np

from spillcache._base import kernel
from spillcache._base.budget import Budget
from spillcache._base.rereads import ReadMeter
from spillcache._base.selections import as_slice, cuts, expand_runs
from spillcache._store.columns import widening
from spillcache._store.columns.shard_reader import OpenShard
from spillcache._store.files.local import OpenFile
from spillcache._store.format import codec
from spillcache._store.format.grid import Grid
from spillcache._store.format.record import ColumnRecord

Pieces = np.ndarray
CHUNK, START, COUNT, AT = range(4)

# A gather by index costs about as much for this many elements as one more slice copy does.
_SHORT_RUN = 128
_FEW_RUNS = 16
_GATHER_SIZE = 1 << 16  # elements at a time, so that what is gathered stays in the CPU's cache


def table(
    chunks: np.ndarray, starts: np.ndarray | int, counts: np.ndarray | int, at: np.ndarray | int
) -> Pieces:
    pieces = np.empty((len(chunks), 4), np.int64)
    pieces[:, CHUNK], pieces[:, START], pieces[:, COUNT], pieces[:, AT] = chunks, starts, counts, at
    return pieces


def single(chunk: int, start: int, count: int, at: int = 0) -> Pieces:
    return np.array((chunk, start, count, at), np.int64, ndmin=2)


def before(pieces: Pieces, chunk: int) -> int:
    """How many lie in earlier chunks."""
    if pieces.item(-1, CHUNK) < chunk:
        return len(pieces)
    return bisect.bisect_left(pieces[:, CHUNK], chunk)  # `searchsorted` would copy the column first


def by_chunk(pieces: Pieces) -> list[tuple[int, Pieces]]:
    groups = []
    while len(pieces):
        count = before(pieces, (chunk := pieces.item(0, CHUNK)) + 1)
        groups.append((chunk, pieces[:count]))
        pieces = pieces[count:]
    return groups


class Decoder:
    """Puts pieces of one column in results, which have the stored dtype or a wider one."""

    def __init__(self, grid: Grid, column: ColumnRecord, budget: Budget) -> None:
        self._budget = budget
        self._nbytes = -(-column.rows // grid.chunk_rows) * grid.band_chunks * grid.chunk_nbytes
        self._grid = grid
        self._dtype = column.dtype
        self._compressed = column.codec is not None
        self.compiled = codec.kernel_reads(column.codec, grid.dtype.itemsize)
        self._layout = (grid.chunk_size, grid.dtype.itemsize, self._compressed)

    def copy(self, source: np.ndarray, first: int, pieces: Pieces, out: np.ndarray) -> None:
        """Copy pieces out of `source`, which is the chunks from `first` on, end to end."""
        chunk_size = self._grid.chunk_size
        if len(pieces) > _FEW_RUNS:
            chunks, starts, counts, at = pieces.T
            starts = starts + (chunks - first) * chunk_size
            if np.array_equal(np.diff(starts), counts[:-1]) and np.array_equal(np.diff(at), counts[:-1]):
                self._put(out[at[0] : at[-1] + counts[-1]], source[starts[0] : starts[-1] + counts[-1]])
                return
            if (count := counts.min()) == counts.max() < 16 * _SHORT_RUN:
                runs, targets = _windows(source, count), _windows(out, count)
                for part in map(as_slice, cuts(range(len(at)), _GATHER_SIZE // count)):
                    targets[at[part]] = widening.values(runs[starts[part]], self._dtype, out.dtype)
                return
            if counts.mean() < _SHORT_RUN:
                gathered = source[expand_runs(starts, counts)]
                out[expand_runs(at, counts)] = widening.values(gathered, self._dtype, out.dtype)
                return
        for chunk, start, count, target in pieces.tolist():
            start += (chunk - first) * chunk_size
            self._put(out[target : target + count], source[start : start + count])

    def _put(self, out: np.ndarray, bits: np.ndarray) -> None:
        if kernel.IN_USE and (how := widening.for_kernel(self._dtype, out.dtype)):
            kernel.copy(out, bits, how)
        else:
            out[...] = widening.values(bits, self._dtype, out.dtype)

    def by_kernel(
        self, shards: Sequence[OpenShard], pieces: Pieces, out: np.ndarray, threads: int = 1
    ) -> int:
        """Read pieces of these shards, and return how many from the first on the kernel could do."""
        files = [(shard.file.fd, shard.entries) for shard in shards if isinstance(shard.file, OpenFile)]
        how = widening.for_kernel(self._dtype, out.dtype)
        if not self.compiled or len(files) < len(shards) or how is None:
            return 0
        done = kernel.read(self._layout, files, pieces, out, how, threads)
        self._count(pieces[:done])
        return done

    def _count(self, pieces: Pieces) -> None:
        """Tell the meter of the pass that these were read. A chunk is always read whole."""
        if (meter := ReadMeter.current.get()) and len(pieces):
            chunks = 1 + np.count_nonzero(pieces[1:, CHUNK] != pieces[:-1, CHUNK])
            meter.add(self, self._nbytes, int(chunks) * self._grid.chunk_nbytes, self._budget.nbytes)

    def decode(self, shard: OpenShard, jobs: Sequence[tuple[Pieces, np.ndarray]]) -> None:
        """Read each job's pieces, of which it has at least one: by the kernel, and then by numcodecs."""
        left = []
        for pieces, out in jobs:
            done = self.by_kernel([shard], pieces, out)
            if done < len(pieces):
                self._count(pieces[done:])
                left += [(chunk, some, out) for chunk, some in by_chunk(pieces[done:])]
        if left:
            fetched = shard.fetch([chunk for chunk, _, _ in left], self._grid)
            for (_, some, out), stored in zip(left, fetched, strict=True):
                self._decode_chunk(stored, some, out)

    def _decode_chunk(self, stored: bytes, pieces: Pieces, out: np.ndarray) -> None:
        grid = self._grid
        number, start, count, at = pieces[0].tolist()
        straight = len(pieces) == 1 and out.dtype == grid.dtype
        if straight:
            target = out[at : at + count]
        else:
            chunk = np.empty(grid.chunk_size, grid.dtype)
            target = chunk[start : (pieces[:, START] + pieces[:, COUNT]).max()]
        codec.decode(stored, self._compressed, grid.chunk_nbytes, target, start * grid.dtype.itemsize)
        if not straight:
            self.copy(chunk, number, pieces, out)


def _windows(flat: np.ndarray, size: int) -> np.ndarray:
    """Every run of `size` elements, as a view."""
    return np.ndarray((len(flat) - size + 1, size), flat.dtype, flat, strides=flat.strides * 2)
