"""Keeping what was worked out from a cache, against only working it out."""

from functools import partial
from pathlib import Path

import numpy as np

import spillcache
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, size_gb, warm
from benchmarks.stores import BUDGET_GB, warm_up
from benchmarks.tables import Table


def _score(path: Path, keep: bool, folder: Path) -> Measures:
    warm_up(folder)
    score = spillcache.open(path)["logits"].logsumexp(axis=1)
    with Meter() as meter:
        found = spillcache.add_fields(path, {"score": score}, progress=False)["score"] if keep else score[:]
    np.testing.assert_allclose(found[::97], score[::97], rtol=1e-6)
    if keep:
        spillcache.drop_fields(path, "score")
    return {"seconds": meter.seconds, "passes": meter.read_gb / size_gb(path), "peak RSS MB": meter.rss_mb}


def adding(run: Run) -> Table:
    outputs = Outputs("logits", run.gb)
    orders = {
        "in order": np.arange(outputs.rows),
        "shuffled": np.random.default_rng(0).permutation(outputs.rows),
    }
    with run.scratch() as folder:
        for name, order in orders.items():
            with spillcache.SpillCache(folder / name, budget_gb=BUDGET_GB) as cache:
                for logits, index in zip(outputs, order.reshape(-1, outputs.batch_rows), strict=True):
                    cache.append({"logits": logits}, index=index)
        warm(folder)
        samples = run.alternate(
            {
                f"{name}: {what}": partial(_score, folder / name, what == "add_fields")
                for name in orders
                for what in ("computing", "add_fields")
            }
        )
    note = (
        f"Each sample's `logsumexp` of {outputs.gb:.2f} GB of distilgpt2's logits, warm: loaded into an "
        "array, or added to the cache, syncs included."
    )
    table = Table("Adding a score for each sample", note, samples)
    for name in orders:
        ratio = table[f"{name}: add_fields", "seconds"] / table[f"{name}: computing", "seconds"]
        table.target(f"{name}: time against computing it", ratio, "≤", 1.2)
    return table


PARTS = {"add": adding}
