"""A file system that promises as little as POSIX does, to replay a journal of `Storage` on.

A write is safe once its file is synced, and a directory entry once its directory is. Until then a power cut
may keep or lose each one on its own, and may leave garbage where a write went. The one further promise is
that a rename is atomic: the old name does not go unless the new one comes.
"""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(eq=False)
class Node:
    is_directory: bool
    content: bytes | dict  # as a running system shows it
    changes: list = field(default_factory=list)


@dataclass(eq=False)
class Change:
    """Bytes written at an offset of a file, or a name in a directory given a node or `None`."""

    node: Node
    where: int | str
    what: bytes | Node | None
    removal: "Change | None" = None  # of the old name, if this is the new name of a rename
    doomed: bool = False  # its sync failed, and Linux then drops the pages and reports success next time


class Disk:
    def __init__(self, files=()):
        """It begins with `files`, all synced."""
        self.root = Node(True, {})
        self.unsynced = []
        for name in sorted(files)[1:]:
            self.apply(("mkdir" if files[name] is None else "open", name, "", 0, b""))
            if files[name]:
                self.apply(("write", name, "", 0, files[name]))
        self.unsynced = []

    def find(self, name):
        node = self.root
        for part in name.split("/"):
            node = node if part in ("", ".") else node.content[part]
        return node

    def apply(self, operation):
        kind, name, target, offset, data = operation
        if kind in ("open", "mkdir"):
            self._enter(name, Node(True, {}) if kind == "mkdir" else Node(False, b""))
        elif kind in ("unlink", "rmdir"):
            self._enter(name, None)
        elif kind == "replace":
            addition = self._enter(target, self.find(name))
            addition.removal = self._enter(name, None)
        elif kind == "link":
            self._enter(target, self.find(name))
        elif kind == "write":
            node = self.find(name)
            node.content = _written(node.content, offset, data)
            self._note(Change(node, offset, data))
        elif kind == "fsync":
            node = self.find(name)
            self.unsynced = [change for change in self.unsynced if change.node is not node or change.doomed]
        elif not (node := self.find(name)).is_directory:
            for change in self.unsynced:
                change.doomed |= change.node is node

    def _enter(self, name, node):
        parent, _, entry = name.rpartition("/")
        directory = self.find(parent)
        if node:
            directory.content[entry] = node
        else:
            del directory.content[entry]
        return self._note(Change(directory, entry, node))

    def _note(self, change):
        change.node.changes.append(change)
        self.unsynced.append(change)
        return change

    def after_power_cut(self, lost=(), garbled=()):
        """Each file's bytes, and `None` for each directory, without these of the unsynced changes."""
        lost, garbled, found = set(lost), set(garbled), {}
        lost |= {change.removal for change in lost if change.removal}
        hit = {change.node for change in lost | garbled}

        def visit(node, name):
            content = _replayed(node, lost, garbled) if node in hit else node.content
            found[name] = None if node.is_directory else content
            for entry, child in content.items() if node.is_directory else ():
                visit(child, f"{name}/{entry}" if name else entry)

        visit(self.root, "")
        return found


def at_random(unsynced, rng):
    """The changes to lose, and those to garble."""
    return [[change for change in unsynced if rng.random() < 0.5] for _ in range(2)]


def _replayed(node, lost, garbled):
    kept = [change for change in node.changes if change not in lost]
    if node.is_directory:
        return {name: child for name, child in {c.where: c.what for c in kept}.items() if child}
    content = b""
    for change in kept:
        whole = len(change.what) // 2 if change in garbled else len(change.what)
        content = _written(content, change.where, change.what[:whole].ljust(len(change.what), b"\xa5"))
    return content


def _written(content, offset, data):
    return content[:offset].ljust(offset, b"\0") + data + content[offset + len(data) :] if data else content


def files_of(folder):
    """A real folder, as `Disk.after_power_cut` gives one."""
    found = {"": None}
    for directory, subfolders, files in os.walk(folder):
        prefix = f"{directory}/"[len(str(folder)) + 1 :]
        found |= {prefix + name: None for name in subfolders}
        found |= {prefix + name: Path(directory, name).read_bytes() for name in files}
    return found


def restore(folder, files):
    """Make a real folder hold exactly `files`."""
    present = files_of(folder)
    for name in sorted(present, reverse=True):
        if files.get(name, 0) != present[name]:
            (shutil.rmtree if present.pop(name) is None else os.unlink)(f"{folder}/{name}")
    for name in sorted(files.keys() - present.keys()):
        if files[name] is None:
            os.mkdir(f"{folder}/{name}")
        else:
            Path(folder, name).write_bytes(files[name])
