"""A writer's arguments, checked and given their defaults."""

import os
import platform
import sys
import time
from collections.abc import Mapping

from spillcache._base import checks
from spillcache._base.threads import MAX_THREADS, usable_cores
from spillcache._store.format.parsing import MAX_COUNT
from spillcache._store.format.record import Activity, Commit
from spillcache._store.format.record_file import MAX_WORLD_SIZE

ANY = "any"


def new_commit(
    attrs: object = None,
    fingerprint: object = None,
    num_samples: object = None,
    rank: object = 0,
    world_size: object = 1,
) -> Commit:
    """The record of an empty part, from a caller's arguments."""
    world_size = checks.integer("world_size", world_size, least=1, most=MAX_WORLD_SIZE)
    if isinstance(rank, str) and rank != ANY:
        raise ValueError(f"rank must be an integer or {ANY!r}, got {rank!r}")
    number = None if isinstance(rank, str) else checks.integer("rank", rank, least=0)
    if number is None and world_size != 1:
        raise ValueError(
            f"rank={ANY!r} is for any number of writers, and takes no world_size, got {world_size}"
        )
    if (number or 0) >= world_size:
        raise ValueError(f"rank must be less than world_size={world_size}, got {rank}")
    if attrs is not None and not isinstance(attrs, Mapping):
        raise TypeError(f"attrs must be a dict, got {attrs!r:.100}")
    return Commit(
        id=os.urandom(16).hex(),
        rank=number,
        world_size=world_size,
        at_root=number == 0 and world_size == 1,
        attrs=checks.plain_json("attrs", dict(attrs or {})),
        fingerprint=checks.plain_json("fingerprint", fingerprint),
        expected_samples=None
        if num_samples is None
        else checks.integer("num_samples", num_samples, least=0, most=MAX_COUNT),
        runs=(),
        activity=Activity(started=time.time()),
    )


def versions() -> dict[str, str]:
    """Those of the libraries that are in use here."""
    loaded = (sys.modules.get(name) for name in ("spillcache", "numpy", "torch", "transformers"))
    found = {module.__name__: str(getattr(module, "__version__", "")) for module in loaded if module}
    return {"python": platform.python_version()} | found


def writing_threads(threads: int | None, world_size: int = 1) -> int:
    if threads is None:
        return usable_cores(world_size) + 2  # some are always waiting for the disk
    return min(checks.integer("threads", threads, least=1), MAX_THREADS)
