"""Finding the records of a cache, and checking that they belong together."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from spillcache._base import checks, threads
from spillcache._base.errors import (
    CacheNotFoundError,
    CorruptCacheError,
    IncompleteCacheError,
    StaleCacheError,
    damaged,
)
from spillcache._store.files.store import Store, read_whole
from spillcache._store.format import FormatError, filenames, ledger, record_file, tree
from spillcache._store.format.ledger import Ledger
from spillcache._store.format.parsing import MAX_NBYTES, NewerFormatError
from spillcache._store.format.record import Commit, Scope

T = TypeVar("T")
R = TypeVar("R")

FIX = "Restore it from a copy, or have spillcache.repair(path) forget what it held."
_MAX_LOOKS = 100  # into other folders, for the sake of a message


class UnknownFormatError(CorruptCacheError):
    """A file of a later release, which nothing here may take for damaged and delete."""


@dataclass(frozen=True)
class Catalog:
    """Every record of a cache, from one look at it."""

    store: Store
    commits: Sequence[Commit] = ()  # in stored order
    ledger: Ledger = field(default_factory=Ledger)
    lists: dict[str, Commit] = field(default_factory=dict)  # by id
    additions: dict[str, list[Commit]] = field(default_factory=dict)  # the parts of each, by its id


def read(store: Store) -> Catalog:
    book = read_ledger(store)
    while True:
        commits = read_commits(store)
        try:
            return completed(store, commits, book) if commits or book.lists else Catalog(store, (), book)
        except CorruptCacheError:
            # Writers may have gone on between the two reads, or the cache may be on its way out.
            if book == (book := read_ledger(store)):
                if [commit.id for commit in read_commits(store)] != [commit.id for commit in commits]:
                    raise _being_removed(store) from None
                raise


def completed(store: Store, commits: Sequence[Commit], book: Ledger) -> Catalog:
    """With the records of the lists and the additions that the ledger names."""
    if any(commit.table_size > book.table_size for commit in commits):
        raise damaged(
            f"{store.locate(filenames.LEDGER)} is missing, or older than the names that it needs.", FIX
        )
    stored = (path for commit in commits for _, path in tree.leaves(commit.tree))
    if book.additions and (clash := tree.overlap(book.added_paths, stored)):
        raise damaged(f"{store.locate(filenames.LEDGER)} lists {clash[0]!r}, beside {clash[1]!r}.", FIX)
    keys = list_ids(book, commits)
    lists = dict(zip(keys, in_parallel(store, lambda key: read_list(store, key), keys), strict=True))
    additions = {key: read_addition(store, key, paths) for key, (paths, _) in book.additions.items() if paths}
    return Catalog(store, commits, book, lists, additions)


def keys_of(store: Store, series: filenames.Series) -> list[str]:
    return series.keys(store.names(series.directory))


def in_parallel(store: Store, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Requests take long and no CPU, and local files the opposite."""
    return threads.map_in_order(function, items, threads.MAX_THREADS if store.remote else 1)


def parsed(store: Store, name: str, parse: Callable[[bytes], R], data: bytes | None = None) -> R:
    try:
        return parse(read_whole(store, name, MAX_NBYTES) if data is None else data)
    except NewerFormatError as error:
        raise UnknownFormatError(f"the record {store.locate(name)} cannot be used: {error}") from None
    except (FormatError, IsADirectoryError) as error:
        raise damaged(f"the record {store.locate(name)} cannot be used: {error}.", FIX) from None


def read_ledger(store: Store) -> Ledger:
    """An empty one, if there is none."""
    seen = None
    while True:
        number = max(ledger_numbers(store), default=0)
        name = filenames.entry(number) if number else filenames.ADDED
        with contextlib.suppress(FileNotFoundError):
            return read_entry(store, number) if number else parsed(store, name, ledger.parse_added)
        # An addition is on record before it has a folder.
        lost = number or sorted(
            key for key in keys_of(store, filenames.ADDITIONS) if any(store.held(filenames.addition(key)))
        )
        if not lost:
            return Ledger()
        if keys_of(store, filenames.RETIRED):
            raise _being_removed(store)
        if seen == (seen := lost):
            raise damaged(f"the record {store.locate(name if number else filenames.LEDGER)} is missing.", FIX)


def read_entry(store: Store, number: int) -> Ledger:
    def parse(data: bytes) -> Ledger:
        if (found := ledger.parse(data)).number != number:
            raise FormatError(f"it is version {found.number} of the ledger")
        return found

    return parsed(store, filenames.entry(number), parse)


def ledger_numbers(store: Store) -> set[int]:
    return set(map(int, keys_of(store, filenames.VERSIONS)))


def list_ids(book: Ledger, commits: Sequence[Commit]) -> list[str]:
    """Those of the lists that a reader needs: the newest, and all that brought names."""
    needed = {block.part for block in book.table if block.part} | {each.id for each in book.lists[-1:]}
    return sorted(needed - {commit.id for commit in commits})


def read_list(store: Store, key: str) -> Commit:
    inner = store.within(filenames.listing(key))
    with contextlib.suppress(FileNotFoundError):
        if (commit := read_commit(inner, "0")).id == key and commit.closed and commit.named:
            return commit
    raise damaged(f"the record {inner.locate(filenames.record('0'))} is missing, or is another's.", FIX)


def read_addition(store: Store, key: str, paths: Sequence[str]) -> list[Commit]:
    inner = store.within(filenames.addition(key))
    commits = [commit for commit in read_commits(inner) if commit.closed]
    held = {f.type.keys for commit in commits for f in commit.fields if f.type.scope == Scope.SAMPLE}
    if not held.issuperset((path,) for path in paths) or any(c.at_root and c.id != key for c in commits):
        where = inner.locate(filenames.record("0"))
        raise damaged(f"the record {where} of {checks.listed(paths)} is missing, or is another's.", FIX)
    return commits


def slots(store: Store) -> list[str]:
    return keys_of(store, filenames.RECORDS)


def read_commit(store: Store, slot: str, data: bytes | None = None) -> Commit:
    def parse(data: bytes) -> Commit:
        if (commit := record_file.parse(data)).slot != slot:
            raise FormatError(f"it is the record of {commit.label}")
        return commit

    return parsed(store, filenames.record(slot), parse, data)


def read_commits(store: Store) -> list[Commit]:
    """The last commit of every part, in stored order."""
    commits, problems = survey(store)
    for problem in problems.values():
        raise problem
    return commits


def survey(store: Store) -> tuple[list[Commit], dict[str, CorruptCacheError]]:
    """The commits that can be read, and by slot what is wrong with the others.

    Raises `IncompleteCacheError` for a cache that is being deleted.
    """

    def attempt(slot: str) -> Commit | CorruptCacheError | None:
        try:
            return read_commit(store, slot)
        except FileNotFoundError:  # the cache is being removed
            return None
        except CorruptCacheError as error:
            return error

    with_data = slots_with_data(store)  # first, since a part's record comes before its data
    listed = slots(store)
    found = dict(zip(listed, in_parallel(store, attempt, listed), strict=True))
    if lost := {slot for slot in with_data.difference(listed) if not _is_litter(store, slot)}:
        # Look for an explanation first: it goes only once the data has gone, or a record has come.
        state = {f"{filenames.STATE}/{entry}" for entry in store.names(filenames.STATE)}
        if any(filenames.retired(slot) in state for slot in lost):
            raise _being_removed(store)
        if not slots_with_data(store).difference(slots(store)).issuperset(lost):
            return survey(store)
        for slot in () if filenames.UPLOADING in state else lost:
            where = store.locate(filenames.record(slot))
            found[slot] = damaged(f"the commit record {where} is missing, and its part has data.", FIX)
    commits = sorted((c for c in found.values() if isinstance(c, Commit)), key=lambda c: c.precedence)
    return commits, {slot: e for slot, e in sorted(found.items()) if isinstance(e, CorruptCacheError)}


def slots_with_data(store: Store) -> set[str]:
    """A part's first commit comes before any of its data, so each of these must have a record."""
    hidden = store.names(filenames.HIDDEN)
    return set(filenames.PARTS.keys(hidden)) | ({"0"} if "batches" in hidden else set())


def _is_litter(store: Store, slot: str) -> bool:
    """Whether a part with no record is only what a writer still had on its way when its cache was removed.

    Its shards come before a commit and its metadata after it, so such a writer cannot have left both.
    """
    homes = (
        f"{filenames.part_prefix(slot, root)}{filenames.HIDDEN}/batches" for root in {False, slot == "0"}
    )
    both = {filenames.METADATA, filenames.shard(0, 0)}
    return store.remote and not any(both.issubset(store.names(home)) for home in homes)


def _being_removed(store: Store) -> IncompleteCacheError:
    return IncompleteCacheError(
        f"{store.root} is being removed or replaced. If that was cut off, do it again."
    )


def holds_other_files(store: Store) -> bool:
    return any(name != filenames.HIDDEN for name in store.held(""))


def no_commit(store: Store) -> Exception:
    """What to raise for a place with no commit record."""
    if any(
        not f"{filenames.STATE}/{entry}".startswith(filenames.DELETED)
        for entry in store.held(filenames.STATE)
    ):
        return IncompleteCacheError(
            f"{store.root} has no commit: its writer is starting, or it was being removed."
        )
    if inside := list(_caches_within(store)):
        return CacheNotFoundError(
            f"there is no cache at {store.root}, but there are some within it: {checks.listed(inside)}. "
            f"Open one of them, such as {store.locate(inside[-1])}."
        )
    found = "it holds other files" if holds_other_files(store) else "nothing is there"
    fix = "Check the path, and that the bucket exists." if store.remote else "Check the path."
    return CacheNotFoundError(f"there is no cache at {store.root}: {found}. {fix}")


def _caches_within(store: Store) -> Iterator[str]:
    """Those one or two levels down, such as the runs `0` and `test/0`. It gives up on a large folder."""
    queue = [""]
    for name in itertools.islice(queue, _MAX_LOOKS):
        with contextlib.suppress(OSError):
            entries = store.names(name)
            if name and filenames.HIDDEN in entries and any(store.held(name)):
                yield name
            elif "/" not in name:
                queue += (
                    f"{name}/{entry}".lstrip("/") for entry in sorted(entries, key=lambda e: (len(e), e))
                )


def check_agreement(commits: Sequence[Commit], where: str) -> None:
    """Refuse parts of different runs. A part that does not state something agrees with any that do."""
    stated = [commit for commit in commits if commit.fingerprint is not None]
    for commit in stated[1:]:
        if not same_json(commit.fingerprint, stated[0].fingerprint):
            raise StaleCacheError(
                f"the parts of {where} disagree on fingerprint: {stated[0].label} has "
                f"{stated[0].fingerprint!r}, and {commit.label} has {commit.fingerprint!r}. They come "
                "from different runs: call spillcache.remove(path), and run again."
            )
    known = [commit for commit in commits if commit.provenance]
    for commit in known[1:]:
        check_provenance(known[0].provenance or {}, commit, where)


def require_fingerprint(stored: object, given: object, where: str) -> None:
    if not same_json(stored, given):
        fix = "Pass that fingerprint if this is the same run. If not, use" if given is None else "Use"
        raise StaleCacheError(
            f"{where} was made with fingerprint {stored!r}, not {given!r}. "
            f"{fix} another path, or start again with mode='w' or spillcache.remove(path)."
        )


def check_provenance(provenance: dict[str, Any], commit: Commit, where: str) -> None:
    """Keys that start with `_` are notes for resuming, and are not compared."""
    for key, stored in (commit.provenance or {}).items():
        if not key.startswith("_") and key in provenance and not same_json(stored, provenance[key]):
            raise StaleCacheError(
                f"{where} was made with other {key}: {commit.label} has {stored!r}, not "
                f"{provenance[key]!r}. Use another path, or start again with mode='w' or "
                "spillcache.remove(path)."
            )


def joined_attrs(commits: Sequence[Commit]) -> dict[str, Any]:
    """Every part's attrs. The first that has a key decides its value, or a later part of the same rank."""
    joined: dict[str, Any] = {}
    for _, parts in itertools.groupby(
        commits, lambda commit: commit.id if commit.rank is None else commit.rank
    ):
        joined |= {key: value for key, value in list(parts)[-1].attrs.items() if key not in joined}
    return joined


def expected_samples(commits: Sequence[Commit]) -> int | None:
    """It only ever grows."""
    return max((c.expected_samples for c in commits if c.expected_samples is not None), default=None)


def same_json(first: object, second: object) -> bool:
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)  # True is not 1
