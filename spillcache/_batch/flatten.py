"""A batch, walked into leaves and checked against the schema."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from spillcache._base import globs
from spillcache._base.checks import listed
from spillcache._base.errors import SchemaError
from spillcache._batch.fast_path import FastPath
from spillcache._batch.leaves import Context, Stream
from spillcache._batch.options import Rules
from spillcache._batch.walk import Attachments, Walk
from spillcache._store.format import names
from spillcache._store.format.names import Keys
from spillcache._store.format.tree import Tree
from spillcache._store.write import schema
from spillcache._store.write.schema import Batch, Tally


class Flattener:
    def __init__(self, rules: Rules, stream: Callable[[Any], Stream]) -> None:
        self._rules = rules
        self._warned = False
        self._unfit: set[Keys] = set()
        self._context = Context(stream, {})
        self._fast_path: FastPath | None = None

    def admit(
        self, outputs: Any, index: np.ndarray | None, before: Tally
    ) -> tuple[Batch, Collection[str], Collection[str]]:
        """The batch to store, and the paths of its leaves that are on a GPU, and of those that are lazy."""
        if self._fast_path and (batch := self._fast_path.admit(outputs, index, before)):
            return batch, (), ()
        attachments = Attachments(self._unfit, set())
        try:
            walk, batch = self._walk(outputs, index, before, attachments)
        except SchemaError as error:
            if not attachments.new:
                raise
            # An attribute may be a setting and no output, so it is no reason to refuse the rest.
            unfit = self._unfit | attachments.new
            walk, batch = self._walk(outputs, index, before, Attachments(unfit, set()))
            self._unfit = unfit
            paths = sorted(map(names.field_path, attachments.new))
            warnings.warn(
                f"what a container carries beside its members, at {listed(paths)}, is not stored: {error}",
                stacklevel=3,
            )
        if walk.key_value_cache and not self._warned:
            self._warned = True
            warnings.warn(
                f"the key-value cache at {walk.key_value_cache!r} is not stored. To silence this, call the "
                f"model with use_cache=False, or pass exclude=[{walk.key_value_cache!r}].",
                stacklevel=3,
            )
        return batch, walk.on_gpu, walk.lazy

    def _walk(
        self, outputs: Any, index: np.ndarray | None, before: Tally, attachments: Attachments
    ) -> tuple[Walk, Batch]:
        walk = Walk(self._rules, before, self._context, attachments, None)
        found = walk.root(outputs)
        if walk.undecided:  # seldom after the first batch, which settles what its lists are
            walk = Walk(self._rules, before, self._context, attachments, walk.evidence(index))
            found = walk.root(outputs)
        if not before.num_batches:
            self._check_first(walk, found)
        walk.check_squeezed(index)
        batch = schema.admit(before, found, list(walk.leaves.values()), walk.empties, walk.counts, index)
        self._fast_path = None if walk.on_gpu else FastPath.of(outputs, found, before, batch, self._rules)
        return walk, batch

    def _check_first(self, walk: Walk, found: Tree) -> None:
        rules = self._rules
        unsettled = [names.field_path(keys) for keys in walk.empties]
        for pattern in rules.keys or ():
            may_come = rules.at((pattern,)).field.optional or any(pattern.startswith(p) for p in unsettled)
            if not (may_come or any(globs.selects(pattern, path) for path in (*walk.leaves, *walk.nones))):
                raise SchemaError(
                    f"batch 0: expected keys= entry {pattern!r} to match a field, got no match. "
                    f"The paths in this batch are: {listed([*walk.leaves, *walk.passed_over], 100)}."
                )
        seen = [*walk.leaves, *walk.nones, *walk.passed_over]
        for path, field in rules.fields.items():
            matched = any(globs.selects(path, other) or path.startswith(f"{other}/") for other in seen)
            if not (matched or field.optional or globs.is_glob(path)):
                warnings.warn(
                    f"fields[{path!r}] matches nothing. The paths in batch 0 are: {listed(seen)}.",
                    stacklevel=5,
                )
        if not (walk.leaves or walk.empties or any(field.optional for field in rules.fields.values())):
            raise SchemaError(
                f"batch 0: expected something to store, got {found!r} once keys= and exclude= are applied. "
                "The first batch sets the fields, so skip a batch that has none."
            )
