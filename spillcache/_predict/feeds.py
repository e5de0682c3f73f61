"""The batches of a loader that are yet to be stored, each with its indices.

Where those come from is all that differs between runs: the sampler, a key of the batch, or nowhere.
"""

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
from spillcache._predict import inputs
from spillcache._predict.resume import Run
from spillcache._predict.samples import cut, outline, size_of

Item = tuple[Any, np.ndarray | None]
# Notes in a run's provenance: that some batch's samples could not be told apart, and how the run began.
_IRREGULAR, _FIRST = "_irregular", "_first"
_RECUT = "_recut"  # it was resumed with other batches, so their count means nothing


class Feed:
    """Batches in the loader's order, with no index. A resumed run skips what is stored.

    It counts samples for as long as every batch has had a plain size, and as many rows of output. After
    that it can only count batches, so the loader must cut them as it did before.
    """

    indexed_by: Any = None

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.length = _length(loader.dataset) if isinstance(loader, DataLoader) else None
        self.num_batches = _length(loader)  # that are left, where that is known
        self.num_samples: int | None = None  # that this rank has yet to store
        self.covers_all = False
        self._expected: int | None = None  # the cache's samples after this batch, at one row for each input
        self.shuffled = any(map(_is_random, _samplers(loader)))
        self.distributed = next((s for s in _samplers(loader) if isinstance(s, DistributedSampler)), None)

    def has_more(self, run: Run) -> bool:
        return not run.was_finished()

    def start(self, run: Run) -> Iterator[Item]:
        batches = iter(self.loader)
        if run.cache.num_batches:
            if self.shuffled:
                raise ValueError(
                    "a shuffled loader gives another order each time, so without an index it cannot be "
                    "resumed. Start again with index='auto', or with a key of the batch as index."
                )
            self.num_batches = None
            skip = self._after_batches if run.provenance.get(_IRREGULAR) else self._after_samples
            batches = skip(run, batches)
        for batch in batches:
            size = None if _dealt_by_workers(self.loader) else size_of(batch)
            first = not run.cache.num_batches
            regular = size is not None and (first or not run.provenance.get(_IRREGULAR))
            self._expected = run.cache.num_samples + size if size is not None and regular else None
            if first:  # a checkpoint may commit this batch before its rows of output have been counted
                run.record({_FIRST: self._outline(batch), _IRREGULAR: True})
            yield batch, None

    def stored(self, run: Run) -> None:
        irregular = run.cache.num_samples != self._expected
        if irregular != run.provenance.get(_IRREGULAR):
            run.record({_IRREGULAR: irregular})

    def _after_samples(self, run: Run, batches: Iterator[Any]) -> Iterator[Any]:
        samples, first = run.cache.num_samples, run.provenance.get(_FIRST)
        while samples > 0:
            if (batch := next(batches, None)) is None:
                raise _too_short(f"{samples:,} samples")
            if first and samples == run.cache.num_samples and (found := self._outline(batch)) != first:
                if found["first batch"][0] != first["first batch"][0]:  # a value for each sample, not a row
                    raise _other_batches(f"{found}, where it began with {first}")
                run.record({_RECUT: True})
            size = size_of(batch)
            if size is None:
                raise _other_batches("a batch whose samples cannot be counted")
            if size > samples:
                yield cut(batch, np.arange(samples, size))
            samples -= size
        yield from batches

    def _after_batches(self, run: Run, batches: Iterator[Any]) -> Iterator[Any]:
        if run.provenance.get(_RECUT):
            raise ValueError(
                "this run has had two batch sizes, and outputs without a row for each input, so its place in "
                "the loader is unknown. Start again, with a key of the batch as index."
            )
        found, first = self._outline(next(batches, None)), run.provenance.get(_FIRST)
        if found != first:
            raise _other_batches(f"{found}, where it began with {first}")
        if None in found["first batch"] and found["batches"] is None and found["batch_size"] is None:
            raise _other_batches("batches that show no size to compare")
        skipped = 1 + sum(1 for _ in itertools.islice(batches, run.cache.num_batches - 1))
        if skipped < run.cache.num_batches:
            raise _too_short(f"{run.cache.num_batches - skipped:,} batches")
        return batches

    def _outline(self, first: Any) -> dict[str, Any]:
        loader = self.loader
        return {
            "batch_size": loader.batch_size if isinstance(loader, DataLoader) else None,
            "batches": _length(loader),
            "workers": _dealt_by_workers(loader),
            "first batch": outline(first),
        }


class KeyFeed(Feed):
    """Indices from a key of each batch. Stored samples are loaded again, but not computed."""

    def __init__(self, loader: Iterable[Any], key: Any) -> None:
        super().__init__(loader)
        self.indexed_by = key

    def start(self, run: Run) -> Iterator[Item]:
        for batch in self.loader:
            given = inputs.pick(batch, self.indexed_by, "index")
            index = as_indices(given, None, f"index={self.indexed_by!r}")
            if size_of(batch) != len(index) and not run.provenance.get(_IRREGULAR):
                run.record({_IRREGULAR: True})
            wanted = np.flatnonzero(np.isin(index, run.cache.pending(index)))
            if 0 < len(wanted) < len(index) and not run.provenance.get(_IRREGULAR):
                yield cut(batch, wanted), index[wanted]
            elif len(wanted) or not len(index):
                yield batch, index  # if it cannot be cut, reading drops the repeats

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
        distinct, sampler = _count_distinct(self._indices), self.distributed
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

    def has_more(self, run: Run) -> bool:
        # A random sampler may drop other samples each time. Any other asks for these very ones.
        return not run.was_finished() or (not self.shuffled and len(run.cache.pending(self._indices)) > 0)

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
        if index is not None and (feed.shuffled or feed.distributed is not None):
            warnings.warn(
                f"a {type(loader).__name__} does not show which samples a batch holds, so they are stored as "
                "they come, not in data-set order. Pass a key of the batch as index, or index=None.",
                stacklevel=3,
            )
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


def _dealt_by_workers(loader: Any) -> int:
    """How many workers take turns at an iterable data set, if several. Batch size then sets the order."""
    dealt = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
    return loader.num_workers if dealt and loader.num_workers > 1 else 0


def _too_short(by: str) -> ValueError:
    return ValueError(
        f"the loader ended {by} short of what is stored. To resume, it must give all the data again."
    )


def _other_batches(got: str) -> ValueError:
    return ValueError(
        f"without an index, this run resumes only with the batch size that it began with, and got {got}. "
        "Use the same loader, or start again with a key of the batch as index."
    )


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


def _count_distinct(indices: np.ndarray) -> int:
    ordered = np.sort(indices)  # np.unique would hash them, at 60 bytes each
    return len(ordered) - int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def _position(value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError
    return int(value)


def _length(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError:  # a DataLoader over a data set of no length
        return None
