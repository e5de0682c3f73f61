"""Everyday evaluation stays within the budget, or says that it does not."""

import json
import pickle
from pathlib import Path

import numpy as np

from tests.lazy.caches import store
from tests.lazy.numpy import idioms
from tests.lazy.test_memory import BUDGET_GB, assert_within_budget
from tests.support import SLACK_GB, run_python


def test_idioms_on_a_field_of_ten_budgets(path, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((80_000, 500), np.float32)
    data = {"x": x, "y": np.arange(len(x)) % 500, "w": rng.random(len(x))}
    assert x.nbytes / 1e9 >= max(10 * BUDGET_GB, 2 * (BUDGET_GB + SLACK_GB))
    store(path, data, 4000)
    report = json.loads(run_python(Path(idioms.__file__), path, BUDGET_GB, tmp_path / "results"))

    assert len(idioms.STREAMING) >= 60
    assert [line for line, took in report.items() if took["warned"]] == idioms.WARNING
    assert [line for line in idioms.STREAMING if report[line]["gb"] > BUDGET_GB + SLACK_GB] == []
    with open(tmp_path / "results", "rb") as results:
        for line in report:
            pair = pickle.load(results), idioms.run(line, data)
            for ours, numpys in zip(*(r if isinstance(r, tuple) else [r] for r in pair), strict=True):
                assert np.shape(ours) == np.shape(numpys), line
                # NumPy adds float32 in float32.
                slack = 2e-4 * np.abs(numpys).mean() if np.asarray(numpys).dtype.kind == "f" else 0
                np.testing.assert_allclose(ours, numpys, rtol=2e-3 * bool(slack), atol=slack, err_msg=line)


def test_one_long_column(path):
    store(path, {"x": np.random.default_rng(0).random(20_000_000, np.float32)}, 1_000_000)
    assert_within_budget(
        path,
        "x.topk(10**6)",
        "x.histogram(10**6, (0, 1))",
        "np.histogram(x.lazy[::10], 2 * 10**6, (0, 1), weights=x.lazy[::10])",
        "np.nanpercentile(x, [1, 50, 99])",
    )
