"""A lock on a file, held by one process and never by its forked children."""

import errno
import os
import sys
import warnings

_held: set["Lock"] = set()


class Lock:
    """Raises `BlockingIOError` if anyone holds it, in this process or another, unless both share it."""

    def __init__(self, path: str, *, shared: bool = False) -> None:
        self._fd: int | None = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._path = path
        _held.add(self)
        try:
            _acquire(self._fd, path, shared)
            self._status = os.fstat(self._fd)
            if self._status.st_nlink == 0:  # its last holder removed the cache meanwhile
                raise BlockingIOError(errno.EAGAIN, "the lock file was removed", path)
        except BaseException:
            self._close()
            raise

    def is_lost(self) -> bool:
        """Whether its file was deleted or moved while it was held, so that another may have the path."""
        try:
            return self._fd is not None and not os.path.samestat(self._status, os.stat(self._path))
        except (FileNotFoundError, NotADirectoryError):
            return True

    def release(self) -> None:
        if self._fd is not None and sys.platform != "win32":
            import fcntl

            try:  # closing is not enough while a child that has just forked still shares the file
                fcntl.flock(self._fd, fcntl.LOCK_UN)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
        self._close()

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        _held.discard(self)
        if fd is not None:
            os.close(fd)


_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


def _acquire(fd: int, path: str, shared: bool) -> None:
    if sys.platform == "win32":  # it has no shared locks
        import msvcrt

        try:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError(errno.EAGAIN, error.strerror, path) from None
    else:
        import fcntl

        try:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            warnings.warn(
                f"the file system of {path} has no locks, so nothing stops a second writer on this rank",
                RuntimeWarning,
                stacklevel=2,
            )


def _close_in_child() -> None:
    # Unlocking here would release the parent's lock; staying open would keep it past the parent's death.
    for lock in list(_held):
        lock._close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
