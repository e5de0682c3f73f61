"""A cache in an object store, through obstore, which does the authentication and the retries."""

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from spillcache._base.extras import require
from spillcache._store.files import relay
from spillcache._store.files.local import Folder
from spillcache._store.files.store import SCHEMES, File, Location, ReplacedError, Store, is_url, local_path

P = ParamSpec("P")
R = TypeVar("R")
Version = dict[str, str]  # of an object, as a conditional put names it

PART_NBYTES = 5 << 20  # a larger file goes up in parts
# Bytes between two ranges that cost less to fetch than a second request would.
_MAX_GAP_NBYTES = 1 << 16
_client_pids: set[int] = set()  # the one process in which obstore works: the first that used it
_relays = threading.BoundedSemaphore(2)  # each is an interpreter, of about 50 MB
# obstore has no attribute for the status, and no type of error for one that a listing meets.
_STATUS = re.compile(r" - Server returned non-2xx status code: (\d{3}) ")
_ENDPOINT_VARIABLES = {"s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT"), "az": ("AZURE_STORAGE_ENDPOINT",)}


class _PastTheEndError(OSError):
    """The object ends before the range begins."""


_ERROR_OF = {
    "401": PermissionError,
    "403": PermissionError,
    "404": FileNotFoundError,
    "416": _PastTheEndError,
}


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
        except exceptions.BaseError as error:
            status = _STATUS.search(str(error))
            kind = _ERROR_OF.get(status[1] if status else "", OSError)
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
    def download(self, name: str) -> tuple[bytes, Version]:
        result = self._client.get(name)
        version = {key: result.meta[key] for key in ("e_tag", "version") if result.meta[key]}
        return result.bytes().to_bytes(), version

    @_request
    def upload(self, name: str, content: Path) -> None:
        self._client.put(name, content, chunk_size=PART_NBYTES, max_concurrency=2)

    @_request
    def put_if(self, name: str, content: bytes, version: Version | None) -> bool:
        """Write an object if it has this version, or with `None` if there is none. Returns whether it did."""
        from obstore import exceptions

        unconditional = self._client.config.get("conditional_put") == "disabled"
        try:
            self._client.put(name, content, mode="overwrite" if unconditional else version or "create")
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            return False
        return True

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
    try:
        allow_http = options.pop("allow_http", _endpoint(url, options).startswith("http://") or None)
        if allow_http is not None:
            options["client_options"] = {"allow_http": allow_http, **options.get("client_options", {})}
        return obstore.store.from_url(url, **options)
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # Rust's
            raise
        raise ValueError(f"cannot use {url} with these storage_options: {_gist(error)}") from error


def _endpoint(url: str, options: dict[str, Any]) -> str:
    """obstore takes it under many names, such as `endpoint_url` and `aws_endpoint`."""
    given = options | dict(options.get("config") or {})
    named = [value for key, value in given.items() if re.search(r"endpoint(_url)?$", key.lower())]
    inherited = map(os.environ.get, _ENDPOINT_VARIABLES.get(url.partition("://")[0], ()))
    return str(next(filter(None, [*named, *inherited]), ""))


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
        except _PastTheEndError:
            return memoryview(b"")

    def replaced(self) -> bool:
        return False  # the next request will find out


def _claim_obstore() -> None:
    if "obstore" in sys.modules and not _client_pids:
        _client_pids.add(os.getpid())


def _gist(error: BaseException) -> str:
    return " ".join(str(error).partition("Debug source")[0].split())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_claim_obstore)  # the program may have used it by itself
