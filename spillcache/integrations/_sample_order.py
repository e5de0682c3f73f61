"""Find where in the data set each sample of a Hugging Face `Trainer`'s batch belongs."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch

from spillcache._base.errors import index_refusal
from spillcache._base.extras import require
from spillcache._predict.loading import agreement, loaders, tracing
from spillcache._predict.store import Facts

if TYPE_CHECKING:
    from accelerate import Accelerator  # type: ignore[import-untyped]

_pt_utils = require("transformers.trainer_pt_utils", "transformers")
_accelerate = require("accelerate.utils", "transformers")

FILLER = -1  # The index of a row that only evens out the ranks' last batches.

# The Trainer keeps a loader that has persistent workers, and so its traced copy must last too.
_copies: weakref.WeakKeyDictionary[loaders.Batched, loaders.Batched] = weakref.WeakKeyDictionary()


class SampleOrder:
    """The indices of each batch in one pass over `self.loader`, which stands in for the one given.

    They are traced from its sampler where it has one. Otherwise, or `as_they_come`, samples are numbered in
    the order that the `Trainer` would gather them, which is the order of an iterable data set.
    """

    def __init__(self, loader: loaders.Batched, accelerator: Accelerator, as_they_come: bool) -> None:
        self._accelerator = accelerator
        self._num_seen = 0
        self._trace: tracing.Trace | None = None
        self._in_order = as_they_come or loaders.is_sequential(loader)
        self.loader = loader
        if loaders.names_its_batches(loader) and not (as_they_come or loaders.starts_midway(loader)):
            if loader not in _copies:
                if accelerator.num_processes > 1:
                    with agreement.together(lambda fits: all(_accelerate.gather_object([fits]))):
                        agreement.require_same_data(_from_rank_0, loader)
                _copies[loader] = tracing.traced(loader)
            self.loader = _copies[loader]
            self._trace = tracing.trace_of(self.loader)
        # Whether any sample may be read at another place than it was computed, or be left out.
        self.moves_rows = accelerator.num_processes > 1 or not self._in_order

    def next_index(self, inputs: object) -> torch.Tensor:
        """The indices of the batch that the loader just gave. All ranks must call it."""
        if self._trace and not self._num_seen and self._in_order and not self._trace.knows(inputs):
            self._trace = None
        if self._trace:
            index, real = self._trace.next(inputs)
            self._num_seen += len(index)
            self.moves_rows |= bool((index[1:] < index[:-1]).any())
            index[~real] = FILLER
            return torch.from_numpy(index)
        if not (self._in_order or loaders.samples_in_order(self.loader)):
            raise index_refusal(
                "the sampler reorders the samples, and this loader does not show which a batch holds."
            )
        accelerator = self._accelerator
        size = _pt_utils.find_batch_size(inputs) or 0
        owners = torch.full((size,), accelerator.process_index, device="cpu")
        if accelerator.num_processes > 1:  # This gather leaves out the filler rows, which come last.
            owners = accelerator.gather_for_metrics(owners.to(accelerator.device)).cpu()
        (mine,) = torch.where(owners == accelerator.process_index)
        numbers = torch.full((size,), FILLER, device="cpu")
        numbers[: len(mine)] = self._num_seen + mine
        self._num_seen += len(owners)
        return numbers


def _from_rank_0(name: str, facts: Facts) -> Facts:
    return dict(_accelerate.broadcast_object_list([facts])[0])
