"""What spilling costs the loop that makes the outputs."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import spillcache
from benchmarks import data
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, isolated, prime, timed
from benchmarks.store.stores import Layout, spill, warm_up
from benchmarks.tables import Samples, Table

BUDGET_GB = 0.064
RATE, TIME = "outputs MB/s", "time against discarding"
STRETCH_S = 0.25  # short, so that both halves of a pair meet the same machine
PAIRS_PER_REPEAT = 8

Work = Callable[[], Callable[[], object]]


def _arithmetic() -> Callable[[], object]:
    """A long call that releases the GIL, as a CPU model's do."""
    values = np.linspace(1, 2, 8192)
    return partial(np.sin, values, out=np.empty_like(values))


def _tiny_call() -> Callable[[], object]:
    """A microsecond or two of torch, which gives up the GIL and takes it back, as launching a kernel does."""
    import torch

    values = torch.ones(8)
    return partial(torch.add, values, values, out=torch.empty_like(values))


class Producer:
    """Makes batches with a fixed number of calls on one core.

    It counts work and not time, so whatever is taken from it shows.
    """

    def __init__(self, mb_per_s: float, batch_rows: int = 2048, work: Work = _arithmetic) -> None:
        self.mb_per_s, self.batch_rows, self.work, self.calls = mb_per_s, batch_rows, work, 100
        for _ in range(3):
            self.tune(iter(self))

    def tune(self, batches: Iterator[Any]) -> None:
        """Sets the work to give the wanted rate. A shared machine's speed drifts by half within minutes."""
        wanted_s = next(batches).nbytes / 1e6 / self.mb_per_s
        took_s = statistics.median(timed(next, batches)[0] for _ in range(9))
        self.calls = round(self.calls * wanted_s / took_s)

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.over(itertools.cycle(Outputs("hidden", 0.4, self.batch_rows)))

    def over(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        call = self.work()
        for batch in batches:
            for _ in range(self.calls):
                call()
            yield batch.copy()


class _Steady:
    def __init__(self, work: Work, device: str) -> None:
        import torch

        self._producer = Producer(200, work=work)
        self._batches = (torch.from_numpy(batch).to(device) for batch in self._producer)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def tune(self) -> None:
        self._producer.tune(self)


def _encoder(device: str) -> Iterator[Any]:
    from transformers import AutoModel

    model = AutoModel.from_pretrained(data.ENCODER).to(device)
    batches = data.tokens(data.ENCODER)[:2048].to(device).split(2 if device == "cpu" else 64)
    return (model(ids).last_hidden_state.flatten(0, 1) for ids in itertools.cycle(batches))


def _language_model(device: str) -> Iterator[Any]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(data.LANGUAGE_MODEL).to(device)
    batches = data.tokens(data.LANGUAGE_MODEL).to(device).view(-1, 1, 64)
    return (model(ids, use_cache=False).logits[0] for ids in itertools.cycle(batches))


def _pairs(source: Callable[[str], Iterator[Any]], pool: str, run: Run, folder: Path) -> Samples:
    import torch

    torch.set_grad_enabled(False)
    batches, layout, kept = source(run.device), Layout.of(pool, folder), []
    settle = (lambda: None) if run.device == "cpu" else partial(torch.cuda.synchronize, run.device)

    def stretch(sink: Callable[[Any], object], steps: int) -> float:
        # An untimed step first: its background work stands in for that of the last, which outlasts the clock.
        sink(next(batches))
        settle()
        began = time.perf_counter()
        for batch in itertools.islice(batches, steps):
            sink(batch)
        settle()
        return time.perf_counter() - began

    with (
        spillcache.SpillCache(folder / "cache", budget_gb=BUDGET_GB) as cache,
        (folder / "file").open("wb") as file,
    ):
        sinks = {
            "discarding": lambda batch: None,
            "spillcache": cache.append,
            "synchronous writer": lambda batch: file.writelines(layout.compress(batch.cpu().numpy())),
        }
        if run.device != "cpu":
            sinks[".cpu() into a list"] = lambda batch: kept.append(batch.cpu())
        first = next(batches)
        for _ in range(math.ceil(2 * BUDGET_GB * 1e9 / first.nbytes)):  # from here on, every byte spills
            cache.append(first)
        steps = math.ceil(STRETCH_S / min(stretch(sinks["discarding"], 2) / 2 for _ in range(2)))
        samples: Samples = {
            name: {RATE: [], TIME: []} for name in sinks if name == "discarding" or run.wants(name)
        }
        for order in itertools.islice(
            itertools.cycle(itertools.permutations(samples)), PAIRS_PER_REPEAT * run.repeats
        ):
            if isinstance(batches, _Steady):
                batches.tune()
            seconds = {name: stretch(sinks[name], steps) for name in order}
            kept.clear()
            for name, row in samples.items():
                row[RATE].append(round(steps * first.nbytes / 1e6 / seconds[name], 2))
                row[TIME].append(round(seconds[name] / seconds["discarding"], 4))
        cache.append(last := next(batches))
    stored = spillcache.open(folder / "cache")["output"]
    np.testing.assert_array_equal(stored[: len(first)], first.cpu())
    np.testing.assert_array_equal(stored[-len(last) :], last.cpu())
    return samples


def slowdown(table: Table, name: str) -> tuple[float, float, float]:
    """The geometric mean of the paired ratios, which rare stalls do move, and its 95% bootstrap interval."""
    logs = np.log(table.samples[name][TIME])
    means = np.random.default_rng(0).choice(logs, (10_000, len(logs))).mean(axis=1)
    return tuple(np.exp([logs.mean(), *np.percentile(means, [2.5, 97.5])]).tolist())


def overhead(title: str, source: Callable[[str], Iterator[Any]], pool: str, most: float, run: Run) -> Table:
    with run.scratch() as folder:
        samples = isolated(_pairs, source, pool, run, folder)
    note = (
        f"{PAIRS_PER_REPEAT * run.repeats} rounds of {STRETCH_S} s each, in changing order, on {run.device}. "
        f"The cache stays open with its {BUDGET_GB} GB budget full. The control compresses and writes on the "
        "loop's thread."
    )
    table = Table(title, note, samples)
    for name in list(samples)[1:]:
        mean, *interval = slowdown(table, name)
        if name == "spillcache":
            table.target("time against discarding", mean, "≤", most, interval)
        else:
            table.note += f" The mean for the {name} is {mean:.3f} ({interval[0]:.3f} to {interval[1]:.3f})."
    return table


def _inside(way: str, gb: float, pause_s: float, folder: Path) -> Measures:
    outputs = Outputs("hidden", gb, 4096)
    slots = math.ceil(BUDGET_GB * 1e9 / outputs.row_nbytes / outputs.batch_rows) if way == "ring" else 1
    ring = itertools.cycle(np.ones((slots, outputs.batch_rows, *outputs.shape[1:]), outputs.dtype))
    with spillcache.SpillCache(folder / "cache", budget_gb=BUDGET_GB) as cache:
        sink = cache.append if way == "append" else lambda batch: np.copyto(next(ring), batch)
        for batch in Outputs("hidden", 2 * BUDGET_GB, outputs.batch_rows):
            sink(batch)
        times, due = [], time.perf_counter()
        for batch in outputs:
            due += pause_s
            time.sleep(max(0, due - time.perf_counter()))
            times.append(timed(sink, batch)[0] * 1e3)
    if way == "append":
        stored = spillcache.open(folder / "cache")["output"]
        skipped = len(stored) - outputs.rows
        outputs.scan(lambda rows: stored[skipped + rows.start : skipped + rows.stop])
    return {"mean ms": np.mean(times), "median ms": np.median(times), "longest ms": max(times)}


def inside_append(run: Run) -> Table:
    outputs = Outputs("hidden", run.gb / 2, 4096)
    with run.scratch() as folder:
        warm_up(folder)
        rate = outputs.gb / min(timed(spill, folder / name, outputs)[0] for name in "ab") / 3
    batch_gb = outputs.batch_rows * outputs.row_nbytes / 1e9
    ways = {"spillcache": "append", "copy into as much memory": "ring", "copy into one buffer": "buffer"}
    jobs = {name: partial(_inside, way, run.gb / 4, batch_gb / rate) for name, way in ways.items()}
    note = (
        f"The producer sleeps between batches of {batch_gb * 1e3:.1f} MB, to give {rate * 1e3:.0f} MB/s, a "
        f"third of the top write speed. The {BUDGET_GB} GB budget is full. Both copies go to memory that is "
        "already resident; one buffer also stays in the CPU's cache."
    )
    table = Table("Time inside append", note, run.alternate(jobs))
    for copy in list(ways)[1:]:
        ratio = table["spillcache", "mean ms"] / table[copy, "mean ms"]
        table.target(f"mean time against a {copy}", ratio, "≤", 1.5)
    return table


def _small(spilling: bool, folder: Path) -> Measures:
    import torch

    rows = torch.from_numpy(data.pool("hidden")[:32])
    batch = {"logits": rows[:, :10].clone(), "features": rows[:, 10:42].clone(), "label": torch.arange(32)}
    kept, count = [], 20_000
    prime(0.3)
    with spillcache.SpillCache(folder / "cache") as cache:
        cache.append(batch)
        with Meter() as meter:
            for _ in range(count):
                if spilling:
                    cache.append(batch)
                else:
                    kept.append({key: value.clone() for key, value in batch.items()})
    np.testing.assert_array_equal(cache.view()["features"][-32:], batch["features"])
    return {"µs per batch": meter.seconds / count * 1e6}


def small_batches(run: Run) -> Table:
    jobs = {"spillcache": partial(_small, True), "clones in a list": partial(_small, False)}
    note = "20,000 batches of three tensors, of shapes (32, 10), (32, 32) and (32,)."
    table = Table("Small batches", note, run.alternate(jobs))
    ratio = table["spillcache", "µs per batch"] / table["clones in a list", "µs per batch"]
    table.target("time against cloning", ratio, "≤", 3)
    return table


def _in_ram(spilling: bool, gb: float, folder: Path) -> Measures:
    import torch

    def collect(outputs: Outputs) -> Any:
        batches = map(torch.from_numpy, outputs)
        if not spilling:
            return torch.cat([batch.clone() for batch in batches])
        with spillcache.SpillCache(budget_gb=1 + 2 * gb, tmp_dir=folder) as cache:
            for batch in batches:
                cache.append(batch)
        return cache.view().torch()["output"][:]

    collect(Outputs("hidden", 1e-9))
    outputs = Outputs("hidden", gb)
    prime(2.1 * gb)
    with Meter() as meter:
        result = collect(outputs)
    outputs.scan(result.__getitem__)
    return {"seconds": meter.seconds, "peak RSS MB": meter.rss_mb}


def under_budget(run: Run) -> Table:
    gb = run.gb / 2
    jobs = {"spillcache": partial(_in_ram, True, gb), "list and torch.cat": partial(_in_ram, False, gb)}
    note = (
        f"{gb:g} GB of hidden states go into a temporary cache that never spills, and come out as one tensor."
    )
    table = Table("A run that fits its budget", note, run.alternate(jobs))
    ratio = table["spillcache", "seconds"] / table["list and torch.cat", "seconds"]
    table.target("time against a list and torch.cat", ratio, "<", 1)
    return table


def _checkpoint(producer: Producer, checkpoint_s: float | None, folder: Path) -> Measures:
    warm_up(folder)
    backlog = Outputs("hidden", 1.1, producer.batch_rows)
    batches = itertools.islice(producer, 250)
    prime(1.2)
    with spillcache.SpillCache(folder / "cache", checkpoint_s=checkpoint_s) as cache:
        for batch in backlog:
            cache.append(batch)
        with Meter() as meter:
            times = [timed(cache.append, batch)[0] for batch in batches]
        measures = {"seconds": meter.seconds, "longest append ms": max(times) * 1e3}
        if checkpoint_s is None:
            return measures | {"blocking flush s": timed(cache.flush)[0]}
        committed = spillcache.open(folder / "cache", partial=True)
        if committed.num_samples <= backlog.rows:
            raise AssertionError("no checkpoint both began and ended while the clock ran")
        rows = np.linspace(0, backlog.rows - 1, 500, dtype=int)
        backlog.check(rows, committed["output"][rows])
        return measures


def checkpoints(run: Run) -> Table:
    producer = Producer(200)
    jobs = {
        "no checkpoint": partial(_checkpoint, producer, None),
        "spillcache": partial(_checkpoint, producer, 2.5),
    }
    note = (
        "Four seconds of a long run: the default 1 GB budget is full, and a one-core producer gives 200 "
        "MB/s. A checkpoint is made to fall inside them, and what it adds is spread over the default 60 s. "
        "As an upper bound, the same commit is also timed as a flush() that stops the loop."
    )
    table = Table("Checkpoints", note, run.alternate(jobs))
    added_s = table["spillcache", "seconds"] - table["no checkpoint", "seconds"]
    table.target("% of a run, at one checkpoint in 60 s", 100 * added_s / 60, "<", 2)
    table.target(
        "the same, if each stopped the loop", 100 * table["no checkpoint", "blocking flush s"] / 60, "<", 2
    )
    return table


PARTS = {
    "producer": partial(overhead, "arithmetic on one core", partial(_Steady, _arithmetic), "hidden", 1.04),
    "tiny-calls": partial(overhead, "tiny torch calls", partial(_Steady, _tiny_call), "hidden", 1.05),
    "encoder": partial(overhead, "MiniLM on every core", _encoder, "hidden", 1.04),
    "language-model": partial(overhead, "distilgpt2 on every core", _language_model, "logits", 1.04),
    "append": inside_append,
    "small": small_batches,
    "under-budget": under_budget,
    "checkpoints": checkpoints,
}
