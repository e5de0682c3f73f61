"""Time per GB and peak memory, as the data, the number of batches and the budget grow."""

from functools import partial
from pathlib import Path

import numpy as np

import spillcache
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, prime
from benchmarks.store.stores import spill, warm_up
from benchmarks.tables import Table

TIME, RSS = "s/GB", "peak RSS MB"


def _write(gb: float, batch_rows: int, budget_gb: float, folder: Path) -> Measures:
    warm_up(folder)
    outputs = Outputs("hidden", gb, batch_rows)
    prime(budget_gb)
    with Meter() as meter:
        spill(folder / "cache", outputs, budget_gb=budget_gb)
    rows = np.linspace(0, outputs.rows - 1, 500, dtype=int)
    outputs.check(rows, spillcache.open(folder / "cache")["output"][rows])
    batches = outputs.rows // batch_rows
    return {"GB": outputs.gb, "batches": batches, TIME: meter.seconds / outputs.gb, RSS: meter.rss_mb}


def tenfold(what: str, share: float, batch_rows: int, budget_gb: float, run: Run) -> Table:
    gb = max(share * run.gb, 1.1 * budget_gb)  # both runs must fill the budget
    small, large = "spillcache", f"spillcache, ten times the {what}"
    jobs = {name: partial(_write, gb * n, batch_rows, budget_gb) for name, n in ((small, 1), (large, 10))}
    note = f"Hidden states in batches of {batch_rows} rows, written and synced."
    if budget_gb > run.gb:
        jobs = {}  # too large for a quick run
    elif gb > 1:
        note += " Each is run once."
    samples = run.alternate(jobs, 1 if gb > 1 else None)
    table = Table(f"Ten times the {what}, under a budget of {budget_gb:g} GB", note, samples)
    peak_mb = np.max([table[small, RSS], table[large, RSS]])
    table.target("time per GB, larger run against smaller", table[large, TIME] / table[small, TIME], "≤", 1.2)
    table.target("peak RSS, larger run minus smaller, MB", table[large, RSS] - table[small, RSS], "≤", 16)
    table.target("peak RSS beyond the budget, MB", peak_mb - budget_gb * 1e3, "≤", 64)
    return table


PARTS = {
    "batches": partial(tenfold, "batches", 0.06, 4, 0.016),
    **{f"budget-{gb:g}": partial(tenfold, "data", 0.2, 256, gb) for gb in (0.016, 0.25, 2)},
}
