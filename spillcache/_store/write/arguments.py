"""A writer's arguments, checked and given their defaults."""

import os
from collections.abc import Mapping
from typing import Any

from spillcache._base import checks
from spillcache._base.threads import MAX_THREADS, usable_cores
from spillcache._store.format.record import Commit
from spillcache._store.format.record_file import MAX_COUNT, MAX_WORLD_SIZE


def new_commit(attrs: Any, fingerprint: Any, num_samples: Any, rank: Any, world_size: Any) -> Commit:
    """The record of an empty part, from a caller's arguments."""
    world_size = checks.integer("world_size", world_size, least=1, most=MAX_WORLD_SIZE)
    if checks.integer("rank", rank, least=0) >= world_size:
        raise ValueError(f"rank must be less than world_size={world_size}, got {rank}")
    if attrs is not None and not isinstance(attrs, Mapping):
        raise TypeError(f"attrs must be a dict, got {attrs!r:.100}")
    if num_samples is not None:
        num_samples = checks.integer("num_samples", num_samples, least=0, most=MAX_COUNT)
    return Commit(
        id=os.urandom(16).hex(),
        rank=int(rank),
        world_size=world_size,
        at_root=world_size == 1,
        attrs=checks.plain_json("attrs", dict(attrs or {})),
        fingerprint=checks.plain_json("fingerprint", fingerprint),
        expected_samples=num_samples,
    )


def writing_threads(threads: int | None, world_size: int = 1) -> int:
    if threads is None:
        return usable_cores(world_size) + 2  # some are always waiting for the disk
    return min(checks.integer("threads", threads, least=1), MAX_THREADS)
