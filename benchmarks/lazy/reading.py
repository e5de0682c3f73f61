"""Reading a finished cache: shuffled passes, and the time to a first row."""

import compileall
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import spillcache
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, timed, warm
from benchmarks.store.stores import spill, warm_up
from benchmarks.tables import Table


def _pass(path: Path, shuffle: bool, checksum: int, folder: Path) -> Measures:
    warm_up(folder)
    view = spillcache.open(path)
    with Meter() as meter:
        seen = sum(_checksum(batch) for batch in view.iter_batches(256, shuffle=shuffle, seed=0))
    np.testing.assert_equal(seen, checksum)
    return {"seconds": meter.seconds, "peak RSS MB": meter.rss_mb}


def _checksum(batch: Any) -> int:
    """Cheap, and the same in any order."""
    return int(batch[:, 0].view(np.uint32).sum())


def passes(run: Run) -> Table:
    outputs = Outputs("hidden", run.gb)
    checksum = sum(map(_checksum, outputs))
    with run.scratch() as folder:
        spill(folder / "cache", outputs)
        warm(folder)
        samples = run.alternate(
            {
                name: partial(_pass, folder / "cache", name == "shuffled", checksum)
                for name in ("ordered", "shuffled")
            }
        )
    table = Table(
        "A shuffled pass", f"`iter_batches(256)` over {outputs.gb:.2f} GB of hidden states, warm.", samples
    )
    table.target(
        "time against an ordered pass", table["shuffled", "seconds"] / table["ordered", "seconds"], "≤", 2
    )
    return table


def _launch(code: str, path: Path, expected: float, _: Path) -> Measures:
    seconds, printed = timed(subprocess.check_output, [sys.executable, "-c", code, path])
    np.testing.assert_equal(float(printed), expected)
    return {"seconds": seconds}


def first_row(run: Run) -> Table:
    code = "import sys, spillcache; print(float(spillcache.open(sys.argv[1])['output'][-1][0]))"
    small, large = "spillcache", "spillcache, ten times the rows"
    compileall.compile_dir(Path(spillcache.__file__).parent, quiet=1)  # as pip does, but not for a checkout
    with run.scratch() as folder:
        jobs = {"importing NumPy alone": partial(_launch, "import numpy; print(0)", folder, 0)}
        for name, gb in ((small, run.gb / 10), (large, run.gb)):
            outputs = Outputs("hidden", gb)
            spill(folder / name, outputs)
            last = outputs.pool[(outputs.rows - 1) % len(outputs.pool)]
            jobs[name] = partial(_launch, code, folder / name, float(last[0]))
        samples = run.alternate(jobs, 2 * run.repeats + 1)
    note = (
        f"From starting Python to its exit, on {run.gb / 10:g} and {run.gb:g} GB; {2 * run.repeats + 1} runs."
    )
    table = Table("Opening a cache and reading one row", note, samples)
    table.target("seconds", table[small, "seconds"], "<", 0.5)
    ratio = table[large, "seconds"] / table[small, "seconds"]
    table.target("time with ten times the rows, allowing 10% for noise", ratio, "≤", 1.1)
    return table


PARTS = {"shuffle": passes, "open": first_row}
