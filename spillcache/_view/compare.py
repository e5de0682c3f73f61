"""`compare`."""

import os
from collections.abc import Iterable

from spillcache._store.files.store import Location
from spillcache._view.cache_view import CacheView, table_of
from spillcache._view.fields.table import Table
from spillcache._view.open import open
from spillcache._view.summaries import comparing


def compare(
    a: CacheView | Location,
    b: CacheView | Location,
    *,
    keys: Iterable[str] | None = None,
    rtol: float = 0,
    atol: float = 0,
    progress: bool = True,
) -> comparing.Comparison:
    """Where two views or caches differ, field by field, in one pass over each.

        report = spillcache.compare("float32.zarr", "bfloat16.zarr", atol=1e-2)
        report.equal, report["logits"].worst

    Samples are lined up by index if both have one, and otherwise by position. Values are equal if
    `abs(a - b) <= atol + rtol * abs(b)`, and NaN equals NaN. `progress` shows a bar on a terminal.
    """
    return comparing.compare(_table("a", a), _table("b", b), keys, rtol, atol, progress)


def _table(name: str, given: CacheView | Location) -> Table:
    if not isinstance(given, CacheView | str | os.PathLike):
        raise TypeError(
            f"{name} must be a view or the path of a cache, got {type(given).__name__}. "
            "For some fields, pass keys. For an open SpillCache, pass its view()."
        )
    return table_of(given if isinstance(given, CacheView) else open(given))
