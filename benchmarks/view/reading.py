"""What reading bfloat16 as float32 costs, beside reading the same field as it is stored."""

import math
from functools import partial
from pathlib import Path

import ml_dtypes

import spillcache
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Run, timed, warm
from benchmarks.store.stores import spill
from benchmarks.tables import Table

WIDE, NARROW = "through NumPy, as float32", "through `torch()`, as stored"
SLICE_VALUES = 3_000_000


def _scan(path: Path, tensors: bool, folder: Path) -> Measures:
    field = spillcache.open(path)["hidden"]
    field = field.torch() if tensors else field
    step = max(1, SLICE_VALUES // math.prod(field.shape[1:]))
    assert field[:1].itemsize == (2 if tensors else 4)

    def scan() -> None:
        for start in range(0, len(field), step):
            field[start : start + step]

    return {"ns a value": min(timed(scan)[0] for _ in range(3)) / field.size * 1e9}


def bfloat16(run: Run) -> Table:
    outputs = Outputs("hidden", run.gb)
    with run.scratch() as folder:
        spill(folder / "cache", ({"hidden": rows.astype(ml_dtypes.bfloat16)} for rows in outputs))
        warm(folder)
        samples = run.alternate(
            {name: partial(_scan, folder / "cache", name == NARROW) for name in (WIDE, NARROW)}
        )
    note = (
        f"{outputs.gb / 2:.2f} GB of hidden states in bfloat16, warm, in slices of {SLICE_VALUES:,} values."
    )
    table = Table("Reading bfloat16", note, samples)
    table.target(
        "time through NumPy, over that as stored",
        table[WIDE, "ns a value"] / table[NARROW, "ns a value"],
        "≤",
        1.3,
    )
    return table


PARTS = {"bfloat16": bfloat16}
