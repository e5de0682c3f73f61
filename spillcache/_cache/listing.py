"""Recording a list of names. It is a part of its own, with no fields, whose index is the list."""

import dataclasses
import functools
import hashlib

import numpy as np

from spillcache._base.index import Index
from spillcache._base.selections import Selection, compact, cuts
from spillcache._store.files.local import Folder
from spillcache._store.files.remote import Bucket
from spillcache._store.format import filenames
from spillcache._store.format.ledger import Ledger, Listing, Tranche
from spillcache._store.format.record import Role
from spillcache._store.read import catalog, ordering
from spillcache._store.read.parts import Part, PartSet
from spillcache._store.read.snapshot import Snapshot
from spillcache._store.write import deleting
from spillcache._store.write.arguments import new_commit
from spillcache._store.write.claim import Claim
from spillcache._store.write.ledger import with_names_placed, with_run
from spillcache._store.write.schema import Schema, Tally
from spillcache._store.write.writer import PartWriter

_BUDGET_NBYTES = 16_000_000


class _OvertakenError(Exception):
    """Another writer has given places to names meanwhile."""


def record(claim: Claim, listed: Index, kind: str) -> Selection:
    """Make this the cache's newest list, and return the position of each name.

    A writer with no rank may be a straggler, so it leaves a list that is on record where it is.
    """
    store, clerk, digest = claim.store, claim.clerk, _digest(listed)
    while not (known := next((each for each in clerk.ledger.lists if each.digest == digest), None)):
        found = catalog.read(store)
        clerk.refresh()
        placed = with_names_placed(found.ledger, found.commits)
        positions = np.full(len(listed), -1)
        if placed.table:
            table = Snapshot(dataclasses.replace(found, ledger=placed), _BUDGET_NBYTES).table
            positions = Index(range(placed.table_size), table).find(listed)
        new = np.flatnonzero(positions < 0)
        positions[new] = placed.table_size + np.arange(len(new))
        size = placed.table_size + len(new)
        key = _write(store, compact(positions), listed.take(compact(new)), kind, size)
        listing, blocks = (
            Listing(key, digest, size),
            (*placed.table, *[Tranche(key, len(new))] * bool(len(new))),
        )

        def add(now: Ledger) -> Ledger:
            if now.table != found.ledger.table or any(each.digest == digest for each in now.lists):  # noqa: B023
                raise _OvertakenError
            now = with_run(now, claim.start, kind, store.root)
            return dataclasses.replace(now, table=blocks, lists=(*now.lists, listing), finish=None)  # noqa: B023

        try:
            clerk.change(add)
            return compact(positions)
        except _OvertakenError:
            if listing not in clerk.ledger.lists:
                deleting.delete_folder(store, filenames.listing(key))
    if claim.start.rank is not None:
        clerk.change(functools.partial(_as_newest, known))
    part = Part(store.within(filenames.listing(known.id)), catalog.read_list(store, known.id))
    pages = [positions for _, positions in ordering.pages(PartSet([part], _BUDGET_NBYTES))]
    return compact(np.concatenate(pages)) if pages else range(0)


def _as_newest(listing: Listing, now: Ledger) -> Ledger:
    if [each.id for each in now.lists[-1:]] == [listing.id]:
        return now
    others = (each for each in now.lists if each.id != listing.id)
    return dataclasses.replace(now, lists=(*others, listing._replace(table_size=now.table_size)), finish=None)


def _digest(listed: Index) -> str:
    state = hashlib.sha256()
    for rows in cuts(range(len(listed))):
        state.update(listed.digests(rows).tobytes())
    return state.hexdigest()[:32]


def _write(store: Folder | Bucket, positions: Selection, new: Index, kind: str, table_size: int) -> str:
    wanted = new_commit()
    wanted = dataclasses.replace(
        wanted, nested_in=filenames.listing(wanted.id), named=kind, table_size=table_size
    )
    claim = Claim(store.within(wanted.nested_in), wanted)
    writer = PartWriter(claim, None, budget=_BUDGET_NBYTES, compression="fast", threads=2)
    try:
        writer.begin_columns(Tally(Schema(indexed=True), len(positions), 1), [], new if len(new) else None)
        writer.write_integers(None, Role.BATCHES, np.array([len(positions)]))
        for rows in cuts(range(len(new))):
            writer.write_names(new.take(rows))
        for page in cuts(positions):
            writer.write_index(page)
        writer.flush(close=True)
    finally:
        writer.end()
    return wanted.id
