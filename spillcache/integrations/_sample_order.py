"""Find where in the data set each sample of a Hugging Face `Trainer`'s batch belongs."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from spillcache._extras import require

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
        self._accelerator = accelerator
        self._num_seen = 0

    def next_index(self, inputs: Any) -> torch.Tensor:
        """The indices of the batch that the loader just gave. All ranks must call it."""
        if self._tap is not None:
            return torch.tensor(self._tap.pending.popleft(), dtype=torch.int64, device="cpu")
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


class _Tap:
    """A batch sampler that queues what it yields, since the loader runs ahead of the model."""

    def __init__(self, batch_sampler: Any) -> None:
        self._tapped = batch_sampler
        self.pending: deque[list[int]] = deque()

    def __iter__(self) -> Iterator[Any]:
        self.pending.clear()
        for batch in self._tapped:
            self.pending.append([int(index) for index in batch])
            yield batch

    def __len__(self) -> int:
        return len(self._tapped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._tapped, name)


def _tap(loader: Any) -> _Tap | None:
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
    if isinstance(base.batch_sampler, _Tap):  # The Trainer reuses loaders that have persistent workers.
        return base.batch_sampler
    tap = _Tap(base.batch_sampler)
    # DataLoader refuses a new batch sampler, and a persistent iterator would keep the old one.
    vars(base).update(batch_sampler=tap, _iterator=None)
    return tap


def _warn_of_order(setting: str) -> None:
    warnings.warn(
        f"With {setting}, a batch cannot be traced to its samples. Predictions are in the order that the "
        "loader gave them, and not in data-set order.",
        stacklevel=2,
    )
