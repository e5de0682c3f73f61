"""Descriptions of caches and views, as text and as HTML. They read no field's values."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from spillcache._base import printing
from spillcache._base.printing import counted, printable
from spillcache._lazy.graph.facts import Facts
from spillcache._lazy.graph.source import Source
from spillcache._store.format.record import FieldType
from spillcache._view.fields.table import Table

_MAX_LINES = 60
_HEADINGS = ("field", "dtype", "shape", "size", "on disk", "ratio", "")
_NUMERIC = range(3, 6)


class Description(NamedTuple):
    kind: str
    title: str
    facts: list[str]
    fields: list[Facts]
    attrs: Mapping[str, object]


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
    fields = [_facts(table.source(path), path, kind) for path, kind in table.types.items()]
    return Description(kind, snapshot.root, facts, fields, snapshot.attrs)


def _facts(source: Source, path: str, kind: FieldType) -> Facts:
    facts = source.facts()
    notes = facts.notes or ("optional",) * kind.optional
    return facts._replace(name=path, dtype=kind.dtype or "float64", notes=notes)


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


def _table(fields: list[Facts]) -> list[tuple[str, ...]]:
    """The fields as a tree: each under the keys that lead to it."""
    rows: list[tuple[str, ...]] = []
    above: list[str] = []
    for field in fields:
        *parents, name = map(printable, field.name.split("/"))
        for depth, parent in enumerate(parents):
            if above[: depth + 1] != parents[: depth + 1]:
                rows.append((f"{'  ' * depth}{parent}/", *[""] * (len(_HEADINGS) - 1)))
        rows.append((f"{'  ' * len(parents)}{name}", *field.cells()))
        above = parents
    return rows


def _notes(description: Description, most: int | None) -> list[str]:
    hidden = len(description.fields) - len(description.fields[:most])
    notes = [f"and {counted(hidden, 'more field', 'more fields')}"] if hidden else []
    if description.attrs:
        notes.append(f"attrs: {printable(json.dumps(description.attrs, ensure_ascii=False))}")
    return notes
