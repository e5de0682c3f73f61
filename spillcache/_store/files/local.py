"""A folder of local files.

A file is written under a working name, and published by a sync and a rename. It is durable once `sync`
has returned. Writing keeps no file open between calls, however many columns there are.
"""

import contextlib
import errno
import functools
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from spillcache._base import machine
from spillcache._store.files.lock import Lock
from spillcache._store.files.store import FatalError, File, LostError, ReplacedError, read_if_there

ALIGNMENT = 4096
_BINARY = getattr(os, "O_BINARY", 0)
_DIRECT = getattr(os, "O_DIRECT", 0)
_COPY_NBYTES = 1 << 18
# Where a lease sees every reader. On a network it misses other machines, and on overlayfs a mapping.
_SEEING_FILE_SYSTEMS = ("btrfs", "ext3", "ext4", "f2fs", "tmpfs", "xfs", "zfs")


class Folder:
    remote = False
    shard_nbytes = 1 << 26  # about how much a writer puts in one file
    sending_nbytes = 0  # the memory that publishing takes

    def __init__(self, root: str, within: str = "", *, durable: bool = True) -> None:
        self.root, self._within = root, within
        self._top = os.path.join(root, *within.split("/")) if within else root
        self._base = _verbatim(self._top) if sys.platform == "win32" else self._top
        self.lock: Lock | None = None  # its writer's
        self._durable = durable
        self._direct = bool(_DIRECT)
        self._unsynced: set[str] = set()  # directories whose entries have changed
        self._made: set[str] = set()  # the directories that it has made, or found there, to write in

    def __reduce__(self) -> tuple[object, ...]:
        return Folder, (self.root, self._within)

    @property
    def local_root(self) -> str:
        """Where its working files lie."""
        return self._top

    def within(self, directory: str) -> "Folder":
        return Folder(self.root, f"{self._within}/{directory}".lstrip("/"), durable=self._durable)

    def locate(self, name: str) -> str:
        return os.path.join(self._base, *name.split("/")) if name else self._top

    def walk(self, directory: str) -> dict[str, int]:
        found: dict[str, int] = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for entry in list(os.scandir(self.locate(directory))):
                name = f"{directory}/{entry.name}".lstrip("/")
                with contextlib.suppress(FileNotFoundError):
                    is_directory = entry.is_dir(follow_symlinks=False)
                    found |= (
                        self.walk(name) if is_directory else {name: entry.stat(follow_symlinks=False).st_size}
                    )
        return found

    def names(self, directory: str) -> list[str]:
        try:
            return os.listdir(self.locate(directory))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def held(self, directory: str) -> Iterator[str]:
        return iter(self.names(directory))

    def open(self, name: str) -> File:
        try:
            return (OpenFile if hasattr(os, "pread") else _ReopenedFile)(self.locate(name))
        except NotADirectoryError as error:
            raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None

    def make_directory(self, name: str) -> None:
        if name in self._made:
            return
        path = self.locate(name)
        if name:
            self.make_directory(name.rpartition("/")[0])
            with contextlib.suppress(FileExistsError):
                os.mkdir(path)
            self._unsynced.add(os.path.dirname(path))  # also if another rank made it, and died
        else:
            self._make_root()
        self._made.add(name)

    def _make_root(self) -> None:
        os.makedirs(self._top, exist_ok=True)
        # Any of them may have been made by this writer, or by one that died before its first sync.
        parents = map(str, Path(self._top).parents)
        self._unsynced.update(parent for parent in parents if os.access(parent, os.R_OK | os.W_OK))

    def write(self, name: str, offset: int, data: bytes | np.ndarray, *, aligned: bool = False) -> None:
        """Write into a working file. `aligned` vouches for the offset, the length and the address."""
        self._require_owned()
        self.make_directory(name.rpartition("/")[0])
        if aligned and self._direct:
            # Going round the page cache saves most of the CPU time, and a cgroup does not count it as RAM.
            try:
                return self._write(name, offset, data, _DIRECT)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._direct = False
        return self._write(name, offset, data, 0)

    def _write(self, name: str, offset: int, data: bytes | np.ndarray, flags: int) -> None:
        fd = os.open(self.locate(name), os.O_WRONLY | os.O_CREAT | _BINARY | flags, 0o666)
        try:
            os.lseek(fd, offset, os.SEEK_SET)
            rest = memoryview(data)  # type: ignore[arg-type, unused-ignore]
            while rest:
                rest = rest[os.write(fd, rest) :]
        finally:
            os.close(fd)  # NFS reports a full disk or quota only here

    def copy(self, source: str, name: str, start: int, stop: int) -> None:
        """Give a working file these bytes of another."""
        steps = [(at, min(_COPY_NBYTES, stop - at)) for at in range(start, stop, _COPY_NBYTES)]
        for (offset, _), data in zip(steps, self.open(source).read(steps), strict=True):
            self.write(name, offset, data)

    def link(self, name: str, working: str) -> bool:
        """Keep a file that is about to be replaced, if `is_unseen` can be trusted here."""
        if self._sees_all_readers:
            self._require_owned()
            with contextlib.suppress(OSError):  # it only saves a copy
                os.link(self.locate(name), self.locate(working))
                return True
        return False

    @functools.cached_property
    def _sees_all_readers(self) -> bool:
        return sys.platform == "linux" and machine.file_system(self.root) in _SEEING_FILE_SYSTEMS

    def is_unseen(self, working: str) -> bool:
        """Whether a file has no other name, and no process has it open or mapped."""
        if sys.platform != "linux":
            return False
        import fcntl

        with contextlib.suppress(OSError), open(self.locate(working), "rb", buffering=0) as file:
            # Linux grants a write lease only on a file that no one else has open. If someone opened it in
            # this instant, it would send a signal: let that be one that is ignored, and not SIGIO.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            return os.fstat(file.fileno()).st_nlink == 1
        return False

    def publish(self, working: str, name: str) -> None:
        """Give a working file its real name, replacing any file of that name whole."""
        self.make_directory(name.rpartition("/")[0])
        if self._durable:
            with _fatal():
                _sync_file(self.locate(working))
        self._rename(working, name)

    def move(self, old: str, new: str) -> None:
        """Rename a published file, into a directory that is durable."""
        self._rename(old, new)
        self._unsynced.add(os.path.dirname(self.locate(old)))

    def _rename(self, old: str, new: str) -> None:
        self._require_owned()
        with _fatal():
            _replace(self.locate(old), self.locate(new))
        self._unsynced.add(os.path.dirname(self.locate(new)))

    def put(self, working: str, name: str, data: bytes) -> None:
        self.discard(working)
        self.write(working, 0, data)
        self.publish(working, name)

    def swap(self, working: str, name: str, old: bytes | None, new: bytes) -> bool:
        if read_if_there(self, name, len(old or b"") + 1) != old:
            return False
        try:
            self.write(working, 0, new)
            swapped = self._create(working, name) if old is None else None
            if swapped is None:
                self.publish(working, name)
        finally:
            self.discard(working)
        self.sync()
        return swapped is not False

    def _create(self, working: str, name: str) -> bool | None:
        """Give a working file a name that must be new. `None` if the file system has no links for that."""
        self.make_directory(name.rpartition("/")[0])
        if self._durable:
            _sync_file(self.locate(working))
        try:
            os.link(self.locate(working), self.locate(name))
        except FileExistsError:
            return os.stat(self.locate(working)).st_nlink > 1  # NFS repeats a request whose reply was lost
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOSYS, errno.ENOTSUP):
                raise
            return None
        self._unsynced.add(os.path.dirname(self.locate(name)))
        return True

    def discard(self, working: str) -> None:
        with contextlib.suppress(FileNotFoundError, LostError):
            self._require_owned()
            os.unlink(self.locate(working))

    def _require_owned(self) -> None:
        if self.lock and self.lock.is_lost():
            raise LostError(
                errno.ESTALE,
                "this writer's part was sealed or taken over, or its folder was deleted or moved",
            )

    def delete(self, name: str) -> None:
        """NFS keeps a file that is open, under a hidden name, until it is closed."""
        try:
            self.discard(name)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        self._unsynced.add(os.path.dirname(self.locate(name)))

    def prune(self, directory: str) -> None:
        with contextlib.suppress(OSError):  # it holds something, or is a link or a mount point
            os.rmdir(self.locate(directory))
            self._made.discard(directory)
            self._unsynced.add(os.path.dirname(self.locate(directory)))

    def distrust(self, directory: str) -> None:
        """Have the next `sync` cover a directory that someone else has changed."""
        self._unsynced.add(self.locate(directory))

    def sync(self) -> None:
        """Make every earlier publish, move and delete durable."""
        for directory in sorted(self._unsynced):
            self._unsynced.discard(directory)  # first, so that a change made during the sync is kept
            if self._durable and os.path.isdir(directory):
                with _fatal():
                    _sync_directory(directory)


class OpenFile:
    """Closed when the last thread that reads it lets go."""

    fd = -1

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO in a file's place must not hang
        status = os.fstat(self.fd)
        self._nbytes, self._version = status.st_size, _version(status)
        if hasattr(os, "posix_fadvise"):
            # This doubles the read-ahead of scans alone. Asking for each next range was slower.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)

    def __del__(self, close: object = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)  # type: ignore[operator]

    def read(self, ranges: Sequence[Sequence[int]]) -> Iterator[bytes]:
        for offset, length in ranges:
            length = min(length, self._nbytes - offset)
            try:
                yield os.pread(self.fd, length, offset) if length > 0 else b""
            except OSError as error:
                if error.errno == errno.ESTALE:  # NFS forgets a file that another node replaced
                    raise ReplacedError from error
                raise

    def replaced(self) -> bool:
        try:
            return _version(os.fstat(self.fd)) != self._version
        except OSError:
            return True


class _ReopenedFile:
    """For Windows, which has no `pread`, and where an open file would block the writer's rename."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._version = _version(os.stat(path))

    def read(self, ranges: Sequence[Sequence[int]]) -> Iterator[bytes]:
        with open(self._path, "rb") as file:
            status = os.fstat(file.fileno())
            if _version(status) != self._version:
                raise ReplacedError
            found = []
            for offset, length in ranges:
                file.seek(min(offset, status.st_size))
                found.append(file.read(min(length, status.st_size)))
        return iter(found)

    def replaced(self) -> bool:
        try:
            return _version(os.stat(self._path)) != self._version
        except OSError:
            return True


def _verbatim(root: str) -> str:
    """The form of a Windows path in which `aux`, `con` and `nul` are names like any other."""
    if root.startswith(("\\\\?\\", "\\\\.\\")):
        return root
    return f"\\\\?\\UNC{root[1:]}" if root.startswith("\\\\") else f"\\\\?\\{root}"


def _version(status: os.stat_result) -> tuple[int, ...]:
    """It changes when a file is unlinked, and when `cp` writes another over it in place."""
    return status.st_ino, status.st_nlink, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextlib.contextmanager
def _fatal() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FatalError(error.errno, error.strerror or str(error), error.filename) from error


def _sync_file(path: str) -> None:
    fd = os.open(path, os.O_RDWR | _BINARY)
    try:
        _fsync(fd)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(fd)


def _sync_directory(path: str) -> None:
    if sys.platform == "win32":  # it cannot open a directory, and NTFS journals renames
        return
    fd = os.open(path, os.O_RDONLY)
    try:
        _fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems have no such call
            raise
    finally:
        os.close(fd)


def _fsync(fd: int) -> None:
    os.fsync(fd)
    if sys.platform == "darwin":  # there, fsync stops at the drive's own cache
        import fcntl

        with contextlib.suppress(OSError):  # network volumes lack it
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)


def _replace(old: str, new: str) -> None:
    if sys.platform == "win32":  # it refuses while a reader has the file open, which is never for long
        for _ in range(100):
            with contextlib.suppress(PermissionError):
                return os.replace(old, new)
            time.sleep(0.05)
    return os.replace(old, new)
