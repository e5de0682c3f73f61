import numpy as np

def encode(layout: tuple[int, int, bool], data: np.ndarray, edges: np.ndarray, out: np.ndarray, /) -> bytes:
    """Store chunks end to end in `out`, with their checksums, and return their sizes as packed uint64.

    `layout` is a chunk's items, an item's bytes, and whether chunks are compressed. Chunk `i` is
    `data[edges[i] : edges[i + 1]]`, padded with zeros.
    """

def read(
    layout: tuple[int, int, bool],
    shards: list[tuple[int, np.ndarray]],
    pieces: np.ndarray,
    out: np.ndarray,
    widening: int | bytes,
    threads: int,
    /,
) -> int:
    """Read, check and decode pieces of chunks into `out`, and return how many from the first on are done.

    A piece is four uint64: its chunk, numbered as in the column; its first item there; how many; and where in
    `out` they go. `shards` has a file descriptor and an index for each shard that the pieces come to, in
    turn. `widening` is 0, a number from `WIDENS`, or the 256 float32 that items of one byte stand for.
    It stops at the first chunk that it cannot read, for any reason.
    """

def copy(to: np.ndarray, source: np.ndarray, widening: int | bytes = 0, /) -> None:
    """Copy between contiguous arrays that do not overlap. A plain copy goes round the CPU's caches."""

def use_avx512(wanted: bool, /) -> bool:
    """For tests: choose the instructions, and return whether they are AVX-512. They start as the best."""

def sum_runs(
    values: np.ndarray,
    width: int,
    edges: np.ndarray,
    term: int,
    centres: np.ndarray | None,
    totals: np.ndarray,
    /,
) -> None:
    """Sum each column of each run of rows of float32 `values`, in float64, into that run's row of `totals`.

    Rows have `width` values, and run `i` is those from `edges[i]` to `edges[i + 1]`. A `term` of 0 sums the
    values. 1 sums the squares of their distances from `centres`, which have the shape of `totals`, and 2 the
    exponentials of those distances, none of which may be positive.
    """

def find_peaks(
    search: tuple[int, int, int, bool], values: np.ndarray, peaks: np.ndarray, rows: np.ndarray, /
) -> None:
    """Find the best of float32 `values` along their middle axis, and its place there as uint32.

    `search` is their three lengths, and whether the largest is best. Ties and NaN go as in `argmax`.
    """

def challenge_leaders(
    search: tuple[int, int, int, bool],
    values: np.ndarray,
    positions: np.ndarray,
    best: np.ndarray,
    best_positions: np.ndarray,
    /,
) -> None:
    """Merge float32 `values`, with these int64 `positions` along their middle axis, into the best so far.

    Those have the other two axes and then `k` places, best first. A free place holds NaN, at position -1.
    """

def count_bins(values: np.ndarray, scale: float, first: float, counts: np.ndarray, /) -> None:
    """Add 1 to the int64 `counts[floor(value * scale) - first]` of each float32 value, or to the last."""
