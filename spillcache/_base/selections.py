"""Pure functions on selections: positions along one axis, as a range or as an array of int64.

A box is one selection for each axis. It picks their outer product, and keeps every axis.
"""

import bisect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

Shape = tuple[int, ...]
Axes = int | tuple[int, ...] | None
Selection = range | np.ndarray
Box = tuple[Selection, ...]
S = TypeVar("S", bound=Selection)
T = TypeVar("T")

PAGE_ROWS = 1 << 15  # how many rows' shapes, offsets or indices are handled at a time


def everything(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def axes_of(axis: Axes, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, ndim)))


def replaced(box: tuple[T, ...], axis: int, *items: T, count: int = 1) -> tuple[T, ...]:
    """A box or a shape, with `items` in place of `count` axes."""
    return (*box[:axis], *items, *box[axis + count :])


def unbroken(selection: Selection) -> bool:
    return isinstance(selection, range) and (selection.step == 1 or len(selection) == 1)


def is_all(selection: Selection, count: int) -> bool:
    """Whether `selection` is every one of `count` positions, in order."""
    return isinstance(selection, range) and selection == range(count)


def hashable(selection: Selection) -> Hashable:
    return selection if isinstance(selection, range) else selection.tobytes()


def as_array(selection: Selection) -> np.ndarray:
    if not isinstance(selection, range):
        return selection
    positions = np.arange(len(selection), dtype=np.int64)  # given huge ends, it would count them in floats
    positions *= selection.step
    positions += selection.start
    return positions


def as_key(selection: Selection) -> slice | np.ndarray:
    return as_slice(selection) if isinstance(selection, range) else selection


def as_slice(positions: range) -> slice:
    if not positions:
        return slice(0)
    return slice(positions.start, positions.stop if positions.stop >= 0 else None, positions.step)


def outer_key(box: Box) -> tuple[slice | np.ndarray, ...]:
    """The NumPy key that picks `box`. NumPy would pair two arrays up, not cross them."""
    if sum(not isinstance(selection, range) for selection in box) > 1:
        return np.ix_(*map(as_array, box))
    return tuple(map(as_key, box))


def compose(outer: Selection, inner: Selection) -> Selection:
    """`outer[inner]`."""
    if not isinstance(outer, range):
        return outer[as_key(inner)]
    if isinstance(inner, range):
        return outer[as_slice(inner)]
    return inner if (outer.start, outer.step) == (0, 1) else outer.start + inner * outer.step


def shifted(selection: Selection, by: int) -> Selection:
    if isinstance(selection, range):
        return range(selection.start + by, selection.stop + by, selection.step)
    return selection + by


def compact(selection: Selection) -> Selection:
    """The same positions as a range if they are evenly spaced: slices copy faster than gathers."""
    if isinstance(selection, range) or not len(selection):
        return selection
    first, last = int(selection[0]), int(selection[-1])
    step = int(selection[1]) - first if len(selection) > 1 else 1
    if (
        step
        and first + step * (len(selection) - 1) == last
        and (selection[1:] - selection[:-1] == step).all()
    ):
        return range(first, last + (1 if step > 0 else -1), step)
    return selection


def ascending(selection: Selection) -> tuple[Selection, Selection]:
    """The positions in ascending order, and the place in `selection` that each came from."""
    places = range(len(selection))
    if isinstance(selection, range):
        return (selection, places) if selection.step > 0 else (selection[::-1], places[::-1])
    if (selection[1:] >= selection[:-1]).all():
        return selection, places
    bits = len(selection).bit_length()
    if int(selection.max()).bit_length() + bits > 63:
        order = np.argsort(selection)
        return selection[order], order
    packed = np.sort(selection << bits | as_array(places))  # several times as fast as argsort
    return packed >> bits, packed & ((1 << bits) - 1)


def sorting(selection: Selection) -> Selection:
    """The places in `selection`, in ascending order of their positions."""
    places = range(len(selection))
    if isinstance(selection, range):
        return places if selection.step > 0 else places[::-1]
    return places if (selection[1:] >= selection[:-1]).all() else np.argsort(selection)


def between(selection: Selection, start: int, stop: int) -> slice:
    """The part of an ascending selection that lies in `[start, stop)`."""
    if isinstance(selection, range):
        first, step = selection.start, selection.step
        return slice(max(0, -((first - start) // step)), max(0, -((first - stop) // step)))
    return slice(*np.searchsorted(selection, (start, stop)).tolist())


def by_cell(selection: Selection, extent: int) -> Iterator[tuple[int, Selection, slice]]:
    """Group an ascending selection by cells of `extent` positions.

    Yields each cell's number, the positions within it, and the part of the selection that they are.
    """
    if isinstance(selection, range):
        done = 0
        while done < len(selection):
            cell, first = divmod(selection[done], extent)
            within = range(first, extent, selection.step)[: len(selection) - done]
            yield cell, within, slice(done, done + len(within))
            done += len(within)
    elif len(selection):
        cells, offsets = np.divmod(selection, extent)
        edges = run_edges(cells)
        # A group is a range if every step inside it is 1.
        gaps = np.concatenate([[0], np.cumsum(np.diff(selection) != 1)])
        solid = (gaps[edges[:-1]] == gaps[edges[1:] - 1]).tolist()
        heads = zip(cells[edges[:-1]].tolist(), offsets[edges[:-1]].tolist(), solid, strict=True)
        for (cell, first, is_range), (a, b) in zip(heads, itertools.pairwise(edges.tolist()), strict=True):
            yield cell, range(first, first + b - a) if is_range else offsets[a:b], slice(a, b)


def by_part(selection: Selection, edges: Sequence[int]) -> Iterator[tuple[int, Selection, Selection]]:
    """For each part between `edges` that is reached: its number, its own positions, and their places."""
    wanted, places = ascending(selection)
    done = 0
    while done < len(wanted):
        number = bisect.bisect_right(edges, wanted[done]) - 1
        first, last = edges[number : number + 2]
        part = between(wanted, first, last)
        yield number, compact(shifted(wanted[part], -first)), places[part]
        done = part.stop


def run_edges(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins, with the length last."""
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [len(values)]])


def edges_of(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    """Where each of consecutive runs begins, with the total last."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=edges[1:])
    return edges


def expand_runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Every position of every run, in order."""
    edges = edges_of(lengths)
    positions: np.ndarray = np.repeat(starts - edges[:-1], lengths) + np.arange(edges[-1])
    return positions


def run_positions(starts: np.ndarray, lengths: np.ndarray) -> Selection:
    """`expand_runs`, but a range if the runs touch."""
    if len(starts) and (starts[1:] == (starts + lengths)[:-1]).all():
        return range(starts[0], starts[-1] + lengths[-1])
    return expand_runs(starts, lengths)


def cuts(selection: S, step: int = PAGE_ROWS) -> Iterator[S]:
    return (cast(S, selection[start : start + step]) for start in range(0, len(selection), step))


def groups(items: Iterable[T], size: int = PAGE_ROWS) -> Iterator[list[T]]:
    """`cuts`, for items that come one at a time."""
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def fitting(edges: np.ndarray, most: float) -> Iterator[range]:
    """Runs of rows that each take at most `most`, or are one row, given `edges_of` the rows' sizes."""
    stop = 0
    while (start := stop) < len(edges) - 1:
        stop = max(start + 1, int(edges.searchsorted(edges[start] + most, "right")) - 1)
        yield range(start, stop)


def fitted(
    selection: Selection, fullness: Callable[[Selection], float], step: int, unit: int = 1
) -> Iterator[Selection]:
    """Pieces that each have a `fullness` of at most 1, or one `unit`. `step` is a first guess."""
    while len(selection):
        piece = selection[: max(unit, step - step % unit)]
        full = fullness(piece)
        if full <= 1 or len(piece) <= unit:
            yield piece
            selection = selection[len(piece) :]
        if not 0.3 <= full <= 1:
            step = int(len(piece) * 0.5 / max(full, 0.125))


def tile_shape(shape: Shape, most: int) -> Shape:
    """The largest box of at most `most` elements that is contiguous in an array of this shape."""
    extents = []
    for length in reversed(shape):
        extents.append(max(1, min(length, most)))
        most //= max(length, 1)
    return tuple(reversed(extents))


def tiles(shape: Shape, most: int) -> Iterator[tuple[slice, ...]]:
    """Keys that cut an array into contiguous boxes of at most `most` elements, in memory order."""
    steps = tile_shape(shape, most)
    starts = (range(0, length, step) for length, step in zip(shape, steps, strict=True))
    for origin in itertools.product(*starts):
        yield tuple(slice(start, start + step) for start, step in zip(origin, steps, strict=True))
