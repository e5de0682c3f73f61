"""The cluster example: Dask completes what one task of an array began."""

import runpy

import numpy as np
import torch

import spillcache
from tests.support import ROOT, run_python


def test_dask_goes_on_from_an_array_task(path):
    script = ROOT / "examples" / "cluster.py"
    example, names = runpy.run_path(str(script)), [f"docs/{number:08}.txt" for number in range(200)]
    run_python(script, path, "--documents=200", "--tasks=2", env={"SLURM_ARRAY_TASK_ID": "1"})
    assert spillcache.open(path, partial=True).index.tolist() == names[100:]
    assert "Every chunk is intact" in run_python(script, path, "--documents=200")
    with torch.random.fork_rng(), torch.no_grad():
        expected = example["load_model"]()(torch.stack(list(example["Documents"](names)))).numpy()
    view = spillcache.open(path)
    np.testing.assert_allclose(view["output"], expected, atol=1e-6)
    np.testing.assert_allclose(view["norm"], np.linalg.norm(expected, axis=1), rtol=1e-5)
