"""A lock on a file, held by one process and never by its forked children.

Some file systems have no locks, or locks that stay within one machine. So a holder also makes the file its
own, by replacing it, and checks before each change that no one has replaced it since.
"""

import errno
import os
import sys

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
_held: set["Lock"] = set()


class Lock:
    """Raises `BlockingIOError` if anyone is known to hold it, in this process or another."""

    def __init__(self, path: str, flags: int = os.O_CREAT) -> None:
        self._fd: int | None = os.open(path, os.O_RDWR | flags, 0o666)
        self._path = path
        _held.add(self)
        try:
            self.is_real = _acquire(self._fd, path)
            self._status = os.fstat(self._fd)
            if self._status.st_nlink == 0:  # its last holder removed it meanwhile
                raise BlockingIOError(errno.EAGAIN, "the lock file was removed", path)
        except BaseException:
            self._close()
            raise

    def renewed(self) -> "Lock":
        """This lock on a new file. Whoever else thinks that they hold it has then lost it."""
        if sys.platform == "win32":  # it cannot remove an open file, and its locks reach every machine
            return self
        try:
            os.unlink(self._path)
            return Lock(self._path, os.O_CREAT | os.O_EXCL)
        except (FileExistsError, FileNotFoundError) as error:
            raise BlockingIOError(errno.EAGAIN, "another has taken the lock", self._path) from error
        finally:
            self.release()

    def is_lost(self) -> bool:
        """Whether its file was deleted or moved while it was held, so that another may have the path."""
        try:
            return self._fd is not None and not os.path.samestat(self._status, os.stat(self._path))
        except (FileNotFoundError, NotADirectoryError):
            return True

    def release(self) -> None:
        if self._fd is not None and self.is_real and sys.platform != "win32":
            import fcntl

            fcntl.flock(self._fd, fcntl.LOCK_UN)  # closing is not enough while a new child shares the file
        self._close()

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        _held.discard(self)
        if fd is not None:
            os.close(fd)


def is_free(path: str) -> bool:
    """Whether a lock file is there, and is known to have no holder."""
    try:
        lock = Lock(path, 0)
    except (BlockingIOError, FileNotFoundError):
        return False
    lock.release()
    return lock.is_real


def _acquire(fd: int, path: str) -> bool:
    """Returns whether the file system has locks."""
    if sys.platform == "win32":
        import msvcrt

        try:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError(errno.EAGAIN, error.strerror, path) from None
    else:
        import fcntl

        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return False
    return True


def _close_in_child() -> None:
    # Unlocking here would release the parent's lock; staying open would keep it past the parent's death.
    for lock in list(_held):
        lock._close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
