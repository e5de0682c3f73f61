"""What `predict` needs of a loader: the batches that are yet to be stored, each with its index.

Where the index comes from is all that differs between feeds: the sampler, a key of the batch, or nowhere.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from spillcache._base.index import Index
from spillcache._predict.check import Check
from spillcache._predict.store import Placed, Run, Stored
from spillcache._view.cache_view import CacheView

BatchIndex = Index | Placed | None

IRREGULAR = "_irregular"  # a note in a run's provenance: some batch's samples could not be told apart


@dataclass(slots=True)
class Item:
    batch: Any
    index: BatchIndex = None
    is_padding: bool = False  # it runs, since the other ranks do, and is then discarded


class Feed(ABC):
    indexed_by: object = None
    num_batches: int | None = None  # that are left, where that is known
    num_samples: int | None = None

    def with_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """These options of the cache, and what the feed knows of the samples that will finish it."""
        return options

    @abstractmethod
    def resume(self, stored: Stored, check: Check) -> None:
        """Put stored samples to the check, and leave all of them out from then on."""

    @abstractmethod
    def items(self, run: Run) -> Iterator[Item]: ...

    def store(self, run: Run, outputs: Any, index: BatchIndex) -> None:
        run.cache.append(outputs, index=index)

    def result(self, view: CacheView) -> CacheView:
        """What `predict` returns, given all that is stored."""
        return view
