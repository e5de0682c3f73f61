"""The segmentation example reports what a loop over its images finds."""

import re

import numpy as np

import spillcache
from tests.support import ROOT, run_python


def test_it_scores_images_of_differing_sizes_within_its_budget(path):
    script = ROOT / "examples" / "segmentation.py"
    report = run_python(script, path, "--budget-gb=0.004", env={"OMP_NUM_THREADS": "1"})
    run = spillcache.open(path)
    assert run["logits"].ravel().nbytes > 10 * 0.004e9
    confusion, dice = np.zeros((3, 3), int), []
    for logits, mask in zip(run["logits"], run["mask"], strict=True):
        pred = logits.argmax(axis=0)
        np.add.at(confusion, (mask, pred), 1)
        dice.append(
            2 * np.sum((pred == mask) & (mask > 0)) / (np.count_nonzero(pred) + np.count_nonzero(mask))
        )
    assert f"foreground: {np.mean(dice):.3f}" in report
    assert np.mean(dice) > 0.6
    rows = re.findall(r"(?:background|disc|stripe) +(\S+) +(\S+) +(\S+)", report)
    assert [[int(pixels.replace(",", "")) for pixels in row] for row in rows] == confusion.tolist()
    assert re.findall(r"image (\d+):", report) == list(map(str, np.argsort(dice)[:3]))
