"""`stack` and `concatenate`."""

from collections.abc import Iterable, Mapping
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from spillcache._base import checks
from spillcache._lazy import operations
from spillcache._lazy.array import operands
from spillcache._lazy.array.arrays import Array, wrap
from spillcache._lazy.array.output import NUMPY, Output
from spillcache._lazy.graph.source import Source
from spillcache._lazy.ragged.source import Ragged
from spillcache._view.cache_view import CacheView, table_of
from spillcache._view.fields import tables


def stack(arrays: Iterable[object], axis: int = 0) -> Any:
    """A lazy array of the `arrays`, along a new axis. Ragged arrays stack along any axis but 0.

    ensemble = spillcache.stack([run["logits"] for run in runs], axis=1).lazy.mean(axis=1)
    """
    sources, output = _sources(_listed("stack", arrays))
    axis = normalize_axis_index(axis, sources[0].ndim + 1)
    ragged = [source for source in sources if isinstance(source, Ragged)]
    if ragged and not axis:
        raise ValueError("ragged arrays keep their samples on axis 0, so stack them with axis=1 or later")
    if not ragged and len(shapes := {source.shape for source in sources}) > 1:
        raise ValueError(f"all input arrays must have the same shape, got {checks.listed(sorted(shapes))}")
    key = (*[slice(None)] * axis, None)
    sources = [operations.subscripted(source, key) for source in sources]
    return wrap(operations.concatenated(sources, axis), output)


def concatenate(items: Iterable[object], axis: int = 0) -> Any:
    """A lazy array of these arrays along an axis, or a view of the samples of one view after another."""
    items = _listed("concatenate", items)
    if not (views := [item for item in items if isinstance(item, CacheView)]):
        sources, output = _sources(items)
        return wrap(operations.concatenated(sources, axis), output)
    if others := [type(item).__name__ for item in items if not isinstance(item, CacheView)]:
        raise TypeError(f"concatenate needs all views or all arrays, and got a {others[0]} among views")
    if axis != 0:
        raise ValueError(
            f"views concatenate along their samples, axis 0, got axis={axis}. To add fields, use assign."
        )
    return CacheView(tables.concatenated(list(map(table_of, views))), views[0]._output)


def _listed(name: str, items: Iterable[object]) -> list[object]:
    if isinstance(items, Array | Mapping):
        raise TypeError(f"{name} needs a list, got one {type(items).__name__}")
    if not (items := list(items)):
        raise ValueError(f"need at least one array to {name}")
    return list(items)


def _sources(items: list[object]) -> tuple[list[Source], Output]:
    output = next((item._output for item in items if isinstance(item, Array)), NUMPY)
    return list(map(operands.array, items)), output
