"""Lines of everyday evaluation. As a script, it runs them on a cache and prints what each one took.

`x` is logits, `y` their labels, `w` a weight for each sample and `probe`
a small matrix. `lazy(a)` is `a.lazy`, or `a` itself for an ndarray, so NumPy runs the very same lines.
"""

import json
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np

import spillcache

STREAMING = """
(np.argmax(x, axis=1) == y).mean()
(lazy(x).argmax(axis=1) != y).sum()
np.bincount(y * 500 + lazy(x).argmax(axis=1), minlength=500 * 500)
np.bincount(y, weights=lazy(x).max(axis=1)) / np.bincount(y)
np.average(lazy(x).argmax(axis=1) == y, weights=w)
np.take_along_axis(x, y[:][:, None], axis=1)
x[np.arange(len(x)), y[:]].mean()
(x > np.take_along_axis(x, y[:][:, None], 1)).sum(axis=1)
np.log(np.exp(x).sum(axis=1))
-(np.exp(x - 9) * (x - 9)).sum(axis=1)
np.count_nonzero(x > 2, axis=1)
np.count_nonzero(np.isnan(x))
np.isfinite(x).all()
np.any(x > 4, axis=0)
np.mean(x, axis=0)
np.std(x, axis=0)
np.var(x)
np.ptp(x, axis=1)
np.abs(x).max()
np.clip(x, -1, 1).mean(axis=1)
np.where(x > 0, x, 0).sum(axis=0)
np.mean(x, axis=1, where=x > 0)
np.nanmean(x)
np.nanmean(np.where(x > 3, np.nan, x), axis=0)
np.nanstd(x, axis=1)
np.nansum(x, axis=1)
np.nanmax(x, axis=0)
np.nanargmax(x, axis=1)
np.average(x, axis=0, weights=w)
np.prod(1 + x / 100, axis=1)
np.maximum.reduce(x, dtype="f8")
np.add.reduceat(x, np.arange(0, len(x), 100))
np.linalg.norm(x)
np.linalg.norm(x, axis=1)
np.linalg.norm(x - x[0], ord=1, axis=1)
(x / np.linalg.norm(x, axis=1, keepdims=True)).mean(axis=0)
np.vecdot(lazy(x)[1:], lazy(x)[:-1])
np.dot(x, probe)
np.argmax(x @ probe, axis=1)
probe.T @ x.T
w @ x
x.T @ x
np.cov(x, rowvar=False)
np.corrcoef(lazy(x)[:, :100].T)
x.reshape(-1, 2, 250) @ x.reshape(-1, 250, 2)
np.median(x)
np.median(x, axis=1)
np.percentile(lazy(x)[:, :300], 99, axis=0)
np.quantile(x, [0.05, 0.95], axis=1)
np.quantile(lazy(x).max(axis=1), 0.9, method="higher")
np.histogram(x)
np.histogram(lazy(x).max(axis=1), 15, weights=w)
np.unique(x.astype(np.int8), return_counts=True)
np.argwhere(x > 4)
np.flatnonzero(lazy(x).max(axis=1) > 4)
x[x > 4]
np.take(x, [1, 2], axis=0)
np.take(x, [7, 3], axis=1)
np.compress(y[:] == 3, x, axis=0)
np.concatenate([lazy(x)[:100], lazy(x)[-100:]])
np.stack([lazy(x)[:, 0], w], axis=1)
np.array_equal(x, x + 0)
np.allclose(x, x * 1.001, rtol=1e-2)
""".strip().splitlines()

# Their results are as large as the field, or no mechanism covers them.
WARNING = """
np.sort(x, axis=1)[:, -5:]
np.einsum("ij,ij->i", x, x)
np.cumsum(x, axis=1)[:, -1]
np.split(x, 4)[0][0]
""".strip().splitlines()


def run(line, fields):
    probe = np.random.default_rng(0).standard_normal((500, 8), np.float32)
    return eval(line, {"np": np, "lazy": lambda a: getattr(a, "lazy", a), "probe": probe, **fields})


def status_gb(name):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(name)) * 1024 / 1e9


def main(path, budget_gb, results):
    """Memory that a line leaves behind counts against the later ones."""
    start_gb, report = status_gb("VmRSS"), {}
    view = spillcache.open(path, budget_gb=float(budget_gb))
    with open(results, "wb") as file:
        for line in STREAMING + WARNING:
            Path("/proc/self/clear_refs").write_text("5")
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", spillcache.BudgetWarning)
                pickle.dump(run(line, dict(view)), file)
            report[line] = {"gb": status_gb("VmHWM") - start_gb, "warned": bool(caught)}
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
