"""Caches whose samples have names: adding to one, and finding some in one."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

import spillcache
from benchmarks.harness import Measures, Meter, Run, size_gb, warm
from benchmarks.store.stores import warm_up
from benchmarks.tables import Table

RSS, PER_SAMPLE = "peak RSS MB", "bytes a sample"
_BATCH_ROWS = 1000


def _names(numbers: np.ndarray) -> list[str]:
    return [f"corpus/{number % 997:03}/document-{number}.txt" for number in numbers.tolist()]


def _update(path: Path, names: Sequence[str], width: int) -> int:
    """Returns how many samples were pending."""
    rows = np.random.default_rng(0).standard_normal((_BATCH_ROWS, width), np.float32)
    with spillcache.SpillCache(path, mode="a", index=names, budget_gb=0.25) as cache:
        pending = cache.pending(names)
        for at in range(0, len(pending), _BATCH_ROWS):
            index = pending[at : at + _BATCH_ROWS]
            cache.append(rows[: len(index)], index=index)
    return len(pending)


def _grow(stored: Path | None, count: int, folder: Path) -> Measures:
    warm_up(folder)
    numbers = np.arange(0 if stored else count, count + count // 100)
    names = sorted(_names(numbers))  # so the new ones lie among the old
    if stored:
        warm(shutil.copytree(stored, folder / "cache"))
    with Meter() as meter:
        np.testing.assert_equal(_update(folder / "cache", names, 384), count // 100)
    np.testing.assert_equal(spillcache.open(folder / "cache").num_samples, len(names))
    return {"seconds": meter.seconds, "written MB": meter.written_gb * 1e3, "cache MB": size_gb(folder) * 1e3}


def growth(run: Run) -> Table:
    count = int(5e5 * run.gb)
    grown, alone = "listing all, and adding the new", "the new in a cache of their own"
    with run.scratch() as folder:
        _update(folder / "cache", sorted(_names(np.arange(count))), 384)
        samples = run.alternate(
            {grown: partial(_grow, folder / "cache", count), alone: partial(_grow, None, count)}
        )
    note = (
        f"Adding 1% to {count:,} named embeddings of 384 floats, with no model: the time covers the list, "
        "`pending`, appending and closing."
    )
    table = Table("Adding samples", note, samples)
    table.target(
        "seconds beyond the new samples' own", table[grown, "seconds"] - table[alone, "seconds"], "≤", 2
    )
    return table


def _find(path: Path, count: int, folder: Path) -> Measures:
    warm_up(folder)
    wanted = _names(np.random.default_rng(1).choice(count, 1000, replace=False))
    with Meter() as meter:
        found = spillcache.open(path).loc(wanted)
        found["output"][:]
    np.testing.assert_array_equal(found.index, wanted)
    return {"seconds": meter.seconds, RSS: meter.rss_mb, PER_SAMPLE: meter.rss_mb * 1e6 / count}


def lookup(run: Run) -> Table:
    counts = {f"{count:,} names": count for count in (int(1.5e5 * run.gb), int(1.5e6 * run.gb))}
    with run.scratch() as folder:
        for name, count in counts.items():
            _update(folder / name, _names(np.arange(count)), 4)
        warm(folder)
        samples = run.alternate(
            {name: partial(_find, folder / name, count) for name, count in counts.items()}
        )
    table = Table(
        "Finding samples by name", "`open`, and `loc` of 1,000 names with their rows, warm.", samples
    )
    few, many = counts
    table.target("seconds", table[many, "seconds"], "<", 2)
    table.target(PER_SAMPLE, table[many, PER_SAMPLE], "≤", 32)
    table.target("time for ten times the names", table[many, "seconds"] / table[few, "seconds"], "≤", 12)
    return table


PARTS = {"growth": growth, "lookup": lookup}
