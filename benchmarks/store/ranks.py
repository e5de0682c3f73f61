"""Caches written out of order, or by many ranks: scanning, opening and merging them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

import spillcache
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, size_gb, warm
from benchmarks.store.stores import BUDGET_GB, spill, warm_up
from benchmarks.tables import Table

SCAN, RSS = "scan MB/s", "peak RSS MB"


def _write(path: Path, rows: np.ndarray, shares: Sequence[np.ndarray], batch_rows: int) -> None:
    """Each rank in turn stores the samples of its share, in that order."""
    for rank, share in enumerate(shares):
        options = {"rank": rank, "world_size": len(shares), "num_samples": sum(map(len, shares))}
        with spillcache.SpillCache(path, budget_gb=BUDGET_GB, **options) as cache:
            for index in np.split(share, range(batch_rows, len(share), batch_rows)):
                cache.append(rows[index % len(rows)], index=index)
    warm(path)


def _scan(path: Path, gb: float, folder: Path) -> Measures:
    warm_up(folder)
    outputs, view = Outputs("hidden", gb), spillcache.open(path)
    return {SCAN: outputs.scan(lambda rows: view["output"][rows])}


def scans(run: Run) -> Table:
    gb = run.gb / 2
    outputs = Outputs("hidden", gb)
    index = np.arange(outputs.rows)
    lengths = np.random.default_rng(0).integers(8, 128, outputs.rows)
    orders = {
        "four interleaved ranks": [index[rank::4] for rank in range(4)],
        "length-sorted": [np.lexsort((lengths, index // (20 * outputs.batch_rows)))],
    }
    with run.scratch() as folder:
        spill(folder / "in order", outputs)
        warm(folder)
        for name in filter(run.wants, orders):
            _write(folder / name, outputs.pool, orders[name], outputs.batch_rows)
        samples = run.alternate({name: partial(_scan, folder / name, gb) for name in ["in order", *orders]})
    note = (
        f"{gb:g} GB of hidden states, read warm in data-set order. The cache written in order has no index. "
        "Sorting is within windows of 20 batches."
    )
    table = Table("Scanning samples that were written out of order", note, samples)
    for name in orders:
        table.target(f"{name}: time against in order", table["in order", SCAN] / table[name, SCAN], "≤", 1.5)
    return table


def _open(path: Path, count: int, folder: Path) -> Measures:
    warm_up(folder)
    with Meter() as meter:
        field = spillcache.open(path)["output"]
        value = field[count // 2]  # a read, in case opening puts off the ordering
    np.testing.assert_equal(value, count // 2)
    np.testing.assert_array_equal(field[:], np.arange(count))
    return {"seconds": meter.seconds, RSS: meter.rss_mb}


def many_parts(run: Run) -> Table:
    count = int(5e6 * run.gb)
    values = np.arange(count, dtype=np.int32)
    orders = {"interleaved": values, "shuffled": np.random.default_rng(0).permutation(count)}
    with run.scratch() as folder:
        for name in filter(run.wants, orders):
            _write(folder / name, values, [orders[name][rank::64] for rank in range(64)], 4096)
        samples = run.alternate({name: partial(_open, folder / name, count) for name in orders})
    note = (
        "Opening and reading one sample, warm. A view may hold its 250 MB budget, 64 MB, and 32 bytes a "
        "sample."
    )
    table = Table(f"Opening {count:,} indexed samples in 64 parts", note, samples)
    for name in orders:
        table.target(f"{name}: seconds", table[name, "seconds"], "<", 2)
        table.target(f"{name}: {RSS}", table[name, RSS], "≤", 250 + 64 + 32 * count / 1e6)
    return table


def _merge(path: Path, gb: float, folder: Path) -> Measures:
    warm_up(folder)
    with Meter() as meter:
        merged = spillcache.merge([path], folder / "merged", budget_gb=gb / 20)
    Outputs("hidden", gb).scan(merged["output"].__getitem__)
    return {"seconds": meter.seconds, RSS: meter.rss_mb, "read GB": meter.read_gb, "size GB": size_gb(path)}


def merging(run: Run) -> Table:
    gb = max(run.gb / 2, 20 * 0.016)
    outputs = Outputs("hidden", gb)
    with run.scratch() as folder:
        order = np.random.default_rng(0).permutation(outputs.rows)
        _write(folder / "cache", outputs.pool, [order], outputs.batch_rows)
        samples = run.alternate({"spillcache": partial(_merge, folder / "cache", gb)})
    note = (
        f"{gb:g} GB of hidden states in random order, under a budget of {gb / 20:g} GB. Reads are the "
        "kernel's count."
    )
    table = Table("Merging a shuffled cache", note, samples)
    allowed_mb = gb / 20 * 1e3 + 64 + 32 * outputs.rows / 1e6
    table.target(
        f"{RSS}, against the budget, 64 MB and 32 bytes a sample", table["spillcache", RSS], "≤", allowed_mb
    )
    table.target(
        "bytes read ÷ size on disk: about twice",
        table["spillcache", "read GB"] / table["spillcache", "size GB"],
        "≤",
        2.5,
    )
    return table


PARTS = {"scan": scans, "open": many_parts, "merge": merging}
