"""torchdrug's `Meter`, with its history in a cache.

Reading a scalar from a GPU waits for all the work queued there. So values stay on their device until the
meter logs, when the logger has to wait anyway, and go to the cache together.
"""

from __future__ import annotations

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from spillcache import Field, LazyArray, SpillCache

_log = logging.getLogger("spillcache.compat")

_OWN = "_meter"  # The cache's key for the meter's own counters.
_MAX_HELD = 10_000  # Values held outside the cache, however long `log_interval` is.


class Meter:
    """Record a dict of scalars for each batch, and log them and their means over each epoch.

        meter = Meter(log_interval=50, path="history.zarr")
        for epoch in meter(10):
            for batch in loader:
                meter.update({"loss": train_step(batch)})
        meter.close()
        spillcache.open("history.zarr")["loss"][-100:]

    Args:
        log_interval: log batch 0 and every batch whose number is a multiple of this.
        silent: record, but log nothing.
        logger: has `log(record, step_id=, category=)` and `log_config(config)`. `None` uses `logging`.
        path: where to keep the history. `None` makes it temporary.
        **cache_options: passed to `SpillCache`. `mode="a"` goes on from a stored history.
    """

    def __init__(
        self,
        log_interval: int = 100,
        silent: bool = False,
        logger: Any = None,
        *,
        path: str | os.PathLike[str] | None = None,
        **cache_options: Any,
    ) -> None:
        if log_interval < 1:
            raise ValueError(f"log_interval must be at least 1, but is {log_interval}")
        self.log_interval = log_interval
        self.silent = silent
        self.logger = _TextLogger() if logger is None else logger

        self._path, self._options = path, cache_options
        self._cache = SpillCache(path, **cache_options)
        self._regular: list[str] | None = None  # The names of the first values that were ever stored.
        self._closed = False

        self.batch_id = self._cache.num_samples
        ends = self._cache.view().fields.get(f"{_OWN}/epoch_end")
        self.epoch2batch = [0] if ends is None else [0, *map(int, ends[:])]
        self.epoch_id = self.start_epoch = self.end_epoch = len(self.epoch2batch) - 1

        self._held: list[dict[str, float | torch.Tensor]] = []
        self._num_held = 0
        self._epoch_sums: dict[str, float] = defaultdict(float)
        self._epoch_counts: dict[str, int] = defaultdict(int)
        self._run_began = self._epoch_began = time.perf_counter()

    @property
    def records(self) -> dict[str, Any]:
        """Every value so far, as a lazy float64 array for each name."""
        self._store()
        return {name: field.joined for name, field in self._stored().items()}

    def update(self, record: Mapping[str, Any]) -> None:
        """Record one batch's scalars: numbers, or tensors of one element on any device."""
        self._check_open()
        values = {name: _scalar(name, value) for name, value in record.items()}
        due = self.batch_id % self.log_interval == 0
        if due:
            self.log(record, category="train/batch")
        self._held.append(values)
        self._num_held += len(values) + 1
        self.batch_id += 1
        if (due and not self.silent) or self._num_held >= _MAX_HELD:
            self._store()

    def step(self) -> None:
        """End an epoch: commit the history, report the speed, and log each name's mean."""
        self._check_open()
        self._store(ends_epoch=True)
        if self._path is not None:
            self._cache.flush()
        self.epoch_id += 1
        self.epoch2batch.append(self.batch_id)
        means = {name: total / self._epoch_counts[name] for name, total in self._epoch_sums.items()}
        self._epoch_sums.clear()
        self._epoch_counts.clear()

        now = time.perf_counter()
        if not self.silent:
            self._report(now)
        self._epoch_began = now
        self.log(means, category="train/epoch")

    def __call__(self, num_epoch: int) -> Iterator[int]:
        """Yield the numbers of the next `num_epoch` epochs, and call `step()` after each."""
        self.start_epoch, self.end_epoch = self.epoch_id, self.epoch_id + num_epoch
        self._run_began = self._epoch_began = time.perf_counter()
        for epoch in range(self.start_epoch, self.end_epoch):
            if not self.silent:
                _log.warning("Epoch %d begin", epoch)
            yield epoch
            if not self.silent:
                _log.warning("Epoch %d end", epoch)
            self.step()

    def log(self, record: Mapping[str, Any], category: str = "train/batch") -> None:
        """Pass a record to the logger, with `batch_id` or `epoch_id` as its step to match the category."""
        if not category.endswith(("batch", "epoch")):
            raise ValueError(f"a category ends in 'batch' or 'epoch', like 'valid/epoch'; got {category!r}")
        if not self.silent:
            step_id = self.batch_id if category.endswith("batch") else self.epoch_id
            self.logger.log(record, step_id=step_id, category=category)

    def log_config(self, config: Mapping[str, Any]) -> None:
        """Pass the hyperparameters to the logger."""
        if not self.silent:
            self.logger.log_config(config)

    def close(self) -> None:
        """Store the last values and finish the cache. `records` stays readable."""
        self._store()
        self._cache.close()
        self._closed = True

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this Meter is closed")

    def _store(self, ends_epoch: bool = False) -> None:
        """Move the held values to the cache. Nothing else in the meter waits for a device."""
        if not self._held and not ends_epoch:
            return
        columns: dict[str, list[float]] = defaultdict(list)
        for values in self._held:
            for name, value in values.items():
                columns[name].append(float(value))
        counters = {
            "batch_id": np.arange(self.batch_id - len(self._held), self.batch_id),
            "epoch_end": np.array([self.batch_id] if ends_epoch else [], dtype=np.int64),
        }
        if self._regular is None:
            self._regular = self._declare(columns)
        batch = {name: np.array(columns.get(name, []), np.float64) for name in (*self._regular, *columns)}
        self._cache.append({**batch, _OWN: counters})
        self._held, self._num_held = [], 0
        for name, column in columns.items():
            self._epoch_sums[name] += sum(column)
            self._epoch_counts[name] += len(column)

    def _stored(self) -> dict[str, Any]:
        fields = self._cache.view().fields
        return {name: field for name, field in fields.items() if not name.startswith(f"{_OWN}/")}

    def _declare(self, names: Iterable[str]) -> list[str]:
        """Reopen the cache, now that the regular names are known, and return them.

        Each name is a field of its own length. Only an optional field may join a cache later, and it reads
        as ragged, so the names that are there from the start are declared as plain arrays.
        """
        if self._cache.num_batches:
            names = [name for name, field in self._stored().items() if isinstance(field, LazyArray)]
        fields = {f"{_OWN}/batch_id": Field(), **(self._options.get("fields") or {})}
        fields.setdefault("*", Field(per_sample=False, optional=True))
        for name in (*names, f"{_OWN}/epoch_end"):
            fields.setdefault(name, Field(per_sample=False))
        self._cache.close()
        options: dict[str, Any] = self._options | {"fields": fields, "mode": "a"}
        self._cache = SpillCache(self._path, **options)
        return list(names)

    def _report(self, now: float) -> None:
        # At warning level, as in torchdrug, so that it shows where logging was never set up.
        duration_s = now - self._epoch_began
        _log.warning("duration: %.2f s", duration_s)
        _log.warning("speed: %.2f batch / sec", (self.epoch2batch[-1] - self.epoch2batch[-2]) / duration_s)
        if self.epoch_id <= self.end_epoch:  # A bare step() has no known end.
            epoch_s = (now - self._run_began) / (self.epoch_id - self.start_epoch)
            _log.warning("ETA: %s", timedelta(seconds=round(epoch_s * (self.end_epoch - self.epoch_id))))
        if torch.cuda.is_available():
            _log.warning("max GPU memory: %.1f MiB", torch.cuda.max_memory_allocated() / 2**20)
            torch.cuda.reset_peak_memory_stats()


def _scalar(name: str, value: Any) -> float | torch.Tensor:
    """A copy of one value, made without waiting for its device."""
    if name == _OWN or str(name).startswith(f"{_OWN}/"):
        raise ValueError(f"{name!r} is where the meter keeps its counters: give the record another name")
    if isinstance(value, torch.Tensor | np.ndarray):
        if np.prod(value.shape) != 1:
            raise ValueError(f"record {name!r} must be one number, but has shape {tuple(value.shape)}")
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return value.detach().clone()
        value = value.item()
    if not hasattr(value, "__float__"):
        raise TypeError(f"record {name!r} must be a real number, but is a {type(value).__name__}")
    return float(value)


class _TextLogger:
    """The logger of a meter that was given none."""

    def log(self, record: Mapping[str, Any], step_id: int, category: str) -> None:
        values = ", ".join(f"{name}: {float(_scalar(name, value)):g}" for name, value in record.items())
        _log.warning("%s %d | %s", category, step_id, values)

    def log_config(self, config: Mapping[str, Any]) -> None:
        _log.warning("config: %s", config)
