"""Keeping writers out. A folder has locks. In a bucket, a part's record is changed under its writer."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence

from spillcache._base.errors import CacheExistsError, CacheLockedError
from spillcache._store.files.local import Folder
from spillcache._store.files.lock import Lock
from spillcache._store.files.store import Store, read_if_there
from spillcache._store.format import filenames, metadata, record_file
from spillcache._store.format.parsing import MAX_NBYTES, VERSION
from spillcache._store.format.record import Commit
from spillcache._store.read import catalog


def require_cache_or_nothing(store: Store, fix: str) -> None:
    if isinstance(store, Folder):
        if os.path.isdir(store.locate(filenames.STATE)):
            return
        if os.path.lexists(store.root) and not os.path.isdir(store.root):
            raise CacheExistsError(f"{store.root} is a file, not a cache, and was left alone. {fix}")
    elif read_if_there(store, metadata.file_name(filenames.STATE), 1):  # a listing grows with the parts
        return
    # Another writer may be making it just now, or one of a removed cache may have left something.
    if catalog.holds_other_files(store) and "state" not in store.held(filenames.HIDDEN):
        raise CacheExistsError(f"{store.root} is not empty and is not a cache, and was left alone. {fix}")


def lock(folder: Folder, slot: str, refusal: type[Exception] = CacheLockedError) -> Lock:
    folder.make_directory(filenames.STATE)
    with refusing(folder, slot, refusal):
        return Lock(folder.locate(filenames.lock(slot)))


@contextlib.contextmanager
def refusing(store: Store, slot: str, refusal: type[Exception] = CacheLockedError) -> Iterator[None]:
    """Explain a lock that another holds."""
    try:
        yield
    except BlockingIOError:
        raise refusal(
            f"{store.root} has a live writer on rank {slot.partition('.')[0]}. Close that one first, or give "
            "each process its own rank=. spillcache.open(path, partial=True) reads beside a writer."
        ) from None


@contextlib.contextmanager
def without_writers(store: Store, own: Lock | None = None) -> Iterator[None]:
    """Refuse a folder in which a rank is writing, and hold rank 0's lock, unless it is one's `own`."""
    with contextlib.ExitStack() as held:
        if isinstance(store, Folder):
            if own is None:
                first = lock(store, "0")
                with refusing(store, "0"):
                    held.callback(first.renewed().release)
            for rank in set(catalog.keys_of(store, filenames.RANK_LOCKS)) - {"0"}:
                lock(store, rank).release()  # one at a time: there may be thousands
        yield


def fence(store: Store, slot: str) -> None:
    """Have a local writer's next change fail, also one for which it has just checked its lock."""
    if not store.remote:
        if filenames.lock(slot) != filenames.lock("0"):  # which the caller holds, on a new file
            store.delete(filenames.lock(slot))
        store.delete(filenames.working(slot, "record"))


def seal(store: Store, slot: str, edit: Callable[[Commit], Commit] = lambda commit: commit) -> Commit | None:
    """End a part for good, and return its last commit, after an `edit`. Its writer's next one fails."""
    fence(store, slot)
    name = filenames.record(slot)
    while (data := read_if_there(store, name, MAX_NBYTES)) is not None:
        found = catalog.read_commit(store, slot, data)
        commit = dataclasses.replace(edit(found), sealed=True)
        if commit == found:
            return found
        # An earlier release would ignore what is forgotten.
        commit = dataclasses.replace(commit, version=VERSION) if commit.forgotten.samples else commit
        if store.swap(filenames.spare_working(), name, data, record_file.pack(commit)):
            return commit
    return None


def stop(store: Store, commits: Sequence[Commit]) -> list[Commit]:
    """End the writers of these parts, and return their last commits. Call it `without_writers`."""

    def last(commit: Commit) -> Commit | None:
        if store.remote or commit.rank is None:
            return seal(store, commit.slot) if commit.is_open else commit
        fence(store, commit.slot)  # a rank's part in a folder may be reopened
        with contextlib.suppress(FileNotFoundError):
            return catalog.read_commit(store, commit.slot)
        return None

    return list(filter(None, catalog.in_parallel(store, last, commits)))
