"""`Table`: what a view shows, as a source for each field."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from spillcache._base import checks, dtypes, globs
from spillcache._base.budget import Budget
from spillcache._base.index import Index
from spillcache._base.selections import Selection
from spillcache._lazy import operations
from spillcache._lazy.graph.alignment import Origin
from spillcache._lazy.graph.locality import Locality
from spillcache._lazy.graph.source import Source, pickled
from spillcache._lazy.passes import epochs
from spillcache._store.format import topk, tree
from spillcache._store.format.record import FieldType, Scope
from spillcache._store.format.tree import Tree
from spillcache._store.read.snapshot import Subset
from spillcache._view.fields.dense import DenseSource, DenseTopK
from spillcache._view.fields.ragged import RaggedSource, RaggedTopK
from spillcache._view.fields.stored import FieldSource, locality_of
from spillcache._view.fields.text import TextSource


class Given(NamedTuple):
    """A field that is not read straight from the subset."""

    source: Source
    type: FieldType


@dataclass(frozen=True, eq=False)
class OwnSamples:
    """The samples of a table that no longer has those of its subset."""

    count: int
    index: Index | None


class Table:
    """The fields of `tree`. Each is among the `given`, or else stored in `subset`.

    A table never changes. `samples` are set if they are no longer the subset's, as after `explode`: then
    every field is given, and the subset only says which cache they came from.
    """

    def __init__(
        self,
        subset: Subset,
        shown: Tree = None,
        given: Mapping[str, Given] | None = None,
        samples: OwnSamples | None = None,
    ) -> None:
        self.subset, self.given, self._samples = subset, given or {}, samples
        self.tree = subset.tree if shown is None else shown
        self.plain = shown is None  # it shows just what the subset has
        self.types = {
            path: self.given[path].type if path in self.given else topk.as_read(subset.fields[path].type)
            for _, path in tree.leaves(self.tree)
        }
        self.per_sample = {path: kind for path, kind in self.types.items() if kind.scope == Scope.SAMPLE}
        self.sample_tree = tree.prune(self.tree, self.per_sample)
        self._sources = {path: each.source for path, each in self.given.items()}

    def __reduce__(self) -> tuple[object, ...]:
        sources, shown = (each.source for each in self.given.values()), None if self.plain else self.tree
        return pickled(sources, Table, self.subset, shown, self.given, self._samples)

    @property
    def num_samples(self) -> int:
        return self._samples.count if self._samples else self.subset.num_samples

    @property
    def index(self) -> Index | None:
        return self._samples.index if self._samples else self.subset.order.index

    @property
    def moved(self) -> bool:
        """Whether the table's samples are other than the subset's."""
        return self._samples is not None

    @property
    def origin(self) -> Origin | None:
        return None if self.index is None else Origin(self.subset.snapshot.root, self.index)

    @property
    def locality(self) -> Locality:
        """The locality that a shuffle of the samples follows, also for fields that are not stored."""
        if self.moved:
            return epochs.shared_locality([each.source for each in self.given.values()])
        return locality_of(self.subset)

    @property
    def budget(self) -> Budget:
        return self.subset.snapshot.context.budget

    @property
    def has_batches(self) -> bool:
        """Whether the table has only stored fields, whose samples still lie in their batches."""
        return not self.given and not self._samples and self.subset.has_batches

    def source(self, path: str) -> Source:
        if path not in self._sources:
            if path not in self.types:
                raise KeyError(f"there is no field {path!r}. The fields are: {checks.listed(self.types)}.")
            self._sources[path] = field_source(self.subset, path)
        return self._sources[path]

    def matching(self, keys: object, *, per_sample: bool = True) -> list[str]:
        """The paths that these paths or glob patterns select, or all for `None`."""
        paths = self.per_sample if per_sample else self.types
        if keys is None:
            return list(paths)
        chosen = set()
        below = collections.defaultdict(list)
        for path in paths:
            for parent in itertools.accumulate(path.split("/"), lambda a, b: f"{a}/{b}"):
                below[parent].append(path)
        for pattern in globs.patterns("keys", keys):
            is_glob = globs.is_glob(pattern)
            found = [path for path in paths if globs.selects(pattern, path)] if is_glob else below[pattern]
            if not found:
                kind = "per-sample field" if per_sample else "field"
                raise KeyError(f"{pattern!r} matches no {kind}. Those are: {checks.listed(paths)}.")
            chosen.update(found)
        return [path for path in paths if path in chosen]

    def select(self, paths: Iterable[str]) -> "Table":
        kept = set(paths)
        given = {path: each for path, each in self.given.items() if path in kept}
        return Table(self.subset, tree.prune(self.tree, kept, nones=False) or {}, given, self._samples)

    def take(self, rows: Selection) -> "Table":
        """The per-sample fields, at these positions."""
        given = {path: Given(operations.rows_taken(s, rows), kind) for path, (s, kind) in self.given.items()}
        if not self._samples:
            return Table(self.subset.take(rows), None if self.plain else self.sample_tree or {}, given)
        index = None if self.index is None else self.index.take(rows)
        return Table(self.subset, self.tree, given, OwnSamples(len(rows), index))

    def with_fields(self, fields: Iterable[Given]) -> "Table":
        """A table with these fields added at their keys, in place of whatever is there."""
        new = {tree.field_path(each.type.keys): each for each in fields}
        shown = tree.grafted(self.tree, *(each.type.keys for each in new.values()))
        paths = {path for _, path in tree.leaves(shown)}
        given = {path: each for path, each in {**self.given, **new}.items() if path in paths}
        return Table(self.subset, shown or {}, given, self._samples)


def field_source(subset: Subset, path: str, *, as_written: bool = False) -> FieldSource:
    field = subset.fields[path]
    if field.dtype_name in dtypes.TEXT:
        return TextSource(subset, path, as_written)
    if field.row_shape is None:
        return (RaggedTopK if field.type.packed_topk else RaggedSource)(subset, path, as_written)
    return (DenseTopK if field.type.packed_topk else DenseSource)(subset, path, as_written)
