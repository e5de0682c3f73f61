"""The ledger: what holds for a whole cache, and not for one part.

It is a series of numbered files, of which the last counts. Each is created once and never replaced, so
writers that share only a folder or a bucket can change it in turn, with no lock.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spillcache._base.index import KINDS
from spillcache._store.format import record_file, tree
from spillcache._store.format.parsing import among, count, expect, identifier, seal, typed, unseal
from spillcache._store.format.record import FieldType, Mark
from spillcache._store.format.tree import Tree

NO_INDEX = "none"


class Tranche(NamedTuple):
    """The next `size` names of a part, as a stretch of the table of names."""

    part: str | None  # `None` if they were lost
    size: int


class Listing(NamedTuple):
    """A list of the whole data set's names."""

    id: str  # of the part that holds it
    digest: str
    table_size: int  # once its new names were in the table


class Addition(NamedTuple):
    paths: tuple[str, ...]  # of its fields that count: none while it is being written
    basis: tuple[Mark, ...] = ()  # for one of format 1, whose own record does not say


class Finish(NamedTuple):
    """What the cache held when it was declared finished."""

    num_samples: int
    expected_samples: int | None
    unranked_samples: int  # those that writers with no rank had stored


@dataclass(frozen=True)
class Ledger:
    number: int = 0  # of its file; 0 if there is none
    id: str | None = None
    fingerprint: Any = None
    index: str | None = None  # its kind, or `NO_INDEX`, once a batch or a list has settled that
    tree: Tree = None
    fields: dict[str, FieldType] = field(default_factory=dict)
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)
    table: tuple[Tranche, ...] = ()
    lists: tuple[Listing, ...] = ()  # the newest last
    additions: dict[str, Addition] = field(default_factory=dict)  # by id
    finish: Finish | None = None

    @property
    def table_size(self) -> int:
        return sum(block.size for block in self.table)

    @property
    def added_paths(self) -> list[str]:
        return [path for addition in self.additions.values() for path in addition.paths]

    def without(self, paths: set[str]) -> "Ledger":
        """Without these added fields, and without the additions that had no others."""
        kept = {
            key: addition._replace(paths=left)
            for key, addition in self.additions.items()
            if (left := tuple(path for path in addition.paths if path not in paths)) or not addition.paths
        }
        return dataclasses.replace(self, additions=kept)


def pack(ledger: Ledger) -> bytes:
    additions = [
        {"id": key, "fields": paths, "basis": list(map(record_file.mark_json, basis))}
        for key, (paths, basis) in ledger.additions.items()
    ]
    return seal(
        {
            "number": ledger.number,
            "id": ledger.id,
            "fingerprint": ledger.fingerprint,
            "index": ledger.index,
            "tree": tree.to_json(ledger.tree),
            "fields": list(map(record_file.type_json, ledger.fields.values())),
            "facts": ledger.facts,
            "table": ledger.table,
            "lists": ledger.lists,
            "additions": additions,
            "finish": ledger.finish,
        }
    )


def parse(data: bytes) -> Ledger:
    return unseal(data, _ledger)


def parse_added(data: bytes) -> Ledger:
    """Format 1 had no ledger, but a record of its added fields."""
    return unseal(data, lambda body: Ledger(additions=_additions(body, body["parts"])))


def _ledger(body: dict[str, Any]) -> Ledger:
    kinds = [record_file.field_type(kind, ()) for kind in typed(body, "fields", list)]
    facts, finish = typed(body, "facts", dict), body["finish"]
    expect(all(type(value) is dict for value in facts.values()), "facts are not objects")
    return Ledger(
        number=count(body["number"], "number", 1),
        id=identifier(body["id"]),
        fingerprint=body["fingerprint"],
        index=None if body["index"] is None else among(body["index"], (NO_INDEX, *KINDS)),
        tree=tree.from_json(body["tree"]),
        fields={tree.field_path(kind.keys): kind for kind in kinds},
        facts=facts,
        table=tuple(Tranche(key and identifier(key), count(size, "a size")) for key, size in body["table"]),
        lists=tuple(Listing(identifier(a), identifier(b), count(n, "a size")) for a, b, n in body["lists"]),
        additions=_additions(body, None),
        finish=finish and _finish(*finish),
    )


def _finish(samples: object, expected: object, unranked: object) -> Finish:
    limit = None if expected is None else count(expected, "expected_samples")
    return Finish(count(samples, "a count"), limit, count(unranked, "a count"))


def _additions(body: dict[str, Any], basis: list[Any] | None) -> dict[str, Addition]:
    found = {
        identifier(entry["id"]): Addition(
            tuple(typed(entry, "fields", list)),
            tuple(map(record_file.mark, entry["basis"] if basis is None else basis)),
        )
        for entry in body["additions"]
    }
    paths = [path for addition in found.values() for path in addition.paths]
    distinct = len({path for path in paths if type(path) is str}) == len(paths)
    expect(distinct and len(paths) <= tree.MAX_FIELDS, "the fields are not a short list of different paths")
    expect(all(path.count("/") < tree.MAX_DEPTH for path in paths), "a path is too deep")
    return found
