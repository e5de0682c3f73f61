"""Open the caches of a framework's runs, in one process or in several."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spillcache import CacheExistsError, SpillCache, remove


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that run together, and the framework's way to wait for them."""

    rank: int = 0
    world_size: int = 1
    barrier: Callable[[], object] = lambda: None


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse bad options now, since the first run may come after hours of training."""
    if taken := sorted({"rank", "world_size"} & set(options)):
        raise TypeError(f"{taken} cannot be given: the framework says which process this is")
    SpillCache(None, **options).close()


def last_run(root: Path | None) -> int:
    """The highest number in the folder, or -1."""
    names = os.listdir(root) if root and root.exists() else []
    return max((int(name) for name in names if name.isdecimal()), default=-1)


def require_no_runs(root: Path | None) -> None:
    if (last := last_run(root)) >= 0:
        raise CacheExistsError(
            f"{root} already holds run {last}. Pass mode='w' to replace the runs there, "
            "or mode='a' to number on from the last."
        )


class NumberedCaches:
    """A new cache for each run, at `root/0`, `root/1` and so on, or temporary ones if there is no root.

    Two runs never share a cache, so `mode` is about an earlier program's runs: "x" refuses them,
    "w" replaces them one by one, and "a" numbers on from the last.
    """

    def __init__(self, root: str | os.PathLike[str] | None, options: Mapping[str, Any]) -> None:
        check_options(options)
        self.root = None if root is None else Path(root).expanduser().absolute()
        self.options = dict(options)
        self._number = -1

        mode = self.options.get("mode", "x")
        if mode == "x":
            require_no_runs(self.root)
        if mode == "a":
            self._number = last_run(self.root)
            self.options["mode"] = "x"

    @property
    def path(self) -> Path:
        """Where the latest run is."""
        assert self.root is not None
        return self.root / str(self._number)

    def start(self, ranks: Ranks, **overrides: Any) -> SpillCache:
        """Open the next run's cache. All ranks must call it. A temporary one is this process's alone."""
        self._number += 1
        if self.root is None:
            return SpillCache(None, **self.options | overrides)
        options = self.options | overrides
        if ranks.world_size > 1:
            if options.get("mode") == "w":
                options["mode"] = "x"
                ranks.barrier()  # A slower rank may still be reading the cache that is about to go.
                if ranks.rank == 0:
                    remove(self.path)
            ranks.barrier()
        return SpillCache(self.path, rank=ranks.rank, world_size=ranks.world_size, **options)

    def reopen(self, ranks: Ranks) -> SpillCache:
        """Go on with this rank's part of the latest run, after it was closed."""
        options: dict[str, Any] = self.options | {"mode": "a"}
        return SpillCache(self.path, rank=ranks.rank, world_size=ranks.world_size, **options)
