"""Writing and reading real outputs: spillcache against its peers and the bare disk."""

import math
import mmap
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, evict, prime, size_gb, timed, warm
from benchmarks.store import stores
from benchmarks.store.stores import Layout
from benchmarks.tables import Samples, Table

STORES = {
    "spillcache": stores.Spillcache,
    "TensorStore": stores.TensorStore,
    "h5py": stores.H5py,
    "zarr with zarrs": stores.Zarrs,
    "zarr, whole shards": stores.ZarrShards,
    "zarr append": stores.ZarrAppend,
    "spillcache, no kernel": stores.SpillcacheWithoutKernel,
    "spillcache, uncompressed": stores.SpillcacheRaw,
    "np.memmap": stores.Memmap,
    "list and torch.cat": stores.ListAndCat,
}
PEERS = ["TensorStore", "h5py", "zarr with zarrs"]
DISK = "bare disk"
APPEND_SHARE = 0.05  # of the data, for zarr append alone

WRITE, CPU, RSS, SIZE = "write MB/s", "CPU s/GB", "peak RSS MB", "size GB"
COLD, SCAN, TAKE, ROW = "cold scan MB/s", "warm scan MB/s", "256 rows ms", "one row µs"
MEASURES = [WRITE, CPU, RSS, SIZE, COLD, SCAN, TAKE, ROW]


def _store(kind: type[stores.Store], data: str, gb: float, layout: Layout, folder: Path) -> Measures:
    rehearsal = kind(folder / "rehearsal", layout)  # imports, plug-ins and thread pools are not measured
    rehearsal.write(Outputs(data, 0.002))
    rehearsal.open()(0)

    store, outputs = kind(folder / "store", layout), Outputs(data, gb)
    prime(gb * (2.1 if kind is stores.ListAndCat else 1.2))
    with Meter() as meter:
        store.write(outputs)
    measures = {WRITE: outputs.gb * 1e3 / meter.seconds, CPU: meter.cpu_s / outputs.gb, RSS: meter.rss_mb}
    if size := size_gb(store.folder):
        evict(store.folder)
        measures |= {SIZE: size, COLD: outputs.scan(store.open(), layout.shard[0], check=False)}
        warm(store.folder)
    read = store.open()
    measures[SCAN] = outputs.scan(read, layout.shard[0])

    # No row is asked for twice, unless the run is too small to have enough of them.
    rows = np.resize(np.random.default_rng(0).permutation(outputs.rows), (4, 256))
    takes = [timed(store.take, read, some) for some in rows[:3]]
    singles = [timed(read, row) for row in rows[3].tolist()]
    for some, got in zip(rows, [*(got for _, got in takes), [got for _, got in singles]], strict=True):
        outputs.check(some, got)
    measures[TAKE] = 1e3 * statistics.median(seconds for seconds, _ in takes)
    measures[ROW] = 1e6 * statistics.median(seconds for seconds, _ in singles)
    return measures


def _disk(data: str, gb: float, folder: Path) -> Measures:
    """Two threads, each with a file of its own, in direct calls of 8 MB. Buffered ones were slower."""
    outputs = Outputs(data, gb)
    blocks = {name: mmap.mmap(-1, 1 << 23, flags=mmap.MAP_PRIVATE) for name in "ab"}  # page-aligned
    for block in blocks.values():
        block.madvise(mmap.MADV_HUGEPAGE)
        block.write(outputs.pool.reshape(-1).view(np.uint8)[: len(block)])

    def transfer(writing: bool, name: str) -> None:
        descriptor = os.open(folder / name, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        for _ in range(math.ceil(gb * 1e9 / 2 / len(blocks[name]))):
            (os.writev if writing else os.readv)(descriptor, [blocks[name]])
        os.fsync(descriptor)
        os.close(descriptor)

    measures = {}
    for measure in (WRITE, COLD):
        with Meter() as meter, ThreadPoolExecutor(2) as threads:
            list(threads.map(partial(transfer, measure == WRITE), blocks))
        measures[measure] = size_gb(folder) * 1e3 / meter.seconds
    return measures


def _better(measure: str) -> Callable[..., Any]:
    return max if measure.endswith("MB/s") else min


def compare(title: str, data: str, names: list[str], run: Run) -> Table:
    gb = run.gb / 2
    outputs = Outputs(data, gb)
    with run.scratch() as folder:
        ours = Layout.of(data, folder)
    jobs, contenders = {}, {}
    for name in filter(run.wants, STORES if run.only else names):
        kind, share = STORES[name], APPEND_SHARE if name == "zarr append" else 1
        for layout in (ours.enlarged(nbytes, outputs.row_nbytes) for nbytes in kind.chunk_nbytes):
            job = f"{name}, chunks of {layout.chunk}" if len(kind.chunk_nbytes) > 1 else name
            jobs[job], contenders[job] = partial(_store, kind, data, gb * share, layout), name
        if name == "spillcache":  # next in time, since a shared disk's speed drifts
            jobs[DISK], contenders[DISK] = partial(_disk, data, gb), DISK
    samples: Samples = {}
    # These enter no ratio, and repeating them would take the published run past ten minutes.
    once = {job: jobs.pop(job) for job in _OTHERS if job in jobs and not run.only}
    everyone = replace(run, only=[])
    for job, measures in (everyone.alternate(jobs) | everyone.alternate(once, repeats=1)).items():
        best = samples.setdefault(contenders[job], {})
        for measure, values in measures.items():
            best[measure] = _better(measure)(values, best.get(measure, values), key=statistics.median)
    if DISK in samples:
        samples[DISK] = samples.pop(DISK)  # last in the table
    note = (
        f"{outputs.gb:.2f} GB in batches of {outputs.batch_rows} rows, written and synced, under a budget of "
        f"{stores.BUDGET_GB} GB. spillcache has chunks of {ours.chunk}, and all compressed stores use Blosc "
        "{cname}-{clevel} with {shuffle}.".format(**ours.blosc)
    )
    if "zarr append" in jobs:
        note += f" zarr append is given {APPEND_SHARE:.0%} of the data."
    table = Table(title, note, samples)
    _judge(table, outputs.gb)
    return table


def lead(table: Table, measure: str) -> tuple[str, float]:
    """The best peer, and how many times better than it spillcache did."""
    present = [peer for peer in PEERS if peer in table.samples]
    peer = _better(measure)(present, key=lambda peer: table[peer, measure], default="")
    ratio = table["spillcache", measure] / table[peer, measure]
    return peer, ratio if _better(measure) is max else 1 / ratio


def _judge(table: Table, gb: float) -> None:
    for measure, needed in {WRITE: 2.5, CPU: 1 / 0.7, COLD: 1.2, SCAN: 1.5, TAKE: 2.5, ROW: 2}.items():
        peer, ahead = lead(table, measure)
        name = f"{measure}: times better than the best peer ({peer})"
        # Nothing is faster than the disk, which only has to move the compressed bytes.
        share = table["spillcache", measure] * table["spillcache", SIZE] / gb / table[DISK, measure]
        if share >= 0.9 and ahead < needed:
            table.target(f"{measure}: share of the bare disk; {ahead:.2f} times {peer}", share, "≥", 0.9)
        else:
            table.target(
                name if math.isnan(share) else f"{name}; {share:.0%} of the disk", ahead, "≥", needed
            )
    table.target(f"{SIZE}: against Blosc's own frames", 1 / lead(table, SIZE)[1], "≤", 1.04)


# zarr without zarrs is far behind, and runs only when --only names it.
_COMPRESSED = ["spillcache", *PEERS]
_OTHERS = ["spillcache, no kernel", "spillcache, uncompressed", "np.memmap", "list and torch.cat"]
PARTS = {
    "float32": partial(compare, "MiniLM hidden states, float32", "hidden", _COMPRESSED + _OTHERS),
    "bfloat16": partial(compare, "MiniLM hidden states, bfloat16", "hidden-bfloat16", _COMPRESSED),
    "logits": partial(compare, "distilgpt2 logits, float32", "logits", _COMPRESSED),
}
