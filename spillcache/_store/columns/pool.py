"""The budget: hands out memory for blocks, has dirty ones written oldest first, and makes `append` wait."""

import functools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from spillcache._store.columns.blocks import BLOCK_OVERHEAD_NBYTES, Block, map_memory
from spillcache._store.columns.workers import Workers

# Workers are woken when an append ends, so that they do not compete with it, or sooner at this backlog.
_MAX_BACKLOG_NBYTES = 16 << 20


class Owner(Protocol):
    """The column that a block belongs to."""

    blocks: dict[int, Block]

    def full_blocks(self) -> list[Block]: ...
    def write(self, block: Block) -> None: ...


class StoppedError(Exception):
    """A worker has failed, so no memory will come free. `Workers.failure` says why."""


class BlockPool:
    """The blocks of all of a writer's columns. Workers call only `encoding_buffer`."""

    def __init__(
        self, budget: int, threads: int, *, keep_nbytes: int, on_first_spill: Callable[[], None]
    ) -> None:
        """Once the budget has been reached, all but the newest `keep_nbytes` of full blocks get written."""
        self.budget = budget
        self.workers = Workers(threads)
        self.spilled = False
        self.wait_s = 0.0
        self.peak_nbytes = 0
        self._on_first_spill = on_first_spill
        self._keep_nbytes = keep_nbytes
        self.reserved_nbytes = 0
        self._block_nbytes = 0
        self._dirty: deque[tuple[Owner, Block]] = deque()
        self._dirty_nbytes = 0
        self._clean: defaultdict[int, deque[tuple[Owner, Block]]] = defaultdict(deque)
        self._buffers = threading.local()

    @property
    def held_nbytes(self) -> int:
        return self.reserved_nbytes + self._block_nbytes

    def reserve(self, nbytes: int) -> None:
        """Set aside this much in all for things other than blocks, spilling to make room."""
        while self._block_nbytes + nbytes > self.budget and self._make_room():
            pass
        self.reserved_nbytes = nbytes
        self.peak_nbytes = max(self.peak_nbytes, self.held_nbytes)

    def allocate(self, nbytes: int) -> np.ndarray:
        if self._dirty_nbytes > self._keep_nbytes + min(_MAX_BACKLOG_NBYTES, self.budget // 8):
            self.proceed()
        reusable = self._clean[nbytes]
        while self.held_nbytes + nbytes + BLOCK_OVERHEAD_NBYTES > self.budget:
            if reusable:
                self._spill()
                return self._evict(*reusable.pop())  # the latest is the likeliest to be in the CPU's cache
            if not self._make_room(reusable):
                break
        memory = map_memory(nbytes)
        self._block_nbytes += nbytes + BLOCK_OVERHEAD_NBYTES
        self.peak_nbytes = max(self.peak_nbytes, self.held_nbytes)
        return memory

    def filled(self, owner: Owner, block: Block) -> None:
        self._dirty.append((owner, block))
        self._dirty_nbytes += len(block.memory)

    def proceed(self) -> None:
        """Start on whatever should be written by now."""
        if self.spilled and self._dirty_nbytes > self._keep_nbytes:
            self._submit(self._keep_nbytes)

    def run_after_blocks(self, job: Callable[[], None]) -> None:
        """Start writing every full block, and then `job`."""
        self._submit(0)
        self.workers.jobs.append(job)
        self.workers.wake()

    def rebuild(self, owners: Iterable[Owner]) -> None:
        """Work the accounts out afresh from the blocks that exist. The workers must be idle."""
        self._dirty.clear()
        self._clean.clear()
        self._dirty_nbytes = self._block_nbytes = 0
        for owner in owners:
            self._block_nbytes += sum(len(b.memory) + BLOCK_OVERHEAD_NBYTES for b in owner.blocks.values())
            for block in owner.full_blocks():
                if block.clean:
                    self._clean[len(block.memory)].append((owner, block))
                else:
                    self.filled(owner, block)

    def stop(self, owners: Iterable[Owner]) -> None:
        """End the threads and let go of the columns, which then hold the only references to their blocks."""
        self.workers.stop()
        self.rebuild(owners)
        self._dirty.clear()
        self._clean.clear()
        self._dirty_nbytes = self.reserved_nbytes = 0

    def encoding_buffer(self, nbytes: int) -> np.ndarray:
        """This worker's page-aligned room to encode into."""
        if len(getattr(self._buffers, "memory", ())) < nbytes:
            self._buffers.memory = map_memory(nbytes)
        memory: np.ndarray = self._buffers.memory
        return memory

    def _spill(self) -> None:
        if not self.spilled:
            self._on_first_spill()
            self.spilled = True

    def _make_room(self, reusable: deque[tuple[Owner, Block]] | None = None) -> bool:
        """Free a clean block, or wait for one. False if only open blocks are left."""
        self._spill()
        idle = self.workers.idle  # read first: a job that ends after this leaves a clean block, or a failure
        for clean in list(self._clean.values()):
            if clean:
                if clean is not reusable:
                    self._block_nbytes -= len(self._evict(*clean.popleft())) + BLOCK_OVERHEAD_NBYTES
                return True
        if self.workers.failure:
            raise StoppedError
        if idle and not self._dirty:
            return False
        began = time.perf_counter()
        self._submit(min(self._keep_nbytes, self._dirty_nbytes // 2) if idle else self._keep_nbytes)
        if not self.workers.idle:
            self.workers.wait()
        self.wait_s += time.perf_counter() - began
        return True

    def _evict(self, owner: Owner, block: Block) -> np.ndarray:
        del owner.blocks[block.chunks.start]
        return block.memory

    def _submit(self, keep_nbytes: int) -> None:
        while self._dirty and self._dirty_nbytes > keep_nbytes:
            owner, block = self._dirty.popleft()
            self._dirty_nbytes -= len(block.memory)
            clean = self._clean[len(block.memory)]
            self.workers.jobs.append(functools.partial(_write, owner, block, clean))
        self.workers.wake()


def _write(owner: Owner, block: Block, clean: deque[tuple[Owner, Block]]) -> None:
    owner.write(block)
    clean.append((owner, block))
