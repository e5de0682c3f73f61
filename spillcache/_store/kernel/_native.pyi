import numpy as np

def encode(layout: tuple[int, int, bool], data: np.ndarray, edges: np.ndarray, out: np.ndarray, /) -> bytes:
    """Store chunks end to end in `out`, with their checksums, and return their sizes as packed uint64.

    `layout` is a chunk's items, an item's bytes, and whether chunks are compressed. Chunk `i` is
    `data[edges[i] : edges[i + 1]]`, padded with zeros.
    """

def read(
    layout: tuple[int, int, bool],
    fd: int,
    index: np.ndarray,
    pieces: np.ndarray,
    out: np.ndarray,
    /,
) -> int:
    """Read, check and decode pieces of chunks into `out`, and return how many were done.

    `index` has each chunk's offset and size in the file. A piece is four uint64: its chunk, modulo
    `len(index)`; its first item there; how many; and where in `out` they go. It stops at the first chunk that
    it cannot read, for whatever reason.
    """

def copy(to: np.ndarray, source: np.ndarray, /) -> None:
    """Copy between contiguous arrays that do not overlap, going round the CPU's caches."""
