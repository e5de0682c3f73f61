"""Run a test module's `on_each_rank` in two processes that meet on the loopback interface."""

import importlib
import multiprocessing
import os
import socket
import sys
import time
import warnings
from pathlib import Path

from tests.support import ROOT, run_python

TIMEOUT_S = 200


def run_on_two_ranks(module, folder):
    """Call `module.on_each_rank(folder)` as ranks 0 and 1, and fail with their errors unless both succeed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    run_python(f"import {__name__} as ranks; ranks.launch()", module, folder, env=env, cwd=ROOT)


def launch():
    """Forks the ranks after the imports, which take longer than the tests."""
    warnings.simplefilter("ignore")  # The frameworks have many of their own.
    work, folder = importlib.import_module(sys.argv[1]).on_each_rank, Path(sys.argv[2])

    def as_rank(rank):
        os.environ.update(RANK=rank, LOCAL_RANK=rank)
        work(folder)

    ranks = [multiprocessing.get_context("fork").Process(target=as_rank, args=(rank,)) for rank in "01"]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + TIMEOUT_S
    # If one rank fails, the other would wait for it for ever.
    while None in (codes := [rank.exitcode for rank in ranks]) and not any(codes):
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    for rank in ranks:
        rank.kill()
    assert codes == [0, 0]
