"""The batches of a loader that are yet to be stored, each with its indices.

Where those come from is all that differs between runs: the sampler, a key of the batch, or nowhere.
"""

import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import google_crc32c
import numpy as np
from torch.utils.data import BatchSampler, ConcatDataset, DistributedSampler, Subset

from spillcache._base.errors import SchemaError, index_refusal, is_about_index
from spillcache._base.selections import edges_of
from spillcache._base.tensors import as_numpy
from spillcache._batch.index import as_indices
from spillcache._predict import inputs, loaders
from spillcache._predict.counting import IRREGULAR, Feed, Item
from spillcache._predict.resume import Run
from spillcache._predict.samples import cut, size_of


class KeyFeed(Feed):
    """Indices from a key of each batch. Stored samples are loaded again, but not computed."""

    def __init__(self, loader: Iterable[Any], key: Any) -> None:
        super().__init__(loader)
        self.indexed_by = key

    def start(self, run: Run) -> Iterator[Item]:
        # A saved state may be ahead of the last commit, and the samples between would be lost.
        rewind = run.cache.num_batches and loaders.starts_midway(self.loader)
        for batch in loaders.restarted(self.loader) if rewind else self.loader:
            given = inputs.pick(batch, self.indexed_by, "index")
            index = as_indices(given, None, f"index={self.indexed_by!r}")
            if size_of(batch) != len(index) and not run.provenance.get(IRREGULAR):
                run.record({IRREGULAR: True})
            wanted = np.flatnonzero(np.isin(index, run.cache.pending(index)))
            if 0 < len(wanted) < len(index) and not run.provenance.get(IRREGULAR):
                yield cut(batch, wanted), index[wanted]
            elif len(wanted) or not len(index):
                yield batch, index  # if it cannot be cut, reading drops the repeats

    def store(self, run: Run, outputs: Any, index: np.ndarray | None) -> None:
        run.cache.append(outputs, index=index)


class SamplerFeed(KeyFeed):
    """Indices from the sampler, which is run once, up front. Stored samples are not even loaded."""

    def __init__(self, loader: Any, world_size: int) -> None:
        super().__init__(loader, "auto")
        if subsets := list(_subsets(loader.dataset)):  # as from `random_split`, which may have had no seed
            self.data["indices in its Subset"] = f"CRC {google_crc32c.value(np.concatenate(subsets)):08x}"
        loaders.begin_epoch(loader)
        self._batch_sampler = loaders.batch_sampler_of(loader)
        self._indices, self._edges = _draw(self._batch_sampler)
        # Accelerate deals out the batches of a sampler of all ranks, and repeats some to even them out.
        dealt = _is_dealer(self._batch_sampler)
        drawn = _draw(self._batch_sampler.batch_sampler)[0] if dealt else self._indices
        distinct = _count_distinct(drawn)
        self.repeats = len(drawn) - distinct
        self.draws_all = distinct == self.length == drawn.max(initial=-1) + 1
        if dealt:
            self.covers_all = self.draws_all and not self._batch_sampler.drop_last
        elif (sampler := _distributed(loader)) is not None and world_size > 1:
            whole = not sampler.drop_last or len(sampler) * world_size == self.length
            stock = type(sampler).__iter__.__module__.partition(".")[0] in ("torch", "torchdata")
            self.covers_all = stock and whole and len(sampler) == len(drawn) == distinct
        else:
            self.covers_all = world_size == 1 and self.draws_all

    def has_more(self, run: Run) -> bool:
        # A random sampler may drop other samples each time. Any other asks for these very ones.
        return not run.was_finished() or (
            len(run.cache.pending(self._indices)) > 0 and not self.order.drops_at_random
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
        loader = loaders.restarted(self.loader, plan, persistent_workers=False, in_order=True)
        return zip(loader if len(plan) else (), plan.arrays(), strict=True)

    def store(self, run: Run, outputs: Any, index: np.ndarray | None) -> None:
        try:
            run.cache.append(outputs, index=index)
        except SchemaError as error:
            if not is_about_index(error):
                raise
            if run.leaves_nothing and not loaders.is_plain(self.loader):
                raise UnindexableError from None
            raise index_refusal(
                f"{error} The index has one entry for each sample that the sampler drew. If the collate "
                "function adds or drops samples, pass index=None to store the rows as they come."
            ) from None


class UnindexableError(Exception):
    """The first batch does not have a row for each index, and its kind of loader may do without them."""


class _Plan:
    def __init__(self, indices: np.ndarray, edges: np.ndarray) -> None:
        self._indices, self._edges = indices, edges

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __iter__(self) -> Iterator[list[int]]:
        return (indices.tolist() for indices in self.arrays())

    def arrays(self) -> Iterator[np.ndarray]:
        return (self._indices[a:b] for a, b in itertools.pairwise(self._edges))


def feed_for(loader: Any, index: Any, options: dict[str, Any], stored: dict[str, Any]) -> Feed:
    """Choose the feed, and add what its sampler says to the cache's `options`.

    `stored` is the provenance of the run that is being resumed, if any.
    """
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(f"loader must be an iterable of batches, got a {type(loader).__name__}")
    if (sampler := _distributed(loader)) is not None:
        for name, value in {"rank": sampler.rank, "world_size": sampler.num_replicas}.items():
            if options.setdefault(name, value) != value:
                raise ValueError(
                    f"{name}={options[name]} contradicts the loader's sampler, which has {value}"
                )
    place = options.get("rank", 0), options.get("world_size", 1)
    if index != "auto" or (indexed := _by_sampler(loader, place, stored)) is None:
        feed = Feed(loader) if index in (None, "auto") else KeyFeed(loader, index)
        share = feed.order.share
        if place[1] > 1 and not share:  # each rank may have a data set of its own
            feed.data = {}
        if index == "auto":
            fix = "Pass a key of the batch as index, or index=None."
            if share and share != place:
                fix = "To join the ranks in one cache, pass rank={} and world_size={}. {}".format(*share, fix)
            feed.order.warn_unless_the_data_sets(fix, stacklevel=4)
        return feed
    if indexed.repeats:
        warnings.warn(
            f"the sampler gives {indexed.repeats:,} repeated samples, and each is read back once. To keep "
            "every repeat, pass index=None.",
            stacklevel=4,
        )
    if place[1] > 1 and indexed.draws_all and not indexed.order.share:
        warnings.warn(
            "this rank's sampler covers its whole data set, so the ranks' indices coincide, and each is read "
            "back once. If every rank has a data set of its own, pass index=None, or a key of the batch.",
            stacklevel=4,
        )
    if indexed.covers_all and options.get("num_samples") is None:
        options["num_samples"] = indexed.length
    return indexed


def _by_sampler(loader: Any, place: tuple[int, int], stored: dict[str, Any]) -> SamplerFeed | None:
    """The feed that takes indices from the sampler, if the loader allows it."""
    if not loaders.follows_its_sampler(loader):
        return None
    if loaders.is_plain(loader):
        indexed = True
    elif "options" in stored:
        indexed = "index" in stored["options"]
    else:  # the others also ran without an index, and take none where it would change what they store
        order = loaders.Order(loader)
        own_data_set = place[1] > 1 and not order.share and order.covers_all
        unjoined = order.share not in (None, place)
        indexed = not (own_data_set or unjoined or loaders.starts_midway(loader) or order.has_other_keys)
    return SamplerFeed(loader, place[1]) if indexed else None


def _draw(batch_sampler: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
    """One pass's indices, and where its batches begin and end."""
    sizes: list[int] = []

    def counted(batch: Any) -> Any:
        sizes.append(len(batch))
        return batch

    flat = itertools.chain.from_iterable(map(counted, batch_sampler))
    try:
        return np.fromiter(map(operator.index, flat), np.int64), edges_of(sizes)
    except TypeError:
        raise TypeError(
            "index='auto' needs a sampler of integers. Pass index=None, or a key of the batch as index."
        ) from None


def _subsets(dataset: Any) -> Iterator[np.ndarray]:
    """The indices of each `Subset` within a data set, as bytes."""
    if isinstance(dataset, ConcatDataset):
        for inner in dataset.datasets:
            yield from _subsets(inner)
    elif isinstance(dataset, Subset):
        if (indices := as_numpy(dataset.indices)).dtype.kind in "iu":
            yield indices.astype("<i8").ravel().view(np.uint8)
        yield from _subsets(dataset.dataset)


def _distributed(loader: Any) -> DistributedSampler[Any] | None:
    return next((s for s in loaders.samplers_of(loader) if isinstance(s, DistributedSampler)), None)


def _is_dealer(batch_sampler: Any) -> bool:
    return type(batch_sampler).__name__ == "BatchSamplerShard"


def _count_distinct(indices: np.ndarray) -> int:
    ordered = np.sort(indices)  # np.unique would hash them, at 60 bytes each
    return len(ordered) - int(np.count_nonzero(ordered[1:] == ordered[:-1]))
