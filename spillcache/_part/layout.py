"""The columns that a part is being written to, and how they grow with its schema."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spillcache._base.errors import SchemaError
from spillcache._base.selections import Shape
from spillcache._columns import sizing
from spillcache._columns.column import Column
from spillcache._columns.files import ColumnFiles, PartId, label
from spillcache._columns.spiller import Spiller
from spillcache._format import codec, dtypes, grid, names
from spillcache._format.record import BATCHES, DENSE, INDEX, VALUES, ColumnRecord, Commit, FieldRecord
from spillcache._format.record import column_directories as directories_of
from spillcache._part import encoding
from spillcache._part.encoding import Columns
from spillcache._part.schema import Batch, Leaf, Schema
from spillcache._storage.local import Folder


@dataclass(frozen=True)
class Layout:
    schema: Schema
    by_field: dict[str | None, Columns]  # None: the part's own
    columns: list[Column]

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
        own = found[None]
        return dataclasses.replace(
            base, tree=self.schema.tree, fields=fields, batches=own.get(BATCHES), index=own.get(INDEX)
        )


class _Order(NamedTuple):
    """A column to make."""

    path: str | None
    role: str
    directories: Sequence[str]
    dtype: str
    wish: sizing.Wish
    compression: str
    found: ColumnRecord | None = None


class Builder:
    """Makes layouts that fit the budget."""

    def __init__(
        self, folder: Folder, start: Commit, spiller: Spiller, compression: str, threads: int
    ) -> None:
        self._staging_nbytes = 0
        self._folder = folder
        self._start = start
        self._spiller = spiller
        self._compression = compression
        self._threads = threads

    def resumed(self) -> Layout:
        schema = Schema.of(self._start)
        orders = []
        for path, role, _, directories, found in self._start.places():
            wish = sizing.Wish(dtypes.stored(found.dtype), found.row_shape, grid=found.grid())
            orders.append(_Order(path, role, directories, found.dtype, wish, found.compression, found))
        layout = self._build(schema, {path: {} for path in (None, *schema.fields)}, orders)
        for path, columns in layout.by_field.items():
            for role, column in columns.items():
                if path is None or role in encoding.columns_needed(schema.fields[path]):
                    column.resume()
        return layout

    def extended(self, old: Layout, batch: Batch) -> Layout:
        """A layout for the schema that `batch` brings. `old` stays as it is, to roll back to."""
        schema, prefix = batch.after.schema, self._start.prefix
        by_field = {path: dict(old.by_field.get(path, {})) for path in (None, *schema.fields)}
        orders = [
            self._order(None, role, directories_of(prefix, role), "int64", ())
            for role in ((BATCHES, INDEX) if schema.indexed else (BATCHES,))
            if role not in by_field[None]
        ]
        leaves = {leaf.path: leaf for leaf in batch.leaves}
        homes = names.field_directories(kind.keys for kind in schema.fields.values())
        for number, ((path, kind), home) in enumerate(zip(schema.fields.items(), homes, strict=True)):
            columns, leaf = by_field[path], leaves.get(path) or Leaf(path, kind, 0)
            if (
                path in old.schema.empty
                and DENSE in columns
                and columns[DENSE].grid.row_shape != kind.row_shape
            ):
                del columns[DENSE]  # batches of no rows had given it a shape
            orders += [
                self._order(leaf, role, directories_of(prefix, role, home, number), dtype, row_shape)
                for role, (dtype, row_shape) in encoding.columns_needed(kind).items()
                if role not in columns
            ]
        first_id = max((column.id + 1 for column in old.columns), default=0)
        return self._build(schema, by_field, orders, first_id)

    def spare_nbytes(self, layout: Layout) -> int:
        """How much of the budget these columns can do without."""
        sizes = [column.size for column in layout.columns]
        return self._spiller.budget - sizing.least_nbytes(sizes, self._spiller.workers.count)

    def set_aside(self, nbytes: int) -> None:
        self._spiller.reserve(self._spiller.reserved_nbytes - self._staging_nbytes + nbytes)
        self._staging_nbytes = nbytes

    def _order(
        self, leaf: Leaf | None, role: str, directories: Sequence[str], dtype: str, row_shape: Shape
    ) -> _Order:
        wish = sizing.Wish(dtypes.stored(dtype), row_shape, chunk_nbytes=sizing.BOOKKEEPING_CHUNK_NBYTES)
        if leaf and role in (DENSE, VALUES):
            wish = sizing.Wish(wish.dtype, row_shape, _chunk_shape(leaf, role, dtype, row_shape))
        compression = (leaf.compression if leaf else None) or self._compression
        return _Order(leaf.path if leaf else None, role, directories, dtype, wish, compression)

    def _build(
        self, schema: Schema, by_field: dict[str | None, Columns], orders: list[_Order], first_id: int = 0
    ) -> Layout:
        columns = [column for group in by_field.values() for column in group.values()]
        sizes = self._plan([column.size for column in columns], [order.wish for order in orders])
        part = PartId(self._start.id, self._start.rank, self._start.epoch)
        for number, (order, size) in enumerate(zip(orders, sizes, strict=True), first_id):
            cut, how = size.grid, order.compression
            found = order.found or ColumnRecord(
                number, order.dtype, cut.row_shape, cut.chunk_shape, cut.shard_rows, how, codec.usual(how)
            )
            files = ColumnFiles(self._folder, part, order.directories, label(order.path, order.role))
            columns.append(Column(found, size, files, self._folder, self._spiller))
            by_field[order.path][order.role] = columns[-1]
        return Layout(schema, by_field, columns)

    def _plan(self, existing: list[sizing.Size], wishes: list[sizing.Wish]) -> list[sizing.Size]:
        if not wishes:
            return []
        budget = self._spiller.budget
        sizes = sizing.plan(wishes, existing, budget - self._staging_nbytes, self._threads)
        need = sizing.least_nbytes(existing + sizes, self._spiller.workers.count) + self._staging_nbytes
        if need > budget:
            fixed = [sizing.Wish(size.grid.dtype, size.grid.row_shape, grid=size.grid) for size in existing]
            least = sizing.least_budget(fixed + wishes, need, self._threads)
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
        overhead = sizing.overhead_nbytes(existing + sizes, self._spiller.workers.count)
        self._spiller.reserve(overhead + self._staging_nbytes)
        return sizes


def _chunk_shape(leaf: Leaf, role: str, dtype: str, row_shape: Shape) -> Shape | None:
    """The chunk shape that the caller asked for. Ragged values are flat, so for them only its size counts."""
    if leaf.chunk_shape is None:
        return None
    size = leaf.chunk_shape[0]
    for at, extent in enumerate(leaf.chunk_shape[1:]):
        size *= min(extent, max(row_shape[at], 1)) if role == DENSE else extent
    if size * dtypes.stored(dtype).itemsize > grid.MAX_CHUNK_NBYTES:
        raise SchemaError(
            f"field {leaf.path!r}: expected chunks of at most {grid.MAX_CHUNK_NBYTES:,} bytes, got "
            f"chunks={leaf.chunk_shape}, which is {size:,} elements of {dtype}. Choose a smaller shape."
        )
    return leaf.chunk_shape if role == DENSE else (size,)
