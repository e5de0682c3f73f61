"""One field's rows as one array: what they are padded with, and the mask that tells them from the padding."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from spillcache._base import dtypes, globs, machine
from spillcache._base.tensors import as_numpy, is_array
from spillcache._lazy.graph.source import Source, walk
from spillcache._lazy.passes import tiling
from spillcache._lazy.ragged.objects import FromObjects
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
        return Form(dtype, ndim, max(1, _varying_ndim(trial)), True)
    return Form(
        dtype, ndim, max(at for at, n in enumerate(source.row_shape, 1) if n is None or at == 1), True
    )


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
        return Form(dtype, ndim, max(known.mask_ndim, _varying_ndim(rows)), True), rows
    return known._replace(dtype=dtype), np.stack(present).astype(dtype, copy=False)


def fill(path: str, form: Form, pad: Mapping[str, complex]) -> np.ndarray:
    """What a field is padded with: the value for its path, for the first matching pattern, or a default."""
    is_label = form.dtype.kind == "i" and path.rpartition("/")[2] in ("label", "labels")
    matching = (value for pattern, value in pad.items() if globs.selects(pattern, path))
    value = pad[path] if path in pad else next(matching, _IGNORED_LABEL if is_label else 0)
    given = np.asarray(value)
    if given.dtype.kind not in "Oc" or form.dtype.kind == "c":
        with np.errstate(all="ignore"):
            held = given.astype(form.dtype)
        if held.item() == value if form.dtype.kind in "biu" else np.isfinite(held) == np.isfinite(given):
            return held
    raise ValueError(
        f"field {path!r} is {form.dtype.name}, which cannot hold its padding, {value!r}. Pad with another "
        "value, or convert the field with assign and astype."
    )


def padded(path: str, rows: np.ndarray, form: Form, value: np.ndarray) -> np.ndarray:
    """The rows as one array. Each is taken out of `rows` as it is copied."""
    shape = _shape(rows, form.ndim)
    machine.require_memory(math.prod(shape) * form.dtype.itemsize, f"padding a batch of {path!r}")
    out = np.zeros(shape, form.dtype)
    plain = not any(value.tobytes())
    for at in range(len(rows)):
        row, rows[at] = rows[at], None
        if not plain:
            out[at] = value
        if row is not None and row.size:
            out[_corner(at, row.shape)] = row
    return out


def mask(path: str, rows: np.ndarray, form: Form) -> np.ndarray:
    """True where the padded rows have their own values."""
    if not form.padded:
        return np.ones(rows.shape[: 1 + form.mask_ndim], bool)
    if form.ndim > form.mask_ndim and (ndim := _varying_ndim(rows)) > form.mask_ndim:
        raise ValueError(
            f"field {path!r}: its mask covers {form.mask_ndim} of a row's axes, as its first rows need, but "
            f"these rows differ along axis {ndim - 1}. Store the field, with add_fields or save."
        )
    out = np.zeros(_shape(rows, form.mask_ndim), bool)
    for at, row in enumerate(rows):
        if row is not None and row.ndim == form.ndim:
            out[_corner(at, row.shape[: form.mask_ndim])] = True
    return out


def _as_row(value: Any) -> Any:
    """Numbers as an ndarray. Anything else stays as it is."""
    if not is_array(value) and not isinstance(value, int | float | complex | list | tuple):
        return value
    try:
        row = as_numpy(value)
    except ValueError:  # a list of lists that differ in length
        return value
    return row if row.dtype.name in dtypes.NUMBERS else [value]


def _corner(at: int, shape: tuple[int, ...]) -> tuple[int | slice, ...]:
    return at, *(slice(length) for length in shape)


def _shape(rows: np.ndarray, ndim: int) -> tuple[int, ...]:
    shapes = [row.shape[:ndim] for row in rows if row is not None and row.ndim >= ndim]
    return len(rows), *map(max, zip((0,) * ndim, *shapes, strict=True))


def _varying_ndim(rows: np.ndarray) -> int:
    """How many of the rows' axes there are up to the last that varies. A row with no tokens has no say."""
    shapes = {row.shape for row in rows if row is not None and row.ndim and len(row)}
    return max(
        (at for at, lengths in enumerate(zip(*shapes, strict=True), 1) if len(set(lengths)) > 1), default=0
    )
