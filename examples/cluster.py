"""Embed documents on many machines, into one cache in a folder or a bucket.

    python examples/cluster.py emb.zarr    # on Dask, here with two local workers
    python examples/cluster.py s3://lab/emb.zarr --scheduler tcp://HOST:8786
    sbatch --array=0-99 --wrap "python examples/cluster.py s3://lab/emb.zarr --tasks 100"

Kill any of it, and run it again, in either way: only what is missing is computed, also after
raising --documents.
"""

import argparse
import contextlib
import os

import numpy as np
import torch
from distributed import Client, LocalCluster
from torch import nn
from torch.utils.data import DataLoader, Dataset

import spillcache


class Documents(Dataset):
    """Stands in for your data set. A name gives the same tokens on every machine."""

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, position: int) -> torch.Tensor:
        return torch.tensor(list(self.names[position].encode()))


def load_model() -> nn.Module:
    """Stands in for your checkpoint."""
    torch.manual_seed(0)
    return nn.EmbeddingBag(256, 32)


def as_task(path: str, names: list[str], number: int, count: int) -> None:
    """Every task lists all the names, and draws its own run of them."""
    share = range(len(names) * number // count, len(names) * (number + 1) // count)
    loader = DataLoader(Documents(names), 64, sampler=share)
    spillcache.predict(load_model(), loader, path, index=names, mode="a", rank="any")


def on_dask(path: str, names: list[str], client: Client) -> None:
    loader = DataLoader(Documents(names), 64)
    emb = spillcache.predict(load_model(), loader, path, index=names, mode="a", client=client)
    norms = np.sqrt((emb["output"] ** 2).lazy.sum(axis=1))
    print(spillcache.add_fields(path, {"norm": norms}, resume=True, client=client))
    print(spillcache.verify(path, client=client) or "Every chunk is intact.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", help="a folder or a URL that every machine can reach")
    parser.add_argument("--scheduler", help="the address of a Dask scheduler")
    parser.add_argument("--documents", type=int, default=1000)
    parser.add_argument("--tasks", type=int, help="run as one task of a SLURM array of this many")
    args = parser.parse_args()
    names = [f"docs/{number:08}.txt" for number in range(args.documents)]
    if args.tasks:  # SLURM's own count changes when only a few tasks are submitted again
        as_task(args.path, names, int(os.environ["SLURM_ARRAY_TASK_ID"]) % args.tasks, args.tasks)
        return
    local = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with contextlib.ExitStack() as stack:
        cluster = args.scheduler or stack.enter_context(
            LocalCluster(**local, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"})
        )
        on_dask(args.path, names, stack.enter_context(Client(cluster)))


if __name__ == "__main__":
    main()
