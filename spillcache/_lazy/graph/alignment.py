"""Arrays combine by position. This refuses those whose indices say that they hold different samples."""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from spillcache._base import index as indices
from spillcache._base.index import Index
from spillcache._base.selections import Selection, Shape


@dataclass(frozen=True, eq=False)
class Origin:
    """The cache that an array's rows come from, and which sample each row is."""

    cache: str
    index: Index

    def taken(self, positions: Selection, count: int) -> "Origin":
        """The origin of some of `count` rows. Tokens carry that of all their samples, whichever are taken."""
        return Origin(self.cache, self.index.take(positions)) if count == len(self.index) else self


class _OfSamples(Protocol):
    shape: Shape
    origin: Origin | None

    @property
    def row_axis(self) -> int: ...


S = TypeVar("S", bound=_OfSamples)


def concatenated(origins: Sequence[Origin | None]) -> Origin | None:
    """The origin of several arrays, one after another."""
    index = indices.concatenated([origin.index if origin else None for origin in origins])
    caches = " + ".join(dict.fromkeys(origin.cache for origin in origins if origin))
    return None if index is None else Origin(caches, index)


def mismatch(origins: Iterable[Origin | None], *, within_cache: bool = False) -> str | None:
    """Why the origins do not pair, if so. Two choices from one cache are taken to be paired on purpose."""
    known = list(filter(None, origins))
    for first, other in itertools.product(known[:1], known[1:]):
        if first.index is other.index or (first.cache == other.cache and not within_cache):
            continue
        if (row := first.index.first_difference(other.index)) is not None:
            ours, theirs = first.index.value(row), other.index.value(row)
            return (
                f"these rows are not of the same samples: row {row:,} has index {ours!r} in "
                f"{first.cache!r}, and {theirs!r} in {other.cache!r}. Line the views up first: "
                "both = np.intersect1d(a.index, b.index), then a.loc(both) and b.loc(both). To pair "
                "rows by position, use view.drop_index()."
            )
    return None


def require_aligned(origins: Iterable[Origin | None]) -> None:
    if problem := mismatch(origins):
        raise ValueError(problem)


def require_paired(sources: Iterable[S], place: Callable[[S], int] = lambda source: source.row_axis) -> None:
    """Check the sources whose samples meet: there are as many of them, on the same `place` among the axes."""
    groups = collections.defaultdict(list)
    for source in sources:
        groups[place(source), source.shape[source.row_axis]].append(source.origin)
    for origins in groups.values():
        require_aligned(origins)
