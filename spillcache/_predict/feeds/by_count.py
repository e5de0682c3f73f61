"""The feed that has no index, and so resumes by counting off what is stored."""

import itertools
from collections.abc import Iterator

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from spillcache._base.selections import edges_of
from spillcache._predict.check import Check, Probe
from spillcache._predict.feeds.checksums import Checksums
from spillcache._predict.feeds.feed import IRREGULAR, BatchIndex, Feed, Item
from spillcache._predict.loading import agreement, contents, loaders, randomness
from spillcache._predict.loading.batches import copied, cut, size_of
from spillcache._predict.store import START_AGAIN, Facts, Run, Stored

_SEEN = "_seen"  # a note in a run's provenance: the checksums of the batches that were stored
_RELOADS = 4  # of the first batch, since an augmentation may seldom apply
_WAYS_OUT = (
    "Without an index, the loader must give the same samples in the same order from the start, with a label "
    "or an id beside any that are augmented at random. Or start again with mode='w' and an index=."
)


class _Skipped:
    """A pass over the loader, up to the end of what this rank has stored.

    It counts samples if every batch has had a plain size, and as many rows of output. Otherwise it can only
    count batches, so the loader must cut them as it did before.
    """

    def __init__(self, loader: loaders.Loader, stored: Stored) -> None:
        self.rest = iter(loader)
        self.seen = Checksums(fetch=True)
        self.probes: list[Probe] = []  # the first batch and the last
        self.recut = False  # its batches are not the stored ones
        self._loader, self._stored = loader, stored
        self._by_samples = not stored.notes.get(IRREGULAR)
        self._sample, self._number = stored.own_samples.start, stored.own_batches.start

    def advance(self, most: int | None = None) -> None:
        stored, edges = self._stored, edges_of(self._stored.batch_sizes)
        for _ in itertools.count() if most is None else range(most):
            if not (left := self._left()):
                return
            if (batch := next(self.rest, None)) is None:
                unit = "samples" if self._by_samples else "batches"
                raise stored.stale(
                    f"holds more than the loader gave: it ended {left:,} {unit} short of that", self.fix
                )
            size = _size_of(self._loader, batch)
            count = size if self._by_samples else int(edges[self._number + 1] - edges[self._number])
            if count is None:
                raise stored.stale("has batches of another kind, or of another batch size", self.fix)
            if self._by_samples and count > left:
                self.rest = itertools.chain([cut(batch, np.arange(left, count))], self.rest)
                batch, count, self.recut = cut(batch, np.arange(left)), left, True
            self.seen.add(batch, countable=size is not None)
            rows = [self._sample, self._sample + count]
            self.recut |= edges[self._number : self._number + 2].tolist() != rows
            number = None if self.recut else self._number
            self._sample, self._number = rows[1], self._number + 1
            if not self.probes or not self._left():
                self.probes.append(Probe(copied(batch), np.arange(*rows), number))

    @property
    def fix(self) -> str:
        return (
            _WAYS_OUT if self._by_samples else f"This run must keep the batch size that it had. {_WAYS_OUT}"
        )

    def _left(self) -> int:
        stored = self._stored
        return (
            stored.own_samples.stop - self._sample
            if self._by_samples
            else stored.own_batches.stop - self._number
        )


class CountFeed(Feed):
    """Batches in the loader's order. `own_rank` is given if each rank should have a data set of its own."""

    def __init__(self, loader: loaders.Loader, own_rank: int | None = None) -> None:
        self.num_batches = loaders.length_of(loader)
        self._loader, self._own_rank = loader, own_rank
        self._batches = loader
        self._seen: Checksums | None = None
        self._count = 0  # of this rank's batches
        self._irregular = False
        self._expected: int | None = None  # the cache's samples after this batch, at one row for each input

    def resume(self, stored: Stored, check: Check) -> None:
        if stored.indexed:
            raise stored.stale("has an index, and this run has none", f"Pass the same index=. {START_AGAIN}")
        if not stored.own_batches:
            batches = iter(self._loader)
            ahead = list(map(copied, itertools.islice(batches, 1)))
            self._batches = itertools.chain(ahead, batches)
            check.compare([], list, ahead)
            return
        noted = stored.notes.get(_SEEN)
        old = noted["values"] if noted and noted["batches"] == len(stored.own_batches) else {}
        skipped, other = self._skip(
            stored, old, reloads=check.enabled and not isinstance(self._loader, Iterator)
        )
        first = skipped.probes[0]
        changes = skipped.seen.changes(old, skipped.recut)
        for path in changes.keys() & _random_inputs(first.batch, other):
            del changes[path]
        if changes:
            path, how = next(iter(changes.items()))
            raise stored.stale(f"was made from other data: {contents.named(path)} {how}", skipped.fix)
        alike = other is not None and size_of(other) == size_of(first.batch)
        telling = check.compare(skipped.probes, lambda: [first._replace(batch=other)] if alike else [])
        if not (telling or skipped.seen.matches(old) or skipped.seen.tells_apart(old)):
            raise stored.stale(
                "may hold other samples: no input or output shows them to be the same", skipped.fix
            )
        self._batches, self._seen, self._count = skipped.rest, skipped.seen, len(stored.own_batches)
        self._irregular, self.num_batches = bool(stored.notes.get(IRREGULAR)), None

    def items(self, run: Run) -> Iterator[Item]:
        if self._own_rank is not None and loaders.names_its_batches(self._loader):
            agreement.require_own_data(run.agree, self._loader, self._own_rank)
        seen = self._seen or Checksums(fetch=run.resumable)
        batches, self._batches = self._batches, ()
        for batch in batches:
            size = _size_of(self._loader, batch)
            self._expected = None if size is None or self._irregular else run.cache.num_samples + size
            self._count += 1
            if IRREGULAR not in run.provenance:  # a checkpoint may come before its rows of output are counted
                run.record({IRREGULAR: self._irregular or self._count == 1})
            if not run.temporary:
                seen.add(batch, countable=size is not None)  # before the model can change it in place
                run.record_with_batch({_SEEN: {"batches": self._count, "values": seen.to_json()}})
            yield Item(batch)

    def store(self, run: Run, outputs: object, index: BatchIndex) -> None:
        run.cache.append(outputs)
        self._irregular = run.cache.num_samples != self._expected
        if self._irregular != run.provenance[IRREGULAR]:
            run.record({IRREGULAR: self._irregular})

    def _skip(self, stored: Stored, old: Facts, reloads: bool) -> tuple[_Skipped, object]:
        """If the inputs are not the stored ones, also the first batch loaded anew, to show what is random."""
        with randomness.kept(self._loader) as keep_going:
            skipped = _Skipped(self._loader, stored)
            skipped.advance(1)
            if (old and skipped.seen.begins_as(old)) or not reloads:
                skipped.advance()
                if not (reloads and skipped.seen.changes(old, skipped.recut)):
                    keep_going()
                    return skipped, None
            randomness.reseed()
            first = skipped.probes[0]
            for _ in range(_RELOADS):
                other = copied(next(iter(self._loader), None))
                if (size := size_of(other)) and size > len(first.positions) == size_of(first.batch):
                    other = cut(other, np.arange(len(first.positions)))
                if _random_inputs(first.batch, other):
                    break
        skipped = _Skipped(self._loader, stored)
        skipped.advance()
        return skipped, other


def _random_inputs(first: object, again: object) -> set[str]:
    """The paths at which two loads of one batch differ, as `Checksums` may name them."""
    if again is None:
        return set()
    loads = [Checksums(fetch=True), Checksums(fetch=True)]
    for seen, batch in zip(loads, (first, again), strict=True):
        seen.add(batch, countable=size_of(batch) is not None)
    one, other = (seen.to_json() for seen in loads)
    return {path for path in one if one[path] != other.get(path)}


def _size_of(loader: loaders.Loader, batch: object) -> int | None:
    """Where several workers take turns at a stream, the batch size sets the order, so only batches count."""
    dealt = (
        isinstance(loader, DataLoader)
        and isinstance(loader.dataset, IterableDataset)
        and loader.num_workers > 1
    )
    return None if dealt else size_of(batch)
