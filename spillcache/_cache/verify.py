"""`verify`."""

from collections.abc import Iterator, Mapping
from typing import Any

from spillcache._base import threads
from spillcache._base.budget import VIEW_NBYTES
from spillcache._base.errors import CorruptCacheError, SchemaError, StaleCacheError, problem_of
from spillcache._base.progress import Report
from spillcache._base.selections import cuts
from spillcache._store.columns.reader import ColumnReader, ReadContext
from spillcache._store.files.remote import store_at
from spillcache._store.files.store import Location, Store
from spillcache._store.format import metadata
from spillcache._store.read import additions, catalog
from spillcache._store.read.parts import Part, PartSet
from spillcache._store.write.commit import is_described

_MAX_PROBLEMS = 1000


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
    commits, found = catalog.survey(store)
    if not commits and not found:
        raise catalog.no_commit(store)
    yield from map(str, found)
    parts = [Part(store, commit) for commit in commits]
    added: list[Part] = []
    try:
        added = [] if found else additions.read_parts(store, commits)
    except CorruptCacheError as error:
        yield str(error)
    every = [*parts, *added]
    total = sum(place.column.disk_nbytes for part in every for place in part.commit.places())
    context = ReadContext(VIEW_NBYTES, remote=store.remote)
    intact = not found
    for part in every:
        for reader in (reader for roles in part.readers(context).values() for reader in roles.values()):
            for problem in _shards(reader, total, report):
                intact = False
                yield problem
        if part.commit.closed:  # until then, the Zarr metadata may lag behind the record
            yield from _documents(part)
    if intact:
        try:
            catalog.check_agreement(commits, store.root)
            for stored in (parts, *([part] for part in added)):
                _bookkeeping(PartSet(stored, context))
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
            yield problem_of(error)
        report(reader.column.disk_nbytes * len(shard) / len(chunks), total)


def _documents(part: Part) -> Iterator[str]:
    store, documents = part.store, metadata.documents(part.commit)
    fix = "Opening the cache with mode='a' and closing it writes it again."
    if part.only:
        fix = "Adding its field again with overwrite=True writes it again."
        gone = {
            p.directory.partition("/")[0] for p in part.commit.places() if p.path not in (None, *part.only)
        }
        documents = {name: documents[name] for name in documents if name.partition("/")[0] not in gone}

    def check(item: tuple[str, metadata.Document]) -> str | None:
        if is_described(store, *item, any_attributes=True):  # users may add their own
            return None
        name = metadata.file_name(item[0])
        return (
            f"{store.locate(name)} is missing or does not match the commit record. spillcache does not read "
            f"it, but other Zarr readers do. {fix}"
        )

    width = threads.MAX_THREADS if store.remote else 1
    return filter(None, threads.map_in_order(check, documents.items(), width))


def _bookkeeping(stored: PartSet) -> None:
    """Reading indices, shapes and batch boundaries checks them."""
    for _ in stored.indices():
        pass
    for field in stored.fields.values():
        for rows in cuts(range(field.rows if field.row_shape is None else 0)):
            field.locate(rows)
    for batches in cuts(range(stored.num_batches)):
        stored.batch_sizes(batches)
