"""What the batches so far have settled, and whether the next one agrees. Nothing here stores anything."""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from spillcache._base.checks import listed
from spillcache._base.errors import SchemaError, index_refusal
from spillcache._base.index import Index
from spillcache._base.selections import Shape
from spillcache._store.format import tree
from spillcache._store.format.field_types import compatible, describe, join
from spillcache._store.format.record import Commit, FieldType, Role, Scope
from spillcache._store.format.tree import Keys, Tree


@dataclass(slots=True)
class Leaf:
    """One field's share of a batch. Its data comes in pieces, so that no batch is ever copied whole."""

    path: str
    type: FieldType  # as this batch alone would have it
    rows: int
    nbytes: int = 0  # at most
    pieces: Iterable[Any] = ()  # arrays whose elements, in C order, are those of all the rows
    shapes: Iterable[np.ndarray] = ()  # if ragged: (n, shape_width) arrays, with -1s for a missing row
    chunk_shape: Shape | None = None
    compression: str | None = None
    windows: Iterable["Leaf"] | None = None  # in place of pieces and shapes, if both come of one computation
    check: Callable[[], None] | None = None  # may refuse the batch once its pieces were read


@dataclass(frozen=True)
class Schema:
    tree: Tree = None
    fields: dict[str, FieldType] = dataclasses.field(default_factory=dict)
    empty: frozenset[str] = frozenset()  # dense fields with no rows yet, whose shape can still change
    indexed: bool | None = None

    @classmethod
    def of(cls, commit: Commit) -> "Schema":
        fields = {tree.field_path(field.type.keys): field for field in commit.fields}
        empty = [
            path
            for path, field in fields.items()
            if field.type.row_shape is not None and not field.columns[Role.DENSE].rows
        ]
        indexed = commit.indexed if commit.num_batches else None
        return cls(commit.tree, {path: f.type for path, f in fields.items()}, frozenset(empty), indexed)

    def is_shapeless(self, path: str) -> bool:
        """Whether the field has had only the likes of `torch.Tensor([])`, which fix no dtype and no axes."""
        kind = self.fields[path]
        return kind.row_ndim is None or (path in self.empty and kind.row_shape == ())

    def settled(self, path: str) -> FieldType | None:
        """The field's type, without a dtype that may yet change."""
        kind = self.fields.get(path)
        return dataclasses.replace(kind, dtype=None) if kind and self.is_shapeless(path) else kind


@dataclass(slots=True)
class Tally:
    """Where a part stands."""

    schema: Schema
    num_samples: int
    num_batches: int


@dataclass(slots=True)
class Batch:
    """Data that was admitted, and may be stored."""

    leaves: list[Leaf]
    index: np.ndarray | None
    after: Tally
    names: Index | None = None  # to store with the part. Then `index` only tells repeats.


def refusal(number: int, path: str, expected: str, got: str, fix: str) -> SchemaError:
    return SchemaError(f"batch {number}, field {path!r}: expected {expected}, got {got}. {fix}")


def admit(
    before: Tally,
    found: Tree,
    leaves: list[Leaf],
    empties: Collection[Keys],
    counts: dict[str, int],
    index: np.ndarray | None,
) -> Batch:
    """Check one batch. `empties` are the places where it has an empty list, which can stand for anything.

    `counts` are numbers of samples that were seen at paths with no leaf.
    """
    schema, number = before.schema, before.num_batches
    if schema.indexed not in (None, index is not None):
        had, got = ("an index", "none") if schema.indexed else ("no index", "one")
        raise index_refusal(
            f"batch {number}: expected {had}, as in the earlier batches, got {got}. "
            "Pass index= with every batch or with none."
        )
    present = {leaf.path for leaf in leaves}
    absent = [(path, kind) for path, kind in schema.fields.items() if path not in present]
    emptied = [
        Leaf(path, kind, 0)
        for path, kind in absent
        if kind.scope != Scope.BATCH and _under(kind.keys, empties)
    ]
    present.update(leaf.path for leaf in emptied)
    absent = [(path, kind) for path, kind in absent if path not in present]
    for _, kind in absent:
        if not kind.optional:
            raise _changed_keys(before, found, kind.keys, "a value, as in the earlier batches", "none")
    kinds = {leaf.path: _joined_type(leaf, before, found) for leaf in leaves}
    size = _batch_size(leaves + emptied, counts, index, number)
    rows = {Scope.SAMPLE: size, Scope.BATCH: 1, Scope.OWN: 0}
    leaves = [*leaves, *emptied, *(missing(path, kind, rows[kind.scope]) for path, kind in absent)]
    empty = frozenset(
        leaf.path
        for leaf in leaves
        if not leaf.rows and (leaf.path in schema.empty or leaf.path not in schema.fields)
    )
    after = Schema(_joined_tree(schema.tree, found, number), schema.fields | kinds, empty, index is not None)
    if len(after.fields) > tree.MAX_FIELDS:
        raise too_many_fields(number)
    total = before.num_samples + size
    return Batch(leaves, index, Tally(schema if after == schema else after, total, number + 1))


def too_many_fields(number: int) -> SchemaError:
    return SchemaError(
        f"batch {number}: expected at most {tree.MAX_FIELDS:,} fields, got more. Stack the tensors, "
        "wrap a list with one entry per sample in Rows(...), or select fields with keys=."
    )


def _joined_type(leaf: Leaf, before: Tally, found: Tree) -> FieldType:
    old, new = before.schema.fields.get(leaf.path), leaf.type
    if old is None:
        unsettled = new.scope == Scope.OWN or (new.scope == Scope.SAMPLE and not before.num_samples)
        if (
            before.num_batches
            and not new.optional
            and not (unsettled and _was_empty(before.schema, new.keys))
        ):
            raise _changed_keys(
                before, found, new.keys, "nothing there, as in the earlier batches", "a value"
            )
        return new
    if old.row_shape == () and old.scope == new.scope and before.schema.is_shapeless(leaf.path):
        return new
    if not compatible(old, new):
        got, fix = describe(new), "Keep its number of axes the same in every batch"
        if old.dtype != new.dtype and None not in (old.dtype, new.dtype):
            fix = f"Convert it to dtype {old.dtype} before appending, or begin with {new.dtype} in batch 0"
        elif old.packed_topk != new.packed_topk:
            fix = "Give it the same Field(topk=, dtype=) as in the earlier batches"
        elif new.row_shape is not None and new.scope != Scope.BATCH:
            got = f"shape {(leaf.rows, *new.row_shape)}"
        fix += f", or leave it out with exclude=[{leaf.path!r}]."
        raise refusal(before.num_batches, leaf.path, describe(old), got, fix)
    if not leaf.rows:
        return join(old, dataclasses.replace(new, row_shape=old.row_shape, stacked=old.stacked))
    if leaf.path in before.schema.empty and old.row_shape is not None:
        return join(dataclasses.replace(old, row_shape=new.row_shape), new)
    return join(old, new)


def _changed_keys(before: Tally, found: Tree, keys: Keys, expected: str, got: str) -> SchemaError:
    old, new, path = before.schema.tree, found, tree.field_path(keys)
    for depth, key in enumerate(keys):
        if isinstance(old, tuple) and isinstance(new, tuple) and len(old) != len(new):
            return SchemaError(
                f"batch {before.num_batches}, field {path!r}: expected "
                f"{tree.field_path(keys[:depth]) or 'the batch'} to be a tuple of {len(old)}, got one of "
                f"{len(new)}. Join its entries with torch.stack(entries, dim=1), which may be ragged."
            )
        old, new = tree.child(old, key), tree.child(new, key)
    given, fields = {path for _, path in tree.leaves(found)}, before.schema.fields
    fix = ""
    if given - fields.keys():
        fix = "To give the stored samples a new field, close the cache and use spillcache.add_fields. "
    if given & fields.keys() or not given:  # neither option helps a batch that has only new fields
        fix += (
            f"If it comes and goes, pass fields={{{path!r}: Field(optional=True)}}; or leave it out with "
            f"exclude=[{path!r}]. "
        )
    fix += f"The fields so far: {listed(fields)}."
    return refusal(before.num_batches, path, expected, got, fix)


def _joined_tree(old: Tree, new: Tree, number: int) -> Tree:
    try:
        joined = tree.union(old, new)
    except tree.MismatchError as error:
        keys, *nodes = error.args
        kinds: dict[type, str] = {dict: "a mapping", tuple: "a tuple", str: "a field"}
        expected, got = (kinds[type(node)] for node in nodes)
        fix = "Give every batch the same structure."
        raise refusal(number, tree.field_path(keys or tree.BARE), expected, got, fix) from None
    if joined is not old:
        seen: dict[str, Keys] = {}
        for keys, path in tree.leaves(joined):
            if seen.setdefault(path, keys) != keys:
                raise path_clash(number, path, seen[path], keys)
    return joined


def path_clash(number: int, path: str, first: Keys, second: Keys) -> SchemaError:
    return refusal(
        number, path, "one value at this path", f"two: {first} and {second}", "Rename one of the keys."
    )


def _batch_size(leaves: list[Leaf], others: dict[str, int], index: np.ndarray | None, number: int) -> int:
    counts = {repr(leaf.path): leaf.rows for leaf in leaves if leaf.type.scope == Scope.SAMPLE}
    counts |= {repr(path): rows for path, rows in others.items()}
    if index is not None:
        counts["index"] = len(index)
    sizes = set(counts.values())
    if len(sizes) > 1:
        by_size = ([name for name in counts if counts[name] == size] for size in sorted(sizes))
        got = "; ".join(f"{counts[group[0]]} in {', '.join(group[:8])}" for group in by_size)
        raise (SchemaError if index is None else index_refusal)(
            f"batch {number}: expected one number of rows in all fields, got {got}. Use Field(batch_dim=1) "
            "for a time-major field, Field(per_sample=False) for one with a row count of its own, "
            "Rows(...) to group rows by sample, or exclude= to leave one out."
            + " An index needs one entry for each sample."
            * (index is not None)
        )
    return sizes.pop() if sizes else 0


def missing(path: str, kind: FieldType, rows: int) -> Leaf:
    return Leaf(path, kind, rows, shapes=[np.broadcast_to(np.int64(-1), (rows, kind.shape_width))])


def _under(keys: Keys, places: Collection[Keys]) -> bool:
    return any(keys[:depth] in places for depth in range(len(keys) + 1))


def _was_empty(schema: Schema, keys: Keys) -> bool:
    node = schema.tree
    for key in keys:
        if node == ():
            break
        node = tree.child(node, key)
    return node == ()
