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

from spillcache import CacheExistsError, SchemaError, SpillCache, remove
from spillcache._base.errors import is_about_index
from spillcache._extras import require
from spillcache.integrations._numbered import check_options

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

_WITHOUT_INDEX = "To store the rows as they come, use SpillWriter(path, index=False)."


class SpillWriter(_PredictionWriter):
    """Write predictions to a cache, in data-set order and without repeats, from any number of ranks.

        trainer = Trainer(callbacks=[SpillWriter("preds.zarr", budget_gb=2)])
        trainer.predict(model, loader, return_predictions=False)
        preds = spillcache.open("preds.zarr")

    Args:
        path: the cache, which all ranks must be able to reach. Several loaders write at `path/0`,
            `path/1` and so on.
        index: take each sample's position from the loader's sampler. `False` stores the rows as they come,
            for a sampler that repeats samples or gives other keys, or a collate that drops or sorts them.
        **cache_options: passed to `SpillCache`. `mode="w"` also works with several ranks, and `mode="a"`
            is refused.
    """

    def __init__(self, path: str | os.PathLike[str], *, index: bool = True, **cache_options: Any) -> None:
        super().__init__(write_interval="batch")
        if not isinstance(index, bool):
            raise TypeError(f"index must be True or False, got {index!r}")
        check_options(cache_options)
        self._mode = cache_options.pop("mode", "x")
        if self._mode == "a":
            raise ValueError(
                "SpillWriter cannot take mode='a': Lightning would compute every sample again, and the old "
                "values would be the ones read. Pass mode='w', or resume with spillcache.predict."
            )
        self._path = Path(path).expanduser().absolute()
        self._index = index
        self._options = cache_options
        self._caches: dict[int, SpillCache] = {}  # The open ones, by loader.
        self._samplers: list[Any] = []  # Each loader's batch sampler, or None if it is not to be followed.

    @property
    def state_key(self) -> str:
        """Tells apart two writers on one trainer."""
        return f"{type(self).__qualname__}[{self._path}]"

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        """Open every loader's cache, so that a path in use fails before any work is done."""
        _warn_if_kept_in_ram(trainer)
        loaders = _PACKAGES[0].utilities.CombinedLoader(trainer.predict_dataloaders, "sequential").flattened
        self._samplers = [_batch_sampler(loader) if self._index else None for loader in loaders]
        self._make_room(trainer)
        for number in range(len(loaders)):
            path = self._path if len(loaders) == 1 else self._path / str(number)
            self._caches[number] = SpillCache(
                path, rank=trainer.global_rank, world_size=trainer.world_size, **self._options
            )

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
        if prediction is None:
            return
        # Without this attribute, `batch_indices` is empty or another loader's. It appears only once the
        # loader has started, so it cannot be looked for in `on_predict_start`.
        index = batch_indices if hasattr(self._samplers[dataloader_idx], "seen_batch_indices") else None
        try:
            self._caches[dataloader_idx].append(prediction, index=index)
        except SchemaError as error:
            if index is not None and is_about_index(error):
                error.add_note(f"The index comes from the loader's sampler. {_WITHOUT_INDEX}")
            raise

    def on_predict_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Finish the caches, and wait until every rank has, so that any of them can open the result."""
        self._close_before(len(self._samplers))
        trainer.strategy.barrier()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Commit the whole batches, and leave the open caches unfinished."""
        caches = ExitStack()
        while self._caches:
            caches.push(self._caches.popitem()[1])
        caches.__exit__(type(exception), exception, exception.__traceback__)

    def _make_room(self, trainer: Any) -> None:
        """Refuse or remove an earlier run's caches, which may be of another number of loaders."""
        trainer.strategy.barrier()  # A slower rank may still be reading a cache that is about to go.
        names = os.listdir(self._path) if self._path.is_dir() else []
        if names and self._mode == "x":
            raise CacheExistsError(
                f"{self._path} is not empty. Choose another path, or pass mode='w' to replace the "
                "predictions there."
            )
        if names and trainer.global_rank == 0:
            several = all(name.isdecimal() for name in names)  # A cache always holds other names too.
            for path in [self._path / name for name in names] if several else [self._path]:
                remove(path)
        trainer.strategy.barrier()

    def _close_before(self, loader: int) -> None:
        for number in [number for number in self._caches if number < loader]:
            self._caches[number].close()
            _warn_of_repeats(self._caches.pop(number))


def _batch_sampler(loader: Any) -> Any:
    """The loader's batch sampler, if it has one and gives the batches in that order."""
    if getattr(loader, "in_order", True) or not loader.num_workers:
        return getattr(loader, "batch_sampler", None)
    warnings.warn(
        "With in_order=False, Lightning cannot tell which samples a batch holds. Predictions are stored "
        "as they arrive, and not in data-set order.",
        stacklevel=2,
    )
    return None


def _warn_of_repeats(cache: SpillCache) -> None:
    """A `DistributedSampler`'s padding never warns, since it repeats another rank's samples."""
    if repeats := cache.num_samples - cache.view().num_samples:
        warnings.warn(
            f"The sampler gave {repeats:,} repeated samples, and each is read back once. {_WITHOUT_INDEX}",
            stacklevel=2,
        )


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
