"""`add_fields` and `drop_fields`."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from spillcache._base import checks, globs, machine
from spillcache._base import progress as bars
from spillcache._base.budget import VIEW_NBYTES
from spillcache._base.errors import IncompleteCacheError, SchemaError
from spillcache._cache import filling
from spillcache._cache.computed import Computed
from spillcache._cache.errors import failing_to, passing_through
from spillcache._store.files.local import Folder
from spillcache._store.files.store import Location, local_path
from spillcache._store.format import codec, names
from spillcache._store.read.opening import read_snapshot
from spillcache._store.read.snapshot import Snapshot, Subset
from spillcache._store.write import additions
from spillcache._store.write.arguments import new_commit
from spillcache._view.cache_view import CacheView
from spillcache._view.fields import assigning
from spillcache._view.fields.table import Table
from spillcache._view.open import open as open_cache


def add_fields(
    path: Location,
    fields: Mapping[str, Any],
    *,
    overwrite: bool = False,
    budget_gb: float | str = 1.0,
    compression: str = "fast",
    progress: bool = True,
) -> CacheView:
    """Store more fields in a finished local cache, all or none, and return its new view.

        preds = spillcache.add_fields("preds.zarr", {"pred": preds["logits"].lazy.argmax(axis=1)})

    Nothing that is there is rewritten. Until they are dropped, the cache takes no more batches.

    Args:
        path: The cache's folder.
        fields: What `view.assign` takes: for each path, an array or a list with a row for each sample.
        overwrite: Whether to replace fields that were added before.
        budget_gb: The memory for writing. Lazy arrays are computed within the budgets of their views.
        compression: "fast", "small" or "none".
        progress: Whether to show a progress bar on a terminal.
    """
    folder, budget = Folder(local_path(path)), machine.budget_nbytes(budget_gb)
    checks.one_of("compression", compression, codec.COMPRESSIONS)
    advice = "It reads as before. To keep them elsewhere, use view.assign(fields).save(dest)."
    with failing_to(f"add fields to {folder.root}", advice), additions.without_writers(folder):
        snapshot = read_snapshot(folder, min(budget // 4, VIEW_NBYTES), partial=True)
        if shortfall := snapshot.shortfall():
            raise IncompleteCacheError(
                f"cannot add fields to {folder.root}, which is unfinished: {shortfall}. Finish it with "
                "mode='a', or save what it has: open(path, partial=True).assign(fields).save(dest)."
            )
        with passing_through():
            computed = _computed(snapshot, fields)
        paths = [names.field_path(field.type.keys) for field in computed]
        check = functools.partial(_check_names, paths, snapshot.fields, overwrite)
        check(list(snapshot.added))
        wanted = dataclasses.replace(new_commit(None, None, None, 0, 1), added=True)
        stored_order = snapshot.order.sweep(range(snapshot.num_samples))
        contents = filling.Contents({path: path for path in paths}, computed, stored_order)
        with (
            additions.adding(folder, snapshot.commits, wanted.id, paths, check) as inner,
            bars.bar("adding fields", progress) as report,
        ):
            filling.write(inner, None, wanted, contents, budget, compression, report)
        return open_cache(path, budget_gb=min(budget, VIEW_NBYTES) / 1e9, partial=True)


def drop_fields(path: Location, keys: str | Iterable[str]) -> CacheView:
    """Delete fields that `add_fields` stored, all or none, and return the cache's new view.

    `keys` are paths or glob patterns. `"*"` drops whatever was added, also if it is damaged.
    """
    folder, patterns = Folder(local_path(path)), globs.patterns("keys", keys)

    def choose(added: list[str]) -> list[str]:
        for pattern in patterns:
            if not any(globs.selects(pattern, path) for path in added):
                raise KeyError(
                    f"{pattern!r} matches no added field of {folder.root}. Those are: "
                    f"{checks.listed(added)}. For a copy without others, use view.select(keys).save(dest)."
                )
        return [path for path in added if any(globs.selects(pattern, path) for pattern in patterns)]

    with (
        failing_to(f"drop fields of {folder.root}", "It reads as before."),
        additions.without_writers(folder),
    ):
        additions.drop(folder, None if "*" in patterns else choose)
        return open_cache(path, partial=True)


def _computed(snapshot: Snapshot, fields: Mapping[str, Any]) -> list[Computed]:
    given = assigning.fields(Table(Subset(snapshot)), fields, within_cache=True)
    if not given:
        raise ValueError("fields must hold at least one field, got none")
    return [Computed.of(source, kind, (names.field_path(kind.keys),)) for source, kind in given]


def _check_names(paths: Sequence[str], stored: Collection[str], overwrite: bool, added: list[str]) -> None:
    if clash := names.overlap(paths, ()):
        raise SchemaError(f"fields has both {clash[1]!r} and {clash[0]!r}, which overlap. Rename one.")
    if len({*paths, *stored, *added}) > names.MAX_FIELDS:
        raise SchemaError(f"expected at most {names.MAX_FIELDS:,} fields in a cache, got more. Stack some.")
    kept = set(added).difference(paths if overwrite else ())
    if clash := names.overlap(paths, [*stored, *kept]):
        path, other = clash
        fix = "Pass overwrite=True to replace it." if path == other else "Drop that first, with drop_fields."
        if other not in kept:
            fix = "Choose another name: overwrite= replaces only fields that were added before."
        raise SchemaError(f"field {path!r}: expected a new name, and the cache has {other!r}. {fix}")
