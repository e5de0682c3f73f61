"""Arrays combine by position. This notices when their indices say that they hold different samples."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from spillcache._base.errors import warn
from spillcache._base.selections import Selection, as_array, compact, compose, cuts


@dataclass(frozen=True, eq=False)
class Origin:
    """The cache that an array's rows come from, and each row's position in the data set."""

    cache: str
    index: Selection

    def taken(self, positions: Selection, count: int) -> "Origin | None":
        """That of some of `count` rows. Tokens carry their samples' origin, which a choice of them loses."""
        return Origin(self.cache, compose(self.index, positions)) if count == len(self.index) else None


def concatenated(origins: Sequence[Origin | None]) -> Origin | None:
    """That of several arrays, one after another."""
    known = list(filter(None, origins))
    if len(known) < len(origins):
        return None
    return Origin(known[0].cache, compact(np.concatenate([as_array(origin.index) for origin in known])))


def mismatch(origins: Iterable[Origin | None], *, within_cache: bool = False) -> str | None:
    """What is wrong, if anything. Two choices from one cache are taken to be paired on purpose."""
    known = list(filter(None, origins))
    for first, other in itertools.product(known[:1], known[1:]):
        if first.index is other.index or (first.cache == other.cache and not within_cache):
            continue
        for places in cuts(range(min(len(first.index), len(other.index))), 1 << 20):
            ours, theirs = (as_array(compose(origin.index, places)) for origin in (first, other))
            if len(differing := np.flatnonzero(ours != theirs)):
                at = differing[0]
                return (
                    f"these rows are not of the same samples: row {places[at]:,} has index {ours[at]:,} in "
                    f"{first.cache!r}, and {theirs[at]:,} in {other.cache!r}. Line the views up first: "
                    "both = np.intersect1d(a.index, b.index), then a.loc(both) and b.loc(both)."
                )
    return None


def warn_if_misaligned(origins: Iterable[Origin | None]) -> None:
    if problem := mismatch(origins):
        warn(problem, UserWarning)
