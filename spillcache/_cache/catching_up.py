"""Which rows `add_fields` has to compute: those of the samples that lack them, in each array."""

import glob
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from spillcache._base.errors import SchemaError, StaleCacheError
from spillcache._base.index import Index
from spillcache._base.selections import Selection, as_array, as_key, compact
from spillcache._cache import likeness
from spillcache._lazy import operations
from spillcache._lazy.graph.source import Source, walk
from spillcache._lazy.passes import tiling
from spillcache._store.format import field_types, tree
from spillcache._store.read.snapshot import Snapshot, Subset
from spillcache._view.fields import assigning
from spillcache._view.fields.stored import FieldSource
from spillcache._view.fields.table import Given, Table
from spillcache._view.saving.computed import Computed
from spillcache._view.summaries import comparing

_PROBES = 32
_ROUNDING = {"float16": 2**-9, "bfloat16": 2**-6}
_log = logging.getLogger("spillcache")


class Backlog(NamedTuple):
    """Fields that are computed for the same samples."""

    key: str  # of their addition, if they have one yet
    paths: list[str]
    fields: list[Computed]
    positions: Selection  # of those samples, in the order that they are stored
    rows: Selection  # of each in the fields


def backlogs(
    snapshot: Snapshot, values: Mapping[str, Any], resume: bool, check_new: Callable[[list[str]], None]
) -> list[Backlog]:
    """`check_new` is given the paths that are not resumed."""
    table, lined_up = Table(Subset(snapshot)), []

    def line_up(table: Table, field: Given) -> Given:
        lined_up.append(_rows_of(table, field, resume))
        return field

    given = assigning.fields(table, values, check=line_up)
    if not given:
        raise ValueError("fields must hold at least one field, got none")
    paths = [tree.field_path(field.type.keys) for field in given]
    keys = {path: group.key for group in snapshot.additions for path in group.fields if resume}
    check_new([path for path in paths if path not in keys])
    groups: dict[tuple[str, int], list[int]] = {}
    for at, path in enumerate(paths):
        groups.setdefault((keys[path], id(snapshot.order_of(path))) if path in keys else ("", 0), []).append(
            at
        )
    found = []
    for (key, _), members in groups.items():
        own = {paths[at]: (given[at], lined_up[at]) for at in members}
        positions = _lacking(table, own, resumed=bool(key))
        if len(positions) or not key:
            found.append(_backlog(key, own, positions))
    return found


Fields = Mapping[str, tuple[Given, np.ndarray | None]]  # with each sample's row or -1, unless those are alike


def _rows_of(table: Table, field: Given, resume: bool) -> np.ndarray | None:
    snapshot, origin, index = table.subset.snapshot, field.source.origin, table.index
    by_index = origin and index is not None and len(origin.index) == field.source.shape[0]
    if origin and index is not None and by_index and (resume or snapshot.table is not None):
        same = len(origin.index) == len(index) and origin.index.first_difference(index) is None
        return None if same else origin.index.find(index)
    if not by_index and index is not None and not _listed_as_stored(snapshot, index):
        raise ValueError(
            "expected a lazy array, whose rows have names, got a plain one, and the newest list of names is "
            "in another order than the cache. Say which samples its rows are, with assign: "
            "view.loc(names).assign({'field': array})['field']."
        )
    assigning.checked(table, field, within_cache=True)
    return None


def _listed_as_stored(snapshot: Snapshot, index: Index) -> bool:
    done = 0
    for page in snapshot.listed():
        if page.first_difference(index.take(range(len(index))[done:][: len(page)])) is not None:
            return False
        done += len(page)
    return done == len(index) or not snapshot.catalog.ledger.lists


def _lacking(table: Table, fields: Fields, *, resumed: bool) -> Selection:
    """The positions of the samples to compute these fields for, in stored order."""
    snapshot, everything = table.subset.snapshot, range(table.num_samples)
    if not resumed and all(rows is None for _, rows in fields.values()):
        return snapshot.order.sweep(everything)
    first, has = next(iter(fields)), np.zeros(table.num_samples, bool)
    if resumed:
        has = as_array(snapshot.order_of(first).stored()) < snapshot.added[first].rows
    wanted, needed = ~has, ~has & _listed(table)
    for path, (field, rows) in fields.items():
        if rows is not None:
            if len(missing := np.flatnonzero(needed & (rows < 0))):
                raise ValueError(
                    f"field {path!r}: expected a row for each sample that lacks one, got none for "
                    f"{len(missing):,}, such as {table.index.value(missing[0]) if table.index else 0!r}. "
                    "Compute it from a view that has them."
                )
            wanted &= rows >= 0
        if resumed:
            _require_same(
                table, path, field, rows, np.flatnonzero(has if rows is None else has & (rows >= 0))
            )
    in_order = as_array(snapshot.order.sweep(everything))
    return compact(in_order[wanted[in_order]])


def _listed(table: Table) -> np.ndarray:
    """Which samples the newest list has. A field need not cover those that it has dropped."""
    snapshot = table.subset.snapshot
    listed = np.full(table.num_samples, not snapshot.catalog.ledger.lists)
    for page in snapshot.listed():
        rows = Index(table.index.positions if table.index else range(0)).find(Index(page.positions))
        listed[rows[rows >= 0]] = True
    return listed


def _require_same(table: Table, path: str, field: Given, rows: np.ndarray | None, both: np.ndarray) -> None:
    """Compute a few of the rows that are stored, and compare."""
    snapshot = table.subset.snapshot
    stored, fresh = snapshot.added[path].type, Computed.of(field.source, field.type, (path,)).leaf().type
    if not field_types.compatible(stored, fresh):
        raise SchemaError(
            f"field {path!r}: expected {field_types.describe(stored)}, as it was added, got "
            f"{field_types.describe(fresh)}. Convert it, or replace it with overwrite=True."
        )
    count = min(_PROBES, max(2, int(table.budget.nbytes / 8 / max(snapshot.added[path].row_nbytes, 1))))
    if not len(both):
        return
    probes = both[np.unique(np.linspace(0, len(both) - 1, count, dtype=np.int64))]

    def load(source: Source, positions: np.ndarray) -> likeness.Fields:
        return {path: list(tiling.load_rows([source.loadable], compact(positions))[0])}

    def compute() -> likeness.Fields:
        return load(field.source, probes if rows is None else rows[probes])

    known, graph = load(table.source(path), probes), walk([field.source])
    if any(source.foreign for source in graph):
        found = likeness.compare(known, compute(), compute).difference
    else:  # plain arithmetic rounds far less than a model, and a plain array costs nothing to compare whole
        probes = probes if any(isinstance(source, FieldSource) for source in graph) else both
        source = operations.rows_taken(field.source, compact(probes if rows is None else rows[probes]))
        found = _beyond_rounding(
            table.take(compact(probes)), path, field._replace(source=source), known[path]
        )
    if found:
        sample = int(probes[found.row]) if table.index is None else table.index.value(probes[found.row])
        raise StaleCacheError(
            f"the added field {path!r} of {snapshot.root} was computed in another way: for sample "
            f"{sample!r}, {found.how}. Nothing was stored. To replace it, pass overwrite=True."
        )
    _log.info("%s: %d rows of field %r were computed again, and agree", snapshot.root, len(probes), path)


def _beyond_rounding(
    table: Table, path: str, field: Given, known: Sequence[Any]
) -> likeness.Discrepancy | None:
    """Compare all of a table's field. The `known` rows show how large its values are."""
    rtol = atol = 0.0
    if field.source.row_dtype.kind in "fc":
        sizes = np.abs(np.concatenate([[0], *(row for row in known if row is not None)], axis=None))
        rtol = _ROUNDING.get(table.types[path].dtype or "", 1e-5)
        atol = rtol * float(sizes[np.isfinite(sizes)].mean())
    found = comparing.compare(table, table.with_fields([field]), [glob.escape(path)], rtol, atol, False)[path]
    how = f"it differs by {found.max_abs_diff:.3g}" if found.max_abs_diff else "it has another value"
    return None if found.equal else likeness.Discrepancy(path, found.worst[0], how)


def _backlog(key: str, fields: Fields, positions: Selection) -> Backlog:
    moved = any(rows is not None for _, rows in fields.values())
    computed = []
    for path, ((source, kind), rows) in fields.items():
        if moved:
            source = operations.rows_taken(
                source, positions if rows is None else compact(rows[as_key(positions)])
            )
        computed.append(Computed.of(source, kind, (path,)))
    return Backlog(key, list(fields), computed, positions, range(len(positions)) if moved else positions)
