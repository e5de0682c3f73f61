"""Predict on several GPUs, or CPUs, into one cache that reads in data-set order.

    torchrun --nproc-per-node 2 examples/multi_gpu.py preds.zarr

Kill it at any point and run it again, with any number of processes and any batch size:
only the samples that were not committed are loaded and computed. It also runs under plain `python`.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import spillcache

CLASSES = 10


class NoiseImages(Dataset):
    """Stands in for your data set. Sample i is the same in every process."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(index)), index % CLASSES


def load_model() -> nn.Module:
    """Stands in for your checkpoint. Every rank, and every restart, must get the same weights."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 15 * 15, CLASSES)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", type=Path, default=Path("preds.zarr"))
    parser.add_argument("--samples", type=int, default=20_001)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--checkpoint-s", type=float, default=1.0, help="seconds between commits")
    args = parser.parse_args()

    rank, world_size = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.getenv("LOCAL_RANK", "0"))) if on_gpu else torch.device("cpu")
    if world_size > 1:
        # For your model's sake, if it is wrapped or sharded: spillcache makes no collective call.
        dist.init_process_group("nccl" if on_gpu else "gloo")

    dataset = NoiseImages(args.samples)
    sampler = DistributedSampler(dataset, num_replicas=world_size, rank=rank, shuffle=False)
    spillcache.predict(
        load_model().to(device),
        DataLoader(dataset, batch_size=args.batch_size, sampler=sampler),
        args.path,
        keep={"label": 1},
        mode="a",
        fingerprint="noise images",
        checkpoint_s=args.checkpoint_s,
        progress=rank == 0,
    )

    if rank == 0:
        preds = spillcache.open(args.path, wait_s=600)  # until the slowest rank has committed
        accuracy = (preds["output"].argmax(axis=1) == preds["label"]).mean()
        print(f"{preds.num_samples} samples in data-set order, accuracy {accuracy:.1%}")
    if world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
