"""Filling the columns of a new part, from stored fields and from computed ones."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from spillcache._base.errors import SchemaError
from spillcache._base.index import Index
from spillcache._base.progress import Report
from spillcache._base.scratch import disk_folder
from spillcache._base.selections import Selection, as_array, as_key, compose, cuts, sorting
from spillcache._store.files.temporary import TemporaryFolder
from spillcache._store.format import filenames, tree
from spillcache._store.format.record import Role, Scope
from spillcache._store.format.tree import Tree
from spillcache._store.read.fields import FieldReader
from spillcache._store.read.parts import PartSet
from spillcache._store.write.arguments import new_commit, writing_threads
from spillcache._store.write.claim import Claim
from spillcache._store.write.schema import Schema, Tally
from spillcache._store.write.writer import PartWriter
from spillcache._view.saving import reorder
from spillcache._view.saving.computed import Computed, Stream

_LEAST_WRITER_NBYTES = 16_000_000  # enough for 500 fields, and within what any budget may be exceeded by


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a new part is to hold."""

    tree: Tree
    computed: Sequence[Computed]
    positions: Selection  # of each of its samples, in the computed fields
    copied: Sequence[tuple[FieldReader, Selection]] = ()  # stored fields, each with the rows to take
    batches: PartSet | None = None  # the parts whose batches' sizes it keeps. Without them it has one batch.
    index: Index | None = None


def write(
    claim: Claim, mode: str | None, contents: Contents, budget: int, compression: str, report: Report
) -> None:
    """Write a part and commit it. The writer takes a third of the budget, and each window a sixth."""
    with _writer(claim, mode, budget // 3, compression) as writer:
        # Scratch files lie beside the result, whose disk is known to be meant for this much data.
        scratch = disk_folder() if claim.store.remote else claim.store.locate(filenames.STATE)
        _Filling(writer, budget // 6, scratch, report).fill(contents)
        writer.flush(close=True)


@contextlib.contextmanager
def _writer(claim: Claim, mode: str | None, budget: int, compression: str) -> Iterator[PartWriter]:
    budget, temporary = max(budget, _LEAST_WRITER_NBYTES), isinstance(claim.store, TemporaryFolder)
    threads = writing_threads(None)
    writer = PartWriter(
        claim, mode, budget=budget, compression=compression, threads=threads, temporary=temporary
    )
    try:
        yield writer
    finally:
        writer.end()


class _Filling:
    def __init__(self, writer: PartWriter, window_nbytes: int, scratch: str, report: Report) -> None:
        self._writer, self._window_nbytes, self._scratch, self._report = (
            writer,
            window_nbytes,
            scratch,
            report,
        )
        self._total = 0.0

    def fill(self, contents: Contents) -> None:
        stored, count = contents.batches, len(contents.positions)
        batches = stored.num_batches if stored else 0
        if not (batches or contents.computed or contents.copied):
            return
        self._begin(contents, batches or 1)
        index = contents.index or Index(range(0))
        for page in map(index.take, cuts(range(len(index)))):
            self._writer.write_index(page.positions if page.names is None else self._writer.write_names(page))
        for ends in _batch_ends(stored, None) if stored and batches else [np.array([count], np.int64)]:
            self._writer.write_integers(None, Role.BATCHES, ends)
        self._total = sum(len(rows) * field.row_nbytes for field, rows in contents.copied)
        if contents.computed and count:
            self._compute(contents.computed, contents.positions)
        for field, rows in contents.copied:
            self._copy(field, rows, field.row_nbytes)
            for ends in _batch_ends(stored, field.path) if stored and field.type.scope == Scope.OWN else ():
                self._writer.write_integers(field.path, Role.ENDS, ends)

    def _begin(self, contents: Contents, batches: int) -> None:
        blanks = [reorder.empty_leaf(field) for field, _ in contents.copied]
        blanks += map(Computed.leaf, contents.computed)
        if len(blanks) > tree.MAX_FIELDS:
            raise SchemaError(
                f"expected at most {tree.MAX_FIELDS:,} fields, got {len(blanks):,}. Stack some."
            )
        schema = Schema(
            contents.tree, {leaf.path: leaf.type for leaf in blanks}, indexed=contents.index is not None
        )
        names_kept = contents.index if contents.index and contents.index.names is not None else None
        self._writer.begin_columns(Tally(schema, len(contents.positions), batches), blanks, names_kept)

    def _copy(self, field: FieldReader, rows: Selection, row_nbytes: float) -> None:
        for leaf in reorder.leaves(field, rows, self._window_nbytes, self._scratch):
            self._writer.write_rows(leaf)
            self._report(leaf.rows * row_nbytes, self._total)
            del leaf

    def _compute(self, fields: Sequence[Computed], positions: Selection) -> None:
        stream = Stream(fields, self._window_nbytes)
        self._total += len(positions) * stream.work_nbytes
        if stream.is_linear(positions):
            self._stream(stream, positions, self._writer, stream.work_nbytes)
            return
        # Their inputs lie in another order. Compute them in that one, and then sort them like stored fields.
        sweep = as_array(sorting(stream.locality.stored(positions)))
        folder = TemporaryFolder(self._scratch)
        with _writer(Claim(folder, new_commit()), None, self._window_nbytes, "none") as writer:
            flat = Contents({leaf.path: leaf.path for leaf in map(Computed.leaf, fields)}, fields, sweep)
            _Filling(writer, 0, self._scratch, self._report)._begin(flat, 0)
            self._stream(stream, compose(positions, sweep), writer, stream.work_nbytes / 2)
            writer.write_out()
        rows = np.empty_like(sweep)
        rows[as_key(sweep)] = np.arange(len(sweep))
        del sweep, flat
        for field in PartSet([writer.part()], self._window_nbytes).fields.values():
            self._copy(field, rows, stream.work_nbytes / 2 / len(fields))

    def _stream(self, stream: Stream, positions: Selection, writer: PartWriter, row_nbytes: float) -> None:
        for leaves in stream.leaves(positions):
            for leaf in leaves:
                writer.write_rows(leaf)
            self._report(leaves[0].rows * row_nbytes, self._total)
            del leaves, leaf


def _batch_ends(stored: PartSet, path: str | None) -> Iterator[np.ndarray]:
    end = 0
    for batches in cuts(range(stored.num_batches)):
        ends = end + np.cumsum(stored.batch_sizes(batches, path))
        end = ends[-1]
        yield ends
