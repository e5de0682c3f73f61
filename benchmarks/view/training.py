"""A shuffled epoch over a cache, as a training loop takes it."""

from functools import partial
from pathlib import Path

import numpy as np

import spillcache
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, warm
from benchmarks.tables import Table

GB, BUDGET_GB, BATCH_ROWS = 0.2, 0.1, 256
SPEED, MEMORY = "samples/s", "peak RSS MB"
LOADER, SAMPLES = "`loader`", "`DataLoader` over `samples`"


def _epoch(path: Path, name: str, folder: Path) -> Measures:
    from torch.utils.data import DataLoader

    def shuffled(view: spillcache.CacheView) -> object:
        if name == LOADER:
            return view.loader(BATCH_ROWS, shuffle=True)
        return DataLoader(view.samples, BATCH_ROWS, shuffle=True, collate_fn=view.collate)

    list(shuffled(spillcache.open(path).take(slice(8))))  # so that no meter counts an import
    view, ids = spillcache.open(path, budget_gb=BUDGET_GB), []
    with Meter() as meter:
        for batch in shuffled(view):
            ids.append(batch["id"].numpy())
    Outputs("hidden", GB).check(ids[-1], batch["hidden"])
    if not np.array_equal(np.sort(np.concatenate(ids)), np.arange(view.num_samples)):
        raise AssertionError(f"{name} did not give each sample once")
    return {SPEED: view.num_samples / meter.seconds, MEMORY: meter.rss_mb}


def epoch(run: Run) -> Table:
    with run.scratch() as folder:
        with spillcache.SpillCache(path := folder / "cache") as cache:
            for rows in Outputs("hidden", GB):
                cache.append({"hidden": rows, "id": cache.num_samples + np.arange(len(rows))})
        warm(path)
        samples = run.alternate({name: partial(_epoch, path, name) for name in (LOADER, SAMPLES)})
    note = (
        f"{GB} GB of hidden states in rows of 1.5 KB, read warm in batches of {BATCH_ROWS}, "
        f"with a budget of {BUDGET_GB} GB and no workers."
    )
    table = Table("A shuffled epoch", note, samples)
    table.target(f"{LOADER} ÷ {SAMPLES}", table[LOADER, SPEED] / table[SAMPLES, SPEED], "≥", 10)
    table.target(f"{LOADER}, {MEMORY}", table[LOADER, MEMORY], "<", BUDGET_GB * 1e3)
    return table


PARTS = {"epoch": epoch}
