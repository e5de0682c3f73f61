"""Where everything is kept. Every path is derived here from keys and numbers; none is read from a cache."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import google_crc32c

Key = str | int
Keys = tuple[Key, ...]

METADATA = "zarr.json"
HIDDEN = "_spillcache"
# An empty array, because stock zarr warns of foreign files anywhere but in an array's directory.
STATE = f"{HIDDEN}/state"
UPLOADING = f"{STATE}/uploading"
DELETED = f"{STATE}/deleted-"  # begins the name of a directory that NFS would not let go of yet
ADDED = f"{STATE}/added.json"
ADDED_LOCK = f"{STATE}/added-lock"
ADDED_WORKING = f"{STATE}/work-added"
ADDITION = re.compile(r"added-([0-9a-f]{32})")
ADDING = re.compile(r"adding-([0-9a-f]{32})")
SHARD = re.compile(r"c\.(\d+)(?:\.0)*")
PART = re.compile(r"rank-(0|[1-9]\d*)")
RECORD = re.compile(r"commit-(0|[1-9]\d*)\.json")

MAX_DEPTH = 32
MAX_FIELDS = 10_000
MAX_PATH_CHARS = 1024
_MAX_NAME_NBYTES = 100
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\%:*?"<>|~\ud800-\udfff]|^_(?=_)|[. ]\Z')


def field_path(keys: Keys) -> str:
    return "/".join(map(str, keys))


def overlap(paths: Iterable[str], others: Iterable[str]) -> tuple[str, str] | None:
    """One of `paths`, and an earlier one or one of `others`, that are equal or lie one beneath the other."""
    fields: set[str] = set()
    beneath: dict[str, str] = {}
    for new, path in (*((False, path) for path in others), *((True, path) for path in paths)):
        lineage = list(itertools.accumulate(path.split("/"), "{}/{}".format))
        if new and (other := next((p for p in lineage if p in fields), beneath.get(path))) is not None:
            return path, other
        fields.add(path)
        beneath |= dict.fromkeys(lineage, path)
    return None


def record(rank: int) -> str:
    return f"{STATE}/commit-{rank}.json"


def lock(rank: int) -> str:
    return f"{STATE}/lock-{rank}"


def working(rank: int, label: str = "") -> str:
    """A file that is still being written. With no label, the prefix of all of a rank's."""
    return f"{STATE}/work-{rank}-{label}"


def retired(rank: int) -> str:
    """What a record is renamed to while its part is being deleted. A rename needs no free space."""
    return working(rank, "retired")


def addition(key: str) -> str:
    return f"{HIDDEN}/added-{key}"


def adding(key: str) -> str:
    """The lock of an addition that is being written."""
    return f"{STATE}/adding-{key}"


def part_prefix(rank: int, at_root: bool) -> str:
    return "" if at_root else f"{HIDDEN}/rank-{rank}/"


def shard(number: int, row_ndim: int) -> str:
    return f"c.{number}" + ".0" * row_ndim


def field_directories(fields: Iterable[Keys]) -> list[str]:
    """Each field's directory within its part. Adding a field never moves an earlier one."""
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
    return directories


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
