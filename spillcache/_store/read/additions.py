"""Finding the fields that were added to a cache, and checking that they belong to its commit."""

import contextlib
from collections.abc import Sequence

from spillcache._base import checks
from spillcache._base.errors import CorruptCacheError, IncompleteCacheError, StaleCacheError, damaged
from spillcache._store.files.store import File, Store, read_whole
from spillcache._store.files.within import Within
from spillcache._store.format import FormatError, added, names, record_file, tree
from spillcache._store.format.added import AddedRecord
from spillcache._store.format.record import Commit, Scope
from spillcache._store.read import catalog
from spillcache._store.read.parts import Part

_FIX = "Restore it from a copy, or give up the added fields with spillcache.drop_fields(path, '*')."


class _Addition(Within):
    def __init__(self, store: Store, key: str, paths: tuple[str, ...]) -> None:
        super().__init__(store, names.addition(key))
        self._key, self._paths = key, paths

    def open(self, name: str) -> File:
        try:
            return super().open(name)
        except FileNotFoundError:
            with contextlib.suppress(CorruptCacheError):
                if read_record(self.store).additions.get(self._key) != self._paths:
                    raise StaleCacheError(
                        f"fields of {self.root} were dropped or replaced after this view was made. "
                        "Open it again."
                    ) from None
            raise


def part_of(store: Store, commit: Commit, paths: tuple[str, ...]) -> Part:
    return Part(_Addition(store, commit.id, paths), commit, only=paths)


def folders(store: Store) -> set[str]:
    """The ids of the additions that have a folder, whether or not they are on record."""
    return {match[1] for match in map(names.ADDITION.fullmatch, store.names(names.HIDDEN)) if match}


def read_record(store: Store) -> AddedRecord:
    """An empty one, if nothing was added."""
    seen: set[str] = set()
    while True:
        try:
            return added.parse(read_whole(store, names.ADDED, record_file.MAX_NBYTES))
        except (FormatError, IsADirectoryError) as error:
            raise damaged(f"the record {store.locate(names.ADDED)} cannot be used: {error}.", _FIX) from None
        except FileNotFoundError:
            found = folders(store)
        if not found:
            return AddedRecord((), {})
        if found & seen:  # the record is there for as long as any folder is, and this one outlasted the read
            raise damaged(
                f"the record {store.locate(names.ADDED)} is missing, and its fields have data.", _FIX
            )
        seen = found


def read_parts(store: Store, commits: Sequence[Commit]) -> list[Part]:
    """The additions to the cache that has these commits."""
    record = read_record(store)
    try:
        if record.additions and not record.belongs_to(commits):
            raise _of_another_commit(store, record, commits)
        stored = (path for commit in commits for _, path in tree.leaves(commit.tree))
        if record.additions and (clash := names.overlap(record.paths, stored)):
            raise damaged(
                f"the record {store.locate(names.ADDED)} lists {clash[0]!r}, beside {clash[1]!r}.", _FIX
            )
        return [_read_part(store, key, paths) for key, paths in record.additions.items()]
    except CorruptCacheError:
        if added.marks_of(catalog.read_commits(store)) != added.marks_of(commits):
            raise IncompleteCacheError(f"{store.root} is being removed or replaced.") from None
        if read_record(store) != record:
            return read_parts(store, commits)
        raise


def _read_part(store: Store, key: str, paths: tuple[str, ...]) -> Part:
    folder = Within(store, names.addition(key))
    where = f"the commit record {folder.locate(names.record(0))}"
    try:
        commit = catalog.read_commit(folder, 0)
    except FileNotFoundError:
        raise damaged(f"{where} is missing. It is that of {checks.listed(paths)}.", _FIX) from None
    held = {field.type.keys for field in commit.fields if field.type.scope == Scope.SAMPLE}
    if commit.id != key or not commit.closed or not held.issuperset((path,) for path in paths):
        raise damaged(f"{where} is not the one that {store.locate(names.ADDED)} lists.", _FIX)
    return part_of(store, commit, paths)


def _of_another_commit(store: Store, record: AddedRecord, commits: Sequence[Commit]) -> CorruptCacheError:
    same_cache = {mark.id for mark in record.marks} & {commit.id for commit in commits}
    return damaged(
        f"the fields in {store.locate(names.ADDED)}, {checks.listed(record.paths)}, were added to "
        f"{'other samples than this cache now has' if same_cache else 'another cache'}.",
        _FIX,
    )
