"""The library's errors. Each also derives from the built-in that a caller would try first."""

import sys
import traceback
import warnings
from collections.abc import Callable


class SpillCacheError(Exception):
    """The base of every error that spillcache defines."""


class SchemaError(SpillCacheError, ValueError):
    """A batch cannot be understood, or does not match the earlier ones. None of it was stored."""

    _about_index = False


class UnsuitableError(TypeError):
    """A value that cannot be a field. The arguments: what was expected, what came, and optionally the fix."""

    def __str__(self) -> str:
        expected, got, *fix = self.args
        return f"expected {expected}, got {got}. {fix[0] if fix else 'Convert it'}."


class CacheExistsError(SpillCacheError, FileExistsError):
    """The path already holds a cache, or something else that must not be touched."""


class CacheNotFoundError(SpillCacheError, FileNotFoundError):
    """There is no cache at the path."""


class CacheLockedError(SpillCacheError, BlockingIOError):
    """Another writer has the cache open."""


class IncompleteCacheError(SpillCacheError, RuntimeError):
    """The cache is unfinished. `partial=True` opens what it has."""


class StaleCacheError(SpillCacheError, RuntimeError):
    """The cache was made from something else, or was replaced after it was opened."""


class CorruptCacheError(SpillCacheError, OSError):
    """A file of the cache is missing, damaged or in an unknown format."""

    _problem = ""


class WriteError(SpillCacheError, OSError):
    """Storage refused a write. The message says what is safe, and `errno` is the system's."""

    def __str__(self) -> str:
        return str(self.args[-1]) if self.args else ""


class BudgetWarning(UserWarning):
    """A call takes more memory than the view's budget, or many passes over the data to stay within it."""


def warner() -> Callable[[str, type[Warning]], None]:
    """A way for any thread to warn at this one's first caller outside this package and NumPy."""
    for frame, line in traceback.walk_stack(sys._getframe()):  # noqa: B007
        if (module := frame.f_globals.get("__name__", "")).partition(".")[0] not in ("spillcache", "numpy"):
            break
    place = frame.f_code.co_filename, line, module, frame.f_globals.setdefault("__warningregistry__", {})
    return lambda message, category: warnings.warn_explicit(message, category, *place)


def warn(message: str, category: type[Warning]) -> None:
    warner()(message, category)


def damaged(problem: str, fix: str) -> CorruptCacheError:
    error = CorruptCacheError(f"{problem} {fix}")
    error._problem = problem
    return error


def problem_of(error: Exception) -> str:
    """What is wrong, without the advice."""
    return (isinstance(error, CorruptCacheError) and error._problem) or str(error)


def index_refusal(message: str) -> SchemaError:
    error = SchemaError(message)
    error._about_index = True
    return error


def is_about_index(error: SchemaError) -> bool:
    """Whether a batch was refused for its `index=`, which an adapter may have to explain."""
    return error._about_index
