"""`repair`. It can be cut short at any point, and run again."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from spillcache._base import checks, printing
from spillcache._base.errors import CorruptCacheError, problem_of
from spillcache._base.progress import Report
from spillcache._cache import damage
from spillcache._store.files.remote import store_at
from spillcache._store.files.store import Location, Store
from spillcache._store.format import filenames
from spillcache._store.format.ledger import Ledger, Tranche
from spillcache._store.format.record import Commit, Forgotten
from spillcache._store.read import catalog
from spillcache._store.read.catalog import UnknownFormatError
from spillcache._store.write import additions, commit, deleting, sealing
from spillcache._store.write.failures import failing_to
from spillcache._store.write.ledger import Clerk, mended

_log = logging.getLogger("spillcache")


def repair(path: Location, *, storage_options: Mapping[str, Any] | None = None) -> list[str]:
    """Forget the samples in damaged or missing files, so that a resumed run computes them again.

    It also deletes what dead writers left, and writes the Zarr metadata again. It reads every chunk, and
    returns what it did. A writer that is still at work gets a `WriteError` from its next commit.
    """
    return repair_reporting(store_at(path, storage_options), lambda *_: None)


def repair_reporting(store: Store, report: Report) -> list[str]:
    if not (catalog.slots(store) or catalog.slots_with_data(store)):
        raise catalog.no_commit(store)
    with failing_to(f"repair {store.root}", "Call repair again."), sealing.without_writers(store):
        done = []
        for step in _Repair(store).steps(report):
            _log.info("%s: %s", store.root, step)
            done.append(step)
        return done


class _Repair:
    def __init__(self, store: Store) -> None:
        self._store = store

    def steps(self, report: Report) -> Iterator[str]:
        store = self._store
        lists = catalog.keys_of(store, filenames.LISTS)  # what comes later is a new writer's
        yield from self._records(store)
        book, problem = mended(store)
        if problem:
            yield f"went back to the last ledger that can be read: {problem}"
        self._clerk = Clerk(store, book, catalog.read_commits(store))
        yield from self._nested()
        yield from self._shards(report)
        yield from self._nested()
        yield from self._leftovers(lists)

    def _records(self, store: Store) -> Iterator[str]:
        """Stop every writer, and delete the parts whose records are lost."""
        for slot in set(catalog.keys_of(store, filenames.RETIRED)).difference(catalog.slots(store)):
            deleting.delete_part(store, slot)  # an earlier repair was cut off
        commits, problems = catalog.survey(store)
        for error in problems.values():
            if isinstance(error, UnknownFormatError):
                raise error
        for slot, error in problems.items():
            self._delete(store, slot, commits)
            yield f"deleted a part whose record is lost: {problem_of(error)}"
        sealing.stop(store, commits)
        count = sum((store.remote or each.rank is None) and each.is_open for each in commits)
        if count:
            yield f"sealed {printing.counted(count, 'part', 'parts')} that no writer had closed"

    def _shards(self, report: Report) -> Iterator[str]:
        found = catalog.read(self._store)
        parts = damage.parts_of(found)
        by_part: dict[int, list[damage.Damage]] = {}
        for each in damage.find(parts, report):
            if not each.certain:
                raise OSError(f"{each.problem}. That may not be damage, so nothing was forgotten for it")
            by_part.setdefault(each.part, []).append(each)
        for at, losses in by_part.items():
            last, problem = parts[at].commit, losses[0].problem
            store = self._store.within(last.nested_in) if last.nested_in else self._store
            known = [each.lost for each in losses if each.lost is not None]
            if len(known) < len(losses) or last.id in found.lists:
                self._delete(store, last.slot, found.commits)
                yield f"deleted {last.nested_in or last.label}, with {last.num_kept:,} samples: {problem}"
                continue
            lost = damage.joined([last.forgotten, *known])
            if not last.nested_in:
                self._reopen(last.slot, found.commits)
            sealing.seal(store, last.slot, functools.partial(_forgetting, lost))
            count = last.num_kept - _forgetting(lost, last).num_kept
            yield f"forgot {count:,} samples of {last.nested_in or last.label}: {problem}"

    def _delete(self, store: Store, slot: str, commits: Sequence[Commit]) -> None:
        if store is self._store:
            self._reopen(slot, commits)
        sealing.fence(store, slot)
        deleting.delete_part(store, slot)

    def _reopen(self, slot: str, commits: Sequence[Commit]) -> None:
        """The rank of a part that loses samples has work left. With no index, its later parts go too."""
        rank, _, sequel = slot.partition(".")
        own = [
            each for each in commits if each.rank is not None and str(each.rank) == rank and each.slot != slot
        ]
        later = [each for each in own if each.sequel > int(sequel or 0)]
        if later and not any(each.indexed for each in commits):
            for each in later:
                deleting.delete_part(self._store, each.slot)
            own = [each for each in own if each not in later]
        for each in own[-1:]:
            sealing.seal(self._store, each.slot, _unclosed)

    def _nested(self) -> Iterator[str]:
        """Bring the ledger into line with the lists, names and additions that are left."""
        store, lists, gone = self._store, {}, set()
        commits = sealing.stop(store, catalog.read_commits(store))
        self._clerk.refresh()
        book = self._clerk.ledger
        for key in {*catalog.list_ids(book, commits), *(each.id for each in book.lists)}:
            with contextlib.suppress(CorruptCacheError):
                lists[key] = catalog.read_list(store, key)
        for key, (paths, _) in book.additions.items():
            inner = store.within(filenames.addition(key))
            yield from self._records(inner)
            left = {
                field.type.keys[0]
                for each in catalog.read_commits(inner)
                if each.closed
                for field in each.fields
            }
            gone |= set(paths) - left
        counts = {each.id: each.num_names for each in (*commits, *lists.values())}
        table = []
        for part, size in book.table:
            counts[part or ""] = counts.get(part or "", 0) - size
            table.append(Tranche(part if counts[part or ""] >= 0 else None, size))
        if (short := max((each.table_size for each in commits), default=0) - book.table_size) > 0:
            table.append(Tranche(None, short))
        voided = tuple(table) != book.table or any(each.id not in lists for each in book.lists[-1:])
        if voided:
            for each in {each.rank: each for each in commits if each.rank is not None}.values():
                sealing.seal(store, each.slot, _unclosed)
            yield "forgot a lost list or lost names, and the samples that had those names: list them again"
        if gone:
            yield f"dropped the added fields {checks.listed(sorted(gone))}, whose data is lost"

        def edit(now: Ledger) -> Ledger:
            added = {key: each for key, each in now.without(gone).additions.items() if each.paths}
            kept = () if voided else tuple(each for each in now.lists if each.id in lists)
            return dataclasses.replace(
                now, table=(*table, *now.table[len(table) :]), lists=kept, additions=added
            )

        if edit(book) != book:
            self._clerk.change(edit)

    def _leftovers(self, lists: list[str]) -> Iterator[str]:
        store = self._store
        before = sum(store.walk("").values())
        additions.sweep(self._clerk)
        book = self._clerk.ledger
        needed = {block.part for block in book.table} | {each.id for each in book.lists}
        for key in set(lists) - needed:
            deleting.delete_folder(store, filenames.listing(key))
        for inner in (store, *(store.within(filenames.addition(key)) for key in book.additions)):
            # These come first, and any writer that has begun meanwhile is stopped before its files go.
            state, with_data = inner.names(filenames.STATE), catalog.slots_with_data(inner)
            commits = sealing.stop(inner, catalog.read_commits(inner))
            for slot in with_data.difference(each.slot for each in commits):
                deleting.delete_part(inner, slot)
            for each in commits:
                if not each.closed and (inner is not store or (each.is_blank and len(commits) > 1)):
                    deleting.delete_part(inner, each.slot)
                else:
                    deleting.delete_uncounted(inner, each)
            deleting.delete(inner, (f"{filenames.STATE}/{e}" for e in state if e.startswith("work-")))
        if (freed := before - sum(store.walk("").values())) > 0:
            yield f"deleted {printing.size(freed)} that no commit counts"
        written = 0
        for part in damage.parts_of(catalog.read(store)):
            inner = store.within(part.commit.nested_in) if part.commit.nested_in else store
            written += commit.describe(inner, damage.documents(part, commit.is_whole(store, part.commit)))
        if written:
            yield f"wrote {printing.counted(written, 'file', 'files')} of Zarr metadata again"


def _unclosed(last: Commit) -> Commit:
    return dataclasses.replace(last, closed=False)


def _forgetting(lost: Forgotten, last: Commit) -> Commit:
    """An addition's part counts only while it is closed."""
    return dataclasses.replace(last, forgotten=lost, closed=last.closed and bool(last.nested_in))
