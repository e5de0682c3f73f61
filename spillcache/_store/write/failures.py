"""Wording a failure to write, and telling it from an `OSError` of what is being written."""

import contextlib
from collections.abc import Iterator

from spillcache._base.errors import CacheExistsError, SpillCacheError, WriteError
from spillcache._store.files.store import FatalError, LostError
from spillcache._store.format.record import Commit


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


@contextlib.contextmanager
def opening(root: str) -> Iterator[None]:
    try:
        yield
    except SpillCacheError:
        raise
    except LostError as error:
        raise CacheExistsError(f"another writer has just begun at {root}. Choose another path.") from error
    except OSError as error:
        message = f"cannot write to {root}: {error}. Anything that was committed there is as it was."
        raise WriteError(error.errno, message) from error


def of_writer(failure: BaseException, root: str, last: Commit | None) -> WriteError:
    """Say what is safe, given the writer's `last` commit, and what to do."""
    safe = f"{last.num_samples:,} samples in {last.num_batches:,} batches are" if last else "Nothing is"
    advice = "The rows accepted since are kept: free some space or mend the fault, call flush(), and go on."
    if isinstance(failure, FatalError):
        advice = "A failed sync or rename ends the writer: reopen the cache with mode='a'."
    advice = f"{safe} committed on disk. {advice}"
    if isinstance(failure, LostError):
        advice = "That ends the writer. Whatever is at the path now was left alone."
    return WriteError(getattr(failure, "errno", None), f"cannot write to {root}: {failure}. {advice}")
