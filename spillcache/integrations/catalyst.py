"""Catalyst's `AccumulativeMetric`, with its samples in a cache."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch.distributed as dist

from spillcache import SpillCache
from spillcache._base.extras import require
from spillcache._store.files.store import Location
from spillcache.integrations._numbered import NumberedCaches, Peers

__all__ = ["AccumulativeMetric"]

_Original: Any = require("catalyst.metrics", "catalyst").AccumulativeMetric


class AccumulativeMetric(_Original):  # type: ignore[misc]
    """Collect some keys of every batch of a loader, within a memory budget.

        metric = AccumulativeMetric(keys=["logits", "targets"], budget_gb=2)
        metric.reset(num_batches=len(loader), num_samples=len(loader.dataset))
        for batch in loader:
            metric.update(**batch)
        metric.compute()["logits"][:16]  # a tensor

    Args:
        keys, compute_on_call, prefix, suffix: as in Catalyst.
        load: give whole tensors, as Catalyst's own metrics need, in place of lazy fields.
        path: each `reset` starts a cache at `path/0`, `path/1` and so on. `None` makes them temporary.
        **cache_options: passed to `SpillCache`. If `path` holds earlier runs, `mode="w"` replaces them
            and `mode="a"` numbers on from the last.
    """

    def __init__(
        self,
        keys: Iterable[str] | None = None,
        compute_on_call: bool = True,
        prefix: str | None = None,
        suffix: str | None = None,
        *,
        load: bool = False,
        path: Location | None = None,
        **cache_options: Any,
    ) -> None:
        if isinstance(keys, str):
            raise TypeError(f"keys is a list of names: write [{keys!r}]")
        super().__init__(keys=keys, compute_on_call=compute_on_call, prefix=prefix, suffix=suffix)
        self._load = load
        self._runs = NumberedCaches(path, cache_options)
        self._cache: SpillCache | None = None
        self._num_batches = 0
        self._closed = False

    @cached_property
    def storage(self) -> dict[str, Any] | None:
        """The samples collected since `reset`, by key, or `None` before the first batch."""
        if self._cache is None or not self.collected_batches:
            return None
        view = self._cache.view().torch()
        return {key: view[key][:] if self._load else view[key] for key in self.keys}

    def reset(self, num_batches: int, num_samples: int) -> None:
        """Finish the last loader's cache, and start the next. Earlier results stay readable."""
        if self._cache is not None:
            self._cache.close()
        super().reset(num_batches, num_samples)
        self._cache, self._closed = self._runs.start(_ranks()), False
        self._num_batches = num_batches

    def update(self, **kwargs: object) -> None:
        """Store one batch's values for `keys`, and ignore its others."""
        if self._cache is None:
            raise ValueError("call reset(num_batches, num_samples) before the first update")
        if missing := [key for key in self.keys if key not in kwargs]:
            raise KeyError(f"the batch lacks {missing}; it has {list(kwargs)}")
        if self._closed:  # The loader is longer than it said.
            self._cache, self._closed = self._runs.reopen(_ranks()), False
        if self.keys:
            self._cache.append({key: kwargs[key] for key in self.keys})
        self.collected_batches += 1
        self.collected_samples = self._cache.num_samples
        self.__dict__.pop("storage", None)

        # Catalyst never tells a metric that a loader has ended, and no reset follows the last one.
        ended = self.collected_batches == self._num_batches or self.collected_samples == self.num_samples
        if ended and self._runs.root is not None:
            self._cache.close()
            self._closed = True

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Update, and then compute if `compute_on_call`."""
        if self._load and self.compute_on_call and self.collected_batches == 0:
            warnings.warn(
                "With load=True and compute_on_call=True, each call loads all the samples so far into RAM. "
                "Pass compute_on_call=False, or call update().",
                stacklevel=2,
            )
        return super().__call__(*args, **kwargs)


def _ranks() -> Peers:
    if dist.is_available() and dist.is_initialized():
        return Peers(dist.get_rank(), dist.get_world_size(), dist.barrier)
    return Peers()
