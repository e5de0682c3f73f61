"""`add_fields` and `drop_fields`."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from spillcache._base import checks, cluster, globs, machine
from spillcache._base import progress as bars
from spillcache._base.budget import VIEW_NBYTES
from spillcache._base.errors import IncompleteCacheError, SchemaError
from spillcache._base.index import Index
from spillcache._base.progress import Report
from spillcache._base.selections import Selection, compact, compose, shifted
from spillcache._cache.catching_up import Backlog, backlogs
from spillcache._store.files.local import Folder
from spillcache._store.files.remote import Bucket, store_at
from spillcache._store.files.store import Location, LostError
from spillcache._store.format import codec, filenames, tree
from spillcache._store.format.record import Mark
from spillcache._store.format.tree import Tree
from spillcache._store.read import catalog
from spillcache._store.read.snapshot import Snapshot, read_snapshot
from spillcache._store.write import additions, sealing
from spillcache._store.write.arguments import ANY, new_commit
from spillcache._store.write.claim import Claim
from spillcache._store.write.failures import failing_to, passing_through
from spillcache._store.write.ledger import Clerk, mended
from spillcache._view.cache_view import CacheView
from spillcache._view.open import open as open_cache
from spillcache._view.saving import filling

if TYPE_CHECKING:
    from distributed import Client

_TASK_SAMPLES = 1 << 20


def add_fields(
    path: Location,
    fields: Mapping[str, Any],
    *,
    overwrite: bool = False,
    resume: bool = False,
    budget_gb: float | str = 1.0,
    compression: str = "fast",
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    client: Client | None = None,
) -> CacheView:
    """Store more fields in a finished cache, and return its new view. Nothing that is there is rewritten.

        preds = spillcache.add_fields("preds.zarr", {"pred": preds["logits"].lazy.argmax(axis=1)})

    Args:
        path: The cache's folder or URL.
        fields: What `view.assign` takes: for each path, an array or a list with a row for each sample.
        overwrite: Whether to replace fields that were added before.
        resume: Whether to compute such fields only for the samples that lack them, after checking a few
            that have them.
        budget_gb: The memory for writing. Lazy arrays are computed within the budgets of their views.
        compression: "fast", "small" or "none".
        progress: Whether to show a progress bar on a terminal.
        storage_options: For a URL, the arguments of obstore's store.
        client: A Dask client whose workers do the work. New fields then fill up task by task. Otherwise,
            and always if they replace others, they come whole or not at all.
    """
    store, budget = store_at(path, storage_options), machine.budget_nbytes(budget_gb)
    checks.one_of("compression", compression, codec.COMPRESSIONS)
    if overwrite and resume:
        raise ValueError("overwrite=True computes a field afresh, and resume=True goes on with it. Pass one.")
    if client is not None:
        cluster.require_client(client)
    advice = "It reads as before. To keep them elsewhere, use view.assign(fields).save(dest)."
    with failing_to(f"add fields to {store.root}", advice):
        snapshot = read_snapshot(store, min(budget // 4, VIEW_NBYTES), partial=True)
        stragglers = [c for c in snapshot.commits if c.rank is None and c.is_open]
        if stragglers and not snapshot.shortfall():  # their copies could replace those that get the fields
            sealing.stop(store, stragglers)
            snapshot = read_snapshot(store, min(budget // 4, VIEW_NBYTES), partial=True)
        if shortfall := snapshot.shortfall():
            raise IncompleteCacheError(
                f"cannot add fields to {store.root}, which is unfinished: {shortfall}. Finish it with "
                "mode='a', or save what it has: open(path, partial=True).assign(fields).save(dest)."
            )
        check = functools.partial(_check_names, snapshot.fields, overwrite)
        with passing_through():
            todo = backlogs(snapshot, fields, resume, lambda paths: check(paths, list(snapshot.added)))
        clerk = Clerk(store, snapshot.catalog.ledger, snapshot.commits)
        for backlog in todo:
            adding = _Adding(store, backlog, _basis(snapshot, backlog.positions), budget, compression)
            rest = range(len(backlog.positions))
            with contextlib.ExitStack() as unlisted:
                if not backlog.key:  # on a cluster, the first row makes the addition that the tasks fill up
                    first, key = rest if client is None else rest[:1], new_commit().id
                    adding.backlog = backlog._replace(key=key)
                    still_new = functools.partial(check, backlog.paths)
                    unlisted.enter_context(additions.adding(clerk, key, backlog.paths, still_new))
                    adding.write_here(first, progress and client is None, root=True)
                    rest = rest[len(first) :]
                    if snapshot.added.keys().isdisjoint(backlog.paths):  # an old field stays to the end
                        unlisted.close()
                if rest and client is None:
                    adding.write_here(rest, progress)
                elif rest and client is not None:
                    adding.write_on(client, rest, progress)
        return open_cache(
            path, budget_gb=min(budget, VIEW_NBYTES) / 1e9, partial=True, storage_options=storage_options
        )


def drop_fields(
    path: Location, keys: str | Iterable[str], *, storage_options: Mapping[str, Any] | None = None
) -> CacheView:
    """Delete fields that `add_fields` stored, all or none, and return the cache's new view.

    `keys` are paths or glob patterns. `"*"` drops whatever was added, also if it is damaged.
    """
    store, patterns = store_at(path, storage_options), globs.patterns("keys", keys)

    def choose(added: list[str]) -> list[str]:
        for pattern in patterns:
            if pattern != "*" and not any(globs.selects(pattern, path) for path in added):
                raise KeyError(
                    f"{pattern!r} matches no added field of {store.root}. Those are: "
                    f"{checks.listed(added)}. For a copy without others, use view.select(keys).save(dest)."
                )
        return [path for path in added if any(globs.selects(pattern, path) for pattern in patterns)]

    with failing_to(f"drop fields of {store.root}", "It reads as before."):
        if not (commits := catalog.read_commits(store)):
            raise catalog.no_commit(store)
        # Only `repair` may go back on a ledger that holds names.
        mending = "*" in patterns and not any(commit.named for commit in commits)
        additions.drop(
            Clerk(store, mended(store)[0] if mending else catalog.read_ledger(store), commits), choose
        )
        return open_cache(path, partial=True, storage_options=storage_options)


@dataclasses.dataclass
class _Adding:
    """Writes rows of a backlog as parts of its addition, here or on a worker."""

    store: Folder | Bucket
    backlog: Backlog
    basis: tuple[Selection, Sequence[tuple[int, Mark]]]  # the stored rows; each part's first, and its mark
    budget: int
    compression: str

    def write_here(self, places: range, progress: bool, *, root: bool = False) -> None:
        with bars.bar("adding fields", progress) as report:
            self.write(places, report, root=root)

    def write_on(self, client: Client, places: range, progress: bool) -> None:
        tasks = [places[run.start : run.stop] for run in cluster.cut(client, len(places), _TASK_SAMPLES)]
        with passing_through(), cluster.holding(client, self) as crew:
            crew.run(_Adding.write, tasks, list(map(len, tasks)) if progress else None)

    def write(self, places: range, report: Report = lambda *_: None, *, root: bool = False) -> None:
        key, (stored, marks) = self.backlog.key, self.basis
        rows = compose(stored, places)
        edges = np.array([first for first, _ in marks] or [0])
        touched = range(*edges.searchsorted([rows[0], rows[-1]], "right") - [1, 0]) if len(rows) else range(0)
        wanted = dataclasses.replace(
            new_commit(rank=0 if root else ANY),
            nested_in=filenames.addition(key),
            basis=tuple(marks[at][1] for at in touched),
        )
        claim = Claim(
            self.store.within(wanted.nested_in), dataclasses.replace(wanted, id=key) if root else wanted
        )
        index = Index(shifted(rows, -int(edges[touched[0]])) if touched else range(0))
        shown: Tree = {path: path for path in self.backlog.paths}
        contents = filling.Contents(
            shown, self.backlog.fields, compose(self.backlog.rows, places), index=index
        )
        if key not in catalog.read_ledger(self.store).additions:
            raise LostError(errno.ESTALE, "they were dropped meanwhile, or the cache was removed")
        claim.lock()
        filling.write(claim, None, contents, self.budget, self.compression, report)


def _basis(snapshot: Snapshot, positions: Selection) -> tuple[Selection, list[tuple[int, Mark]]]:
    parts = zip(snapshot.sample_edges, snapshot.commits, strict=False)
    return compact(snapshot.order.stored(positions)), [
        (first, c.mark()) for first, c in parts if c.num_samples
    ]


def _check_names(stored: Collection[str], overwrite: bool, paths: Sequence[str], added: list[str]) -> None:
    if clash := tree.overlap(paths, ()):
        raise SchemaError(f"fields has both {clash[1]!r} and {clash[0]!r}, which overlap. Rename one.")
    if len({*paths, *stored, *added}) > tree.MAX_FIELDS:
        raise SchemaError(f"expected at most {tree.MAX_FIELDS:,} fields in a cache, got more. Stack some.")
    kept = set(added).difference(paths if overwrite else ())
    if clash := tree.overlap(paths, [*stored, *kept]):
        path, other = clash
        fix = "Pass overwrite=True to replace it, or resume=True to compute it for the samples that lack it."
        if path != other:
            fix = "Drop that first, with drop_fields."
        if other not in kept:
            fix = "Choose another name: overwrite= replaces only fields that were added before."
        raise SchemaError(f"field {path!r}: expected a new name, and the cache has {other!r}. {fix}")
