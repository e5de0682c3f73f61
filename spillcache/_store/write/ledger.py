"""Changing the ledger, and through it agreeing with writers that this one never meets."""

import contextlib
import dataclasses
import errno
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from spillcache._base.errors import CorruptCacheError, SchemaError, problem_of
from spillcache._base.index import POSITIONS
from spillcache._store.files.store import LostError, Store
from spillcache._store.format import field_types, filenames, ledger, tree
from spillcache._store.format.ledger import NO_INDEX, Ledger, Tranche
from spillcache._store.format.record import Commit, FieldType, Scope
from spillcache._store.format.tree import Tree
from spillcache._store.read import catalog
from spillcache._store.write.schema import Tally


class Clerk:
    """Keeps the newest ledger that it has seen, and changes it in turn with others."""

    def __init__(
        self, store: Store, found: Ledger, commits: Sequence[Commit], *, alone: bool = False
    ) -> None:
        """A writer that is `alone` has no one to tell, and starts no ledger just to agree with itself."""
        self.store, self._alone = store, alone
        self._stored = self.ledger = found
        for commit in commits:  # a part from a writer that was alone says for itself what it has
            self.ledger = _with_part(self.ledger, commit, store.root)

    def change(self, edit: Callable[[Ledger], Ledger]) -> Ledger:
        """Publish `edit` of the newest ledger. It may be called several times, and may raise."""
        if edit(self.ledger) != self._stored:
            self.refresh()  # or the next number might be free because this is another cache by now
        while (new := edit(self.ledger)) != self._stored:
            new = dataclasses.replace(new, number=new.number + 1, id=new.id or os.urandom(16).hex())
            if _publish(self.store, new):
                self._stored = self.ledger = new
                break
            self.refresh()
        return self.ledger

    def refresh(self) -> None:
        found = catalog.read_ledger(self.store)
        if self._stored.id not in (None, found.id):
            raise LostError(errno.ESTALE, "the cache was removed or replaced")
        if found.number > self._stored.number:
            self._stored = self.ledger = found

    def agree(self, name: str, facts: dict[str, Any]) -> dict[str, Any]:
        """The facts that the first writer to get here gave under this name."""
        return self._settle(lambda now: dataclasses.replace(now, facts={name: facts} | now.facts)).facts[name]

    def agree_on(self, commit: Commit, index: str, tally: Tally, *, publish: bool) -> None:
        """Refuse a fingerprint, an index or fields that are not those of the other parts."""

        def edit(now: Ledger) -> Ledger:
            now, schema = with_run(now, commit, index, self.store.root), tally.schema
            return (
                _with_fields(now, schema.tree, schema.fields, self.store.root) if tally.num_samples else now
            )

        edit(self.ledger)
        if publish:
            self._settle(edit)

    def _settle(self, edit: Callable[[Ledger], Ledger]) -> Ledger:
        if self._alone and not self.ledger.number:
            self.ledger = edit(self.ledger)
            return self.ledger
        return self.change(edit)


def mended(store: Store) -> tuple[Ledger, str | None]:
    """The ledger. If that is damaged, the last that can be read takes its place, and the problem is given."""
    try:
        return catalog.read_ledger(store), None
    except CorruptCacheError as error:
        if isinstance(error, catalog.UnknownFormatError):
            raise
        problem = problem_of(error)
    numbers, found = sorted(catalog.ledger_numbers(store)), Ledger()
    for number in reversed(numbers):
        with contextlib.suppress(FileNotFoundError, CorruptCacheError):
            found = catalog.read_entry(store, number)
            break
    _publish(store, dataclasses.replace(found, number=max(numbers, default=0) + 1, id=os.urandom(16).hex()))
    return catalog.read_ledger(store), problem


def _publish(store: Store, new: Ledger) -> bool:
    """Returns whether it was first with that number."""
    name = filenames.entry(new.number)
    if not store.swap(filenames.spare_working(), name, None, ledger.pack(new)):
        return False
    with contextlib.suppress(OSError):  # the change stands, and only its loss would go unnoticed
        store.swap(filenames.spare_working(), name.removesuffix(".json"), None, b"")
    return True


def with_names_placed(now: Ledger, commits: Sequence[Commit]) -> Ledger:
    """With a lasting position for each name that these parts brought."""
    unplaced = {commit.id: commit.num_names for commit in commits}
    for key, size in now.table:
        unplaced[key or ""] = unplaced.get(key or "", 0) - size
    blocks = (Tranche(key, size) for key, size in unplaced.items() if size > 0)
    return dataclasses.replace(now, table=(*now.table, *blocks))


def with_run(now: Ledger, commit: Commit, index: str | None, where: str) -> Ledger:
    """With a writer's fingerprint and kind of index, which must be those of any other."""
    if now.fingerprint is not None:
        catalog.require_fingerprint(now.fingerprint, commit.fingerprint, where)
    if index and now.index not in (None, index):
        had, got = (_INDEX[kind] for kind in (now.index, index))
        raise SchemaError(
            f"expected {had}, as the other parts of {where} have, got {got}. Pass the same index=."
        )
    return dataclasses.replace(now, fingerprint=commit.fingerprint, index=index or now.index)


_INDEX: dict[str | None, str] = {
    NO_INDEX: "no index",
    "positions": "an index of positions",
    "strings": "an index of strings",
    "integers": "an index of integer names",
}


def _with_part(now: Ledger, commit: Commit, where: str) -> Ledger:
    index = commit.named or (POSITIONS if commit.indexed else NO_INDEX if commit.num_batches else None)
    fingerprint = commit.fingerprint if now.fingerprint is None and not commit.is_blank else now.fingerprint
    now = dataclasses.replace(now, fingerprint=fingerprint, index=now.index or index)
    fields = {tree.field_path(field.type.keys): field.type for field in commit.fields}
    return _with_fields(now, commit.tree, fields, where) if commit.num_samples else now


def _with_fields(now: Ledger, structure: Tree, fields: Mapping[str, FieldType], where: str) -> Ledger:
    joined = {}
    for path in now.fields | dict(fields):
        theirs, ours = now.fields.get(path), fields.get(path)
        both = [kind for kind in (theirs, ours) if kind]
        absent = now.fields and len(both) == 1 and not (both[0].optional or both[0].scope == Scope.OWN)
        if absent or not field_types.compatible(both[0], both[-1]):
            had, got = (field_types.describe(kind) if kind else "no such field" for kind in (theirs, ours))
            raise _disagreement(path, had, got, where)
        # Shapes may differ from part to part, and would only make the ledger change often.
        joined[path] = dataclasses.replace(field_types.join(both[0], both[-1]), row_shape=None, stacked=False)
    try:
        return dataclasses.replace(now, tree=tree.union(now.tree, structure), fields=joined)
    except tree.MismatchError as error:
        raise _disagreement(
            tree.field_path(error.args[0] or tree.BARE), "one structure", "another", where
        ) from None


def _disagreement(path: str, had: str, got: str, where: str) -> SchemaError:
    return SchemaError(
        f"field {path!r}: expected {had}, as the other parts of {where} have, got {got}. Give every writer "
        "the same fields, dtypes and numbers of axes, or start again after spillcache.remove(path)."
    )
