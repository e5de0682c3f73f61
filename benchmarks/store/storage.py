"""Writing and reading real outputs: spillcache against its peers and the bare disk."""

import math
import mmap
import os
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, evict, files, new_process, prime, size_gb, timed, warm
from benchmarks.store import stores
from benchmarks.store.stores import Layout
from benchmarks.tables import Samples, Table

PEERS = {
    "Blosc2": stores.Blosc2,
    "h5py": stores.H5py,
    "Vortex": stores.Vortex,
    "TensorStore": stores.TensorStore,
    "Lance": stores.Lance,
    "zarr with zarrs": stores.Zarrs,
}
# These enter no ratio, and run on float32 alone.
OTHERS = {
    "spillcache, no kernel": stores.SpillcacheWithoutKernel,
    "spillcache, uncompressed": stores.SpillcacheRaw,
    "np.memmap": stores.Memmap,
    "list and torch.cat": stores.ListAndCat,
}
STORES = {"spillcache": stores.Spillcache, **PEERS, **OTHERS}
# The other peers read far more slowly. They run once, since repeating them would take minutes.
REPEATED = ["spillcache", "Blosc2", "h5py"]
DISK = "bare disk"
Maker = Callable[[Path], stores.Store]

WRITE, CPU, RSS, SIZE = "write MB/s", "CPU s/GB", "peak RSS MB", "size GB"
COLD, SCAN, TAKE, ROW = "cold scan MB/s", "warm scan MB/s", "256 rows ms", "one row µs"
MEASURES = [WRITE, CPU, RSS, SIZE, COLD, SCAN, TAKE, ROW]
_SCANNING_S = 0.3  # a fast store's scan is too short to time just once
FLIPS = 10
MISSED = f"flips missed of {FLIPS}"
_SAMPLE_GB = 0.017  # in which they are flipped: a little more than one slice of a scan


def _store(make: Maker, data: str, gb: float, folder: Path) -> Measures:
    rehearsal = make(folder / "rehearsal")  # imports, plug-ins and thread pools are not measured
    rehearsal.write(Outputs(data, 0.002))
    rehearsal.open()(0)

    store, outputs = make(folder / "store"), Outputs(data, gb)
    prime(gb * (2.1 if isinstance(store, stores.ListAndCat) else 1.2))
    with Meter() as meter:
        store.write(outputs)
    measures = {WRITE: outputs.gb * 1e3 / meter.seconds, CPU: meter.cpu_s / outputs.gb, RSS: meter.rss_mb}
    if size := size_gb(store.folder):
        evict(store.folder)
        measures |= {SIZE: size, COLD: outputs.scan(store.open(), store.layout.shard[0], check=False)}
        warm(store.folder)
    read = store.open()
    # The first pass checks the values, and pays for the first use of its memory and of any mapping.
    outputs.scan(read, store.layout.shard[0])
    speeds, enough = [], time.perf_counter() + _SCANNING_S
    while not speeds or time.perf_counter() < enough:
        speeds.append(outputs.scan(read, store.layout.shard[0], check=False))
    measures[SCAN] = statistics.median(speeds)
    store.tune_for_rows()

    # No row is asked for twice, unless the run is too small to have enough of them.
    rows = np.resize(np.random.default_rng(0).permutation(outputs.rows), (6, 256))

    def seconds(call: Callable[[Any], Any], key: Any) -> float:
        took, got = timed(call, key)
        outputs.check(np.atleast_1d(key), got if np.ndim(key) else got[None])
        return took  # and the result is freed, or the next read would mostly wait for fresh pages

    measures[TAKE] = 1e3 * statistics.median(seconds(partial(store.take, read), some) for some in rows[:-1])
    measures[ROW] = 1e6 * statistics.median(seconds(read, row) for row in rows[-1].tolist())
    return measures


def _write_sample(make: Maker, data: str, folder: Path) -> None:
    store, outputs = make(folder), Outputs(data, _SAMPLE_GB)
    store.write(outputs)
    outputs.scan(store.open(), outputs.rows)  # so that a later error is the flip's doing


def _reads_wrong(make: Maker, data: str, folder: Path) -> bool:
    outputs = Outputs(data, _SAMPLE_GB)
    try:
        read = (store := make(folder)).open()
        got = [(rows, read(rows)) for rows in outputs.slices(store.layout.shard[0])]
    except KeyboardInterrupt:
        raise
    except BaseException:  # a panic in Rust is no `Exception`
        return False
    return not all(outputs.matches(rows, values) for rows, values in got)


def _missed_flips(make: Maker, data: str, folder: Path) -> int:
    """How many copies, each with one bit of its largest file flipped, give wrong values or a crash."""
    rng, missed, process = np.random.default_rng(0), 0, new_process()
    process.submit(_write_sample, make, data, sound := folder / "sound").result()
    for flip in range(FLIPS):
        file = max(files(shutil.copytree(sound, folder / str(flip))), key=os.path.getsize)
        content = bytearray(file.read_bytes())
        content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        file.write_bytes(content)
        try:
            missed += process.submit(_reads_wrong, make, data, folder / str(flip)).result()
        except BrokenProcessPool:
            missed, process = missed + 1, new_process()
    process.shutdown()
    return missed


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


def compare(title: str, data: str, run: Run, *, in_full: bool = False) -> Table:
    """`in_full` adds the uncompressed stores, and the flipped bits."""
    gb = run.gb / 2
    outputs = Outputs(data, gb)
    with run.scratch() as folder:
        layout = Layout.of(data, folder)
    names = [name for name in STORES if run.wants(name) and (in_full or name not in OTHERS)]
    jobs, contenders = {}, {}
    for name in names:
        for setting in STORES[name].settings:
            job = " ".join([name, *map(str, setting.values())])
            make = partial(STORES[name], layout=layout, **setting)
            jobs[job], contenders[job] = partial(_store, make, data, gb), name
        if name == "spillcache":  # next in time, since a shared disk's speed drifts
            jobs[DISK], contenders[DISK] = partial(_disk, data, gb), DISK
    repeated = [*(names if run.only else REPEATED), DISK]
    once = {job: jobs.pop(job) for job in list(jobs) if contenders[job] not in repeated}
    everyone = replace(run, only=[])
    samples: Samples = {name: {} for name in names}
    for job, measures in (everyone.alternate(jobs) | everyone.alternate(once, repeats=1)).items():
        best = samples.setdefault(contenders[job], {})
        for measure, values in measures.items():
            best[measure] = _better(measure)(values, best.get(measure, values), key=statistics.median)
    for name in names:
        if in_full and SIZE in samples[name]:
            with run.scratch() as folder:
                make = partial(STORES[name], layout=layout, **STORES[name].settings[0])
                samples[name][MISSED] = [_missed_flips(make, data, folder)]
    note = (
        f"{outputs.gb:.2f} GB in batches of {outputs.batch_rows} rows, written and synced, under a budget of "
        f"{stores.BUDGET_GB} GB. spillcache has chunks of {layout.chunk}."
    )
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
    for measure, needed in {WRITE: 2, CPU: 2, SCAN: 1.1, TAKE: 2.5, ROW: 2}.items():
        peer, ahead = lead(table, measure)
        # No write is faster than the disk, which only has to take the compressed bytes.
        share = table["spillcache", WRITE] * table["spillcache", SIZE] / gb / table[DISK, WRITE]
        if measure == WRITE and ahead < needed:
            table.target(f"{measure}: share of the bare disk; {ahead:.2f} times {peer}", share, "≥", 0.9)
        else:
            table.target(f"{measure}: times better than the best peer ({peer})", ahead, "≥", needed)
    blosc = table["spillcache", SIZE] / table["TensorStore", SIZE]
    table.target(f"{SIZE}: against Blosc's own frames", blosc, "≤", 1.04)
    table.target(MISSED, table["spillcache", MISSED], "≤", 0)


PARTS = {
    "float32": partial(compare, "MiniLM hidden states, float32", "hidden", in_full=True),
    "bfloat16": partial(compare, "MiniLM hidden states, bfloat16", "hidden-bfloat16"),
    "logits": partial(compare, "distilgpt2 logits, float32", "logits"),
}
