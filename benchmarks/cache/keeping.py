"""Keeping what was worked out from a cache, against only working it out."""

from functools import partial
from pathlib import Path

import numpy as np

import spillcache
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, size_gb, warm
from benchmarks.store.stores import spill, warm_up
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
    with run.scratch() as folder:
        spill(folder / "cache", ({"logits": logits} for logits in outputs))
        warm(folder)
        jobs = {"computing it": False, "add_fields": True}
        samples = run.alternate(
            {name: partial(_score, folder / "cache", keep) for name, keep in jobs.items()}
        )
    note = (
        f"Each sample's `logsumexp` of {outputs.gb:.2f} GB of distilgpt2's logits, warm: loaded into an "
        "array, or added to the cache, syncs included."
    )
    table = Table("Adding a score for each sample", note, samples)
    ratio = table["add_fields", "seconds"] / table["computing it", "seconds"]
    table.target("time against computing it", ratio, "≤", 1.2)
    return table


PARTS = {"add": adding}
