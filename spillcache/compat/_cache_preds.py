"""c3dm's `cache_preds`, with its results in a cache."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from operator import length_hint
from typing import Any

import torch
from tqdm.auto import tqdm

from spillcache import Field, Rows, SpillCache
from spillcache._batch import structure
from spillcache._batch.options import Rules
from spillcache._predict.model.devices import device_of, to_device
from spillcache._store.files.store import Location


def cache_preds(
    model: torch.nn.Module,
    loader: Iterable[Mapping[str, object]],
    cache_vars: Iterable[str] | None = None,
    stats: Any = None,
    n_extract: int | None = None,
    cat: bool = True,
    eval_mode: bool = True,
    strict_mode: bool = False,
    *,
    path: Location | None = None,
    **cache_options: Any,
) -> Any:
    """Call `model(**batch)` on each batch, and return the outputs and inputs as lazy fields.

        preds = cache_preds(model, loader, cache_vars=["shape", "image_path"], budget_gb=2)
        preds["shape"][:16]  # a tensor

    Args:
        model: takes a batch as keywords and returns a dict. It runs without gradients.
        loader: gives dicts, which are moved to the model's device.
        cache_vars: the top-level keys to keep. Unknown names are ignored. `None` keeps all.
        stats: its `update(preds, time_start=, stat_set="test")` gets each whole batch.
        n_extract: stop after this many batches.
        cat: return one dict of fields joined on axis 0. Otherwise, a lazy sequence of one dict a batch.
        eval_mode: put the model in eval mode, or else in train mode. It is left that way.
        strict_mode: a name in both the inputs and the outputs is an `AssertionError`. Otherwise the
            input wins.
        path: where to keep the cache. `None` makes it temporary.
        **cache_options: passed to `SpillCache`.
    """
    if n_extract is not None and n_extract < 0:
        raise ValueError(f"n_extract counts batches and cannot be negative, but is {n_extract}")
    if isinstance(cache_vars, str):
        raise TypeError(f"cache_vars is a list of keys: write [{cache_vars!r}]")
    wanted = None if cache_vars is None else list(cache_vars)
    fields = _joined_alone(cache_options.pop("fields", None))
    total = min(filter(None, [length_hint(loader), n_extract]), default=None)

    model.train(not eval_mode)
    device = device_of(model)
    started = time.time()
    with SpillCache(path, fields=fields, **cache_options) as cache, tqdm(total=total, unit="batch") as bar:
        for number, batch in enumerate(islice(loader, n_extract)):
            preds = _run(model, to_device(batch, device), strict_mode)
            if stats is not None:
                stats.update(preds, time_start=started, stat_set="test")
                if stats.it["test"] != number:
                    raise AssertionError(f"stats.it['test'] is {stats.it['test']} at batch {number}")
            if wanted is not None:
                preds = {key: preds[key] for key in wanted if key in preds}
            if preds or cache.num_batches:  # A cache refuses a first batch that is empty.
                cache.append(_lists_as_rows(preds))
            bar.set_postfix(cache_size=f"{cache.stats().total_gb:.2f} GB", refresh=False)
            bar.update()
        cache.close()  # Inside the block, so that a failed commit still releases the path.

    view = cache.view().torch()
    # Real dicts, since callers add their own entries to the result.
    return structure.map_leaves(lambda _, field: field, view) if cat else view.batches


def _joined_alone(given: Mapping[str, Field] | None) -> dict[str, Field]:
    """The caller's options, changed so that no field has to agree with another on its row count."""
    fields = {path: replace(field, per_sample=False) for path, field in Rules(None, (), given).fields.items()}
    fields.setdefault("*", Field(per_sample=False))
    return fields


def _run(model: torch.nn.Module, inputs: object, strict: bool) -> dict[str, object]:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"cache_preds needs batches that are dicts, but got a {type(inputs).__name__}")
    with torch.no_grad():
        outputs = model(**inputs)
    if not isinstance(outputs, Mapping):
        raise TypeError(f"cache_preds needs a model that returns a dict, but got a {type(outputs).__name__}")
    if strict and (clashes := [key for key in inputs if key in outputs]):
        raise AssertionError(f"strict_mode is on, and both the inputs and the outputs have {clashes}")
    return {**outputs, **inputs}


def _lists_as_rows(tree: object) -> object:
    """c3dm joins lists end to end, so a list of tensors is never structure here."""
    if isinstance(tree, Mapping):
        return {key: _lists_as_rows(value) for key, value in tree.items()}
    if isinstance(tree, list) and tree and isinstance(tree[0], torch.Tensor | Mapping):
        return Rows(tree)
    if isinstance(tree, list) and tree and all(map(_is_tuple_of_strings, tree)):
        return tuple(tree)  # Collated from each sample's list of strings: one tuple for each position.
    return tree


def _is_tuple_of_strings(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(item, str | bytes) for item in value)
