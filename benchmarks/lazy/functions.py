"""NumPy's functions on a cache against Dask's, and pooling ragged rows against a plain pass."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import spillcache
from benchmarks.data import SLICE_NBYTES, Outputs
from benchmarks.harness import Measures, Meter, Run, timed, warm
from benchmarks.store.stores import Zarrs, spill, warm_up
from benchmarks.tables import Table

DASK = "Dask with zarrs"
# Dask answers NumPy's functions with its own.
CALLS: dict[str, Callable[[Any], Any]] = {
    "nanmean": np.nanmean,
    "norm": partial(np.linalg.norm, axis=1),
    "cov": partial(np.cov, rowvar=False),
    "quantile": partial(np.quantile, q=0.9, axis=1),
}
POOLED, JOINED = "mean(axis=1) s", "joined.mean(axis=0) s"


def _call(peer: bool, name: str, path: Path, expected: np.ndarray, folder: Path) -> Measures:
    if peer:
        import dask.array as da
        import zarr

        zarr.config.set({"codec_pipeline.path": Zarrs.pipeline, "codec_pipeline.batch_size": 64})
        stored = zarr.open_group(path, mode="r")["output"]
        # One task for each stored chunk is several times slower.
        array = da.from_array(stored, (SLICE_NBYTES // (4 * stored.shape[1]), -1))
    else:
        warm_up(folder)
        array = spillcache.open(path)["output"]
    with Meter() as meter:
        result = np.asarray(CALLS[name](array))
    np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-5)
    return {f"{name} s": meter.seconds, f"{name} MB": meter.rss_mb}


def _expected(outputs: Outputs) -> dict[str, Any]:
    rows = np.arange(outputs.rows) % len(outputs.pool)
    repeats = np.bincount(rows, minlength=len(outputs.pool))
    return {
        "nanmean": np.average(outputs.pool.mean(axis=1, dtype=np.float64), weights=repeats),
        "cov": np.cov(outputs.pool, rowvar=False, fweights=repeats),
        **{name: CALLS[name](outputs.pool)[rows] for name in ("norm", "quantile")},
    }


def functions(run: Run) -> Table:
    outputs = Outputs("hidden", run.gb)
    samples: dict[str, dict[str, list[float]]] = {}
    with run.scratch() as folder:
        spill(folder / "cache", outputs)
        warm(folder)
        for name, expected in _expected(outputs).items():
            jobs = {
                who: partial(_call, who == DASK, name, folder / "cache", expected)
                for who in ("spillcache", DASK)
            }
            for who, measures in run.alternate(jobs, 1).items():
                samples.setdefault(who, {}).update(measures)
    note = (
        f"{outputs.gb:.2f} GB of hidden states, warm; one run of each. `norm` and `quantile` go along the "
        "rows' own axis, and `cov` is of the columns. MB is the growth of peak RSS."
    )
    table = Table("NumPy's functions", note, samples)
    for name in CALLS:
        for unit, what, relation in (("s", "time", "≤"), ("MB", "memory", "<")):
            ratio = table["spillcache", f"{name} {unit}"] / table[DASK, f"{name} {unit}"]
            table.target(f"{name}: {what} against Dask", ratio, relation, 1)
    return table


def _pool(path: Path, folder: Path) -> Measures:
    warm_up(folder)
    pooled_s, pooled = timed(lambda: spillcache.open(path)["output"].mean(axis=1))
    joined_s, joined = timed(lambda: spillcache.open(path)["output"].joined.mean(axis=0))
    lengths = spillcache.open(path)["output"].shapes[:, 0]
    np.testing.assert_allclose(lengths @ pooled / lengths.sum(), joined, atol=1e-9)
    return {POOLED: pooled_s, JOINED: joined_s}


def _sentences(outputs: Outputs, long_tokens: int) -> Any:
    """Batches of 32 sentences of 8 to 120 tokens. One row halfway stands in for `long_tokens` of them."""
    count = (outputs.rows - long_tokens) // outputs.batch_rows
    for number, tokens in zip(range(count), outputs, strict=False):
        half = np.random.default_rng(number).integers(8, 121, 16)
        yield spillcache.Rows(tokens, lengths=np.concatenate([half, 128 - half]))
        if long_tokens and number == count // 2:
            yield spillcache.Rows([np.resize(outputs.pool, (long_tokens, tokens.shape[1]))])


def pooling(run: Run) -> Table:
    outputs = Outputs("hidden", run.gb, 2048)
    forms = {"sentences": 0, "with one very long row": outputs.rows // 4}
    with run.scratch() as folder:
        for form, long_tokens in forms.items():
            spill(folder / form, _sentences(outputs, long_tokens))
        warm(folder)
        samples = run.alternate({form: partial(_pool, folder / form) for form in forms})
    note = f"{outputs.gb:.2f} GB of token embeddings, warm. The very long row is a quarter of them."
    table = Table("Mean-pooling ragged rows", note, samples)
    for form in forms:
        table.target(
            f"{form}: time against a plain pass", table[form, POOLED] / table[form, JOINED], "≤", 1.5
        )
    return table


PARTS = {"dask": functions, "pooling": pooling}
