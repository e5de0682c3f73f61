"""The lazy operations, each for dense and ragged sources alike. Axis 0 is the samples in both."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from spillcache._base import dtypes
from spillcache._base.dtypes import is_narrow
from spillcache._base.selections import Selection, compose, is_all
from spillcache._lazy.graph import alignment, keys
from spillcache._lazy.graph.source import Source
from spillcache._lazy.nodes import expressions, selecting
from spillcache._lazy.nodes.expressions import Elementwise
from spillcache._lazy.nodes.selecting import Concatenated
from spillcache._lazy.nodes.shaping import reshaped, squeezed
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.agreement import require_same_rows
from spillcache._lazy.ragged.rectangular import Joined, Padded
from spillcache._lazy.ragged.rows import ConcatenatedRows, Regrouped, TakenRows, as_ragged
from spillcache._lazy.ragged.rowwise import (
    Emptied,
    RowsConcatenated,
    RowsElementwise,
    RowsFlattened,
    RowsReduced,
    RowsSliced,
)
from spillcache._lazy.ragged.source import Ragged
from spillcache._lazy.reduce.reducers import Dot, Reducer
from spillcache._lazy.reduce.reductions import Reduced, mask_for


def settled(ragged: Ragged) -> Source:
    """A dense source, if no axis varies any more and no row is missing."""
    if None in ragged.row_shape or ragged.optional:
        return ragged
    return Padded(ragged, tuple(length or 0 for length in ragged.row_shape), None, "right")


def elementwise(function: Callable[..., Any], operands: Sequence[object]) -> Source:
    """A function of each element of the operands, which are sources or scalars."""
    ragged = next((operand for operand in operands if isinstance(operand, Ragged)), None)
    if ragged is None:
        return Elementwise(function, operands)
    operands = [_beside(ragged, operand) if isinstance(operand, Source) else operand for operand in operands]
    rows, ndim = [operand for operand in operands if isinstance(operand, Ragged)], ragged.row_ndim
    constants = [(1,) * (ndim - o.ndim) + o.shape for o in operands if isinstance(o, np.ndarray) and o.ndim]
    require_same_rows(rows, range(ndim), "an elementwise operation", constants, broadcast=True)
    alignment.require_paired(rows)
    return RowsElementwise(function, operands)


def _beside(ragged: Ragged, source: Source) -> Ragged | np.ndarray:
    """An operand beside ragged rows. Axes line up from the last, so it has the samples only with all."""
    ndim, wanted = source.ndim, ragged.ndim
    if ndim == wanted and (isinstance(source, Ragged) or source.shape[0] != 1 or ragged.shape[0] == 1):
        return as_ragged(source)
    if ndim > wanted or isinstance(source, Ragged):
        raise ValueError(
            f"operands with {wanted} and {ndim} axes could not be broadcast together, since the samples "
            "of one would meet another axis of the other. Add axes with lazy[..., None]."
        )
    values = tiling.load_all(source)
    return values[0, ...] if ndim == wanted else values


def converted(source: Source, dtype: DTypeLike) -> Source:
    # NumPy knows no dtype of torch's, and bfloat16 by name only once ml_dtypes is imported.
    if not isinstance(dtype, np.dtype) and (name := dtypes.name_of(dtype)) in dtypes.NUMBERS:
        dtype = dtypes.in_numpy(name)
    if isinstance(source, Ragged):
        return elementwise(functools.partial(expressions.as_type, dtype), [source])
    return expressions.cast(source, dtype)


def widened(source: Source) -> Source:
    """The source in a dtype that NumPy computes well in: narrow floats as float32."""
    return converted(source, np.float32) if is_narrow(source.row_dtype) else source


def rows_taken(source: Source, rows: Selection) -> Source:
    if type(source) is TakenRows:
        return TakenRows(source.ragged, compose(source.rows, rows))
    return TakenRows(source, rows) if isinstance(source, Ragged) else selecting.taken(source, rows)


def subscripted(source: Source, key: object) -> Source:
    """`source.lazy[key]`."""
    if not isinstance(source, Ragged):
        return selecting.indexed(source, key)
    rows, inner = keys.of_ragged(key, source.shape[0], source.row_ndim)
    basic = tuple(item for item in inner if item is None or isinstance(item, int | slice))
    if isinstance(rows, int) or len(basic) < len(inner):
        raise IndexError(
            "lazy[...] of a ragged array takes a slice, positions or a mask for the samples, and slices, "
            f"integers and None for the other axes, got {key!r:.100}. Load with r[key], or use map_rows."
        )
    lengths = iter(source.row_shape if inner else ())
    for axis, item in enumerate((item for item in inner if item is not None), 1):
        if (length := next(lengths)) is not None and isinstance(item, int):
            keys.position(item, length, axis)
    if not is_all(rows, source.shape[0]):
        source = rows_taken(source, rows)
    assert isinstance(source, Ragged)
    return source if all(item == slice(None) for item in basic) else settled(RowsSliced(source, basic))


def reduced(source: Source, reducer: Reducer, keepdims: bool, where: Source | None = None) -> list[Source]:
    """The reducer's results, over axes other than the samples."""
    source, outputs = widened(source), range(len(reducer.dtypes))
    if not isinstance(source, Ragged):
        mask = where and mask_for(source, where)
        return [
            squeezed(Reduced(source, reducer, at, mask), () if keepdims else reducer.axes) for at in outputs
        ]
    operands = _masked(source, where)
    varying = {axis for axis, length in enumerate(source.row_shape, 1) if length is None}
    if operands[0].optional and reducer.axes and varying <= set(reducer.axes):
        operands = [Emptied(operand, reducer.axes[0]) for operand in operands]
    return [settled(RowsReduced(operands, reducer, at, keepdims)) for at in outputs]


def over_samples(
    source: Source, axes: Sequence[int], where: Source | None
) -> tuple[Source, tuple[int, ...], Source | None]:
    """For a reduction over `axes`, among them the samples: a dense source, its own axes, and the mask."""
    if not isinstance(source, Ragged):
        return source, tuple(axes), where and mask_for(source, where)
    varying = [axis for axis, length in enumerate(source.row_shape, 1) if length is None]
    if left := [axis for axis in varying if axis not in axes]:
        raise ValueError(
            f"axis {left[0]} differs in length between samples, so it cannot be kept while they are reduced. "
            f"Reduce over axis={(0, *varying)}, or use padded(value)."
        )
    sources = _masked(source, where)
    if varying == [1] or not source.row_ndim:
        axes = [0, *(axis - 1 for axis in axes if axis > 1)]
    else:
        sources, axes = [RowsFlattened(each, sorted(set(axes) - {0})) for each in sources], [0]
    values, *mask = map(joined, sources)
    return values, tuple(axes), next(iter(mask), None)


def broadcast(*sources: Source) -> list[Source]:
    """Each source in the shape of them all. A row that one lacks is missing from all."""
    return [elementwise(functools.partial(_broadcast_block, at), sources) for at in range(len(sources))]


def _broadcast_block(number: int, *blocks: np.ndarray) -> np.ndarray:
    return np.broadcast_to(blocks[number], np.broadcast_shapes(*(block.shape for block in blocks)))


def _masked(source: Ragged, where: Source | None) -> list[Ragged]:
    if where and where.row_dtype.kind != "b":
        raise ValueError(f"where must be booleans, got {where.row_dtype}")
    return list(map(as_ragged, broadcast(source, where))) if where else [source]


def joined(source: Source) -> Source:
    """The rows end to end along their first axis."""
    if isinstance(source, Ragged):
        return source.joined or Joined(source)
    if len(source.shape) < 2:
        return source
    return reshaped(source, (source.shape[0] * source.shape[1], *source.shape[2:]))


def raveled(source: Source) -> Source:
    if isinstance(source, Ragged):
        return joined(RowsFlattened(source, range(1, source.ndim)) if source.row_ndim > 1 else source)
    return reshaped(source, (math.prod(source.shape),))


def all_values(source: Source) -> Source:
    """A dense source of the same values, in whatever shape is quickest to go through."""
    return over_samples(source, range(source.ndim), None)[0]


def has_gaps(source: Source) -> bool:
    """Whether a source of one value for each sample lacks some. Positions in `joined` then skip those."""
    return not source.row_ndim and source.offsets.total < source.shape[0]


def regrouped(like: Source, values: Source) -> Source:
    """Values that line up with `joined(like)`, in its rows."""
    count = like.offsets.total
    if isinstance(values, Ragged) or values.shape[0] != count:
        raise ValueError(
            f"regroup needs {count:,} rows, as many as joined has, and got shape {values.full_shape}"
        )
    alignment.require_aligned([like.origin, values.origin])
    if not isinstance(like, Ragged):
        return reshaped(values, like.shape[:2] + values.shape[1:])
    if values.dtype == object:
        raise TypeError("regroup needs numbers, got strings or other objects")
    return Regrouped(like, values)


def times(source: Source, matrix: np.ndarray) -> Source:
    """`source @ matrix`, for a matrix or a vector."""
    shape, dtype = source.full_shape, source.row_dtype
    if matrix.ndim not in (1, 2) or shape[-1] != len(matrix):
        raise ValueError(
            f"matmul needs a matrix with a row for each position of the last axis, "
            f"got shapes {shape} and {matrix.shape}"
        )
    columns = matrix[:, None] if matrix.ndim == 1 else matrix
    reducer = Dot(len(shape) - 1, expressions.wide_block(columns))
    reducer.dtypes = [(np.empty((0, 0), dtype) @ np.empty((0, 0), matrix.dtype)).dtype]
    return reduced(source, reducer, matrix.ndim == 2)[0]


def concatenated(sources: Sequence[Source], axis: int) -> Source:
    if len(counts := {source.ndim for source in sources}) > 1:
        raise ValueError(f"all the arrays must have the same number of axes, got {sorted(counts)}")
    axis = normalize_axis_index(axis, counts.pop())
    alignment.require_paired(source for source in sources if source.row_axis != axis)
    if not any(isinstance(source, Ragged) for source in sources):
        return Concatenated(sources, axis)
    rows = list(map(as_ragged, sources))
    if not axis:
        return ConcatenatedRows(rows)
    others = [at for at in range(rows[0].row_ndim) if at != axis - 1]
    require_same_rows(rows, others, "joining along another axis")
    return RowsConcatenated(rows, axis)
