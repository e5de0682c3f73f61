"""Tensors on their way to a GPU, through a ring of pinned buffers.

The device reads pinned memory whenever its stream gets there, so it must never read the caller's, which may
be refilled. Pageable memory could make the host wait for the stream. So every upload is first copied into the
ring, and a buffer is written again only once its events are done.

Each thread has one ring. The cache that the thread appends to limits it, and counts it against its budget.
"""

import sys
import threading
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from spillcache._base.selections import tiles
from spillcache._batch import cuda

if TYPE_CHECKING:
    import torch

SHARE = 8  # a ring may take an eighth of a budget
_ALIGNMENT = 512


class _Buffer(NamedTuple):
    tensor: "torch.Tensor"
    events: deque[cuda.Event]  # after the copies that read it


class _Ring(threading.local):
    def __init__(self) -> None:
        self.nbytes = 0  # that are pinned
        self._buffers: deque[_Buffer] = deque()  # the last is being filled, up to `_offset`
        self._offset = self._most_buffers = self._buffer_nbytes = 0
        self.limit(10**9 // SHARE)

    def limit(self, nbytes: int) -> None:
        """Take at most this much from now on, or else one small buffer."""
        buffer_nbytes = cuda.buffer_nbytes(nbytes * SHARE)
        self._most_buffers = max(1, nbytes // buffer_nbytes)
        if buffer_nbytes != self._buffer_nbytes or len(self._buffers) > self._most_buffers:
            self.release()
        self._buffer_nbytes = buffer_nbytes

    def release(self) -> None:
        """torch reuses pinned memory only once its copies are done, so those under way come to no harm."""
        self._buffers.clear()
        self.nbytes = 0

    def upload(self, source: "torch.Tensor", device: "torch.device") -> "torch.Tensor":
        """`source.to(device)`. It waits only if the ring is full, and the caller may then change `source`."""
        axes = sorted(range(source.ndim), key=lambda axis: -(source.stride()[axis] or sys.maxsize))
        source = source.permute(axes)  # so that a layout such as channels-last is kept
        target = cuda.driver.empty(tuple(source.shape), source.dtype, device)
        for key in tiles(tuple(source.shape), self._buffer_nbytes // source.element_size()):
            piece = source[key]
            staged = self._take(piece.nbytes).view(piece.dtype).view(piece.shape)
            try:
                cuda.driver.copy(target[key], staged.copy_(piece))
            finally:
                self._buffers[-1].events.append(cuda.driver.record(device))
        return target.permute(sorted(range(len(axes)), key=axes.__getitem__))

    def _take(self, nbytes: int) -> "torch.Tensor":
        """Pinned bytes that no copy is waiting to read."""
        if not self._buffers or self._offset + nbytes > self._buffer_nbytes:
            if self._buffers and (len(self._buffers) == self._most_buffers or _is_idle(self._buffers[0])):
                for event in self._buffers[0].events:
                    event.synchronize()
                self._buffers[0].events.clear()
                self._buffers.rotate(-1)
            else:
                self._buffers.append(_Buffer(cuda.pinned(self._buffer_nbytes), deque()))
                self.nbytes = len(self._buffers) * self._buffer_nbytes
            self._offset = 0
        _is_idle(self._buffers[-1])  # or the events of small tensors would pile up
        start, self._offset = self._offset, self._offset + nbytes + -nbytes % _ALIGNMENT
        return self._buffers[-1].tensor[start : start + nbytes]


def _is_idle(buffer: _Buffer) -> bool:
    """Forget the events that are done, and say whether that was all of them."""
    while buffer.events and buffer.events[0].query():
        buffer.events.popleft()
    return not buffer.events


ring = _Ring()
