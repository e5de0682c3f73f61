"""Where everything is kept. Every path is derived here from keys and numbers; none is read from a cache."""

import functools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import google_crc32c

from spillcache._store.format.tree import Keys

METADATA = "zarr.json"
HIDDEN = "_spillcache"
# An empty array, because stock zarr warns of foreign files anywhere but in an array's directory.
STATE = f"{HIDDEN}/state"
LEDGER = f"{STATE}/ledger"
DELETED = f"{STATE}/deleted-"  # begins the name of a directory that NFS would not let go of yet
ADDED = f"{STATE}/added.json"  # of format 1
UPLOADING = f"{STATE}/uploading"  # of format 1: an upload that has not finished
SHARD = re.compile(r"c\.(\d+)(?:\.0)*")
# A part's slot is its rank, with a number if it goes on from another part of that rank, or else its id.
_ID = "[0-9a-f]{32}"
_SLOT = rf"({_ID}|(?:0|[1-9]\d{{0,6}})(?:\.[1-9]\d{{0,9}})?)"


class Series(NamedTuple):
    """Files or folders in one directory, whose names differ in a key."""

    directory: str
    pattern: str  # its group is the key

    def keys(self, entries: Iterable[str]) -> list[str]:
        return [match[1] for match in map(re.compile(self.pattern).fullmatch, entries) if match]


VERSIONS = Series(LEDGER, r"([1-9]\d{0,17})(?:\.json)?")
ADDITIONS = Series(HIDDEN, f"added-({_ID})")
LISTS = Series(HIDDEN, f"list-({_ID})")
PARTS = Series(HIDDEN, f"(?:rank|part)-{_SLOT}")
RECORDS = Series(STATE, rf"commit-{_SLOT}\.json")
RETIRED = Series(STATE, f"work-{_SLOT}-retired")
RANK_LOCKS = Series(STATE, r"lock-(\d{1,7})")

_MAX_NAME_NBYTES = 100
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\%:*?"<>|~\ud800-\udfff]|^_(?=_)|[. ]\Z')


def record(slot: str) -> str:
    return f"{STATE}/commit-{slot}.json"


def lock(slot: str) -> str:
    """The parts of one rank have one lock."""
    return f"{STATE}/lock-{slot.partition('.')[0]}"


def working(slot: str, label: str = "") -> str:
    """A file that is still being written. With no label, the prefix of all of a part's."""
    return f"{STATE}/work-{slot}-{label}"


def spare_working() -> str:
    """A working file of no part."""
    return f"{STATE}/work-spare-{os.urandom(8).hex()}"


def retired(slot: str) -> str:
    """What a record is renamed to while its part is being deleted. A rename needs no free space."""
    return working(slot, "retired")


def entry(number: int) -> str:
    """A version of the ledger. An empty file without the suffix stands beside it, so that its loss shows."""
    return f"{LEDGER}/{number}.json"


def addition(key: str) -> str:
    return f"{HIDDEN}/added-{key}"


def listing(key: str) -> str:
    return f"{HIDDEN}/list-{key}"


def part_prefix(slot: str, at_root: bool) -> str:
    return "" if at_root else f"{HIDDEN}/{'part' if len(slot) == 32 else 'rank'}-{slot}/"


def shard(number: int, row_ndim: int) -> str:
    return f"c.{number}" + ".0" * row_ndim


def field_directories(fields: Iterable[Keys]) -> tuple[str, ...]:
    """Each field's directory within its part. Adding a field never moves an earlier one."""
    return _directories(tuple(fields))


@functools.lru_cache(4)  # the parts of a cache mostly have the same fields
def _directories(fields: tuple[Keys, ...]) -> tuple[str, ...]:
    given: dict[tuple[str, str], str] = {}
    alike: Counter[str] = Counter()
    directories = []
    for keys in fields:
        parent = ""
        for key in map(str, keys):
            if (parent, key) not in given:
                name = _escape(key)
                # Names that a case-blind or accent-folding file system would merge are numbered.
                folded = parent + unicodedata.normalize("NFKC", name).casefold()
                alike[folded] += 1
                given[parent, key] = name if alike[folded] == 1 else f"{name}~{alike[folded]}"
            parent += given[parent, key] + "/"
        directories.append(parent[:-1])
    return tuple(directories)


def _escape(key: str) -> str:
    name = _UNSAFE.sub(lambda match: _percent(match[0]), key) or "%"
    if name.casefold() in (METADATA, HIDDEN):
        name = _percent(name[0]) + name[1:]
    encoded = name.encode()
    if len(encoded) > _MAX_NAME_NBYTES:
        name = f"{encoded[:80].decode(errors='ignore')}~x{google_crc32c.value(encoded):08x}"
    return name


def _percent(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))
