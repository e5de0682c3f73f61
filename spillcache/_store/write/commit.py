"""The commit, in the one order that is safe at every point:

1. Each changed column's shards are synced and renamed into place, and their directories synced.
2. The record is replaced. This is the commit.
3. The Zarr metadata follows, so a stock reader never sees rows that are not committed.
4. Only then may the record say that the part is closed.
"""

import dataclasses
import json
import os
from collections.abc import Iterable

from spillcache._store.columns.writer import ColumnWriter
from spillcache._store.files.local import Folder
from spillcache._store.files.store import Store, read_whole
from spillcache._store.format import metadata, names, record_file
from spillcache._store.format.record import Commit


def is_described(store: Store, directory: str, expected: metadata.Document, *, any_attributes: bool) -> bool:
    """Whether a directory's `zarr.json` is as expected, but perhaps for a group's attributes."""
    try:
        found = json.loads(read_whole(store, metadata.file_name(directory), record_file.MAX_NBYTES))
    except (FileNotFoundError, IsADirectoryError, ValueError, RecursionError):
        return False
    if any_attributes and expected["node_type"] == "group" and isinstance(found, dict):
        found["attributes"] = expected["attributes"]
    return bool(found == expected)


class Committer:
    def __init__(self, folder: Folder, last: Commit | None) -> None:
        self.last = last
        self._folder = folder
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
        was_closed = self.last and self.last.closed and self.last.num_batches == commit.num_batches
        self._write_record(dataclasses.replace(commit, closed=commit.closed and bool(was_closed)))
        self._describe(commit)
        self._write_record(commit)

    def _write_record(self, commit: Commit) -> None:
        data = record_file.pack(commit)
        if self.last is None or data != record_file.pack(self.last):
            self._folder.put(names.working(commit.rank, "record"), names.record(commit.rank), data)
            self._folder.sync()
            self.last = commit

    def _describe(self, commit: Commit) -> None:
        documents = metadata.documents(commit)
        for directory in documents.keys() - self._described.keys():
            shared = directory in metadata.shared(commit)
            if is_described(self._folder, directory, documents[directory], any_attributes=shared):
                self._described[directory] = documents[directory]
                if directory != names.STATE:  # that one is synced with every record
                    self._inherited.append(directory)
        self._write_documents(commit.rank, documents, "group")
        self._move_dense_prefixes(commit)
        self._write_documents(commit.rank, documents, "array")
        self._folder.sync()

    def _write_documents(self, rank: int, documents: dict[str, metadata.Document], node_type: str) -> None:
        for directory, document in documents.items():
            if document["node_type"] == node_type and self._described.get(directory) != document:
                text = json.dumps(document, indent=2).encode()
                self._folder.put(names.working(rank, "metadata"), metadata.file_name(directory), text)
                self._described[directory] = document

    def _move_dense_prefixes(self, commit: Commit) -> None:
        """A field that turned ragged is a group now, so its first shards go into an array within it."""
        moves = [
            (f"{place.directories[0]}/{entry}", f"{place.directory}/{entry}")
            for place in commit.places()
            if place.directory != place.directories[0]
            for entry in self._folder.names(place.directories[0])
            if names.SHARD.fullmatch(entry)
            and os.path.isfile(self._folder.locate(f"{place.directories[0]}/{entry}"))
        ]
        if moves:
            for _, new in moves:
                self._folder.make_directory(new.rpartition("/")[0])
            self._folder.sync()  # the old array's metadata must be gone, and the new folder there, first
            for old, new in moves:
                self._folder.move(old, new)
            self._folder.sync()
