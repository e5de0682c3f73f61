"""Writes the saved results into the README and the manual, so that no figure is typed by hand.

A page asks for figures with `<!-- figures: NAME -->` and `<!-- end -->`, each on a line of its own. NAME is a
part, which gives its note and its table, or one of the summaries here. The parts that the pages ask for are
the ones that `python -m benchmarks` runs and saves.
"""

import re
import textwrap
from collections.abc import Callable
from pathlib import Path

from benchmarks import results
from benchmarks.batch import loop
from benchmarks.results import Results
from benchmarks.store import storage
from benchmarks.tables import Table, grid, show

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHART = ROOT / "docs/benchmark.svg"
_FIGURES = re.compile(r"^(<!-- figures: (\S+) -->\n).*?^(<!-- end -->)$", re.MULTILINE | re.DOTALL)

STORAGE = {
    "storage:float32": "hidden states",
    "storage:bfloat16": "hidden states in bfloat16",
    "storage:logits": "logits",
}
LOOPS = ["loop:producer", "loop:tiny-calls", "loop:language-model"]


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 126, break_on_hyphens=False, break_long_words=False)


def _tables(saved: Results, names: list[str]) -> list[Table]:
    return [results.table(saved[name]) for name in names]


def _machine(saved: Results) -> str:
    fewest = min((entry["settings"]["repeats"] for entry in saved.values()), default=0)
    stated = (results.circumstances(entry["machine"], fewest) for entry in saved.values())
    return "\n\n".join(map(_paragraph, dict.fromkeys(stated)))


def _headline(saved: Results) -> str:
    measures = {
        storage.WRITE: "synced write",
        storage.CPU: "CPU time to write",
        storage.COLD: "cold scan",
        storage.SCAN: "warm scan",
        storage.TAKE: "256 random rows",
        storage.ROW: "one row",
    }
    rows = [
        [title, *(f"{storage.lead(table, measure)[1]:.1f}" for measure in measures)]
        for title, table in zip(STORAGE.values(), _tables(saved, list(STORAGE)), strict=True)
    ]
    return grid(["times better than the best peer", *measures.values()], rows)


def _storage(saved: Results) -> str:
    measures, rows = [*storage.MEASURES, storage.MISSED], []
    for title, table in zip(STORAGE.values(), _tables(saved, list(STORAGE)), strict=True):
        rows += [[f"**{title}**", *[""] * len(measures)], *table.rows(measures)]
    return grid(["", *measures], rows)


def _peer_wins(saved: Results) -> str:
    """Each measure on which a compressed peer did better."""
    lines = []
    for measure in storage.MEASURES:
        wins: dict[str, list[str]] = {}
        for title, table in zip(STORAGE.values(), _tables(saved, list(STORAGE)), strict=True):
            peer, lead = storage.lead(table, measure)
            if lead < 1:
                wins.setdefault(peer, []).append(title)
        cases = [f"{peer} ({'all three' if len(on) == 3 else ', '.join(on)})" for peer, on in wins.items()]
        lines += [f"- {measure}: {'; '.join(cases)}"] if cases else []
    return "\n".join(lines) or "- none"


def _loops(saved: Results) -> str:
    sinks, rows = ["spillcache", "synchronous writer"], []
    for table in _tables(saved, LOOPS):
        cells = []
        for sink in sinks:
            mean, low, high = (100 * (ratio - 1) for ratio in loop.slowdown(table, sink))
            cells.append(f"{mean:.1f}% ({low:.1f} to {high:.1f})")
        rows.append([table.title, show(table["discarding", loop.RATE]), *cells])
    return grid(["", loop.RATE, *(f"slower with {sinks[0]}", f"with a {sinks[1]}")], rows)


# The parts that each needs, and the function that writes it.
SUMMARIES: dict[str, tuple[list[str], Callable[[Results], str]]] = {
    "machine": ([], _machine),
    "headline": (list(STORAGE), _headline),
    "storage": (list(STORAGE), _storage),
    "peer-wins": (list(STORAGE), _peer_wins),
    "loops": (LOOPS, _loops),
}


def _needs(name: str) -> list[str]:
    return SUMMARIES[name][0] if name in SUMMARIES else [name]


def parts() -> set[str]:
    """Those that some page shows."""
    names = (match[2] for page in PAGES for match in _FIGURES.finditer(page.read_text("utf-8")))
    return {part for name in names for part in _needs(name)}


def figures(name: str, saved: Results) -> str:
    if missing := [part for part in _needs(name) if part not in saved]:
        return f"Not measured yet: run `python -m benchmarks {' '.join(missing)}`."
    if name in SUMMARIES:
        return SUMMARIES[name][1](saved)
    table = results.table(saved[name])
    return f"{_paragraph(table.note)}\n\n{table.medians()}"


def updated(page: Path, saved: Results) -> str:
    text = page.read_text("utf-8")
    return _FIGURES.sub(lambda match: f"{match[1]}\n{figures(match[2], saved)}\n\n{match[3]}", text)


def rewrite(saved: Results) -> None:
    from benchmarks import chart

    for page in PAGES:
        page.write_text(updated(page, saved), "utf-8")
    if chart.PART in saved:
        chart.save(saved[chart.PART], CHART)
