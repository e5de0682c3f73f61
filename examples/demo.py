"""Keep 2 GB of logits in 0.25 GB of RAM, then score them from another process.

A small language model learns Python's own documentation for a few seconds, then predicts each next word.
Nothing is downloaded, and the cache is deleted at the end.

    python examples/demo.py
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil

import spillcache

VOCABULARY = 4096
CONTEXT = 3
BATCH_SIZE = 256


def read_text() -> np.ndarray:
    """The documentation as word numbers, with 0 for rare words."""
    words = re.findall(r"\w+|[^\w\s]+", " ".join(topics.values()))
    numbers = {word: n for n, (word, _) in enumerate(Counter(words).most_common(VOCABULARY - 1), start=1)}
    return np.array([numbers.get(word, 0) for word in words])


@contextmanager
def measured() -> Iterator[None]:
    """Print how far resident memory rose during the block."""
    process, done = psutil.Process(), threading.Event()
    readings = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    print(f"  peak RAM    +{(max(readings) - readings[0]) / 1e9:.2f} GB")


def write(path: Path, data_gb: float, budget_gb: float, train_steps: int) -> None:
    import torch  # here, so that the reading process shows that it needs no torch
    from torch import nn

    windows = torch.from_numpy(read_text()).unfold(0, CONTEXT + 1, 1)
    contexts, targets = windows[:, :-1], windows[:, -1]

    print(f"Training a small language model on {len(windows):,} words of Python's documentation")
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, 32),
        nn.Flatten(),
        nn.Linear(CONTEXT * 32, 64),
        nn.Tanh(),
        nn.Linear(64, VOCABULARY),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for rows in torch.randint(len(windows), (train_steps, BATCH_SIZE)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(contexts[rows]), targets[rows]).backward()
        optimizer.step()

    positions = torch.arange(round(data_gb * 1e9 / (4 * VOCABULARY))) % len(windows)
    print(f"\nWriting the logits for {len(positions):,} words, with a budget of {budget_gb} GB")
    start = time.perf_counter()
    with measured(), torch.no_grad(), spillcache.SpillCache(path, budget_gb=budget_gb) as cache:
        for rows in positions.split(BATCH_SIZE):
            cache.append({"logits": model(contexts[rows]), "target": targets[rows]})
    seconds, stats = time.perf_counter() - start, cache.stats()
    print(f"  outputs     {stats.total_gb:.2f} GB")
    print(f"  on disk     {stats.disk_gb:.2f} GB")
    print(
        f"  speed       {1000 * stats.total_gb / seconds:,.0f} MB/s, model included ({seconds:.1f} s)",
        flush=True,
    )


def surprise(logits: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The negative log-likelihood of each row's target."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(target)), target]


def read(path: Path, budget_gb: float) -> None:
    print("\nReopening the cache in a second process")
    with measured():
        preds = spillcache.open(path, budget_gb=budget_gb)
        logits, target = preds["logits"], preds["target"]
        start = time.perf_counter()
        accuracy = (logits.argmax(axis=1) == target).mean()
        seconds = time.perf_counter() - start
        perplexity = np.exp(logits.map(surprise, target).mean())
    print(f"  logits      {logits.shape} {logits.dtype}")
    print(f"  accuracy    {accuracy:.1%} of next words, on the training text")
    print(f"  perplexity  {perplexity:.1f}")
    print(f"  speed       {logits.nbytes / 1e6 / seconds:,.0f} MB/s for the accuracy ({seconds:.1f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-gb", type=float, default=2.0, help="how many logits to make")
    parser.add_argument("--budget-gb", type=float, default=0.25)
    parser.add_argument("--train-steps", type=int, default=600)
    args = parser.parse_args()

    # In the current folder, since /tmp may itself be in RAM.
    with tempfile.TemporaryDirectory(prefix="demo-", suffix=".zarr", dir=".") as folder:
        write(Path(folder), args.data_gb, args.budget_gb, args.train_steps)
        reader = multiprocessing.get_context("spawn").Process(
            target=read, args=(Path(folder), args.budget_gb)
        )
        reader.start()
        reader.join()
    raise SystemExit(reader.exitcode)


if __name__ == "__main__":
    main()
