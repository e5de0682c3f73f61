"""The mean of a value that each batch has once, such as a loss, with each sample counted once."""

import math

import numpy as np

from spillcache._base import dtypes
from spillcache._base.selections import as_array, cuts
from spillcache._lazy.graph.source import Source
from spillcache._lazy.passes import tiling
from spillcache._store.format.record import Scope
from spillcache._store.read.snapshot import Snapshot
from spillcache._view.fields.table import Table

PADDED = "_padded"  # a note in a part's provenance: its per-batch values cover padding that was not stored


def batch_mean(table: Table, path: str, weights: str | None) -> float:
    sources = [_per_batch(table, name) for name in (path, weights) if name is not None]
    sizes = _sizes(table.subset.snapshot, path)
    total = weight = 0.0
    for batches in cuts(range(len(sizes))):
        values, *given = tiling.load_rows(sources, batches)
        own = sizes[batches.start : batches.stop]
        shares = given[0] if given else own
        counted = np.array([v is not None and bool(share) for v, share in zip(values, shares, strict=True)])
        counted &= own >= 0
        shares = shares[counted].astype(np.float64)
        total += float(values[counted].astype(np.float64) @ shares)
        weight += float(shares.sum())
    return total / weight if weight else math.nan


def _sizes(snapshot: Snapshot, path: str) -> np.ndarray:
    """The samples in each batch, or -1 for one whose samples are all read from other batches."""
    sizes = snapshot.batch_sizes(range(snapshot.num_batches))
    shown = sizes
    if sizes.sum() != snapshot.num_samples:
        numbers = snapshot.batch_of(as_array(snapshot.order.stored()))
        shown = np.bincount(numbers[numbers >= 0], minlength=len(sizes))
    moved = shown is not sizes and any(commit.reordered for commit in snapshot.commits)
    noted = any((commit.provenance or {}).get(PADDED) for commit in snapshot.commits)
    if moved or noted or ((shown > 0) & (shown < sizes)).any():
        raise ValueError(
            f"the mean of {path!r} would count some samples twice: a batch held repeats beside other "
            "samples, such as a sampler's padding. Store a value for each sample, and take its mean()."
        )
    return np.where(shown < sizes, -1, sizes) if sizes.any() else np.ones(len(sizes))


def _per_batch(table: Table, path: str) -> Source:
    source, kind = table.source(path), table.types[path]
    if kind.scope != Scope.BATCH or kind.dtype in dtypes.TEXT:
        raise ValueError(
            f"batch_mean needs one number for each batch, and field {path!r} is not that. "
            f"For numbers with a row for each sample, use view[{path!r}].mean()."
        )
    return source
