"""One walk over a batch, from its containers down to its leaves."""

import contextlib
import enum
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from spillcache._base import dtypes, series
from spillcache._base.errors import SchemaError, UnsuitableError
from spillcache._base.selections import Shape
from spillcache._base.tensors import is_array, is_tensor
from spillcache._batch import arrays, containers, lists, runs, structure, topk
from spillcache._batch.leaves import Context, LeafMaker
from spillcache._batch.options import Rows, Rule, Rules
from spillcache._store.format import field_types, tree
from spillcache._store.format.record import Scope
from spillcache._store.format.topk import PARTS
from spillcache._store.format.tree import Key, Keys, Tree
from spillcache._store.write import schema
from spillcache._store.write.schema import Leaf, Tally

T = TypeVar("T")

_MAX_NODES = 10 * tree.MAX_FIELDS


class _Omitted(enum.Enum):
    OMITTED = enum.auto()


_OMITTED = _Omitted.OMITTED
_Node = Tree | _Omitted


class BatchEvidence(NamedTuple):
    """What the index, and the values that are plain in themselves, say of a batch."""

    batch_size: int | None
    shapes: set[Shape]  # of its dense fields


class Walk:
    """Visits one batch, and gathers its leaves and what was left out."""

    def __init__(self, rules: Rules, before: Tally, context: Context, evidence: BatchEvidence | None) -> None:
        """Without `evidence`, a value that needs some is left out, and `undecided` is set."""
        self.leaves: dict[str, Leaf] = {}
        self.empties: set[Keys] = set()
        self.counts: dict[str, int] = {}  # the lengths of lists of None, whose samples count all the same
        self.nones: list[str] = []
        self.passed_over: list[str] = []  # the leaves that `keys=` could have named
        self.unopened: list[str] = []  # what was left out, with all that lies below it
        self.key_value_cache: str | None = None
        self.on_gpu: set[str] = set()
        self.lazy: set[str] = set()
        self.undecided = False
        self._rules = rules
        self._before = before
        self._context = context
        self._evidence = evidence
        self._squeezed: list[str] = []
        self._visited = 0

    def root(self, outputs: object) -> Tree:
        found = self._visit(self._value, outputs, (), self._before.schema.tree)
        return None if found is _OMITTED else found

    def evidence(self, index: np.ndarray | None) -> BatchEvidence:
        per_sample = (leaf for leaf in self.leaves.values() if leaf.type.scope == Scope.SAMPLE)
        sure = [leaf for leaf in per_sample if leaf.path not in self._squeezed]
        shapes = {(leaf.rows, *leaf.type.row_shape) for leaf in sure if leaf.type.row_shape is not None}
        return BatchEvidence(
            next((leaf.rows for leaf in sure), None) if index is None else len(index), shapes
        )

    def check_squeezed(self, index: np.ndarray | None) -> None:
        """Any array could be a row of a ragged field. It is one only in a batch known to be of one sample."""
        if self._squeezed and self.evidence(index).batch_size != 1:
            path = self._squeezed[0]
            expected = field_types.describe(self._before.schema.fields[path])
            fix = "If it is a squeezed batch of one, restore its batch axis with x[None]."
            raise schema.refusal(self._before.num_batches, path, expected, "one axis fewer", fix)

    def _visit(
        self, read: Callable[[T, Keys, Tree, Rule], _Node], value: T, keys: Keys, known: Tree
    ) -> _Node:
        rule = self._rules.at(keys or tree.BARE)
        self._visited += 1
        if self._visited > _MAX_NODES:
            raise schema.too_many_fields(self._before.num_batches)
        if keys and (rule.excluded or not (rule.selected or rule.leads_to_selected)):
            self._pass_over(rule, value)
            return _OMITTED
        try:
            if len(keys) > tree.MAX_DEPTH:
                raise structure.too_deep()
            if len(rule.path) > tree.MAX_PATH_CHARS:
                raise UnsuitableError(
                    f"a path of at most {tree.MAX_PATH_CHARS:,} characters", f"{len(rule.path):,}"
                )
            return read(value, keys, known, rule)
        except UnsuitableError as error:
            raise _refusal(self._before.num_batches, rule.path, error) from None

    def _value(self, value: object, keys: Keys, known: Tree, rule: Rule) -> _Node:
        if value is None:
            self.nones.append(rule.path)
            return None if rule.selected else _OMITTED
        if isinstance(value, np.ndarray) or is_tensor(value):
            if is_tensor(value) and value.is_nested:
                return self._items(value.unbind(), keys, known, rule)
            if value.shape == (0,):
                return self._shapeless(value, keys, known, rule)
            return self._field(value, keys, rule)
        if (members := _contents(value)) is not None:
            return self._mapping(self._value, members.items(), keys, known)
        if structure.is_packed(value):
            rule = replace(rule, field=replace(rule.field, batch_dim=0))
            return self._field(containers.unpacked(value), keys, rule)
        if isinstance(value, list | tuple):
            return self._sequence(value, keys, known, rule)
        if series.is_column(value) and series.is_blank(value):
            return self._items([], keys, known, rule)
        if isinstance(value, Rows):
            return self._rows(value, keys, known, rule)
        if not is_array(value) and structure.is_key_value_cache(value):
            self.key_value_cache = rule.path if rule.selected else self.key_value_cache
            self.unopened.append(rule.path)
            return _OMITTED
        return self._field(self._context.reader.adopted(value), keys, rule)

    def _shapeless(self, array: object, keys: Keys, known: Tree, rule: Rule) -> _Node:
        """`torch.Tensor([])` is no rows of any field, or the one empty row of a squeezed batch."""
        kind, field = self._before.schema.fields.get(rule.path), rule.field
        narrows = field.dtype in dtypes.INTEGERS
        if known in (None, ()) and not (field.topk or field.optional or field.batch_dim or narrows):
            return self._field(array, keys, rule)
        if kind and kind.scope == Scope.SAMPLE and kind.row_shape in (None, (0,)) and kind.row_ndim != 0:
            if not self._evidence:
                self.undecided = True
                return None
            if self._evidence.batch_size == 1:
                return self._field([array], keys, rule)
        return self._items([], keys, known, rule)

    def _sequence(self, entries: Sequence[object], keys: Keys, known: Tree, rule: Rule) -> _Node:
        rows = rule.field.rows
        if rows is None and known not in (None, ()):
            rows = not isinstance(known, tuple) and (isinstance(entries, list) or _could_be_rows(entries))
        elif rows is None and not structure.plainly_rows(entries) and entries:
            if not structure.needs_evidence(entries):
                rows = isinstance(entries, list) and rule.field.optional
            elif not self._evidence:
                self.undecided = True
                return None
            elif self._wanted_either_way(entries, keys, rule):
                rows = structure.are_rows(
                    entries, self._evidence.batch_size, rule.field.batch_dim, self._evidence.shapes
                )
        if rows is not False or not entries:
            return self._items(entries, keys, known, rule)
        return self._tuple(self._value, entries, keys, known)

    def _wanted_either_way(self, entries: Sequence[object], keys: Keys, rule: Rule) -> bool:
        """Whether `keys=` wants anything of a list. If not, there is no need to know what it is."""
        below = [key for entry in entries[:1] for key in structure.members(entry) or ()]
        paths = [(*keys, key) for key in below] + [(*keys, 0, key) for key in below]
        paths += [(*keys, at) for at in range(min(len(entries), tree.MAX_FIELDS))]
        return rule.selected or not keys or any(self._rules.at(path).selected for path in paths)

    def _rows(self, rows: Rows, keys: Keys, known: Tree, rule: Rule) -> _Node:
        if rows.mask is not None:
            return self._cut(Rows(rows.items, mask=arrays.on_host(rows.mask)), keys, known, rule)
        if rows.lengths is not None:
            return self._cut(Rows(rows.items, lengths=arrays.on_host(rows.lengths)), keys, known, rule)
        items = self._context.reader.adopted(rows.items)
        in_rows = arrays.is_lazy(items) and not (arrays.is_lazy_block(items) and items.ndim > 1)
        if in_rows or arrays.is_nested(items) or series.is_column(items) or structure.is_packed(items):
            return self._value(items, keys, known, rule)
        if (
            isinstance(items, str | bytes | Mapping)
            or not isinstance(items, Iterable)
            or not getattr(items, "ndim", 1)
        ):
            raise UnsuitableError(
                "Rows of a list with one item for each sample", f"Rows of a {type(items).__name__}"
            )
        if getattr(items, "ndim", 0) > 1 and is_array(items):
            return self._field(Rows(items), keys, rule)
        return self._items(items if isinstance(items, list | tuple) else list(items), keys, known, rule)

    def _cut(self, rows: Rows, keys: Keys, known: Tree, rule: Rule) -> _Node:
        """`Rows` with a mask or lengths, which cut every leaf below them."""
        items = rows.items
        if items is None or structure.is_key_value_cache(items):
            return self._value(items, keys, known, rule)
        if structure.is_packed(items):
            raise UnsuitableError("padded or flat data", "a PackedSequence", "Pass it without Rows")
        if (members := _contents(items)) is not None:
            inner = ((key, replace(rows, items=member)) for key, member in members.items())
            return self._mapping(self._cut, inner, keys, known)
        if rows.lengths is not None and (arrays.is_shapeless(items) or (type(items) is list and not items)):
            runs.check_lengths(rows.lengths, (0,))
            return self._items([items] * (len(rows.lengths) if rows.lengths.ndim else 0), keys, known, rule)
        if isinstance(items, tuple) and not isinstance(known, str) and not structure.is_one_array(rows):
            return self._tuple(self._cut, [replace(rows, items=entry) for entry in items], keys, known)
        return self._field(replace(rows, items=self._context.reader.adopted(items)), keys, rule)

    def _items(self, items: Sequence[object], keys: Keys, known: Tree, rule: Rule) -> _Node:
        """Visit an item for each sample. Items that are structure give a field for each of their leaves."""
        if not items:
            self.empties.add(keys)
            self.nones.append(rule.path)
            return () if rule.selected or not keys else _OMITTED
        first = next((item for item in items if item is not None), None)
        if first is None and rule.path not in self._before.schema.fields:
            if rule.selected:
                self.counts[rule.path] = len(items)
            return self._value(None, keys, known, rule)
        if structure.is_packed(first):
            raise UnsuitableError(
                "a row for each sample", "a PackedSequence for each", "Pass one for the batch"
            )
        if containers.contents(first) is not None:
            found = [{} if item is None else _contents(item) for item in items]
            mappings = [mapping for mapping in found if mapping is not None]
            if len(mappings) < len(found):
                raise UnsuitableError(
                    "items that are all mappings", "a mix", "Give every sample the same structure"
                )
            inner = dict.fromkeys(key for mapping in mappings for key in mapping.keys())  # noqa: SIM118
            by_key = ((key, [mapping.get(key, None) for mapping in mappings]) for key in inner)
            return self._mapping(self._items, by_key, keys, known)
        if isinstance(first, tuple) and not lists.all_numbers(lists.nesting([first])[1]):
            if any(not isinstance(item, tuple) or len(item) != len(first) for item in items):
                raise UnsuitableError(
                    f"tuples of {len(first)}", "other items", "Give every sample the same structure"
                )
            return self._tuple(self._items, list(zip(*items, strict=True)), keys, known)
        if first is None:
            return self._missing_rows(len(items), rule)
        return self._field(items, keys, rule)

    def _missing_rows(self, rows: int, rule: Rule) -> _Node:
        kind = self._before.schema.fields[rule.path]
        if not kind.optional:
            return None
        self.leaves[rule.path] = schema.missing(rule.path, kind, rows)
        return rule.path

    def _mapping(
        self, read: Callable[..., _Node], members: Iterable[tuple[object, object]], keys: Keys, known: Tree
    ) -> _Node:
        found: dict[Key, Tree] = {}
        omitted = False
        for given, value in members:
            key = given if type(given) is str else _key(given)
            node = self._visit(read, value, (*keys, key), tree.child(known, key))
            if node is _OMITTED:
                omitted = True
            else:
                found[key] = node
        if twins := [key for key in found if isinstance(key, int) and str(key) in found]:
            first, second = (*keys, twins[0]), (*keys, str(twins[0]))
            raise schema.path_clash(self._before.num_batches, tree.field_path(first), first, second)
        return _OMITTED if omitted and not found else found

    def _tuple(self, read: Callable[..., _Node], entries: Sequence[object], keys: Keys, known: Tree) -> _Node:
        nodes = [
            self._visit(read, value, (*keys, at), tree.child(known, at)) for at, value in enumerate(entries)
        ]
        if all(node is _OMITTED for node in nodes):
            return _OMITTED
        return tuple(None if node is _OMITTED else node for node in nodes)

    def _field(self, value: object, keys: Keys, rule: Rule) -> _Node:
        """A value that is one leaf, unless `topk` makes three of it."""
        if not rule.field.topk or rule.excluded:
            return self._leaf(value, keys, rule)
        home = keys or tree.BARE
        rules = [self._rules.part(rule, (*home, name)) for name in PARTS]
        known = (self._before.schema.settled(part.path) for part in rules[:2])
        parts = topk.parts(value, rule, *known) if any(part.selected for part in rules) else None
        if parts is None:
            return self._leaf(value, keys, rule)
        found: dict[Key, Tree] = {}
        for name, part, part_rule in zip(PARTS, parts, rules, strict=True):
            if (node := self._leaf(part, (*home, name), part_rule)) is not _OMITTED:
                found[name] = node
        return _OMITTED if not found else found if keys else {home[0]: found}

    def _leaf(self, value: object, keys: Keys, rule: Rule) -> _Node:
        if rule.excluded or not rule.selected:
            self.passed_over.append(rule.path)
            return _OMITTED
        number, keys = self._before.num_batches, keys or tree.BARE
        if rule.path in self.leaves:
            raise schema.path_clash(number, rule.path, self.leaves[rule.path].type.keys, keys)
        if len(self.leaves) == tree.MAX_FIELDS:
            raise schema.too_many_fields(number)
        maker = LeafMaker(keys, rule, self._before.schema.settled(rule.path), self._context)
        leaf = self.leaves[rule.path] = maker.leaf(value)
        _explain(leaf, number, rule.path)
        if maker.on_gpu:
            self.on_gpu.add(rule.path)
        if maker.lazy:
            self.lazy.add(rule.path)
        if maker.squeezed:
            self._squeezed.append(rule.path)
        return rule.path

    def _pass_over(self, rule: Rule, value: object) -> None:
        if not self._before.num_batches:
            self.unopened.append(rule.path)
            members = structure.members(value)
            inner = (
                members.keys() if members is not None else range(len(value) if type(value) is tuple else 0)
            )
            self.passed_over += [f"{rule.path}/{key}" for key in itertools.islice(inner, 20)] or [rule.path]


def _could_be_rows(entries: Sequence[object]) -> bool:
    return structure.plainly_rows(entries) or structure.needs_evidence(entries)


def _key(key: object) -> Key:
    if isinstance(key, str):
        return "".join(key)  # the plain text of an enum member or a NumPy string
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return int(key)
    raise UnsuitableError("keys that are strings or integers", f"the key {key!r:.100}", "Rename it")


def _contents(value: object) -> Mapping[object, object] | None:
    members = containers.contents(value)
    if members is None or type(value) is dict:
        return members
    return {**members, **extras} if (extras := containers.attachments(value, members)) else members


def _explain(leaf: Leaf, number: int, path: str) -> Leaf:
    """Have a leaf word the faults that show only while its data is converted."""

    def explained(items: Iterable[T]) -> Iterator[T]:
        with _refusing(number, path):
            yield from items

    if isinstance(leaf.pieces, Iterator):
        leaf.pieces = explained(leaf.pieces)
    if isinstance(leaf.shapes, Iterator):
        leaf.shapes = explained(leaf.shapes)
    if leaf.windows:
        leaf.windows = explained(_explain(window, number, path) for window in leaf.windows)
    if leaf.check:
        leaf.check = _refusing(number, path)(leaf.check)
    return leaf


@contextlib.contextmanager
def _refusing(number: int, path: str) -> Iterator[None]:
    try:
        yield
    except UnsuitableError as error:
        raise _refusal(number, path, error) from None


def _refusal(number: int, path: str, error: UnsuitableError) -> SchemaError:
    expected, got, *fix = error.args
    path = path if len(path) <= 200 else f"{path[:200]}..."
    advice = f"{fix[0] if fix else 'Convert it'}, or leave it out with exclude=[{path!r}]."
    return schema.refusal(number, path, expected, got, advice)
