"""What a loader must know of Lightning's `fit`.

That sets the epoch only on a sampler, and only once its first pass has begun. It keeps no state of a plain
`DataLoader`, and loads none after the module has asked for `estimated_stepping_batches`. Its own count of the
batches is always right, so a resumed loader follows that.
"""

from collections.abc import Callable
from typing import Any

from spillcache._view.training import callers


def lend(loader: object, set_epoch: Callable[[int], None]) -> None:
    """While `fit` sets up its data, give `set_epoch` to the sampler of a `DataLoader` around the loader."""
    for found in callers.variables("loops.fit_loop", "setup_data"):
        for each in _loaders(found["self"]):
            if getattr(each, "dataset", None) is loader:
                each.sampler.set_epoch = set_epoch


def resume(skip: Callable[[int], None]) -> None:
    """As `fit` begins a resumed epoch, say how many of its batches are done, and begin the pass anew."""
    for found in callers.variables("loops.fit_loop", "on_advance_start"):
        loop = found["self"]
        if len(_loaders(loop)) == 1 and (loop.restarting or getattr(loop, "is_resuming", False)):
            done = loop.epoch_loop.batch_progress.current.ready
            skip(done if loop.restarting and done < loop.max_batches else 0)
            iter(loop._data_fetcher)
        elif loop.restarting and loop._combined_loader_states_to_load:
            loop._load_combined_loader_states()  # since the count is only that of the longest loader
            skip(0)
            iter(loop._data_fetcher)


def _loaders(loop: Any) -> list[Any]:
    return getattr(loop._combined_loader, "flattened", [])
