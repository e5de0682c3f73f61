"""Size on disk against zarr's default codec. No row is repeated, and every file counts."""

import json

import numpy as np

import spillcache
from benchmarks.data import POOLS, pool
from benchmarks.harness import Run, size_gb
from benchmarks.store.stores import spill
from benchmarks.tables import Table

# Each pool's title, and the compressions that must be no larger than zarr's default on it.
KINDS = {
    "logits": ("logits", ["fast", "small"]),
    "hidden": ("hidden states", ["fast", "small"]),
    "hidden-bfloat16": ("bfloat16 hidden states", ["fast", "small"]),
    "relu": ("post-ReLU features", ["small"]),
    "tokens": ("token ids", ["small"]),
}
BASELINE = "zarr's default"


def sizes(run: Run) -> Table:
    import ml_dtypes
    import zarr

    note = (
        "Raw size ÷ size on disk, for up to 100 MB of distilgpt2's logits and token ids, MiniLM's hidden "
        "states and ResNet-50's second stage. zarr's default is Zstd, here with the chunks that spillcache "
        "chose."
    )
    table = Table("Compression ratio", note, {})
    for name, (title, judged) in KINDS.items():
        rows = pool(name)
        rows = rows[: int(min(run.gb, 0.1) * 1e9) // rows[0].nbytes + 1]
        typed = rows.view(ml_dtypes.bfloat16) if name == "hidden-bfloat16" else rows
        with run.scratch() as folder:
            for compression in ("fast", "small"):
                batches = np.split(typed, range(POOLS[name][1], len(rows), POOLS[name][1]))
                spill(folder / f"spillcache, {compression}", batches, compression=compression)
                if not np.array_equal(
                    spillcache.open(folder / f"spillcache, {compression}")["output"], typed
                ):
                    raise AssertionError(f"wrong values in the {title}")
            described = json.loads((folder / "spillcache, fast/output/zarr.json").read_text())
            chunks = tuple(described["codecs"][0]["configuration"]["chunk_shape"])  # zarr refuses bfloat16
            zarr.create_array(folder / BASELINE, data=rows, chunks=chunks)
            zarr.create_array(folder / f"{BASELINE}, its own chunks", data=rows)
            for store in sorted(folder.iterdir()):
                table.samples.setdefault(store.name, {})[title] = [
                    round(rows.nbytes / 1e9 / size_gb(store), 4)
                ]
        for compression in judged:
            ratio = table[BASELINE, title] / table[f"spillcache, {compression}", title]
            table.target(f"{title}, {compression}: size against {BASELINE}", ratio, "≤", 1)
    return table


PARTS = {"ratio": sizes}
