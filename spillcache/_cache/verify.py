"""`verify`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from spillcache._base import threads
from spillcache._base.errors import CorruptCacheError, SchemaError, StaleCacheError
from spillcache._base.selections import cuts
from spillcache._cache.arguments import VIEW_NBYTES
from spillcache._columns.reader import ColumnReader, Resources
from spillcache._format import metadata
from spillcache._format.record import Commit
from spillcache._part import listing
from spillcache._part.commit import is_described
from spillcache._part.reader import Joined, Part
from spillcache._storage.remote import store_at
from spillcache._storage.store import Location, Store

Report = Callable[[float, float], object]  # given the bytes just done, and the total

_MAX_PROBLEMS = 1000
_PAGE_ROWS = 1 << 16


def verify(path: Location, *, storage_options: Mapping[str, Any] | None = None) -> list[str]:
    """Read every chunk of the last commit, and list the problems, each with its field, rows and file.

    An unfinished cache is checked as far as it goes. The list stops at 1,000 problems.
    """
    return verify_reporting(path, storage_options, lambda *_: None)


def verify_reporting(path: Location, storage_options: Mapping[str, Any] | None, report: Report) -> list[str]:
    problems: list[str] = []
    for problem in _problems(store_at(path, storage_options), report):
        problems.append(problem)
        if len(problems) == _MAX_PROBLEMS:
            break
    return problems


def _problems(store: Store, report: Report) -> Iterator[str]:
    commits, found = listing.survey(store)
    if not commits and not found:
        raise listing.no_commit(store)
    yield from map(str, found)
    parts = [Part(store, commit) for commit in commits]
    total = sum(place.column.disk_nbytes for commit in commits for place in commit.places())
    resources = Resources(VIEW_NBYTES, remote=store.remote)
    intact = not found
    for part in parts:
        for reader in (reader for roles in part.readers(resources).values() for reader in roles.values()):
            for problem in _shards(reader, total, report):
                intact = False
                yield problem
        if part.commit.closed:  # until then, the Zarr metadata may lag behind the record
            yield from _documents(store, part.commit)
    if intact:
        try:
            listing.check_agreement(commits, store.root)
            _bookkeeping(Joined(parts, VIEW_NBYTES))
        except (CorruptCacheError, SchemaError, StaleCacheError) as error:
            yield str(error)


def _shards(reader: ColumnReader, total: int, report: Report) -> Iterator[str]:
    grid = reader.grid
    chunks = range(grid.chunks_for(reader.rows))
    for first in chunks[:: grid.shard_chunks]:
        shard = chunks[first : first + grid.shard_chunks]
        try:
            reader.check(shard)
        except OSError as error:
            if reader.files.store.remote and not isinstance(error, CorruptCacheError):
                raise  # the network's fault is not the cache's
            yield str(error).partition(" Restore")[0]
        report(reader.column.disk_nbytes * len(shard) / len(chunks), total)


def _documents(store: Store, commit: Commit) -> Iterator[str]:
    def check(item: tuple[str, metadata.Document]) -> str | None:
        if is_described(store, *item, any_attributes=True):  # users may add their own
            return None
        name = metadata.file_name(item[0])
        return (
            f"{store.locate(name)} is missing or does not match the commit record. spillcache does not read "
            "it, but other Zarr readers do. Opening the cache with mode='a' and closing it writes it again."
        )

    width = threads.MAX_THREADS if store.remote else 1
    return filter(None, threads.map_in_order(check, metadata.documents(commit).items(), width))


def _bookkeeping(joined: Joined) -> None:
    """Reading indices, shapes and batch boundaries checks them."""
    for _ in joined.indices():
        pass
    for field in joined.fields.values():
        for rows in cuts(range(field.rows if field.row_shape is None else 0), _PAGE_ROWS):
            field.layout(rows)
    for first in range(0, joined.batch_edges[-1], _PAGE_ROWS):
        joined.batch_sizes(range(joined.batch_edges[-1])[first : first + _PAGE_ROWS])
