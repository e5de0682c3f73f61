"""An array in the dtype that it is stored in, which tensors and writers want, and NumPy is not given."""

import operator

import numpy as np

from spillcache._base import dtypes
from spillcache._lazy.graph.source import Source, walk
from spillcache._lazy.nodes.expressions import Elementwise
from spillcache._lazy.nodes.selecting import Concatenated, Repeated, Sliced
from spillcache._lazy.nodes.shaping import Merged, Moved, Split
from spillcache._lazy.ragged import rows, rowwise
from spillcache._lazy.ragged.rectangular import Joined, Padded
from spillcache._lazy.ragged.source import Ragged

_MOVING = (
    *(Sliced, Concatenated, Moved, Merged, Split, Joined, Padded),
    *(rows.Uniform, rows.TakenRows, rows.ConcatenatedRows),
    *(rowwise.RowsSliced, rowwise.RowsFlattened, rowwise.RowsConcatenated, rowwise.Emptied),
)


class Widening(Source):
    """A source that may give its values in a wider dtype than they are stored in."""

    @property
    def stored(self) -> Source:
        """The same values as they are stored, or this source if there is no other way to them."""
        return self.inputs[0]

    @property
    def stored_dtype(self) -> np.dtype:
        return self.stored.row_dtype


class _Widened(Widening, Elementwise):
    pass


class _WidenedRows(Widening, rowwise.RowsElementwise):
    pass


def as_read(source: Source) -> Source:
    """The source as it would read once stored: bfloat16 and float8 as float32."""
    if source.row_dtype.name not in dtypes.AS_BITS:
        return source
    kind = _WidenedRows if isinstance(source, Ragged) else _Widened
    return kind(operator.methodcaller("astype", np.float32), [source])


def moved_inputs(source: Source) -> list[Source]:
    """The inputs whose values `source` only chooses among, or rearranges. None if it computes."""
    if isinstance(source, Repeated):
        return [source.inputs[0]]
    if isinstance(source, rows.Regrouped):
        return [source.inputs[1]]
    return list(source.inputs) if isinstance(source, _MOVING) else []


def as_stored(source: Source) -> Source:
    """A source's values in their stored dtype, if nothing was computed from them. Otherwise `source`."""
    twins: dict[int, Source] = {}
    for each in walk([source]):
        if isinstance(each, Widening):
            if each.stored is not each:
                twins[id(each)] = each.stored
            continue
        own = {id(moved): twins.get(id(moved)) for moved in moved_inputs(each)}
        found = {twin.row_dtype if twin else None for twin in own.values()}
        if len(found) == 1 and (dtype := found.pop()) is not None and _padding_fits(each, dtype):
            kind, arguments = each.__reduce__()
            twins[id(each)] = kind(*(_swapped(argument, own) for argument in arguments))
    return twins.get(id(source), source)


def stored_dtype(source: Source) -> np.dtype:
    return source.stored_dtype if isinstance(source, Widening) else as_stored(source).row_dtype


def for_tensors(source: Source) -> Source:
    """The source that tensors are made from: bfloat16 and float8 as stored, since torch has those."""
    if source.row_dtype != np.float32:
        return source
    return twin if (twin := as_stored(source)).row_dtype.name in dtypes.AS_BITS else source


def _swapped(argument: object, twins: dict[int, Source | None]) -> object:
    if isinstance(argument, list) and argument and isinstance(argument[0], Source):
        return [_swapped(each, twins) for each in argument]
    return twins.get(id(argument)) or argument


def _padding_fits(source: Source, dtype: np.dtype) -> bool:
    if not isinstance(source, Padded) or source.value is None:
        return True
    with np.errstate(all="ignore"):
        return np.array_equal(source.value.astype(dtype).astype(source.dtype), source.value, equal_nan=True)
