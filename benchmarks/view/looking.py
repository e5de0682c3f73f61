"""Describing a cache and comparing two: how often they read their data, and how fast."""

from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import spillcache
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, size_gb, warm
from benchmarks.store.stores import spill, warm_up
from benchmarks.tables import Table


def _measures(meter: Meter, *paths: Path) -> Measures:
    passes = meter.read_gb / sum(map(size_gb, paths))
    return {"seconds": meter.seconds, "passes": passes, "peak RSS MB": meter.rss_mb}


def _describe(path: Path, mean: float, folder: Path) -> Measures:
    warm_up(folder)
    with Meter() as meter:
        found = spillcache.open(path).describe(progress=False)["logits"]
    np.testing.assert_allclose(found.mean, mean)
    assert found.histogram[0].sum() == found.count
    return _measures(meter, path)


def _compare(a: Path, b: Path, largest: float, folder: Path) -> Measures:
    warm_up(folder)
    with Meter() as meter:
        found = spillcache.compare(a, b, progress=False)["logits"]
    assert found.max_abs_diff == largest
    return _measures(meter, a, b)


def passes(run: Run) -> Table:
    outputs = Outputs("logits", run.gb)
    mean = np.mean([batch.mean(dtype=np.float64) for batch in outputs])
    largest = max(np.abs(row - row.astype(ml_dtypes.bfloat16)).max() for row in outputs.pool[: outputs.rows])
    with run.scratch() as folder:
        a, b = folder / "float32", folder / "bfloat16"
        spill(a, ({"logits": logits} for logits in outputs))
        spill(b, ({"logits": logits.astype(ml_dtypes.bfloat16)} for logits in outputs))
        warm(folder)
        jobs = {"describe": partial(_describe, a, mean), "compare": partial(_compare, a, b, largest)}
        samples = run.alternate(jobs)
    note = (
        f"{outputs.gb:.2f} GB of distilgpt2's logits, warm, and for `compare` also their copy in bfloat16. "
        "Passes are the bytes read, over the size of the files."
    )
    table = Table("Describing and comparing", note, samples)
    for name in samples:
        table.target(f"{name}: passes", table[name, "passes"], "≤", 1.05)
    return table


PARTS = {"passes": passes}
