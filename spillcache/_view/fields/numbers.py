"""What the sources of dense and ragged numbers share: the dtype that they read a field in."""

import functools
from collections.abc import Hashable

import numpy as np

from spillcache._base import dtypes
from spillcache._lazy.graph.facts import Facts
from spillcache._lazy.graph.source import Source
from spillcache._lazy.stored import Widening
from spillcache._store.read.snapshot import Subset
from spillcache._view.fields.stored import FieldSource


class NumberSource(FieldSource, Widening):
    def __init__(self, subset: Subset, path: str, as_written: bool, widen: bool) -> None:
        """With `widen` it gives the field's read type, and otherwise its stored type."""
        super().__init__(subset, path, as_written)
        kind, stored = self.field.type, self.field.dtype_name
        self.row_dtype = dtypes.in_numpy(kind.read_as if widen else stored)
        self._widens = widen and kind.read_as != stored and not kind.packed_topk
        self.decoded = (
            self.row_dtype if self._widens else self.field.stored_dtype
        )  # what the store is asked for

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
