"""Reading every chunk of a cache, and working out which samples each damaged shard holds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from spillcache._base import cluster
from spillcache._base.budget import VIEW_NBYTES
from spillcache._base.errors import CorruptCacheError, problem_of
from spillcache._base.progress import Report
from spillcache._base.selections import cuts
from spillcache._store.columns.reader import ColumnReader, ReadContext
from spillcache._store.format import filenames, metadata
from spillcache._store.format.record import Forgotten, Role, Scope
from spillcache._store.read.catalog import Catalog
from spillcache._store.read.parts import Part

if TYPE_CHECKING:
    from distributed import Client

_TASK_SHARDS = 256
Readers = dict[str | None, dict[Role, ColumnReader]]


class Damage(NamedTuple):
    part: int
    problem: str
    lost: Forgotten | None  # `None` for the whole part
    certain: bool  # the bytes are wrong, as against out of reach


class _Shard(NamedTuple):
    part: int
    path: str | None
    role: Role
    number: int
    nbytes: int


def parts_of(found: Catalog) -> list[Part]:
    """Those of the cache, of its lists and of its additions."""
    store, added = found.store, found.ledger.additions
    return [
        *(Part(store, commit) for commit in found.commits),
        *(Part(store.within(filenames.listing(key)), commit) for key, commit in found.lists.items()),
        *(
            Part(store.within(filenames.addition(key)), commit, only=added[key].paths)
            for key, commits in found.additions.items()
            for commit in commits
        ),
    ]


def documents(part: Part, whole: bool) -> dict[str, metadata.Document]:
    """A part's Zarr metadata, without that of fields that were dropped."""
    kept = (None, *part.types())
    gone = {place.directory for place in part.commit.places() if place.path not in kept}
    gone |= {
        place.directories[0].rpartition("/")[0]
        for place in part.commit.places()
        if place.path not in kept and place.role != Role.DENSE
    }
    return {name: doc for name, doc in metadata.documents(part.commit, whole).items() if name not in gone}


def find(parts: Sequence[Part], report: Report, client: Client | None = None) -> Iterator[Damage]:
    """The damage to rows that count."""
    columns = [
        (at, place, place.column.grid().shards_for(place.column.rows))
        for at, part in enumerate(parts)
        for paths in [(None, *part.types())]
        for place in part.commit.places()
        if place.path in paths
    ]
    # Not a list, since a false record may count billions, and `verify` stops at its limit.
    shards = (
        _Shard(at, place.path, place.role, number, place.column.disk_nbytes // count)
        for at, place, count in columns
        for number in range(count)
    )
    if client is None:
        total = sum(place.column.disk_nbytes // count * count for _, place, count in columns if count)
        yield from _each(parts, shards, lambda nbytes: report(nbytes, total))
        return
    with cluster.holding(client, parts) as crew:
        runs = cluster.cut(client, sum(count for *_, count in columns), _TASK_SHARDS)
        tasks = [list(itertools.islice(shards, len(run))) for run in runs]
        done = crew.run(_check, tasks, [sum(shard.nbytes for shard in task) for task in tasks], unit="B")
    yield from itertools.chain.from_iterable(done)


def _check(parts: Sequence[Part], shards: Sequence[_Shard]) -> list[Damage]:
    return list(_each(parts, shards, lambda _: None))


def _each(
    parts: Sequence[Part], shards: Iterable[_Shard], advance: Callable[[int], object]
) -> Iterator[Damage]:
    for at, own in itertools.groupby(shards, lambda shard: shard.part):
        part = parts[at]
        readers = part.readers(ReadContext(VIEW_NBYTES, remote=part.store.remote))
        for _, path, role, number, nbytes in own:
            reader = readers[path][role]
            grid = reader.grid
            try:
                reader.check(
                    range(grid.chunks_for(reader.rows))[number * grid.shard_chunks :][: grid.shard_chunks]
                )
            except OSError as error:
                certain = isinstance(error, CorruptCacheError)
                if part.store.remote and not certain:
                    raise  # the network's fault is not the cache's
                rows = range(reader.rows)[number * grid.shard_rows :][: grid.shard_rows]
                lost = _lost(part, readers, path, role, rows)
                if lost is None or joined([part.commit.forgotten, lost]) != part.commit.forgotten:
                    yield Damage(at, problem_of(error), lost, certain)
            advance(nbytes)


def _lost(part: Part, readers: Readers, path: str | None, role: Role, rows: range) -> Forgotten | None:
    """What cannot be read without these rows of a column."""
    commit, kinds, columns = part.commit, part.types(), readers[path]
    scope, batch_ends = Scope.SAMPLE if path is None else kinds[path].scope, readers[None][Role.BATCHES]
    if role == Role.ENDS or (path is None and role != Role.INDEX):
        return None
    try:
        if role == Role.VALUES:
            try:
                rows = _owners(columns[Role.OFFSETS], rows, 1)
            except CorruptCacheError:
                rows = range(columns[Role.SHAPES].rows)
        if role in (Role.VALUES, Role.OFFSETS, Role.SHAPES):
            dense = columns[Role.DENSE].rows if Role.DENSE in columns else 0
            ragged = range(dense, dense + columns[Role.SHAPES].rows)
            # The total that ends the offsets goes with the last row.
            if not (rows := ragged[rows.start : rows.stop] or ragged[-1:]):
                return None
        # Per-batch values would count a batch's samples again if only some of them were computed anew.
        if commit.indexed and all(kind.scope == Scope.SAMPLE for kind in kinds.values()):
            return Forgotten((rows,))
        batches = (
            rows
            if scope == Scope.BATCH
            else _owners(columns[Role.ENDS] if scope == Scope.OWN else batch_ends, rows)
        )
        if not commit.indexed:  # its samples are known by count, so none can follow a gap
            batches = range(batches.start, commit.num_batches)
        edges = [batch_ends.take(range(n - 1, n)).item() if n else 0 for n in (batches.start, batches.stop)]
        return Forgotten((range(*edges),), (batches,))
    except CorruptCacheError:
        return None


def _owners(ends: ColumnReader, rows: range, skip: int = 0) -> range:
    """The entries that hold these rows, given where each ends. `skip` leaves out a leading 0."""
    before = np.zeros(2, np.int64)
    for page in cuts(range(skip, ends.rows)):
        before += ends.take(page).searchsorted([rows[0], rows[-1]], "right")
    if before[0] == ends.rows - skip:
        raise ends.files.implausible()  # rows past the last end
    return range(int(before[0]), min(int(before[1]) + 1, ends.rows - skip))


def joined(losses: Sequence[Forgotten]) -> Forgotten:
    def merged(spans: Iterable[range]) -> tuple[range, ...]:
        found: list[range] = []
        for span in sorted(filter(None, spans), key=lambda span: span.start):
            if found and span.start <= found[-1].stop:
                span = range(found[-1].start, max(found.pop().stop, span.stop))
            found.append(span)
        return tuple(found)

    return Forgotten(*(merged(itertools.chain(*spans)) for spans in zip(*losses, strict=True)))
