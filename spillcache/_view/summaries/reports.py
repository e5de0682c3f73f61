"""What the results of `describe` and `compare` share: they are mappings that print as tables."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from spillcache._base import checks, printing
from spillcache._base.printing import Row

_COLUMNS = 100
_MAX_FIELDS = 60


@dataclasses.dataclass(frozen=True, eq=False)
class Entry(Mapping[str, Any]):
    """The figures for one field, as attributes and as keys."""

    def __len__(self) -> int:
        return len(vars(self))

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


E = TypeVar("E", bound=Entry)


class Report(Mapping[str, E]):
    """An entry for each field. A column that no field has anything for is left out of the table."""

    _HEADINGS: ClassVar[Row]  # all but the first and the last are of numbers

    def __init__(self, entries: dict[str, E]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __getitem__(self, path: str) -> E:
        return self._entries[path]

    def __repr__(self) -> str:
        return self._text(_MAX_FIELDS)

    def __str__(self) -> str:
        return self._text(None)

    def _repr_html_(self) -> str:
        return printing.html(type(self).__name__, "", self._facts(), *self._table(_MAX_FIELDS))

    def _facts(self) -> list[str]:
        raise NotImplementedError

    def _cells(self, path: str) -> Row:
        raise NotImplementedError

    def _notes(self, paths: list[str]) -> list[str]:
        raise NotImplementedError

    def _shown(self, most: int | None) -> list[str]:
        return list(self)[:most]

    def _text(self, most: int | None) -> str:
        rows, numeric, notes = self._table(most)
        lines = [f"<{type(self).__name__}: {', '.join(self._facts())}>"]
        lines += printing.text_table(rows, numeric, _COLUMNS) if rows else []
        lines += [f"  {line}" for note in notes for line in printing.wrapped(note, _COLUMNS - 2)]
        return "\n".join(lines)

    def _table(self, most: int | None) -> tuple[list[Row], list[int], list[str]]:
        paths = self._shown(most)
        rows = [(printing.printable(path), *self._cells(path)) for path in paths]
        kept = [at for at in range(len(self._HEADINGS)) if any(row[at] for row in rows)]
        numeric = [place for place, at in enumerate(kept) if 0 < at < len(self._HEADINGS) - 1]
        notes = self._notes(paths)
        if hidden := len(self) - len(paths):
            notes.insert(0, f"and {printing.counted(hidden, 'more field', 'more fields')}: print it for all")
        table: list[Row] = [[row[at] for at in kept] for row in [self._HEADINGS, *rows] if kept]
        return table, numeric, notes


def listed(paths: list[str]) -> str:
    return checks.listed(paths, 8, printing.printable)


def number(value: float | None) -> str:
    """A figure in at most ten characters. Integers that fit are exact."""
    if value is None:
        return ""
    if isinstance(value, int) and abs(value) < 10**7:
        return f"{value:,}"
    return f"{value:,.0f}" if 999.5 <= abs(value) < 10**6 else f"{value:.3g}"
