"""What a loader does with its data set: whether it follows its sampler, and whether it shuffles or shards.

Nothing here changes the caller's loader, uses up its batches or draws on its random numbers.
"""

import copy
import gc
import inspect
import itertools
import random
import sys
import warnings
from collections.abc import Iterable, Iterator, Sized
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

# Only its source can show that an `__iter__` gives one batch for each of its sampler's, in turn.
_TORCH, _TORCHDATA, _ACCELERATE = (
    "torch.DataLoader",
    "torchdata.StatefulDataLoader",
    "accelerate.DataLoaderShard",
)
_RANDOM = (
    torch.utils.data.RandomSampler,
    torch.utils.data.SubsetRandomSampler,
    torch.utils.data.WeightedRandomSampler,
)
_MAX_DEPTH = 8
_FEW_DRAWS, _MAX_DRAWS = 1 << 12, 1 << 20  # a sampler may never end


def is_plain(loader: Any) -> bool:
    return _iterates_as(loader) == _TORCH


def follows_its_sampler(loader: Any) -> bool:
    """Whether its batches are certain to be those that its batch sampler names."""
    if _iterates_as(loader) == _ACCELERATE:
        return not loader.skip_batches and follows_its_sampler(loader.base_dataloader)
    if _iterates_as(loader) not in (_TORCH, _TORCHDATA) or isinstance(loader.dataset, IterableDataset):
        return False
    return loader.batch_sampler is not None or isinstance(loader.sampler, BatchSampler)


def batch_sampler_of(loader: Any) -> Any:
    found = getattr(loader, "batch_sampler", None)
    return getattr(loader, "sampler", None) if found is None else found


def restarted(loader: Any, batches: Iterable[Any] | None = None, **settings: Any) -> Any:
    """A copy without any saved state. One that `follows_its_sampler` can be given other batches to load."""
    twin = copy.copy(loader)
    if "base_dataloader" in vars(loader):
        twin.base_dataloader = restarted(loader.base_dataloader, batches, **settings)
        if batches is not None:
            twin.rng_types = None  # or it would wait for ranks that have nothing left to load
        return twin
    vars(twin).update(settings, _iterator=None)
    if batches is not None:  # DataLoader refuses a new sampler, so the copy's is forced in
        vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = batches
    if "next_iter_state" in vars(loader):
        vars(twin).update(next_iter_state=None, _initial_iter_for_state_dict=False)
    return twin


def begin_epoch(loader: Any) -> None:
    """Do what Accelerate does before it runs a sampler, or each rank would shuffle in its own way."""
    if _iterates_as(loader) == _ACCELERATE:
        if loader.rng_types is not None:
            sys.modules["accelerate.utils"].synchronize_rng_states(
                loader.rng_types, loader.synchronized_generator
            )
        loader.set_epoch(loader.iteration)


def starts_midway(loader: Any) -> bool:
    """Whether it was given a state to go on from."""
    if getattr(loader, "_initial_iter_for_state_dict", False):
        return bool(loader._iterator._num_yielded)
    return getattr(loader, "next_iter_state", None) is not None


def samplers_of(loader: Any) -> list[Any]:
    """Outermost first."""
    found: list[Any] = []
    sampler = batch_sampler_of(loader)
    while sampler is not None and len(found) < _MAX_DEPTH:
        found.append(sampler)
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
    return found


def share_of(part: Any) -> tuple[int, int] | None:
    """The rank and the world size that a sampler or a data set says it serves, if there are several."""
    for names in ("rank", "num_replicas"), ("rank", "world_size"), ("process_index", "num_processes"):
        rank, world_size = (getattr(part, name, None) for name in names)
        if isinstance(rank, int) and isinstance(world_size, int) and world_size > 1:
            return rank, world_size
    return None


def length_of(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError:  # a DataLoader over a data set of no length
        return None


class Order:
    """The order of a loader's samples, as far as it shows, also through wrappers and generators."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader = _innermost(loader)
        self._dataset = getattr(loader, "dataset", None)
        self._streams = isinstance(self._dataset, IterableDataset)
        self._samplers = [] if self._streams else samplers_of(loader)
        # Accelerate's dispatcher keeps its ranks in `state`, and Hugging Face's data sets in `_distributed`.
        parts = [*self._samplers, self._dataset, getattr(loader, "state", None)]
        self.share = next(
            filter(None, map(share_of, [*parts, getattr(self._dataset, "_distributed", None)])), None
        )

    @cached_property
    def is_random(self) -> bool:
        """Whether it differs from one pass to the next."""
        if self._first_come() or any(isinstance(sampler, _RANDOM) for sampler in self._samplers):
            return True
        passes = self._passes(4, _FEW_DRAWS)
        return any(other != passes[0] for other in passes[1:])

    @property
    def drops_at_random(self) -> bool:
        """Whether it is by chance that a pass draws samples that an earlier one left out."""
        stock = any(isinstance(sampler, _RANDOM) for sampler in self._samplers)
        return stock or (self.is_random and (self.covers_all or self.share is not None))

    @cached_property
    def is_the_data_sets(self) -> bool:
        """Whether it is the data set's own from start to end."""
        if self.share or self.is_random:
            return False
        if not self._samplers or self.has_other_keys:  # then the data set has no other order
            return True
        return self.covers_all and self._first_pass[0] == list(range(len(self._first_pass[0])))

    @cached_property
    def has_other_keys(self) -> bool:
        """Whether its sampler gives anything but integers."""
        return not all(isinstance(key, int) for one in self._passes(1, 1) for batch in one for key in batch)

    @property
    def covers_all(self) -> bool:
        """Whether its sampler draws as many samples as the data set has, but for a dropped last batch."""
        keys, batch_size = self._first_pass
        return min(length_of(self._dataset) or 0, _MAX_DRAWS) - len(keys) < batch_size

    def warn_unless_the_data_sets(self, fix: str, stacklevel: int) -> None:
        """For a run that has no index."""
        if not self.is_the_data_sets:
            what = "they are stored as they come"
            if self.share:
                what = "the share of rank {} of {} is stored as it comes, with any padding".format(
                    *self.share
                )
            warnings.warn(
                f"the loader does not show which samples a batch holds, so {what}, not in data-set order. "
                f"{fix}",
                stacklevel=stacklevel + 1,
            )

    def _first_come(self) -> bool:
        return not getattr(self._loader, "in_order", True) and self._loader.num_workers > 1

    @cached_property
    def _first_pass(self) -> tuple[list[Any], int]:
        """Its keys, and the size of its largest batch."""
        batches = [batch for one in self._passes(1, _MAX_DRAWS) for batch in one]
        return list(itertools.chain.from_iterable(batches)), max(map(len, batches), default=1)

    def _passes(self, count: int, most_draws: int) -> list[list[list[Any]]]:
        """The batches of some passes over a copy of the sampler, or none if it cannot be copied and run."""
        if not self._samplers:
            return []
        # The copy gets random number generators and counters of its own, and shares the data.
        held = (value for sampler in self._samplers for value in getattr(sampler, "__dict__", {}).values())
        shared = [self._dataset, *filter(_is_data_set, held)]
        one_shot = any(isinstance(sampler, Iterator) for sampler in self._samplers)
        states = random.getstate(), np.random.get_state()
        try:
            with torch.random.fork_rng(devices=[]):
                twin = copy.deepcopy(self._samplers[0], {id(value): value for value in shared})
                return [list(_drawn(twin, most_draws)) for _ in range(1 if one_shot else count)]
        except Exception:  # the caller's own code, which will have its say when the loader runs
            return []
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _is_data_set(value: Any) -> bool:
    """Plain containers are not: a sampler may keep its state in them."""
    plain = type(value).__module__ in ("builtins", "collections", "numpy")
    return hasattr(value, "__getitem__") and not plain


def _drawn(sampler: Iterable[Any], most: int) -> Iterator[list[Any]]:
    count = 0
    for batch in sampler:
        keys = batch.tolist() if hasattr(batch, "tolist") else batch
        keys = keys if isinstance(keys, list | tuple | range) else [keys]
        yield [int(key) if hasattr(key, "__index__") else key for key in keys]
        if (count := count + max(len(keys), 1)) >= most:
            return


def _innermost(loader: Any) -> Any:
    """The nearest thing with a sampler that it holds, or else itself."""
    level = [loader]
    for _ in range(4):
        for value in level:
            if isinstance(value, torch.utils.data.dataloader._BaseDataLoaderIter):
                return _Running(value)
            if isinstance(value, DataLoader) or (value is loader and batch_sampler_of(value) is not None):
                return value
        level = [held for value in level for held in _held_by(value) if isinstance(held, Iterable)][:100]
    return loader


def _held_by(value: Any) -> Iterable[Any]:
    if inspect.isgenerator(value):
        return inspect.getgeneratorlocals(value).values()
    if isinstance(value, map | zip | enumerate | filter | itertools.islice):
        return gc.get_referents(value)
    return value[:8] if type(value) is tuple else getattr(value, "__dict__", {}).values()


class _Running:
    """A DataLoader's iterator, under the loader's own names."""

    def __init__(self, iterator: Any) -> None:
        self.dataset, self.sampler = iterator._dataset, iterator._index_sampler
        self.in_order, self.num_workers = getattr(iterator, "_in_order", True), iterator._num_workers


def _iterates_as(loader: Any) -> str | None:
    """The package and the class that its `__iter__` comes from."""
    owners = (kind for kind in type(loader).__mro__ if "__iter__" in vars(kind))
    return next((f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in owners), None)
