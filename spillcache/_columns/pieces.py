"""Pieces of chunks, and copying or decoding them into a flat result.

Pieces are the rows of an int64 table, in the order that they lie in the column: a chunk's number, the first
element wanted of it, how many, and where in the result they go. The kernel takes that table as it is.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from spillcache import _kernel
from spillcache._base.selections import expand_runs, run_edges
from spillcache._columns.shard_reader import OpenShard
from spillcache._format import codec
from spillcache._format.grid import Grid
from spillcache._storage.local import OpenFile

Pieces = np.ndarray
CHUNK, START, COUNT, AT = range(4)

# A gather by index costs about as much for this many elements as one more slice copy does.
_SHORT_RUN = 128
_FEW_RUNS = 16


def table(
    chunks: np.ndarray, starts: np.ndarray | int, counts: np.ndarray | int, at: np.ndarray | int
) -> Pieces:
    pieces = np.empty((len(chunks), 4), np.int64)
    pieces[:, CHUNK], pieces[:, START], pieces[:, COUNT], pieces[:, AT] = chunks, starts, counts, at
    return pieces


def single(chunk: int, start: int, count: int) -> Pieces:
    return np.array((chunk, start, count, 0), np.int64, ndmin=2)


def by_chunk(pieces: Pieces) -> Iterator[tuple[int, Pieces]]:
    if len(pieces) and pieces.item(0, CHUNK) == pieces.item(-1, CHUNK):
        yield pieces.item(0, CHUNK), pieces
    elif len(pieces):
        for a, b in itertools.pairwise(run_edges(pieces[:, CHUNK]).tolist()):
            yield pieces.item(a, CHUNK), pieces[a:b]


def copy(source: np.ndarray, pieces: Pieces, out: np.ndarray) -> None:
    """Copy pieces whose starts are positions in flat `source`."""
    if len(pieces) <= _FEW_RUNS:
        return _copy_each(source, pieces, out)
    _, starts, counts, at = pieces.T
    if np.array_equal(np.diff(starts), counts[:-1]) and np.array_equal(np.diff(at), counts[:-1]):
        out[at[0] : at[-1] + counts[-1]] = source[starts[0] : starts[-1] + counts[-1]]
    elif counts.min() == counts.max() < 16 * _SHORT_RUN:
        _windows(out, counts[0])[at] = _windows(source, counts[0])[starts]
    elif counts.mean() < _SHORT_RUN:
        out[expand_runs(at, counts)] = source[expand_runs(starts, counts)]
    else:
        _copy_each(source, pieces, out)
    return None


def _copy_each(source: np.ndarray, pieces: Pieces, out: np.ndarray) -> None:
    for _, start, count, at in pieces.tolist():
        out[at : at + count] = source[start : start + count]


def _windows(flat: np.ndarray, size: int) -> np.ndarray:
    """Every run of `size` elements, as a view."""
    return np.ndarray((len(flat) - size + 1, size), flat.dtype, flat, strides=flat.strides * 2)


class Decoder:
    """Reads pieces of one column from its shards: with the kernel as far as it goes, then with numcodecs."""

    def __init__(self, grid: Grid, stored_as: codec.Codec | None) -> None:
        self._grid = grid
        self._compressed = stored_as is not None
        self._compiled = codec.kernel_reads(stored_as, grid.dtype.itemsize)
        self._layout = (grid.chunk_size, grid.dtype.itemsize, self._compressed)

    def decode(self, shard: OpenShard, jobs: Sequence[tuple[Pieces, np.ndarray]]) -> None:
        """Put each job's pieces, of which it has at least one, in its result."""
        left = []
        for pieces, out in jobs:
            done, file = 0, shard.file
            if isinstance(file, OpenFile):
                if len(pieces) > 2:
                    self._read_ahead(file, shard.entries, pieces)
                if self._compiled:
                    done = _kernel.read(self._layout, file.fd, shard.entries, pieces, out)
            if done < len(pieces):
                left += [(chunk, some, out) for chunk, some in by_chunk(pieces[done:])]
        if left:
            fetched = shard.fetch([chunk for chunk, _, _ in left], self._grid)
            for (_, some, out), stored in zip(left, fetched, strict=True):
                self._decode_chunk(stored, some, out)

    def _read_ahead(self, file: OpenFile, entries: np.ndarray, pieces: Pieces) -> None:
        first, last = pieces.item(0, CHUNK), pieces.item(-1, CHUNK)
        if last - first >= 2 and np.diff(pieces[:, CHUNK]).max() == 1:
            file.read_ahead(entries.item(first % len(entries), 0), sum(entries[last % len(entries)].tolist()))

    def _decode_chunk(self, stored: bytes, pieces: Pieces, out: np.ndarray) -> None:
        grid = self._grid
        _, start, count, at = pieces[0].tolist()
        if len(pieces) == 1:
            target = out[at : at + count]
        else:
            chunk = np.empty(grid.chunk_size, grid.dtype)
            target = chunk[start : (pieces[:, START] + pieces[:, COUNT]).max()]
        codec.decode(stored, self._compressed, grid.chunk_nbytes, target, start * grid.dtype.itemsize)
        if len(pieces) > 1:
            copy(chunk, pieces, out)
