"""`Claim`: taking possession of a part, to create it, to go on with it, or to replace the cache."""

import contextlib
import dataclasses
import errno
import logging
from collections.abc import Sequence

from spillcache._base.errors import CacheExistsError, CacheLockedError, SchemaError
from spillcache._base.lazily import lazily
from spillcache._store.files.local import Folder
from spillcache._store.files.lock import Lock
from spillcache._store.files.outbox import Outbox
from spillcache._store.files.remote import Bucket
from spillcache._store.files.store import LostError
from spillcache._store.format import filenames, record_file
from spillcache._store.format.ledger import Ledger
from spillcache._store.format.record import Commit
from spillcache._store.read import catalog
from spillcache._store.read.catalog import Catalog
from spillcache._store.write import continuing, deleting, sealing
from spillcache._store.write.ledger import Clerk, with_names_placed
from spillcache._store.write.schema import Schema

_ARGUMENTS = ("version", "world_size", "attrs", "fingerprint", "expected_samples")
_log = logging.getLogger("spillcache")


class _ExistsAndLockedError(CacheLockedError, CacheExistsError):
    """`mode="x"` has met a live writer."""


class Claim:
    """A part that a writer may write. What is stored changes only at `begin`, once there is a batch.

    A rank's part in a folder is reopened. One in a bucket, or a sealed one, gets a sequel.
    """

    def __init__(
        self, store: Folder | Bucket, wanted: Commit, budget: int = 0, tmp_dir: str | None = None
    ) -> None:
        """By itself this is for a place that no one else knows of. For any other, call `open`."""
        self.store = store
        self.start = wanted  # what the writer begins from
        self.reopened: Commit | None = None  # the part's last commit
        self.finished = False  # the cache is, and would not be with the `num_samples` that `start` has
        self.stated_samples: int | None = None  # the cache's `num_samples` before this writer
        self.is_new = True  # there was no cache, so an empty record can be published at once
        self.clerk = Clerk(store, Ledger(), (), alone=True)
        self._found: Catalog | None = Catalog(store)
        self.is_repeat = False  # closing with no batch would say nothing new, so it needs no part
        self.replacing = False
        self._earlier: Sequence[Commit] = ()  # this rank's parts that are not reopened
        self._blank: Commit | None = None  # one that this part takes the place of
        self._lock: Lock | None = None
        self._sending = tmp_dir, budget

    @lazily
    def folder(self) -> Folder:
        """What the part's files are written through."""
        if isinstance(self.store, Folder):
            return self.store
        return Outbox(
            self.store, filenames.record(self.start.slot), filenames.working(self.start.slot), *self._sending
        )

    @property
    def found(self) -> Catalog:
        """The cache before this writer. One with no rank looks only when it has to."""
        if self._found is None:
            found = catalog.read(self.store)
            self._found = dataclasses.replace(
                found, commits=[c for c in found.commits if c.id != self.start.id]
            )
        return self._found

    def lock(self, refusal: type[Exception] = CacheLockedError) -> None:
        """In a folder, this also stops the writer if the cache is removed."""
        if isinstance(self.store, Folder):
            self.store.lock = self._lock = sealing.lock(self.store, self.start.slot, refusal)

    def open(self, mode: str) -> None:
        store, wanted = self.store, self.start
        sealing.require_cache_or_nothing(store, "Choose a new or empty folder.")
        self.lock(_ExistsAndLockedError if mode == "x" else CacheLockedError)
        try:
            if mode == "w" or (mode == "x" and _only_failed_starts(store, wanted)):
                with sealing.without_writers(store, self._lock):
                    self.replacing = bool(set(store.names(filenames.STATE)) - {"lock-0"})
                self.is_new = not self.replacing
                self._take_over(None)
            elif wanted.rank is None:
                self._join()
            else:
                self._take_rank(mode)
        except BaseException:
            self.release()
            raise

    def begin(self) -> None:
        """Make way for the part's first record."""
        store = self.store
        if self.replacing:
            with sealing.without_writers(store, self._lock):
                deleting.clear(store)
            store.sync()
            self.replacing = False
        elif store.remote and not self.is_new:
            self.confirm()
        for earlier in self._earlier:
            if earlier.is_open:
                self._seal(earlier)
        if self._blank and isinstance(self.folder, Outbox):
            if sealed := self._seal(self._blank):
                self.folder.adopt(record_file.pack(sealed))
                deleting.delete_uncounted(store, sealed)
            self._blank = None
        commits = () if self.start.rank is None else self.found.commits
        if any(commit.num_names for commit in commits) and (len(commits) > 1 or not self.reopened):
            self.clerk.change(lambda now: with_names_placed(now, commits))  # whatever this writer brings

    def require_room(self, before: Schema, after: Schema) -> None:
        """New fields at the root must not land on what the user keeps there."""
        homes = filenames.field_directories(kind.keys for kind in after.fields.values())
        new = [home for path, home in zip(after.fields, homes, strict=True) if path not in before.fields]
        if new and self.start.at_root and (name := deleting.in_the_way(self.store, new)):
            raise SchemaError(
                f"field {name.partition('/')[0]!r}: expected its folder to be free, got "
                f"{self.store.locate(name)}, which is not this cache's. Move that, or rename the field."
            )

    def confirm(self) -> None:
        """Raise if the cache is no longer the one that was found. A bucket has no lock that would show it."""
        self.clerk.refresh()
        commits = self._found.commits if self._found and self.store.remote else ()
        if first := next((commit for commit in commits if not commit.is_blank), None):
            with contextlib.suppress(FileNotFoundError):
                if catalog.read_commit(self.store, first.slot).id == first.id:
                    return
            raise LostError(errno.ESTALE, "the cache was removed or replaced")

    def release(self) -> None:
        if lock := self._lock:
            if self.start.rank is None and not lock.is_lost():
                self.store.delete(filenames.lock(self.start.slot))
            lock.release()

    def _seal(self, seen: Commit) -> Commit | None:
        def unless_changed(now: Commit) -> Commit:
            if (now.id, now.num_batches, now.closed) != (seen.id, seen.num_batches, seen.closed):
                raise _live(self.store.root, seen)
            return now

        return sealing.seal(self.store, seen.slot, unless_changed)

    def _join(self) -> None:
        """This reads no other part's record, so that it takes no longer when there are thousands."""
        book, self._found, self.is_new = catalog.read_ledger(self.store), None, False
        self.clerk = Clerk(self.store, book, () if book.fields else self.found.commits)
        self._require_fingerprint(adopts=bool(book.facts) or not self.clerk.ledger.fields)

    def _take_rank(self, mode: str) -> None:
        store, wanted = self.store, self.start
        found = catalog.read(store)
        own = [commit for commit in found.commits if commit.rank == wanted.rank]
        self._blank = own.pop() if own and own[-1].is_blank else None
        commits = [commit for commit in found.commits if commit is not self._blank]
        self._found = found = dataclasses.replace(found, commits=commits)
        self.clerk = Clerk(store, found.ledger, commits, alone=wanted.world_size == 1)
        self._require_fingerprint(
            adopts=any(c.provenance for c in commits) or not any(c.num_batches for c in commits)
        )
        start = continuing.sequel(own[-1] if own else None, wanted, commits, store.root)
        if own and not (store.remote or own[-1].sealed):
            self.reopened = last = own.pop()
            carried = {name: getattr(start, name) for name in _ARGUMENTS}
            start = dataclasses.replace(last, generation=last.generation + 1, paused=False, **carried)
        settled = ("attrs", "fingerprint", "expected_samples", "world_size")
        self.is_repeat = (
            bool(own)
            and own[-1].closed
            and not self.reopened
            and start.world_size == 1
            and all(getattr(own[-1], name) == getattr(start, name) for name in settled)
        )
        self._earlier, self.is_new = own, all(commit.is_blank for commit in commits)
        catalog.check_agreement([*(c for c in commits if c is not self.reopened), start], store.root)
        self.start = dataclasses.replace(start, round=continuing.round_of(found, start, mode))
        self.stated_samples = catalog.expected_samples(commits)
        self.finished = continuing.check_count(found, start.expected_samples)
        self._take_over(self.reopened or self._blank)
        if commits:
            _log.info(
                "%s: %s goes on from %d batches", store.root, start.label, sum(c.num_batches for c in commits)
            )

    def _take_over(self, last: Commit | None) -> None:
        """Shut out a writer that the lock did not show, and delete what the last one left."""
        store, slot = self.store, self.start.slot
        if isinstance(store, Folder) and self._lock:
            with sealing.refusing(store, slot):
                store.lock = self._lock = self._lock.renewed()
            if not self.replacing:
                deleting.delete(store, deleting.working_files(store, slot))
            if last and catalog.read_commit(store, slot) != last:
                raise _live(store.root, last)
            if last:
                deleting.delete_uncounted(store, last)

    def _require_fingerprint(self, *, adopts: bool) -> None:
        """A cache with none `adopts` one if it is empty, or if `predict` made it and so can check it."""
        stored, given = self.clerk.ledger.fingerprint, self.start.fingerprint
        if stored is not None or (given is not None and not adopts):
            catalog.require_fingerprint(stored, given, self.store.root)


def _only_failed_starts(store: Folder | Bucket, wanted: Commit) -> bool:
    """Refuse what is in the way of `mode="x"`. Returns whether there are parts with no batch to clear."""
    commits, problems = catalog.survey(store)
    taken = {slot.partition(".")[0] for slot in (*problems, *(c.slot for c in commits if not c.is_blank))}
    if wanted.world_size == 1 and taken:
        raise CacheExistsError(
            f"{store.root} already holds a cache. Pass mode='w' to replace it or mode='a' to continue it, "
            "or read it with spillcache.open(path)."
        )
    if wanted.slot in taken:
        raise CacheExistsError(
            f"{store.root} already holds the part of rank {wanted.rank}. Pass mode='a' to continue it, "
            "or call spillcache.remove(path) on one rank before any writer starts."
        )
    return wanted.world_size == 1 and not store.remote and bool(commits)


def _live(where: str, commit: Commit) -> CacheLockedError:
    return CacheLockedError(
        f"{where} has a live writer on {commit.label}, which has just committed. Close that one first, or "
        "give each process its own rank=."
    )
