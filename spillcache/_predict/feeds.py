"""The batches of a loader that are yet to be stored, each with its indices.

Where those come from is all that differs between runs: the sampler, a key of the batch, or nowhere.
"""

import copy
import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from spillcache._base.errors import SchemaError, index_refusal, is_about_index
from spillcache._base.selections import edges_of
from spillcache._batch.index import as_indices
from spillcache._predict import inputs, loaders
from spillcache._predict.replay import Checksums
from spillcache._predict.resume import Run
from spillcache._predict.samples import cut, outline, size_of

Item = tuple[Any, np.ndarray | None]
# Notes in a run's provenance: that some batch's samples could not be told apart, and how the run began.
_IRREGULAR, _FIRST = "_irregular", "_first"
_RECUT = "_recut"  # it was resumed with other batches, so their count means nothing
_SEEN = "_seen"  # the checksums of the batches that were stored
_LEAST_STUDIED = 64  # samples: fewer do not show whether a value is an id, a label or a constant
_WAYS_OUT = (
    "Give the same samples in the same order from the start, with a label or an id beside any that are "
    "randomly augmented. Or start again with mode='w' and an index: index='auto' with a map-style "
    "DataLoader, or a key of the batch."
)


class Feed:
    """Batches in the loader's order, with no index. A resumed run skips what is stored, if it is the same.

    It counts samples for as long as every batch has had a plain size, and as many rows of output. After
    that it can only count batches, so the loader must cut them as it did before.
    """

    indexed_by: Any = None

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.order = loaders.Order(loader)
        self.length = loaders.length_of(loader.dataset) if isinstance(loader, DataLoader) else None
        self.num_batches = loaders.length_of(loader)  # that are left, where that is known
        self.num_samples: int | None = None  # that this rank has yet to store
        self.covers_all = False
        self._expected: int | None = None  # the cache's samples after this batch, at one row for each input

    def has_more(self, run: Run) -> bool:
        return not run.was_finished()

    def start(self, run: Run) -> Iterator[Item]:
        seen = Checksums(fetch=run.resumable, study=run.cache.num_batches > 0)
        batches = self._resumed(run, seen) if run.cache.num_batches else iter(self.loader)
        for batch in batches:
            size = self._size_of(batch)
            first = not run.cache.num_batches
            regular = size is not None and (first or not run.provenance.get(_IRREGULAR))
            self._expected = run.cache.num_samples + size if size is not None and regular else None
            if first:  # a checkpoint may commit this batch before its rows of output have been counted
                run.record({_FIRST: self._outline(batch), _IRREGULAR: True})
            if not run.temporary:
                seen.add(batch, countable=size is not None)  # before the model can change it in place
                run.record_with_batch(
                    {_SEEN: {"batches": run.cache.num_batches + 1, "values": seen.to_json()}}
                )
            yield batch, None

    def store(self, run: Run, outputs: Any, index: np.ndarray | None) -> None:
        run.cache.append(outputs)
        irregular = run.cache.num_samples != self._expected
        if irregular != run.provenance.get(_IRREGULAR):
            run.record({_IRREGULAR: irregular})

    def _resumed(self, run: Run, seen: Checksums) -> Iterator[Any]:
        """The batches after those that are stored, which `seen` has then been given."""
        stored = run.provenance.get(_SEEN)
        if not stored or stored["batches"] != run.cache.num_batches:  # an earlier release wrote the last ones
            stored = None
            if self.order.is_random or loaders.starts_midway(self.loader):
                raise _unconfirmed(
                    "it is shuffled" if self.order.is_random else "it starts from a saved state"
                )
        self.num_batches = None
        by_samples = not run.provenance.get(_IRREGULAR)
        recut, batches = (self._after_samples if by_samples else self._after_batches)(run, seen)
        if stored and (stored["values"] != (skipped := seen.to_json()) or None in skipped.values()):
            study, ahead, count = copy.deepcopy(seen), [], run.cache.num_samples
            while count < _LEAST_STUDIED and (following := list(itertools.islice(batches, 1))):
                ahead.append(inputs.copied(following[0]))  # a loader may reuse its buffers
                study.add(ahead[-1], countable=self._size_of(ahead[-1]) is not None)
                count += size_of(ahead[-1]) or 8
            num_samples = run.cache.num_samples if by_samples else None
            if doubt := study.doubt(
                stored["values"], skipped, num_samples=num_samples, shuffled=self.order.is_random
            ):
                raise _unconfirmed(f"it is shuffled, and {doubt}" if self.order.is_random else doubt, recut)
            batches = itertools.chain(ahead, batches)
        if recut:
            run.record({_RECUT: True})
        seen.stop_studying()
        return batches

    def _after_samples(self, run: Run, seen: Checksums) -> tuple[bool, Iterator[Any]]:
        """Whether the batches are cut otherwise than they were, and the rest of them."""
        batches, recut = iter(self.loader), False
        samples, first = run.cache.num_samples, run.provenance.get(_FIRST)
        while samples > 0:
            if (batch := next(batches, None)) is None:
                raise _too_short(f"{samples:,} samples")
            if first and samples == run.cache.num_samples and (found := self._outline(batch)) != first:
                if found["first batch"][0] != first["first batch"][0]:  # a value for each sample, not a row
                    raise _other_batches(f"{found}, where it began with {first}")
                recut = True
            size = size_of(batch)
            if size is None:
                raise _other_batches("a batch whose samples cannot be counted")
            if size > samples:
                batches = itertools.chain([cut(batch, np.arange(samples, size))], batches)
                batch = cut(batch, np.arange(samples))
            seen.add(batch, countable=True)
            samples -= size
        return recut, batches

    def _after_batches(self, run: Run, seen: Checksums) -> tuple[bool, Iterator[Any]]:
        if run.provenance.get(_RECUT):
            raise ValueError(
                "this run has had two batch sizes, and outputs without a row for each input, so its place in "
                "the loader is unknown. Start again, with a key of the batch as index."
            )
        batches, left = iter(self.loader), run.cache.num_batches
        for batch in itertools.islice(batches, left):
            if left == run.cache.num_batches:
                found, first = self._outline(batch), run.provenance.get(_FIRST)
                if found != first:
                    raise _other_batches(f"{found}, where it began with {first}")
                if None in found["first batch"] and found["batches"] is None and found["batch_size"] is None:
                    raise _other_batches("batches that show no size to compare")
            seen.add(batch, countable=self._size_of(batch) is not None)
            left -= 1
        if left:
            raise _too_short(f"{left:,} batches")
        return False, batches

    def _size_of(self, batch: Any) -> int | None:
        return None if _dealt_by_workers(self.loader) else size_of(batch)

    def _outline(self, first: Any) -> dict[str, Any]:
        loader = self.loader
        return {
            "batch_size": loader.batch_size if isinstance(loader, DataLoader) else None,
            "batches": loaders.length_of(loader),
            "workers": _dealt_by_workers(loader),
            "first batch": outline(first),
        }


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
            if size_of(batch) != len(index) and not run.provenance.get(_IRREGULAR):
                run.record({_IRREGULAR: True})
            wanted = np.flatnonzero(np.isin(index, run.cache.pending(index)))
            if 0 < len(wanted) < len(index) and not run.provenance.get(_IRREGULAR):
                yield cut(batch, wanted), index[wanted]
            elif len(wanted) or not len(index):
                yield batch, index  # if it cannot be cut, reading drops the repeats

    def store(self, run: Run, outputs: Any, index: np.ndarray | None) -> None:
        run.cache.append(outputs, index=index)


class SamplerFeed(KeyFeed):
    """Indices from the sampler, which is run once, up front. Stored samples are not even loaded."""

    def __init__(self, loader: Any, world_size: int) -> None:
        super().__init__(loader, "auto")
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
    if index is None:
        return Feed(loader)
    if index != "auto":
        return KeyFeed(loader, index)
    place = options.get("rank", 0), options.get("world_size", 1)
    if (indexed := _by_sampler(loader, place, stored)) is None:
        feed = Feed(loader)
        fix = "Pass a key of the batch as index, or index=None."
        if (share := feed.order.share) and share != place:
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


def _distributed(loader: Any) -> DistributedSampler[Any] | None:
    return next((s for s in loaders.samplers_of(loader) if isinstance(s, DistributedSampler)), None)


def _is_dealer(batch_sampler: Any) -> bool:
    return type(batch_sampler).__name__ == "BatchSamplerShard"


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


def _unconfirmed(why: str, recut: bool = False) -> ValueError:
    padding = " Another batch size may also pad the samples otherwise." if recut else ""
    return ValueError(
        f"without an index, a run resumes only if the loader is seen to give the stored samples again, but "
        f"{why}.{padding} Nothing was stored. {_WAYS_OUT}"
    )


def _count_distinct(indices: np.ndarray) -> int:
    ordered = np.sort(indices)  # np.unique would hash them, at 60 bytes each
    return len(ordered) - int(np.count_nonzero(ordered[1:] == ordered[:-1]))
