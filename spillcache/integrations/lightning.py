"""A Lightning callback that writes what a module's steps return to a cache."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spillcache import CacheExistsError, SchemaError, SpillCache, remove
from spillcache._base import checks
from spillcache._base.errors import is_about_index
from spillcache._base.extras import require
from spillcache._predict.loaders import Order, batch_sampler_of, follows_its_sampler, length_of, restarted
from spillcache.integrations._numbered import check_options, last_run, require_no_runs
from spillcache.integrations._tap import Tap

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

_STEPS = {"predict": "predict_step", "validate": "validation_step", "test": "test_step"}
_WITHOUT_INDEX = "To store the rows as they come, use SpillWriter(path, index=False)."


class SpillWriter(_PredictionWriter):
    """Write predictions to a cache, in data-set order and without repeats, from any number of ranks.

        trainer = Trainer(callbacks=[SpillWriter("preds.zarr", budget_gb=2)])
        trainer.predict(model, loader, return_predictions=False)
        preds = spillcache.open("preds.zarr")

    Args:
        path: the cache, which all ranks must be able to reach. Several loaders write at `path/0`,
            `path/1` and so on.
        stages: any of "predict", "validate" and "test". With more than "predict", each run has its cache at
            `path/<stage>/<n>`, with its `epoch` and `step` in `attrs`. "validate" includes the validation
            during `fit`, but not the sanity check.
        index: take each sample's position from the loader's sampler. `False` stores the rows as they come,
            for a sampler that repeats samples or gives other keys, or a collate that drops or sorts them.
        **cache_options: passed to `SpillCache`. `mode="w"` also works with several ranks. `mode="a"` numbers
            on from the last run, and is refused for "predict" alone.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        stages: Iterable[str] = ("predict",),
        index: bool = True,
        **cache_options: Any,
    ) -> None:
        super().__init__(write_interval="batch")
        if not isinstance(index, bool):
            raise TypeError(f"index must be True or False, got {index!r}")
        stages = [stages] if isinstance(stages, str) else list(stages)
        self._stages = {checks.one_of("each of stages", stage, tuple(_STEPS)) for stage in stages or [""]}
        self._numbered = self._stages != {"predict"}
        check_options(cache_options)
        self._mode = cache_options.pop("mode", "x")
        if self._mode == "a" and not self._numbered:
            raise ValueError(
                "SpillWriter cannot take mode='a': Lightning would compute every sample again, and the old "
                "values would be the ones read. Pass mode='w', or resume with spillcache.predict."
            )
        self._path = Path(path).expanduser().absolute()
        if self._mode == "x" and self._numbered:  # Now, since the first run may come after hours of training.
            for stage in self._stages:
                require_no_runs(self._path / stage)
        self._index = index
        self._options = cache_options
        self._num_runs: Counter[str] = Counter()
        self._caches: dict[int, SpillCache] = {}  # The open ones, by loader.
        self._loaders: list[Any] = []
        self._world_size = 1
        self._samplers: list[Any] = []  # Each loader's batch sampler, or None if it is not to be followed.

    @property
    def state_key(self) -> str:
        """Tells apart two writers on one trainer."""
        return f"{type(self).__qualname__}[{self._path}]"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Warn if this call of the trainer writes nothing, or else get ready to learn the indices."""
        call = getattr(stage, "value", stage)
        stage = "validate" if call == "fit" else call
        if stage not in self._stages:
            warnings.warn(
                f"SpillWriter writes nothing during {call}, since its stages are {sorted(self._stages)}. To "
                f"store what {_STEPS[stage]} returns, add {stage!r} to stages=.",
                stacklevel=2,
            )
        elif stage == "predict":
            super().setup(trainer, pl_module, call)
        elif self._index:
            _tap_loaders(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _leave_loaders(trainer)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        if "predict" in self._stages:
            _warn_if_kept_in_ram(trainer)
            loaders = _PACKAGES[0].utilities.CombinedLoader(trainer.predict_dataloaders, "sequential")
            self._start(trainer, "predict", loaders.flattened)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if "validate" in self._stages and not trainer.sanity_checking:
            self._start(trainer, "validate", _evaluated(trainer))

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if "test" in self._stages:
            self._start(trainer, "test", _evaluated(trainer))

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
        if self._caches:
            # Without this attribute, `batch_indices` is empty or another loader's. It appears only once the
            # loader has started, so it cannot be looked for in `on_predict_start`.
            followed = hasattr(self._samplers[dataloader_idx], "seen_batch_indices")
            self._store(dataloader_idx, prediction, batch_indices if followed else None)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Store one batch. Outputs of `None` are left out."""
        if self._caches:
            tap = self._samplers[dataloader_idx]
            self._store(dataloader_idx, outputs, tap.indices(batch_idx) if isinstance(tap, Tap) else None)

    on_test_batch_end = on_validation_batch_end

    def on_predict_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Finish the caches, and wait until every rank has, so that any of them can open the result."""
        if self._caches:
            self._close_before(len(self._loaders))
            self._loaders, self._samplers = [], []
            trainer.strategy.barrier()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._caches and not self._caches[max(self._caches)].num_batches:
            step = _STEPS["test" if trainer.testing else "validate"]
            warnings.warn(f"{step} returned nothing, so SpillWriter's cache is empty.", stacklevel=2)
        self.on_predict_epoch_end(trainer, pl_module)

    on_test_epoch_end = on_validation_epoch_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Commit the whole batches, and leave the open caches unfinished."""
        _leave_loaders(trainer)
        caches = ExitStack()
        while self._caches:
            caches.push(self._caches.popitem()[1])
        caches.__exit__(type(exception), exception, exception.__traceback__)

    def _start(self, trainer: Any, stage: str, loaders: list[Any]) -> None:
        """Open every loader's cache, so that a path in use fails before any work is done."""
        self._loaders, self._world_size = loaders, trainer.world_size
        self._samplers = [_batch_sampler(loader) if self._index else None for loader in loaders]
        root, options = self._path, self._options
        if self._numbered:
            # The folder is asked, since a spawned process does not know of the runs of the one before.
            number = self._num_runs[stage] if self._mode == "w" else last_run(root / stage) + 1
            self._num_runs[stage] += 1
            root = root / stage / str(trainer.strategy.broadcast(number))
            attrs = {"epoch": trainer.current_epoch, "step": trainer.global_step}
            options = options | {"attrs": attrs | dict(options.get("attrs") or {})}
        self._make_room(trainer, root)
        for number in range(len(loaders)):
            path = root if len(loaders) == 1 else root / str(number)
            self._caches[number] = SpillCache(
                path, rank=trainer.global_rank, world_size=trainer.world_size, **options
            )

    def _store(self, loader: int, outputs: Any, index: Any) -> None:
        self._close_before(loader)  # Loaders run in turn, so one budget serves them all.
        if outputs is None:
            return
        cache, given = self._caches[loader], self._loaders[loader]
        if self._index and not cache.num_batches and _keeps_its_turn(given):
            _warn_of_order(given, index is not None, self._world_size)
        try:
            cache.append(outputs, index=index)
        except SchemaError as error:
            if index is not None and is_about_index(error):
                error.add_note(f"The index comes from the loader's sampler. {_WITHOUT_INDEX}")
            raise

    def _make_room(self, trainer: Any, root: Path) -> None:
        """Refuse or remove an earlier run's caches, which may be of another number of loaders."""
        trainer.strategy.barrier()  # A slower rank may still be reading a cache that is about to go.
        names = os.listdir(root) if root.is_dir() else []
        if names and self._mode != "w":
            raise CacheExistsError(
                f"{root} is not empty. Choose another path, or pass mode='w' to replace the caches there."
            )
        if names and trainer.global_rank == 0:
            several = all(name.isdecimal() for name in names)  # A cache always holds other names too.
            for path in [root / name for name in names] if several else [root]:
                remove(path)
        trainer.strategy.barrier()

    def _close_before(self, loader: int) -> None:
        for number in [number for number in self._caches if number < loader]:
            self._caches[number].close()
            _warn_of_repeats(self._caches.pop(number))


def _tap_loaders(trainer: Any) -> None:
    """Lightning gives indices only to `predict`, and starts the other loaders before any callback sees them.

    So they are tapped in the strategy's hook for loaders, once Lightning has put in its distributed sampler.
    """
    process = trainer.strategy.process_dataloader

    def tapped(loader: Any) -> Any:
        if not trainer.training and follows_its_sampler(loader):
            sampler = batch_sampler_of(loader)
            if not isinstance(sampler, Tap):
                loader = restarted(loader, Tap(sampler))
        return process(loader)

    trainer.strategy.process_dataloader = tapped


def _leave_loaders(trainer: Any) -> None:
    if getattr(trainer.strategy.process_dataloader, "__module__", None) == __name__:
        del trainer.strategy.process_dataloader


def _evaluated(trainer: Any) -> list[Any]:
    """The loaders that take turns. Those that are drawn from together count as one, which has no sampler."""
    combined = trainer._active_loop._combined_loader
    return list(combined.flattened) if combined._mode == "sequential" else [combined]


def _keeps_its_turn(loader: Any) -> bool:
    return getattr(loader, "in_order", True) or not loader.num_workers


def _batch_sampler(loader: Any) -> Any:
    """The loader's batch sampler, if it has one and gives the batches in that order."""
    if _keeps_its_turn(loader):
        return batch_sampler_of(loader)
    warnings.warn(
        "With in_order=False, Lightning cannot tell which samples a batch holds. Predictions are stored "
        "as they arrive, and not in data-set order.",
        stacklevel=2,
    )
    return None


def _warn_of_order(loader: Any, indexed: bool, world_size: int) -> None:
    if not indexed:
        Order(loader).warn_unless_the_data_sets("If that is meant, pass index=False.", stacklevel=2)
    elif not follows_its_sampler(loader):
        warnings.warn(
            f"{type(loader).__name__} has an __iter__ of its own. Unless that gives its sampler's batches in "
            f"turn, samples are put at the wrong positions. {_WITHOUT_INDEX}",
            stacklevel=2,
        )
    elif world_size > 1 and _draws_all(loader):
        warnings.warn(
            "This rank's sampler covers its whole data set, so the ranks' indices coincide, and each is read "
            "back once. If every rank has a data set of its own, use SpillWriter(path, index=False).",
            stacklevel=2,
        )


def _draws_all(loader: Any) -> bool:
    drawn = length_of(getattr(batch_sampler_of(loader), "sampler", None)) or 0
    return drawn > 1 and drawn == length_of(loader.dataset)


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
