"""What the sources of stored fields share: a field, the order of its rows in a view, and its dtypes."""

import functools
from collections.abc import Hashable

import numpy as np

from spillcache._base import dtypes
from spillcache._base.order import Order
from spillcache._lazy.graph.alignment import Origin
from spillcache._lazy.graph.facts import Facts
from spillcache._lazy.graph.locality import Locality
from spillcache._lazy.graph.source import Source
from spillcache._lazy.stored import Widening
from spillcache._store.format.record import Scope
from spillcache._store.read.fields import FieldReader
from spillcache._store.read.snapshot import Subset

_OBJECT_NBYTES = 128  # of the array or string that holds a ragged row


class FieldSource(Source):
    def __init__(self, subset: Subset, path: str, as_written: bool) -> None:
        """`as_written` is for all stored rows, repeats included, in place of the view's order."""
        self.subset = subset
        self.field = field = subset.fields[path]
        self.budget = field.context.budget
        self._as_written = as_written
        self.order = Order(range(field.rows)) if self._as_written else subset.order_of(path)
        self.shape = (len(self.order.rows), *(field.row_shape or ()))
        shared = None if self._as_written else functools.partial(locality_of, subset)
        self.localities = [Locality(self.order, field.row_nbytes, field.chunk_rows, field.rows, shared)]
        if self.order.index is not None:
            self.origin = Origin(subset.snapshot.root, self.order.index)

    def facts(self) -> Facts:
        field, rows = self.field, self.shape[0]
        per = {Scope.BATCH: "per batch", Scope.OWN: "not per sample"}.get(field.type.scope, "")
        return Facts(
            field.path,
            field.dtype_name,
            super().facts().shape,
            round(rows * field.row_nbytes),
            sum(reader.column.disk_nbytes for reader in field.columns),
            all(reader.on_disk for reader in field.columns) and rows >= 0.9 * field.rows,
            tuple(filter(None, [per, "optional" * field.type.optional])),
        )

    @property
    def identity(self) -> Hashable:
        return id(self.subset), self.field.path, self._as_written


class NumberSource(FieldSource, Widening):
    """A field of numbers, dense or ragged."""

    def __init__(self, subset: Subset, path: str, as_written: bool, widen: bool) -> None:
        """With `widen` it gives the field's read type, and otherwise its stored type."""
        super().__init__(subset, path, as_written)
        kind, stored = self.field.type, self.field.dtype_name
        self.row_dtype = dtypes.in_numpy(kind.read_as if widen else stored)
        self._widens = widen and kind.read_as != stored and not kind.packed_topk
        # What the store is asked for.
        self.decoded = self.row_dtype if self._widens else self.field.stored_dtype

    def facts(self) -> Facts:
        facts, read = super().facts(), self.field.type.read_as
        return facts if read == facts.dtype else facts._replace(notes=(*facts.notes, f"reads as {read}"))

    @property
    def identity(self) -> Hashable:
        return super().identity, self._widens

    @property
    def stored(self) -> Source:
        return self._narrow if self._widens else self

    @property
    def stored_dtype(self) -> np.dtype:
        return dtypes.in_numpy(self.field.dtype_name)

    @functools.cached_property
    def _narrow(self) -> Source:
        return type(self)(self.subset, self.field.path, self._as_written, False)


def locality_of(subset: Subset) -> Locality:
    """The locality of all per-sample fields as one, which weigh as they read and lie as the heaviest."""
    fields = list(subset.per_sample.values())
    if not fields:
        return Locality(subset.order)
    nbytes = sum(
        field.row_nbytes * _widening(field) + _OBJECT_NBYTES * (field.row_shape is None) for field in fields
    )
    heaviest = max(fields, key=lambda field: field.row_nbytes)
    return Locality(subset.order_of(heaviest.path), nbytes, heaviest.chunk_rows, heaviest.rows)


def _widening(field: FieldReader) -> float:
    """Narrow numbers count as float32, which is what they are mostly computed in."""
    if field.dtype_name in dtypes.TEXT:
        return 1
    return max(4, dtypes.stored(field.type.read_as).itemsize) / field.stored_dtype.itemsize
