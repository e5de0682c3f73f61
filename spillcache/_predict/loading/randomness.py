"""Trying something out without changing the random numbers that the caller's program draws next."""

import contextlib
import os
import pickle
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch

from spillcache._predict.loading import loaders


@contextlib.contextmanager
def kept(loader: loaders.Loader = ()) -> Iterator[Callable[[], object]]:
    """Put back the global generators, and those of this loader and its samplers, unless told not to."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        for generator in _generators(loader):
            undo.callback(generator.set_state, generator.get_state())
        yield undo.pop_all


def state() -> int:
    """A hash of the global generators, which changes when a number is drawn from any."""
    on_gpu = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    tensors = (each.numpy().tobytes() for each in (torch.get_rng_state(), *on_gpu))
    return hash((random.getstate(), pickle.dumps(np.random.get_state()), *tensors))


def reseed() -> None:
    """Within `kept`: have the global generators give other numbers than the caller's seed would."""
    seed = int.from_bytes(os.urandom(4))
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _generators(loader: loaders.Loader) -> list[torch.Generator]:
    held = (getattr(part, "generator", None) for part in (loader, *loaders.samplers_of(loader)))
    return [torch.default_generator, *(found for found in held if isinstance(found, torch.Generator))]
