"""Taking possession of a part of a local cache: locking it, and creating, continuing or deleting it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spillcache._base.errors import CacheExistsError, CacheLockedError, StaleCacheError
from spillcache._base.selections import as_array
from spillcache._store.files.local import Folder
from spillcache._store.files.lock import Lock
from spillcache._store.format import names
from spillcache._store.format.record import Commit
from spillcache._store.read import additions, catalog
from spillcache._store.read.parts import Part
from spillcache._store.read.snapshot import Snapshot
from spillcache._store.write import leftovers

_INDEX_BUDGET_NBYTES = 8_000_000


class _ExistsAndLockedError(CacheLockedError, CacheExistsError):
    """`mode="x"` has met a live writer."""


class Claim(NamedTuple):
    lock: Lock | None
    start: Commit  # what the writer begins from
    found: Commit | None = None  # the part's last commit, if it is being continued
    others: tuple[Commit, ...] = ()
    finished: bool = False  # the cache is, and would not be with the `num_samples` that `start` has
    additions: Sequence[Part] = ()


def claim(folder: Folder, mode: str, wanted: Commit) -> Claim:
    """Lock the part of `wanted`'s rank, and make it ready for a writer."""
    _require_cache_or_nothing(folder, "Choose a new or empty folder.")
    folder.make_directory(names.STATE)
    lock = _lock(folder, names.lock(wanted.rank), _ExistsAndLockedError if mode == "x" else CacheLockedError)
    folder.lock = lock
    try:
        if mode == "w":
            with all_locked(folder, but=names.lock(wanted.rank)):
                _clear(folder)
        elif mode == "x":
            _require_new(folder, wanted)
        commits = catalog.read_commits(folder)
        found = next((commit for commit in commits if commit.rank == wanted.rank), None)
        others = tuple(commit for commit in commits if commit is not found)
        start = _continued(found, wanted, folder.root) if found else wanted
        if others and not found:
            start = dataclasses.replace(start, at_root=False)
        catalog.check_agreement([*others, start], folder.root)
        _check_world(commits, start, folder.root)
        finished = _check_count(folder, commits, start.expected_samples)
        added = additions.read_parts(folder, commits) if commits else []
        leftovers.discard_uncommitted(folder, start)
        return Claim(lock, start, found, others, finished, added)
    except BaseException:
        lock.release()
        raise


def remove(folder: Folder) -> None:
    _require_cache_or_nothing(folder, "If you mean to delete it, do so yourself.")
    if folder.names(""):
        folder.make_directory(names.STATE)
        with all_locked(folder):
            _clear(folder)
        folder.sync()  # what marks the folder as a cache must outlast the rest
        folder.delete(names.HIDDEN)
    with contextlib.suppress(OSError):  # a link or a mount point stays, empty
        os.rmdir(folder.root)


def withdraw(folder: Folder, part_id: str) -> None:
    """Undo a new cache of one part, which was written through `folder`. What else was put there stays."""
    with all_locked(folder):
        if catalog.read_commit(folder, 0).id != part_id:
            return
        folder.move(names.record(0), names.retired(0))
        folder.sync()
        for directory in sorted(folder.made, reverse=True):
            for entry in folder.names(directory) if not directory.startswith(names.STATE) else ():
                if entry == names.METADATA or (directory and names.SHARD.fullmatch(entry)):
                    folder.delete(f"{directory}/{entry}".lstrip("/"))
            if not folder.names(directory):
                folder.delete(directory)
    folder.delete(names.HIDDEN)
    with contextlib.suppress(OSError):
        os.rmdir(folder.root)


def _require_cache_or_nothing(folder: Folder, fix: str) -> None:
    entries = set(folder.names(""))
    being_made = entries <= {names.HIDDEN} and set(folder.names(names.HIDDEN)) <= {"state"}
    if os.path.lexists(folder.root) and not os.path.isdir(folder.root):
        raise CacheExistsError(f"{folder.root} is a file, not a cache, and was left alone. {fix}")
    if not (being_made or os.path.isdir(folder.locate(names.STATE))):
        raise CacheExistsError(f"{folder.root} is not empty and is not a cache, and was left alone. {fix}")


def _require_new(folder: Folder, wanted: Commit) -> None:
    taken = catalog.ranks_with_data(folder).union(catalog.ranks(folder))
    if wanted.world_size == 1 and taken:
        raise CacheExistsError(
            f"{folder.root} already holds a cache. Pass mode='w' to replace it or mode='a' to continue it, "
            "or read it with spillcache.open(path)."
        )
    if wanted.rank in taken:
        raise CacheExistsError(
            f"{folder.root} already holds the part of rank {wanted.rank}. Pass mode='a' to continue it, "
            "or call spillcache.remove(path) on one rank before any writer starts."
        )


def _lock(
    folder: Folder, name: str, refusal: type[Exception] = CacheLockedError, shared: bool = False
) -> Lock:
    try:
        return Lock(folder.locate(name), shared=shared)
    except BlockingIOError:
        raise refusal(
            f"{folder.root} has a live writer on rank {name.rpartition('-')[2]}. Close that one first, or "
            "give each process its own rank=. spillcache.open(path, partial=True) reads beside a writer."
        ) from None


@contextlib.contextmanager
def all_locked(folder: Folder, but: str = "", *, shared: bool = False) -> Iterator[None]:
    """Hold rank 0's lock, having seen that no other is held. One at a time: there may be thousands."""
    first = None if but == names.lock(0) else _lock(folder, names.lock(0), shared=shared)
    try:
        for entry in folder.names(names.STATE):
            if entry.startswith("lock-") and f"{names.STATE}/{entry}" not in (but, names.lock(0)):
                _lock(folder, f"{names.STATE}/{entry}", shared=shared).release()
        yield
    finally:
        if first:
            first.release()


def _clear(folder: Folder) -> None:
    """Delete all but the locks. The records go first, so that a cache cut short here never opens."""
    for rank in catalog.ranks(folder):
        folder.move(names.record(rank), names.retired(rank))
    folder.sync()
    for name in (*map(names.addition, additions.folders(folder)), names.ADDED):
        if os.path.lexists(folder.locate(name)):
            _delete(folder, name)
            folder.sync()  # a new cache here must not find them
    # The batches are how data without a record is noticed, and the retired records say that it is no damage.
    for directory in ("", names.HIDDEN, names.STATE):
        for entry in sorted(folder.names(directory), key="batches".__eq__):
            name = f"{directory}/{entry}".lstrip("/")
            if name not in (names.HIDDEN, names.STATE) and not name.startswith(f"{names.STATE}/lock-"):
                _delete(folder, name)


def _delete(folder: Folder, name: str) -> None:
    folder.delete(name)
    if folder.names(name):  # NFS keeps it for a view that is open
        folder.move(name, names.DELETED + os.urandom(8).hex())


def _continued(found: Commit, wanted: Commit, where: str) -> Commit:
    # A run of `predict` that was begun without a fingerprint can be given one, as it has its provenance.
    adopts = found.fingerprint is None and (found.provenance or not found.num_batches)
    if not (wanted.fingerprint is None or adopts or catalog.same_json(found.fingerprint, wanted.fingerprint)):
        raise StaleCacheError(
            f"{where} was made with fingerprint {found.fingerprint!r}, not {wanted.fingerprint!r}. "
            "Use another path, or start again with mode='w' or spillcache.remove(path)."
        )
    expected = found.expected_samples if wanted.expected_samples is None else wanted.expected_samples
    if expected is not None and expected < (found.expected_samples or 0):
        raise StaleCacheError(
            f"{where} was made with num_samples={found.expected_samples}, which cannot shrink to {expected}. "
            "Pass the same number, or start again with mode='w' or spillcache.remove(path)."
        )
    return dataclasses.replace(
        found,
        generation=found.generation + 1,
        paused=False,
        world_size=wanted.world_size,
        attrs=found.attrs | wanted.attrs,
        fingerprint=found.fingerprint if wanted.fingerprint is None else wanted.fingerprint,
        expected_samples=expected,
    )


def _check_world(commits: list[Commit], start: Commit, where: str) -> None:
    for commit in commits:
        by_index = commit.expected_samples is not None and (commit.index or not commit.num_batches)
        if commit.world_size != start.world_size and not by_index:
            raise StaleCacheError(
                f"{where} was begun with world_size={commit.world_size}, not {start.world_size}. Only a "
                "cache with index= and num_samples= can change it: use the same world size, or start again."
            )


def _check_count(folder: Folder, commits: list[Commit], expected: int | None) -> bool:
    """Check a new `num_samples` against what is stored. Returns whether the cache is finished without it."""
    if expected is None or not commits or any(commit.expected_samples == expected for commit in commits):
        return False
    stored = Snapshot([Part(folder, commit) for commit in commits], _INDEX_BUDGET_NBYTES)
    index = stored.order.index
    least = (
        stored.num_samples if index is None or not len(index) else int(as_array(index.positions).max()) + 1
    )
    if least > expected:
        has = f"{least:,} samples" if index is None else f"a sample with index {least - 1:,}"
        raise StaleCacheError(
            f"{folder.root} already holds {has}, which num_samples={expected} does not allow. "
            f"Pass at least {least}, or start again with mode='w' or spillcache.remove(path)."
        )
    return stored.shortfall() is None
