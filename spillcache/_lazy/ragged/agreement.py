"""Checking that the rows of several sources have the same shapes, before anything is computed."""

from collections.abc import Iterable, Sequence

import numpy as np

from spillcache._base import checks
from spillcache._base.selections import PAGE_ROWS, Shape, as_array
from spillcache._lazy.graph.source import Source
from spillcache._lazy.ragged.rows import as_ragged
from spillcache._lazy.ragged.source import Ragged


def same_shapes(a: Source, b: Source) -> bool:
    """Whether every row has one shape in both, or is missing from both."""
    if (a.ndim, a.shape[0]) != (b.ndim, b.shape[0]):
        return False
    if not isinstance(a, Ragged) and not isinstance(b, Ragged):
        return a.shape == b.shape
    other = as_ragged(b)
    return all(
        np.array_equal(shapes, other.layout(rows).shapes) for rows, shapes in as_ragged(a).shape_pages()
    )


def require_same_rows(
    sources: Sequence[Ragged],
    axes: Iterable[int],
    what: str,
    constants: Sequence[Shape] = (),
    broadcast: bool = False,
) -> None:
    """Raise for the first sample whose rows differ along these axes of a row. A missing row suits any.

    `constants` are the shapes of rows that are the same for every sample. With `broadcast`, an axis whose
    length is always 1 suits any. One that merely happens to be 1 does not: that would hide a mistake.
    """
    if len(counts := {source.shape[0] for source in sources}) > 1:
        raise ValueError(f"{what} needs as many samples in every array, got {checks.listed(sorted(counts))}")
    distinct = list({source.identity: source for source in sources}.values())
    declared = [*(source.row_shape for source in distinct), *constants]
    compared = {
        axis: numbers
        for axis in axes
        if len(numbers := [at for at, s in enumerate(declared) if not (broadcast and s[axis] == 1)]) > 1
        and (declared[numbers[0]][axis] is None or len({declared[at][axis] for at in numbers}) > 1)
    }
    first: tuple[int, list[Shape]] | None = None
    for rows in distinct[0].locality.visit(range(counts.pop()), PAGE_ROWS) if compared else ():
        shapes = [source.regular(source.layout(rows).shapes) for source in distinct]
        shapes += [np.broadcast_to(shape, (len(rows), len(shape))) for shape in constants]
        differs = np.zeros(len(rows), bool)
        for axis, numbers in compared.items():
            differs |= np.ptp([shapes[at][:, axis] for at in numbers], axis=0) > 0
        differs &= np.all([each[:, 0] >= 0 for each in shapes], axis=0)
        if len(found := as_array(rows)[differs]) and (first is None or found.min() < first[0]):
            at = np.flatnonzero(differs)[found.argmin()]
            first = int(found.min()), [tuple(each[at].tolist()) for each in shapes]
    if first:
        raise ValueError(
            f"{what} needs rows that match, and those of sample {first[0]:,} have shapes "
            f"{' and '.join(map(str, first[1]))}. Trim one with lazy[...], or use map_rows."
        )
