"""`predict`."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from spillcache._base import checks
from spillcache._base.errors import SchemaError, UnsuitableError
from spillcache._batch import containers
from spillcache._batch.options import Field, Rules
from spillcache._cache.cache import SpillCache
from spillcache._predict import models, resume
from spillcache._predict.inputs import caller, copied, pick
from spillcache._predict.progress import Progress
from spillcache._store.files.store import Location
from spillcache._store.format import tree
from spillcache._view.cache_view import CacheView

_STORAGE_ONLY = ("chunks", "compression")  # options of a Field that do not change what is read


def predict(
    model: Any,
    loader: Iterable[Any],
    path: Location | None = None,
    *,
    step: Callable[[Any, Any], Any] | None = None,
    inputs: Iterable[str] | None = None,
    keep: Iterable[str] | Mapping[str, Any] = (),
    index: Any = "auto",
    device: Any = None,
    max_batches: int | None = None,
    model_mode: str = "eval",
    progress: bool = True,
    **cache_options: Any,
) -> CacheView | None:
    """Run a model over a loader, without gradients, and return a view of its outputs.

        preds = spillcache.predict(model, loader, "preds.zarr", keep=["labels"], budget_gb=2)

    With several ranks it returns `None`: call `open(path, wait_s=...)`. With `mode="a"` and a
    `fingerprint`, it resumes: stored samples are not computed again.

    Args:
        model: A module, or any callable.
        loader: Any iterable of batches.
        path: Where the cache goes. `None` makes a temporary one.
        step: `step(model, batch)` returns what to store. By default a mapping is passed as keywords,
            and of a tuple or list, the first entry.
        inputs: The keys to pass to the model. By default, those that its `forward` takes.
        keep: Parts of the batch to store beside the outputs: keys, or `{name: key or position}`.
        index: "auto" takes each sample's position from the sampler of a `DataLoader`, also torchdata's or one
            that Accelerate has prepared. Or a key of the batch, or `None`.
        device: Where batches are moved. By default, the model's device.
        max_batches: Stop after this many, and leave the cache unfinished.
        model_mode: "eval", "dropout" (eval with dropout on) or "keep". The flags are restored afterwards.
        progress: Whether to show a progress bar.
        **cache_options: Passed to `SpillCache`.
    """
    from spillcache._predict.devices import device_of, to_device  # these import torch
    from spillcache._predict.feeds import UnindexableError, feed_for

    checks.one_of("model_mode", model_mode, models.MODES)
    if max_batches is not None:
        checks.integer("max_batches", max_batches, least=0)
    name, called = ("model", model) if step is None else ("step", step)
    if not callable(called):
        raise TypeError(f"{name} must be callable, got {called!r:.100}")
    resuming = cache_options.get("mode") == "a" and path is not None
    if resuming and cache_options.get("fingerprint") is None:
        raise ValueError(
            "mode='a' needs a fingerprint=, such as 'cifar10-test', that names the data set and the step: "
            "spillcache can tell that the weights have changed, but not that those have."
        )
    inputs = None if inputs is None else _listed(inputs)
    kept = dict(keep) if isinstance(keep, Mapping) else {key: key for key in _listed(keep)}
    rules = Rules(cache_options.get("keys"), cache_options.get("exclude"), cache_options.get("fields"))
    if rules.keys is not None:
        cache_options["keys"] = [*rules.keys, *kept]
    device = device_of(model) if device is None else device
    if step is None:
        step, model = caller(model, inputs), models.without_collectives(model)

    def attempt(stored: dict[str, Any], **options: Any) -> CacheView | None:
        feed = feed_for(loader, index, options, stored)
        provenance = feed.data | {"options": _options(rules, inputs, kept, feed.indexed_by, model_mode)}
        if path is not None:
            # A model that is left to train changes its statistics, so its weights are taken before it runs.
            if model_mode == "keep" or "weights" in stored:
                provenance |= _weights(model)
            if resuming:
                resume.require_provenance(path, provenance, options.get("rank", 0))
        with resume.Run(SpillCache(path, **options)) as run:
            run.record(provenance)
            if feed.has_more(run):
                with Progress(run.cache, progress and not options.get("rank")) as bar:
                    count = 0
                    for batch, indices in itertools.islice(feed.start(run), max_batches):
                        extras = {name: copied(pick(batch, key, "keep")) for name, key in kept.items()}
                        outputs = _with_kept(step(model, to_device(batch, device)), extras)
                        if path is not None and "weights" not in run.provenance:
                            # Only now: a GPU has its first batch to work on, and lazy modules have weights.
                            run.record(_weights(model))
                        feed.store(run, outputs, indices)
                        del batch, extras, outputs  # or the device would hold two batches' outputs at once
                        bar.update(feed.num_samples)
                        count += 1
                if count == max_batches and count != feed.num_batches:
                    run.leave_unfinished()
        return None if options.get("world_size", 1) > 1 else run.cache.view()

    with models.in_mode(model, model_mode):
        with contextlib.suppress(UnindexableError):
            return attempt(resume.stored_provenance(path) if resuming and path else {}, **cache_options)
        return attempt({"options": {}}, **cache_options)  # like a run that was begun without an index


def _weights(model: Any) -> dict[str, Any]:
    return dict(zip(("weights", resume.STATISTICS), models.weights_digests(model), strict=True))


def _listed(keys: Any) -> list[Any]:
    return [keys] if isinstance(keys, str | int) else list(keys)


def _options(rules: Rules, inputs: Any, kept: dict[Any, Any], index: Any, model_mode: str) -> Any:
    """The options that change what is stored."""
    default = vars(Field())
    fields = {
        path: changed
        for path, field in rules.fields.items()
        if (changed := {k: v for k, v in vars(field).items() if k not in _STORAGE_ONLY and v != default[k]})
    }
    keep = {str(name): key for name, key in kept.items()}
    options = {"inputs": inputs, "keep": keep, "index": index, "model_mode": model_mode, "fields": fields}
    options |= {"keys": rules.keys and sorted(rules.keys), "exclude": sorted(rules.exclude)}
    return checks.plain_json(
        "inputs, keep and index", {name: value for name, value in options.items() if value or value == 0}
    )


def _with_kept(outputs: Any, extras: dict[Any, Any]) -> Any:
    """The outputs, at the paths that they would have alone, and the extras beside them."""
    if not extras:
        return outputs
    try:
        members = containers.contents(outputs)
    except UnsuitableError:
        return outputs  # for `append` to refuse, with the fix
    if members is None and isinstance(outputs, tuple):
        members = {str(at): value for at, value in enumerate(outputs)}
    merged = {tree.BARE[0]: outputs} if members is None else dict(members.items())
    if shared := {str(key) for key in merged} & {str(name) for name in extras}:
        name = min(shared)
        raise SchemaError(
            f"field {name!r}: expected it in the outputs or in keep=, got it in both. "
            f"Rename the kept one: keep={{'input_{name}': ...}}."
        )
    both = _Outputs(merged | extras)
    vars(both).update(containers.attachments(outputs, merged) if members is not None else {})
    return both


class _Outputs(dict[Any, Any]):
    """A dict that can carry attributes."""
