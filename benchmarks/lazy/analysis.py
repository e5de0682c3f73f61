"""Reading a finished cache: reductions against Dask, shuffled passes, and the time to a first row."""

import compileall
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import spillcache
from benchmarks.data import SLICE_NBYTES, Outputs
from benchmarks.harness import Measures, Meter, Run, timed, warm
from benchmarks.store.stores import Zarrs, spill, warm_up
from benchmarks.tables import Table

MEAN, ACCURACY = "mean(axis=0) s", "accuracy s"


def _reduce(pipeline: str | None, path: Path, expected: tuple[np.ndarray, float], folder: Path) -> Measures:
    if pipeline is None:
        warm_up(folder)
        view = spillcache.open(path)
        logits, label = view["logits"], view["label"]
    else:
        import dask.array as da
        import zarr

        zarr.config.set({"codec_pipeline.path": pipeline, "codec_pipeline.batch_size": 64})
        stored = zarr.open_group(path, mode="r")
        rows = SLICE_NBYTES // (4 * stored["logits"].shape[1])  # a task for each chunk is far slower
        logits, label = da.from_array(stored["logits"], (rows, -1)), da.from_array(stored["label"][:], rows)
    with Meter() as meter:
        mean_s, mean = timed(lambda: np.asarray(logits.mean(axis=0)))
        accuracy_s, accuracy = timed(lambda: float((logits.argmax(axis=1) == label).mean()))
    np.testing.assert_allclose(mean, expected[0], rtol=1e-3)  # Dask adds in float32
    np.testing.assert_allclose(accuracy, expected[1])
    return {MEAN: mean_s, ACCURACY: accuracy_s, "peak RSS MB": meter.rss_mb}


def reductions(run: Run) -> Table:
    outputs = Outputs("logits", run.gb)
    labels = np.random.default_rng(0).choice(outputs.pool.argmax(axis=1), outputs.rows)
    mean = sum(batch.sum(axis=0, dtype=np.float64) for batch in outputs) / outputs.rows
    accuracy = np.mean(np.concatenate([batch.argmax(axis=1) for batch in outputs]) == labels)
    pipelines = {"spillcache": None, "Dask with zarrs": Zarrs.pipeline}
    with run.scratch() as folder:
        batches = zip(outputs, labels.reshape(-1, outputs.batch_rows), strict=True)
        spill(folder / "cache", ({"logits": logits, "label": label} for logits, label in batches))
        warm(folder)
        samples = run.alternate(
            {
                name: partial(_reduce, pipeline, folder / "cache", (mean, accuracy))
                for name, pipeline in pipelines.items()
            }
        )
    note = (
        f"{outputs.gb:.2f} GB of distilgpt2's logits, warm. Accuracy is `(logits.argmax(axis=1) == "
        "label).mean()`. Dask reads the same arrays, with its threaded scheduler."
    )
    table = Table("Reductions", note, samples)
    for peer in list(pipelines)[1:]:
        for measure in (MEAN, ACCURACY):
            table.target(
                f"{measure}: times faster than {peer}",
                table[peer, measure] / table["spillcache", measure],
                "≥",
                2,
            )
    return table


def _pass(path: Path, shuffle: bool, checksum: int, folder: Path) -> Measures:
    warm_up(folder)
    view = spillcache.open(path)
    with Meter() as meter:
        seen = sum(_checksum(batch) for batch in view.iter_batches(256, shuffle=shuffle, seed=0))
    np.testing.assert_equal(seen, checksum)
    return {"seconds": meter.seconds, "peak RSS MB": meter.rss_mb}


def _checksum(batch: Any) -> int:
    """Cheap, and the same in any order."""
    return int(batch[:, 0].view(np.uint32).sum())


def passes(run: Run) -> Table:
    outputs = Outputs("hidden", run.gb)
    checksum = sum(map(_checksum, outputs))
    with run.scratch() as folder:
        spill(folder / "cache", outputs)
        warm(folder)
        samples = run.alternate(
            {
                name: partial(_pass, folder / "cache", name == "shuffled", checksum)
                for name in ("ordered", "shuffled")
            }
        )
    table = Table(
        "A shuffled pass", f"`iter_batches(256)` over {outputs.gb:.2f} GB of hidden states, warm.", samples
    )
    table.target(
        "time against an ordered pass", table["shuffled", "seconds"] / table["ordered", "seconds"], "≤", 2
    )
    return table


def _launch(code: str, path: Path, expected: float, _: Path) -> Measures:
    seconds, printed = timed(subprocess.check_output, [sys.executable, "-c", code, path])
    np.testing.assert_equal(float(printed), expected)
    return {"seconds": seconds}


def first_row(run: Run) -> Table:
    code = "import sys, spillcache; print(float(spillcache.open(sys.argv[1])['output'][-1][0]))"
    small, large = "spillcache", "spillcache, ten times the rows"
    compileall.compile_dir(Path(spillcache.__file__).parent, quiet=1)  # as pip does, but not for a checkout
    with run.scratch() as folder:
        jobs = {"importing NumPy alone": partial(_launch, "import numpy; print(0)", folder, 0)}
        for name, gb in ((small, run.gb / 10), (large, run.gb)):
            outputs = Outputs("hidden", gb)
            spill(folder / name, outputs)
            last = outputs.pool[(outputs.rows - 1) % len(outputs.pool)]
            jobs[name] = partial(_launch, code, folder / name, float(last[0]))
        samples = run.alternate(jobs, 2 * run.repeats + 1)
    note = (
        f"From starting Python to its exit, on {run.gb / 10:g} and {run.gb:g} GB; {2 * run.repeats + 1} runs."
    )
    table = Table("Opening a cache and reading one row", note, samples)
    table.target("seconds", table[small, "seconds"], "<", 0.5)
    ratio = table[large, "seconds"] / table[small, "seconds"]
    table.target("time with ten times the rows, allowing 10% for noise", ratio, "≤", 1.1)
    return table


PARTS = {"reductions": reductions, "shuffle": passes, "open": first_row}
