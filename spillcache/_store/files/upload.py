"""A folder whose files move to an object store as they are published."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from spillcache._store.files.lease import Lease
from spillcache._store.files.remote import PART_NBYTES, Bucket
from spillcache._store.files.temporary import TemporaryFolder


class Upload(TemporaryFolder):
    def __init__(self, bucket: Bucket, lease: Lease, last: str) -> None:
        super().__init__(None)
        self.bucket, self._lease, self._last = bucket, lease, last

    def publish(self, working: str, name: str) -> None:
        if name == self._last:
            super().publish(working, name)
        else:
            self.send(working, name)
            self.discard(working)

    def send(self, local: str, name: str) -> None:
        file = Path(self.locate(local))
        self._lease.confirm()
        # A conditional put cannot harm a later upload, however late it arrives. But it is sent in one piece.
        if file.stat().st_size <= PART_NBYTES:
            if self.bucket.put_if(name, file.read_bytes(), None):
                return
            self._lease.renew()
        self.bucket.upload(name, file)

    def clear(self, name: str) -> None:
        """Delete an object that an earlier upload left."""
        self._lease.confirm()
        self.bucket.delete(name)


@contextlib.contextmanager
def uploading(bucket: Bucket, marker: str, last: str) -> Iterator[Upload]:
    """`marker` is there for as long as the upload is unfinished, and `last` goes up only at the end.

    Raises `FileExistsError` if the place holds anything but an upload that was cut off.
    """
    if bucket.names("") and (not _has(bucket, marker) or _has(bucket, last)):
        raise FileExistsError(f"{bucket.root} is not empty")
    lease = Lease(bucket, marker)
    upload, whole = Upload(bucket, lease, last), False
    try:
        if whole := _has(bucket, last):
            raise FileExistsError(f"another upload to {bucket.root} has just finished")
        yield upload
        upload.send(last, last)
        lease.check()
        whole = True
    finally:
        lease.release(remove=whole)
        upload.delete("")


def _has(bucket: Bucket, name: str) -> bool:
    directory, _, entry = name.rpartition("/")
    return entry in bucket.names(directory)
