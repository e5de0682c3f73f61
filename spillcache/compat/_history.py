"""A meter's values: held where they are for a while, and then moved to a cache together.

Each name is a field of its own length. The counters under `_meter` say where batches and epochs end.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from spillcache import Field, LazyArray, SpillCache
from spillcache._batch.options import Rules
from spillcache._cache.cache import session_of
from spillcache._store.files.remote import store_at
from spillcache._store.files.store import Location

OWN = "_meter"
_MAX_HELD = 10_000  # Values held outside the cache, however seldom they are stored.


class History:
    def __init__(self, path: Location | None, options: Mapping[str, Any]) -> None:
        self._cache = SpillCache(path, **options)
        self._path = None if path is None else store_at(path, options.get("storage_options")).root
        self._options = options
        self._dense: list[str] = []
        self._held: list[Mapping[str, float | torch.Tensor]] = []
        self._num_held = 0
        self._epoch_sums: dict[str, float] = defaultdict(float)
        self._epoch_counts: dict[str, int] = defaultdict(int)

    def __len__(self) -> int:
        return self._cache.num_samples + len(self._held)

    def epoch_ends(self) -> list[int]:
        ends = self._cache.view().fields.get(f"{OWN}/epoch_end")
        return [] if ends is None else list(map(int, ends[:]))

    def fields(self) -> dict[str, Any]:
        """What is stored under each name."""
        fields = self._cache.view().fields
        return {name: field for name, field in fields.items() if not name.startswith(f"{OWN}/")}

    def declare(self, names: Iterable[str]) -> None:
        """Reopen the cache, now that the first record's names are known. Nothing is stored before this.

        Only an optional field may join a cache later, and it reads as ragged. So the names that are there
        from the start are declared as plain arrays, and all others as optional.
        """
        if self._cache.num_batches:
            names = [name for name, field in self.fields().items() if isinstance(field, LazyArray)]
        self._dense = list(names)
        given = Rules(None, (), self._options.get("fields"))
        fields = {
            path: replace(field, per_sample=False, optional=True) for path, field in given.fields.items()
        }
        fields.setdefault("*", Field(per_sample=False, optional=True))
        for name in self._dense:
            fields[name] = replace(given.at((name,)).field, per_sample=False, optional=False)
        fields |= {f"{OWN}/batch_id": Field(), f"{OWN}/epoch_end": Field(per_sample=False)}
        session_of(self._cache).close(finished=False)
        options: dict[str, Any] = {**self._options, "fields": fields}
        self._cache = SpillCache(self._path, **options)

    def hold(self, values: Mapping[str, float | torch.Tensor]) -> None:
        self._held.append(values)
        self._num_held += len(values) + 1
        if self._num_held >= _MAX_HELD:
            self.store()

    def would_wait(self) -> bool:
        """Whether `store` has to read from a device."""
        return any(isinstance(value, torch.Tensor) for values in self._held for value in values.values())

    def store(self, ends_epoch: bool = False) -> None:
        """Move the held values to the cache. Nothing else here waits for a device."""
        if not self._held and not ends_epoch:
            return
        columns: dict[str, list[float]] = defaultdict(list)
        for values in self._held:
            for name, value in values.items():
                columns[name].append(float(value))
        counters = {
            "batch_id": np.arange(self._cache.num_samples, len(self)),
            "epoch_end": np.array([len(self)] if ends_epoch else [], dtype=np.int64),
        }
        batch = {name: np.array(columns.get(name, []), np.float64) for name in (*self._dense, *columns)}
        self._cache.append({**batch, OWN: counters})
        self._held, self._num_held = [], 0
        for name, column in columns.items():
            self._epoch_sums[name] += sum(column)
            self._epoch_counts[name] += len(column)

    def end_epoch(self) -> dict[str, float]:
        """Commit, and return each name's mean since the last call."""
        self.store(ends_epoch=True)
        if self._path is not None:
            self._cache.flush()
        means = {name: total / self._epoch_counts[name] for name, total in self._epoch_sums.items()}
        self._epoch_sums.clear()
        self._epoch_counts.clear()
        return means

    def close(self) -> None:
        self.store()
        self._cache.close()

    def rescue(self) -> None:
        """Hand the last values of an unclosed meter to the cache, which commits them as it ends."""
        if self._path is not None:
            with contextlib.suppress(RuntimeError):  # The device has failed, or this is a fork.
                self.store()
