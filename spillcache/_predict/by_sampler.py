"""The feed whose index comes from the sampler. Apart from the check, stored samples are not even loaded."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from torch.utils.data import BatchSampler

from spillcache._base.errors import SchemaError, index_refusal, is_about_index
from spillcache._base.index import Index
from spillcache._predict import agreement, loaders, randomness, tracing
from spillcache._predict.check import Check, Probe
from spillcache._predict.feed import BatchIndex, Feed, Item
from spillcache._predict.inputs import copied
from spillcache._predict.plans import Plan
from spillcache._predict.store import Placed, Run, Stored, is_shared
from spillcache._view.cache_view import CacheView

_LENGTH = "_length"  # a note in a run's provenance: that of the data set


class SamplerFeed(Feed):
    """Each sample's index is its position in the data set, or the name at that position."""

    def __init__(self, loader: Any, names: Index | None, options: Mapping[str, Any], check: bool) -> None:
        self.indexed_by = "auto" if names is None else "names"
        self._loader, self._names, self._check = (
            loaders.restarted(loader, persistent_workers=False),
            names,
            check,
        )
        self._length = loaders.length_of(loader.dataset)
        if names is not None and len(names) != self._length:
            raise ValueError(
                f"index: expected a name for each of the data set's {self._length} samples, got {len(names)}"
            )
        loaders.begin_epoch(loader)
        share = loaders.share_of(loader)
        drawn = Plan.of(loaders.batch_sampler_of(loader))
        self.plan, self._padding = drawn.without_padding(share and share.num_real)
        self._batch_size = drawn.batch_size
        self._repeated = self.plan.repeated()
        count, distinct = len(self.plan.positions), not len(self._repeated)
        self._shared = is_shared(options)
        if share and self._shared:
            self.covers_all = distinct and share.whole == self._length and count == share.num_real
        else:
            whole = count == self._length == self.plan.positions.max(initial=-1) + 1
            self.covers_all = distinct and whole and not self._shared
        self._expects_all = self.covers_all or options.get("rank") == "any"
        self._places: dict[int, int] | None = None  # of a task's names in the cache, by position
        self._listed = names
        if names is not None and not (self.covers_all or self._shared):
            self._listed = names.take(np.unique(self.plan.positions))
        self.agreed = names is not None or not check  # with the other writers, on the data

    def with_options(self, options: dict[str, Any]) -> dict[str, Any]:
        if self._listed is not None:
            return options | {"index": self._listed}
        known = self._expects_all and options.get("num_samples") is None
        return options | {"num_samples": self._length} if known else options

    def resume(self, stored: Stored, check: Check) -> None:
        reach = max(self._length or 0, self.plan.positions.max(initial=-1) + 1)
        known = np.arange(reach) if self._length is not None else np.unique(self.plan.positions)
        places = stored.find(self._index(known))
        known, places = known[places >= 0], places[places >= 0]
        if self._names is None and self._length is not None and len(known) < stored.view.num_samples:
            raise stored.stale(f"holds samples beyond the {self._length:,} that the data set has now")
        if check.enabled:
            with randomness.kept(self._loader):
                chosen = _first_and_last(stored, known, places, self._batch_size)
                spare = [] if chosen else [batch for batch, _ in self._load(self.plan.batches(range(1)))]
                check.compare(self._probes(stored, chosen), lambda: self._probes(stored, chosen), spare)
        else:
            check.compare([], list)
        pending = ~np.isin(self.plan.positions, known)
        if not stored.view.complete:  # a repeat that has other values must still be noticed
            pending |= np.isin(self.plan.positions, self._repeated)
        elif pending.any() and self._drops_at_random(stored):
            pending[:] = False
        if not pending.all():
            sampler = loaders.batch_sampler_of(self._loader)
            self.plan = self.plan.only(pending, sampler.batch_size if type(sampler) is BatchSampler else None)
            self._padding = []

    def items(self, run: Run) -> Iterator[Item]:
        self.num_batches, self.num_samples = len(self.plan) + len(self._padding), len(self.plan.positions)
        run.record({_LENGTH: self._length})
        if run.shared and self._length and len(self.plan) and not self.agreed:
            agreement.require_same_data(run.agree, self._loader)
            self.agreed = True
        batches = [*self.plan, *self._padding] if self._padding else self.plan
        for number, (batch, positions) in enumerate(self._load(batches)):
            index = self._index(positions) if self._places is None else self._placed(positions)
            yield Item(batch, index, is_padding=number >= len(self.plan))

    def store(self, run: Run, outputs: Any, index: BatchIndex) -> None:
        with _explained():
            super().store(run, outputs, index)

    def result(self, view: CacheView) -> CacheView:
        if self._listed is None or not view.num_batches:
            return view
        places = Stored(view, 0).find(self._listed)
        places = places[places >= 0]
        return view if np.array_equal(places, np.arange(view.num_samples)) else view.take(places)

    def following(self, plan: Plan, **settings: Any) -> Self:
        """A feed of these batches alone, from a loader with these settings."""
        twin = copy.copy(self)
        twin.plan, twin._padding, twin._loader = plan, [], loaders.restarted(self._loader, **settings)
        return twin

    def places_of(self, plan: Plan, run: Run) -> np.ndarray | None:
        """Where the cache keeps the names of these samples, once `run` has listed them."""
        return None if self._listed is None else run.listed(self._listed.find(self._index(plan.positions)))

    def place(self, places: np.ndarray | None) -> None:
        """Append these `places_of` its plan instead of the names, which then are not stored twice."""
        self._places = (
            None if places is None else dict(zip(self.plan.positions.tolist(), places.tolist(), strict=True))
        )

    def _placed(self, positions: np.ndarray) -> Placed:
        assert self._places is not None
        return Placed(np.array([self._places[at] for at in positions.tolist()], np.int64))

    def _index(self, positions: np.ndarray) -> Index:
        return Index(positions) if self._names is None else self._names.take(positions)

    def _load(self, batches: Plan | list[list[int]]) -> Iterator[tuple[Any, np.ndarray]]:
        """Each batch, with the position of the sample in each of its rows."""
        loader = tracing.traced(self._loader, batches, trust_collate=not self._check)
        trace = tracing.trace_of(loader)
        assert trace is not None
        for batch in loader if len(batches) else ():
            with _explained():
                drawn = trace.next(batch)
            yield batch, drawn.positions

    def _probes(self, stored: Stored, chosen: list[tuple[list[int], int | None]]) -> list[Probe]:
        numbers = {frozenset(positions): number for positions, number in chosen}
        return [
            Probe(copied(batch), stored.find(self._index(positions)), numbers[frozenset(positions.tolist())])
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


def _first_and_last(
    stored: Stored, positions: np.ndarray, places: np.ndarray, batch_size: int
) -> list[tuple[list[int], int | None]]:
    """The positions in two stored batches, each with its number if it can be loaded again exactly.

    `positions` are those of the data set that are stored, and `places` are where the stored view has them.
    """
    (numbers, rows), sizes = stored.batches_of(places), stored.batch_sizes
    counts = np.bincount(numbers[numbers >= 0], minlength=len(sizes))
    whole = (counts == sizes) & (counts > 0)
    usable = np.flatnonzero(whole if whole.any() else counts)
    chosen: list[tuple[list[int], int | None]] = []
    for number in dict.fromkeys([*usable[:1].tolist(), *usable[-1:].tolist()]):
        members = positions[numbers == number][np.argsort(rows[numbers == number])]
        exact = whole[number] and len(members) <= batch_size  # a larger one might not fit the device now
        cut = members[-batch_size:] if chosen else members[:batch_size]
        chosen.append((cut.tolist(), number if exact else None))
    return chosen


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        if not is_about_index(error):
            raise
        raise index_refusal(
            f"{error} The index has one entry for each sample that the sampler drew. Put an id in the "
            "batch and pass its key as index, or pass index=None to store the rows as they come."
        ) from None
