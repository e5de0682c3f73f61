"""From the parts' index columns to the order in which their samples read."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from spillcache._base import bands, threads
from spillcache._base.index import Index
from spillcache._base.order import Order
from spillcache._base.selections import Selection, as_array, as_key, compact, compose, cuts, shifted
from spillcache._store.format.record import Role
from spillcache._store.read.naming import NameTable
from spillcache._store.read.parts import PartSet, kept

Page = tuple[Selection, np.ndarray]  # stored rows, and the position of each

_PAGE_ROWS = 1 << 17


def pages(stored: PartSet, table: NameTable | None = None) -> Iterator[Page]:
    """The index of every stored sample that counts, in stored order."""
    wanted = (
        (number, rows)
        for number, commit in enumerate(stored.commits)
        for span in kept(commit.num_samples * commit.indexed, commit.forgotten.samples)
        for rows in cuts(span, _PAGE_ROWS)
    )
    width = threads.MAX_THREADS if any(part.store.remote for part in stored.parts) else 1
    for rows, positions in threads.map_in_order(lambda page: _page(stored, table, *page), wanted, width):
        if table is not None and (positions := table.canonical(positions)).min() < 0:
            rows, positions = as_array(rows)[positions >= 0], positions[positions >= 0]
        if len(positions):
            yield rows, positions


def _page(stored: PartSet, table: NameTable | None, number: int, rows: range) -> Page:
    commit = stored.commits[number]
    if commit.runs is None:
        values = stored.own_column(number, Role.INDEX).take(rows)
    else:
        within = (
            run[max(rows.start - row, 0) : max(rows.stop - row, 0)] for row, run in _runs(commit.runs, 0)
        )
        values = np.concatenate(list(map(as_array, within)))
    limit = commit.table_size if commit.named else commit.expected_samples
    if values.min() < -commit.num_names or (limit is not None and values.max() >= limit):
        raise stored.own_column(number, Role.INDEX).files.implausible()
    positions = values if table is None else table.positions(commit.id, values)
    return shifted(rows, stored.sample_edges[number]), positions


def order_of(stored: PartSet, table: NameTable | None) -> Order:
    if not stored.indexed:
        return Order(stored.kept_samples())
    if any(commit.unsorted for commit in stored.commits):
        rows, positions = _gathered(pages(stored, table), stored.num_stored)
        return Order(rows, Index(compact(positions), table))
    found = _from_runs(stored, table) or by_position(
        functools.partial(pages, stored, table), stored.num_stored
    )
    return Order(found[0], Index(found[1], table))


def _runs(runs: tuple[range, ...], row: int) -> Iterator[bands.Stride]:
    for run in runs:
        yield bands.Stride(row, run)
        row += len(run)


def _from_runs(stored: PartSet, table: NameTable | None) -> tuple[range | bands.Bands, Selection] | None:
    """The order, with no memory for each sample, if the records give the whole index as runs."""
    runs = []
    if table is not None and not table.is_plain:
        return None
    for commit, first in zip(stored.commits, stored.sample_edges, strict=False):
        if commit.num_samples and commit.runs is None:
            return None
        limit = commit.table_size if commit.named else commit.expected_samples
        for row, run in _runs(commit.runs or (), 0):
            if min(run[0], run[-1]) < 0 or (limit is not None and max(run[0], run[-1]) >= limit):
                return None
            for span in kept(commit.num_samples, commit.forgotten.samples):
                start = max(span.start, row)
                if values := run[start - row : max(span.stop - row, 0)]:
                    runs.append(bands.Stride(first + start, values))
    return bands.by_value(runs) if runs else None


def by_position(read: Callable[[], Iterator[Page]], count: int) -> tuple[Selection, Selection]:
    """Ascending positions, each after the first of the `count` stored rows that has it."""
    span, done = 0, 0
    for rows, positions in read():
        span = max(span, int(positions.max()) + 1)
        following = range(done, done + len(rows))
        unmoved = all(isinstance(each, range) and each == following for each in (rows, compact(positions)))
        done = following.stop if unmoved and done >= 0 else -1
    if done >= 0:
        return range(done), range(done)
    found, index = _scattered(read(), count, span) if span <= 1.5 * count else _sorted(read(), count)
    return compact(found), compact(index)


def _scattered(read: Iterator[Page], count: int, span: int) -> tuple[np.ndarray, Selection]:
    found = np.full(span, count)
    for rows, positions in read:
        np.minimum.at(found, positions, as_array(rows))
    if found.max() < count:
        return found, range(span)
    index = np.flatnonzero(found < count)
    return found[index], index


def _sorted(read: Iterator[Page], count: int) -> tuple[Selection, Selection]:
    rows, index = _gathered(read, count)
    places = np.argsort(index, kind="stable")
    index.sort()
    firsts = np.concatenate([[True], index[1:] != index[:-1]])
    places = places[firsts]
    return compose(rows, places), index[firsts]


def _gathered(read: Iterator[Page], count: int) -> tuple[Selection, np.ndarray]:
    index = np.full(count, -1)
    for rows, positions in read:
        index[as_key(rows)] = positions
    if index.min(initial=0) >= 0:
        return range(count), index
    rows = np.flatnonzero(index >= 0)
    return rows, index[rows]
