"""A cache in an object store, through obstore, which does the authentication and the retries."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from spillcache._extras import require
from spillcache._storage import relay
from spillcache._storage.local import Folder
from spillcache._storage.store import SCHEMES, File, Location, ReplacedError, Store, is_url, local_path

P = ParamSpec("P")
R = TypeVar("R")

# Bytes between two ranges that cost less to fetch than a second request would.
_MAX_GAP_NBYTES = 1 << 16
_client_pids: set[int] = set()  # the one process in which obstore works: the first that used it
_relays = threading.BoundedSemaphore(2)  # each is an interpreter, of about 50 MB


def store_at(path: Location, storage_options: Mapping[str, Any] | None) -> Store:
    if is_url(path):
        return Bucket(str(path), storage_options)
    if storage_options:
        raise ValueError(f"storage_options are for URLs, and {os.fspath(path)!r} is a local path")
    return Folder(local_path(path))


def _request(
    method: Callable[Concatenate["Bucket", str, P], R],
) -> Callable[Concatenate["Bucket", str, P], R]:
    """Make the request where the client works, and raise the built-in errors that local files do."""

    @functools.wraps(method)
    def request(bucket: "Bucket", name: str, /, *args: P.args, **kwargs: P.kwargs) -> R:
        from obstore import exceptions

        if os.getpid() not in _client_pids:
            with _relays:
                result: R = relay.call(bucket, method.__name__, name, *args)
            return result
        try:
            return method(bucket, name, *args, **kwargs)
        except exceptions.PreconditionError as error:
            raise ReplacedError(bucket.locate(name)) from error
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
            raise PermissionError(f"{bucket.locate(name)}: {_gist(error)}") from error
        except exceptions.BaseError as error:
            missing = isinstance(error, exceptions.NotFoundError) or "404 Not Found" in str(error)
            kind = FileNotFoundError if missing else OSError
            raise kind(f"{bucket.locate(name)}: {_gist(error)}") from error

    return request


class Bucket:
    remote = True

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        if url.partition("://")[0] not in SCHEMES:
            raise ValueError(f"path must be local, or an s3://, gs:// or az:// URL, got {url!r}")
        if "#" in url or "?" in url:
            raise ValueError(f"a URL ends at '#' or '?', so {url!r} would name another place. Rename it.")
        self.root = url.rstrip("/")
        self._options = dict(options or {})
        self._client = _connect(self.root, self._options)
        _claim_obstore()

    def __reduce__(self) -> tuple[object, ...]:
        return Bucket, (self.root, self._options)

    def locate(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def names(self, directory: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return [path.rstrip("/").rpartition("/")[2] for path in self._entries(directory) if path]
        return []

    def open(self, name: str) -> File:
        return _Object(self, name)

    @_request
    def fetch(self, name: str, start: int, stop: int, etag: str | None) -> tuple[bytes, str | None]:
        """A range of the object, if it still has that ETag, and its ETag."""
        options = {"range": (start, stop)} | ({"if_match": etag} if etag else {})
        result = self._client.get(name, options=options)
        etag = result.meta["e_tag"]
        return result.bytes().to_bytes(), etag

    @_request
    def upload(self, name: str, content: Path | bytes) -> None:
        self._client.put(name, content, max_concurrency=2)  # each part in flight holds 5 MB

    @_request
    def delete(self, name: str) -> None:
        self._client.delete(name)

    @_request
    def walk(self, directory: str) -> list[str]:
        """Every object under a directory, but not the empty one by which a console marks a folder."""
        return [
            item["path"] for page in self._client.list(directory or None) for item in page if item["path"]
        ]

    @_request
    def _entries(self, directory: str) -> list[str]:
        found = self._client.list_with_delimiter(directory or None)
        return [*found["common_prefixes"], *(item["path"] for item in found["objects"])]


def _connect(url: str, options: dict[str, Any]) -> Any:
    obstore, options = require("obstore", "remote"), dict(options)
    # obstore takes this one only among the client's options. An http:// endpoint asks for it plainly enough.
    allow_http = options.pop("allow_http", str(options.get("endpoint")).startswith("http://") or None)
    try:
        if allow_http is not None:
            options["client_options"] = {"allow_http": allow_http, **options.get("client_options", {})}
        return obstore.store.from_url(url, **options)
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # Rust's
            raise
        raise ValueError(f"cannot use {url} with these storage_options: {_gist(error)}") from error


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
        try:
            data, self._etag = self._bucket.fetch(self._name, start, stop, self._etag)
            return memoryview(data)
        except OSError as error:
            if "416 Range Not Satisfiable" in str(error):  # the object ends before the range begins
                return memoryview(b"")
            raise

    def replaced(self) -> bool:
        return False  # the next request will find out


def _claim_obstore() -> None:
    if "obstore" in sys.modules and not _client_pids:
        _client_pids.add(os.getpid())


def _gist(error: BaseException) -> str:
    return " ".join(str(error).partition("Debug source")[0].split())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_claim_obstore)  # the program may have used it by itself
