"""Writing tables as a new cache of one part, in reading order."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from spillcache._base import checks, machine
from spillcache._base import index as indices
from spillcache._base.budget import VIEW_NBYTES
from spillcache._base.errors import SchemaError, StaleCacheError
from spillcache._base.index import POSITIONS, Index
from spillcache._base.progress import Report
from spillcache._base.selections import Selection, as_array, compact, compose, shifted, sorting
from spillcache._lazy.graph.source import walk
from spillcache._store.files.remote import store_at
from spillcache._store.files.store import Location, is_url
from spillcache._store.format import codec, tree
from spillcache._store.format.record import Commit, Scope
from spillcache._store.read import catalog
from spillcache._store.read.parts import Part, PartSet
from spillcache._store.read.snapshot import Snapshot, Subset, read_snapshot
from spillcache._store.write import deleting
from spillcache._store.write.arguments import new_commit
from spillcache._store.write.claim import Claim
from spillcache._store.write.failures import failing_to
from spillcache._view.fields.stored import FieldSource
from spillcache._view.fields.table import Table
from spillcache._view.fields.tables import concatenated
from spillcache._view.saving import filling
from spillcache._view.saving.computed import Computed
from spillcache._view.saving.filling import Contents


def save(
    tables: Sequence[Table],
    dest: Location,
    budget_gb: float | str,
    compression: str,
    storage_options: Mapping[str, Any] | None,
    report: Report,
    overwrite: bool = False,
) -> Table:
    """Returns the table of the new cache."""
    budget = machine.budget_nbytes(budget_gb)
    checks.one_of("compression", compression, codec.COMPRESSIONS)
    contents, in_batches = _contents(tables, budget // 4)
    wanted = _commit(tables, contents.index, in_batches)
    store = store_at(dest, storage_options if is_url(dest) else None, "dest")
    sources = {each.root for table in tables for each in _snapshots(table)}
    if overwrite and any(os.path.realpath(root) == os.path.realpath(store.root) for root in sources):
        raise ValueError(f"cannot overwrite {store.root} with a view of itself. Save to another path.")
    with _destination(claim := Claim(store, wanted, budget // 3)):
        filling.write(claim, "w" if overwrite else "x", contents, budget, compression, report)
    return Table(Subset(read_snapshot(store, min(budget, VIEW_NBYTES))))


@contextlib.contextmanager
def _destination(claim: Claim) -> Iterator[None]:
    """A failure leaves nothing of the new cache."""
    store = claim.store
    taken = (
        f"{store.root} is in use. Choose a new path, or pass overwrite=True to replace a cache that is there."
    )
    with failing_to(f"merge to {store.root}", "The sources are as they were.", taken):
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                if [(c.id, c.sealed) for c in catalog.read_commits(store)] == [(claim.start.id, False)]:
                    deleting.remove(store, mark=False)
            raise


def _contents(tables: Sequence[Table], budget: int) -> tuple[Contents, bool]:
    """What to write, and whether its samples stay in their batches."""
    if any(table.moved for table in tables):
        positions, index = _order(tables)
        shown = _joined_tree([table.sample_tree for table in tables])
        computed = _computed(tables, shown, {path for _, path in tree.leaves(shown)})
        return Contents(shown, computed, positions, index=index), False
    subsets = [table.subset for table in tables]
    given = {path for table in tables for path in table.given}
    added = {path for table in tables for path in table.types if path in table.subset.snapshot.added} - given
    stored = PartSet([part for table in tables for part in _parts(table, given | added)], budget)
    positions, index = _order(tables)
    every = _end_to_end(
        [each.order.stored() for each in subsets], [each.snapshot.num_stored for each in subsets]
    )
    rows = compact(compose(every, positions))
    copied = [
        (f, rows if f.type.scope == Scope.SAMPLE else stored.kept_rows(f.path))
        for f in stored.fields.values()
    ]
    if len(tables) == 1:  # those of several caches are joined as any sources are
        copied += [(subsets[0].fields[path], subsets[0].order_of(path).stored()) for path in sorted(added)]
        added = set()
    shown = _joined_tree([_as_appended(table) for table in tables])
    unmoved = isinstance(rows, range) and rows == range(stored.num_stored)
    contents = Contents(shown, _computed(tables, shown, given | added), positions, copied, stored, index)
    return contents, unmoved and all(each.has_batches for each in subsets)


def _as_appended(table: Table) -> tree.Tree:
    """An added field makes a mapping of a bare output. Without it, the copy takes such outputs again."""
    snapshot = table.subset.snapshot
    only_appended = snapshot.added and not table.given and snapshot.fields.keys() >= table.types.keys()
    return tree.prune(snapshot.tree, table.types) if only_appended else table.tree


def _parts(table: Table, without: set[str]) -> list[Part]:
    paths = tuple(path for path in table.types if path not in without)
    return [part._replace(only=paths) for part in table.subset.snapshot.parts]


def _computed(tables: Sequence[Table], shown: tree.Tree, paths: set[str]) -> list[Computed]:
    tables = [table for table in tables if table.types or table.num_samples] or tables
    for number, table in enumerate(tables):
        if lacking := sorted(paths - set(table.per_sample)):
            raise SchemaError(
                f"the sources disagree on {checks.listed(lacking)}: source {number} has no such field with a "
                "row for each sample. Add it there too, or leave it out with view.select(...)."
            )
    joined = concatenated([table.select(paths) for table in tables]) if paths and tables[1:] else tables[0]
    return [
        Computed.of(joined.source(path), joined.types[path], keys)
        for keys, path in tree.leaves(shown)
        if path in paths
    ]


def _joined_tree(trees: Sequence[tree.Tree]) -> tree.Tree:
    try:
        return functools.reduce(tree.union, trees)
    except tree.MismatchError as error:
        path = tree.field_path(error.args[0] or tree.BARE)
        raise SchemaError(f"the sources disagree on the structure at {path!r}.") from None


def _end_to_end(selections: Sequence[Selection], counts: Sequence[int]) -> Selection:
    if len(selections) == 1:
        return selections[0]
    if all(
        isinstance(rows, range) and rows == range(count)
        for rows, count in zip(selections, counts, strict=True)
    ):
        return range(sum(counts))
    firsts = np.cumsum([0, *counts]).tolist()
    return np.concatenate(
        [as_array(shifted(rows, first)) for rows, first in zip(selections, firsts, strict=False)]
    )


def _order(tables: Sequence[Table]) -> tuple[Selection, Index | None]:
    """The samples to write, as positions in the tables laid end to end, and the index to give them."""
    everything = range(sum(table.num_samples for table in tables))
    known = [table.index for table in tables if table.index is not None]
    if len(tables) == 1 or not known:
        return everything, next(iter(known), None)
    index = indices.concatenated(known)
    if any(table.subset.snapshot.unsorted for table in tables):  # it was saved for the sake of its own order
        return everything, index if len(index or ()) == len(everything) else None
    if index is None or any(table.index is None and table.subset.snapshot.num_batches for table in tables):
        raise SchemaError(
            "the sources disagree on 'index': some have none, or one of another kind. "
            "Join them end to end with spillcache.concatenate(views).save(dest)."
        )
    if repeat := index.first_repeat():
        raise SchemaError(
            f"expected each index in one source only, got some repeated, such as {index.value(repeat[0])!r}. "
            "Leave the repeats out with view.take(...). To join different data sets, give them no index."
        )
    positions = compact(sorting(index.positions)) if index.kind == POSITIONS else everything
    return positions, index.take(positions)


def _reads_in_order(index: Index) -> bool:
    """Whether a cache that is given this index reads as it is stored."""
    if index.kind != POSITIONS:
        return index.first_repeat() is None
    positions = index.positions
    return (
        positions.step > 0 if isinstance(positions, range) else bool((positions[1:] > positions[:-1]).all())
    )


def _snapshots(table: Table) -> list[Snapshot]:
    """Those of all the caches that a table reads from."""
    beneath = (
        s.subset.snapshot for s in walk(g.source for g in table.given.values()) if isinstance(s, FieldSource)
    )
    return list({id(each): each for each in (table.subset.snapshot, *beneath)}.values())


def _commit(tables: Sequence[Table], index: Index | None, in_batches: bool) -> Commit:
    origins = list(map(_made_by, tables))
    fingerprints = [fingerprint for fingerprint, _ in origins if fingerprint is not None]
    if others := [found for found in fingerprints if not catalog.same_json(found, fingerprints[0])]:
        raise StaleCacheError(
            f"the sources come from different runs: one has fingerprint {fingerprints[0]!r}, and another "
            f"{others[0]!r}. Merge only caches that have one fingerprint, or none."
        )
    records = [provenance for _, provenance in origins if provenance]
    if len(weights := {json.dumps(record["weights"]) for record in records if "weights" in record}) > 1:
        raise StaleCacheError(
            f"the sources were made with other weights: {' and '.join(sorted(weights))}. To join them all "
            "the same, use spillcache.concatenate(views).save(dest)."
        )
    attrs = {key: value for table in reversed(tables) for key, value in table.subset.snapshot.attrs.items()}
    return dataclasses.replace(
        new_commit(attrs, next(iter(fingerprints), None)),
        provenance=_agreed(records),
        reordered=not in_batches,
        unsorted=index is not None and not _reads_in_order(index),
        named=None if index is None or index.kind == POSITIONS else index.kind,
    )


def _made_by(table: Table) -> tuple[object, dict[str, Any] | None]:
    """A table's fingerprint and provenance. Samples of several caches have only what all of those have."""
    snapshots = _snapshots(table) if table.moved else [table.subset.snapshot]
    fingerprints = [
        next((c.fingerprint for c in s.commits if c.fingerprint is not None), None) for s in snapshots
    ]
    records = [_agreed([c.provenance for c in s.commits if c.provenance]) or {} for s in snapshots]
    shared = {key: value for key, value in records[0].items() if all(r.get(key) == value for r in records)}
    alike = all(catalog.same_json(fingerprint, fingerprints[0]) for fingerprint in fingerprints)
    one_model = all(record.get("weights") == records[0].get("weights") for record in records)
    return (fingerprints[0], shared) if alike and one_model else (None, None)


def _agreed(records: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """What no two of these provenances contradict each other on."""
    stated = {key: value for record in records for key, value in record.items()}
    agreed = (key for key in stated if all(record.get(key, stated[key]) == stated[key] for record in records))
    return {key: stated[key] for key in agreed} or None
