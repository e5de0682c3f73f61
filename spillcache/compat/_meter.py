"""torchdrug's `Meter`, with its history in a cache.

Reading a scalar from a GPU waits for all the work queued there. So values stay on their device until the
meter logs, when the logger has to wait anyway, and go to the cache together.
"""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, SupportsFloat

import numpy as np
import torch

from spillcache._store.files.store import Location
from spillcache.compat._history import OWN, History

_log = logging.getLogger("spillcache.compat")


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
        path: Location | None = None,
        **cache_options: Any,
    ) -> None:
        if log_interval < 1:
            raise ValueError(f"log_interval must be at least 1, but is {log_interval}")
        self.log_interval = log_interval
        self.silent = silent
        self.logger = _TextLogger() if logger is None else logger

        self._history = History(path, cache_options)
        self._begun = self._closed = False

        self.batch_id = len(self._history)
        self.epoch2batch = [0, *self._history.epoch_ends()]
        self.epoch_id = self.start_epoch = self.end_epoch = len(self.epoch2batch) - 1
        self._run_began = self._epoch_began = time.perf_counter()

    @property
    def records(self) -> dict[str, Any]:
        """Every value so far, as a lazy float64 array for each name."""
        self._history.store()
        return {name: field.joined for name, field in self._history.fields().items()}

    def update(self, record: Mapping[str, object]) -> None:
        """Record one batch's scalars: numbers, or tensors of one element on any device."""
        values = {name: _scalar(name, value) for name, value in record.items()}
        self._prepare(values)
        due = self.batch_id % self.log_interval == 0
        if due:
            self.log(record, category="train/batch")
        self.batch_id += 1
        self._history.hold(values)
        if due and not (self.silent and self._history.would_wait()):
            self._history.store()

    def step(self) -> None:
        """End an epoch: commit the history, report the speed, and log each name's mean."""
        self._prepare(())
        means = self._history.end_epoch()
        self.epoch_id += 1
        self.epoch2batch.append(self.batch_id)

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

    def log(self, record: Mapping[str, object], category: str = "train/batch") -> None:
        """Pass a record to the logger, with `batch_id` or `epoch_id` as its step to match the category."""
        if not category.endswith(("batch", "epoch")):
            raise ValueError(f"a category ends in 'batch' or 'epoch', like 'valid/epoch'; got {category!r}")
        if not self.silent:
            step_id = self.batch_id if category.endswith("batch") else self.epoch_id
            self.logger.log(record, step_id=step_id, category=category)

    def log_config(self, config: Mapping[str, object]) -> None:
        """Pass the hyperparameters to the logger."""
        if not self.silent:
            self.logger.log_config(config)

    def close(self) -> None:
        """Store the last values and finish the cache. `records` stays readable."""
        self._history.close()
        self._closed = True

    def _prepare(self, names: Iterable[str]) -> None:
        """Get ready to record. The first call settles which names are plain arrays."""
        if self._closed:
            raise ValueError("this Meter is closed")
        if not self._begun:
            self._history.declare(names)
            # At exit the newest finalizer runs first, so this one comes before the cache's own.
            weakref.finalize(self, self._history.rescue)
            self._begun = True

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


def _scalar(name: str, value: object) -> float | torch.Tensor:
    """A copy of one value, made without waiting for its device."""
    if name == OWN or str(name).startswith(f"{OWN}/"):
        raise ValueError(f"{name!r} is where the meter keeps its counters: give the record another name")
    if isinstance(value, torch.Tensor | np.ndarray):
        if np.prod(value.shape) != 1:
            raise ValueError(f"record {name!r} must be one number, but has shape {tuple(value.shape)}")
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return value.detach().clone()
        value = value.item()
    if not isinstance(value, SupportsFloat):
        raise TypeError(f"record {name!r} must be a real number, but is a {type(value).__name__}")
    return float(value)


class _TextLogger:
    """The logger of a meter that was given none."""

    def log(self, record: Mapping[str, object], step_id: int, category: str) -> None:
        values = ", ".join(f"{name}: {float(_scalar(name, value)):g}" for name, value in record.items())
        _log.warning("%s %d | %s", category, step_id, values)

    def log_config(self, config: Mapping[str, object]) -> None:
        _log.warning("config: %s", config)
