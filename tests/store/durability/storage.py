"""Stands between the library and the `os` module: notes every change under one folder, and can fail one."""

import contextlib
import errno
import os
import threading
from typing import NamedTuple
from unittest import mock

CHANGES = ("write", "fsync", "replace", "mkdir", "unlink", "rmdir")
_REAL = {name: getattr(os, name) for name in (*CHANGES, "link", "open", "close")}


class Operation(NamedTuple):
    kind: str
    name: str  # relative to the watched folder, which is "."
    target: str = ""
    offset: int = 0
    data: bytes = b""


class Storage:
    """Operation number `fail_at`, counting those of the `kinds` given from 1, fails once."""

    def __init__(self, root, fail_at=None, kinds=CHANGES):
        self.root = str(root)
        self.journal = []
        self.count = 0
        self.failed = None  # the operation that was made to fail
        self.dead = False  # nothing reaches the disk, as if the process were gone
        self._fail_at = fail_at
        self._kinds = kinds
        self._names = {}  # by file descriptor
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def watching(self):
        with mock.patch.multiple(os, **{name: getattr(self, f"_{name}") for name in _REAL}):
            yield self

    def _name(self, path, dir_fd=None):
        if dir_fd is not None:
            return os.path.normpath(f"{self._names[dir_fd]}/{path}") if dir_fd in self._names else None
        path = os.fsdecode(path)
        return path[len(self.root) + 1 :] or "." if f"{path}/".startswith(f"{self.root}/") else None

    def _fails(self, operation):
        if operation.kind in self._kinds and not self.dead:
            self.count += 1
            if self.count == self._fail_at:
                self.failed = operation
                return True
        return self.dead

    def _error(self, operation):
        number = errno.ENOSPC if operation.kind in ("write", "mkdir", "open", "close") else errno.EIO
        return OSError(number, os.strerror(number), f"{self.root}/{operation.name}")

    def _change(self, operation, *args, **options):
        with self._lock:
            if operation.name is not None and self._fails(operation):
                raise self._error(operation)
            _REAL[operation.kind](*args, **options)
            if operation.name is not None:
                self.journal.append(operation)

    def _mkdir(self, path, *args, dir_fd=None):
        name = None if os.path.exists(path) else self._name(path, dir_fd)  # else it would change nothing
        self._change(Operation("mkdir", name), path, *args, dir_fd=dir_fd)

    def _unlink(self, path, *, dir_fd=None):
        name = self._name(path, dir_fd)
        if name is not None and not os.path.lexists(f"{self.root}/{name}"):
            name = None  # it would change nothing
        self._change(Operation("unlink", name), path, dir_fd=dir_fd)

    def _rmdir(self, path, *, dir_fd=None):
        self._change(Operation("rmdir", self._name(path, dir_fd)), path, dir_fd=dir_fd)

    def _replace(self, old, new):
        self._change(Operation("replace", self._name(old), self._name(new)), old, new)

    def _link(self, old, new):
        """Never made to fail: the library does without a link, and so has nothing to report."""
        with self._lock:
            operation = Operation("link", self._name(old), self._name(new))
            if self.dead:
                raise self._error(operation)
            _REAL["link"](old, new)
            self.journal.append(operation)

    def _open(self, path, flags, mode=0o777, *, dir_fd=None):
        operation = Operation("open", self._name(path, dir_fd))
        with self._lock:
            creates = operation.name and flags & os.O_CREAT and not os.path.exists(path)
            if creates and self._fails(operation):
                raise self._error(operation)
            fd = _REAL["open"](path, flags, mode, dir_fd=dir_fd)
            self._names.pop(fd, None)
            if operation.name is not None:
                self._names[fd] = operation.name
            if creates:
                self.journal.append(operation)
            return fd

    def _close(self, fd):
        with self._lock:
            operation = Operation("close", self._names.pop(fd, None))
            _REAL["close"](fd)
            # A network file system may report here that the write just before did not fit.
            last = self.journal[-1] if self.journal else None
            wrote = isinstance(last, Operation) and last[:2] == ("write", operation.name)
            if wrote and not self.dead and self._fails(operation):
                raise self._error(operation)

    def _write(self, fd, data):
        if fd not in self._names:
            return _REAL["write"](fd, data)
        with self._lock:
            operation = Operation("write", self._names[fd], offset=os.lseek(fd, 0, os.SEEK_CUR))
            fails = self._fails(operation)
            if fails:  # a disk that fills takes what fits
                data = data[: 0 if self.dead else len(data) // 2]
            nbytes = _REAL["write"](fd, data)
            self.journal.append(operation._replace(data=bytes(data[:nbytes])))
            if fails:
                raise self._error(operation)
            return nbytes

    def _fsync(self, fd):
        """Only noted: `Disk` says what a sync is worth, and the real one is slow."""
        if fd not in self._names:
            return
        operation = Operation("fsync", self._names[fd])
        with self._lock:
            if self._fails(operation):
                self.journal.append(operation._replace(kind="failed fsync"))
                raise self._error(operation)
            self.journal.append(operation)
