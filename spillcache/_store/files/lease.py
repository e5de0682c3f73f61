"""A lock in an object store, which has none: an object that its holder keeps changing, by conditional puts.

No two clocks are compared. Whoever wants a lease that is held watches it for `EXPIRY_S`.
"""

import contextlib
import os
import threading
import time

from spillcache._store.files.remote import Bucket, Version

EXPIRY_S = 20.0
_RENEWALS = 10  # within that time


class TakenError(FileExistsError):
    """Someone else has the lease."""


class Lease:
    def __init__(self, bucket: Bucket, name: str) -> None:
        """Take it, or raise `TakenError`."""
        self._bucket, self._name = bucket, name
        self._token = os.urandom(16).hex().encode()
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._renewed = -EXPIRY_S
        self._version = self._abandoned()
        self.renew()
        self._keeper = threading.Thread(target=self._keep, name="spillcache-lease", daemon=True)
        self._keeper.start()

    def renew(self) -> None:
        with self._lock:
            began, content = time.monotonic(), self._token + os.urandom(8).hex().encode()
            # A put that was sent twice is refused the second time, so only reading back tells who has won.
            self._bucket.put_if(self._name, content, self._version)
            found, self._version = self.check()
            if found == content:
                self._renewed = began

    def check(self) -> tuple[bytes, Version | None]:
        content, version = self._read()
        if not content.startswith(self._token):
            raise TakenError(f"another upload holds {self._bucket.locate(self._name)}")
        return content, version

    def confirm(self) -> None:
        """Call before each write. It makes no request while the renewals are on time."""
        if time.monotonic() - self._renewed > EXPIRY_S / 2:
            self.renew()

    def release(self, *, remove: bool) -> None:
        """Delete the object, or leave it empty, which lets the next one take it at once."""
        self._ended.set()
        self._keeper.join()
        with contextlib.suppress(OSError):  # then it expires
            _, version = self.check()
            if remove:
                self._bucket.delete(self._name)
            else:
                self._bucket.put_if(self._name, b"", version)

    def _read(self) -> tuple[bytes, Version | None]:
        try:
            return self._bucket.download(self._name)
        except FileNotFoundError:
            return b"", None

    def _abandoned(self) -> Version | None:
        content, version = self._read()
        for _ in range(2 * _RENEWALS if content else 0):
            time.sleep(EXPIRY_S / (2 * _RENEWALS))
            if self._read() != (content, version):
                raise TakenError(f"another upload holds {self._bucket.locate(self._name)}")
        return version

    def _keep(self) -> None:
        while not self._ended.wait(EXPIRY_S / _RENEWALS):
            with contextlib.suppress(OSError):  # `confirm` reports it, if it lasts
                self.renew()
