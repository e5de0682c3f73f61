"""A folder that comes into being with its first file, and goes with its last user.

If its process is killed, the next such folder that the same user makes beside it clears it away.
"""

import contextlib
import glob
import hashlib
import os
import platform
import shutil
import threading
import weakref

from spillcache._base.scratch import disk_folder
from spillcache._store.files.local import Folder
from spillcache._store.files.lock import Lock, is_free

_LOCK = "alive"
_alive: weakref.WeakValueDictionary[str, Folder] = weakref.WeakValueDictionary()


class TemporaryFolder(Folder):
    def __init__(self, parent: str | None) -> None:
        # Locks may not reach other machines, so each clears only its own folders.
        machine = hashlib.sha256(platform.node().encode()).hexdigest()[:8]
        self._siblings = os.path.join(parent or disk_folder(), f"spillcache-{machine}")
        super().__init__(self._siblings + os.urandom(8).hex(), durable=False)
        self._making = threading.Lock()
        self._locks: list[Lock] = []
        _alive[self.root] = self
        weakref.finalize(self, _remove, self.root, os.getpid(), self._locks)

    def __reduce__(self) -> tuple[object, ...]:
        return _find, (self.root,)

    def _make_root(self) -> None:
        with self._making:
            os.makedirs(self.root, mode=0o700, exist_ok=True)
            if self._locks or not hasattr(os, "getuid"):
                return
            # It gets its name only once it is held, so that it is never taken for abandoned.
            self._locks.append(Lock(self.locate(f"{_LOCK}-soon")))
            os.rename(self.locate(f"{_LOCK}-soon"), self.locate(_LOCK))
            for folder in glob.glob(glob.escape(self._siblings) + "[0-9a-f]" * 16):
                with contextlib.suppress(OSError):
                    if os.lstat(folder).st_uid == os.getuid() and is_free(os.path.join(folder, _LOCK)):
                        shutil.rmtree(folder, ignore_errors=True)


def _find(root: str) -> Folder:
    """A view unpickled in the process that made the folder keeps it alive like any other view."""
    return _alive.get(root) or Folder(root)


def _remove(root: str, owner: int, locks: list[Lock]) -> None:
    if os.getpid() == owner:
        for lock in locks:
            lock.release()
        shutil.rmtree(root, ignore_errors=True)
