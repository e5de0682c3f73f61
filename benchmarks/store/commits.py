"""What it costs to make every small batch durable."""

import itertools
import os
from functools import partial
from pathlib import Path

import spillcache
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run
from benchmarks.store.stores import warm_up
from benchmarks.tables import Table

ROUNDS, BATCH_ROWS = 240, 85
TIME, WRITTEN = "ms per commit", "bytes written ÷ data"


def _commit_each(cached: bool, folder: Path) -> Measures:
    warm_up(folder)
    outputs = Outputs("hidden", 1, BATCH_ROWS)
    batches = list(itertools.islice(outputs, ROUNDS))
    with spillcache.SpillCache(folder / "cache") as cache, (folder / "file").open("wb", 0) as file:
        with Meter() as meter:
            for batch in batches:
                if cached:
                    cache.append(batch)
                    cache.flush()
                else:
                    file.write(batch)
                    os.fsync(file.fileno())
        if cached:
            stored = spillcache.open(folder / "cache", partial=True)["output"]
            outputs.check(slice(0, ROUNDS * BATCH_ROWS), stored[:])
    data_gb = sum(batch.nbytes for batch in batches) / 1e9
    return {TIME: 1e3 * meter.seconds / ROUNDS, WRITTEN: meter.written_gb / data_gb}


def frequent(run: Run) -> Table:
    jobs = {"spillcache": partial(_commit_each, True), "a bare file and fsync": partial(_commit_each, False)}
    note = f"{ROUNDS} rounds of appending 128 KB of hidden states and calling `flush()`."
    table = Table("Frequent commits", note, run.alternate(jobs))
    table.target(WRITTEN, table["spillcache", WRITTEN], "<", 10)
    return table


PARTS = {"frequent": frequent}
