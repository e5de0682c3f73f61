"""What `predict` needs of a loader: the batches that are yet to be stored, each with its index."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from spillcache._base.index import Index
from spillcache._predict.check import Check
from spillcache._predict.store import Options, Run, Stored
from spillcache._store.write.index import Placed
from spillcache._view.cache_view import CacheView

BatchIndex = Index | Placed | None

IRREGULAR = "_irregular"  # a note in a run's provenance: some batch's samples could not be told apart


@dataclass(slots=True)
class Item:
    batch: object
    index: BatchIndex = None
    is_padding: bool = False  # it runs, since the other ranks do, and is then discarded


class Feed(ABC):
    indexed_by: object = None
    loads_any_sample = False  # also another writer's, and as often as it is asked to
    num_batches: int | None = None  # that are left, where that is known
    num_samples: int | None = None

    def with_options(self, options: Options) -> Options:
        """These options of the cache, and what the feed knows of the samples that will finish it."""
        return options

    @abstractmethod
    def resume(self, stored: Stored, check: Check) -> None:
        """Put stored samples to the check, and leave all of them out from then on."""

    @abstractmethod
    def items(self, run: Run) -> Iterator[Item]: ...

    def store(self, run: Run, outputs: object, index: BatchIndex) -> None:
        run.cache.append(outputs, index=index)

    def result(self, view: CacheView) -> CacheView:
        """What `predict` returns, given all that is stored."""
        return view
