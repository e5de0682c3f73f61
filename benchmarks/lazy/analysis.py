"""Common analyses against a plain scan, and nearest neighbours against torch with everything in RAM."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import spillcache
from benchmarks.data import Outputs
from benchmarks.harness import Measures, Meter, Run, timed, warm
from benchmarks.store.stores import spill
from benchmarks.tables import Table

ROUNDS, CHECKED_ROWS, QUERIES, K = 3, 64, 64, 10
# Each row of a table: its pool, and the dtype that is stored.
KINDS = {
    "hidden states": ("hidden", np.float32),
    "hidden states in bfloat16": ("hidden", ml_dtypes.bfloat16),
    "hidden states in float16": ("hidden", np.float16),
    "logits": ("logits", np.float32),
}


class Analysis(NamedTuple):
    call: Callable[[Any], Any]  # of a view
    most: float  # times as long as the scan


ANALYSES = {
    "mean": Analysis(lambda view: view["output"].mean(axis=0), 1.8),
    "argmax": Analysis(lambda view: view["output"].argmax(axis=1), 1.8),
    "norm": Analysis(lambda view: np.linalg.norm(view["output"], axis=1), 1.8),
    "std": Analysis(lambda view: view["output"].std(axis=0), 2.5),
    "logsumexp": Analysis(lambda view: view["output"].logsumexp(axis=1)[:], 3.5),
    "topk(5)": Analysis(lambda view: view["output"].topk(5)[0], 3.5),
    "describe": Analysis(lambda view: view.describe(progress=False)["output"].mean, 6),
}


def _batches(kind: str, gb: float) -> Iterator[np.ndarray]:
    pool, dtype = KINDS[kind]
    return (batch.astype(dtype, copy=False) for batch in Outputs(pool, gb))


def _expected(kind: str, gb: float) -> dict[str, np.ndarray]:
    """Each result, or of those that have a row for each sample the last few."""
    count, total, squares = 0, 0.0, 0.0
    for batch in _batches(kind, gb):
        values = batch.astype(np.float64)
        count, total = count + len(values), total + values.sum(axis=0)
        squares += np.einsum("ij,ij->j", values, values)
    last, mean = values[-CHECKED_ROWS:], total / count
    return {
        "mean": mean,
        "argmax": last.argmax(axis=1),
        "norm": np.linalg.norm(last, axis=1).astype(np.float16 if batch.dtype == np.float16 else np.float32),
        "std": np.sqrt(squares / count - mean**2),
        "logsumexp": np.logaddexp.reduce(last, axis=1),
        "topk(5)": -np.sort(-last)[:, :5],
        "describe": np.atleast_1d(mean.mean()),
    }


def _analyse(
    path: Path, plain: Path, outputs: tuple[str, float], expected: dict[str, Any], _: Path
) -> Measures:
    view, floats, shape = spillcache.open(path), spillcache.open(plain)["output"], Outputs(*outputs)
    seconds: dict[str, list[float]] = {name: [] for name in ["scan", *ANALYSES]}
    for _round in range(ROUNDS):
        for name, analysis in ANALYSES.items():
            seconds["scan"].append(shape.gb * 1e3 / shape.scan(floats.__getitem__, check=False))
            took, result = timed(analysis.call, view)
            seconds[name].append(took)
            np.testing.assert_allclose(
                np.atleast_1d(result)[-len(expected[name]) :], expected[name], 1e-6, 1e-9
            )
    scan_s = statistics.median(seconds.pop("scan"))
    return {"scan GB/s": shape.gb / scan_s} | {
        name: statistics.median(s) / scan_s for name, s in seconds.items()
    }


def reductions(run: Run) -> Table:
    gb, jobs = run.gb / 2, {}
    with run.scratch() as folder:
        for kind, (pool, _) in KINDS.items():
            spill(folder / kind, _batches(kind, gb))
            plain = next(other for other, stored in KINDS.items() if stored == (pool, np.float32))
            jobs[kind] = partial(_analyse, folder / kind, folder / plain, (pool, gb), _expected(kind, gb))
        warm(folder)
        samples = run.alternate(jobs)
    note = (
        f"Times as long as a warm scan of the same {gb:g} GB in float32. `mean` and `std` go over the "
        "samples, `describe` over all values, and the others along each row."
    )
    table = Table("Analysis against a scan", note, samples)
    for kind in samples:
        for name, analysis in ANALYSES.items():
            table.target(f"{name} of {kind}", table[kind, name], "≤", analysis.most)
    return table


def _search(kind: str, gb: float, path: Path, _: Path) -> Measures:
    import torch

    x = spillcache.open(path)["output"]
    queries = x[:: len(x) // QUERIES][:QUERIES].astype(np.float32)
    held = torch.from_numpy(np.concatenate(list(_batches(kind, gb)), dtype=np.float32))
    wanted = torch.from_numpy(queries)
    searches = {
        "ours": lambda: (x @ queries.T).topk(K, axis=0)[0],
        "by column": lambda: (held @ wanted.T).topk(K, dim=0)[0].numpy(),
        "by row": lambda: (wanted @ held.T).topk(K, dim=1)[0].numpy().T,
    }
    with Meter() as meter:
        scores = searches["ours"]()
    seconds: dict[str, list[float]] = {name: [] for name in searches}
    for _round in range(ROUNDS):
        for name, search in searches.items():
            took, found = timed(search)
            seconds[name].append(took)
            np.testing.assert_allclose(found, scores, rtol=1e-5)
    ours, *theirs = map(statistics.median, seconds.values())
    return {"seconds": ours, "peak RSS MB": meter.rss_mb, "torch's seconds": min(theirs)}


def neighbours(run: Run) -> Table:
    gb, kinds = run.gb / 2, list(KINDS)[:2]
    with run.scratch() as folder:
        for kind in kinds:
            spill(folder / kind, _batches(kind, gb))
        warm(folder)
        samples = run.alternate({kind: partial(_search, kind, gb, folder / kind) for kind in kinds})
    note = (
        f"The {K} nearest of {Outputs('hidden', gb).rows:,} rows to each of {QUERIES} queries, warm. "
        "torch has all rows in RAM as float32, and takes the faster of the product's two orientations."
    )
    table = Table("Exact nearest neighbours", note, samples)
    for kind in samples:
        ratio = table[kind, "seconds"] / table[kind, "torch's seconds"]
        table.target(f"{kind}: time against torch", ratio, "≤", 1.5)
    return table


PARTS = {"reductions": reductions, "neighbours": neighbours}
