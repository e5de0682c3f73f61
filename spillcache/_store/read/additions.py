"""Added fields. An added row belongs to the stored row that it was computed from, and to no other copy."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from spillcache._base.errors import CorruptCacheError, IncompleteCacheError, StaleCacheError
from spillcache._base.order import Order
from spillcache._base.selections import as_array, as_key, compact, cuts, edges_of
from spillcache._store.files.store import File, Store
from spillcache._store.format import filenames
from spillcache._store.format.record import Mark
from spillcache._store.read import catalog, ordering
from spillcache._store.read.catalog import Catalog
from spillcache._store.read.fields import FieldReader
from spillcache._store.read.parts import Part, PartSet


class _Files:
    """An addition's files, which are missing for a good reason once one of its fields is dropped."""

    def __init__(self, store: Store, key: str, paths: tuple[str, ...]) -> None:
        self._outer, self._key, self._paths = store, key, paths
        self._inner = store.within(filenames.addition(key))
        self.root, self.remote = store.root, store.remote

    def locate(self, name: str) -> str:
        return self._inner.locate(name)

    def names(self, directory: str) -> list[str]:
        if not (found := self._inner.names(directory)):
            self._require_listed()
        return found

    def open(self, name: str) -> File:
        try:
            return self._inner.open(name)
        except FileNotFoundError:
            self._require_listed()
            raise

    def _require_listed(self) -> None:
        with contextlib.suppress(CorruptCacheError):
            now = catalog.read_ledger(self._outer).additions.get(self._key)
            if now is None or now.paths != self._paths:
                raise StaleCacheError(
                    f"fields of {self.root} were dropped or replaced after this view was made. Open it again."
                ) from None


class Added:
    """The fields of an addition that have the same parts, and so have rows for the same samples."""

    def __init__(self, key: str, parts: Sequence[Part], basis: tuple[Mark, ...], stored: PartSet) -> None:
        self.key, self._basis = key, basis
        self.parts = PartSet(parts, stored.context)
        self.fields: dict[str, FieldReader] = self.parts.fields
        for path, field in self.fields.items():
            field.type = dataclasses.replace(field.type, keys=tuple(path.split("/")))  # it is stored as one
            field.lacking = functools.partial(_lacking, path, parts[0].store.root)

    def order(self, stored: PartSet, shown: Order) -> Order:
        """For each sample that is shown, its row here, or the number of rows if it has none."""
        count, commits = self.parts.num_stored, self.parts.commits
        marks = tuple(commit.mark() for commit in stored.commits if commit.num_batches)
        only, whole = commits[0], (range(stored.num_stored),)
        if (len(commits), only.basis, only.runs, only.forgotten.samples) == (1, marks, whole, ()):
            return shown
        of_stored = np.full(stored.num_stored + 1, count)  # the last is for rows of no part
        for rows, sources in self._sources(stored):
            np.minimum.at(of_stored, sources, rows)
        found = np.empty(len(shown), np.int64)
        for positions in cuts(range(len(shown)), 1 << 17):
            found[as_key(positions)] = of_stored[as_key(shown.stored(positions))]
        return Order(compact(found), shown.index)

    def _sources(self, stored: PartSet) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows of the addition, and the stored row that each was computed from, or -1."""
        numbers = {commit.id: number for number, commit in enumerate(stored.commits)}

        def first_row(mark: Mark) -> int:
            number = numbers.get(mark.id, -1)
            return stored.sample_edges[number] if number >= 0 and stored.commits[number].bears(mark) else -1

        for part, first in zip(self.parts.parts, self.parts.sample_edges, strict=False):
            if basis := part.commit.basis:
                edges = edges_of([mark.num_samples or 0 for mark in basis])
                firsts = np.array([*map(first_row, basis), -1])
                for rows, values in ordering.pages(PartSet([part._replace(only=())], stored.context)):
                    at = edges.searchsorted(values, "right") - 1
                    yield (
                        as_array(rows) + first,
                        np.where(firsts[at] < 0, -1, firsts[at] + values - edges[at]),
                    )
            elif part.commit.num_samples and all(first_row(mark) >= 0 for mark in self._basis):
                sources = _shown_at(stored, {numbers[mark.id]: mark.num_batches for mark in self._basis})
                if len(sources) == part.commit.num_samples:
                    rows = as_array(PartSet([part._replace(only=())], stored.context).kept_samples())
                    yield rows + first, sources[rows]


def _shown_at(stored: PartSet, batches: dict[int, int]) -> np.ndarray:
    """The stored rows that were shown when the parts had these batches. Format 1 has a row for each."""
    then = np.zeros(stored.num_stored, bool)
    for number, count in batches.items():
        then[stored.sample_edges[number] :][: stored.samples_in(number, count)] = True
    if not stored.indexed or any(commit.unsorted for commit in stored.commits):
        return np.flatnonzero(then)
    whole = PartSet([part.remembering()._replace(only=()) for part in stored.parts], stored.context)

    def read() -> Iterator[ordering.Page]:
        for rows, positions in ordering.pages(whole):
            if (counted := then[as_key(rows)]).any():
                yield as_array(rows)[counted], positions[counted]

    return np.sort(as_array(ordering.by_position(read, stored.num_stored)[0]))


def added_to(stored: PartSet, found: Catalog) -> list[Added]:
    groups = []
    for key, commits in found.additions.items():
        paths, basis = found.ledger.additions[key]
        files = _Files(found.store, key, paths)
        held = [Part(files, commit).types().keys() for commit in commits]
        alike: dict[tuple[int, ...], list[str]] = {}
        for path in paths:
            alike.setdefault(tuple(at for at, own in enumerate(held) if path in own), []).append(path)
        for numbers, own in alike.items():
            parts = [Part(files, commits[at], only=tuple(own)) for at in numbers]
            groups.append(Added(key, parts, basis, stored))
    return groups


def _lacking(path: str, root: str) -> IncompleteCacheError:
    return IncompleteCacheError(
        f"the added field {path!r} of {root} lacks some of these samples: they came later, or its tasks did "
        "not finish. Compute it for them with spillcache.add_fields(path, fields, resume=True), or leave it "
        "out with view.select(...)."
    )
