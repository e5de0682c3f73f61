"""Rows of text as bytes, and which rows are text."""

import itertools
import os
from collections.abc import Collection, Iterable, Sequence

from spillcache._base import dtypes
from spillcache._base.errors import UnsuitableError

Row = str | bytes | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_STEP = 1 << 20
MISSING = type(None).__name__  # the kind of a row that is `None`
# Ends each string of a list. No UTF-8 has this byte, so any string may be in the list.
END = b"\xff"


def encode(text: str) -> bytes:
    # Python gives lone surrogates to file names that are not UTF-8.
    return text.encode(errors="surrogatepass")


def decode(dtype: str, data: memoryview) -> str | bytes | list[str]:
    """One row of a text dtype. Raises `UnicodeDecodeError` for what no writer could have stored."""
    if dtype == "str":
        return str(data, "utf-8", "surrogatepass")
    if dtype == "bytes":
        return data.tobytes()
    *strings, rest = data.tobytes().split(END)
    if rest:
        raise UnicodeDecodeError("utf-8", rest, 0, len(rest), "a list's last string has no end")
    return [string.decode(errors="surrogatepass") for string in strings]


def encoded(row: Row) -> Iterable[bytes]:
    """A row as it is stored, in parts of bounded size."""
    if isinstance(row, os.PathLike):
        return encoded(os.fsdecode(row))
    if not isinstance(row, str | bytes):
        return (data for string in row for data in itertools.chain(encoded(string), [END]))
    if len(row) > _STEP:
        return (data for at in range(0, len(row), _STEP) for data in encoded(row[at : at + _STEP]))
    return (row if isinstance(row, bytes) else encode(row),)


def dtype_of(kinds: Collection[type]) -> str | None:
    """The text dtype that holds a single value of each of these types, if there is one."""
    if kinds and all(issubclass(kind, str | os.PathLike) for kind in kinds):
        return "str"
    return "bytes" if kinds and all(issubclass(kind, bytes) for kind in kinds) else None


def kind_of(row: object) -> str:
    """The text dtype of a row, or else the name of its type."""
    if isinstance(row, list) and (not row or dtype_of(set(map(type, row))) == "str"):
        return "str_list"
    return dtype_of([type(row)]) or type(row).__name__


def type_of(kinds: Collection[str]) -> tuple[str, bool]:
    """The dtype of a field whose rows are of these kinds, and whether any is missing."""
    present = set(kinds) - {MISSING}
    if len(present) > 1 or not present <= set(dtypes.TEXT):
        got = f"objects: {', '.join(sorted(kinds))}"
        raise UnsuitableError("numbers, or strings of one kind", got, "Convert it with astype or map")
    return min(present, default="str"), MISSING in kinds
