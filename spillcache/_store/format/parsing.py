"""What records and the ledger share: their envelope, and checks on their untrusted JSON."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import google_crc32c

from spillcache._store.format import FormatError

R = TypeVar("R")

VERSION = 2
MAX_NBYTES = 1 << 26
MAX_COUNT = 1 << 56  # of rows, and of a column's elements
_ENVELOPE = re.compile(rb'\{"crc32c":"([0-9a-f]{8})","commit":(.*)\}\n', re.DOTALL)
_ID = re.compile("[0-9a-f]{32}")


class NewerFormatError(FormatError):
    """The file is whole, and a later release wrote it."""


def seal(body: dict[str, Any]) -> bytes:
    """The file of any record: its format, its body, and their checksum."""
    text = json.dumps({"format": VERSION} | body, separators=(",", ":")).encode()
    return b'{"crc32c":"%08x","commit":%s}\n' % (google_crc32c.value(text), text)


def unseal(data: bytes, build: Callable[[dict[str, Any]], R]) -> R:
    """What `build` makes of a record's body. It may stumble over a malformed one in any ordinary way."""
    envelope = _ENVELOPE.fullmatch(data)
    if not envelope or int(envelope[1], 16) != google_crc32c.value(envelope[2]):
        raise FormatError("it fails its checksum")
    try:
        body = json.loads(envelope[2])
        if type(body["format"]) is not int or not 1 <= body["format"] <= VERSION:
            raise NewerFormatError(
                f"it is in format {body['format']!r:.20}, and this release reads formats up to {VERSION}; "
                "upgrade spillcache"
            )
        return build(body)
    except KeyError as error:
        raise FormatError(f"it lacks {error}") from None
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise FormatError(f"it is malformed: {error!s:.200}") from None


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def typed(data: dict[str, Any], key: str, kind: type[R], default: R | None = None) -> R:
    """The key may be absent only if there is a `default`."""
    value = data[key] if default is None else data.get(key, default)
    if type(value) is not kind:
        raise ValueError(f"{key} is not a {kind.__name__}")
    return value


def among(value: object, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise ValueError(f"{value!r} is not one of {', '.join(allowed)}")
    return str(value)


def count(value: object, name: str, least: int = 0, most: int = MAX_COUNT) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} is not an integer from {least} to {most}")
    return value


def identifier(value: str) -> str:
    expect(_ID.fullmatch(value), "an id is not 32 hexadecimal digits")
    return value
