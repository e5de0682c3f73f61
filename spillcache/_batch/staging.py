"""Batches on their way from a GPU, in a ring of pinned buffers.

`submit` queues the copies and returns. A batch is stored by a later call, once its events are done, and
always in the order of submission. Nothing reads a buffer before its event, or reuses it before the store.
A batch that the ring cannot hold streams through it instead, and is stored before `submit` returns.
So is one that has lazy arrays.
"""

import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from spillcache._base import dtypes
from spillcache._base.errors import SchemaError
from spillcache._base.selections import tiles
from spillcache._batch import arrays, cuda, uploads
from spillcache._store.format.record import FieldType
from spillcache._store.write.schema import Batch, Tally
from spillcache._store.write.writer import PartWriter

if TYPE_CHECKING:
    import torch

_STREAMING_BUFFERS = 4  # the device fills them faster than the host empties them, so more would stand idle
_ALIGNMENT = 16
_MAX_QUEUED_LEAVES = 8192  # bounds the Python objects that tiny batches could pile up


class _Landing(NamedTuple):
    tensor: "torch.Tensor"
    array: np.ndarray


class _Staged(NamedTuple):
    batch: Batch
    buffers: list[int]
    events: list[cuda.Event]


class Staging:
    """Hands batches to a part's writer in order, once their tensors have reached the host."""

    def __init__(self, writer: PartWriter) -> None:
        self.wait_s = 0.0
        self._writer = writer
        self._queue: deque[_Staged] = deque()
        self._buffers: list[_Landing] = []
        self._buffer_nbytes = cuda.buffer_nbytes(writer.pool.budget)
        self._most_buffers = 0
        self._ring_nbytes = 0  # what is set aside for the buffers
        self._sized_for: object = None  # the schema that `_most_buffers` was worked out for
        self._offset = 0  # of the free space in the last queued batch's last buffer
        self._uploads_nbytes = 0  # what is set aside for the thread's ring of uploads
        uploads.ring.limit(writer.pool.budget // uploads.SHARE)

    @property
    def tally(self) -> Tally:
        """Where the part will stand once the queue is stored."""
        try:
            return self._queue[-1].batch.after
        except IndexError:
            return self._writer.tally

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    @property
    def queued_nbytes(self) -> int:
        return sum(leaf.nbytes for staged in list(self._queue) for leaf in staged.batch.leaves)

    def submit(self, batch: Batch, on_gpu: Collection[str], lazy: Collection[str]) -> None:
        """`on_gpu` and `lazy` are the paths of the leaves that have yet to be copied, or to be computed."""
        if uploads.ring.nbytes > self._uploads_nbytes:
            self._count_uploads(batch)
        if lazy:
            return self._compute(batch, on_gpu, lazy)
        if on_gpu or self._queue:
            self._writer.check()
            while self._queue and all(event.query() for event in self._queue[0].events):
                self._store_oldest()
            if (on_gpu or self._queue) and self._make_room(batch):
                return self._stage(batch)
            self.drain()
            if on_gpu:
                self._grow(max(1, min(self._most_buffers, _STREAMING_BUFFERS)))
                return self._stream(batch, on_gpu)
        return self._writer.store(batch)

    def drain(self) -> None:
        while self._queue:
            self._store_oldest()

    def release(self) -> None:
        """Let go of the ring. torch keeps pinned memory for reuse, so copies still under way do no harm."""
        self._queue.clear()
        self._buffers.clear()
        uploads.ring.release()

    def _count_uploads(self, batch: Batch) -> None:
        """Set aside what the uploads have pinned, and keep them to their share and to what can be spared."""
        room = self._spare_nbytes(batch) + self._uploads_nbytes - self._ring_nbytes
        uploads.ring.limit(max(0, min(room, self._writer.pool.budget // uploads.SHARE)))
        self._writer.set_aside(self._ring_nbytes + uploads.ring.nbytes)
        self._uploads_nbytes, self._sized_for = uploads.ring.nbytes, None

    def _spare_nbytes(self, batch: Batch) -> int:
        """What the columns and the uploads leave of the budget, once the queue and this batch are stored."""
        coming = [*(staged.batch for staged in self._queue), batch]
        return self._writer.spare_nbytes(coming) - self._uploads_nbytes

    def _store_oldest(self) -> None:
        batch, _, events = self._queue[0]
        self._wait(events)
        # Ctrl-C may have come between storing it and taking it off the queue.
        if batch.after.num_batches > self._writer.tally.num_batches:
            try:
                self._writer.store(batch)
            except SchemaError as error:  # a value overflowed, which only the device could tell
                self._wait(event for staged in self._queue for event in staged.events)
                self._queue.clear()
                kept = self._writer.tally.num_batches
                error.add_note(
                    f"That showed only now. The cache keeps the {kept:,} batches before it, and no later one."
                )
                raise
        self._queue.popleft()

    def _make_room(self, batch: Batch) -> bool:
        """Grow the ring to hold two such batches, and wait until one fits. False if it never can."""
        if batch.after.schema is not self._sized_for:
            self._size_ring(batch)
        nbytes = sum(leaf.nbytes + _ALIGNMENT for leaf in batch.leaves)
        if nbytes > max(self._most_buffers, len(self._buffers)) * self._buffer_nbytes:
            return False
        self._grow(min(self._most_buffers, -(-2 * nbytes // self._buffer_nbytes) + 1))
        most_queued = max(2, _MAX_QUEUED_LEAVES // (1 + len(batch.leaves)))
        while self._queue and (len(self._queue) >= most_queued or self._free_nbytes() < nbytes):
            self._store_oldest()
        return True

    def _size_ring(self, batch: Batch) -> None:
        spare = max(0, min(self._spare_nbytes(batch), self._writer.pool.budget // 2))
        self._most_buffers, self._sized_for = spare // self._buffer_nbytes, batch.after.schema

    def _grow(self, count: int) -> None:
        if count > len(self._buffers):
            nbytes = min(count, self._most_buffers) * self._buffer_nbytes
            self._writer.set_aside(nbytes + self._uploads_nbytes)
            self._ring_nbytes = nbytes
            while len(self._buffers) < count:
                tensor = cuda.pinned(self._buffer_nbytes)
                self._buffers.append(_Landing(tensor, tensor.numpy()))

    def _free_buffers(self) -> list[int]:
        used = {number for staged in self._queue for number in staged.buffers}
        return [number for number in range(len(self._buffers)) if number not in used]

    def _free_nbytes(self) -> int:
        return (len(self._free_buffers()) + 1) * self._buffer_nbytes - self._offset

    def _stage(self, batch: Batch) -> None:
        free = self._free_buffers()
        first, offset = (self._queue[-1].buffers[-1], self._offset) if self._queue else (free.pop(), 0)
        placement = _Placement(first, offset, set())
        try:
            for leaf in batch.leaves:
                leaf.shapes = list(leaf.shapes)
                leaf.pieces = list(self._place(leaf.type, leaf.pieces, placement, free))
            staged = _Staged(batch, placement.buffers, list(map(cuda.driver.record, placement.devices)))
            self._offset = placement.offset
            self._queue.append(staged)
        except BaseException:
            self._wait(map(cuda.driver.record, placement.devices))  # before the buffers go to another batch
            raise

    def _compute(self, batch: Batch, on_gpu: Collection[str], lazy: Collection[str]) -> None:
        """Lend a part of the budget to reading the lazy leaves, for as long as the batch is being stored."""
        self.drain()
        spare = self._spare_nbytes(batch)
        if on_gpu:
            self._size_ring(batch)
            self._grow(1)
        nbytes = max(leaf.nbytes for leaf in batch.leaves if leaf.path in lazy)
        try:
            lent = max(0, min(nbytes, reading_nbytes(self._writer), spare - self._ring_nbytes))
            self._writer.set_aside(self._ring_nbytes + self._uploads_nbytes + lent)
            self._stream(batch, on_gpu)
        finally:
            self._writer.take_back(self._ring_nbytes + self._uploads_nbytes)

    def _stream(self, batch: Batch, on_gpu: Collection[str]) -> None:
        devices: set[torch.device] = set()
        for leaf in batch.leaves:
            if leaf.path in on_gpu:
                leaf.pieces = self._landed(leaf.type, leaf.pieces, devices)
        try:
            self._writer.store(batch)
        except BaseException:
            self._wait(map(cuda.driver.record, devices))  # before the buffers go to another batch
            raise

    def _landed(
        self, kind: FieldType, pieces: Iterable[arrays.AnyArray], devices: "set[torch.device]"
    ) -> Iterator[np.ndarray]:
        """The pieces on the host, a buffer at a time, while the device fills the other buffers."""
        free = list(range(len(self._buffers)))
        placement = _Placement(free.pop(), 0, devices)
        flying: deque[tuple[np.ndarray, int, list[cuda.Event]]] = deque()

        def land() -> Iterator[np.ndarray]:
            placed, number, events = flying.popleft()
            self._wait(events)
            yield placed
            free.append(number)

        for placed in self._place(kind, pieces, placement, free):
            flying.append((placed, placement.buffers[-1], list(map(cuda.driver.record, devices))))
            if not free:
                yield from land()
        while flying:
            yield from land()

    def _place(
        self, kind: FieldType, pieces: Iterable[arrays.AnyArray], placement: "_Placement", free: list[int]
    ) -> Iterator[np.ndarray]:
        """Start copying a leaf into the ring, and yield where it will be, before taking each next buffer."""
        dtype = dtypes.stored(kind.dtype or "uint8")
        placement.offset += -placement.offset % _ALIGNMENT
        start = placement.offset
        for rest in _flat(pieces):
            while len(rest):
                if placement.offset == self._buffer_nbytes:
                    yield self._buffers[placement.buffers[-1]].array[start:].view(dtype)
                    placement.buffers.append(free.pop())
                    start = placement.offset = 0
                count = min(len(rest), (self._buffer_nbytes - placement.offset) // dtype.itemsize)
                span = slice(placement.offset, placement.offset + count * dtype.itemsize)
                buffer = self._buffers[placement.buffers[-1]]
                if isinstance(rest, np.ndarray):
                    buffer.array[span].view(dtype)[:] = rest[:count]
                else:
                    placement.devices.add(rest.device)
                    cuda.driver.copy(buffer.tensor[span].view(rest.dtype), rest[:count])
                placement.offset, rest = span.stop, rest[count:]
        yield self._buffers[placement.buffers[-1]].array[start : placement.offset].view(dtype)

    def _wait(self, events: Iterable[cuda.Event]) -> None:
        for event in events:
            if not event.query():
                began = time.perf_counter()
                event.synchronize()
                self.wait_s += time.perf_counter() - began


def reading_nbytes(writer: PartWriter) -> int:
    """The part of the budget in which a lazy leaf is read."""
    return writer.pool.budget // 4


def _flat(pieces: Iterable[arrays.AnyArray]) -> Iterator[arrays.AnyArray]:
    """Flattening copies strided data, so that is done a little at a time."""
    for piece in pieces:
        if isinstance(piece, np.ndarray) and not piece.flags.c_contiguous:
            yield from (piece[key].reshape(-1) for key in tiles(piece.shape, arrays.PIECE_SIZE))
        else:
            yield piece.reshape(-1)


class _Placement:
    """How far a batch that is being staged has got."""

    def __init__(self, buffer: int, offset: int, devices: "set[torch.device]") -> None:
        self.buffers = [buffer]
        self.offset = offset
        self.devices = devices  # that copies were queued on
