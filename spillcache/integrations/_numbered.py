"""Open the caches of a framework's runs, in a folder or at a URL, in one process or in several."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spillcache import CacheExistsError, SpillCache, SpillCacheError, remove
from spillcache._predict.store import Options
from spillcache._store.files.local import Folder
from spillcache._store.files.remote import Bucket, store_at
from spillcache._store.files.store import Location
from spillcache._store.read import catalog


@dataclass(frozen=True)
class Peers:
    """This process's place among those that run together, and the framework's way to wait for them."""

    rank: int = 0
    world_size: int = 1
    barrier: Callable[[], object] = lambda: None


class Destination:
    """A folder or a URL, which holds a cache or several numbered ones.

    An adapter keeps `storage_options` only here, where a pickle in a checkpoint leaves out the secrets.
    """

    def __init__(self, store: Folder | Bucket) -> None:
        self._store, self.path = store, store.locate("")

    @classmethod
    def at(cls, path: Location, options: Options) -> Destination:
        return cls(store_at(path, options.get("storage_options")))

    def __truediv__(self, name: int | str) -> Destination:
        return Destination(self._store.within(str(name)))

    @property
    def storage_options(self) -> Options | None:
        return self._store.options.values if isinstance(self._store, Bucket) else None

    def names(self) -> list[str]:
        return self._store.names("")

    def numbers(self) -> list[int]:
        return sorted(int(name) for name in self.names() if name.isdecimal())

    def part_ids(self) -> list[str]:
        """They tell a cache from the next one in its place."""
        with contextlib.suppress(SpillCacheError):
            return [commit.id for commit in catalog.read_commits(self._store)]
        return []

    def open(self, ranks: Peers, options: Options) -> SpillCache:
        access = self.storage_options
        return SpillCache(
            self.path, rank=ranks.rank, world_size=ranks.world_size, storage_options=access, **options
        )

    def clear(self) -> None:
        """Remove the cache, or each of the numbered ones."""
        names = self.names()
        numbered = all(name.isdecimal() for name in names)  # a cache always holds other names too
        for place in [self / name for name in names] if numbered else [self]:
            remove(place.path, storage_options=self.storage_options)


class EarlierRuns:
    """The numbered runs that another program left in a place. "x" refuses them, and "w" removes them."""

    def __init__(self, place: Destination, mode: str) -> None:
        self._place, self._mode = place, mode
        self.numbers = place.numbers()
        if self.numbers and mode == "x":
            raise CacheExistsError(
                f"{place.path} already holds run {self.numbers[-1]}. Pass mode='w' to replace the runs "
                "there, or mode='a' to number on from the last."
            )
        self._mark = self._last_run() if self.numbers else None

    def make_room(self) -> None:
        """Before each run, on one rank. It asks the place, since a spawned process recalls nothing."""
        if self._mode == "w" and self.numbers and self._last_run() == self._mark:
            for number in self.numbers:
                (self._place / number).clear()

    def _last_run(self) -> tuple[bool, list[str]]:
        run = self._place / self.numbers[-1]
        return self.numbers[-1] in self._place.numbers(), run.part_ids() or (run / 0).part_ids()


def checked(options: Options) -> dict[str, Any]:
    """The options that are no `Destination`'s. Bad ones are refused now, and not after hours of training."""
    if taken := sorted({"rank", "world_size"} & set(options)):
        raise TypeError(f"{taken} cannot be given: the framework says which process this is")
    own = {name: value for name, value in options.items() if name != "storage_options"}
    SpillCache(None, **own).close()
    return own


class NumberedCaches:
    """A new cache for each run, at `root/0`, `root/1` and so on, or temporary ones if there is no root.

    Two runs never share a cache, so `mode` is about an earlier program's runs: "x" refuses them,
    "w" removes them all when the first new one starts, and "a" numbers on from the last.
    """

    def __init__(self, root: Location | None, options: Options) -> None:
        self.options = checked(options)
        mode = self.options.pop("mode", "x")
        self.root = None if root is None else Destination.at(root, options)
        self._earlier = None if self.root is None else EarlierRuns(self.root, mode)
        self._number = max(self._earlier.numbers, default=-1) if self._earlier and mode == "a" else -1

    @property
    def latest(self) -> Destination:
        assert self.root is not None
        return self.root / self._number

    def start(self, ranks: Peers, **overrides: Any) -> SpillCache:
        """Open the next run's cache. All ranks must call it. A temporary one is this process's alone."""
        self._number += 1
        if self._earlier is None:
            return SpillCache(None, **self.options | overrides)
        ranks.barrier()  # A slower rank may still be reading a cache that is about to go.
        if ranks.rank == 0:
            self._earlier.make_room()
        ranks.barrier()
        return self.latest.open(ranks, self.options | overrides)

    def reopen(self, ranks: Peers) -> SpillCache:
        """Go on with this rank's part of the latest run, after it was closed."""
        return self.latest.open(ranks, self.options | {"mode": "a"})
