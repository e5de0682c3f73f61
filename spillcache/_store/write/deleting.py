"""Deleting what a cache wrote, and nothing else. Users keep files in its folder, so a name proves nothing."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence

from spillcache._base.errors import CorruptCacheError
from spillcache._store.files.store import Store, read_whole
from spillcache._store.format import filenames, metadata, record_file, shard
from spillcache._store.format.record import Commit, Role
from spillcache._store.read import catalog
from spillcache._store.write import sealing


def delete(store: Store, files: Iterable[str], keep: Collection[str] = ()) -> None:
    """Delete these files, and the directories that this empties, but for those to `keep`."""
    files = list(files)
    for _ in catalog.in_parallel(store, store.delete, files):
        pass
    for directory in sorted({parent for name in files for parent in _parents(name)}, reverse=True):
        if directory not in ("", filenames.HIDDEN, filenames.STATE, *keep):
            store.prune(directory)


def delete_folder(store: Store, directory: str) -> None:
    """For one that only the library writes to."""
    for entry in () if store.remote else store.names(directory):  # a walk does not show empty directories
        if not os.path.islink(path := store.locate(name := f"{directory}/{entry}")) and os.path.isdir(path):
            delete_folder(store, name)
    for _ in catalog.in_parallel(store, store.delete, list(store.walk(directory))):
        pass
    store.prune(directory)


def uncounted(store: Store, commit: Commit) -> dict[str, int]:
    """A part's working files, and the shards that its commit does not count, with their sizes."""
    files, places = _files(store, commit), {d: place for place in commit.places() for d in place.directories}
    columns, known = {place.column.id for place in places.values()}, metadata.documents(commit)
    found = {} if store.remote else working_files(store, commit.slot)
    for name, nbytes in files.items():
        directory, _, entry = name.rpartition("/")
        column = places[directory].column if directory in places else None
        match = filenames.SHARD.fullmatch(entry)
        if not match or (column and int(match[1]) < column.grid().shards_for(column.rows)):
            continue
        # A shard of a committed column that lies elsewhere, or one in a foreign array, is the user's copy.
        foreign = any(metadata.file_name(d) in files and d not in known for d in _parents(name))
        stamp = None if foreign else _stamp(store, name)
        if stamp and (column or (stamp.part.hex() == commit.id and stamp.column not in columns)):
            found[name] = nbytes
    return found


def working_files(store: Store, slot: str) -> dict[str, int]:
    prefix = filenames.working(slot).removeprefix(f"{filenames.STATE}/")
    found = {}
    for name in (
        f"{filenames.STATE}/{entry}" for entry in store.names(filenames.STATE) if entry.startswith(prefix)
    ):
        with contextlib.suppress(FileNotFoundError):
            found[name] = os.lstat(store.locate(name)).st_size
    return found


def delete_uncounted(store: Store, commit: Commit) -> int:
    """Returns how many bytes that freed."""
    files = uncounted(store, commit)
    delete(store, files, metadata.documents(commit))
    return sum(files.values())


def delete_part(store: Store, slot: str) -> None:
    """Its record goes first, so that a part that is cut short here never opens."""
    if slot in catalog.slots(store):
        store.move(filenames.record(slot), filenames.retired(slot))
    store.sync()
    _delete_data(store, slot)
    store.sync()
    delete(store, [filenames.record(slot), filenames.retired(slot)])
    store.sync()


def remove(store: Store, *, mark: bool = True) -> None:
    """If the user's files stay, so does a `mark`, by which a new cache may be made among them."""
    if store.names(""):
        with sealing.without_writers(store):
            clear(store)
        store.delete(filenames.lock("0"))
    if mark and catalog.holds_other_files(store):
        store.swap(filenames.spare_working(), f"{filenames.DELETED}cache", None, b"")
    for directory in (filenames.STATE, filenames.HIDDEN, ""):
        store.prune(directory)


def clear(store: Store) -> None:
    """Delete a cache, but for the held lock. The records go first, so that one cut short never opens."""

    def retire(slot: str) -> None:
        sealing.fence(store, slot)
        store.move(filenames.record(slot), filenames.retired(slot))

    for _ in catalog.in_parallel(store, retire, catalog.slots(store)):
        pass
    store.sync()
    entries, hidden = store.names(filenames.STATE), store.names(filenames.HIDDEN)
    state, retired = [f"{filenames.STATE}/{entry}" for entry in entries], filenames.RETIRED.keys(entries)
    additions = map(filenames.addition, filenames.ADDITIONS.keys(hidden))
    lists = map(filenames.listing, filenames.LISTS.keys(hidden))
    for directory in (*additions, *lists, filenames.LEDGER):
        if store.names(directory):
            delete_folder(store, directory)
            store.sync()  # a new cache here must not find them
    if filenames.ADDED in state:
        store.delete(filenames.ADDED)
        store.sync()
    for slot in {*retired, *catalog.slots_with_data(store)}:
        _delete_data(store, slot)
    if retired or filenames.UPLOADING in state:
        store.delete(filenames.METADATA)
    store.sync()
    rest = [name for name in store.walk(filenames.HIDDEN) if name != filenames.lock("0")]
    delete(store, (name for name in rest if not name.endswith("-retired")))
    delete(store, (name for name in rest if name.endswith("-retired")))  # they say that this is no damage


def in_the_way(store: Store, homes: Iterable[str]) -> str | None:
    """A file of the user's that fields with these folders, at the root, would run into or overwrite."""
    tops = set(store.names(""))
    folders = {
        directory
        for home in homes
        if home.partition("/")[0] in tops
        for directory in (*_parents(home)[1:], home, *(f"{home}/{role}" for role in Role))
    }
    found = {name for name in folders if not store.remote and os.path.isfile(store.locate(name))} | {
        f"{directory}/{entry}"
        for directory in folders
        for entry in store.names(directory)
        if entry in (filenames.METADATA, filenames.HIDDEN) or filenames.SHARD.fullmatch(entry)
    }
    if found:
        commit = _readable(store, filenames.record("0")) or _readable(store, filenames.retired("0"))
        found.difference_update(_at_root(store, commit) if commit and commit.at_root else _stamped(store))
    return min(found, default=None)


def _readable(store: Store, record: str) -> Commit | None:
    with contextlib.suppress(FileNotFoundError, CorruptCacheError):
        return catalog.parsed(store, record, record_file.parse)
    return None


def _delete_data(store: Store, slot: str) -> None:
    """Everything of a part whose record is retired, or lost."""
    commit = _readable(store, filenames.retired(slot))
    commit = commit if commit and commit.slot == slot else None
    folders = [filenames.part_prefix(slot, at_root=False)[:-1]]
    if slot == "0" and (commit is None or commit.at_root):
        files = list(_at_root(store, commit) if commit else _stamped(store))
        delete(store, files)
        made = {
            *(metadata.documents(commit) if commit else ()),
            *(d for name in files for d in _parents(name)),
        }
        for directory in sorted(made - {"", filenames.HIDDEN, filenames.STATE}, reverse=True):
            store.prune(directory)  # an earlier try may have emptied it
            _set_aside(store, directory)
        # The batches are how data without a record is noticed, so they go last.
        folders += sorted(_own_columns(store), key=lambda name: name.endswith("/batches"))
    for directory in folders:
        delete_folder(store, directory)
        _set_aside(store, directory)


def _set_aside(store: Store, directory: str) -> None:
    """NFS keeps a deleted file that a view has open, and its directory, which a new cache may need."""
    left = {} if store.remote else store.walk(directory)
    if left and all(name.rpartition("/")[2].startswith(".nfs") for name in left):
        store.move(directory, filenames.DELETED + os.urandom(8).hex())


def _at_root(store: Store, commit: Commit) -> Iterator[str]:
    """The files of a part's fields, which lie among the user's."""
    files, documents = _files(store, commit), metadata.documents(commit)
    places = {directory: place.column for place in commit.places() for directory in place.directories}
    yield from (name for name in uncounted(store, commit) if not name.startswith(f"{filenames.HIDDEN}/"))
    for name in files:
        directory, _, entry = name.rpartition("/")
        column, match = places.get(directory), filenames.SHARD.fullmatch(entry)
        counted = column and match and int(match[1]) < column.grid().shards_for(column.rows)
        ours = counted or (entry == filenames.METADATA and directory in documents)
        if ours and directory and not name.startswith(f"{filenames.HIDDEN}/"):
            yield name


def _stamped(store: Store) -> Iterator[str]:
    """The same without a record to go by: shards of the part whose batches are there, and their metadata."""
    batches = _stamp(store, f"{filenames.HIDDEN}/batches/{filenames.shard(0, 0)}")
    for name in _files(store, None):
        is_shard = filenames.SHARD.fullmatch(name.rpartition("/")[2]) and not name.startswith(
            f"{filenames.HIDDEN}/"
        )
        if batches and is_shard and (stamp := _stamp(store, name)) and stamp.part == batches.part:
            yield name
            yield from (metadata.file_name(directory) for directory in _parents(name) if directory)


def _files(store: Store, commit: Commit | None) -> dict[str, int]:
    """Those beneath a part's prefix, without other parts, and without other caches that lie there."""
    if commit and not commit.at_root:
        return store.walk(commit.prefix[:-1])
    tops = [entry for entry in store.names("") if entry not in (filenames.HIDDEN, filenames.METADATA)]
    tops += _own_columns(store)
    files = {name: nbytes for top in tops for name, nbytes in store.walk(top).items()}
    others = tuple(
        {name.partition(f"/{filenames.STATE}/")[0] + "/" for name in files if f"/{filenames.STATE}/" in name}
    )
    return {name: nbytes for name, nbytes in files.items() if not name.startswith(others)}


def _own_columns(store: Store) -> list[str]:
    """The folders of the columns that the part at the root has beside its fields."""
    entries = set(store.names(filenames.HIDDEN)) - {"state", filenames.METADATA}
    nested = (filenames.PARTS, filenames.ADDITIONS, filenames.LISTS)
    return [f"{filenames.HIDDEN}/{e}" for e in entries if not any(series.keys([e]) for series in nested)]


def _parents(name: str) -> Sequence[str]:
    steps = name.split("/")
    return ["/".join(steps[:depth]) for depth in range(len(steps))]


def _stamp(store: Store, name: str) -> shard.Stamp | None:
    """The stamp of a file that is a shard, of whatever column."""
    try:
        nbytes = shard.most_header_nbytes(read_whole(store, name, shard.ENTRY_NBYTES))
        return shard.find_stamp(read_whole(store, name, nbytes)) if nbytes else None
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        return None
