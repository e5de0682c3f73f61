"""Writing and reading real outputs: spillcache against its peers, the bare disk and the bare codec."""

import math
import mmap
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import stores
from benchmarks.data import Outputs
from benchmarks.harness import CORES, Measures, Meter, Run, evict, prime, size_gb, timed, warm
from benchmarks.stores import Layout
from benchmarks.tables import Table

STORES = {
    "spillcache": stores.Spillcache,
    "spillcache, uncompressed": stores.SpillcacheRaw,
    "list and torch.cat": stores.ListAndCat,
    "np.memmap": stores.Memmap,
    "zarr append": stores.ZarrAppend,
    "zarr, whole shards": stores.ZarrShards,
    "zarr with zarrs": stores.Zarrs,
    "h5py": stores.H5py,
    "TensorStore": stores.TensorStore,
}
FAST_PEERS = ["zarr with zarrs", "h5py", "TensorStore"]
PEERS = ["zarr, whole shards", *FAST_PEERS]
APPEND_SHARE = 0.05  # of the data, for zarr append alone

WRITE, CPU, RSS, SIZE = "write MB/s", "CPU s/GB", "peak RSS MB", "size GB"
COLD, SCAN, TAKE, ROW = "cold scan MB/s", "warm scan MB/s", "256 rows ms", "one row µs"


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


def _disk(flags: int, data: str, gb: float, folder: Path) -> Measures:
    """Two threads, each writing a file of its own in 8 MB calls, and syncing it."""
    block = mmap.mmap(-1, 1 << 23, flags=mmap.MAP_PRIVATE)  # page-aligned, as direct writes need
    block.madvise(mmap.MADV_HUGEPAGE)
    block.write(Outputs(data, gb).pool.reshape(-1).view(np.uint8)[: len(block)])

    def write(name: str) -> None:
        descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT | flags)
        for _ in range(math.ceil(gb * 1e9 / 2 / len(block))):
            os.write(descriptor, block)
        os.fsync(descriptor)
        os.close(descriptor)

    prime(0 if flags else 1.2 * gb)
    with Meter() as meter, ThreadPoolExecutor(2) as threads:
        list(threads.map(write, "ab"))
    size = size_gb(folder)
    return {WRITE: size * 1e3 / meter.seconds, CPU: meter.cpu_s / size}


def _codec(data: str, layout: Layout, _: Path) -> Measures:
    rows = Outputs(data, 1).pool
    next(layout.compress(rows))
    with Meter() as meter:
        sum(map(len, layout.compress(rows)))
    return {WRITE: rows.nbytes / 1e6 / meter.seconds, CPU: meter.cpu_s / rows.nbytes * 1e9}


def compare(title: str, data: str, names: list[str], run: Run) -> Table:
    with run.scratch() as folder:
        layout = Layout.of(data, folder)
    jobs = {
        name: partial(_store, kind, data, run.gb * (APPEND_SHARE if name == "zarr append" else 1), layout)
        for name, kind in STORES.items()
        if name in names or run.only
    }
    jobs["bare disk, direct"] = partial(_disk, os.O_DIRECT, data, run.gb)
    jobs["bare disk, buffered"] = partial(_disk, 0, data, run.gb)
    jobs["bare codec, one core"] = partial(_codec, data, layout)
    outputs = Outputs(data, run.gb)
    note = (
        f"{outputs.gb:.2f} GB in batches of {outputs.batch_rows} rows, written and synced, under a budget of "
        f"{stores.BUDGET_GB} GB. All compressed stores use chunks of {layout.chunk} and Blosc "
        "{cname}-{clevel} with {shuffle}, and all but h5py use CRC32C. ".format(**layout.blosc)
        + "Scans read 16 MB slices; random reads are warm. RSS is the growth during the write."
    )
    if "zarr append" in jobs and run.wants("zarr append"):
        note += f" zarr append is given {APPEND_SHARE:.0%} of the data."
    table = Table(title, note, run.alternate(jobs))
    _judge(table, outputs.gb)
    return table


def _judge(table: Table, gb: float) -> None:
    def lead(measure: str, ours: str, theirs: str) -> float:
        ratio = table[ours, measure] / table[theirs, measure]
        return ratio if measure.endswith("MB/s") else 1 / ratio

    def against_best(measure: str) -> tuple[str, float]:
        leads = {peer: lead(measure, "spillcache", peer) for peer in PEERS if peer in table.samples}
        peer = min(leads, key=leads.__getitem__, default="")
        return f"{measure}: times better than the best peer ({peer})", leads.get(peer, math.nan)

    # The write target can be met in either of two ways. The disk only has to take the compressed bytes.
    disk = np.max([table[f"bare disk, {way}", WRITE] for way in ("direct", "buffered")])
    limits = {
        "disk": disk * gb / table["spillcache", SIZE],
        "codec": CORES * table["bare codec, one core", WRITE],
    }
    bottleneck = min(limits, key=limits.__getitem__)
    share = table["spillcache", WRITE] / np.min(list(limits.values()))
    name, ahead = against_best(WRITE)
    limit = f"the {bottleneck}'s limit of {limits[bottleneck]:,.0f} MB/s"
    if share >= 0.9 and ahead < 1.5:
        table.target(f"{WRITE}: share of {limit}; or 1.5 times the best peer ({ahead:.2f})", share, "≥", 0.9)
    else:
        table.target(f"{name}; or 90% of {limit} ({share:.0%})", ahead, "≥", 1.5)
    table.target(*against_best(CPU), "≥", 1)
    for measure in (COLD, SCAN, TAKE, ROW):
        table.target(*against_best(measure), "≥", 1.3)
    least = np.min([against_best(measure)[1] for measure in (WRITE, COLD, SCAN, TAKE, ROW)])
    table.target("writing, scanning and random reads: the least lead over the best peer", least, "≥", 1)
    table.target(f"{WRITE}: times zarr append", lead(WRITE, "spillcache", "zarr append"), "≥", 10)

    raw = {
        measure: lead(measure, "spillcache, uncompressed", "np.memmap")
        for measure in (WRITE, COLD, SCAN, TAKE, ROW)
    }
    table.target(f"{WRITE}, uncompressed: times np.memmap", raw.pop(WRITE), "≥", 1)
    if not math.isnan(raw[SCAN]):
        ratios = ", ".join(f"{ratio:.2f} ({measure.rsplit(' ', 1)[0]})" for measure, ratio in raw.items())
        table.note += f" Uncompressed, spillcache reads at these multiples of np.memmap's speed: {ratios}."


# The contenders that are far behind on the first data set run on the others only when --only names them.
PARTS = {
    "float32": partial(compare, "MiniLM hidden states, float32", "hidden", list(STORES)),
    "bfloat16": partial(
        compare, "MiniLM hidden states, bfloat16", "hidden-bfloat16", ["spillcache", *FAST_PEERS]
    ),
    "logits": partial(compare, "distilgpt2 logits, float32", "logits", ["spillcache", *FAST_PEERS]),
}
