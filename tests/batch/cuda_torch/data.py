"""Batches whose every byte differs from batch to batch."""

import torch

BUDGET_GB = 0.016  # so the ring holds at most 8 MB


def batch(number, rows=250):
    """Rows of 4,000 bytes: a megabyte by default."""
    return torch.rand(rows, 1000, generator=torch.Generator().manual_seed(number))


def fill(cache, gpu, numbers, rows=250):
    """Append those batches, overwrite each on its device at once, and return what a list would have kept."""
    batches = [batch(number, rows) for number in numbers]
    for x in map(gpu.put, batches):
        cache.append(x)
        x.zero_()
    return torch.cat(batches)
