"""Where a new cache goes: a folder or a URL, in which a failure leaves nothing that opens."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from spillcache._base.errors import CacheExistsError
from spillcache._cache.errors import failing_to
from spillcache._store.files.local import Folder
from spillcache._store.files.remote import Bucket
from spillcache._store.files.store import Location, is_url, local_path
from spillcache._store.files.upload import uploading
from spillcache._store.format import names
from spillcache._store.write import claim, leftovers


@contextlib.contextmanager
def destination(
    dest: Location, options: Mapping[str, Any] | None, part_id: str
) -> Iterator[tuple[Folder, str | None]]:
    """The folder to write the part in, and the mode to open it with."""
    folder = None if is_url(dest) else Folder(local_path(dest, "dest"))
    taken = f"{os.fspath(dest)} is in use, and merge and save never write over anything. Choose a new path."
    if folder:
        taken += " If an earlier merge to it was killed, call spillcache.remove(dest)."
    with failing_to(f"merge to {os.fspath(dest)}", "The sources are as they were.", taken):
        if not folder:
            with uploading(Bucket(str(dest), options), names.UPLOADING, names.record(0)) as upload:
                leftovers.discard_upload(upload)
                yield upload, None
            return
        try:
            yield folder, "x"
        except BaseException as error:
            if not isinstance(error, CacheExistsError):
                with contextlib.suppress(OSError):
                    claim.withdraw(folder, part_id)
            raise
