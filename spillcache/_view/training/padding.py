"""One field's rows as one array: what they are padded with, and the mask that tells them from the padding."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from spillcache._base import dtypes, globs, machine
from spillcache._base.tensors import as_numpy, is_array
from spillcache._lazy.graph.source import Source, walk
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.objects import FromObjects, shapes_of
from spillcache._lazy.ragged.source import Ragged

_IGNORED_LABEL = -100  # as torch's losses have it
_TRIAL_ROWS = 64

Column = Sequence[Any] | np.ndarray  # a batch's rows of one field


class Form(NamedTuple):
    """What a field's rows have in common."""

    dtype: np.dtype  # `object` for what is left as a list, such as strings
    ndim: int
    mask_ndim: int  # how many of a row's axes its mask covers
    padded: bool


def form_of(source: Source) -> Form:
    dtype, ndim = source.row_dtype, source.row_ndim
    if not isinstance(source, Ragged) or dtype.kind == "O":
        return Form(dtype, ndim, min(ndim, 1), False)
    if ndim < 2:
        return Form(dtype, ndim, ndim, True)
    if any(isinstance(each, FromObjects) for each in walk([source])):  # whose shapes cost as much as its rows
        (trial,) = tiling.load_rows([source], range(min(source.shape[0], _TRIAL_ROWS)))
        return Form(dtype, ndim, max(1, _varying_ndim(shapes_of(trial, ndim))), True)
    varying = [axis for axis, length in enumerate(source.row_shape) if length is None]
    return Form(dtype, ndim, 1 + max(varying, default=0), True)


def fit(path: str, values: Column, known: Form | None) -> tuple[Form, np.ndarray]:
    """The form of some samples' values, which the caller may have changed or added, and their column."""
    rows = np.fromiter(map(_as_row, values), object, len(values))
    present = [row for row in rows if row is not None]
    if not present and known:
        return known, rows
    if (known and known.dtype.kind == "O") or not all(isinstance(row, np.ndarray) for row in present):
        return Form(np.dtype(object), 0, 0, False), np.fromiter(values, object, len(values))
    telling = [row for row in present if row.size] or present
    if len(counts := {row.ndim for row in telling}) > 1:
        raise ValueError(f"field {path!r}: expected rows with one number of axes, got {sorted(counts)}")
    dtype, ndim = np.result_type(*{row.dtype for row in telling}), counts.pop()
    if known and dtype.name == dtypes.safe(known.dtype.name):  # NumPy was given the wider type
        dtype = known.dtype
    known = known if known and known.ndim == ndim else Form(dtype, ndim, min(ndim, 1), False)
    if known.padded or len(present) < len(rows) or len({row.shape for row in present}) > 1:
        return Form(dtype, ndim, max(known.mask_ndim, _varying_ndim(shapes_of(rows, ndim))), True), rows
    return known._replace(dtype=dtype), np.stack(present).astype(dtype, copy=False)


def fill(path: str, form: Form, pad: Mapping[str, complex]) -> np.ndarray:
    """What a field is padded with: the value for its path, for the first matching pattern, or a default."""
    is_label = form.dtype.kind == "i" and path.rpartition("/")[2] in ("label", "labels")
    matching = (value for pattern, value in pad.items() if globs.selects(pattern, path))
    value = pad[path] if path in pad else next(matching, _IGNORED_LABEL if is_label else 0)
    if not value:  # which float8_e8m0fnu lacks: its nearest has no bit set either
        return np.zeros((), form.dtype)
    given = np.asarray(value)
    if given.dtype.kind not in "Oc" or form.dtype.kind == "c":
        with np.errstate(all="ignore"):
            held = given.astype(form.dtype)
        rounded = all(test(held) == test(given) for test in (np.isinf, np.isnan))
        if held.item() == value if form.dtype.kind in "biu" else rounded:
            return held
    raise ValueError(
        f"field {path!r} is {form.dtype.name}, which cannot hold its padding, {value!r}. Pad with another "
        "value, or convert the field with assign and astype."
    )


def padded(path: str, rows: np.ndarray, shapes: np.ndarray, form: Form, value: np.ndarray) -> np.ndarray:
    """The rows, which have these `shapes`, as one array."""
    shape = (len(rows), *shapes.max(axis=0, initial=0).tolist()[: form.ndim])
    machine.require_memory(math.prod(shape) * form.dtype.itemsize, f"padding a batch of {path!r}")
    out = np.full(shape, value) if any(value.tobytes()) else np.zeros(shape, form.dtype)
    for target, row in zip(out if form.ndim else out[:, None], rows, strict=True):
        if row is None or not row.size:
            continue
        if row.shape[1:] == shape[2:]:
            target[: row.size if row.ndim < 2 else len(row)] = row
        else:
            target[tuple(map(slice, row.shape))] = row
    return out


def mask(path: str, shapes: np.ndarray, form: Form) -> np.ndarray:
    """True where padded rows of these `shapes` have their own values."""
    if form.ndim > form.mask_ndim and (ndim := _varying_ndim(shapes)) > form.mask_ndim:
        raise ValueError(
            f"field {path!r}: its mask covers {form.mask_ndim} of a row's axes, as its first rows need, but "
            f"these rows differ along axis {ndim - 1}. Store the field, with add_fields or save."
        )
    found: np.ndarray = shapes[:, 0] >= 0
    for axis, lengths in enumerate(shapes.T[: form.mask_ndim]):
        found = found[..., None] & (
            np.arange(lengths.max(initial=0)) < lengths.reshape(-1, *[1] * (axis + 1))
        )
    return found


def _as_row(value: object) -> object:
    """Numbers as an ndarray. Anything else is not one."""
    if not isinstance(value, np.ndarray | np.generic | int | float | complex | list | tuple) and not is_array(
        value
    ):
        return value
    try:
        row = as_numpy(value)
    except ValueError:  # a list of lists that differ in length
        return value
    return [value] if row.dtype.kind in "OSUTMm" else row


def _varying_ndim(shapes: np.ndarray) -> int:
    """How many of the rows' axes there are up to the last that varies. A row with no tokens has no say."""
    telling = shapes[shapes[:, 0] > 0]
    return int(np.flatnonzero((telling != telling[:1]).any(axis=0)).max(initial=-1)) + 1
