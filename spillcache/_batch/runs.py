"""What the `mask` or `lengths` of `Rows` picks from an array. Both are on the host by now."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from spillcache._base.errors import UnsuitableError
from spillcache._base.selections import Shape, cuts, edges_of, tiles
from spillcache._batch import arrays
from spillcache._batch.arrays import AnyArray

# From this many elements in the average run, a copy for each run beats gathering them all first.
_LONG_RUN, _LONG_RUN_ON_GPU = 1 << 11, 1 << 18
_FEW_RUNS = 4


def masked(array: AnyArray, mask: np.ndarray, batch_dim: int) -> tuple[AnyArray, np.ndarray]:
    """The array and its mask, checked, with the samples first."""
    if mask.ndim != 2 or tuple(array.shape[:2]) != mask.shape:
        got = f"a mask of shape {mask.shape} for data of shape {tuple(array.shape)}"
        raise UnsuitableError("a mask with the shape of the data's first two axes", got, "Correct the mask")
    blocks = (mask[key] for key in tiles(mask.shape, arrays.PIECE_SIZE))
    if mask.dtype != bool and not all(((block == 0) | (block == 1)).all() for block in blocks):
        raise UnsuitableError("a mask of booleans, or of 0 and 1", "other values", "Compare it: mask == 1")
    if batch_dim:
        return arrays.batch_first(array, batch_dim), arrays.batch_first(mask, batch_dim)
    return array, mask


def kept(array: AnyArray, mask: np.ndarray) -> Iterator[AnyArray]:
    """`array[mask]`, cut along its first axis into views of long runs, or gathered copies of short ones."""
    if arrays.is_lazy_block(array):
        yield array.reshape(mask.size, *array.shape[2:]).lazy[mask.ravel() != 0]
        return
    width, most = max(1, math.prod(array.shape[2:])), arrays.piece_size(array)
    long_run = _LONG_RUN_ON_GPU if arrays.on_gpu(array) else _LONG_RUN
    for key in tiles(mask.shape, arrays.PIECE_SIZE):
        block, wanted = array[key], mask[key].astype(bool, copy=False)
        framed = np.zeros((len(wanted), wanted.shape[1] + 2), bool)
        framed[:, 1:-1] = wanted
        rows, edges = (framed[:, 1:] != framed[:, :-1]).nonzero()  # where each run starts, and stops
        num_runs, size = len(rows) // 2, int(np.count_nonzero(wanted)) * width
        if num_runs <= _FEW_RUNS or width >= most or size >= long_run * num_runs:
            found = zip(rows[::2].tolist(), edges[::2].tolist(), edges[1::2].tolist(), strict=True)
            yield from (block[row, start:stop] for row, start, stop in found)
        else:
            yield from arrays.gathered(block, np.array(wanted.nonzero()), most // width)


def check_lengths(lengths: np.ndarray, shape: Shape) -> None:
    """Check that they cut data of this shape into runs. A lone number is the length of every run."""
    if lengths.ndim > 1 or (lengths.size and (lengths.dtype.kind not in "iu" or lengths.min() < 0)):
        got = f"{lengths.dtype} of shape {lengths.shape}, or a negative one"
        expected = "lengths to be one non-negative integer for each sample, or one integer for all"
        raise UnsuitableError(expected, got, "Correct them")
    if not lengths.ndim:
        if not lengths or shape[0] % int(lengths):
            expected = f"a positive lengths= that divides the data's {shape[0]} rows"
            raise UnsuitableError(expected, f"lengths={lengths}", "Correct it")
    elif (total := lengths.sum(dtype=np.float64)) != shape[0]:
        fix = "Correct them"
        if len(shape) > 1 and len(lengths) == shape[0]:
            fix = (
                "lengths= cuts flat data. For a padded batch pass mask=, as in "
                f"Rows(x, mask=torch.arange({shape[1]}) < torch.as_tensor(lengths)[:, None])"
            )
        raise UnsuitableError(
            f"lengths that add up to the data's {shape[0]} rows", f"a sum of {total:.0f}", fix
        )


def grouped(array: AnyArray, length: int) -> AnyArray:
    """Each `length` rows as one. Splitting an axis never copies."""
    return array.reshape(len(array) // length, length, *array.shape[1:])


def split(array: AnyArray, lengths: np.ndarray) -> Iterator[AnyArray]:
    edges = edges_of(lengths).tolist() if lengths.ndim else range(0, len(array) + 1, int(lengths))
    return (array[start:stop] for start, stop in itertools.pairwise(edges))


def shapes(lengths: np.ndarray, rest: Shape) -> Iterator[np.ndarray]:
    for page in cuts(lengths):
        found = np.empty((len(page), 1 + len(rest)), np.int64)
        found[:, 0], found[:, 1:] = page, rest
        yield found
