"""Whether writers that go by position have the same data, by the checksums of a few samples."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from spillcache._base.errors import StaleCacheError
from spillcache._predict.loading import contents, loaders, randomness

Agree = Callable[[str, dict[str, Any]], dict[str, Any]]  # gives the first writer's facts of that name
_Checksums = dict[str, dict[str, int]]  # of each value of the sample at each position, as JSON
_PROBED, _RELOADS = 8, 8


@contextlib.contextmanager
def together(all_of: Callable[[bool], bool]) -> Iterator[None]:
    """Ranks of one process group fail if any does, so that none is left waiting. `all_of` is a collective."""
    try:
        yield
    except Exception:
        all_of(False)
        raise
    if not all_of(True):
        raise StaleCacheError("the ranks' data sets do not fit together. Another rank's error says how.")


def require_same_data(agree: Agree, loader: loaders.Batched) -> None:
    length = loaders.length_of(loader.dataset) or 0
    own = _load(loader, _spread(length))
    # The second also covers what a data set has grown by.
    for facts in [agree(name, own) for name in ("data", f"data-{length}")]:
        published = {at: found for at, found in facts.items() if int(at) < length}
        own |= _load(loader, [int(at) for at in published if at not in own])
        differing = [
            (at, path)
            for at, found in published.items()
            for path in found
            if own[at].get(path) != found[path]
        ]
        if differing:  # unless those values are random, as under augmentation
            draws = [_load(loader, list(map(int, own))) for _ in range(_RELOADS)]
            random = {
                path
                for draw in draws
                for at in own
                for path in draw[at]
                if draw[at][path] != own[at].get(path)
            }
            differing = [(at, path) for at, path in differing if path not in random]
        if differing:
            at, path = differing[0]
            raise StaleCacheError(
                f"another writer of this cache has other data: {contents.named(path)} of sample {at} "
                "differs. Nothing was stored. Give every writer the whole data set in one order, as by "
                "sorting its files. If each has a data set of its own, pass a key of the batch as index, or "
                "store the rows without one."
            )


def require_own_data(agree: Agree, loader: loaders.Batched, rank: int) -> None:
    """For ranks that each go through a whole data set, and store it without an index."""
    length = loaders.length_of(loader.dataset) or 0
    own = {"length": length, "samples": (probed := _load(loader, _spread(length)))}
    first = agree("own-data", {"rank": rank, "data": own})
    if first["rank"] != rank and first["data"] == own and any(probed.values()):
        raise ValueError(
            f"ranks {first['rank']} and {rank} each go through the same whole data set, so every sample "
            "would be stored twice. Deal it with a DistributedSampler, or ask for no index to keep both."
        )


def _spread(length: int) -> list[int]:
    return list(map(int, np.linspace(0, length - 1, min(length, _PROBED)).round()))


def _load(loader: loaders.Batched, positions: list[int]) -> _Checksums:
    """Through a worker if the loader has any, since a data set may rely on being opened there."""
    if not positions:
        return {}
    base = loaders.base_of(loader)
    settings = {"num_workers": min(base.num_workers, 1), "pin_memory": False, "generator": None}
    plain = loaders.plain_copy(base, [[at] for at in positions], collate_fn=_checksums, **settings)
    with randomness.kept():
        randomness.reseed()
        return dict(zip(map(str, positions), plain, strict=True))


def _checksums(samples: object) -> dict[str, int]:
    return contents.checksums(samples[0] if isinstance(samples, list) and len(samples) == 1 else samples)
