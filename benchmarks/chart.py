"""Draws the float32 storage table as a chart."""

import statistics
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.store.storage import PEERS, RSS, SCAN, TAKE, WRITE
from benchmarks.tables import show

PART = "storage:float32"
PANELS = {
    WRITE: ("Write", "MB/s, higher is better"),
    RSS: ("Peak RAM", "MB, lower is better"),
    SCAN: ("Scan, warm", "MB/s, higher is better"),
    TAKE: ("256 random rows", "ms, lower is better"),
}
GROUPS = {
    "Compressed": ["spillcache", *PEERS],
    "Uncompressed": ["spillcache, uncompressed", "np.memmap", "list and torch.cat"],
}
OURS, OTHERS, INK, FAINT = "#0b6bcb", "#b4bcc6", "#1f2328", "#59636e"


def draw(table: dict[str, Any]) -> Figure:
    samples = table["samples"]
    lines = [line for group, names in GROUPS.items() for line in (group, *filter(samples.get, names))]
    # An opaque background keeps the contrast the same on light and dark pages.
    figure = Figure(figsize=(9.6, 3.7), facecolor="white")
    panels = figure.subplots(
        1, len(PANELS), gridspec_kw={"left": 0.205, "right": 0.99, "top": 0.77, "bottom": 0.09}
    )
    for axes, (measure, (title, unit)) in zip(panels, PANELS.items(), strict=True):
        values = {
            y: statistics.median(samples[name][measure]) for y, name in enumerate(lines) if name in samples
        }
        colours = [OURS if lines[y].startswith("spillcache") else OTHERS for y in values]
        bars = axes.barh(list(values), list(values.values()), 0.7, color=colours)
        axes.bar_label(bars, [show(value) for value in values.values()], padding=3, fontsize=9)
        axes.set(xlim=(0, 1.35 * max(values.values())), ylim=(len(lines) - 0.5, -0.1))
        axes.axis("off")
        axes.text(0, 1.08, title, transform=axes.transAxes, weight="bold")
        axes.text(0, 1.015, unit, transform=axes.transAxes, fontsize=9, color=FAINT)
    for y, line in enumerate(lines):
        style = {"color": FAINT, "style": "italic", "fontsize": 9} if line in GROUPS else {}
        panels[0].text(
            -0.05, y, line, ha="right", va="center", transform=panels[0].get_yaxis_transform(), **style
        )

    settings, machine = table["settings"], table["machine"]
    heading = f"Keeping {settings['gb'] / 2:g} GB of MiniLM hidden states"
    method = f"Medians of up to {settings['repeats']} runs on {machine['cores']} cores of {machine['cpu']}."
    figure.text(0.015, 0.93, heading, fontsize=13, weight="bold")
    figure.text(
        0.015,
        0.025,
        f"{method} Writes to disk end synced.",
        fontsize=9,
        color=FAINT,
    )
    return figure


def save(table: dict[str, Any], path: Path) -> None:
    with matplotlib.rc_context({"text.color": INK, "svg.hashsalt": "spillcache"}):
        draw(table).savefig(path, dpi=130, metadata={"Date": None, "Creator": None})
