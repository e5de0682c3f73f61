"""A folder that comes into being with its first file, and goes with its last user."""

import os
import shutil
import weakref

from spillcache._base.scratch import disk_folder
from spillcache._store.files.local import Folder

_alive: weakref.WeakValueDictionary[str, Folder] = weakref.WeakValueDictionary()


class TemporaryFolder(Folder):
    def __init__(self, parent: str | None) -> None:
        name = f"spillcache-{os.urandom(8).hex()}"
        super().__init__(os.path.join(parent or disk_folder(), name), durable=False)
        _alive[self.root] = self
        weakref.finalize(self, _remove, self.root, os.getpid())

    def __reduce__(self) -> tuple[object, ...]:
        return _find, (self.root,)

    def _make_root(self) -> None:
        os.makedirs(self.root, mode=0o700, exist_ok=True)


def _find(root: str) -> Folder:
    """A view unpickled in the process that made the folder keeps it alive like any other view."""
    return _alive.get(root) or Folder(root)


def _remove(root: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(root, ignore_errors=True)
