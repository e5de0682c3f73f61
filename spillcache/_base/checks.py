"""Checks on arguments, so that each kind of mistake is worded once."""

import json
import math
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_JSON_CHARS = 8_000_000


def integer(name: str, value: object, *, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value}")
    return int(value)


def seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, got {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be zero or more seconds, got {value}")
    return float(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def gigabytes(name: str, value: object) -> int:
    """A size in GB, as bytes."""
    expected = f"{name} must be a positive, finite number of GB or 'auto', got {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
        raise TypeError(expected)
    if isinstance(value, str) or not 0 < float(value) < math.inf:
        raise ValueError(expected)
    return max(1, round(float(value) * 1e9))


def plain_json(name: str, value: object) -> Any:
    """A private copy of `value`, as it will read back from a file."""
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"{name} must be JSON (dicts, lists, strings, finite numbers, booleans, None): {error}"
        ) from None
    if len(text) > _MAX_JSON_CHARS:
        raise ValueError(
            f"{name} may take {_MAX_JSON_CHARS:,} characters of JSON, got {len(text):,}. "
            "Store large data as a field."
        )
    return json.loads(text)


def listed(items: Iterable[T], most: int = 30, show: Callable[[T], str] = repr) -> str:
    """`items` for an error message, cut short if there are many."""
    shown = list(map(show, items))
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest if shown else "none"
