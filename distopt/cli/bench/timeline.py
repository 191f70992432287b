"""A picture of what each rank does when."""

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from distopt.cli.bench.report import Outcome, Result
from distopt.errors import DistoptError

# Each phase's row within a rank, and its colour. Phases that can run at once have different rows.
_PHASES = {
    "forward": (0, "#c8c8c8"),
    "backward": (0, "#6e6e6e"),
    "wait": (1, "#d55e00"),
    "reduce": (2, "#0072b2"),
    "norm": (3, "#cc79a7"),
    "update": (3, "#009e73"),
    "gather": (4, "#e6b800"),
}
_ROWS = 6  # With one that parts the ranks.
_MOST_RANKS = 8


def draw(outcome: Outcome, path: Path) -> None:
    results = outcome.results
    size = len(results[0].timelines)
    shown = min(size, _MOST_RANKS)
    ranks = [round(index * (size - 1) / max(shown - 1, 1)) for index in range(shown)]
    figure = Figure(figsize=(12, 1 + len(results) * (0.4 + 0.6 * shown)), layout="constrained")
    panels = figure.subplots(len(results), sharex=True, squeeze=False)[:, 0]
    for result, panel in zip(results, panels, strict=True):
        _panel(panel, result, ranks)
    queued = "" if outcome.device == "cpu" else ", on the host: the GPU does the work later than it is queued"
    panels[-1].set_xlabel(f"ms, over two updates{queued}")
    panels[-1].set_xlim(left=0)
    seen = {phase.name for result in results for timeline in result.timelines for phase in timeline}
    keys = [Patch(color=colour, label=name) for name, (_, colour) in _PHASES.items() if name in seen]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise DistoptError(
            f"The timeline cannot be written: {error}. Give --timeline another path."
        ) from None


def _panel(panel: Axes, result: Result, ranks: list[int]) -> None:
    for position, rank in enumerate(ranks):
        top = position * _ROWS
        panel.axhspan(top, top + _ROWS - 1, color="#f4f4f4", linewidth=0, zorder=0)
        for name, (row, colour) in _PHASES.items():
            spans = [
                (p.start * 1e3, (p.stop - p.start) * 1e3) for p in result.timelines[rank] if p.name == name
            ]
            panel.broken_barh(spans, (top + row, 0.9), facecolors=colour, linewidth=0)
    panel.set_yticks([(index + 0.5) * _ROWS - 0.5 for index in range(len(ranks))])
    panel.set_yticklabels([f"rank {rank}" for rank in ranks])
    panel.set_ylim(len(ranks) * _ROWS - 0.5, -0.5)
    panel.tick_params(axis="y", length=0)
    panel.spines[["top", "right", "left"]].set_visible(False)
    title = f"{result.name}    {statistics.median(result.seconds) * 1e3:.1f} ms a step in the race"
    panel.set_title(title, loc="left", fontsize=10, parse_math=False)
