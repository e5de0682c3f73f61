"""The multi-GPU example under `torchrun`, killed and resumed, equals one unbroken process."""

import os
import runpy
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import spillcache
from tests.predict import watch_torch_model

SAMPLES = 2001


def torchrun(processes, log_folder, fate, path, batch_size):
    """Returns how it ended, and the first pixel of every image that a model saw."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log_folder.mkdir()
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command += [watch_torch_model.__file__, log_folder, fate, path]
    command += [f"--samples={SAMPLES}", f"--batch-size={batch_size}", "--checkpoint-s=0.01"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=240)
    return done, [float(line) for log in log_folder.iterdir() for line in log.read_text().split()]


def test_a_killed_run_resumes_with_another_world_size_and_batch_size(path, tmp_path):
    example = runpy.run_path(str(watch_torch_model.EXAMPLE))
    images, labels = next(iter(DataLoader(example["NoiseImages"](SAMPLES), SAMPLES)))
    sample_of = {pixel: i for i, pixel in enumerate(images[:, 0, 0, 0].tolist())}
    assert len(sample_of) == SAMPLES

    killed, _ = torchrun(2, tmp_path / "first", "kill", path, batch_size=8)
    assert "SIGKILL" in killed.stderr
    with pytest.raises(spillcache.IncompleteCacheError):
        spillcache.open(path)
    committed = watch_torch_model.committed(path)
    assert 0 < len(committed) < SAMPLES

    resumed, pixels = torchrun(3, tmp_path / "second", "finish", path, batch_size=50)
    assert resumed.returncode == 0, resumed.stderr
    assert f"{SAMPLES} samples in data-set order" in resumed.stdout
    seen = [sample_of[pixel] for pixel in pixels]
    assert sorted(at for at in seen if at not in committed) == sorted(set(range(SAMPLES)) - committed)
    assert sum(at in committed for at in seen) == 3 * 4 * 8  # the check: four stored batches on each rank

    view = spillcache.open(path)
    with torch.no_grad():
        np.testing.assert_allclose(view["output"], example["load_model"]()(images), atol=1e-5)
    assert list(view["label"]) == labels.tolist()
    assert spillcache.verify(path) == []
