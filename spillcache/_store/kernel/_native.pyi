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
    widening: int,
    threads: int,
    /,
) -> int:
    """Read, check and decode pieces of chunks into `out`, and return how many from the first on are done.

    A piece is four uint64: its chunk, numbered as in the column; its first item there; how many; and where in
    `out` they go. `shards` has a file descriptor and an index for each shard that the pieces come to, in
    turn. `widening` is 0 or from `WIDENS`. It stops at the first chunk that it cannot read, for any reason.
    """

def copy(to: np.ndarray, source: np.ndarray, widening: int = 0, /) -> None:
    """Copy between contiguous arrays that do not overlap. A plain copy goes round the CPU's caches."""

def use_avx512(wanted: bool, /) -> bool:
    """For tests: choose the instructions, and return whether they are AVX-512. They start as the best."""
