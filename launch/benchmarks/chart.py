"""The chart of docs/performance.md. It is drawn from results.md, so the two cannot disagree."""

from pathlib import Path

import matplotlib
import pages
import report
from contenders import FLOOR, LIMIT
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PANELS = {
    "one-host": ("One host, 64 tokens per rank", report.TIMES_FLOOR, "Step time, as a multiple of the floor"),
    "two-hosts": (
        "Two hosts at 2 Gbit/s, 192 tokens",
        report.TIMES_FLOOR,
        "Step time, as a multiple of the floor",
    ),
    "memory": ("Peak memory, one host", report.ABOVE_FLOOR, "MiB per rank above the floor"),
}
OURS, THEIRS = "#1b6ca8", "#b4bac1"


def draw(svg: Path) -> None:
    tables = {name: rows for name in PANELS if (rows := pages.read(pages.RESULTS, f"step.py {name}"))}
    if not tables:
        return
    heights = [len(rows) for rows in tables.values()]
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "distopt", "font.size": 9}):
        figure = Figure(figsize=(7.5, 0.19 * sum(heights) + 0.7 * len(heights)), layout="constrained")
        panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (name, rows) in zip(panels, tables.items(), strict=True):
            _panel(axes, rows, *PANELS[name])
        figure.savefig(svg, metadata={"Date": None, "Creator": None})


def _panel(axes: Axes, rows: list[pages.Row], title: str, column: str, unit: str) -> None:
    rows = sorted(
        (row for row in rows if row[report.CONTENDER] != FLOOR.title), key=lambda row: -float(row[column])
    )
    bars = axes.barh(
        [row[report.CONTENDER].replace("`", "") for row in rows],
        [float(row[column]) for row in rows],
        color=[OURS if row[report.TRANSPORT] else THEIRS for row in rows],
    )
    for bar, row in zip(bars, rows, strict=True):
        if row[report.CONTENDER] == LIMIT.title:  # Hollow, since it trains nothing.
            bar.set(fill=False, edgecolor=THEIRS)
    axes.bar_label(bars, [row[column] for row in rows], padding=3)
    if column == report.TIMES_FLOOR:
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set_xlabel(unit)
    axes.margins(x=0.08, y=0.02)
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
