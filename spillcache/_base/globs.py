"""Patterns of field paths: a path, or a glob in which `*` also matches `/`."""

import fnmatch
import re
from collections.abc import Iterable

_WILDCARD = re.compile(r"[*?[]")


def matches(pattern: str, path: str) -> bool:
    return pattern == path or fnmatch.fnmatchcase(path, pattern)


def is_glob(pattern: str) -> bool:
    return bool(_WILDCARD.search(pattern))


def selects(pattern: str, path: str) -> bool:
    """Whether the pattern matches the path, or one of its parents."""
    return (
        matches(pattern, path) or fnmatch.fnmatchcase(path, f"{pattern}/*") or path.startswith(f"{pattern}/")
    )


def may_match_below(pattern: str, path: str) -> bool:
    literal = _WILDCARD.split(pattern, maxsplit=1)[0]
    return pattern.startswith(f"{path}/") or (literal != pattern and f"{path}/".startswith(literal))


def patterns(name: str, value: object) -> list[str]:
    entries = [value] if isinstance(value, str | int) else value
    if isinstance(entries, Iterable):
        entries = list(entries)
        if all(isinstance(entry, str | int) and not isinstance(entry, bool) for entry in entries):
            return list(map(str, entries))
    raise TypeError(
        f"{name} must hold field paths or glob patterns, such as 'hidden_states/*', got {value!r}"
    )
