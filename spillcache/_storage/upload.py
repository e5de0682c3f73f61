"""A folder whose files move to an object store as they are published."""

import contextlib
from pathlib import Path

from spillcache._storage.remote import Bucket
from spillcache._storage.temporary import TemporaryFolder


class Upload(TemporaryFolder):
    """`marker` is there for as long as the upload is unfinished, and `last` goes up only in `finish`."""

    def __init__(self, bucket: Bucket, marker: str, last: str) -> None:
        super().__init__(None)
        self._bucket, self._marker, self._last = bucket, marker, last

    def begin(self) -> bool:
        """Take the place, and clear what an upload that was cut off left. False if anything else is there."""
        found = self._bucket.walk("") if self._bucket.names("") else []
        if found and (self._marker not in found or self._last in found):
            return False
        self._bucket.upload(self._marker, b"")
        for name in found:
            if name != self._marker:
                self._bucket.delete(name)
        return True

    def publish(self, working: str, name: str) -> None:
        if name == self._last:
            super().publish(working, name)
        else:
            self._bucket.upload(name, Path(self.locate(working)))
            self.discard(working)

    def finish(self) -> None:
        self._bucket.upload(self._last, Path(self.locate(self._last)))
        with contextlib.suppress(OSError):  # beside `last`, the marker means nothing
            self._bucket.delete(self._marker)
