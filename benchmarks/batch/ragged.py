"""The same tokens stored densely, and as sentences of differing lengths in each form a batch may take."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import spillcache
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Run, timed, warm
from benchmarks.store.stores import spill, warm_up
from benchmarks.tables import Table

WRITE, SCAN = "write MB/s", "joined scan MB/s"
FORMS = ["dense", "changing width", "Rows(items)", "Rows(flat, lengths=)", "Rows(padded, mask=)"]


def _batch(form: str, number: int, tokens: np.ndarray) -> Any:
    """2,048 tokens, as 32 sentences of 8 to 120."""
    half = np.random.default_rng(number).integers(8, 121, 16)
    lengths = np.concatenate([half, 128 - half])
    match form:
        case "changing width":
            return tokens.reshape(-1, 32 << number % 3, tokens.shape[1])
        case "Rows(items)":
            return spillcache.Rows(np.split(tokens, lengths.cumsum()[:-1]))
        case "Rows(flat, lengths=)":
            return spillcache.Rows(tokens, lengths=lengths)
        case "Rows(padded, mask=)":
            mask = np.arange(lengths.max()) < lengths[:, None]
            padded = np.zeros((*mask.shape, tokens.shape[1]), tokens.dtype)
            padded[mask] = tokens
            return spillcache.Rows(padded, mask=mask)
    return tokens


def _measure(form: str, gb: float, folder: Path) -> Measures:
    warm_up(folder)
    outputs = Outputs("hidden", gb, 2048)
    distinct = itertools.islice(outputs, len(outputs.pool) // outputs.batch_rows)
    batches = itertools.cycle([_batch(form, number, tokens) for number, tokens in enumerate(distinct)])
    seconds, _ = timed(spill, folder / "cache", itertools.islice(batches, outputs.rows // outputs.batch_rows))
    warm(folder)
    field = spillcache.open(folder / "cache")["output"]
    joined = field if form == "dense" else field.joined
    return {WRITE: outputs.gb * 1e3 / seconds, SCAN: outputs.scan(joined.__getitem__)}


def forms(run: Run) -> Table:
    gb = run.gb / 2
    note = (
        f"{gb:g} GB of MiniLM's token embeddings, 2,048 to a batch. Padding does not count towards the "
        "speeds."
    )
    table = Table("Ragged fields", note, run.alternate({form: partial(_measure, form, gb) for form in FORMS}))
    for form, measure in itertools.product(FORMS[1:], (WRITE, SCAN)):
        table.target(
            f"{form}: {measure} against dense", table[form, measure] / table["dense", measure], "≥", 0.7
        )
    return table


PARTS = {"forms": forms}
