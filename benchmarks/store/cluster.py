"""Writing to an object store, and caches of a thousand parts. The server is SeaweedFS, on loopback."""

import concurrent.futures
import pickle
import statistics
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import obstore.store

import spillcache
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, files, timed
from benchmarks.store.stores import warm_up
from benchmarks.tables import Table
from tests.store.anywhere import seaweedfs

WRITE, CPU, RSS, MS = "write MB/s", "CPU s per GB", "peak RSS MB", "ms"
BUDGET_GB, PUT_NBYTES, PUTS = 0.25, 1 << 24, 4
PARTS_IN_ALL, REQUESTS = 1000, "requests a part"
FIRST, LAST = "starting the 10th writer", "starting the 1,000th"
LOCAL, REMOTE = "`open`, in a folder", "`open`, on SeaweedFS"
NEW_TASK, LATER_TASK = "a worker's first task on a view", "each later task"


def _objects(url: str, options: dict[str, Any]) -> Any:
    return obstore.store.from_url(url, **options, client_options={"allow_http": True})


def _measures(outputs: Outputs, meter: Meter) -> Measures:
    return {WRITE: outputs.gb * 1e3 / meter.seconds, CPU: meter.cpu_s / outputs.gb, RSS: meter.rss_mb}


def _loaded(gb: float) -> Outputs:
    outputs = Outputs("hidden", gb)
    outputs.pool = np.array(outputs.pool)
    return outputs


def _put(gb: float, options: dict[str, Any], folder: Path) -> Measures:
    outputs, objects = _loaded(gb), _objects(f"s3://lab/{uuid.uuid4().hex}", options)
    data, total = memoryview(outputs.pool).cast("B"), round(outputs.gb * 1e9)

    def put(at: int) -> None:
        piece = data[at % (len(data) - PUT_NBYTES) :][: min(PUT_NBYTES, total - at)]
        objects.put(str(at), piece, use_multipart=False)

    with Meter() as meter, concurrent.futures.ThreadPoolExecutor(PUTS) as pool:
        list(pool.map(put, range(0, total, PUT_NBYTES)))
    objects.delete(list(map(str, range(0, total, PUT_NBYTES))))
    return _measures(outputs, meter)


def _spill(compression: str, gb: float, options: dict[str, Any], folder: Path) -> Measures:
    warm_up(folder)
    outputs, url = _loaded(gb), f"s3://lab/{uuid.uuid4().hex}"
    settings = {"budget_gb": BUDGET_GB, "compression": compression, "tmp_dir": folder}
    with Meter() as meter, spillcache.SpillCache(url, storage_options=options, **settings) as cache:
        for batch in outputs:
            cache.append(batch)
    last = slice(outputs.rows - outputs.batch_rows, outputs.rows)
    outputs.check(last, spillcache.open(url, storage_options=options)["output"][last])
    spillcache.remove(url, storage_options=options)
    return _measures(outputs, meter)


def writing(run: Run) -> Table:
    gb, plain = run.gb / 4, "plain obstore puts"
    with seaweedfs.running(run.dir) as endpoint:
        options = seaweedfs.options_for(endpoint)
        _put(gb / 2, options, Path())  # a new server is slow at first, whoever comes
        jobs = {f'spillcache, "{how}"': partial(_spill, how, gb, options) for how in ("none", "fast")}
        samples = run.alternate({plain: partial(_put, gb, options)} | jobs)
    note = (
        f"{gb:.2g} GB of hidden states, to SeaweedFS on the same cores, under a budget of {BUDGET_GB:g} GB. "
        f"The plain puts are of 16 MiB, {PUTS} at a time, straight from memory. CPU time is the client's."
    )
    table = Table("Writing to an object store", note, samples)
    for name in jobs:
        table.target(f"{name}: speed against plain puts", table[name, WRITE] / table[plain, WRITE], "≥", 0.9)
        table.target(f"{name}: {RSS}", table[name, RSS], "≤", BUDGET_GB * 1e3 + 64)
    return table


def _task(path: Path, number: int, size: int) -> float:
    """Writes a part. Returns how long it took to open the cache and have a first batch accepted."""
    index = np.arange(number * size, (number + 1) * size)
    with Meter() as meter:
        cache = spillcache.SpillCache(path, mode="a", rank="any", num_samples=PARTS_IN_ALL * size)
        cache.append(index[:10].astype(np.int32), index=index[:10])
    with cache:
        cache.append(index[10:].astype(np.int32), index=index[10:])
    return meter.seconds


def _open(path: Path, folder: Path) -> Measures:
    warm_up(folder)
    with Meter() as meter:
        view = spillcache.open(path)
        value = view["output"][view.num_samples // 2]  # a read, in case opening puts something off
    np.testing.assert_equal(value, view.num_samples // 2)
    return {MS: meter.seconds * 1e3}


def _open_remote(url: str, options: dict[str, Any], folder: Path) -> Measures:
    """It is timed by itself, and then its requests are counted on their way through a proxy."""
    from tests.store.anywhere.s3 import Server

    warm_up(folder)
    seconds, _ = timed(partial(spillcache.open, url, storage_options=options))
    with Server().before(options["endpoint"]) as proxy:
        assert spillcache.open(url, storage_options=proxy.options).complete
    return {MS: seconds * 1e3, REQUESTS: len(proxy.exchanges) / PARTS_IN_ALL}


def _start(later: bool, pickled: bytes, folder: Path) -> Measures:
    """A worker's first task on a view, or a later one."""
    warm_up(folder)

    def task(position: int) -> None:
        np.testing.assert_equal(pickle.loads(pickled)["output"][position], position)

    seconds = [timed(task, position)[0] for position in range(0, 20_000, 2000)]
    return {MS: 1e3 * (statistics.median(seconds[1:]) if later else seconds[0])}


def _upload(path: Path, url: str, options: dict[str, Any]) -> None:
    """The records, and for each part one object, so that it is listed. Any other read would fail."""
    objects = _objects(url, options)
    wanted = [*files(path / "_spillcache/state"), *path.glob("_spillcache/part-*/zarr.json")]
    with concurrent.futures.ThreadPoolExecutor(PUTS) as pool:
        list(pool.map(lambda file: objects.put(file.relative_to(path).as_posix(), file.read_bytes()), wanted))


def many_parts(run: Run) -> Table:
    size, url = max(int(10_000 * run.gb), 20), "s3://lab/parts"
    with run.scratch() as folder, seaweedfs.running(run.dir) as endpoint:
        path, options = folder / "cache", seaweedfs.options_for(endpoint)
        starts = [1e3 * _task(path, number, size) for number in range(PARTS_IN_ALL)]
        samples = {FIRST: {MS: starts[5:15]}, LAST: {MS: starts[-10:]}}
        _upload(path, url, options)
        pickled = pickle.dumps(spillcache.open(path))
        samples |= run.alternate(
            {
                LOCAL: partial(_open, path),
                REMOTE: partial(_open_remote, url, options),
                NEW_TASK: partial(_start, False, pickled),
                LATER_TASK: partial(_start, True, pickled),
            }
        )
    note = (
        f'{PARTS_IN_ALL * size:,} samples, from writers with `rank="any"` that each took a run of positions. '
        "A writer's start lasts until its first batch is accepted, in a folder. A task unpickles a view, and "
        "reads one sample."
    )
    table = Table(f"A cache of {PARTS_IN_ALL:,} parts", note, samples)
    table.target("the 1,000th start against the 10th", table[LAST, MS] / table[FIRST, MS], "≤", 2)
    table.target(f"{LOCAL}: {MS}", table[LOCAL, MS], "≤", 1000)
    table.target(f"{REMOTE}: {REQUESTS}", table[REMOTE, REQUESTS], "≤", 3)
    for name in NEW_TASK, LATER_TASK:
        table.target(f"{name}: {MS}", table[name, MS], "≤", 50)
    return table


PARTS = {"write": writing, "parts": many_parts}
