"""Descriptions of caches, views and arrays, as text and as HTML. They read no field's values."""

import json
import math
from typing import Any, NamedTuple

from spillcache._base import printing
from spillcache._base.printing import counted, printable
from spillcache._lazy.graph.source import Source
from spillcache._store.format.record import Scope
from spillcache._view.fields.stored import FieldSource
from spillcache._view.fields.table import Table

_MAX_LINES = 60
_HEADINGS = ("field", "dtype", "shape", "size", "on disk", "ratio", "")
_NUMERIC = range(3, 6)


class Description(NamedTuple):
    kind: str
    title: str
    facts: list[str]
    fields: list[dict[str, Any]]
    attrs: dict[str, Any]


def of_table(table: Table, kind: str = "CacheView", *, state: bool = True) -> Description:
    snapshot = table.subset.snapshot
    facts = [counted(table.num_samples, "sample", "samples")]
    if table.subset.taken is not None and not table.moved:
        facts[0] += f" taken of {snapshot.num_samples:,}"
    elif not table.moved:
        facts.append(counted(snapshot.num_batches, "batch", "batches"))
    if len(snapshot.commits) > 1:
        facts.append(f"{len(snapshot.commits):,} parts")
    facts += ["indexed"] * (table.index is not None if table.moved else snapshot.indexed)
    if state:
        shortfall = snapshot.shortfall()
        facts.append(f"unfinished ({shortfall})" if shortfall else "finished")
    fields = [
        _facts(table.source(path))
        | {"path": path, "dtype": kind.dtype or "float64", "optional": kind.optional}
        for path, kind in table.types.items()
    ]
    return Description(kind, snapshot.root, facts, fields, snapshot.attrs)


def of_source(source: Source, kind: str) -> Description:
    path, dtype, shape, total, disk, ratio, note = _cells(_facts(source))
    facts = [f"{dtype} {shape}", total, ratio and f"{disk} on disk ({ratio})", note]
    return Description(kind, path, [fact for fact in facts if fact], [], {})


def _facts(source: Source) -> dict[str, Any]:
    """What is known of an array. An axis that varies is `None`, as is a size that is not known yet."""
    try:
        shape = list(source.full_shape)
    except OSError:  # to tell which axes vary takes reading the rows' shapes, and a description never fails
        shape = [source.shape[0], *[None] * (source.ndim - 1)]
    if not isinstance(source, FieldSource):
        nbytes = None if source.dtype == object else math.prod(source.shape) * source.dtype.itemsize
        return {"path": "", "dtype": source.row_dtype.name, "shape": shape, "nbytes": nbytes}
    field, rows = source.field, source.shape[0]
    return {
        "path": field.path,
        "dtype": field.dtype_name,
        "shape": shape,
        "per": field.type.scope,
        "optional": field.type.optional,
        "nbytes": round(rows * field.row_nbytes),
        "disk_nbytes": sum(reader.column.disk_nbytes for reader in field.columns),
        "like_disk": all(reader.on_disk for reader in field.columns) and rows >= 0.9 * field.rows,
    }


def text(description: Description, most: int | None = _MAX_LINES) -> str:
    title = f" {printable(description.title)}" if description.title else ""
    lines = [f"<{description.kind}{title}: {', '.join(description.facts)}>"]
    if description.fields:
        lines += printing.text_table([_HEADINGS, *_table(description.fields[:most])], _NUMERIC)
    return "\n".join(lines + [f"  {note}" for note in _notes(description, most)])


def html(description: Description) -> str:
    rows = [_HEADINGS, *_table(description.fields[:_MAX_LINES])] if description.fields else []
    notes = _notes(description, _MAX_LINES)
    return printing.html(description.kind, description.title, description.facts, rows, _NUMERIC, notes)


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} PB"


def _table(fields: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """The fields as a tree: each under the keys that lead to it."""
    rows: list[tuple[str, ...]] = []
    above: list[str] = []
    for field in fields:
        *parents, name = map(printable, field["path"].split("/"))
        for depth, parent in enumerate(parents):
            if above[: depth + 1] != parents[: depth + 1]:
                rows.append((f"{'  ' * depth}{parent}/", *[""] * (len(_HEADINGS) - 1)))
        rows.append((f"{'  ' * len(parents)}{name}", *_cells(field)[1:]))
        above = parents
    return rows


def _cells(field: dict[str, Any]) -> tuple[str, ...]:
    shape = ", ".join("?" if length is None else str(length) for length in field["shape"])
    disk = field.get("disk_nbytes", 0)
    # A small field is mostly the index of its shard, which says nothing of how its data compresses.
    telling = disk and field["like_disk"] and field["nbytes"] >= 100_000
    ratio = f"{field['nbytes'] / disk:.2f}x" if telling else ""
    notes = [
        {Scope.BATCH: "per batch", Scope.OWN: "not per sample"}.get(field.get("per", "")),
        field.get("optional") and "optional",
    ]
    shape = f"({shape}{',' * (len(field['shape']) == 1)})"
    note = ", ".join(filter(None, notes))
    return (
        field["path"],
        field["dtype"],
        shape,
        "" if field["nbytes"] is None else size(field["nbytes"]),
        size(disk) if disk else "",
        ratio,
        note,
    )


def _notes(description: Description, most: int | None) -> list[str]:
    hidden = len(description.fields) - len(description.fields[:most])
    notes = [f"and {counted(hidden, 'more field', 'more fields')}"] if hidden else []
    if description.attrs:
        notes.append(f"attrs: {printable(json.dumps(description.attrs, ensure_ascii=False))}")
    return notes
