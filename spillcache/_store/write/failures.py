"""Telling a failure to write from an `OSError` of what is being written, such as the caller's function."""

import contextlib
from collections.abc import Iterator

from spillcache._base.errors import CacheExistsError, SpillCacheError, WriteError
from spillcache._store.files.store import LostError


@contextlib.contextmanager
def passing_through() -> Iterator[None]:
    """`failing_to` leaves what is raised in here as it is."""
    try:
        yield
    except OSError as error:
        vars(error)["_of_source"] = True
        raise


@contextlib.contextmanager
def failing_to(action: str, advice: str, taken: str = "") -> Iterator[None]:
    """Word a failure to write as part of `action`. `taken` is what to say of a destination that is in use."""
    try:
        yield
    except OSError as error:
        if "_of_source" in vars(error):
            raise
        reason = error.__cause__ if isinstance(error, WriteError) else error
        if taken and isinstance(reason, FileExistsError | LostError):
            raise CacheExistsError(taken) from error
        if isinstance(error, SpillCacheError) and not isinstance(error, WriteError):
            raise
        raise WriteError(error.errno, f"cannot {action}: {reason}. {advice}") from error
