"""A cache in an object store, through obstore, which does the authentication and the retries."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from spillcache._extras import require
from spillcache._storage.local import Folder
from spillcache._storage.store import File, Location, ReplacedError, Store, is_url, local_path

_SCHEMES = ("s3", "gs", "az")
# Bytes between two ranges that cost less to fetch than a second request would.
_MAX_GAP_NBYTES = 1 << 16


def store_at(path: Location, storage_options: Mapping[str, Any] | None) -> Store:
    if is_url(path):
        return Bucket(str(path), storage_options)
    if storage_options:
        raise ValueError(f"storage_options are for URLs, and {os.fspath(path)!r} is a local path")
    return Folder(local_path(path))


class Bucket:
    remote = True

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        if url.partition("://")[0] not in _SCHEMES:
            raise ValueError(f"path must be local, or an s3://, gs:// or az:// URL, got {url!r}")
        self.root = url.rstrip("/")
        self._options = dict(options or {})
        self._connection = self._connect()

    def __reduce__(self) -> tuple[object, ...]:
        return Bucket, (self.root, self._options)

    def _connect(self) -> tuple[int, Any]:
        obstore = require("obstore", "remote")
        try:
            return os.getpid(), obstore.store.from_url(self.root, **self._options)
        except obstore.exceptions.BaseError as error:
            raise ValueError(f"cannot use {self.root} with these storage_options: {_gist(error)}") from error

    @contextlib.contextmanager
    def request(self, name: str) -> Iterator[Any]:
        """The client, with its errors turned into the built-in ones that local files raise."""
        from obstore import exceptions

        if self._connection[0] != os.getpid():
            _inherited.append(self._connection)
            self._connection = self._connect()
        try:
            yield self._connection[1]
        except exceptions.PreconditionError as error:
            raise ReplacedError(self.locate(name)) from error
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
            raise PermissionError(f"{self.locate(name)}: {_gist(error)}") from error
        except exceptions.BaseError as error:
            missing = isinstance(error, exceptions.NotFoundError) or "404 Not Found" in str(error)
            raise (FileNotFoundError if missing else OSError)(
                f"{self.locate(name)}: {_gist(error)}"
            ) from error

    def locate(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def names(self, directory: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError), self.request(directory) as client:
            found = client.list_with_delimiter(directory or None)
            paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
            return [path.rstrip("/").rpartition("/")[2] for path in paths]
        return []

    def open(self, name: str) -> File:
        return _Object(self, name)

    def upload(self, name: str, content: Path | bytes) -> None:
        with self.request(name) as client:
            client.put(name, content, max_concurrency=2)  # each part in flight holds 5 MB

    def delete(self, name: str) -> None:
        with self.request(name) as client:
            client.delete(name)

    def walk(self) -> list[str]:
        with self.request("") as client:
            return [item["path"] for page in client.list() for item in page]


# A forked child must neither use its parent's connections nor close them.
_inherited: list[object] = []


class _Object:
    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket, self._name = bucket, name
        self._etag: str | None = None

    def read(self, ranges: Sequence[Sequence[int]]) -> Iterator[bytes]:
        spans: list[list[int]] = []
        for offset, length in sorted(map(tuple, ranges)):
            if spans and offset <= spans[-1][1] + _MAX_GAP_NBYTES:
                spans[-1][1] = max(spans[-1][1], offset + length)
            else:
                spans.append([offset, offset + length])
        fetched = [(start, self._fetch(start, stop)) for start, stop in reversed(spans)]
        for offset, length in ranges:
            start, data = next(span for span in fetched if span[0] <= offset)
            yield bytes(data[offset - start : offset - start + length])

    def _fetch(self, start: int, stop: int) -> memoryview:
        options: dict[str, Any] = {"range": (start, stop)}
        if self._etag:
            options["if_match"] = self._etag
        try:
            with self._bucket.request(self._name) as client:
                result = client.get(self._name, options=options)
                self._etag = result.meta["e_tag"]
                return memoryview(result.bytes())
        except OSError as error:
            if "416 Range Not Satisfiable" in str(error):  # the object ends before the range begins
                return memoryview(b"")
            raise

    def replaced(self) -> bool:
        return False  # the next request will find out


def _gist(error: Exception) -> str:
    return " ".join(str(error).partition("Debug source")[0].split())
