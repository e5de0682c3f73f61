"""Find where in the data set each sample of a Hugging Face `Trainer`'s batch belongs."""

from __future__ import annotations

import warnings
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from spillcache._base.extras import require
from spillcache._predict.loaders import Order
from spillcache.integrations._tap import Tap

_pt_utils = require("transformers.trainer_pt_utils", "transformers")
_data_loader = require("accelerate.data_loader", "transformers")

FILLER = -1  # The index of a row that only evens out the ranks' last batches. Such rows come last.


class SampleOrder:
    """The indices of each batch in one pass over `loader`.

    They come from the loader's batch sampler where it has one. Otherwise samples are numbered in the
    order that the `Trainer` would gather them, which is the order of an iterable data set.
    """

    def __init__(self, loader: Any, accelerator: Any) -> None:
        self._tap = _tap(loader)
        self._loader = loader
        self._accelerator = accelerator
        self._num_seen = self._num_batches = 0

    @cached_property
    def moves_rows(self) -> bool:
        """Whether any sample may be read at another place than it was computed, or be left out."""
        if self._accelerator.num_processes > 1:
            return True
        return self._tap is not None and not Order(self._loader).is_the_data_sets

    def next_index(self, inputs: Any) -> torch.Tensor:
        """The indices of the batch that the loader just gave. All ranks must call it."""
        if self._tap is not None:
            self._num_batches += 1
            return torch.tensor(self._tap.indices(self._num_batches - 1), dtype=torch.int64, device="cpu")
        accelerator = self._accelerator
        size = _pt_utils.find_batch_size(inputs) or 0
        owners = torch.full((size,), accelerator.process_index, device="cpu")
        if accelerator.num_processes > 1:  # This gather leaves out the filler rows.
            owners = accelerator.gather_for_metrics(owners.to(accelerator.device)).cpu()
        (mine,) = torch.where(owners == accelerator.process_index)
        index = torch.full((size,), FILLER, device="cpu")
        index[: len(mine)] = self._num_seen + mine
        self._num_seen += len(owners)
        return index


def _tap(loader: Any) -> Tap | None:
    """Put a tap on the loader's batch sampler, if this process's batches follow it."""
    base = getattr(loader, "base_dataloader", loader)
    if not isinstance(base, DataLoader) or isinstance(base.dataset, IterableDataset):
        return None
    if base.batch_sampler is None:
        return None
    if isinstance(loader, _data_loader.DataLoaderDispatcher):
        if not isinstance(getattr(base.batch_sampler, "sampler", None), SequentialSampler):
            _warn_of_order("dispatch_batches=True")
        return None
    if base.num_workers and not getattr(base, "in_order", True):
        _warn_of_order("dataloader_in_order=False")
        return None
    if isinstance(base.batch_sampler, Tap):  # The Trainer reuses loaders that have persistent workers.
        return base.batch_sampler
    tap = Tap(base.batch_sampler)
    # DataLoader refuses a new batch sampler, and a persistent iterator would keep the old one.
    vars(base).update(batch_sampler=tap, _iterator=None)
    return tap


def _warn_of_order(setting: str) -> None:
    warnings.warn(
        f"With {setting}, a batch cannot be traced to its samples. Predictions are in the order that the "
        "loader gave them, and not in data-set order.",
        stacklevel=2,
    )
