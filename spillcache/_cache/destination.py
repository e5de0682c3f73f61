"""Where a new cache goes: a folder or a URL, in which a failure leaves nothing."""

import contextlib
from collections.abc import Iterator

from spillcache._cache.errors import failing_to
from spillcache._store.read import catalog
from spillcache._store.write import deleting
from spillcache._store.write.claim import Claim


@contextlib.contextmanager
def destination(claim: Claim) -> Iterator[None]:
    store = claim.store
    taken = (
        f"{store.root} is in use. Choose a new path, or pass overwrite=True to replace a cache that is there."
    )
    with failing_to(f"merge to {store.root}", "The sources are as they were.", taken):
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                if [(c.id, c.sealed) for c in catalog.read_commits(store)] == [(claim.start.id, False)]:
                    deleting.remove(store, mark=False)
            raise
