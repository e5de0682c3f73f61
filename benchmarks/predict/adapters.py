"""Each framework's own way of collecting predictions, against the same run with spillcache's adapter."""

import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.batch.loop import Producer
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, isolated, prime
from benchmarks.tables import Samples, Table

BUDGET_GB = 0.032
TOKENS, BATCH_SIZE = 64, 32  # a sample is 64 rows of hidden states
RSS = "peak RSS MB"

# A framework runs `forward` over a loader, through the adapter if there is a path, and gives the predictions.
Forward = Callable[[], Any]
Framework = Callable[[Forward, Any, Path | None, Path], Any]


def _catalyst(forward: Forward, loader: Any, path: Path | None, _: Path) -> Any:
    import torch
    from catalyst import dl, metrics

    from spillcache.integrations.catalyst import AccumulativeMetric

    kind = partial(AccumulativeMetric, path=path, budget_gb=BUDGET_GB) if path else metrics.AccumulativeMetric
    metric = kind(keys=["hidden"])

    class Runner(dl.Runner):
        def get_loggers(self) -> dict[str, Any]:
            return {}

        def on_loader_start(self, runner: Any) -> None:
            super().on_loader_start(runner)
            metric.reset(len(loader), len(loader.dataset))

        def handle_batch(self, batch: Any) -> None:
            metric.update(hidden=forward())

    Runner().train(
        model=torch.nn.Linear(1, 1), loaders={"valid": loader}, engine=dl.CPUEngine(), num_epochs=1
    )
    return metric.compute()["hidden"]


def _lightning(forward: Forward, loader: Any, path: Path | None, folder: Path) -> Any:
    import lightning

    import spillcache
    from spillcache.integrations.lightning import SpillWriter

    class Model(lightning.LightningModule):
        def predict_step(self, batch: Any) -> Any:
            return forward()

    callbacks = [SpillWriter(path, budget_gb=BUDGET_GB)] if path else []
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=folder,
    )
    batches = trainer.predict(Model(), loader, return_predictions=not path)
    return spillcache.open(path)["output"] if path else batches


def _transformers(forward: Forward, loader: Any, path: Path | None, folder: Path) -> Any:
    import torch
    from transformers import Trainer, TrainingArguments

    from spillcache.integrations.transformers import SpillTrainerMixin

    class Model(torch.nn.Linear):
        def forward(self, position: Any) -> Any:
            return {"hidden": forward()}

    class SpillTrainer(SpillTrainerMixin, Trainer):
        pass

    kind = partial(SpillTrainer, spill_path=path, spill_options={"budget_gb": BUDGET_GB}) if path else Trainer
    args = TrainingArguments(
        str(folder), per_device_eval_batch_size=BATCH_SIZE, use_cpu=True, disable_tqdm=True
    )
    return kind(Model(1, 1), args).predict(loader.dataset).predictions


def _predict(framework: Framework, adapted: bool, producer: Producer, gb: float, folder: Path) -> Measures:
    import torch

    def prepare(name: str, outputs: Outputs) -> Callable[[], Any]:
        batches = (torch.from_numpy(batch).view(BATCH_SIZE, TOKENS, -1) for batch in producer.over(outputs))
        samples = [{"position": position} for position in range(outputs.rows // TOKENS)]
        loader = torch.utils.data.DataLoader(samples, BATCH_SIZE)
        return partial(framework, partial(next, batches), loader, folder / name if adapted else None, folder)

    prepare("rehearsal", Outputs("hidden", 1e-9, producer.batch_rows))()
    outputs = Outputs("hidden", gb, producer.batch_rows)
    predict = prepare("cache", outputs)
    prime(3 * gb)
    with Meter() as meter:
        predictions = predict()
    if isinstance(predictions, list):  # Lightning leaves joining its batches to the caller
        predictions = torch.cat(predictions)
    outputs.scan(
        lambda rows: predictions[rows.start // TOKENS : rows.stop // TOKENS].reshape(-1, outputs.shape[1]),
        64 * TOKENS,
    )
    return {"seconds": meter.seconds, RSS: meter.rss_mb}


def _rounds(title: str, framework: Framework, gb: float, run: Run) -> Samples:
    """Imports the framework once, which takes longer than a run, and forks each run from there."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a framework prints stays out of the tables
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    importlib.import_module(f"spillcache.integrations.{framework.__name__.lstrip('_')}")
    producer = Producer(100, BATCH_SIZE * TOKENS)
    jobs = {
        name: partial(_predict, framework, name == "spillcache", producer, gb)
        for name in (title, "spillcache")
    }
    return run.alternate(jobs, start="fork")


def compare(title: str, framework: Framework, run: Run) -> Table:
    gb = max(run.gb / 7, 8 * BUDGET_GB)
    note = (
        f"{gb:.2f} GB of hidden states, made at about 100 MB/s on one core, under a budget of {BUDGET_GB} GB."
    )
    table = Table(f"{title}, alone and with the adapter", note, isolated(_rounds, title, framework, gb, run))
    table.target(
        f"time against {title} alone", table["spillcache", "seconds"] / table[title, "seconds"], "≤", 1.1
    )
    table.target("peak RSS beyond the budget, MB", table["spillcache", RSS] - BUDGET_GB * 1e3, "≤", 64)
    return table


PARTS = {
    "catalyst": partial(compare, "Catalyst", _catalyst),
    "lightning": partial(compare, "Lightning", _lightning),
    "trainer": partial(compare, "Hugging Face Trainer", _transformers),
}
