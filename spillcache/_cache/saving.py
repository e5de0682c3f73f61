"""Writing tables as a new cache of one part, in reading order."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from spillcache._base import checks, machine
from spillcache._base.budget import VIEW_NBYTES
from spillcache._base.errors import SchemaError, StaleCacheError
from spillcache._base.progress import Report
from spillcache._base.selections import Selection, as_array, compact, compose, shifted
from spillcache._cache import filling
from spillcache._cache.computed import Computed
from spillcache._cache.destination import destination
from spillcache._cache.filling import Contents
from spillcache._store.files.remote import store_at
from spillcache._store.files.store import Location, is_url
from spillcache._store.format import codec, names, tree
from spillcache._store.format.record import Commit, Scope
from spillcache._store.read import catalog
from spillcache._store.read.opening import read_snapshot
from spillcache._store.read.parts import Part, PartSet
from spillcache._store.read.snapshot import Subset
from spillcache._store.write.arguments import new_commit
from spillcache._view.fields.table import Table
from spillcache._view.fields.tables import concatenated


def save(
    tables: Sequence[Table],
    dest: Location,
    budget_gb: float | str,
    compression: str,
    storage_options: Mapping[str, Any] | None,
    report: Report,
) -> Table:
    """Returns the table of the new cache."""
    budget = machine.budget_nbytes(budget_gb)
    checks.one_of("compression", compression, codec.COMPRESSIONS)
    contents, in_batches = _contents(tables, budget // 4)
    wanted = _commit(tables, contents.index, in_batches)
    with destination(dest, storage_options, wanted.id) as (folder, mode):
        filling.write(folder, mode, wanted, contents, budget, compression, report)
    store = store_at(dest, storage_options if is_url(dest) else None)
    return Table(Subset(read_snapshot(store, min(budget, VIEW_NBYTES))))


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
    copied = [(f, rows if f.type.scope == Scope.SAMPLE else range(f.rows)) for f in stored.fields.values()]
    if len(tables) == 1:  # those of several caches are joined as any sources are
        copied += [(subsets[0].fields[path], subsets[0].order_of(path).stored()) for path in sorted(added)]
        added = set()
    shown = _joined_tree([table.tree for table in tables])
    unmoved = isinstance(rows, range) and rows == range(stored.num_stored)
    contents = Contents(shown, _computed(tables, shown, given | added), positions, copied, stored, index)
    return contents, unmoved and all(each.has_batches for each in subsets)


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
        path = names.field_path(error.args[0] or tree.BARE)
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


def _order(tables: Sequence[Table]) -> tuple[Selection, Selection | None]:
    """The samples to write, as positions in the tables laid end to end, and the index to give them."""
    everything = range(sum(table.num_samples for table in tables))
    indices = [table.index.positions for table in tables if table.index is not None]
    if len(tables) == 1 or not indices:
        return everything, next(iter(indices), None)
    index = np.concatenate(list(map(as_array, indices)))
    if any(table.subset.snapshot.unsorted for table in tables):  # it was saved for the sake of its own order
        return everything, index if len(index) == len(everything) else None
    if any(table.index is None and table.subset.snapshot.num_batches for table in tables):
        raise SchemaError(
            "the sources disagree on 'index': some have one, and some have none. "
            "Join them end to end with spillcache.concatenate(views).save(dest)."
        )
    positions = np.argsort(index)
    index.sort()
    if len(shared := index[1:][index[1:] == index[:-1]]):
        raise SchemaError(
            f"expected each index in one source only, got {len(shared):,} repeated, such as {shared[0]}. "
            "Leave the repeats out with view.take(...). To join different data sets, give them no index."
        )
    return compact(positions), compact(index)


def _rising(index: Selection) -> bool:
    return index.step > 0 if isinstance(index, range) else bool((index[1:] > index[:-1]).all())


def _commit(tables: Sequence[Table], index: Selection | None, in_batches: bool) -> Commit:
    parts = [part for table in tables for part in table.subset.snapshot.parts]
    commits = [part.commit for part in parts]
    fingerprints = [commit.fingerprint for commit in commits if commit.fingerprint is not None]
    if others := [found for found in fingerprints if not catalog.same_json(found, fingerprints[0])]:
        raise StaleCacheError(
            f"the sources come from different runs: one has fingerprint {fingerprints[0]!r}, and another "
            f"{others[0]!r}. Merge only caches that have one fingerprint, or none."
        )
    return dataclasses.replace(
        new_commit(catalog.joined_attrs(commits), next(iter(fingerprints), None), None, 0, 1),
        provenance=_provenance(parts),
        reordered=not in_batches,
        unsorted=index is not None and not _rising(index),
    )


def _provenance(parts: Sequence[Part]) -> dict[str, Any] | None:
    """What the sources agree on. Their data sets may differ, but not their weights."""
    known = [part for part in parts if part.commit.provenance]
    records = [part.commit.provenance or {} for part in known]
    weights = next(({"weights": record["weights"]} for record in records if "weights" in record), {})
    for part in known:
        catalog.check_provenance(weights, part.commit, part.store.root)
    stated = {key: value for record in records for key, value in record.items()}
    agreed = (key for key in stated if all(record.get(key, stated[key]) == stated[key] for record in records))
    return {key: stated[key] for key in agreed} or None
