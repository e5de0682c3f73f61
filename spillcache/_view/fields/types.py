"""The type that a lazy array has as a field."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from spillcache._base import dtypes, text
from spillcache._base.errors import UnsuitableError
from spillcache._base.selections import Box, everything
from spillcache._lazy import operations, stored
from spillcache._lazy.graph.source import Request, Source, walk
from spillcache._lazy.nodes.constants import Constant
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.source import Ragged
from spillcache._store.format.record import FieldType, Scope
from spillcache._store.format.tree import Keys
from spillcache._view.fields.stored import FieldSource
from spillcache._view.fields.table import Given


def as_field(keys: Keys, source: Source, trial_rows: int = 256) -> Given:
    """The source as it would read once stored, and its type. An unchanged field keeps both its dtypes.

    Computed text is judged by its first `trial_rows`, until it is stored.
    """
    dtype = source.row_dtype
    if dtypes.is_text(dtype):
        return _as_text(keys, source, trial_rows)
    if dtype.name not in dtypes.NUMBERS:
        raise UnsuitableError("numbers or strings", f"dtype {dtype}", "Convert it with astype or map")
    native = source if dtype.isnative else operations.converted(source, dtype.newbyteorder("="))
    source = stored.as_read(native)
    name, read = stored.stored_dtype(source).name, source.row_dtype.name
    shape = None if isinstance(source, Ragged) else source.shape[1:]
    kind = FieldType(keys, Scope.SAMPLE, name, source.row_ndim, shape, source.optional)
    packed = source.field.type.packed_topk if isinstance(source, FieldSource) else 0
    read_dtype = read if packed or read != dtypes.safe(name) else None
    return Given(source, dataclasses.replace(kind, read_dtype=read_dtype, packed_topk=packed))


def widest(kind: FieldType) -> FieldType:
    """The type of a field that stores these values as they are read."""
    if kind.dtype is None:
        return kind
    return dataclasses.replace(kind, dtype=kind.read_as, read_dtype=None, packed_topk=0)


def known_kinds(source: Source) -> set[str] | None:
    """The kinds of row that a source of text may have, or `None` if only computing them all can tell."""
    kinds: set[str] = set()
    for each in (each for each in walk([source]) if dtypes.is_text(each.dtype)):
        if isinstance(each, FieldSource):
            kinds |= {each.field.dtype_name, *[text.MISSING] * each.field.type.optional}
        elif isinstance(each, Constant) and len(each.shape) == 1:
            kinds.update(map(text.kind_of, each.compute(everything(each.shape), [])))
        elif not stored.moved_inputs(each):
            return None
    return kinds


class EachRow(Source):
    """The object that a function makes of each row of text, which it is given as Python's own."""

    dtype = np.dtype(object)

    def __init__(self, source: Source, function: Callable[[object], object] | None) -> None:
        self.shape, self._function = source.shape[:1], function
        self._derive([source], [source] if source.row_axis == 0 else [])

    def needs(self, box: Box) -> Sequence[Request]:
        return [self.inputs[0].whole_rows(box[0])]

    def compute(self, box: Box, inputs: list[np.ndarray]) -> np.ndarray:
        rows = inputs[0].tolist()
        return np.fromiter(map(self._function, rows) if self._function else rows, object, len(rows))


def _as_text(keys: Keys, source: Source, trial_rows: int) -> Given:
    if source.ndim > 2:
        raise UnsuitableError("a string, or a row of them, for each sample", f"shape {source.full_shape}")
    if source.ndim > 1 or source.dtype != object:
        source = EachRow(source, None)
    if (kinds := known_kinds(source)) is None:
        kinds = set(map(text.kind_of, tiling.load(source, (range(min(source.shape[0], trial_rows)),))))
        kinds.update(text.MISSING for each in walk([source]) if _is_optional_text(each))
    dtype, optional = text.type_of(kinds)
    return Given(source, FieldType(keys, Scope.SAMPLE, dtype, 1, None, optional))


def _is_optional_text(source: Source) -> bool:
    return isinstance(source, FieldSource) and source.is_text and source.field.type.optional
