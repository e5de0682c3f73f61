"""A batch, walked into leaves and checked against the schema."""

import difflib
from collections.abc import Collection, Mapping

import numpy as np

from spillcache._base import globs
from spillcache._base.checks import listed
from spillcache._base.errors import SchemaError, warn
from spillcache._batch.fast_path import FastPath
from spillcache._batch.leaves import Context, Reader
from spillcache._batch.options import Rules
from spillcache._batch.walk import Walk
from spillcache._store.format import tree
from spillcache._store.format.record import FieldType
from spillcache._store.format.tree import Tree
from spillcache._store.write import schema
from spillcache._store.write.schema import Batch, Tally


class Flattener:
    """Admits the batches of one writer."""

    def __init__(self, rules: Rules, reader: Reader, elsewhere: Mapping[str, FieldType]) -> None:
        """`elsewhere` has the types of the fields in the cache's other parts."""
        self._rules = rules
        self._warned = False
        self._context = Context(reader, {}, elsewhere)
        self._fast_path: FastPath | None = None

    def admit(
        self, outputs: object, index: np.ndarray | None, before: Tally
    ) -> tuple[Batch, Collection[str], Collection[str]]:
        """The batch to store, and the paths of its leaves that are on a GPU, and of those that are lazy."""
        if self._fast_path and (batch := self._fast_path.admit(outputs, index, before)):
            return batch, (), ()
        walk = Walk(self._rules, before, self._context, None)
        found = walk.root(outputs)
        if walk.undecided:  # seldom after the first batch, which settles what its lists are
            walk = Walk(self._rules, before, self._context, walk.evidence(index))
            found = walk.root(outputs)
        if not before.num_batches:
            self._check_first(walk, found)
        walk.check_squeezed(index)
        batch = schema.admit(before, found, list(walk.leaves.values()), walk.empties, walk.counts, index)
        self._fast_path = None if walk.on_gpu else FastPath.of(outputs, found, before, batch, self._rules)
        if walk.key_value_cache and not self._warned:
            self._warned = True
            warn(
                f"the model spends time and memory on a key-value cache, at {walk.key_value_cache!r}, which "
                f"is not stored. Call it with use_cache=False, or pass exclude=[{walk.key_value_cache!r}].",
                UserWarning,
            )
        return batch, walk.on_gpu, walk.lazy

    def _check_first(self, walk: Walk, found: Tree) -> None:
        """Refuse options that name nothing: a misspelt `exclude` would store what it was meant to hide."""
        rules = self._rules
        unsettled = [tree.field_path(keys) for keys in walk.empties]
        paths = [*walk.leaves, *walk.passed_over]
        for pattern in rules.keys or ():
            may_come = rules.at((pattern,)).field.optional or any(pattern.startswith(p) for p in unsettled)
            if not (may_come or any(globs.selects(pattern, path) for path in (*walk.leaves, *walk.nones))):
                raise _no_match("keys", pattern, paths, "")
        closed = tuple(f"{path}/" if path else "" for path in (*walk.nones, *walk.unopened, *unsettled))
        seen = [*paths, *walk.nones, *walk.unopened]
        named = [*(("exclude", path) for path in rules.exclude), *(("fields", path) for path in rules.fields)]
        for option, pattern in named:
            may_come = globs.is_glob(pattern) or rules.at(tuple(pattern.split("/"))).field.optional
            if not (may_come or pattern.startswith(closed) or any(globs.selects(pattern, p) for p in seen)):
                fix = f" If only some batches have it, write a glob, such as {pattern + '*'!r}."
                raise _no_match(option, pattern, [*paths, *walk.nones], fix)
        if not (walk.leaves or walk.empties or any(field.optional for field in rules.fields.values())):
            raise SchemaError(
                f"batch 0: expected something to store, got {found!r} once keys= and exclude= are applied. "
                "The first batch sets the fields, so skip a batch that has none."
            )


def _no_match(option: str, pattern: str, paths: list[str], fix: str) -> SchemaError:
    parents = (path[:at] for path in paths for at, letter in enumerate(path) if letter == "/")
    closest = difflib.get_close_matches(pattern, {*paths, *parents}, 1, 0.5)
    guess = f" Did you mean {closest[0]!r}?" if closest else ""
    return SchemaError(
        f"batch 0: expected {option}= entry {pattern!r} to match a field, got no match.{guess}{fix} "
        f"The paths in this batch are: {listed(paths, 100)}."
    )
