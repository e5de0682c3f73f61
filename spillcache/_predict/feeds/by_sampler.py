"""The feed whose index comes from the sampler. Apart from the check, stored samples are not even loaded."""

import copy
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
from torch.utils.data import BatchSampler

from spillcache._base.index import Index
from spillcache._predict.check import Check, Probe
from spillcache._predict.feeds.feed import BatchIndex, Feed, Item
from spillcache._predict.loading import agreement, loaders, randomness, tracing
from spillcache._predict.loading.batches import copied
from spillcache._predict.loading.plans import Plan
from spillcache._predict.provenance import LISTED
from spillcache._predict.store import Options, Run, Stored, is_shared
from spillcache._view.cache_view import CacheView

_LENGTH = "_length"  # a note in a run's provenance: that of the data set
_SPREAD = 0, 1, 0.38, 0.71  # another order often leaves the ends of a data set in place, and its very middle
_WAYS_OUT = (
    "The index has one entry for each sample that the sampler drew. Put an id in the batch and pass its key "
    "as index, or pass index=None to store the rows as they come."
)


class SamplerFeed(Feed):
    """Each sample's index is its position in the data set, or the name at that position."""

    loads_any_sample = True

    def __init__(self, loader: loaders.Batched, names: Index | None, options: Options, check: bool) -> None:
        self.indexed_by = "auto" if names is None else LISTED
        self.stored_as: Callable[[np.ndarray], BatchIndex] | None = None  # in place of `index_of`
        self._loader = loaders.restarted(loader, persistent_workers=False)
        self._names, self._check = names, check
        self._length = length = loaders.length_of(loader.dataset)
        if names is not None and len(names) != length:
            raise ValueError(
                f"index: expected a name for each of the data set's {length} samples, got {len(names)}"
            )
        loaders.begin_epoch(loader)
        share, shared = loaders.share_of(loader), is_shared(options)
        drawn = Plan.of(loaders.batch_sampler_of(loader))
        self.plan, self._padding = drawn.without_padding(share and share.num_real)
        self._batch_size, self.repeated = drawn.batch_size, self.plan.repeated()

        positions = self.plan.positions
        if share and shared:
            whole = share.whole == length and len(positions) == share.num_real
        else:
            whole = not shared and len(positions) == length == positions.max(initial=-1) + 1
        # Whether the cache's writers, between them, draw every sample of the data set.
        self._expects_all = (whole and not len(self.repeated)) or options.get("rank") == "any"
        count = len(positions) - len(self.repeated)
        if names is not None and not (self._expects_all or shared) and count != length:
            raise ValueError(
                f"index lists {len(names):,} samples, and the loader draws {count:,} of them, so the cache "
                "would never be finished. Leave out drop_last, or give a Subset with its own names. If other "
                "tasks do the rest, pass rank='any'."
            )

    def with_options(self, options: Options) -> Options:
        if self._names is not None:
            return {**options, "index": self._names}
        known = self._expects_all and options.get("num_samples") is None
        return {**options, "num_samples": self._length} if known else options

    def resume(self, stored: Stored, check: Check) -> None:
        reach = max(self._length or 0, self.plan.positions.max(initial=-1) + 1)
        known = np.arange(reach) if self._length is not None else np.unique(self.plan.positions)
        places = stored.find(self.index_of(known))
        known, places = known[places >= 0], places[places >= 0]
        if self._names is None and self._length is not None and len(known) < stored.view.num_samples:
            raise stored.stale(f"holds samples beyond the {self._length:,} that the data set has now")
        if self._names is not None and not len(self._names):  # an empty list brings nothing that could differ
            return
        if check.enabled:
            with randomness.kept(self._loader):
                chosen = _spread_batches(stored, known, places, self._batch_size)
                spare = [] if chosen else [batch for batch, _ in self._load(self.plan.batches(range(1)))]
                check.compare(self._probes(stored, chosen), lambda: self._probes(stored, chosen), spare)
        else:
            check.compare([], list)
        pending = ~np.isin(self.plan.positions, known)
        if not stored.view.complete:  # a repeat that has other values must still be noticed
            pending |= np.isin(self.plan.positions, self.repeated)
        elif pending.any() and self._drops_at_random(stored):
            pending[:] = False
        if not pending.all():
            sampler = loaders.batch_sampler_of(self._loader)
            self.plan = self.plan.only(pending, sampler.batch_size if type(sampler) is BatchSampler else None)
            self._padding = []

    def items(self, run: Run) -> Iterator[Item]:
        self.num_batches, self.num_samples = len(self.plan) + len(self._padding), len(self.plan.positions)
        run.record({_LENGTH: self._length})
        if run.shared and self._length and len(self.plan) and self._check and self._names is None:
            agreement.require_same_data(run.agree, self._loader)
        batches = [*self.plan, *self._padding] if self._padding else self.plan
        for number, (batch, positions) in enumerate(self._load(batches)):
            yield Item(
                batch, (self.stored_as or self.index_of)(positions), is_padding=number >= len(self.plan)
            )

    def store(self, run: Run, outputs: object, index: BatchIndex) -> None:
        with tracing.explained(_WAYS_OUT):
            super().store(run, outputs, index)

    def result(self, view: CacheView) -> CacheView:
        if self._names is None or not view.num_batches:
            return view
        places = Stored(view).find(self._names)
        places = places[places >= 0]
        return view if np.array_equal(places, np.arange(view.num_samples)) else view.take(places)

    def following(self, plan: Plan, **settings: object) -> Self:
        """A feed of these batches alone, from a loader with these settings."""
        twin = copy.copy(self)
        twin.plan, twin._padding, twin._loader = plan, [], loaders.restarted(self._loader, None, **settings)
        return twin

    def index_of(self, positions: np.ndarray) -> Index:
        return Index(positions) if self._names is None else self._names.take(positions)

    def _load(self, batches: Plan | list[list[int]]) -> Iterator[tuple[object, np.ndarray]]:
        """Each batch, with the position of the sample in each of its rows."""
        loader = tracing.traced(self._loader, batches, trust_collate=not self._check)
        trace = tracing.trace_of(loader)
        assert trace is not None
        for batch in loader if len(batches) else ():
            with tracing.explained(_WAYS_OUT):
                drawn = trace.next(batch)
            yield batch, drawn.positions

    def _probes(self, stored: Stored, chosen: list[tuple[list[int], int | None]]) -> list[Probe]:
        numbers = {frozenset(positions): number for positions, number in chosen}
        return [
            Probe(
                copied(batch), stored.find(self.index_of(positions)), numbers[frozenset(positions.tolist())]
            )
            for batch, positions in self._load([positions for positions, _ in chosen])
        ]

    def _drops_at_random(self, stored: Stored) -> bool:
        """Whether it is by chance that this pass has samples that the finished one left out."""
        length = stored.provenance.get(_LENGTH, stored.provenance.get("data set length"))
        if self._expects_all or length != self._length or self._names is not None:
            return False
        if any(getattr(sampler, "shuffle", False) for sampler in loaders.samplers_of(self._loader)):
            return True  # a DistributedSampler, whose seed may have changed
        with randomness.kept(self._loader):
            passes = (Plan.of(loaders.batch_sampler_of(self._loader)).positions for _ in range(4))
            return any(not np.isin(other, self.plan.positions).all() for other in passes)


def _spread_batches(
    stored: Stored, positions: np.ndarray, places: np.ndarray, batch_size: int
) -> list[tuple[list[int], int | None]]:
    """The positions in a few stored batches, each with its number if it can be loaded again exactly.

    `positions` are those of the data set that are stored, and `places` are where the stored view has them.
    """
    (numbers, rows), sizes = stored.batches_of(places), stored.batch_sizes
    counts = np.bincount(numbers[numbers >= 0], minlength=len(sizes))
    whole = (counts == sizes) & (counts > 0)
    usable = np.flatnonzero(whole if whole.any() else counts)
    chosen: list[tuple[list[int], int | None]] = []
    for number in dict.fromkeys(int(usable[round(at * (len(usable) - 1))]) for at in _SPREAD if len(usable)):
        members = positions[numbers == number][np.argsort(rows[numbers == number])]
        exact = whole[number] and len(members) <= batch_size  # a larger one might not fit the device now
        cut = members[-batch_size:] if chosen else members[:batch_size]
        chosen.append((cut.tolist(), number if exact else None))
    return chosen
