"""Tables for people, as text and as HTML. Whatever came from a file stays text in both."""

import math
import unicodedata
from collections.abc import Container, Iterable, Sequence
from html import escape

_MAX_CHARS = 200
_BLOCKS = " ▁▂▃▄▅▆▇█"
# Colours are inherited or translucent, so that any notebook theme suits them.
_STYLE = """<style>
.spillcache{font-size:13px;line-height:1.5;overflow-wrap:anywhere}
.spillcache table{border-collapse:collapse;margin:4px 0;color:inherit;font-size:inherit;table-layout:auto}
.spillcache table tr{background:none!important}
.spillcache table :is(th,td){padding:2px 14px 2px 0;text-align:left!important;white-space:pre;border:0}
.spillcache table td{font-family:ui-monospace,monospace;border-top:1px solid #8884}
.spillcache table th,.spillcache .note{opacity:.7;font-weight:normal}
.spillcache table .number{text-align:right!important}
.spillcache svg{display:block;fill:currentColor;opacity:.6}
</style>"""

Row = Sequence[str]


class Bars(str):
    """A cell with a bar for each count. Only a count of zero has none, so that outliers show."""

    heights: list[float]

    def __new__(cls, counts: Sequence[int]) -> "Bars":
        heights = [count and max(count / max(counts), 0.06) for count in counts]
        bars = super().__new__(cls, "".join(_BLOCKS[math.ceil(8 * height)] for height in heights))
        bars.heights = heights
        return bars

    def svg(self) -> str:
        steps = (f"M{7 * at} 18h6v{-18 * height:.1f}h-6z" for at, height in enumerate(self.heights))
        return f'<svg width="{7 * len(self)}" height="18"><path d="{"".join(steps)}"/></svg>'


def printable(name: str) -> str:
    """Keys and attrs come from a file, and must not be able to drive a terminal."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name[:_MAX_CHARS])
    return shown + "..." * (len(name) > _MAX_CHARS)


def counted(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} PB"


def width(text: str) -> int:
    """The columns that `text` takes in a terminal."""
    return sum(
        0 if unicodedata.category(c) in ("Mn", "Me") else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text
    )


def wrapped(text: str, columns: int) -> list[str]:
    """Lines of at most `columns`, broken at a space where there is one."""
    lines = [""]
    for c in text:
        if width(lines[-1] + c) > columns:
            head, _, tail = lines[-1].rpartition(" ")
            lines[-1:] = [head, tail] if head.strip() else [lines[-1], ""]
        lines[-1] += c
    return lines


def text_table(rows: Sequence[Row], numeric: Container[int], columns: int | None = None) -> list[str]:
    """Aligned lines. A first cell that would take them past `columns` gets lines of its own."""
    widths, gap = [max(map(width, column)) for column in zip(*rows, strict=True)], "  "
    if columns:
        if sum(widths[1:]) + 2 * len(widths) + width(rows[0][0]) > columns:
            gap = " "
        room = columns - 2 - sum(widths[1:]) - len(gap) * len(widths[1:])
        widths[0] = max((width(row[0]) for row in rows if width(row[0]) <= room), default=0)
    lines = []
    for name, *rest in rows:
        if columns and width(name) > widths[0]:
            lines += wrapped(name, columns - 2)
            name = ""
        padding = (" " * (most - width(cell)) for most, cell in zip(widths, (name, *rest), strict=True))
        cells = enumerate(zip((name, *rest), padding, strict=True))
        lines.append(gap.join(pad + cell if at in numeric else cell + pad for at, (cell, pad) in cells))
    return [f"  {line}".rstrip() for line in lines]


def html(
    kind: str,
    title: str,
    facts: Iterable[str],
    rows: Sequence[Row],
    numeric: Container[int],
    notes: Iterable[str],
) -> str:
    """A heading, a table whose first row names its columns, and notes."""

    def line(tag: str, row: Row) -> str:
        styles = (' class="number"' if at in numeric else "" for at in range(len(row)))
        cells = (cell.svg() if isinstance(cell, Bars) else escape(cell) for cell in row)
        return "".join(f"<{tag}{style}>{cell}</{tag}>" for style, cell in zip(styles, cells, strict=True))

    parts = [f"<div><b>{kind}</b> {escape(printable(title))}</div>"]
    parts.append(f'<div class="note">{escape(" · ".join(facts))}</div>')
    if rows:
        lines = (f"<tr>{line('td' if at else 'th', row)}</tr>" for at, row in enumerate(rows))
        parts.append(f"<table>{''.join(lines)}</table>")
    parts += [f'<div class="note">{escape(note)}</div>' for note in notes]
    return f'<div class="spillcache">{_STYLE}{"".join(parts)}</div>'
