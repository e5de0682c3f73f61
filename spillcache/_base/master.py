"""An array that hands out writable copies of itself in constant time."""

import mmap
import tempfile
import weakref

import numpy as np

_MAX_COPIED_NBYTES = 1 << 18


class Master:
    """For properties that are indexed in a loop. A large copy takes its pages only when it writes them."""

    def __init__(self, values: np.ndarray) -> None:
        self._dtype, self._shape = values.dtype, values.shape
        self._small = values if values.nbytes <= _MAX_COPIED_NBYTES else None
        if self._small is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            values.tofile(self._file)
            self._file.flush()

    def copy(self) -> np.ndarray:
        if self._small is not None:
            return self._small.copy()
        pages = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        return np.frombuffer(pages, self._dtype).reshape(self._shape)
