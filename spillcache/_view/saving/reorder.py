"""A field's rows in another order, as leaves to store, within a window of memory.

Rows that are scattered too widely to gather are sorted through scratch files. The first pass reads them
in stored order, and deals them into one file for each window of the result. The second orders each file.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from spillcache._base.ragged import row_sizes
from spillcache._base.scratch import Scratch
from spillcache._base.selections import (
    PAGE_ROWS,
    Selection,
    as_array,
    as_key,
    ascending,
    compose,
    cuts,
    edges_of,
    everything,
    run_edges,
    sorting,
)
from spillcache._lazy.graph.locality import rereads
from spillcache._store.read.fields import FieldReader
from spillcache._store.write.schema import Leaf

_Piece = tuple[np.ndarray, np.ndarray, np.ndarray]  # some rows' places, shapes and values

_ROW_OVERHEAD_NBYTES = 160  # positions, shapes and the planning of a read
_STREAMING_NBYTES = 1 << 23
_SCRATCH_FILES = 32  # each gives its space back once its windows are done


def leaves(field: FieldReader, rows: Selection, window_nbytes: int, scratch: str) -> Iterator[Leaf]:
    """The stored `rows` of a field, in that order."""
    step = max(1, int(window_nbytes / (field.row_nbytes + _ROW_OVERHEAD_NBYTES)))
    if isinstance(rows, range):
        window_nbytes = min(window_nbytes, _STREAMING_NBYTES)
    if rereads(rows, step, field.chunk_rows, field.rows) > 2:
        yield from _through_scratch(field, as_array(rows), window_nbytes, scratch)
        return
    for places in _windows(field, rows, window_nbytes):
        yield _direct(field, compose(rows, places), window_nbytes)


def empty_leaf(field: FieldReader) -> Leaf:
    return Leaf(field.path, dataclasses.replace(field.type, row_shape=field.row_shape), 0)


def _direct(field: FieldReader, rows: Selection, window_nbytes: int) -> Leaf:
    if len(rows) > 1:
        shapes, values = _read(field, rows)
        return _leaf(field, shapes, [values])
    # One row may be larger than any window.
    (start,), shapes = field.locate(rows)
    parts = cuts(
        range(start, start + row_sizes(shapes)[0]), max(1, window_nbytes // field.stored_dtype.itemsize)
    )
    return _leaf(
        field, shapes, (field.take_runs(np.array([part[0]]), np.array([len(part)])) for part in parts)
    )


def _read(field: FieldReader, rows: Selection) -> tuple[np.ndarray, np.ndarray]:
    """The shapes of these rows, which take no room if they are dense, and their values end to end."""
    if field.row_shape is None:
        block = field.block(rows)
        return block.shapes, block.values
    values = np.empty((len(rows), *field.row_shape), field.stored_dtype)
    wanted, places = ascending(rows)
    field.read_dense(wanted, everything(field.row_shape), values, places)
    return np.empty((len(rows), 0), np.int64), values.reshape(-1)


def _leaf(field: FieldReader, shapes: np.ndarray, pieces: Iterator[np.ndarray] | list[np.ndarray]) -> Leaf:
    return dataclasses.replace(empty_leaf(field), rows=len(shapes), pieces=pieces, shapes=[shapes])


def _sizes(field: FieldReader, shapes: np.ndarray) -> np.ndarray:
    return row_sizes(shapes) if field.row_shape is None else np.full(len(shapes), field.size // field.rows)


def _windows(field: FieldReader, rows: Selection, nbytes: int) -> Iterator[range]:
    """Cut the places of `rows` into runs that each fit `nbytes`, or are one row."""
    if field.row_shape is not None:
        step = max(1, int(nbytes / (field.row_nbytes + _ROW_OVERHEAD_NBYTES)))
        yield from (range(at, min(at + step, len(rows))) for at in range(0, len(rows), step))
        return
    step = 32 * PAGE_ROWS if isinstance(rows, range) else max(len(rows), 1)
    for first in range(0, len(rows), step):
        page = rows[first : first + step]
        ends = np.empty(len(page), np.int64)
        for places in cuts(sorting(page)):
            ends[as_key(places)] = (
                row_sizes(field.locate(compose(page, places))[1]) * field.stored_dtype.itemsize
            )
        ends += _ROW_OVERHEAD_NBYTES
        np.cumsum(ends, out=ends)
        start = 0
        while start < len(page):
            stop = max(
                start + 1, int(np.searchsorted(ends, nbytes + (ends[start - 1] if start else 0), "right"))
            )
            yield range(first + start, first + stop)
            start = stop


def _through_scratch(field: FieldReader, rows: np.ndarray, nbytes: int, scratch: str) -> Iterator[Leaf]:
    buckets = list(_windows(field, rows, nbytes))
    firsts = np.array([bucket.start for bucket in buckets])
    # A row that fills a window by itself gains nothing from the detour.
    visit = np.argsort(rows)
    visit = visit[np.repeat([len(bucket) > 1 for bucket in buckets], list(map(len, buckets)))[visit]]
    share = -(-len(buckets) // _SCRATCH_FILES)
    files: dict[int, Scratch[_Piece]] = {at: Scratch(scratch) for at in range(-(-len(buckets) // share))}
    for window in _windows(field, rows[visit], nbytes):
        places = np.sort(visit[as_key(window)])
        shapes, values = _read(field, rows[places])
        edges, numbers = edges_of(_sizes(field, shapes)), np.searchsorted(firsts, places, "right") - 1
        for a, b in itertools.pairwise(run_edges(numbers).tolist()):
            number = int(numbers[a])
            files[number // share].add((places[a:b], shapes[a:b], values[edges[a] : edges[b]]), number)
    del visit
    for number, bucket in enumerate(buckets):
        if len(bucket) == 1:
            yield _direct(field, rows[as_key(bucket)], nbytes)
        else:
            yield _ordered(field, files[number // share].read(number))
        if (number + 1) % share == 0:
            del files[number // share]


def _ordered(field: FieldReader, pieces: Iterator[_Piece]) -> Leaf:
    places, shapes, values = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(places)
    if field.row_shape is not None:
        return _leaf(field, shapes, [values.reshape(len(order), -1)[order]])
    edges = edges_of(row_sizes(shapes))
    return _leaf(
        field, shapes[order], (values[a:b] for a, b in zip(edges[order], edges[order + 1], strict=True))
    )
