"""A folder that comes into being with its first file, and goes with its last user."""

import os
import shutil
import tempfile
import weakref

from spillcache._base import machine
from spillcache._store.files.local import Folder

_alive: weakref.WeakValueDictionary[str, Folder] = weakref.WeakValueDictionary()


class TemporaryFolder(Folder):
    def __init__(self, parent: str | None) -> None:
        name = f"spillcache-{os.urandom(8).hex()}"
        super().__init__(os.path.join(parent or _default_parent(), name), durable=False)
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


def _default_parent() -> str:
    # tempfile.gettempdir() proves its answer by writing a file, so it comes last.
    usual = [tempfile.tempdir, *map(os.environ.get, ("TMPDIR", "TEMP", "TMP")), "/tmp", "/var/tmp"]
    for folder in filter(None, [*usual, os.path.expanduser("~/.cache")]):
        if os.access(folder, os.W_OK | os.X_OK) and not machine.memory_backed(folder):
            return os.path.abspath(folder)
    return tempfile.gettempdir()
