"""A mixin that makes the Hugging Face `Trainer` collect its predictions in a cache.

The `Trainer`'s own loop still prepares the model, calls the callbacks and averages the loss. The mixin
takes each step's outputs before the loop can pile them up, and hands lazy arrays to `compute_metrics`.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import spillcache
from spillcache import CacheView, Field, LazyArray, RaggedArray, SchemaError, SpillCache
from spillcache._base.budget import VIEW_GB, VIEW_NBYTES
from spillcache._base.extras import require
from spillcache._batch import structure
from spillcache._batch.options import Rules
from spillcache._predict import store
from spillcache._predict.loading import loaders, tracing
from spillcache._store.files.store import Location
from spillcache._view.summaries.per_batch import PADDED
from spillcache.integrations._numbered import NumberedCaches, Peers
from spillcache.integrations._sample_order import FILLER, SampleOrder

__all__ = ["SpillTrainerMixin"]

_trainer_utils = require("transformers.trainer_utils", "transformers")

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_PAD = -100
_VISIBLE_WITHIN_S = 60  # A network file system may show another node's commit late.
_WAYS_OUT = (
    "The index has one entry for each sample that the loader drew. If the collator drops or adds samples, or "
    "the sampler repeats them, pass spill_options={'fields': {'*': Field(per_sample=False)}}, which keeps "
    "the loader's order."
)


class SpillTrainerMixin(_Base):
    """Make `predict` and `evaluate` run within a memory budget, and give results in data-set order.

        class MyTrainer(SpillTrainerMixin, Trainer):
            pass

        trainer = MyTrainer(model, args, spill_options={"budget_gb": 2})
        trainer.predict(dataset).predictions.argmax(axis=-1)

    Predictions and labels are lazy arrays, padded with -100 where batches differ in length.
    `compute_metrics` gets token ids and other integers as ndarrays, up to 0.25 GB each.

    Args:
        spill_path: each run writes a cache at `spill_path/0`, `spill_path/1` and so on, which all ranks
            must be able to reach: a folder or a URL. `None` gives each process a temporary cache of all the
            predictions.
        spill_options: passed to `SpillCache`. If `spill_path` holds earlier runs, `mode="w"` replaces
            them and `mode="a"` numbers on from the last.
    """

    def __init__(
        self,
        *args: Any,
        spill_path: Location | None = None,
        spill_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._spill_runs = NumberedCaches(spill_path, spill_options or {})
        super().__init__(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        loops = [base for base in cls.__mro__ if "evaluation_loop" in vars(base)]
        if len(loops) > 1 and loops[-1] is SpillTrainerMixin and loops[-2].__name__ == "Trainer":
            raise TypeError(
                "SpillTrainerMixin has no effect after the trainer: write "
                f"class {cls.__name__}(SpillTrainerMixin, Trainer)"
            )

    def evaluation_loop(
        self,
        dataloader: loaders.Batched,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The loop behind `predict` and `evaluate`."""
        args, loop = self.args, super().evaluation_loop
        rest = (prediction_loss_only, ignore_keys, metric_key_prefix)
        loss_only = args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        if loss_only or (args.batch_eval_metrics and description != "Prediction"):
            return loop(dataloader, description, *rest)  # The Trainer keeps no predictions here.
        if not args.eval_do_concat_batches:
            warnings.warn(
                "With eval_do_concat_batches=False the Trainer keeps every batch in RAM, and nothing is "
                "spilled. Leave it at True.",
                stacklevel=2,
            )
            return loop(dataloader, description, *rest)

        with ExitStack() as stack:
            run = _Evaluation(self, dataloader, self._spill_runs, stack)
            # Set on the instance, so that the run sees the result of a subclass's own prediction_step.
            stack.enter_context(_swapped(self, "prediction_step", run.step))
            stack.enter_context(_swapped(self, "preprocess_logits_for_metrics", None))
            if not args.batch_eval_metrics:
                stack.enter_context(_swapped(args, "include_for_metrics", []))
            # With batch_eval_metrics, the loop keeps its batches only if the description is "Prediction".
            output: Any = loop(run.loader, f"{description} (spilled)", *rest)
            run.close()  # Inside the block, so that a failed commit still releases the path.

        results = run.read()
        predictions, label_ids = results.get("predictions"), results.get("label_ids")
        metrics = output.metrics or {}
        complete = predictions is not None and label_ids is not None
        if self.compute_metrics is not None and complete and not args.batch_eval_metrics:
            given = structure.map_leaves(_decodable, results)
            computed = self.compute_metrics(_trainer_utils.EvalPrediction(**given))
            prefix = f"{metric_key_prefix}_"
            for name, value in _trainer_utils.denumpify_detensorize(computed).items():
                metrics[prefix + name.removeprefix(prefix)] = value
        return output._replace(predictions=predictions, label_ids=label_ids, metrics=metrics)


class _Evaluation:
    """One pass over a loader: stores each step's outputs, and reads them back as the `Trainer` would."""

    def __init__(self, trainer: Any, loader: loaders.Batched, runs: NumberedCaches, stack: ExitStack) -> None:
        self._trainer = trainer
        self._runs = runs
        self._rules = Rules(None, (), runs.options.get("fields"))
        self._stack = stack
        self._predict = trainer.prediction_step
        self._preprocess = trainer.preprocess_logits_for_metrics
        self._extras = [] if trainer.args.batch_eval_metrics else trainer.args.include_for_metrics
        accelerator = trainer.accelerator
        self._ranks = Peers(
            accelerator.process_index, accelerator.num_processes, accelerator.wait_for_everyone
        )
        as_they_come = not self._rules.fields.get("*", Field()).per_sample
        self._order = SampleOrder(loader, accelerator, as_they_come)
        self.loader = self._order.loader
        self._cache: SpillCache | None = None
        self._paths: dict[str, object] = {}  # A batch's tree, with each field's path in its place.
        self._grouped: set[str] = set()  # The fields that have several rows for each sample.

    def step(
        self, model: object, inputs: Mapping[str, object], *args: object, **kwargs: object
    ) -> tuple[object, ...]:
        """Stands in for `prediction_step`."""
        trainer = self._trainer
        with tracing.explained(_WAYS_OUT):
            index = self._order.next_index(inputs)
        loss, logits, labels = self._predict(model, inputs, *args, **kwargs)
        if logits is not None and self._preprocess is not None:
            logits = self._preprocess(logits, labels)

        batch = {"predictions": logits, "label_ids": labels}
        if "inputs" in self._extras:
            batch["inputs"] = inputs[getattr(trainer.model, "main_input_name", "input_ids")]
        if "loss" in self._extras and loss is not None:
            batch["losses"] = loss.repeat(len(index))
        if any(value is not None for value in batch.values()):
            self._store(batch, index)
        return (loss, logits, labels) if trainer.args.batch_eval_metrics else (loss, None, None)

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()

    def read(self) -> dict[str, Any]:
        """All ranks' results, under the names of `EvalPrediction`'s arguments. All ranks must call it."""
        if self._cache is None:
            return {}
        fields = self._view(self._cache).fields

        def lazy(path: str, _: object) -> object:
            if (field := fields.get(path)) is None:
                return None
            if path in self._grouped and isinstance(field, RaggedArray) and np.ptp(field.shapes[:, 0]):
                return field.joined  # Such as a row for each token: padding would add rows.
            array = field.padded(_PAD) if isinstance(field, RaggedArray) else field
            return array.joined if path in self._grouped else array

        return dict(structure.map_leaves(lazy, self._paths))

    def _view(self, cache: SpillCache) -> CacheView:
        if self._runs.root is None or self._ranks.world_size == 1:
            return cache.view()
        self._ranks.barrier()
        budget_gb = self._runs.options.get("budget_gb", "auto")
        budget_gb = VIEW_GB if budget_gb == "auto" else min(budget_gb, VIEW_GB)
        place = self._runs.latest
        return spillcache.open(
            place.path, budget_gb=budget_gb, wait_s=_VISIBLE_WITHIN_S, storage_options=place.storage_options
        )

    def _store(self, batch: dict[str, object], index: torch.Tensor) -> None:
        if self._runs.root is None and self._ranks.world_size > 1:
            batch, index = self._gather(batch, index)
        if self._cache is None:
            self._cache = self._stack.enter_context(self._open(batch, len(index)))
        (kept,) = torch.where(index != FILLER)
        real = slice(None) if len(kept) == len(index) else kept
        if not len(kept) and len(index):
            return
        if len(kept) < len(index):
            store.note(self._cache, {PADDED: True})

        def by_sample(path: str, leaf: Any) -> object:
            """Without the filler, and with a row for each sample if it has several."""
            rows, axis = _num_rows(leaf), self._rules.at(tuple(path.split("/"))).field.batch_dim
            if path in self._grouped and rows is not None:
                if rows % len(index):
                    raise SchemaError(
                        f"field {path!r}: expected as many rows for each sample, as in the first batch, got "
                        f"{rows} for {len(index)} samples. To keep its rows in the order they are computed, "
                        f"pass spill_options={{'fields': {{{path!r}: Field(per_sample=False)}}}}."
                    )
                return leaf.reshape(len(index), rows // len(index), *leaf.shape[1:])[real]
            if getattr(leaf, "ndim", 0) > axis and leaf.shape[axis] == len(index):
                return leaf[(slice(None),) * axis + (real,)]
            return leaf

        with tracing.explained(_WAYS_OUT):
            self._cache.append(structure.map_leaves(by_sample, batch, sequence=tuple), index=index[real])

    def _gather(
        self, batch: dict[str, object], index: torch.Tensor
    ) -> tuple[dict[str, object], torch.Tensor]:
        """Join all ranks' batches, since they have no folder in common to write their parts to."""
        accelerator = self._trainer.accelerator

        def gather(_: str, leaf: object) -> object:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            leaf = accelerator.pad_across_processes(leaf.to(accelerator.device), dim=1, pad_index=_PAD)
            return accelerator.gather(leaf)

        return structure.map_leaves(gather, batch), accelerator.gather(index.to(accelerator.device)).cpu()

    def _open(self, first: dict[str, object], size: int) -> SpillCache:
        """Start the cache. The first batch shows which outputs do not have one row for each sample."""
        fields = dict(self._rules.fields)

        def note(path: str, leaf: object) -> str:
            field, rows = self._rules.at(tuple(path.split("/"))).field, _num_rows(leaf)
            if field.batch_dim or not field.per_sample or rows is None or rows == size:
                return path
            if self._order.moves_rows and rows and size and rows % size == 0:
                self._grouped.add(path)
                return path
            if self._order.moves_rows:
                raise SchemaError(
                    f"field {path!r}: expected as many rows for each sample, got {rows} for {size} samples, "
                    "so they cannot be put in data-set order. To keep them in the order they are computed, "
                    f"pass spill_options={{'fields': {{{path!r}: Field(per_sample=False)}}}}."
                )
            fields[path] = replace(field, per_sample=False)
            return path

        self._paths = structure.map_leaves(note, first)
        return self._runs.start(self._ranks, fields=fields)


def _num_rows(leaf: Any) -> int | None:
    return len(leaf) if getattr(leaf, "ndim", 0) else None


def _decodable(_: str, array: LazyArray | None) -> LazyArray | np.ndarray | None:
    """Integers that fit a view's budget are loaded, since a tokenizer decodes only ndarrays and tensors."""
    small = isinstance(array, LazyArray) and array.dtype.kind in "iu" and array.nbytes <= VIEW_NBYTES
    return array[:] if array is not None and small else array


@contextmanager
def _swapped(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
