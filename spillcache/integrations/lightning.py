"""A Lightning callback that writes what `predict_step` returns to a cache."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spillcache import SpillCache
from spillcache._extras import require
from spillcache.integrations._runs import Ranks, check_options, open_part

__all__ = ["SpillWriter"]

# Lightning ships under two names with separate classes, and a trainer gives indices only to subclasses of
# its own BasePredictionWriter. So the writer derives from each that is installed.
_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_PACKAGES = [import_module(module) for package, module in _NAMES.items() if find_spec(package)] or [
    require("lightning.pytorch", "lightning")
]
_WRITERS = tuple(package.callbacks.BasePredictionWriter for package in _PACKAGES)

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import BasePredictionWriter as _PredictionWriter
else:
    _PredictionWriter = type("_PredictionWriter", _WRITERS, {})


class SpillWriter(_PredictionWriter):
    """Write predictions to a cache, in data-set order and without repeats, from any number of ranks.

        trainer = Trainer(callbacks=[SpillWriter("preds.zarr", budget_gb=2)])
        trainer.predict(model, loader, return_predictions=False)
        preds = spillcache.open("preds.zarr")

    Args:
        path: the cache, which all ranks must be able to reach. Several loaders write at `path/0`,
            `path/1` and so on.
        **cache_options: passed to `SpillCache`. Here `mode="w"` also works with several ranks.
    """

    def __init__(self, path: str | os.PathLike[str], **cache_options: Any) -> None:
        super().__init__(write_interval="batch")
        check_options(cache_options)
        self._path = Path(path).expanduser().absolute()
        self._options = cache_options
        self._caches: dict[int, SpillCache] = {}  # The open ones, by loader.
        self._indexed: list[bool] = []

    @property
    def state_key(self) -> str:
        """Tells apart two writers on one trainer."""
        return f"{type(self).__qualname__}[{self._path}]"

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        """Open every loader's cache, so that a path in use fails before any work is done."""
        _warn_if_kept_in_ram(trainer)
        loaders = _PACKAGES[0].utilities.CombinedLoader(trainer.predict_dataloaders, "sequential").flattened
        self._indexed = [_has_indices(loader) for loader in loaders]
        ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.barrier)
        for number in range(len(loaders)):
            path = self._path if len(loaders) == 1 else self._path / str(number)
            self._caches[number] = open_part(path, ranks, self._options)

    def write_on_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """Store one batch. A prediction of `None` is left out."""
        self._close_before(dataloader_idx)  # Loaders run in turn, so one budget serves them all.
        if prediction is not None:
            index = batch_indices if self._indexed[dataloader_idx] else None
            self._caches[dataloader_idx].append(prediction, index=index)

    def on_predict_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Finish the caches, and wait until every rank has, so that any of them can open the result."""
        self._close_before(len(self._indexed))
        trainer.strategy.barrier()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Commit the whole batches, and leave the open caches unfinished."""
        caches = ExitStack()
        while self._caches:
            caches.push(self._caches.popitem()[1])
        caches.__exit__(type(exception), exception, exception.__traceback__)

    def _close_before(self, loader: int) -> None:
        for number in [number for number in self._caches if number < loader]:
            self._caches[number].close()
            del self._caches[number]


def _has_indices(loader: Any) -> bool:
    """Whether `batch_indices` describes this loader's batches. If not, it is empty or another loader's."""
    if not hasattr(getattr(loader, "batch_sampler", None), "seen_batch_indices"):
        return False
    if getattr(loader, "in_order", True) or not loader.num_workers:
        return True
    warnings.warn(
        "With in_order=False, Lightning cannot tell which samples a batch holds. Predictions are stored "
        "as they arrive, and not in data-set order.",
        stacklevel=2,
    )
    return False


def _warn_if_kept_in_ram(trainer: Any) -> None:
    if trainer.predict_loop.return_predictions:
        warnings.warn(
            "Lightning is also keeping every prediction in RAM. Pass return_predictions=False to "
            "trainer.predict().",
            stacklevel=2,
        )
    for callback in trainer.callbacks:
        if isinstance(callback, _WRITERS) and callback.interval.on_epoch:
            warnings.warn(
                f"Lightning is also keeping every prediction in RAM, because {type(callback).__name__} has "
                f"write_interval={callback.interval.value!r}. Remove it, or use write_interval='batch'.",
                stacklevel=2,
            )
