"""`Field(topk=)`: a value becomes the largest along its last axis, their indices, and its `logsumexp`.

The work is done where the data lies, a slab at a time, and nothing here waits for a device.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from spillcache._base import dtypes, series
from spillcache._base.errors import UnsuitableError
from spillcache._base.selections import tiles
from spillcache._base.tensors import is_array
from spillcache._batch import arrays, runs
from spillcache._batch.arrays import AnyArray
from spillcache._batch.options import Rows, Rule
from spillcache._store.format.record import FieldType
from spillcache._store.format.topk import PARTS

Parts = tuple[Any, ...]  # one for each of `PARTS`


class _NoScoresError(UnsuitableError):
    """Not the kind of value that `topk` is for, so a glob or a parent passes it by."""


class _Choice(NamedTuple):
    k: int
    index_dtype: np.dtype | None  # once it is settled


def parts(value: object, rule: Rule, values: FieldType | None, indices: FieldType | None) -> Parts | None:
    """The parts of any value that makes one leaf, each in a form that does. `None`: store it as it is.

    `values` and `indices` are the types that the earlier batches gave those parts.
    """
    k, axis, known = rule.field.topk or 0, rule.field.batch_dim, values or indices
    top = _Choice(k, np.dtype(indices.dtype) if indices and indices.dtype else None)
    try:
        if isinstance(value, list | tuple):
            return _of_rows(value, top, shapeless=True)
        if not isinstance(value, Rows):
            array = _scores(value)
            if known and array.ndim == known.row_ndim:  # a batch of one that was squeezed
                return _of_array(array, top)
            if array.ndim < 2:
                raise _NoScoresError("an axis besides the samples'", f"shape {tuple(array.shape)}")
            return _of_array(arrays.batch_first(array, axis), top)
        if value.mask is not None:
            return _of_masked(*runs.masked(_scores(value.items), value.mask, axis), top)
        if value.lengths is not None:
            return _of_runs(arrays.batch_first(_scores(value.items), axis), value.lengths, top)
        return tuple(map(Rows, _of_array(_scores(value.items), top)))
    except _NoScoresError as error:
        if rule.named:
            raise UnsuitableError(
                f"{error.args[0]}, for Field(topk={k})", error.args[1], "Drop that option"
            ) from None
        return None


def _scores(value: object) -> AnyArray:
    if series.is_column(value) and isinstance(value := series.read(value), series.Uneven):
        raise _NoScoresError("an array of floats", "a column with nulls, or with lists of several lengths")
    array = value if arrays.is_lazy(value) else arrays.checked(value)
    name = dtypes.name_of(array.dtype)
    if name not in dtypes.FLOATS:
        raise _NoScoresError("floats", name if is_array(value) else f"{name} from Python values")
    if not array.ndim:
        raise _NoScoresError("an axis", "a single number")
    return array


def _of_rows(rows: Iterable[object], top: _Choice, *, shapeless: bool = False) -> Parts:
    """`shapeless`: a row like `torch.Tensor([])` has no last axis to fall short on, and stays empty."""
    rows = list(rows)
    given = [
        None if row is None or (shapeless and arrays.is_shapeless(row)) else _scores(row) for row in rows
    ]
    if top.index_dtype is None:  # a row with one axis varies along it, so later batches may be far wider
        widths = (row.shape[-1] if row.ndim > 1 else 1 << 32 for row in given if row is not None)
        top = _Choice(top.k, np.min_scalar_type(max(widths, default=1) - 1))
    found = [
        (row,) * len(PARTS) if array is None else _of_array(array, top)
        for row, array in zip(rows, given, strict=True)
    ]
    return tuple([row[at] for row in found] for at in range(len(PARTS)))


def _of_masked(array: AnyArray, mask: np.ndarray, top: _Choice) -> Parts:
    if array.ndim == 2:  # the mask lies along the last axis itself
        return _of_rows(
            (_join([array[0, :0], *runs.kept(x[None], m[None])]) for x, m in zip(array, mask, strict=True)),
            top,
        )
    shape, lengths = (int(np.count_nonzero(mask)), *array.shape[2:-1]), mask.sum(axis=1, dtype=np.int64)
    if arrays.is_lazy(array):
        return _of_runs(next(runs.kept(array, mask)), lengths, top)
    found = _of_blocks(runs.kept(array, mask), array[:0, :0].reshape(0, *array.shape[2:]), top)
    return tuple(Rows(part.reshape(*shape, *part.shape[1:]), lengths=lengths) for part in found)


def _of_runs(array: AnyArray, lengths: np.ndarray, top: _Choice) -> Parts:
    runs.check_lengths(lengths, tuple(array.shape))
    if not lengths.ndim:
        return _of_array(runs.grouped(array, int(lengths)), top)
    if array.ndim == 1:
        return _of_rows(runs.split(array, lengths), top)
    return tuple(Rows(part, lengths=lengths) for part in _of_array(array, top))


def _of_array(array: AnyArray, top: _Choice) -> Parts:
    if arrays.is_lazy(array):
        return _of_lazy(array, top)
    found = _of_blocks([array], array[None][:0], top)
    return tuple(part.reshape((*array.shape[:-1], *part.shape[1:])) for part in found)


def _of_lazy(array: AnyArray, top: _Choice) -> Parts:
    """The parts are lazy too, so each takes a pass."""
    if arrays.is_lazy_block(array):
        index = _index_dtype(array.shape[-1], top)
    else:
        shapes = array.shapes
        widths = shapes[shapes[:, 0] > 0, -1] if array.ndim > 2 else np.maximum(shapes[:, 0], 0)
        _index_dtype(int(widths.min(initial=top.k)), top)
        index = _index_dtype(int(widths.max(initial=top.k)) if array.ndim > 2 else 1 << 32, top)
    values, indices = array.lazy.topk(top.k)
    return values, indices.astype(index), array.logsumexp(-1).astype(np.float32)


def _of_blocks(blocks: Iterable[AnyArray], nothing: AnyArray, top: _Choice) -> Parts:
    """The parts of all the blocks, with one leading axis. `nothing` is a block of no rows."""
    k, width = top.k, nothing.shape[-1]
    index = _index_dtype(width, top)
    step = max(1, 2 * arrays.piece_size(nothing) // width)
    reduce = _top_of_ndarray if isinstance(nothing, np.ndarray) else _top_of_tensor
    found = [
        reduce(block[key].reshape(-1, width), k, index)
        for block in blocks
        for key in tiles(tuple(block.shape[:-1]), step)
    ]
    return tuple(map(_join, zip(*found or [reduce(nothing.reshape(0, width), k, index)], strict=True)))


def _index_dtype(width: int, top: _Choice) -> np.dtype:
    """For a last axis of this length, which must suit `top`."""
    k = top.k
    if k > width:
        raise UnsuitableError(
            f"a last axis of at least {k}, for Field(topk={k})", f"one of {width}", "Lower topk"
        )
    index = np.min_scalar_type(width - 1) if top.index_dtype is None else top.index_dtype
    if width - 1 > np.iinfo(index).max:
        fix = 'If its length varies, give the path of its "indices" a Field(dtype="int32") from batch 0'
        raise UnsuitableError(f"a last axis that {index} can index", f"one of {width}", fix)
    return index


def _top_of_ndarray(slab: np.ndarray, k: int, index: np.dtype) -> Parts:
    wide: np.ndarray = slab.astype(np.float64 if slab.itemsize == 8 else np.float32)
    indices = np.argpartition(wide, -k, axis=1)[:, -k:]
    order = np.argsort(np.take_along_axis(wide, indices, 1), axis=1)[:, ::-1]
    indices = np.take_along_axis(indices, order, 1)
    shift = np.nan_to_num(np.take_along_axis(wide, indices[:, :1], 1), posinf=0, neginf=0)
    with np.errstate(all="ignore"):  # rows of infinities have the answers that torch gives
        wide -= shift
        total = (np.log(np.exp(wide, out=wide).sum(axis=1)) + shift[:, 0]).astype(np.float32)
    return np.take_along_axis(slab, indices, 1), indices.astype(index), total


def _top_of_tensor(slab: AnyArray, k: int, index: np.dtype) -> Parts:
    torch = sys.modules["torch"]
    scores = slab.float() if slab.element_size() == 1 else slab  # float8 has no kernels
    values, indices = scores.topk(k)
    # The largest is known by now, which saves torch.logsumexp's pass to find it, and another to widen.
    shift = values[:, :1].to(torch.promote_types(scores.dtype, torch.float32)).nan_to_num(0, 0, 0)
    total = (scores - shift).exp_().sum(1).log() + shift[:, 0]
    return (
        values.to(slab.dtype),
        indices.to(arrays.signed(index.itemsize)).view(getattr(torch, index.name)),
        total.float(),
    )


def _join(blocks: Sequence[AnyArray]) -> AnyArray:
    first = blocks[0]
    if len(blocks) == 1:
        return first
    if isinstance(first, np.ndarray):
        return np.concatenate(blocks)
    bits = arrays.signed(first.element_size())
    return sys.modules["torch"].cat([block.resolve_neg().view(bits) for block in blocks]).view(first.dtype)
