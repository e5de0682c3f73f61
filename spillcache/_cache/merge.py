"""`merge`."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from spillcache._base import checks, machine
from spillcache._base.budget import VIEW_NBYTES
from spillcache._base.errors import (
    CacheExistsError,
    SchemaError,
    SpillCacheError,
    StaleCacheError,
    WriteError,
)
from spillcache._base.selections import Selection, as_array, compact, cuts, shifted
from spillcache._cache import reorder
from spillcache._cache.arguments import new_commit, writing_threads
from spillcache._cache.verify import Report
from spillcache._format import codec, names
from spillcache._format.record import Commit, Role, Scope
from spillcache._read import catalog
from spillcache._read.order import Order
from spillcache._read.parts import Part, PartSet
from spillcache._read.snapshot import Subset
from spillcache._storage.local import Folder
from spillcache._storage.remote import Bucket
from spillcache._storage.store import Location, is_url, local_path
from spillcache._storage.temporary import TemporaryFolder
from spillcache._storage.upload import uploading
from spillcache._views.cache_view import CacheView, subset_of
from spillcache._views.lazy_array import LazyArray
from spillcache._views.open import open as open_cache
from spillcache._views.ragged_array import RaggedArray
from spillcache._write import claim, leftovers
from spillcache._write.schema import Schema, Tally
from spillcache._write.writer import PartWriter

Sources = Location | CacheView | Iterable[Location | CacheView]

_LEAST_WRITER_NBYTES = 16_000_000  # enough for 500 fields, and within what any budget may be exceeded by


def merge(
    sources: Sources,
    dest: Location,
    *,
    budget_gb: float | str = 1.0,
    compression: str = "fast",
    storage_options: Mapping[str, Any] | None = None,
) -> CacheView:
    """Stream caches or views into a new single-part cache, in reading order, and return its view.

        spillcache.merge("preds.zarr", "s3://bucket/preds.zarr")

    Sources join as ranks do, but an index that two of them share is an error. If samples moved, the
    result keeps the per-batch fields and their weights, and has no `batches`. `storage_options` are
    for whichever of the paths are URLs.
    """
    return merge_reporting(sources, dest, budget_gb, compression, storage_options, lambda *_: None)


def merge_reporting(
    sources: Sources,
    dest: Location,
    budget_gb: float | str,
    compression: str,
    storage_options: Mapping[str, Any] | None,
    report: Report,
) -> CacheView:
    budget = machine.budget_nbytes(budget_gb)
    checks.one_of("compression", compression, codec.COMPRESSIONS)
    subsets = _subsets(sources, storage_options)
    parts = [
        part._replace(samples_only=subset.taken is not None)
        for subset in subsets
        for part in subset.snapshot.parts
    ]
    stored = PartSet(parts, budget // 4)
    order = _order(subsets, stored)
    wanted = _commit(subsets, stored, order)
    with _destination(dest, storage_options) as (folder, mode):
        share = max(budget // 3, _LEAST_WRITER_NBYTES)
        writer = PartWriter(
            folder, mode, wanted, budget=share, compression=compression, threads=writing_threads(None)
        )
        try:
            # Scratch files lie beside the result, whose disk is known to be meant for this much data.
            scratch = TemporaryFolder(folder.locate(names.STATE))
            try:
                _copy(stored, order, writer, budget // 6, scratch, report)
            finally:
                scratch.delete("")
            writer.flush(close=True)
            writer.end()
        except BaseException:
            writer.end()
            if mode:
                with contextlib.suppress(OSError):
                    claim.withdraw(folder, wanted.id)
            raise
    options = storage_options if is_url(dest) else None
    return open_cache(dest, budget_gb=min(budget, VIEW_NBYTES) / 1e9, storage_options=options)


def _subsets(sources: Any, options: Mapping[str, Any] | None) -> list[Subset]:
    single = isinstance(sources, str | os.PathLike | Mapping | LazyArray | RaggedArray | np.ndarray)
    views = [
        _view(s, options) for s in ([sources] if single or not isinstance(sources, Iterable) else sources)
    ]
    if not views:
        raise ValueError("sources must hold at least one cache or view, got none")
    return [subset_of(view) for view in views]


def _view(source: Any, options: Mapping[str, Any] | None) -> CacheView:
    if isinstance(source, CacheView):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"sources must be caches' paths or views, got a {type(source).__name__}. To store an array, "
            "use view.assign({name: array}).save(dest), or spillcache.add_fields(path, {name: array})."
        )
    return open_cache(source, storage_options=options if is_url(source) else None)


def _order(subsets: Sequence[Subset], stored: PartSet) -> Order:
    """The rows of `stored` to write, and the index to give them."""
    if len(subsets) == 1:
        order = subsets[0].order
        # A subset keeps its own order and its repeats, which an index would undo.
        return order if order.index is None or _rising(order.index) else Order(order.rows)
    firsts = np.cumsum([0, *(subset.snapshot.num_stored for subset in subsets)]).tolist()
    orders = [subset.order for subset in subsets]
    if not stored.indexed and all(subset.taken is None for subset in subsets):
        return Order(range(firsts[-1]))
    rows = np.concatenate(
        [as_array(shifted(order.rows, first)) for order, first in zip(orders, firsts, strict=False)]
    )
    if not stored.indexed:
        return Order(rows)
    index = np.concatenate([as_array(order.index) for order in orders if order.index is not None])
    rows = rows[np.argsort(index)]
    index.sort()
    if len(shared := index[1:][index[1:] == index[:-1]]):
        raise SchemaError(
            f"expected each index in one source only, got {len(shared):,} repeated, such as {shared[0]}. "
            "Leave the repeats out with view.take(...). To join different data sets, give them no index."
        )
    return Order(compact(rows), compact(index))


def _rising(index: Selection) -> bool:
    return index.step > 0 if isinstance(index, range) else bool((index[1:] > index[:-1]).all())


def _commit(subsets: Sequence[Subset], stored: PartSet, order: Order) -> Commit:
    commits = stored.commits
    fingerprints = [commit.fingerprint for commit in commits if commit.fingerprint is not None]
    if others := [found for found in fingerprints if not catalog.same_json(found, fingerprints[0])]:
        raise StaleCacheError(
            f"the sources come from different runs: one has fingerprint {fingerprints[0]!r}, and another "
            f"{others[0]!r}. Merge only caches that have one fingerprint, or none."
        )
    unmoved = isinstance(order.rows, range) and order.rows == range(stored.num_stored)
    return dataclasses.replace(
        new_commit(catalog.joined_attrs(commits), next(iter(fingerprints), None), None, 0, 1),
        provenance=_provenance(stored.parts),
        reordered=not unmoved or any(part.samples_only or part.commit.reordered for part in stored.parts),
    )


def _provenance(parts: Sequence[Part]) -> dict[str, Any] | None:
    """What the sources agree on. Their data sets may differ, but not their weights."""
    known = [part for part in parts if part.commit.provenance]
    records = [part.commit.provenance or {} for part in known]
    weights = next(({"weights": record["weights"]} for record in records if "weights" in record), {})
    for part in known:
        catalog.check_provenance(weights, part.commit, part.store.root)
    stated = {key: value for record in records for key, value in record.items()}
    agreed = (key for key in stated if all(record.get(key, stated[key]) == stated[key] for record in records))
    return {key: stated[key] for key in agreed} or None


@contextlib.contextmanager
def _destination(dest: Location, options: Mapping[str, Any] | None) -> Iterator[tuple[Folder, str | None]]:
    try:
        if is_url(dest):
            with uploading(Bucket(str(dest), options), names.UPLOADING, names.record(0)) as upload:
                leftovers.discard_upload(upload)
                yield upload, None
        else:
            yield Folder(local_path(dest, "dest")), "x"
    except OSError as error:
        if isinstance(error, FileExistsError) or isinstance(error.__cause__, FileExistsError):
            hint = (
                "" if is_url(dest) else " If an earlier merge to it was killed, call spillcache.remove(dest)."
            )
            raise CacheExistsError(
                f"{os.fspath(dest)} is in use, and merge never writes over anything. Choose a new path.{hint}"
            ) from error
        if isinstance(error, SpillCacheError) and not isinstance(error, WriteError):
            raise
        reason = error.__cause__ if isinstance(error, WriteError) else error
        raise WriteError(
            error.errno, f"cannot merge to {os.fspath(dest)}: {reason}. The sources are as they were."
        ) from error


def _copy(
    stored: PartSet, order: Order, writer: PartWriter, window_nbytes: int, scratch: Folder, report: Report
) -> None:
    """Fill one column after another. The counts are true only at the end, so nothing commits before it."""
    if not stored.num_batches:
        return
    blanks = [reorder.empty_leaf(field) for field in stored.fields.values()]
    schema = Schema(stored.tree, {leaf.path: leaf.type for leaf in blanks}, indexed=order.index is not None)
    writer.begin_columns(Tally(schema, len(order.rows), stored.num_batches), blanks)
    for page in cuts(order.index if order.index is not None else range(0)):
        writer.write_integers(None, Role.INDEX, as_array(page))
    for ends in _batch_ends(stored, None):
        writer.write_integers(None, Role.BATCHES, ends)
    rows = {
        path: order.rows if f.type.scope == Scope.SAMPLE else range(f.rows)
        for path, f in stored.fields.items()
    }
    total = sum(len(rows[path]) * field.row_nbytes for path, field in stored.fields.items())
    for field in stored.fields.values():
        for leaf in reorder.leaves(field, rows[field.path], window_nbytes, scratch):
            writer.write_rows(leaf)
            report(leaf.rows * field.row_nbytes, total)
            del leaf
        for ends in _batch_ends(stored, field.path) if field.type.scope == Scope.OWN else ():
            writer.write_integers(field.path, Role.ENDS, ends)


def _batch_ends(stored: PartSet, path: str | None) -> Iterator[np.ndarray]:
    end = 0
    for batches in cuts(range(stored.num_batches)):
        ends = end + np.cumsum(stored.batch_sizes(batches, path))
        end = ends[-1]
        yield ends
