"""Make writes fail as on a full disk."""

import contextlib
import resource


@contextlib.contextmanager
def files_limited_to(nbytes):
    """No file of this process may grow past `nbytes`. Python ignores the signal, so the write fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
