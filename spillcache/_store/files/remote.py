"""A cache in an object store, through obstore, which does the authentication and the retries."""

import contextlib
import functools
import mmap
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from spillcache._base.extras import require
from spillcache._store.files import relay
from spillcache._store.files.local import Folder
from spillcache._store.files.secrets import StorageOptions
from spillcache._store.files.store import SCHEMES, File, Location, ReplacedError, is_url, local_path

P = ParamSpec("P")
R = TypeVar("R")
Version = dict[str, str]  # of an object, as a conditional put names it

_PIECE_NBYTES = 1 << 24  # of an upload in parts
# Bytes between two ranges that cost less to fetch than a second request would.
_MAX_GAP_NBYTES = 1 << 16
_client_pids: set[int] = set()  # the one process in which obstore works: the first that used it
_relays = threading.BoundedSemaphore(2)  # each is an interpreter, of about 50 MB
# obstore has no attribute for the status, and no type of error for one that a listing meets.
_STATUS = re.compile(r" - Server returned non-2xx status code: (\d{3}) ")
_CREDENTIAL_VARIABLES = re.compile("(AWS|AZURE|GOOGLE)_.*(KEY|TOKEN|CREDENTIALS|SECRET|SERVICE_ACCOUNT).*")
_ENDPOINT_VARIABLES = {"s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT"), "az": ("AZURE_STORAGE_ENDPOINT",)}


class _PastTheEndError(OSError):
    """The object ends before the range begins."""


_ERROR_OF = {
    "401": PermissionError,
    "403": PermissionError,
    "404": FileNotFoundError,
    "416": _PastTheEndError,
}


def store_at(
    path: Location, storage_options: Mapping[str, Any] | None, name: str = "path"
) -> "Folder | Bucket":
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, got a {type(storage_options).__name__}")
    if is_url(path):
        return Bucket(str(path), StorageOptions(storage_options or {}))
    if storage_options:
        raise ValueError(f"storage_options are for URLs, and {os.fspath(path)!r} is a local path")
    return Folder(local_path(path, name))


def _request(
    method: Callable[Concatenate["Bucket", str, P], R],
) -> Callable[Concatenate["Bucket", str, P], R]:
    """Make the request where the client works, and raise the built-in errors that local files do."""

    @functools.wraps(method)
    def request(bucket: "Bucket", name: str, /, *args: P.args, **kwargs: P.kwargs) -> R:
        from obstore import exceptions

        if bucket.options.withheld and not any(map(_CREDENTIAL_VARIABLES.fullmatch, os.environ)):
            raise PermissionError(
                f"this view of {bucket.root} was pickled without the secrets of its storage_options. Open "
                "the cache again with them, or put the credentials in the environment."
            )
        if os.getpid() not in _client_pids:
            with _relays:
                result: R = relay.call(bucket, method.__name__, name, *args)
            return result
        try:
            return method(bucket, name, *args, **kwargs)
        except exceptions.PreconditionError:
            raise ReplacedError(bucket.locate(name)) from None
        except (exceptions.BaseError, FileNotFoundError) as error:
            status = _STATUS.search(str(error))
            kind = _ERROR_OF.get(
                status[1] if status else "", type(error) if isinstance(error, OSError) else OSError
            )
            raise kind(f"{bucket.locate(name)}: {bucket.options.hide(_gist(error))}") from None

    return request


class Bucket:
    remote = True

    def __init__(self, url: str, options: StorageOptions, within: str = "") -> None:
        scheme, _, rest = url.partition("://")
        if "#" in url or "?" in url or ":" in rest.partition("/")[0].rpartition("@")[0]:
            raise ValueError(
                "a URL cannot have '#' or '?', at which it would end, or a password. Rename the place, and "
                "pass credentials in storage_options."
            )
        if scheme not in SCHEMES:
            raise ValueError(f"path must be local, or an s3://, gs:// or az:// URL, got {url!r}")
        self.root, self.options, self._within = url.rstrip("/"), options, within
        self._client = _connect(self.root, options)
        _claim_obstore()

    def __reduce__(self) -> tuple[object, ...]:
        return Bucket, (self.root, self.options, self._within)

    def within(self, directory: str) -> "Bucket":
        bucket = object.__new__(Bucket)  # it shares this one's connections
        vars(bucket).update(vars(self), _within=self._key(directory))
        return bucket

    def locate(self, name: str) -> str:
        return f"{self.root}/{self._key(name)}".rstrip("/")

    def names(self, directory: str) -> list[str]:
        files, directories = self._entries(directory)
        return files + directories

    def held(self, directory: str) -> Iterator[str]:
        files, directories = self._entries(directory)
        yield from files
        yield from (name for name in directories if any(self.held(f"{directory}/{name}".lstrip("/"))))

    def open(self, name: str) -> File:
        return _Object(self, name)

    def swap(self, working: str, name: str, old: bytes | None, new: bytes) -> bool:
        found, version = (None, None) if old is None else self._download(name)
        if found == old and self.put_if(name, new, version) is not None:
            return True
        return self._download(name)[0] == new  # a put that was sent twice is refused the second time

    def prune(self, directory: str) -> None:
        pass

    def sync(self) -> None:
        pass

    @_request
    def fetch(self, name: str, start: int, stop: int, etag: str | None) -> tuple[bytes, str | None]:
        """A range of the object, if it still has that ETag, and its ETag."""
        options = {"range": (start, stop)} | ({"if_match": etag} if etag else {})
        result = self._client.get(self._key(name), options=options)
        etag = result.meta["e_tag"]
        return result.bytes().to_bytes(), etag

    @_request
    def version(self, name: str) -> Version | None:
        with contextlib.suppress(FileNotFoundError):
            return _version(self._client.head(self._key(name)))
        return None

    @_request
    def upload(self, name: str, content: Path) -> None:
        self._client.put(self._key(name), content, chunk_size=_PIECE_NBYTES, max_concurrency=1)

    @_request
    def put_if(self, name: str, content: bytes | Path, version: Version | None) -> Version | None:
        """Write an object if it has this version, or with `None` if there is none. Returns its new one."""
        from obstore import exceptions

        mode = version or "create"
        if self._client.config.get("conditional_put") == "disabled":  # this misses only a put in between
            if self.version(name) != version:
                return None
            mode = "overwrite"
        data = _loaded(content) if isinstance(content, Path) else content
        try:
            return _version(self._client.put(self._key(name), data, mode=mode, use_multipart=False))
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            return None

    @_request
    def move(self, old: str, new: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # a request that was sent twice
            self._client.rename(self._key(old), self._key(new))

    @_request
    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._client.delete(self._key(name))

    @_request
    def walk(self, directory: str) -> dict[str, int]:
        pages, skip = self._client.list(self._key(directory) or None), len(self._key("x")) - 1
        # A console marks a folder by an empty object of the folder's own name.
        return {name: item["size"] for page in pages for item in page if (name := item["path"][skip:])}

    @_request
    def _download(self, name: str) -> tuple[bytes | None, Version | None]:
        with contextlib.suppress(FileNotFoundError):
            result = self._client.get(self._key(name))
            version = _version(result.meta)
            return result.bytes().to_bytes(), version
        return None, None

    @_request
    def _list(self, directory: str) -> tuple[list[str], list[str]]:
        """Its files, and its directories."""
        found = self._client.list_with_delimiter(self._key(directory) or None)
        return _last_steps(item["path"] for item in found["objects"]), _last_steps(found["common_prefixes"])

    def _entries(self, directory: str) -> tuple[list[str], list[str]]:
        try:
            return self._list(directory)
        except FileNotFoundError:  # there is no such bucket
            return [], []

    def _key(self, name: str) -> str:
        return f"{self._within}/{name}".strip("/")


def _last_steps(paths: Iterable[str]) -> list[str]:
    return [path.rstrip("/").rpartition("/")[2] for path in paths if path]


def _loaded(file: Path) -> mmap.mmap | bytes:
    """obstore would read it into memory that stays with each of its threads."""
    with file.open("rb") as source:  # Windows cannot delete a file that is mapped
        return source.read() if os.name == "nt" else mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ)


def _version(meta: Mapping[str, str | None]) -> Version:
    return {key: value for key in ("e_tag", "version") if (value := meta[key])}


def _connect(url: str, given: StorageOptions) -> Any:
    obstore, options = require("obstore", "remote"), dict(given.values)
    # obstore takes this one only among the client's options. An http:// endpoint asks for it plainly enough.
    try:
        allow_http = options.pop("allow_http", _endpoint(url, options).startswith("http://") or None)
        if allow_http is not None:
            options["client_options"] = {"allow_http": allow_http, **options.get("client_options", {})}
        return obstore.store.from_url(url, **options)
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # Rust's
            raise
        raise ValueError(f"cannot use {url} with these storage_options: {given.hide(_gist(error))}") from None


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
    """Without the query of any URL, where Azure's signatures go."""
    return " ".join(re.sub(r"(://[^\s?]*)\?\S*", r"\1", str(error).partition("Debug source")[0]).split())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_claim_obstore)  # the program may have used it by itself
