"""Runs the multi-GPU example unchanged, notes every image its model sees, and can kill it part-way.

Usage: watch_torch_model.py LOG_FOLDER {kill,finish} CACHE [the example's options]
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

import torch

import spillcache

EXAMPLE = Path(__file__).parents[2] / "examples" / "multi_gpu.py"


def committed(path):
    try:
        return set(spillcache.open(path, partial=True).index[:].tolist())
    except (spillcache.CacheNotFoundError, TypeError):  # no part yet, or no index yet
        return set()


def main():
    folder, fate, path = sys.argv[1:4]
    log = Path(folder, os.getenv("RANK", "0"))
    batches = 0

    def watch(module, args):
        nonlocal batches
        if not isinstance(module, torch.nn.Sequential):
            return
        batches += 1
        with log.open("a") as file:
            file.writelines(f"{pixel!r}\n" for pixel in args[0][:, 0, 0, 0].tolist())
        if fate == "kill" and batches > 3:
            time.sleep(0.05)  # lets a background commit land
            if batches > 6 and len(committed(path)) > 2 * len(args[0]):
                os.kill(os.getpid(), signal.SIGKILL)

    torch.nn.modules.module.register_module_forward_pre_hook(watch)
    del sys.argv[1:3]
    runpy.run_path(str(EXAMPLE), run_name="__main__")


if __name__ == "__main__":
    main()
