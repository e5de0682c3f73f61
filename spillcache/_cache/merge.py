"""`merge`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from spillcache._base.progress import Report
from spillcache._lazy.array.arrays import LazyArray, RaggedArray
from spillcache._store.files.store import Location, is_url
from spillcache._view.cache_view import CacheView, table_of
from spillcache._view.open import open as open_cache
from spillcache._view.saving.tables import save

Sources = Location | CacheView | Iterable[Location | CacheView]


def merge(
    sources: Sources,
    dest: Location,
    *,
    budget_gb: float | str = 1.0,
    compression: str = "fast",
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> CacheView:
    """Stream caches or views into a new single-part cache, in reading order, and return its view.

        spillcache.merge("preds.zarr", "s3://bucket/preds.zarr")

    Sources join as ranks do, but an index that two of them share is an error. If samples moved, the
    result keeps the per-batch fields and their weights, and has no `batches`. `storage_options` are
    for whichever of the paths are URLs. `overwrite` replaces a cache that is at `dest`.
    """
    return merge_reporting(sources, dest, budget_gb, compression, storage_options, lambda *_: None, overwrite)


def merge_reporting(
    sources: Any,
    dest: Location,
    budget_gb: float | str,
    compression: str,
    storage_options: Mapping[str, Any] | None,
    report: Report,
    overwrite: bool = False,
) -> CacheView:
    single = isinstance(sources, str | os.PathLike | Mapping | LazyArray | RaggedArray | np.ndarray)
    listed = [sources] if single or not isinstance(sources, Iterable) else sources
    tables = [table_of(_view(source, storage_options)) for source in listed]
    if not tables:
        raise ValueError("sources must hold at least one cache or view, got none")
    return CacheView(save(tables, dest, budget_gb, compression, storage_options, report, overwrite))


def _view(source: Any, options: Mapping[str, Any] | None) -> CacheView:
    if isinstance(source, CacheView):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"sources must be caches' paths or views, got a {type(source).__name__}. To store an array, "
            "use view.assign({name: array}).save(dest), or spillcache.add_fields(path, {name: array})."
        )
    return open_cache(source, storage_options=options if is_url(source) else None)
