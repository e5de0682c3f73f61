"""`Outbox`: how a part's writer sees a bucket. Its working files are local, and publishing one is a put.

A put that timed out may land later, and a slow writer looks like a dead one. So every put is conditional.
One that is refused is made again only while the part's record is one that this writer put there.
"""

import errno
import hashlib
import threading
from pathlib import Path

from spillcache._store.files.local import Folder
from spillcache._store.files.remote import Bucket, Version
from spillcache._store.files.store import File, LostError, read_if_there
from spillcache._store.files.temporary import TemporaryFolder

_SHARD_NBYTES = 1 << 24  # a conditional put is sent from memory, in one piece
_FREE_PUTS = 2  # at a time, within what a budget may be exceeded by
_MAX_PUTS = 8
_MAX_PUT_NBYTES = 4 * _SHARD_NBYTES
_FETCH_NBYTES = 1 << 22
_MAX_TRIES = 10


class Outbox(Folder):
    remote = True
    shard_nbytes = _SHARD_NBYTES

    def __init__(self, bucket: Bucket, record: str, working: str, parent: str | None, budget: int) -> None:
        """Names that begin with `working` are files in a temporary folder within `parent`."""
        super().__init__(bucket.root, durable=False)
        self._direct = False  # its files are read again at once, and need never reach the disk
        self._bucket, self._record, self._working = bucket, record, working
        self._local = TemporaryFolder(parent)
        more_puts = min(budget // 8 // _SHARD_NBYTES, _MAX_PUTS - _FREE_PUTS)
        self.sending_nbytes = more_puts * _SHARD_NBYTES
        self._turns = threading.BoundedSemaphore(_FREE_PUTS + more_puts)
        self._versions: dict[str, Version | None] = {}
        self._own_records: set[bytes] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return self._bucket.__reduce__()

    @property
    def local_root(self) -> str:
        return self._local.root

    def adopt(self, record: bytes) -> None:
        """Take this record for the writer's own, which it may replace."""
        self._own_records.add(hashlib.sha256(record).digest())

    def locate(self, name: str) -> str:
        return (self._local if name.startswith(self._working) else self._bucket).locate(name)

    def names(self, directory: str) -> list[str]:
        return self._bucket.names(directory)

    def open(self, name: str) -> File:
        return (self._local if name.startswith(self._working) else self._bucket).open(name)

    def make_directory(self, name: str) -> None:
        self._local.make_directory(name)

    def link(self, name: str, working: str) -> bool:
        return False

    def copy(self, source: str, name: str, start: int, stop: int) -> None:
        try:
            for at in range(start, stop, _FETCH_NBYTES):
                super().copy(source, name, at, min(at + _FETCH_NBYTES, stop))
        except FileNotFoundError:
            self._confirm()
            raise

    def move(self, old: str, new: str) -> None:
        self._confirm()
        self._bucket.move(old, new)

    def put(self, working: str, name: str, data: bytes) -> None:
        if name == self._record:
            self.adopt(data)
        self._put(name, data)

    def publish(self, working: str, name: str) -> None:
        file = Path(self.locate(working))
        with self._turns:
            self._confirm()  # nothing refuses a new name, which would be litter in someone else's place
            if file.stat().st_size > _MAX_PUT_NBYTES:  # a shard of huge rows goes in parts, with no condition
                self._bucket.upload(name, file)
            else:
                self._put(name, file)
        self.discard(working)

    def _put(self, name: str, content: bytes | Path) -> None:
        for _ in range(_MAX_TRIES):
            if (version := self._bucket.put_if(name, content, self._versions.get(name))) is not None:
                self._versions[name] = version
                return
            found = self._bucket.version(name)  # first, or it could be a successor's
            self._confirm()
            self._versions[name] = found
        raise OSError(errno.EAGAIN, f"{self.locate(name)} refuses every conditional put")

    def _confirm(self) -> None:
        if (known := self._versions.get(self._record)) and self._bucket.version(self._record) == known:
            return
        record = read_if_there(self._bucket, self._record, 1 << 30)
        if record is None or hashlib.sha256(record).digest() not in self._own_records:
            raise LostError(errno.ESTALE, "this writer's part was sealed, removed or taken over by another")
