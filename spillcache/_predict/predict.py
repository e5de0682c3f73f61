"""`predict`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from spillcache._base import checks
from spillcache._batch.options import Rules
from spillcache._predict.progress import Progress
from spillcache._predict.store import Run, Stored, is_shared
from spillcache._store.files.store import Location
from spillcache._view.cache_view import CacheView

if TYPE_CHECKING:
    from distributed import Client

    from spillcache._predict.model.devices import Device


def predict(
    model: Any,
    loader: Iterable[Any],
    path: Location | None = None,
    *,
    step: Callable[[Any, Any], Any] | None = None,
    inputs: Iterable[str] | None = None,
    keep: Iterable[str] | Mapping[str, str | int] = (),
    index: str | int | Iterable[str] | Iterable[int] | None = "auto",
    device: Device | None = None,
    max_batches: int | None = None,
    model_mode: str = "eval",
    progress: bool = True,
    check: bool = True,
    client: Client | None = None,
    **cache_options: Any,
) -> CacheView | None:
    """Run a model over a loader, without gradients, and return a view of its outputs.

        preds = spillcache.predict(model, loader, "preds.zarr", keep=["labels"], budget_gb=2)

    With several ranks it returns `None`: call `open(path, wait_s=...)`. With `mode="a"` it resumes: it
    checks that a few stored batches come out the same again, and computes only the samples that are missing.

    Args:
        model: A module, or any callable.
        loader: Any iterable of batches.
        path: Where the cache goes: a folder or a URL. `None` makes a temporary one.
        step: `step(model, batch)` returns what to store. By default a mapping is passed as keywords,
            and of a tuple or list, the first entry.
        inputs: The keys to pass to the model. By default, those that its `forward` takes.
        keep: Parts of the batch to store beside the outputs: keys, or `{name: key or position}`.
        index: "auto" takes each sample's position from the sampler of a `DataLoader`. Or a list with a name
            for each sample of the data set, a key of the batch, or `None`.
        device: Where batches are moved. By default, the model's device.
        max_batches: Stop after this many, and leave the cache unfinished.
        model_mode: "eval", "dropout" (eval with dropout on) or "keep". The flags are restored afterwards.
        progress: Whether to show a progress bar.
        check: `False` resumes on the `fingerprint` alone, for a model or a step with state of its own. It
            also trusts the collate function to keep the samples' order.
        client: A Dask `Client`, whose workers then run the model and write to `path`.
        **cache_options: Passed to `SpillCache`.
    """
    from spillcache._predict import (
        running,
        tasks,  # these import torch
    )
    from spillcache._predict.model.job import Job

    if max_batches is not None:
        checks.integer("max_batches", max_batches, least=0)
    if not isinstance(check, bool):
        raise TypeError(f"check must be True or False, got {check!r}")
    resuming = cache_options.get("mode") == "a" and path is not None
    if resuming and not check and cache_options.get("fingerprint") is None:
        raise ValueError(
            "check=False needs a fingerprint=, such as 'cifar10-test', that names the data, the model's "
            "code and the step: nothing else would show that they have changed."
        )
    rules = Rules(cache_options.get("keys"), cache_options.get("exclude"), cache_options.get("fields"))
    job = Job(model, step, inputs, keep, device, model_mode, rules)
    options = cache_options | job.selection()
    if client is not None:
        return tasks.predict_on(
            client, job, loader, path, index, options, check=check, max_batches=max_batches, progress=progress
        )

    options |= (ranks := running.ranks_of(loader, options))
    if ranks and path is None:
        raise ValueError(
            "the loader gives the share of rank {rank} of {world_size}. Pass a path that all ranks share, or "
            "world_size=1 for a cache of this share alone.".format(**ranks)
        )
    stored = Stored.at(path, options) if path is not None and resuming else None
    feed = running.feed_for(loader, index, options, stored, check)
    with job.modules.running():
        provenance = running.resume(job, feed, stored, options, check)
        shown = progress and options.get("rank", 0) in (0, "any")
        with Run(path, feed.with_options(options)) as run, Progress(run.cache, shown) as bar:
            if resuming:
                run.require_unchanged(stored)
            until = max_batches, lambda: bar.update(feed.num_samples)
            racing = check and not stored and options.get("rank") == "any" and feed.loads_any_sample
            if not running.fill(run, job, feed, provenance, *until, racing=racing):
                provenance = running.resume(job, feed, Stored.soon_at(run.root, options), options, check)
                running.fill(run, job, feed, provenance, *until)
    return None if is_shared(options) else feed.result(run.cache.view())
