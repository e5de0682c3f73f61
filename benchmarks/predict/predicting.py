"""What `predict`'s checks cost, and `client=` against processes with fixed ranks."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import spillcache
from benchmarks.data import ENCODER
from benchmarks.harness import Measures, Run, isolated, timed
from benchmarks.tables import Table

BATCH_SIZE = 32
CALLS, RATE = "batches of the model", "samples/s"
_TRIMMING = "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_"


class Numbers:
    """A data set of any length, which costs next to nothing to load."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, position: int) -> np.ndarray:
        return np.cos(np.arange(1, 17, dtype=np.float32) * position)


def _resume(length: int, model_mode: str, folder: Path) -> Measures:
    import torch

    model, calls = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Dropout(0.05)), []
    loader = torch.utils.data.DataLoader(Numbers(length), 256)
    predict = partial(
        spillcache.predict, model, loader, folder, mode="a", model_mode=model_mode, progress=False
    )
    predict()
    model.register_forward_hook(lambda *_: calls.append(1))
    seconds, _ = timed(predict)
    return {CALLS: len(calls), "seconds": seconds}


def check(run: Run) -> Table:
    large = round(run.gb * 500_000)
    jobs = {
        f"{length:,} samples, {name}": partial(_resume, length, mode)
        for name, mode in (("eval mode", "eval"), ("dropout on", "dropout"))
        for length in (1000, large)
    }
    note = "`predict` is called again on a finished cache. With dropout, the check runs two batches twice."
    table = Table("The check on resuming", note, run.alternate(jobs, repeats=1))
    table.target(f"most {CALLS}", max(table[name, CALLS] for name in table.samples), "≤", 4)
    return table


def _sentences(count: int) -> list[str]:
    found = re.findall(r"[A-Z][a-z]* [^.*=]{20,300}\.", " ".join(" ".join(topics.values()).split()))
    return [found[number % len(found)] for number in range(count)]


def _embed(model: Any, batch: Any) -> Any:
    return model(**batch).last_hidden_state[:, 0]


def _encoder() -> tuple[Any, Callable[[list[str]], Any]]:
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    return AutoModel.from_pretrained(ENCODER), partial(tokenizer, padding=True, return_tensors="pt")


def _collate_rounds(batches: int, rounds: int) -> dict[str, list[float]]:
    from torch.utils.data import DataLoader

    model, tokenize = _encoder()
    loader = DataLoader(_sentences(batches * BATCH_SIZE), BATCH_SIZE, collate_fn=tokenize)
    predict = partial(spillcache.predict, model, loader, step=_embed, progress=False)
    predict(max_batches=2)
    seconds: dict[str, list[float]] = {"checked": [], "trusted": []}
    for turn in range(rounds):
        for name in list(seconds)[:: -1 if turn % 2 else 1]:
            seconds[name].append(timed(partial(predict, check=name == "checked"))[0])
    return seconds


def collate(run: Run) -> Table:
    batches = max(2, round(run.gb * 10))
    seconds = isolated(_collate_rounds, batches, 2 * run.repeats)
    note = (
        f"all-MiniLM-L6-v2 on {batches} batches of {BATCH_SIZE} sentences, which the collate function "
        "tokenizes in the model's own process. `check=False` trusts it to keep their order."
    )
    table = Table("Checking a collate function", note, {name: {"seconds": s} for name, s in seconds.items()})
    ratios = sorted(np.divide(seconds["checked"], seconds["trusted"]))
    table.target(
        "time against a trusted collate", statistics.median(ratios), "≤", 1.03, [ratios[0], ratios[-1]]
    )
    return table


def _warm_up() -> float:
    """Imports and first calls, which every contender is spared. Returns one core's samples a second."""
    import torch

    torch.set_num_threads(1)
    model, tokenize = _encoder()
    loader = torch.utils.data.DataLoader(_sentences(8 * BATCH_SIZE), BATCH_SIZE, collate_fn=tokenize)
    seconds, view = timed(partial(spillcache.predict, model, loader, step=_embed, progress=False))
    return view.num_samples / seconds


def _rank(rank: int, count: int, path: Path, barrier: Any) -> None:
    from torch.utils.data import DataLoader, DistributedSampler

    _warm_up()
    (model, tokenize), texts = _encoder(), _sentences(count)
    # Whole batches are dealt, so that both contenders pad their samples alike.
    batches = np.arange(count).reshape(-1, BATCH_SIZE)
    share = batches[list(DistributedSampler(batches, 2, rank, shuffle=False))].tolist()
    loader = DataLoader(texts, batch_sampler=share, collate_fn=tokenize)
    barrier.wait()
    spillcache.predict(model, loader, path, step=_embed, rank=rank, world_size=2, progress=False)
    barrier.wait()


def _on_ranks(count: int, folder: Path) -> Measures:
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(3, timeout=600)
    ranks = [context.Process(target=_rank, args=(rank, count, folder, barrier)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    barrier.wait()
    began = time.perf_counter()
    barrier.wait()
    stored = spillcache.open(folder).num_samples
    seconds = time.perf_counter() - began
    for rank in ranks:
        rank.join()
    return {RATE: stored / seconds, "seconds": seconds}


def _on_dask(config: dict[str, None], count: int, folder: Path) -> Measures:
    import dask.config
    from distributed import Client, LocalCluster
    from torch.utils.data import DataLoader

    dask.config.set(config)
    model, tokenize = _encoder()
    loader = DataLoader(_sentences(count), BATCH_SIZE, collate_fn=tokenize)
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # or it takes a fixed port
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        client.gather([client.submit(_warm_up, workers=[name], pure=False) for name in client.nthreads()])
        predict = partial(
            spillcache.predict, model, loader, folder, step=_embed, client=client, progress=False
        )
        seconds, view = timed(predict)
    return {RATE: view.num_samples / seconds, "seconds": seconds}


def dask(run: Run) -> Table:
    count = 2 * BATCH_SIZE * max(1, round(isolated(_warm_up) * 30 * run.gb / BATCH_SIZE))
    configs = {"two Dask workers": {}, "two Dask workers, without trimming": {_TRIMMING: None}}
    jobs = {"two fixed ranks": partial(_on_ranks, count)}
    jobs |= {name: partial(_on_dask, config, count) for name, config in configs.items()}
    note = (
        f"all-MiniLM-L6-v2 on {count:,} sentences, with one core for each process. Dask's time includes "
        "sending the model to the workers. One run of each."
    )
    table = Table("`predict` on a Dask cluster", note, run.alternate(jobs, repeats=1))
    for name in configs:
        table.target(
            f"{name}, against fixed ranks", table[name, RATE] / table["two fixed ranks", RATE], "≥", 0.9
        )
    return table


PARTS = {"check": check, "collate": collate, "dask": dask}
