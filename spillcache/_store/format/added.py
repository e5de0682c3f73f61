"""The record of added fields: which commit they belong to, and which addition holds each.

An addition is what one call of `add_fields` wrote: a cache of one part, in a folder within the cache.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from spillcache._store.format import names, record_file
from spillcache._store.format.record import Commit, origin_of


class Mark(NamedTuple):
    """What tells a part's samples from those of any other commit. Reopening alone does not change it."""

    rank: int
    id: str
    num_batches: int
    generation: int  # of the writer of the last batch, and its token
    token: int

    def matches(self, other: "Mark") -> bool:
        # Release 0.1 drops the tokens of a part that it reopens.
        return self == other if self.token and other.token else self[:-1] == other[:-1]


class AddedRecord(NamedTuple):
    marks: tuple[Mark, ...]
    additions: dict[str, tuple[str, ...]]  # by the id of each, those of its fields' paths that still count

    @property
    def paths(self) -> list[str]:
        return [path for paths in self.additions.values() for path in paths]

    def belongs_to(self, commits: Iterable[Commit]) -> bool:
        marks = marks_of(commits)
        return len(marks) == len(self.marks) and all(map(Mark.matches, marks, self.marks))

    def without(self, paths: Iterable[str]) -> "AddedRecord":
        gone = set(paths)
        left = {key: tuple(p for p in held if p not in gone) for key, held in self.additions.items()}
        return self._replace(additions={key: held for key, held in left.items() if held})


def marks_of(commits: Iterable[Commit]) -> tuple[Mark, ...]:
    marks = []
    for commit in commits:
        if commit.batches and commit.num_batches:
            last = origin_of(commit.batches.origins, commit.num_batches - 1)
            marks.append(Mark(commit.rank, commit.id, commit.num_batches, last.generation, last.token))
    return tuple(marks)


def pack(record: AddedRecord) -> bytes:
    parts = [
        {"rank": rank, "id": id, "num_batches": batches, "epoch": generation, "token": f"{token:016x}"}
        for rank, id, batches, generation, token in record.marks
    ]
    additions = [{"id": id, "fields": paths} for id, paths in record.additions.items()]
    return record_file.seal({"parts": parts, "additions": additions})


def parse(data: bytes) -> AddedRecord:
    return record_file.unseal(data, _record)


def _record(body: dict[str, Any]) -> AddedRecord:
    marks = tuple(
        Mark(part["rank"], part["id"], part["num_batches"], part["epoch"], int(part["token"], 16))
        for part in body["parts"]
    )
    record = AddedRecord(marks, {entry["id"]: tuple(entry["fields"]) for entry in body["additions"]})
    if not all(re.fullmatch("[0-9a-f]{32}", key) for key in record.additions):
        raise ValueError("an id is not 32 hexadecimal digits")
    paths = record.paths
    if len({path for path in paths if type(path) is str}) != len(paths) or len(paths) > names.MAX_FIELDS:
        raise ValueError("the fields are not a short list of different paths")
    if any(path.count("/") >= names.MAX_DEPTH for path in paths):
        raise ValueError("a path is too deep")
    return record
