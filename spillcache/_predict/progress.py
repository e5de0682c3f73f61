"""The progress bar of a run."""

import time
from typing import Self

from spillcache._cache.cache import SpillCache

_REFRESH_S = 0.1


class Progress:
    """Samples a second, time left, and GB in RAM and on disk. Call `update` after each batch."""

    def __init__(self, cache: SpillCache, enabled: bool) -> None:
        self._cache = cache
        self._first = cache.num_samples
        self._due = 0.0
        self._bar = None
        if enabled:
            from tqdm.auto import tqdm

            self._bar = tqdm(unit=" samples", dynamic_ncols=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._due = 0
            self.update(self._bar.total)
            self._bar.close()

    def update(self, total: float | None) -> None:
        """`total` is the samples of this run, if that is known."""
        if self._bar is not None and time.monotonic() >= self._due:
            self._due = time.monotonic() + _REFRESH_S
            self._bar.total = total
            stats = self._cache.stats()
            sizes = f"RAM {stats.ram_gb:.2f}/{stats.budget_gb:.3g} GB, disk {stats.disk_gb:.2f} GB"
            self._bar.set_postfix_str(sizes, refresh=False)
            self._bar.update(self._cache.num_samples - self._first - self._bar.n)
