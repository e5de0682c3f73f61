"""A Lightning callback that writes what a module's steps return to a cache."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from spillcache import CacheExistsError, SpillCache
from spillcache._base import checks
from spillcache._base.errors import index_refusal
from spillcache._base.extras import require
from spillcache._predict.loading import agreement, loaders, tracing
from spillcache._predict.store import Facts
from spillcache._store.files.store import Location
from spillcache.integrations._numbered import Destination, EarlierRuns, Peers, checked

__all__ = ["SpillWriter"]

# Lightning ships under two names with separate classes, and a trainer takes only callbacks of its own. So the
# writer derives from each that is installed.
_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_PACKAGES = [import_module(module) for package, module in _NAMES.items() if find_spec(package)] or [
    require("lightning.pytorch", "lightning")
]
_WRITERS = tuple(package.callbacks.BasePredictionWriter for package in _PACKAGES)

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import BasePredictionWriter as _PredictionWriter
else:
    _PredictionWriter = type("_PredictionWriter", _WRITERS, {})

_STEPS = {"predict": "predict_step", "validate": "validation_step", "test": "test_step"}
_WAYS_OUT = (
    "The index comes from the loader's sampler. To store the rows as they come, use "
    "SpillWriter(path, index=False)."
)


class SpillWriter(_PredictionWriter):
    """Write predictions to a cache, in data-set order and without repeats, from any number of ranks.

        trainer = Trainer(callbacks=[SpillWriter("preds.zarr", budget_gb=2)])
        trainer.predict(model, loader, return_predictions=False)
        preds = spillcache.open("preds.zarr")

    Args:
        path: the cache, at a folder or a URL that all ranks can reach. Several loaders write at `path/0`,
            `path/1` and so on.
        stages: any of "predict", "validate" and "test". With more than "predict", each run has its cache at
            `path/<stage>/<n>`, with its `epoch` and `step` in `attrs`. "validate" includes the validation
            during `fit`, but not the sanity check.
        index: take each sample's position from the loader's sampler. `False` stores the rows as they come,
            for a sampler that repeats samples or gives other keys, or a collate that drops them.
        **cache_options: passed to `SpillCache`. `mode="w"` also works with several ranks. `mode="a"` numbers
            on from the last run, and is refused for "predict" alone.
    """

    def __init__(
        self,
        path: Location,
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
        self._options = checked(cache_options)
        self._mode = self._options.pop("mode", "x")
        if self._mode == "a" and not self._numbered:
            raise ValueError(
                "SpillWriter cannot take mode='a': Lightning would compute every sample again, and the old "
                "values would be the ones read. Pass mode='w', or resume with spillcache.predict."
            )
        self._place = Destination.at(path, cache_options)
        # Now, since the first run may come after hours of training.
        numbered = self._stages if self._numbered else ()
        self._earlier = {stage: EarlierRuns(self._place / stage, self._mode) for stage in numbered}
        self._index = index
        self._due: tuple[str, int] | None = (
            None  # A run's stage and its count of caches, until they are open.
        )
        self._caches: dict[int, SpillCache] = {}  # The open ones, by loader.
        self._loaders: dict[int, loaders.Loader] = {}  # Those that are traced.
        self._drawn: tracing.Drawn | None = None  # The current batch's samples.

    @property
    def state_key(self) -> str:
        """Tells apart two writers on one trainer."""
        return f"{type(self).__qualname__}[{self._place.path}]"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Warn if this call of the trainer writes nothing, or else get ready to learn the indices."""
        call = getattr(stage, "value", stage)
        stage = "validate" if call == "fit" else call
        if stage not in self._stages:
            warnings.warn(
                f"SpillWriter writes nothing during {call}, since its stages are {sorted(self._stages)}. To "
                f"store what {_STEPS[stage]} returns, add {stage!r} to stages=.",
                stacklevel=2,
            )
        elif self._index:
            _trace_loaders(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _leave_loaders(trainer)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if "predict" in self._stages:
            _warn_if_kept_in_ram(trainer)
            self._start(trainer, "predict")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if "validate" in self._stages and not trainer.sanity_checking:
            self._start(trainer, "validate")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if "test" in self._stages:
            self._start(trainer, "test")

    def on_predict_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Learn the batch's samples, before the step can change it."""
        self._drawn = None
        if (loader := self._loaders.get(dataloader_idx)) is None:
            return
        writers = (each for each in vars(trainer)["callbacks"] if isinstance(each, SpillWriter))
        first = next(each for each in writers if dataloader_idx in each._loaders)
        if first is not self:  # A batch can be asked about only once.
            self._drawn = first._drawn
            return
        trace = tracing.trace_of(loader)
        assert trace is not None
        if not batch_idx and loaders.is_sequential(loader) and not trace.knows(batch):
            del self._loaders[dataloader_idx]  # Its own __iter__ makes other batches, of samples in order.
            return
        with tracing.explained(_WAYS_OUT):
            self._drawn = trace.next(batch)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: object,
        batch_indices: Sequence[int] | None,
        batch: object,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """Store one batch. A prediction of `None` is left out."""
        self._store(trainer, dataloader_idx, prediction)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Store one batch. Outputs of `None` are left out."""
        self._store(trainer, dataloader_idx, outputs)

    on_test_batch_end = on_validation_batch_end

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Finish the caches, and wait until every rank has, so that any of them can open the result."""
        self._open(trainer)
        if self._caches:
            self._close_before(max(self._caches) + 1)
            self._loaders = {}
            trainer.strategy.barrier()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer)
        if self._caches and not self._caches[max(self._caches)].num_batches:
            step = _STEPS["test" if trainer.testing else "validate"]
            warnings.warn(f"{step} returned nothing, so SpillWriter's cache is empty.", stacklevel=2)
        self.on_predict_epoch_end(trainer, pl_module)

    on_test_epoch_end = on_validation_epoch_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Commit the whole batches, and leave the open caches unfinished."""
        _leave_loaders(trainer)
        caches, self._loaders, self._due = contextlib.ExitStack(), {}, None
        while self._caches:
            caches.push(self._caches.popitem()[1])
        caches.__exit__(type(exception), exception, exception.__traceback__)

    def _start(self, trainer: Trainer, stage: str) -> None:
        loop: Any = trainer._active_loop
        combined = loop._combined_loader
        # Loaders that are drawn from together share a cache, whose rows have no index.
        flat = combined.flattened
        groups = [[each] for each in flat] if combined._mode == "sequential" else [flat]
        with tracing.explained(_WAYS_OUT):
            self._loaders = {n: g[0] for n, g in enumerate(groups) if self._index and _is_indexed(trainer, g)}
        self._due = stage, len(groups)
        # A path that is in use should fail before any work is done, but not be cleared before a step works.
        if self._mode != "w":
            self._open(trainer)

    def _open(self, trainer: Trainer) -> None:
        """Open every loader's cache, unless that is done. All ranks must call it."""
        if self._due is None:
            return
        (stage, count), self._due = self._due, None
        place, options = self._make_room(trainer, stage), self._options
        if self._numbered:
            attrs = {"epoch": trainer.current_epoch, "step": trainer.global_step}
            options = options | {"attrs": attrs | dict(options.get("attrs") or {})}
        ranks = Peers(trainer.global_rank, trainer.world_size)
        for number in range(count):
            self._caches[number] = (place if count == 1 else place / number).open(ranks, options)

    def _store(self, trainer: Trainer, loader: int, outputs: object) -> None:
        self._open(trainer)
        self._close_before(loader)  # Loaders run in turn, so one budget serves them all.
        drawn = self._drawn
        if self._caches and outputs is not None and (drawn is None or drawn.real.any()):
            with tracing.explained(_WAYS_OUT):
                self._caches[loader].append(outputs, index=drawn and drawn.positions)

    def _make_room(self, trainer: Trainer, stage: str) -> Destination:
        """The place of this run. An earlier one there may be of another number of loaders."""
        place, number = self._place, 0
        trainer.strategy.barrier()  # A slower rank may still be reading a cache that is about to go.
        if not self._numbered and self._mode != "w" and place.names():
            raise CacheExistsError(
                f"{place.path} is not empty. Choose another path, or pass mode='w' to replace what is there."
            )
        if trainer.global_rank == 0 and self._numbered:
            self._earlier[stage].make_room()
            # The place is asked, since a spawned process does not know of the runs of the one before.
            number = max((place / stage).numbers(), default=-1) + 1
        elif trainer.global_rank == 0:
            place.clear()
        trainer.strategy.barrier()
        return place / stage / trainer.strategy.broadcast(number) if self._numbered else place

    def _close_before(self, loader: int) -> None:
        for number in [number for number in self._caches if number < loader]:
            self._caches[number].close()
            del self._caches[number]


def _trace_loaders(trainer: Any) -> None:
    """Lightning starts a loader before any callback sees it.

    So loaders are traced in the strategy's hook for them, once Lightning has put in its distributed sampler.
    """
    process = trainer.strategy.process_dataloader

    def traced(loader: loaders.Loader) -> object:
        if not trainer.training and loaders.names_its_batches(loader) and not loaders.starts_midway(loader):
            loader = tracing.traced(loader)
        return process(loader)

    if getattr(process, "__module__", None) != __name__:
        trainer.strategy.process_dataloader = traced


def _leave_loaders(trainer: Trainer) -> None:
    if getattr(trainer.strategy.process_dataloader, "__module__", None) == __name__:
        del trainer.strategy.process_dataloader


def _is_indexed(trainer: Trainer, group: list[Any]) -> bool:
    """Whether a cache of these loaders gets an index. All ranks must call it."""
    trace = tracing.trace_of(loader := group[0])
    if len(group) > 1 or trace is None:
        if why := next(filter(None, map(loaders.why_order_matters, group)), None):
            raise index_refusal(f"the loader does not show which samples a batch holds, and {why}.")
        return False
    own_data = trainer.world_size > 1 and loaders.is_sequential(loader)
    if trainer.world_size > 1 and not trace.agreed:
        agree = functools.partial(_from_rank_0, trainer)
        with agreement.together(trainer.strategy.reduce_boolean_decision):
            if own_data:
                agreement.require_own_data(agree, loader, trainer.global_rank)
            else:
                agreement.require_same_data(agree, loader)
        trace.agreed = True
    return not own_data


def _from_rank_0(trainer: Trainer, name: str, facts: Facts) -> Facts:
    return trainer.strategy.broadcast(facts)


def _warn_if_kept_in_ram(trainer: Trainer) -> None:
    if trainer.predict_loop.return_predictions:
        warnings.warn(
            "Lightning is also keeping every prediction in RAM. Pass return_predictions=False to "
            "trainer.predict().",
            stacklevel=2,
        )
    for callback in vars(trainer)["callbacks"]:
        if isinstance(callback, _WRITERS) and callback.interval.on_epoch:
            warnings.warn(
                f"Lightning is also keeping every prediction in RAM, because {type(callback).__name__} has "
                f"write_interval={callback.interval.value!r}. Remove it, or use write_interval='batch'.",
                stacklevel=2,
            )
