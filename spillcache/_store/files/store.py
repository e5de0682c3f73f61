"""What readers need of a place that holds files."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

Location = str | os.PathLike[str]
SCHEMES = ("s3", "gs", "az")


class ReplacedError(OSError):
    """The file is no longer the one that was opened. Open it again."""


class File(Protocol):
    """One version of a file. It never gives the bytes of a later one."""

    def read(self, ranges: Sequence[Sequence[int]]) -> Iterator[bytes]:
        """The bytes of each (offset, length), cut short where the file ends."""

    def replaced(self) -> bool:
        """Whether the name is known to have moved on to another file, or to none."""


class Store(Protocol):
    root: str
    remote: bool

    def locate(self, name: str) -> str:
        """The full path or URL of `name`."""

    def names(self, directory: str) -> list[str]:
        """What a directory holds: nothing, if it does not exist."""

    def open(self, name: str) -> File:
        """Raises `FileNotFoundError`, here or on the first read."""


def read_whole(store: Store, name: str, most: int) -> bytes:
    """A small file, or the first `most` bytes of a large one."""
    try:
        return next(store.open(name).read([(0, most)]))
    except ReplacedError:
        return next(store.open(name).read([(0, most)]))


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path


def local_path(path: Any, name: str = "path") -> str:
    """`path` made absolute, so that a later `chdir` does not move the cache."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a str or a PathLike, got {type(path).__name__}")
    text = os.fsdecode(path)
    if text.partition(":/")[0] in SCHEMES and not isinstance(path, str):
        raise ValueError(f"{name} is a URL that has been made a Path, {text!r}. Pass it as a str.")
    if not text or is_url(text):
        hint = " Write locally, then publish with spillcache.merge(local, url)." if text else ""
        raise ValueError(f"{name} must name a local folder, got {text!r}.{hint}")
    return os.path.abspath(os.path.expanduser(text))
