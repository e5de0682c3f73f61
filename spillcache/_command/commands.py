"""What each command does. It prints its result, and returns its exit status."""

import argparse
import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

import spillcache
from spillcache._base import printing, progress
from spillcache._cache.merge import merge_reporting
from spillcache._cache.repair import repair_reporting
from spillcache._cache.verify import verify_reporting
from spillcache._command import parts
from spillcache._store.files.remote import store_at
from spillcache._store.files.store import is_url
from spillcache._view import display
from spillcache._view.cache_view import table_of

OK, DAMAGED, MISTAKE, UNFINISHED, DIFFERENT, INTERRUPTED = 0, 1, 2, 3, 4, 130


def info(arguments: argparse.Namespace) -> int:
    view = spillcache.open(arguments.path, partial=True, storage_options=dict(arguments.storage_option))
    snapshot = table_of(view).subset.snapshot
    of_parts = parts.facts(snapshot.catalog.store, snapshot.commits) if arguments.parts else None
    _show(view, arguments.json, view.describe() if arguments.stats else None, of_parts)
    return OK if view.complete else UNFINISHED


def finish(arguments: argparse.Namespace) -> int:
    _show(spillcache.finish(arguments.path, storage_options=dict(arguments.storage_option)), arguments.json)
    return OK


def repair(arguments: argparse.Namespace) -> int:
    with progress.bar("repairing") as report:
        done = repair_reporting(store_at(arguments.path, dict(arguments.storage_option)), report)
    lines = map(printing.printable, done or [f"{arguments.path} needed no repair"])
    print(
        json.dumps({"path": arguments.path, "done": done}, indent=2) if arguments.json else "\n".join(lines)
    )
    return OK


def verify(arguments: argparse.Namespace) -> int:
    options = dict(arguments.storage_option)
    with progress.bar("verifying") as report:
        problems = verify_reporting(store_at(arguments.path, options), report)
    shortfall = None
    if not problems:
        view = spillcache.open(arguments.path, partial=True, storage_options=options)
        shortfall = table_of(view).subset.snapshot.shortfall()
    if arguments.json:
        print(json.dumps({"path": arguments.path, "problems": problems, "unfinished": shortfall}, indent=2))
    elif problems:
        print(*problems, f"{len(problems):,} problem{'s' * (len(problems) > 1)}", sep="\n")
    else:
        print(f"{arguments.path} is intact" + (f", but unfinished: {shortfall}" if shortfall else ""))
    return DAMAGED if problems else UNFINISHED if shortfall else OK


def merge(arguments: argparse.Namespace) -> int:
    options = _options(arguments, *arguments.sources, arguments.dest)
    with progress.bar("merging") as report:
        view = merge_reporting(
            arguments.sources,
            arguments.dest,
            arguments.budget_gb,
            arguments.compression,
            options,
            report,
            arguments.overwrite,
        )
    _show(view, arguments.json)
    return OK


def diff(arguments: argparse.Namespace) -> int:
    options = _options(arguments, arguments.a, arguments.b)
    a, b = (
        spillcache.open(
            path, budget_gb=arguments.budget_gb, storage_options=options if is_url(path) else None
        )
        for path in (arguments.a, arguments.b)
    )
    found = spillcache.compare(a, b, keys=arguments.keys, rtol=arguments.rtol, atol=arguments.atol)
    shown = (
        "equal",
        "num_samples",
        "fields_only_in_a",
        "fields_only_in_b",
        "samples_only_in_a",
        "samples_only_in_b",
    )
    facts = {name: getattr(found, name) for name in shown} | {"fields": found}
    print(json.dumps(_plain(facts), indent=2) if arguments.json else found)
    return OK if found.equal else DIFFERENT


def export(arguments: argparse.Namespace) -> int:
    options = _options(arguments, arguments.path)
    view = spillcache.open(arguments.path, budget_gb=arguments.budget_gb, storage_options=options)
    keys = arguments.keys
    if (name := arguments.index) is not None:
        if view.index is None or name in view:
            problem = "has no index" if view.index is None else f"has a field {name!r}. Choose another name"
            raise ValueError(f"--index: {arguments.path} {problem}.")
        view, keys = view.assign({name: view.index}).drop_index(), keys and [*keys, name]
    view.export(arguments.out, keys, overwrite=arguments.overwrite)
    nbytes = os.path.getsize(os.path.expanduser(arguments.out))
    facts = {"path": arguments.out, "num_samples": view.num_samples, "nbytes": nbytes}
    print(
        json.dumps(facts, indent=2) if arguments.json else f"wrote {arguments.out}, {printing.size(nbytes)}"
    )
    return OK


def _options(arguments: argparse.Namespace, *paths: str) -> dict[str, Any]:
    if arguments.storage_option and not any(map(is_url, paths)):
        raise ValueError("--storage-option is for URLs, and all the paths are local")
    return dict(arguments.storage_option)


def _plain(value: Any) -> Any:
    """As JSON has it. Infinity, which it lacks, is the string "inf"."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, np.ndarray | list | tuple):
        return list(map(_plain, value.tolist() if isinstance(value, np.ndarray) else value))
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def _show(
    view: spillcache.CacheView,
    as_json: bool,
    stats: Mapping[str, Any] | None = None,
    of_parts: list[dict[str, Any]] | None = None,
) -> None:
    snapshot, description = table_of(view).subset.snapshot, display.of_table(table_of(view))
    if not as_json:
        sections = [display.text(description, most=None), of_parts and parts.text(of_parts), stats]
        print(*(section for section in sections if section is not None), sep="\n\n")
        return
    fields = {
        field.name: {"dtype": field.dtype, "shape": field.shape, "per": kind.scope, "optional": kind.optional}
        | {"nbytes": field.nbytes, "disk_nbytes": field.disk_nbytes}
        for field, kind in zip(description.fields, table_of(view).types.values(), strict=True)
    }
    facts = {
        "path": snapshot.root,
        "complete": view.complete,
        "unfinished": snapshot.shortfall(),
        "num_samples": view.num_samples,
        "num_batches": view.num_batches,
        "indexed": snapshot.indexed,
        "ranks": sorted({commit.rank for commit in snapshot.commits if commit.rank is not None}),
        "fingerprint": next((c.fingerprint for c in snapshot.commits if c.fingerprint is not None), None),
        "attrs": view.attrs,
        "fields": fields,
    }
    extras = {"parts": of_parts, "stats": _plain(stats)}
    print(json.dumps(facts | {key: value for key, value in extras.items() if value is not None}, indent=2))
