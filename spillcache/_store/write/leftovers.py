"""Deleting what a writer left uncommitted. Users keep files in a cache's folder, so a name proves nothing."""

import os

from spillcache._store.files.local import Folder
from spillcache._store.files.store import Store, read_whole
from spillcache._store.files.upload import Upload
from spillcache._store.format import metadata, names, shard
from spillcache._store.format.record import Commit, Place


def discard_uncommitted(folder: Folder, commit: Commit) -> None:
    """Delete the part's working files, and those of its shards that `commit` does not count."""
    for entry in folder.names(names.STATE):
        if f"{names.STATE}/{entry}".startswith(names.working(commit.rank)):
            folder.discard(f"{names.STATE}/{entry}")
    if commit.generation:
        places = {directory: place for place in commit.places() for directory in place.directories}
        _sweep(folder, commit.prefix[:-1], commit, places, set(metadata.documents(commit)))


def _sweep(folder: Folder, directory: str, commit: Commit, places: dict[str, Place], known: set[str]) -> bool:
    """Returns whether it deleted anything."""
    column = places[directory].column if directory in places else None
    counted = column.grid().shards_for(column.rows) if column else 0
    deleted = False
    for entry in folder.names(directory):
        name = f"{directory}/{entry}".lstrip("/")
        path = folder.locate(name)
        if not os.path.isdir(path):
            match = names.SHARD.fullmatch(entry)
            stamp = _stamp(folder, name) if match and int(match[1]) >= counted else None
            # A shard of a committed column that lies elsewhere is a copy that the user made.
            ours = (
                stamp is not None
                and stamp.part.hex() == commit.id
                and all(
                    place.column is column or place.column.id != stamp.column for place in places.values()
                )
            )
        elif name in known or not (
            os.path.islink(path) or names.METADATA in folder.names(name) or _is_part(directory, entry)
        ):
            ours = _sweep(folder, name, commit, places, known) and not (name in known or folder.names(name))
        else:
            continue
        if ours:
            folder.delete(name)
            deleted = True
    return deleted


def _is_part(directory: str, entry: str) -> bool:
    return directory == names.HIDDEN and bool(names.PART.fullmatch(entry))


def discard_upload(upload: Upload) -> None:
    """Delete the shards of uploads that were cut off, and the metadata that leads to them."""
    found = upload.bucket.walk("")
    shards = [
        name
        for name in found
        if names.SHARD.fullmatch(name.rpartition("/")[2]) and _stamp(upload.bucket, name)
    ]
    documents = {
        metadata.file_name("/".join(parts[:depth]))
        for parts in (name.split("/") for name in (*shards, names.UPLOADING))
        for depth in range(len(parts))
    }
    for name in (*sorted(documents.intersection(found)), *shards):
        upload.clear(name)


def _stamp(store: Store, name: str) -> shard.Stamp | None:
    """The stamp of a file that is a shard, of whatever column."""
    try:
        nbytes = shard.most_header_nbytes(read_whole(store, name, shard.ENTRY_NBYTES))
        return shard.find_stamp(read_whole(store, name, nbytes)) if nbytes else None
    except (FileNotFoundError, PermissionError):
        return None
