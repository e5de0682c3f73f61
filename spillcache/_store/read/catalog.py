"""Finding the parts of a cache, and checking that they belong together."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from spillcache._base import checks, threads
from spillcache._base.errors import (
    CacheNotFoundError,
    CorruptCacheError,
    IncompleteCacheError,
    StaleCacheError,
)
from spillcache._store.files.store import Store, read_whole
from spillcache._store.format import FormatError, names, record_file
from spillcache._store.format.record import Commit

_MAX_LOOKS = 100  # into other folders, for the sake of a message


def ranks(store: Store) -> list[int]:
    matches = map(names.RECORD.fullmatch, store.names(names.STATE))
    return sorted(int(match[1]) for match in matches if match)


def read_commit(store: Store, rank: int) -> Commit:
    name = names.record(rank)
    try:
        commit = record_file.parse(read_whole(store, name, record_file.MAX_NBYTES))
        if commit.rank != rank:
            raise FormatError(f"it is the record of rank {commit.rank}")
    except (FormatError, IsADirectoryError) as error:
        raise CorruptCacheError(f"the commit record {store.locate(name)} cannot be used: {error}") from None
    return commit


def read_commits(store: Store) -> list[Commit]:
    """The last commit of every part, by rank."""
    commits, problems = survey(store)
    if problems:
        raise problems[0]
    return commits


def survey(store: Store) -> tuple[list[Commit], list[CorruptCacheError]]:
    """The commits that can be read, and what is wrong with the others.

    Raises `IncompleteCacheError` for a cache that is being deleted.
    """

    def read(rank: int) -> Commit | CorruptCacheError | None:
        try:
            return read_commit(store, rank)
        except FileNotFoundError:  # the cache is being removed
            return None
        except CorruptCacheError as error:
            return error

    with_data = ranks_with_data(store)  # first, since a part's record comes before its data
    listed = ranks(store)
    found = list(threads.map_in_order(read, listed, threads.MAX_THREADS if store.remote else 1))
    if lost := sorted(with_data - set(listed)):
        # Look for an explanation first: it goes only once the data has gone, or a record has come.
        state = _state(store)
        if any(names.retired(rank) in state for rank in lost):
            raise IncompleteCacheError(
                f"{store.root} is being removed or replaced. If that was cut off, do it again."
            )
        if names.UPLOADING in state:
            lost = []
        elif not ranks_with_data(store).difference(ranks(store)).issuperset(lost):
            return survey(store)
        advice = "is missing, and its part has data. Restore that file from a copy, or remove the cache."
        found += [
            CorruptCacheError(f"the commit record {store.locate(names.record(rank))} {advice}")
            for rank in lost
        ]
    return [c for c in found if isinstance(c, Commit)], [e for e in found if isinstance(e, CorruptCacheError)]


def _state(store: Store) -> set[str]:
    return {f"{names.STATE}/{entry}" for entry in store.names(names.STATE)}


def no_commit(store: Store) -> Exception:
    """What to raise for a place with no commit record."""
    state = _state(store)
    if names.UPLOADING in state:
        return IncompleteCacheError(
            f"the upload to {store.root} has not finished. If it was cut off, merge again."
        )
    if any(not name.startswith(names.DELETED) for name in state):
        return IncompleteCacheError(
            f"{store.root} has no commit: its writer is starting, or it was being removed."
        )
    if inside := list(_caches_within(store)):
        return CacheNotFoundError(
            f"there is no cache at {store.root}, but there are some within it: {checks.listed(inside)}. "
            f"Open one of them, such as {store.locate(inside[-1])}."
        )
    found = "it holds other files" if store.names("") and not state else "nothing is there"
    fix = "Check the path, and that the bucket exists." if store.remote else "Check the path."
    return CacheNotFoundError(f"there is no cache at {store.root}: {found}. {fix}")


def _caches_within(store: Store) -> Iterator[str]:
    """Those one or two levels down, such as the runs `0` and `test/0`. It gives up on a large folder."""
    queue = [""]
    for name in itertools.islice(queue, _MAX_LOOKS):
        with contextlib.suppress(OSError):
            entries = store.names(name)
            if name and names.HIDDEN in entries:
                yield name
            elif "/" not in name:
                queue += (
                    f"{name}/{entry}".lstrip("/") for entry in sorted(entries, key=lambda e: (len(e), e))
                )


def ranks_with_data(store: Store) -> set[int]:
    """A part's first commit comes before any of its data, so each of these must have a record."""
    hidden = set(store.names(names.HIDDEN)) - {names.METADATA, "state"}
    found = {int(match[1]) for match in map(names.PART.fullmatch, hidden) if match}
    return found | {0} if "batches" in hidden else found


def check_agreement(commits: Sequence[Commit], where: str) -> None:
    """Refuse parts of different runs. A part that does not state something agrees with any that do."""
    for what in ("fingerprint", "expected_samples"):
        stated = [(commit.rank, value) for commit in commits if (value := getattr(commit, what)) is not None]
        for rank, value in stated[1:]:
            if not same_json(value, stated[0][1]):
                raise StaleCacheError(
                    f"the parts of {where} disagree on {what.replace('expected', 'num')}: "
                    f"rank {stated[0][0]} has {stated[0][1]!r}, and rank {rank} has {value!r}. They come "
                    "from different runs: call spillcache.remove(path), and run again."
                )
    known = [commit for commit in commits if commit.provenance]
    for commit in known[1:]:
        check_provenance(known[0].provenance or {}, commit, where)


def check_provenance(provenance: dict[str, Any], commit: Commit, where: str) -> None:
    """Keys that start with `_` are notes for resuming, and are not compared."""
    for key, stored in (commit.provenance or {}).items():
        if not key.startswith("_") and key in provenance and not same_json(stored, provenance[key]):
            raise StaleCacheError(
                f"{where} was made with other {key}: rank {commit.rank} has {stored!r}, not "
                f"{provenance[key]!r}. Use another path, or start again with mode='w' or "
                "spillcache.remove(path)."
            )


def joined_attrs(commits: Sequence[Commit]) -> dict[str, Any]:
    """Every part's attrs. The first that has a key decides its value."""
    joined: dict[str, Any] = {}
    for commit in commits:
        joined |= {key: value for key, value in commit.attrs.items() if key not in joined}
    return joined


def same_json(first: Any, second: Any) -> bool:
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)  # True is not 1
