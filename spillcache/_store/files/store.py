"""`Store`: what readers and writers need of a place that holds files."""

import os
from collections.abc import Iterator, Sequence
from typing import Protocol, Self

Location = str | os.PathLike[str]
SCHEMES = ("s3", "gs", "az")


class ReplacedError(OSError):
    """The file is no longer the one that was opened. Open it again."""


class FatalError(OSError):
    """A writer cannot go on. After a failed sync or rename, what reached the disk is unknown."""


class LostError(FatalError):
    """A writer's part was sealed, deleted or moved. What is there now is someone else's."""


class File(Protocol):
    """One version of a file. It never gives the bytes of a later one."""

    def read(self, ranges: Sequence[Sequence[int]]) -> Iterator[bytes]:
        """The bytes of each (offset, length), cut short where the file ends."""

    def replaced(self) -> bool:
        """Whether the name is known to have moved on to another file, or to none."""


class Readable(Protocol):
    """Files to read."""

    root: str  # of the whole cache, for messages
    remote: bool

    def locate(self, name: str) -> str:
        """The full path or URL of `name`."""

    def names(self, directory: str) -> list[str]:
        """What a directory holds: nothing, if it does not exist."""

    def open(self, name: str) -> File:
        """Raises `FileNotFoundError`, here or on the first read."""


class Store(Readable, Protocol):
    """A local folder, or a prefix of a bucket."""

    def within(self, directory: str) -> Self:
        """One of its directories, as a store."""

    def held(self, directory: str) -> Iterator[str]:
        """Its `names`, checked one by one: SeaweedFS goes on listing a directory that has been emptied."""

    def walk(self, directory: str) -> dict[str, int]:
        """The size of every file beneath a directory, by its name."""

    def swap(self, working: str, name: str, old: bytes | None, new: bytes) -> bool:
        """Durably replace a small file if it holds `old`, or with `None` create it. Returns whether it did.

        Creating is atomic everywhere. In a folder, whoever replaces must keep other writers out.
        """

    def move(self, old: str, new: str) -> None: ...

    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""

    def prune(self, directory: str) -> None:
        """Remove a directory if it is empty."""

    def sync(self) -> None:
        """Make every earlier change durable."""


def read_whole(store: Readable, name: str, most: int) -> bytes:
    """A small file, or the first `most` bytes of a large one."""
    try:
        return next(store.open(name).read([(0, most)]))
    except ReplacedError:
        return next(store.open(name).read([(0, most)]))


def read_if_there(store: Readable, name: str, most: int) -> bytes | None:
    try:
        return read_whole(store, name, most)
    except FileNotFoundError:
        return None


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path


def local_path(path: object, name: str = "path") -> str:
    """`path` made absolute, so that a later `chdir` does not move the cache."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a str or a PathLike, got {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or is_url(text):
        raise ValueError(f"{name} must be local, got {text!r}.")
    if ":/" in text and text.partition(":/")[0] in SCHEMES:
        raise ValueError(
            f"{name} is a URL that has lost a slash, as in a Path: {text!r}. Pass it as a str, with '://'."
        )
    return os.path.abspath(os.path.expanduser(text))
