"""What a caller can say about a batch: `Field`, `Rows`, and which paths to keep."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from spillcache._base import checks, dtypes
from spillcache._base.globs import matches, may_match_below, patterns
from spillcache._store.format import codec, tree
from spillcache._store.format.tree import Key, Keys

_CASTS = ("float16", "bfloat16", "float32", *dtypes.INTEGERS)


@dataclass(frozen=True, kw_only=True)
class Field:
    """How to store the fields at a path.

        SpillCache(path, fields={"logits": Field(dtype="bfloat16"), "nodes": Field(per_sample=False)})

    Args:
        dtype: Round floats to "float16", "bfloat16" or "float32", before they leave their device.
            An integer dtype narrows the integers at an exact path, which read back in their own dtype.
            A value that does not fit is refused.
        topk: Keep only this many of the largest along the last axis. The field becomes `values`, `indices`
            and `logsumexp`, which are worked out on its device.
        batch_dim: The axis that counts samples. It is stored, and read back, as the first.
        per_sample: False if the row count is the field's own. It is then never reordered.
        rows: Whether a list or tuple at this path has one entry per sample, or is structure.
        optional: Whether it may be missing or `None`. It then reads as a `RaggedArray`.
        chunks: The chunk shape, rows first.
        compression: "fast", "small" or "none", in place of the cache's.
    """

    dtype: Any = None
    topk: int | None = None
    batch_dim: int = 0
    per_sample: bool = True
    rows: bool | None = None
    optional: bool = False
    chunks: Sequence[int] | None = None
    compression: str | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(
                self, "dtype", checks.one_of("Field's dtype", dtypes.name_of(self.dtype), _CASTS)
            )
            dtypes.in_numpy(self.dtype)  # it may import, which Ctrl-C in an append must not cut short
        if self.topk is not None:
            object.__setattr__(self, "topk", checks.integer("Field's topk", self.topk, least=1))
            if self.dtype in dtypes.INTEGERS:
                raise ValueError(f"with topk, Field's dtype is that of the float values, got {self.dtype!r}")
        checks.integer("Field's batch_dim", self.batch_dim, least=0)
        for name in ("per_sample", "optional", *(() if self.rows is None else ("rows",))):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"Field's {name} must be True or False, got {getattr(self, name)!r}")
        if self.chunks is not None:
            if not isinstance(self.chunks, tuple | list) or not self.chunks:
                raise TypeError(f"Field's chunks must be a shape, such as (256, 768), got {self.chunks!r}")
            extents = tuple(checks.integer("each of Field's chunks", n, least=1) for n in self.chunks)
            object.__setattr__(self, "chunks", extents)
        if self.compression is not None:
            checks.one_of("Field's compression", self.compression, codec.COMPRESSIONS)


_PLAIN = Field()


@dataclass(frozen=True, eq=False)
class Rows:
    """Marks data as one row per sample, where each row may have a shape of its own.

        Rows(detections)                     # a list of tensors, or of dicts of them
        Rows(hidden, mask=attention_mask)    # a padded batch, without its padding
        Rows(nodes, lengths=nodes_per_graph) # consecutive runs of a flat tensor
        Rows(sequences, lengths=4)           # four for each sample

    With `mask` or `lengths`, the data may be a mapping or tuple, whose leaves are all cut alike.
    `mask` and `lengths` are read on the host, so `append` waits for the GPU if they are on it.
    """

    items: Any
    _: KW_ONLY
    mask: Any = None
    lengths: Any = None

    def __post_init__(self) -> None:
        if self.mask is not None and self.lengths is not None:
            raise ValueError("Rows takes mask= or lengths=, and got both")
        if isinstance(self.items, Iterator):  # a batch may be walked twice
            object.__setattr__(self, "items", list(self.items))


@dataclass(frozen=True)
class Rule:
    """What the options say of one path."""

    path: str
    field: Field
    named: bool  # `fields` has this very path
    excluded: bool
    selected: bool
    leads_to_selected: bool
    topk_part: Key | None = None  # "values", "indices" or "logsumexp", if `topk` made this field


class Rules:
    """A writer's `keys`, `exclude` and `fields`, which give each path its `Rule`."""

    def __init__(self, keys: object, exclude: object, fields: object) -> None:
        self.keys = None if keys is None else patterns("keys", keys)
        self.exclude = patterns("exclude", () if exclude is None else exclude)
        if self.keys == []:
            raise ValueError("keys must name at least one field, got none. Pass None to keep them all.")
        if fields is not None and not isinstance(fields, Mapping):
            raise TypeError(f"fields must be a dict of path: Field(...), got {fields!r}")
        self.fields = dict(zip(patterns("fields", fields or {}), (fields or {}).values(), strict=True))
        for path, field in self.fields.items():
            if not isinstance(field, Field):
                raise TypeError(f"fields[{path!r}] must be a spillcache.Field(...), got {field!r}")
        self._known: dict[Keys, Rule] = {}

    def at(self, keys: Keys) -> Rule:
        rule = self._known.get(keys)
        if rule is None:
            if len(self._known) > 4 * tree.MAX_FIELDS:  # keys that are left out may differ in every batch
                self._known.clear()
            rule = self._known[keys] = self._rule(keys)
        return rule

    def part(self, whole: Rule, keys: Keys) -> Rule:
        """The rule of a field that `topk` makes of another. It has the samples first already."""
        rule = self.at(keys)
        field = rule.field if rule.named else whole.field
        dtype = field.dtype if rule.named or keys[-1] == "values" else None
        optional = field.optional or whole.field.optional
        k = whole.field.topk if keys[-1] == "values" else None
        field = replace(
            field, dtype=dtype, topk=k, batch_dim=0, per_sample=whole.field.per_sample, optional=optional
        )
        return replace(rule, field=field, topk_part=keys[-1])

    def _rule(self, keys: Keys) -> Rule:
        parent = self.at(keys[:-1]) if len(keys) > 1 else None
        path = f"{parent.path}/{keys[-1]}" if parent else tree.field_path(keys)
        inherited = parent.field if parent else _PLAIN
        if inherited.rows is not None:
            inherited = replace(inherited, rows=None)
        # An exact path wins over a glob that matches it, for its children too.
        named = [above for above in self.fields if path.startswith(f"{above}/")]
        globbed = (
            field
            for pattern, field in self.fields.items()
            if matches(pattern, path) and not any(matches(pattern, above) for above in named)
        )
        keep = self.keys is None or any(matches(pattern, path) for pattern in self.keys)
        return Rule(
            path,
            self.fields.get(path) or next(globbed, inherited),
            named=path in self.fields,
            excluded=any(matches(pattern, path) for pattern in self.exclude),
            selected=keep or bool(parent and parent.selected),
            leads_to_selected=any(may_match_below(pattern, path) for pattern in self.keys or ()),
        )
