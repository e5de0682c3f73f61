"""`Index`: which sample each row is, by its position in the data set or by its name."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from spillcache._base import text
from spillcache._base.lazily import lazily
from spillcache._base.selections import (
    Selection,
    as_array,
    as_key,
    ascending,
    by_part,
    compact,
    compose,
    cuts,
    edges_of,
    hashable,
)
from spillcache._base.tensors import as_numpy, is_array

POSITIONS, STRINGS, INTEGERS = KINDS = ("positions", "strings", "integers")  # the last two are names

_PAGE = 1 << 17
_MIXER = np.int64(-0x61C8864680B583EB)  # odd, so that it spreads close integers and merges none


class Names(Protocol):
    """A table of names, each at a position."""

    kind: str

    def digests(self, positions: Selection) -> np.ndarray:
        """Two int64 for each name, which no other name has."""

    def values(self, positions: Selection) -> np.ndarray: ...


class Index:
    """`positions` lie in the data set, or in a table of `names` if there is one."""

    def __init__(self, positions: Selection, names: Names | None = None) -> None:
        self.positions, self.names = positions, names
        self.kind = POSITIONS if names is None else names.kind

    def __len__(self) -> int:
        return len(self.positions)

    def __reduce__(self) -> tuple[object, ...]:
        return Index, (self.positions, self.names)

    def take(self, rows: Selection) -> "Index":
        return Index(compose(self.positions, rows), self.names)

    def values(self) -> np.ndarray:
        """As users know them: int64, or `str` objects. The result may be shared."""
        return as_array(self.positions) if self.names is None else self.names.values(self.positions)

    def value(self, row: int) -> int | str:
        found: int | str = self.take(range(row, row + 1)).values().tolist()[0]
        return found

    def digests(self, rows: Selection) -> np.ndarray:
        positions = compose(self.positions, rows)
        return _integer_digests(as_array(positions)) if self.names is None else self.names.digests(positions)

    def find(self, wanted: "Index") -> np.ndarray:
        """For each of `wanted`, the first row that has it, or -1."""
        found = np.full(len(wanted), -1)
        for rows in cuts(range(len(wanted) if len(self) else 0), _PAGE):
            if self.kind != POSITIONS or wanted.kind != POSITIONS:
                found[as_key(rows)] = self._lookup.find(wanted.digests(rows))
            else:
                found[as_key(rows)] = self._search(as_array(compose(wanted.positions, rows)))
        return found

    def first_difference(self, other: "Index") -> int | None:
        """The first row, of those that both have, at which they have different samples."""
        for rows in cuts(range(min(len(self), len(other))), _PAGE):
            ours, theirs = (compose(index.positions, rows) for index in (self, other))
            if self.names is other.names and hashable(ours) == hashable(theirs):
                continue
            if len(differing := np.flatnonzero((self.digests(rows) != other.digests(rows)).any(axis=1))):
                return rows[int(differing[0])]
        return None

    def first_repeat(self) -> tuple[int, int] | None:
        """Two rows that have one sample, the second as early as can be."""
        later = self._lookup.crowded()
        firsts = self._lookup.find(self.digests(later))
        return next(((int(firsts[at]), int(later[at])) for at in np.flatnonzero(firsts != later)), None)

    @lazily
    def _lookup(self) -> "Lookup":
        return Lookup(len(self), self.digests)

    @lazily
    def _ascending(self) -> tuple[Selection, Selection]:
        return ascending(self.positions)

    def _search(self, wanted: np.ndarray) -> np.ndarray:
        known, rows = self._ascending
        at = (wanted - known.start) // known.step if isinstance(known, range) else known.searchsorted(wanted)
        at = at.clip(0, len(known) - 1)
        return np.where(compose(known, at) == wanted, compose(rows, at), -1)


class Lookup:
    """Finds digests among `count` others. For each it keeps 8 bytes: the digest's start, and then its row."""

    def __init__(self, count: int, digests: Callable[[Selection], np.ndarray]) -> None:
        self._digests, self._row_bits = digests, (1 << count.bit_length()) - 1
        self._keys = np.empty(count, np.int64)
        for rows in cuts(range(count), _PAGE):
            self._keys[as_key(rows)] = digests(rows)[:, 0] & ~self._row_bits | as_array(rows)
        self._keys.sort()

    def find(self, wanted: np.ndarray) -> np.ndarray:
        """The first row that has each digest, or -1."""
        found, starts = np.full(len(wanted), -1), wanted[:, 0] & ~self._row_bits
        todo = starts.argsort()  # a search in order stays within the CPU's cache
        at = self._keys.searchsorted(starts[todo])
        while len(todo := todo[inside := at < len(self._keys)]):
            keys = self._keys[at := at[inside]]
            near = keys & ~self._row_bits == starts[todo]
            todo, at, rows = todo[near], at[near], keys[near] & self._row_bits
            same = (self._digests(rows) == wanted[todo]).all(axis=1)
            found[todo[same]] = rows[same]
            todo, at = todo[~same], at[~same] + 1
        return found

    def crowded(self) -> np.ndarray:
        """The ascending rows that may repeat an earlier one. No others do."""
        found = [self._keys[:0]]
        for first in range(0, len(self._keys), _PAGE):
            keys = self._keys[first : first + _PAGE + 1]
            found.append(keys[1:][(keys[1:] ^ keys[:-1]) & ~self._row_bits == 0] & self._row_bits)
        rows = np.concatenate(found)
        rows.sort()
        return rows


class _Strings:
    kind = STRINGS

    def __init__(self, strings: list[str]) -> None:
        self._values = np.fromiter(strings, object, len(strings))
        self._digests = np.empty((len(strings), 2), np.int64)
        blank = hashlib.blake2b(digest_size=16)  # a copy is quicker to make than a new one

        def digest(string: str) -> bytes:
            (state := blank.copy()).update(text.encode(string))
            return state.digest()

        for rows in map(as_key, cuts(range(len(strings)))):
            joined = b"".join(map(digest, self._values[rows]))
            self._digests[rows] = np.frombuffer(joined, "<i8").reshape(-1, 2)

    def digests(self, positions: Selection) -> np.ndarray:
        return self._digests[as_key(positions)]

    def values(self, positions: Selection) -> np.ndarray:
        return self._values[as_key(positions)]


class _EndToEnd:
    """The names of several indices."""

    def __init__(self, indices: Sequence[Index]) -> None:
        self._indices, self._edges = indices, edges_of(list(map(len, indices))).tolist()
        self.kind = STRINGS if indices[0].kind == STRINGS else INTEGERS

    def digests(self, positions: Selection) -> np.ndarray:
        found = np.empty((len(positions), 2), np.int64)
        for number, rows, places in by_part(positions, self._edges):
            found[as_key(places)] = self._indices[number].digests(rows)
        return found

    def values(self, positions: Selection) -> np.ndarray:
        found = np.empty(len(positions), object if self.kind == STRINGS else np.int64)
        for number, rows, places in by_part(positions, self._edges):
            found[as_key(places)] = self._indices[number].take(rows).values()
        return found


def concatenated(indices: Sequence[Index | None]) -> Index | None:
    """The indices end to end, or `None` if one is `None`, or if some have strings and some numbers."""
    known = [index for index in indices if index is not None]
    filled = [index for index in known if len(index)] or known
    if len(known) < len(indices) or len({index.kind == STRINGS for index in filled}) > 1:
        return None
    if len(filled) == 1:
        return filled[0]
    if all(index.names is filled[0].names for index in filled):
        positions = np.concatenate([as_array(index.positions) for index in filled])
        return Index(compact(positions), filled[0].names)
    return Index(range(sum(map(len, filled))), _EndToEnd(filled))


def as_index(value: object, what: str) -> Index:
    """A private copy of a caller's integers or strings. `what` begins any error."""
    if isinstance(value, Index):
        return value
    if isinstance(value, range):
        return Index(value)
    if is_array(value):
        array = np.atleast_1d(as_numpy(value))
        if array.ndim != 1:
            raise _unsuitable(what, f"shape {array.shape}")
        if array.dtype.kind == "i" or (array.dtype.kind == "u" and array.max(initial=0) < 1 << 63):
            return Index(array.astype(np.int64))
        entries = array.tolist()
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
        entries = list(value)
    else:
        entries = [value]
    types = set(map(type, entries))
    if types and all(issubclass(kind, str | os.PathLike) for kind in types):
        strings = entries if types == {str} else list(map(_string, entries))
        return Index(range(len(strings)), _Strings(strings))
    if types != {int}:
        entries = [entry.tolist() if is_array(entry) and not np.ndim(entry) else entry for entry in entries]
        like = str | os.PathLike if entries and isinstance(entries[0], str | os.PathLike) else int
        if strays := [at for at, e in enumerate(entries) if isinstance(e, bool) or not isinstance(e, like)]:
            raise _unsuitable(what, f"{entries[strays[0]]!r:.100} at place {strays[0]:,}")
    try:
        return Index(np.array(entries, np.int64))
    except OverflowError:
        large = max(entries, key=abs)
        raise ValueError(
            f"{what}: expected integers that fit int64, got {large}. Pass them as strings."
        ) from None


def as_list(value: object, what: str) -> Index:
    """`as_index` for the names of a whole data set, which must be in order and distinct."""
    if isinstance(value, set | frozenset | str | bytes) or not (
        isinstance(value, Index | Iterable) or is_array(value)
    ):
        raise TypeError(f"{what}: expected a sequence with a name for each sample, got {value!r:.100}")
    index = as_index(value, what)
    if repeat := index.first_repeat():
        raise ValueError(
            f"{what}: expected each name once, got {index.value(repeat[0])!r:.200} at places {repeat[0]:,} "
            f"and {repeat[1]:,}. Give each sample a name of its own."
        )
    return index


def _string(name: "str | os.PathLike[str]") -> str:
    return "".join(os.fsdecode(name))  # a plain `str`, also of a subclass


def _unsuitable(what: str, got: str) -> TypeError:
    return TypeError(
        f"{what}: expected one integer for each sample, or one string for each, got {got}. "
        "Convert the entries to int or to str."
    )


def _integer_digests(values: np.ndarray) -> np.ndarray:
    return np.stack([values * _MIXER, values], axis=1)
