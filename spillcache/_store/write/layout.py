"""The columns that a part is being written to, and how they grow with its schema."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spillcache._base import dtypes
from spillcache._base.errors import SchemaError
from spillcache._base.selections import Shape
from spillcache._store.columns import sizing
from spillcache._store.columns.pool import BlockPool
from spillcache._store.columns.shard_reader import ColumnFiles, PartId, label
from spillcache._store.columns.writer import ColumnWriter
from spillcache._store.files.local import Folder
from spillcache._store.format import codec, filenames, grid
from spillcache._store.format.record import PART_COLUMNS, ColumnRecord, Commit, FieldRecord, Role
from spillcache._store.format.record import column_directories as directories_of
from spillcache._store.write import encoding
from spillcache._store.write.encoding import Columns
from spillcache._store.write.schema import Leaf, Schema


@dataclass(frozen=True)
class Layout:
    schema: Schema
    by_field: dict[str | None, Columns]  # None: the part's own
    columns: list[ColumnWriter]

    def describe(self, base: Commit, rows: Sequence[int]) -> Commit:
        """`base`, with these columns at these row counts."""
        records = {
            column.id: column.describe(count) for column, count in zip(self.columns, rows, strict=True)
        }
        found = {
            path: {role: records[column.id] for role, column in columns.items()}
            for path, columns in self.by_field.items()
        }
        fields = tuple(FieldRecord(kind, found[path]) for path, kind in self.schema.fields.items())
        return dataclasses.replace(base, tree=self.schema.tree, fields=fields, columns=found[None])


class _NewColumn(NamedTuple):
    """A column to make."""

    path: str | None
    role: Role
    directories: Sequence[str]
    dtype: str
    spec: sizing.ColumnSpec
    compression: str
    found: ColumnRecord | None = None


class Builder:
    """Makes layouts that fit the budget."""

    def __init__(
        self, folder: Folder, start: Commit, pool: BlockPool, compression: str, threads: int
    ) -> None:
        self.latest: list[ColumnWriter] = []  # the last layout's columns, even if its batch then failed
        self._staging_nbytes = folder.sending_nbytes
        self._folder = folder
        self._start = start
        self._part = PartId(start.id, start.slot, start.generation, int.from_bytes(os.urandom(8)))
        self._pool = pool
        self._compression = compression
        self._threads = threads

    def resumed(self) -> Layout:
        schema = Schema.of(self._start)
        wanted = []
        for path, role, _, directories, found in self._start.places():
            spec = sizing.ColumnSpec(dtypes.stored(found.dtype), found.row_shape, grid=found.grid())
            wanted.append(_NewColumn(path, role, directories, found.dtype, spec, found.compression, found))
        layout = self._build(schema, {path: {} for path in (None, *schema.fields)}, wanted)
        for path, columns in layout.by_field.items():
            for role, column in columns.items():
                if path is None or role in encoding.columns_needed(schema.fields[path]):
                    column.resume()
        return layout

    def extended(self, old: Layout, schema: Schema, given: list[Leaf], roles: Sequence[Role] = ()) -> Layout:
        """A new layout, with the options of the `given` leaves, and these columns of the part's own."""
        prefix = self._start.prefix
        by_field = {path: dict(old.by_field.get(path, {})) for path in (None, *schema.fields)}
        wanted = [
            self._new(None, role, directories_of(prefix, role), *PART_COLUMNS[role])
            for role in (Role.BATCHES, *[Role.INDEX] * bool(schema.indexed), *roles)
            if role not in by_field[None]
        ]
        leaves = {leaf.path: leaf for leaf in given}
        homes = filenames.field_directories(kind.keys for kind in schema.fields.values())
        for number, ((path, kind), home) in enumerate(zip(schema.fields.items(), homes, strict=True)):
            columns, leaf = by_field[path], leaves.get(path) or Leaf(path, kind, 0)
            if (
                path in old.schema.empty
                and Role.DENSE in columns
                and (old.schema.fields[path].dtype, columns[Role.DENSE].grid.row_shape)
                != (kind.dtype, kind.row_shape)
            ):
                del columns[Role.DENSE]  # batches of no rows had given it a shape, or a dtype
            wanted += [
                self._new(leaf, role, directories_of(prefix, role, home, number), dtype, row_shape)
                for role, (dtype, row_shape) in encoding.columns_needed(kind).items()
                if role not in columns
            ]
        first_id = max((column.id + 1 for column in old.columns), default=0)
        return self._build(schema, by_field, wanted, first_id)

    def spare_nbytes(self, layout: Layout) -> int:
        """How much of the budget these columns can do without."""
        sizes = [column.size for column in layout.columns]
        return self._pool.budget - sizing.least_nbytes(sizes, self._pool.workers.count)

    def set_aside(self, nbytes: int) -> None:
        nbytes += self._folder.sending_nbytes
        self._pool.reserve(self._pool.reserved_nbytes - self._staging_nbytes + nbytes)
        self._staging_nbytes = nbytes

    def _new(
        self, leaf: Leaf | None, role: Role, directories: Sequence[str], dtype: str, row_shape: Shape
    ) -> _NewColumn:
        compression = (leaf.compression if leaf else None) or self._compression
        chunk_shape, chunk_nbytes = None, sizing.SMALL_CHUNK_NBYTES
        if leaf and role in (Role.DENSE, Role.VALUES):
            chunk_shape = _chunk_shape(leaf, role, dtype, row_shape)
            chunk_nbytes = sizing.chunk_nbytes(dtype, row_shape, compression)
        spec = sizing.ColumnSpec(
            dtypes.stored(dtype), row_shape, chunk_shape, None, chunk_nbytes, self._folder.shard_nbytes
        )
        return _NewColumn(leaf.path if leaf else None, role, directories, dtype, spec, compression)

    def _build(
        self, schema: Schema, by_field: dict[str | None, Columns], wanted: list[_NewColumn], first_id: int = 0
    ) -> Layout:
        columns = [column for group in by_field.values() for column in group.values()]
        sizes = self._plan([column.size for column in columns], [new.spec for new in wanted])
        for number, (new, size) in enumerate(zip(wanted, sizes, strict=True), first_id):
            cut, how = size.grid, new.compression
            found = new.found or ColumnRecord(
                number, new.dtype, cut.row_shape, cut.chunk_shape, cut.shard_rows, how, codec.usual(how)
            )
            files = ColumnFiles(self._folder, self._part, new.directories, label(new.path, new.role))
            columns.append(ColumnWriter(found, size, files, self._folder, self._pool))
            by_field[new.path][new.role] = columns[-1]
        self.latest = columns
        return Layout(schema, by_field, columns)

    def _plan(self, existing: list[sizing.Size], specs: list[sizing.ColumnSpec]) -> list[sizing.Size]:
        if not specs:
            return []
        budget = self._pool.budget
        sizes = sizing.plan(specs, existing, budget - self._staging_nbytes, self._threads)
        need = sizing.least_nbytes(existing + sizes, self._pool.workers.count) + self._staging_nbytes
        if need > budget:
            fixed = [
                sizing.ColumnSpec(size.grid.dtype, size.grid.row_shape, grid=size.grid) for size in existing
            ]
            least = sizing.least_budget(fixed + specs, need, self._threads)
            raise ValueError(
                f"budget_gb={budget / 1e9:g} is too small for these fields, which take "
                f"{len(existing + sizes):,} columns: they need at least budget_gb={least / 1e9:g}. "
                "Raise it, or store fewer fields."
            )
        if any(size.grid.shard_chunks > grid.MAX_SHARD_CHUNKS for size in sizes):
            raise ValueError(
                f"a row would take more than {grid.MAX_SHARD_CHUNKS:,} chunks. "
                "Raise budget_gb, or give larger Field(chunks=)."
            )
        overhead = sizing.overhead_nbytes(existing + sizes, self._pool.workers.count)
        self._pool.reserve(overhead + self._staging_nbytes)
        return sizes


def _chunk_shape(leaf: Leaf, role: Role, dtype: str, row_shape: Shape) -> Shape | None:
    """The chunk shape that the caller asked for. Ragged values are flat, so for them only its size counts."""
    if leaf.chunk_shape is None:
        return None
    size = leaf.chunk_shape[0]
    for at, extent in enumerate(leaf.chunk_shape[1:]):
        size *= min(extent, max(row_shape[at], 1)) if role == Role.DENSE else extent
    if size * dtypes.stored(dtype).itemsize > grid.MAX_CHUNK_NBYTES:
        raise SchemaError(
            f"field {leaf.path!r}: expected chunks of at most {grid.MAX_CHUNK_NBYTES:,} bytes, got "
            f"chunks={leaf.chunk_shape}, which is {size:,} elements of {dtype}. Choose a smaller shape."
        )
    return leaf.chunk_shape if role == Role.DENSE else (size,)
