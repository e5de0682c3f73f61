"""`verify`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from spillcache._base.budget import VIEW_NBYTES
from spillcache._base.errors import CorruptCacheError, SchemaError, StaleCacheError, problem_of
from spillcache._base.progress import Report
from spillcache._base.selections import cuts
from spillcache._cache import damage
from spillcache._store.files.remote import store_at
from spillcache._store.files.store import Location, Store
from spillcache._store.format import metadata
from spillcache._store.read import catalog, ordering
from spillcache._store.read.catalog import Catalog
from spillcache._store.read.parts import Part
from spillcache._store.read.snapshot import Snapshot
from spillcache._store.write.commit import is_described, is_whole

if TYPE_CHECKING:
    from distributed import Client

_MAX_PROBLEMS = 1000


def verify(
    path: Location, *, storage_options: Mapping[str, Any] | None = None, client: Client | None = None
) -> list[str]:
    """Read every chunk of the last commit, and list the problems, each with its field, rows and file.

    An unfinished cache is checked as far as it goes. The list stops at 1,000 problems. With a Dask `client`,
    its workers do the reading.
    """
    return verify_reporting(store_at(path, storage_options), lambda *_: None, client)


def verify_reporting(store: Store, report: Report, client: Client | None = None) -> list[str]:
    return list(itertools.islice(_problems(store, report, client), _MAX_PROBLEMS))


def _problems(store: Store, report: Report, client: Client | None) -> Iterator[str]:
    commits, problems = catalog.survey(store)
    if not commits and not problems:
        raise catalog.no_commit(store)
    yield from map(str, problems.values())
    found, intact = Catalog(store, commits), not problems
    try:
        found = found if problems else catalog.read(store)
    except CorruptCacheError as error:
        intact = False
        yield str(error)
    parts = damage.parts_of(found)
    for each in damage.find(parts, report, client):
        intact = False
        yield each.problem
    for part in parts:
        if part.commit.closed:  # until then, the Zarr metadata may lag behind the record
            yield from _documents(store, part)
    try:
        if intact:
            catalog.check_agreement(found.commits, store.root)
            _bookkeeping(Snapshot(found, VIEW_NBYTES))
    except (CorruptCacheError, SchemaError, StaleCacheError) as error:
        yield problem_of(error)


def _documents(store: Store, part: Part) -> Iterator[str]:
    # A guard that could be lifted does no harm.
    choices = [
        damage.documents(part, whole)
        for whole in {False, part.commit.version == 1 or is_whole(store, part.commit)}
    ]
    if part.commit.version == 1 and part.commit.at_root:
        choices.append(damage.documents(part, True))

    def check(directory: str) -> str | None:
        if any(is_described(part.store, directory, each[directory], any_attributes=True) for each in choices):
            return None
        return (
            f"{part.store.locate(metadata.file_name(directory))} is missing or does not match the commit "
            "record. spillcache does not read it, but other Zarr readers do. spillcache.repair(path) writes "
            "it again."
        )

    return filter(None, catalog.in_parallel(store, check, list(choices[0])))


def _bookkeeping(snapshot: Snapshot) -> None:
    """Reading indices, names, shapes and batch boundaries checks them."""
    for _, positions in ordering.pages(snapshot, snapshot.table):
        if snapshot.table is not None:
            snapshot.table.values(positions)
    for stored in (snapshot, *(group.parts for group in snapshot.additions)):
        for path, field in stored.fields.items():
            for rows in cuts(stored.kept_rows(path)) if field.row_shape is None else ():
                field.locate(rows)
        for batches in cuts(range(stored.num_batches)):
            stored.batch_sizes(batches)
