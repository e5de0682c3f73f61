"""Adding fields to a finished cache, and dropping them. Either takes effect when one record is replaced.

1. Whoever does so shares rank 0's lock, which keeps writers out. Several may write their additions at once.
2. The record is read and replaced only in a `_turn`, so no one's fields are lost.
3. The record is there before any addition's folder, and goes after the last. So a lost one is noticed.
4. A folder that is not on record is deleted, unless its maker still holds its lock.
"""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from spillcache._base.errors import CacheLockedError, CorruptCacheError, StaleCacheError
from spillcache._store.files.local import Folder
from spillcache._store.files.lock import Lock
from spillcache._store.files.within import Within
from spillcache._store.format import added, names
from spillcache._store.format.added import AddedRecord
from spillcache._store.format.record import Commit
from spillcache._store.read import additions, catalog
from spillcache._store.write.claim import all_locked

_TURN_WAIT_S = 600


@contextlib.contextmanager
def without_writers(folder: Folder) -> Iterator[None]:
    if not folder.names(names.STATE):
        raise catalog.no_commit(folder)
    with all_locked(folder, shared=True):
        yield


@contextlib.contextmanager
def adding(
    folder: Folder,
    commits: Sequence[Commit],
    key: str,
    paths: Sequence[str],
    check: Callable[[list[str]], None],
) -> Iterator[Folder]:
    """Gives the folder to write the addition `key` in, and then puts its `paths` on record.

    `check` is given the paths that others have added by then, and may raise.
    """
    inner, before = Folder(folder.locate(names.addition(key))), None
    try:
        with _turn(folder):
            before = additions.read_record(folder)
            _sweep(folder, before)
            inner.lock = Lock(folder.locate(names.adding(key)))
            if not before.additions:
                _put(folder, before)
        yield inner
        with _turn(folder), all_locked(folder, shared=True):
            record = additions.read_record(folder)
            check(record.paths)
            marks = added.marks_of(commits)
            if not AddedRecord(marks, {}).belongs_to(catalog.read_commits(folder)):
                raise StaleCacheError(
                    f"{folder.root} has changed while fields were being added. Add them again."
                )
            # What is overwritten stays until the next sweep, for the views that are open.
            new = AddedRecord(marks, record.without(paths).additions | {key: tuple(paths)})
            _replace(folder, record, new)
            before = None
    finally:
        if inner.lock:
            inner.lock.release()
        with contextlib.suppress(OSError):  # the next sweep will do it
            if before is None:
                folder.delete(names.adding(key))
            else:
                with _turn(folder):
                    _sweep(folder, additions.read_record(folder))


def drop(folder: Folder, choose: Callable[[list[str]], Collection[str]] | None) -> None:
    """`choose` picks among the added paths. `None` drops them all, and mends any damage to them."""
    with _turn(folder):
        try:
            record = additions.read_record(folder)
        except CorruptCacheError:
            if choose:
                raise
            _put(folder, record := AddedRecord((), {}))
        left = record.without(choose(record.paths) if choose else record.paths)
        if left != record:
            _replace(folder, record, left)
        with contextlib.suppress(OSError):  # they are dropped, and the next sweep will free their space
            _sweep(folder, left)


@contextlib.contextmanager
def _turn(folder: Folder) -> Iterator[None]:
    deadline = time.monotonic() + _TURN_WAIT_S
    while True:
        try:
            lock = Lock(folder.locate(names.ADDED_LOCK))
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise CacheLockedError(f"another process is changing the fields of {folder.root}.") from None
            time.sleep(0.01)
    try:
        yield
    finally:
        lock.release()


def _put(folder: Folder, record: AddedRecord) -> None:
    try:
        folder.put(names.ADDED_WORKING, names.ADDED, added.pack(record))
    finally:
        folder.discard(names.ADDED_WORKING)
    folder.sync()


def _replace(folder: Folder, old: AddedRecord, new: AddedRecord) -> None:
    try:
        _put(folder, new)
    except OSError:
        with contextlib.suppress(OSError):  # if only the last sync failed, the new record is in place
            _put(folder, old)
        raise


def _sweep(folder: Folder, record: AddedRecord) -> None:
    """Delete the files that are not on record, and the record itself if there is nothing else."""
    folder.distrust(names.STATE)  # whoever wrote the record may have died before its sync
    folder.sync()
    locks = {match[1] for match in map(names.ADDING.fullmatch, folder.names(names.STATE)) if match}
    busy = False
    for key in additions.folders(folder) | locks:
        if key in locks:
            try:
                Lock(folder.locate(names.adding(key))).release()
            except BlockingIOError:
                busy = True
                continue
            folder.delete(names.adding(key))
        for name in _unwanted(folder, key, record.additions.get(key)):
            folder.delete(name)
    folder.sync()
    if not (record.additions or busy or additions.folders(folder)):
        folder.delete(names.ADDED)
        folder.sync()


def _unwanted(folder: Folder, key: str, paths: Sequence[str] | None) -> list[str]:
    """The addition's folder, or those of its fields that were dropped."""
    home = names.addition(key)
    if not paths:
        return [home]
    try:
        fields = [field.type.keys for field in catalog.read_commit(Within(folder, home), 0).fields]
    except (FileNotFoundError, CorruptCacheError):
        return []
    dropped = (
        d for keys, d in zip(fields, names.field_directories(fields), strict=True) if keys[0] not in paths
    )
    return [name for directory in dropped if os.path.lexists(folder.locate(name := f"{home}/{directory}"))]
