"""Blocks, and the memory under them."""

import contextlib
import mmap
import threading

import numpy as np

from spillcache._base import kernel

PAGE_NBYTES = 4096
_HUGE_PAGE_NBYTES = 2 << 20
_LARGE_COPY_NBYTES = 1 << 15
BLOCK_OVERHEAD_NBYTES = 640  # the Python objects around one


class Block:
    __slots__ = ("chunks", "clean", "data", "memory", "start", "stop", "writing")

    def __init__(self, memory: np.ndarray, dtype: np.dtype, chunks: range, start: int, stop: int) -> None:
        self.memory = memory
        self.data = memory[: (stop - start) * dtype.itemsize].view(dtype)
        self.chunks = chunks
        self.start, self.stop = start, stop  # positions in the column
        self.clean = False
        self.writing = threading.Lock()

    def put(self, at: int, values: np.ndarray) -> None:
        target = self.data[at : at + values.size]
        large = values.nbytes >= _LARGE_COPY_NBYTES and kernel.IN_USE
        if large and values.flags.c_contiguous and values.dtype == target.dtype:
            kernel.copy(target, values)
        else:
            target.reshape(values.shape)[...] = values


def mapped_nbytes(nbytes: int) -> int:
    """The size of the mapping that holds `nbytes`. Large blocks come out equal, so columns can trade them."""
    huge = round_up(nbytes, _HUGE_PAGE_NBYTES)
    return huge if huge - nbytes <= huge // 8 else round_up(nbytes, PAGE_NBYTES)


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def map_memory(nbytes: int) -> np.ndarray:
    """Page-aligned bytes that go back to the system when freed, which `malloc`'s do not."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
    huge = nbytes - nbytes % _HUGE_PAGE_NBYTES if hasattr(mmap, "MADV_HUGEPAGE") else 0
    # Linux aligns a mapping for huge pages only if its length is a multiple of them. The rest is not used.
    length = round_up(nbytes, _HUGE_PAGE_NBYTES) if huge else nbytes
    pages = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)  # the default is shared with forked children
    if huge:
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
            pages.madvise(mmap.MADV_HUGEPAGE, 0, huge)  # first touching small pages costs more than the copy
    return np.frombuffer(pages, np.uint8, nbytes)
