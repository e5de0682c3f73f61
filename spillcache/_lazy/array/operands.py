"""What callers pass beside lazy arrays, as sources."""

import numpy as np

from spillcache._base.budget import Budget
from spillcache._lazy.graph import keys
from spillcache._lazy.graph.alignment import Origin, require_aligned, require_paired
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes.constants import Constant, snapshot
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.objects import from_rows
from spillcache._lazy.ragged.source import Ragged


def source_of(value: object) -> Source | None:
    """The source of a lazy array of either kind. `None` for any other value."""
    source = vars(value).get("_source") if hasattr(value, "__dict__") else None
    return source if isinstance(source, Source) else None


def array(value: object, budget: Budget | None = None) -> Source:
    """A lazy array's source, or one of another array as it is now."""
    return source_of(value) or Constant(np.atleast_1d(snapshot(value, budget or Source.budget)), budget)


def rows(value: object, budget: Budget) -> Source:
    """Anything with a row for each sample, as it is now."""
    return source_of(value) or from_rows(value, budget)


def key(value: object, origin: Origin | None = None, row_axis: int = 0, ndim: int = 1) -> object:
    """An index, with its lazy arrays loaded: indexing is the caller's own request, so size never warns.

    `origin` is that of the array's samples, which lie along `row_axis`. A mask of them must be of the same
    samples, as must positions that go with them, such as the labels in `x[np.arange(len(x)), labels]`.
    """
    items = value if isinstance(value, tuple) else (value,)
    sources = [None if isinstance(s, Ragged) else s for s in map(source_of, items)]
    if not any(sources):
        return value
    loaded = [tiling.load_all(s) if s else keys.item_of(item) for s, item in zip(sources, items, strict=True)]
    positions, axis = [source for source in sources if source and source.dtype != bool], 0
    require_paired(positions, lambda source: source.row_axis - source.ndim)
    for source, item in zip(sources, loaded, strict=True):
        if source and source.dtype == bool and axis + source.row_axis == row_axis:
            require_aligned([origin, source.origin])
        elif origin and not source and isinstance(item, np.ndarray) and axis == row_axis:
            _require_same_samples(origin, item, positions)
        axis += ndim - sum(map(keys.axes_used, loaded)) if item is ... else keys.axes_used(item)
    return tuple(loaded) if isinstance(value, tuple) else loaded[0]


def key_of(source: Source, value: object) -> object:
    return key(value, source.origin, source.row_axis, source.ndim)


def _require_same_samples(origin: Origin, chosen: np.ndarray, others: list[Source]) -> None:
    positions, count = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.ravel(), len(origin.index)
    if positions.dtype.kind in "iu" and ((-count <= positions) & (positions < count)).all():
        alike = [other.origin for other in others if other.shape[other.row_axis] == len(positions)]
        require_aligned([origin.taken(positions.astype(np.int64) % max(count, 1), count), *alike])
