"""What a loader shows of itself: its samplers, its share of the ranks, and the padding in that share.

Nothing here changes the caller's loader.
"""

import copy
import sys
from collections.abc import Iterable, Sized
from typing import Any, NamedTuple, TypeGuard, TypeVar

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

Loader = Iterable[Any]
Batches = Iterable[list[int]]  # the positions of each one's samples
L = TypeVar("L")
Batched = DataLoader[Any]  # one that `names_its_batches`

_ACCELERATE = "accelerate.DataLoaderShard"
_IN_TURN = ("torch.DataLoader", "torchdata.StatefulDataLoader")
# The packages whose distributed samplers deal one sample to each rank in turn, and pad at the end.
_DEALING_IN_TURN = ("torch", "torchdata", "lightning", "lightning_fabric", "pytorch_lightning")
_MAX_DEPTH = 8


class RankShare(NamedTuple):
    """One rank's part of a data set, as a sampler or Accelerate deals it."""

    rank: int
    world_size: int
    num_real: int | None = None  # of its samples, if that is known. Any after them are padding.
    whole: int | None = None  # the samples of all ranks together, if none is dropped


def names_its_batches(loader: Loader) -> TypeGuard[Batched]:
    """Whether it is a `DataLoader` whose sampler gives the keys of each batch."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    if (share := _share_of(getattr(loader, "state", None))) and share.world_size > 1:
        return False  # Accelerate loads on one rank, and dispatches slices
    return loader.batch_sampler is not None or isinstance(loader.sampler, BatchSampler)


def keeps_its_turn(loader: Any) -> bool:
    """Whether its `__iter__` is known to give each batch that it loads, in turn."""
    if _iterates_as(loader) == _ACCELERATE:
        return not loader.skip_batches and keeps_its_turn(loader.base_dataloader)
    return _iterates_as(loader) in _IN_TURN


def samples_in_order(loader: Loader) -> bool:
    """Whether its samplers, if it shows any, go through the whole data set in order."""
    return all(isinstance(sampler, SequentialSampler) for sampler in samplers_of(loader)[-1:])


def is_sequential(loader: Loader) -> bool:
    """Whether it gives the whole data set in order, as far as it shows."""
    return samples_in_order(loader) and share_of(loader) is None


def why_order_matters(loader: Loader) -> str | None:
    """Why rows that cannot be traced to their samples would mislead, if the loader shows a reason."""
    if share := share_of(loader):
        return f"it gives the share of rank {share.rank} of {share.world_size}, which may be padded"
    return "it shuffles" if any("Random" in type(s).__name__ for s in samplers_of(loader)) else None


def base_of(loader: Batched) -> Batched:
    """The `DataLoader` within one that Accelerate has prepared, or else itself."""
    base: Batched = vars(loader).get("base_dataloader", loader)
    return base


def batch_sampler_of(loader: Loader) -> Any:
    found = getattr(loader, "batch_sampler", None)
    return getattr(loader, "sampler", None) if found is None else found


def samplers_of(loader: Loader) -> list[object]:
    """Outermost first. An iterable data set has none that matter."""
    found: list[object] = []
    streams = isinstance(getattr(loader, "dataset", None), IterableDataset)
    sampler = None if streams else batch_sampler_of(loader)
    while sampler is not None and len(found) < _MAX_DEPTH:
        found.append(sampler)
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
    return found


def restarted(loader: L, batches: Batches | None = None, **settings: object) -> L:
    """A copy without any saved state. One that `names_its_batches` can be given other batches to load."""
    twin = copy.copy(loader)
    own = vars(twin)  # DataLoader refuses most assignments
    if "base_dataloader" in own:
        own["base_dataloader"] = restarted(own["base_dataloader"], batches, **settings)
        if batches is not None:
            own["rng_types"] = None  # or it would wait for ranks that have nothing left to load
        return twin
    own.update(settings, _iterator=None)
    if batches is not None:
        own["sampler" if own["batch_sampler"] is None else "batch_sampler"] = batches
    if "next_iter_state" in own:
        own.update(next_iter_state=None, _initial_iter_for_state_dict=False)
    return twin


def plain_copy(loader: Batched, batches: Batches, **settings: object) -> Loader:
    """A `DataLoader` of torch's own class, with the data set and settings of one that names its batches."""
    twin = DataLoader.__new__(DataLoader)
    vars(twin).update(
        vars(restarted(base_of(loader), batches, persistent_workers=False, in_order=True, **settings))
    )
    vars(twin).pop("_get_iterator", None)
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


def share_of(loader: Loader) -> RankShare | None:
    """The share that it gives, if it says that it serves one of several ranks."""
    # Accelerate deals a stream in its data set, and dispatched batches according to its state.
    parts = [*samplers_of(loader), getattr(loader, "dataset", None), getattr(loader, "state", None)]
    shares = [share for share in map(_share_of, parts) if share and share.world_size > 1]
    if len(shares) > 1:
        raise ValueError(
            "the loader deals its samples to the ranks twice, so some would reach none: it has a "
            "DistributedSampler, and was also prepared by Accelerate. Leave out the sampler."
        )
    return shares[0] if shares else None


def length_of(value: object) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError:  # a DataLoader over a data set of no length
        return None


def _share_of(part: Any) -> RankShare | None:
    if isinstance(part, DistributedSampler):
        rank, world_size = part.rank, part.num_replicas
        if type(part).__iter__.__module__.partition(".")[0] not in _DEALING_IN_TURN:
            return RankShare(rank, world_size)
        total = length_of(part.dataset)
        assert total is not None
        dropped = part.drop_last and total % world_size
        return RankShare(rank, world_size, len(range(rank, total, world_size)), None if dropped else total)
    if not type(part).__module__.startswith("accelerate.") or not hasattr(part, "process_index"):
        return None
    rank, world_size, inner = part.process_index, part.num_processes, getattr(part, "batch_sampler", None)
    if not isinstance(inner, BatchSampler) or (total := length_of(getattr(inner, "sampler", None))) is None:
        return RankShare(rank, world_size)
    turn = inner.batch_size // world_size if part.split_batches else inner.batch_size
    rounds, rest = divmod(total, turn * world_size)
    num_real = rounds * turn + min(max(rest - rank * turn, 0), turn)
    return RankShare(rank, world_size, num_real, None if inner.drop_last and rest else total)


def _iterates_as(loader: object) -> str | None:
    """The package and the class that its `__iter__` comes from."""
    owners = (kind for kind in type(loader).__mro__ if "__iter__" in vars(kind))
    return next((f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in owners), None)
