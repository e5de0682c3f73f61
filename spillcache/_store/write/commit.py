"""The commit, in the one order that is safe at every point:

1. Each changed column's shards are synced and renamed into place, and their directories synced.
2. The record is replaced. This is the commit.
3. The Zarr metadata follows, so a stock reader never sees rows that are not committed.
4. Only then may the record say that the part is closed.

Arrays at the root are guarded from stock readers, except while they are the whole cache in its order.
"""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterable

from spillcache._base.budget import INDEX_NBYTES
from spillcache._base.errors import CorruptCacheError
from spillcache._store.columns.writer import ColumnWriter
from spillcache._store.files.local import Folder
from spillcache._store.files.store import Readable, Store, read_if_there
from spillcache._store.format import filenames, metadata, record_file
from spillcache._store.format.parsing import MAX_NBYTES
from spillcache._store.format.record import Commit
from spillcache._store.read import catalog, ordering
from spillcache._store.read.snapshot import Snapshot


def is_described(
    store: Readable, directory: str, expected: metadata.Document, *, any_attributes: bool
) -> bool:
    """Whether a directory's `zarr.json` is as expected, but perhaps for a group's attributes."""
    try:
        found = json.loads(read_if_there(store, metadata.file_name(directory), MAX_NBYTES) or b"")
    except (IsADirectoryError, ValueError, RecursionError):
        return False
    if any_attributes and expected["node_type"] == "group" and isinstance(found, dict):
        found["attributes"] = expected["attributes"]
    return bool(found == expected)


def describe(store: Store, documents: dict[str, metadata.Document]) -> int:
    """Write those of a part's documents that are not as they should be. Returns how many were not."""

    def write(directory: str) -> bool:
        if is_described(store, directory, documents[directory], any_attributes=True):
            return False
        name, text = metadata.file_name(directory), _text(documents[directory])
        while not store.swap(filenames.spare_working(), name, read_if_there(store, name, MAX_NBYTES), text):
            pass
        return True

    return sum(catalog.in_parallel(store, write, list(documents)))


def guard_root(store: Store) -> None:
    """Call before changing a cache from another part: the one at its root is then no longer all of it."""
    with contextlib.suppress(FileNotFoundError, CorruptCacheError):
        if (root := catalog.read_commit(store, "0")).at_root and root.num_batches:
            describe(
                store, {name: doc for name, doc in metadata.documents(root).items() if metadata.GUARD in doc}
            )


def is_whole(store: Store, root: Commit) -> bool:
    """Whether the cache is finished, and is just the rows of this commit as they lie."""
    try:
        found = catalog.read(store) if root.at_root and not root.nested_in else None
        others = [commit for commit in found.commits if commit.id != root.id] if found else []
        if not found or any(commit.num_batches for commit in others) or any(root.forgotten):
            return False
        alone = dataclasses.replace(found, commits=[root, *others], additions={})
        snapshot, last = Snapshot(alone, INDEX_NBYTES), -1
        for rows, positions in () if root.unsorted else ordering.pages(snapshot, snapshot.table):
            if not isinstance(rows, range) or positions[0] <= last or (positions[1:] <= positions[:-1]).any():
                return False
            last = positions[-1]
        return snapshot.shortfall() is None and (root.unsorted or snapshot.num_samples == root.num_samples)
    except CorruptCacheError:
        return False


class Committer:
    def __init__(self, folder: Folder, last: Commit | None, is_whole: Callable[[Commit], bool]) -> None:
        self.last = last
        self._folder, self._is_whole = folder, is_whole
        self._described: dict[str, metadata.Document] = {}
        # Directories that an earlier writer described. It may have died before its sync.
        self._inherited: list[str] = []

    def publish_data(self, columns: Iterable[tuple[ColumnWriter, int]]) -> None:
        for column, rows in columns:
            if rows > column.committed_rows:
                column.publish(rows)
        while self._inherited:
            self._folder.distrust(self._inherited.pop())
        self._folder.sync()

    def record(self, commit: Commit) -> None:
        """Make `commit`, whose data is published, the part's last."""
        last = self.last
        was_closed = last and last.closed and last.num_batches == commit.num_batches
        if last and last.closed and last.at_root and not was_closed:
            self._describe(last, whole=False)
        self._write_record(dataclasses.replace(commit, closed=commit.closed and bool(was_closed)))
        whole = commit.closed and self._is_whole(commit)
        self._describe(commit, whole)
        self._write_record(commit)
        if whole and not self._is_whole(commit):  # another writer has just begun
            self._describe(commit, whole=False)

    def _write_record(self, commit: Commit) -> None:
        data = record_file.pack(commit)
        if self.last is None or data != record_file.pack(self.last):
            self._folder.put(filenames.working(commit.slot, "record"), filenames.record(commit.slot), data)
            self._folder.sync()
            self.last = commit

    def _describe(self, commit: Commit, whole: bool) -> None:
        documents = metadata.documents(commit, whole)
        for directory in documents.keys() - self._described.keys():
            shared = directory in metadata.shared(commit)
            fresh = not (shared or commit.generation) and self._folder.remote  # so it takes no request
            if not fresh and is_described(
                self._folder, directory, documents[directory], any_attributes=shared
            ):
                self._described[directory] = documents[directory]
                if directory != filenames.STATE:  # that one is synced with every record
                    self._inherited.append(directory)
        self._write_documents(commit.slot, documents, "group")
        self._move_dense_prefixes(commit)
        self._write_documents(commit.slot, documents, "array")
        self._folder.sync()

    def _write_documents(self, slot: str, documents: dict[str, metadata.Document], node_type: str) -> None:
        for directory, document in documents.items():
            if document["node_type"] == node_type and self._described.get(directory) != document:
                self._folder.put(
                    filenames.working(slot, "metadata"), metadata.file_name(directory), _text(document)
                )
                self._described[directory] = document

    def _move_dense_prefixes(self, commit: Commit) -> None:
        """A field that turned ragged is a group now, so its first shards go into an array within it."""
        folder = self._folder
        moves = [
            (f"{place.directories[0]}/{entry}", f"{place.directory}/{entry}")
            for place in commit.places()
            if place.directory != place.directories[0]
            for entry in folder.names(place.directories[0])
            if filenames.SHARD.fullmatch(entry)
            and not os.path.isdir(folder.locate(f"{place.directories[0]}/{entry}"))
        ]
        if moves:
            for _, new in moves:
                folder.make_directory(new.rpartition("/")[0])
            folder.sync()  # the old array's metadata must be gone, and the new folder there, first
            for old, new in moves:
                folder.move(old, new)
            folder.sync()


def _text(document: metadata.Document) -> bytes:
    return json.dumps(document, indent=2).encode()
