"""Putting added fields on record, and dropping them. Either takes effect with one change of the ledger.

1. An addition is in the ledger, with no fields, before it has a folder.
2. So a folder that is not in the ledger can be deleted by anyone, at any time.
3. One with no fields is taken out of the ledger only if its writer is known to be dead, or by `repair`.
"""

import contextlib
import dataclasses
import errno
from collections.abc import Callable, Collection, Iterator, Sequence

from spillcache._base.errors import CorruptCacheError
from spillcache._store.files.local import Folder
from spillcache._store.files.lock import is_free
from spillcache._store.files.store import LostError
from spillcache._store.format import filenames
from spillcache._store.format.ledger import Addition, Ledger
from spillcache._store.read import catalog
from spillcache._store.write import deleting, sealing
from spillcache._store.write.ledger import Clerk


@contextlib.contextmanager
def adding(
    clerk: Clerk, key: str, paths: Sequence[str], check: Callable[[list[str]], None]
) -> Iterator[None]:
    """Within this, write the addition `key`. Its `paths` then take the place of any earlier ones.

    `check` is given the paths that others have added by then, and may raise.
    """
    store, done = clerk.store, False

    def with_fields(now: Ledger) -> Ledger:
        if key not in now.additions:
            raise LostError(errno.ESTALE, "the cache was repaired while they were being written")
        check(now.added_paths)
        return _with(now.without(set(paths)), key, Addition(tuple(paths)))

    lock = sealing.lock(store, key) if isinstance(store, Folder) else None
    try:
        sweep(clerk)
        clerk.change(lambda now: _with(now, key, Addition(())))
        yield
        # What is overwritten stays until the next sweep, for the views that are open.
        _change(clerk, with_fields)
        done = True
    finally:
        with contextlib.suppress(OSError):  # the next sweep will do it
            if not done:
                clerk.refresh()
                clerk.change(lambda now: _without_unfinished(now, [key]))
                sweep(clerk)
            if lock:
                store.delete(filenames.lock(key))
        if lock:
            lock.release()


def drop(clerk: Clerk, choose: Callable[[list[str]], Collection[str]]) -> None:
    """`choose` picks among the added paths."""
    if choose(clerk.ledger.added_paths):
        _change(clerk, lambda now: now.without(set(choose(now.added_paths))))
    with contextlib.suppress(OSError):  # they are dropped, and the next sweep will free their space
        sweep(clerk)


def sweep(clerk: Clerk) -> None:
    """Delete the files of additions, and of their fields, that the ledger does not list."""
    store = clerk.store
    folders = catalog.keys_of(store, filenames.ADDITIONS)
    clerk.refresh()
    if isinstance(store, Folder):
        dead = [key for key in clerk.ledger.additions if is_free(store.locate(filenames.lock(key)))]
        if dead:
            clerk.change(lambda now: _without_unfinished(now, dead))
            deleting.delete(store, map(filenames.lock, dead))
        store.distrust(filenames.LEDGER)  # whoever changed it may have died before its sync
        store.sync()
    for key in folders:
        if key not in clerk.ledger.additions:
            deleting.delete_folder(store, filenames.addition(key))
        elif paths := clerk.ledger.additions[key].paths:
            inner = store.within(filenames.addition(key))
            with contextlib.suppress(CorruptCacheError):
                for commit in catalog.read_commits(inner):
                    fields = [field.type.keys for field in commit.fields]
                    for keys, home in zip(fields, filenames.field_directories(fields), strict=True):
                        if keys[0] not in paths:
                            deleting.delete_folder(inner, commit.prefix + home)
    if clerk.ledger.number and "added.json" in store.names(filenames.STATE):
        store.delete(filenames.ADDED)


def _change(clerk: Clerk, edit: Callable[[Ledger], Ledger]) -> None:
    """If this raises, the fields are as before. A change of which only the sync failed is undone."""
    tried: list[tuple[Ledger, Ledger]] = []

    def noted(now: Ledger) -> Ledger:
        tried.append((now, edit(now)))
        return tried[-1][1]

    try:
        clerk.change(noted)
    except OSError:
        with contextlib.suppress(OSError):
            clerk.refresh()
            for old, new in tried[-1:]:
                if clerk.ledger.additions == new.additions:
                    clerk.change(lambda now: dataclasses.replace(now, additions=old.additions))  # noqa: B023
        raise


def _with(now: Ledger, key: str, addition: Addition) -> Ledger:
    return dataclasses.replace(now, additions=now.additions | {key: addition})


def _without_unfinished(now: Ledger, keys: Collection[str]) -> Ledger:
    kept = {key: each for key, each in now.additions.items() if each.paths or key not in keys}
    return dataclasses.replace(now, additions=kept)
