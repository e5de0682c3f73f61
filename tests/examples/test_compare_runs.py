"""The example that compares two precisions reports, and keeps, the differences that the caches hold."""

import runpy
import sys

import numpy as np

import spillcache
from tests.support import ROOT


def test_it_stores_each_samples_difference_beside_the_first_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["compare_runs.py", str(tmp_path), "--passages=3"])
    runpy.run_path(str(ROOT / "examples" / "compare_runs.py"), run_name="__main__")
    a, b = spillcache.open(tmp_path / "float32.zarr"), spillcache.open(tmp_path / "bfloat16.zarr")
    assert (a["logits"].stored_dtype.name, b["logits"].stored_dtype.name) == ("float32", "bfloat16")
    x, y = a["logits"][:], b["logits"][:].astype(np.float32)
    np.testing.assert_array_equal(a["bfloat16/max_abs_diff"][:], np.abs(x - y).max(axis=(1, 2)))
    np.testing.assert_array_equal(a["bfloat16/tokens_changed"][:], (x.argmax(2) != y.argmax(2)).sum(axis=1))
    assert 0 < a["bfloat16/kl"].min() <= a["bfloat16/kl"].max() < 0.5
    report = capsys.readouterr().out
    assert "not equal, 3 samples compared, 1 of 2 fields differ" in report
    assert a["text"][a["bfloat16/kl"].argmax()].strip()[:40] in report.splitlines()[-3]
