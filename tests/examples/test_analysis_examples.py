"""The examples that analyse a cache run on real models, and report what the cache holds."""

import re
import runpy
import sys

import matplotlib.image
import numpy as np

import spillcache
from tests.support import ROOT, run_python

ERROR_ANALYSIS = ROOT / "examples" / "error_analysis.py"


def test_error_analysis_reports_a_classifiers_errors_without_importing_torch(path, tmp_path):
    code = """
        import runpy, sys
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
        assert "torch" not in sys.modules
    """
    plot = tmp_path / "calibration.png"
    report = run_python(code, ERROR_ANALYSIS, path, "--reviews=96", f"--plot={plot}")

    preds = spillcache.open(path)
    logits, label = np.asarray(preds["logits"]), np.asarray(preds["label"])
    correct = logits.argmax(axis=1) == label
    assert f"Accuracy: {correct.mean():.1%} of 96 reviews" in report
    assert correct[preds["template"][:] == "plain"].mean() > 0.9
    margin = (logits[:, 1] - logits[:, 0]) * (2 * label - 1)
    assert re.findall(r"loss .*? (?:negative|positive) +(.*)", report) == list(
        preds["text"][margin.argsort()[:5]]
    )
    assert matplotlib.image.imread(plot).std() > 0.05


def test_linear_probes_learn_from_cached_features(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["linear_probe.py", str(path), "--sentences=200", "--epochs=5"])
    runpy.run_path(str(ROOT / "examples" / "linear_probe.py"), run_name="__main__")
    printed = capsys.readouterr().out
    accuracies = [float(percent) for percent in re.findall(r"layer \d: ([\d.]+)%", printed)]
    assert len(accuracies) == 7
    assert max(accuracies) > 80  # chance is 25
    assert accuracies[0] < 50  # before any attention, only the noun's own tokens can know
    last = spillcache.open(path)["layers/6"]
    tokens = sum(map(int, re.search(r"on (\d+) tokens, scoring on (\d+)", printed).groups()))
    assert (len(last), last.joined.shape) == (200, (tokens, 384))
