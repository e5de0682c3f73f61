"""The batches of a loader that are yet to be stored, each with its indices.

Where those come from is all that differs between runs: the sampler, a key of the batch, or nowhere.
"""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from spillcache._base.selections import edges_of
from spillcache._batch.index import as_indices
from spillcache._cache.runs import Run
from spillcache._loop import inputs

Item = tuple[Any, np.ndarray | None]


class Feed:
    """Batches in the loader's order, with no index. A resumed run skips what is stored."""

    indexed_by: Any = None

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.length = _length(loader.dataset) if isinstance(loader, DataLoader) else None
        self.num_batches = _length(loader)  # that are left, where that is known
        self.num_samples: int | None = None  # that this rank has yet to store
        self.covers_all = False
        self._expected: int | None = None  # the cache's samples after this batch, at one row for each input
        self.distributed = next((s for s in _samplers(loader) if isinstance(s, DistributedSampler)), None)

    def start(self, run: Run) -> Iterator[Item]:
        stored_samples, stored_batches = run.cache.num_samples, run.cache.num_batches
        if stored_batches and any(map(_is_random, _samplers(self.loader))):
            raise ValueError(
                "a shuffled loader gives another order each time, so without an index it cannot be resumed. "
                "Start again with index='auto', or with a key of the batch as index."
            )
        if stored_batches:
            self.num_batches = None
        return self._counted(run, self._after(run, stored_samples, stored_batches))

    def _after(self, run: Run, samples: int, batches: int) -> Iterator[Any]:
        remaining = iter(self.loader)
        if batches and "_batch_size" in run.provenance:
            # The outputs' rows are not the inputs' samples, so only whole batches can be counted.
            first = inputs.size_of(next(remaining, None))
            if first != run.provenance["_batch_size"]:
                raise ValueError(
                    f"without an index, this run resumes only with its first batch size, "
                    f"{run.provenance['_batch_size']}, and got {first}"
                )
            yield from itertools.islice(remaining, batches - 1, None)
            return
        for batch in remaining:
            size = (inputs.size_of(batch) or 0) if samples else 0
            if not samples:
                yield batch
            elif size > samples:
                try:
                    yield inputs.cut(batch, np.arange(samples, size), size)
                except inputs.UncuttableError as error:
                    raise ValueError(
                        f"the stored samples end inside a batch, which cannot be cut as it holds {error}. "
                        "Resume with the batch size that the run began with."
                    ) from None
            samples = max(0, samples - size)

    def _counted(self, run: Run, batches: Iterator[Any]) -> Iterator[Item]:
        """Record, before a commit can, whether the outputs have one row for each input sample."""
        for batch in batches:
            size, before = inputs.size_of(batch), run.cache.num_samples
            if not run.cache.num_batches:
                run.record({"_first_size": size})
            self._expected = None if size is None else before + size
            yield batch, None

    def stored(self, run: Run) -> None:
        if run.cache.num_samples != self._expected and "_batch_size" not in run.provenance:
            run.record({"_batch_size": run.provenance.get("_first_size")})


class KeyFeed(Feed):
    """Indices from a key of each batch. Stored samples are loaded again, but not computed."""

    def __init__(self, loader: Iterable[Any], key: Any) -> None:
        super().__init__(loader)
        self.indexed_by = key

    def start(self, run: Run) -> Iterator[Item]:
        for batch in self.loader:
            index = as_indices(
                inputs.pick(batch, self.indexed_by, "index"), None, f"index={self.indexed_by!r}"
            )
            wanted = np.flatnonzero(np.isin(index, run.cache.pending(index)))
            if len(wanted) == len(index):
                yield batch, index
            elif len(wanted):
                # A batch that cannot be cut is computed whole, and reading drops the repeats.
                with contextlib.suppress(inputs.UncuttableError):
                    batch, index = inputs.cut(batch, wanted, len(index)), index[wanted]
                yield batch, index

    def stored(self, run: Run) -> None:
        pass


class SamplerFeed(KeyFeed):
    """Indices from the sampler, which is run once, up front. Stored samples are not even loaded."""

    loader: DataLoader[Any]

    def __init__(self, loader: DataLoader[Any], world_size: int) -> None:
        super().__init__(loader, "auto")
        self._batched_by = "batch_sampler" if loader.batch_sampler is not None else "sampler"
        self._batch_sampler = getattr(loader, self._batched_by)
        sizes: list[int] = []

        def counted(batch: Any) -> Any:
            sizes.append(len(batch))
            return batch

        flat = itertools.chain.from_iterable(map(counted, self._batch_sampler))
        try:
            self._indices = np.fromiter(map(_position, flat), np.int64)
        except TypeError:
            raise TypeError(
                "index='auto' needs a sampler of integers. Pass index=None, or a key of the batch as index."
            ) from None
        self._edges = edges_of(sizes)
        distinct, sampler = len(np.unique(self._indices)), self.distributed
        if sampler is not None and world_size > 1:
            whole = not sampler.drop_last or len(sampler) * world_size == self.length
            stock = type(sampler).__iter__ is DistributedSampler.__iter__
            self.covers_all = stock and whole and len(sampler) == len(self._indices) == distinct
        else:
            self.covers_all = world_size == 1 and distinct == self.length == self._indices.max(initial=-1) + 1
        if distinct < len(self._indices):
            warnings.warn(
                f"the sampler gives {len(self._indices) - distinct:,} repeated samples, and each is read "
                "back once. To keep every repeat, pass index=None.",
                stacklevel=4,
            )

    def start(self, run: Run) -> Iterator[Item]:
        pending = run.cache.pending(self._indices)
        edges = self._edges
        if len(pending) < len(self._indices):
            edges = np.unique(edges_of(np.isin(self._indices, pending))[edges])
            if type(self._batch_sampler) is BatchSampler:  # full batches again, whichever samples are left
                edges = np.append(np.arange(0, len(pending), self._batch_sampler.batch_size), len(pending))
        self.num_batches, self.num_samples = len(edges) - 1, len(pending)
        plan = _Plan(pending, edges)
        # The caller's loader is left alone. DataLoader refuses a new sampler, so the copy's is forced in.
        loader = copy.copy(self.loader)
        vars(loader).update(
            {self._batched_by: plan, "_iterator": None, "persistent_workers": False, "in_order": True}
        )
        return zip(loader if len(plan) else (), plan.arrays(), strict=True)


class _Plan:
    def __init__(self, indices: np.ndarray, edges: np.ndarray) -> None:
        self._indices, self._edges = indices, edges

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __iter__(self) -> Iterator[list[int]]:
        return (indices.tolist() for indices in self.arrays())

    def arrays(self) -> Iterator[np.ndarray]:
        return (self._indices[a:b] for a, b in itertools.pairwise(self._edges))


def feed_for(loader: Any, index: Any, options: dict[str, Any]) -> Feed:
    """Choose the feed, and add what its sampler says to the cache's `options`."""
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(f"loader must be an iterable of batches, got a {type(loader).__name__}")
    feed = Feed(loader)
    if feed.distributed is not None:
        for name, value in {
            "rank": feed.distributed.rank,
            "world_size": feed.distributed.num_replicas,
        }.items():
            if options.setdefault(name, value) != value:
                raise ValueError(
                    f"{name}={options[name]} contradicts the loader's sampler, which has {value}"
                )
    if index is not None and index != "auto":
        return KeyFeed(loader, index)
    if index is None or not _follows_its_sampler(loader):
        return feed
    feed = SamplerFeed(loader, options.get("world_size", 1))
    if feed.covers_all and options.get("num_samples") is None:
        options["num_samples"] = feed.length
    return feed


def _follows_its_sampler(loader: Any) -> bool:
    # A subclass that iterates in its own way, as Accelerate's do, might not follow a new sampler.
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    batched = loader.batch_sampler is not None or isinstance(loader.sampler, BatchSampler)
    return batched and not isinstance(loader.dataset, IterableDataset)


def _samplers(loader: Any) -> Iterator[Any]:
    """The loader's samplers, outermost first."""
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None) if sampler is None else sampler
    for _ in range(8):
        if sampler is not None:
            yield sampler
            sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))


def _is_random(sampler: Any) -> bool:
    return isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)


def _position(value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError
    return int(value)


def _length(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError:  # a DataLoader over a data set of no length
        return None
