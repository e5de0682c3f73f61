"""Real model outputs to store: computed once, kept in the user's cache folder, repeated as needed.

The pools that are timed hold 200 to 400 MB, so that repeating one does not serve it from a CPU cache.
"""

import functools
import importlib
import os
import pydoc
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.harness import isolated, timed

FOLDER = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "spillcache-benchmarks"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "distilbert/distilgpt2"
IMAGE_MODEL = "microsoft/resnet-50"
# Peers scan fastest near this size: larger results come as fresh pages, smaller ones pay more per call.
SLICE_NBYTES = 16_000_000
WIDTH = 128  # tokens in a sequence
MANUALS = (
    "argparse asyncio builtins collections configparser datetime decimal difflib doctest ftplib imaplib "
    "inspect ipaddress logging mailbox optparse os pathlib pdb pickle smtplib socket sqlite3 statistics "
    "subprocess tarfile threading typing unittest zipfile"
)


def tokens(model: str) -> Any:
    """Python's own documentation, as a tensor of sequences of that model's token ids."""
    import torch
    from transformers import AutoTokenizer

    manuals = [pydoc.plaintext.document(importlib.import_module(name)) for name in MANUALS.split()]
    text = " ".join(" ".join([*topics.values(), *manuals]).replace(" | ", " ").split())
    ids = AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids
    return torch.tensor(ids[: len(ids) // WIDTH * WIDTH]).view(-1, WIDTH)


def _hidden() -> Any:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(ENCODER)
    return torch.cat([model(ids).last_hidden_state.flatten(0, 1) for ids in tokens(ENCODER)[:2048].split(16)])


def _hidden_bfloat16() -> Any:
    import torch

    return torch.from_numpy(pool("hidden")).bfloat16().view(torch.uint16)


def _logits() -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
    return model(tokens(LANGUAGE_MODEL)[::50][:12]).logits.flatten(0, 1)


def _relu() -> Any:
    import torch
    from matplotlib import cbook, image
    from transformers import ResNetModel

    photo = image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    pixels = (torch.tensor(photo).permute(2, 0, 1) / 255 - 0.45) / 0.225
    corners = np.random.default_rng(0).integers(np.subtract(photo.shape[:2], 224), size=(48, 2))
    crops = torch.stack([pixels[:, y : y + 224, x : x + 224] for y, x in corners])
    return ResNetModel.from_pretrained(IMAGE_MODEL)(crops, output_hidden_states=True).hidden_states[2]


# Each pool's recipe, and the rows in one batch of it.
POOLS = {
    "hidden": (_hidden, 256),
    "hidden-bfloat16": (_hidden_bfloat16, 256),
    "logits": (_logits, WIDTH),
    "relu": (_relu, 8),
    "tokens": (lambda: tokens(LANGUAGE_MODEL), 32),
}


def _compute(name: str) -> None:
    import torch

    FOLDER.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        np.save(FOLDER / "unfinished.npy", POOLS[name][0]().contiguous().numpy())
    (FOLDER / "unfinished.npy").replace(FOLDER / f"{name}.npy")


def prepare() -> None:
    """Runs the models whose outputs are not kept yet."""
    for name in POOLS:
        if not (FOLDER / f"{name}.npy").exists():
            print(f"Computing {name}, once, into {FOLDER}", file=sys.stderr)
            isolated(_compute, name)


@functools.cache
def pool(name: str) -> np.ndarray:
    """The distinct rows. bfloat16 comes as its bits, which every peer can store.

    They are not mapped from the file: pages that the kernel dropped and fetched again would count as growth.
    """
    return np.load(FOLDER / f"{name}.npy")


def _as_bits(got: Any) -> np.ndarray:
    """What a store gave, as an array. NumPy takes a tensor of bfloat16 only as its bits."""
    if str(getattr(got, "dtype", None)) == "torch.bfloat16":
        got = got.view(sys.modules["torch"].uint16)
    return np.asarray(got)


class Outputs:
    """At least `gb` of a pool's rows, in whole batches, starting over whenever the pool runs out."""

    def __init__(self, name: str, gb: float, batch_rows: int | None = None) -> None:
        rows = pool(name)
        self.batch_rows = batch_rows or POOLS[name][1]
        self.pool = rows[: len(rows) // self.batch_rows * self.batch_rows]
        self.dtype, self.row_nbytes = rows.dtype, rows[0].nbytes
        self.rows = int(np.ceil(gb * 1e9 / self.row_nbytes / self.batch_rows)) * self.batch_rows
        self.shape = (self.rows, *rows.shape[1:])
        self.gb = self.rows * self.row_nbytes / 1e9

    def __iter__(self) -> Iterator[np.ndarray]:
        for start in range(0, self.rows, self.batch_rows):
            start %= len(self.pool)
            yield self.pool[start : start + self.batch_rows]

    def matches(self, rows: slice | np.ndarray, got: Any) -> bool:
        at = (np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows) % len(self.pool)
        expected = self.pool[at[0] : at[-1] + 1] if np.all(np.diff(at) == 1) else self.pool[at]
        return np.array_equal(_as_bits(got).view(self.dtype), expected)

    def check(self, rows: slice | np.ndarray, got: Any) -> None:
        if not self.matches(rows, got):
            raise AssertionError(f"wrong values in rows {rows}")

    def slices(self, step: int) -> list[slice]:
        return [slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def scan(self, read: Callable[[slice], Any], step: int | None = None, check: bool = True) -> float:
        """MB/s for reading every row in order. The clock stops for the checks."""
        total_s = 0.0
        for rows in self.slices(step or SLICE_NBYTES // self.row_nbytes):
            seconds, got = timed(read, rows)
            total_s += seconds
            if check:
                self.check(rows, got)
        return self.gb * 1e3 / total_s
