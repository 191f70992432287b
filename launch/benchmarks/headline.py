"""The README's figures. They are copied from the manual's tables, so the two cannot disagree."""

from collections.abc import Iterator
from pathlib import Path

import pages

RATIO = "Ratio to the best peer"
STEP, MEMORY = ("Step (ms)", "ms"), ("Above the floor (MiB)", "MiB")

# The README's label, then step.py's scenario, distopt's row there, and the column with its unit.
CASES = [
    ("Step under `fast` on one host, through CPU shared memory", "one-host", "`fast`", STEP),
    ("The same with clipping", "clip", "`fast`, torch's `clip_grad_norm_`", STEP),
    ("Without clipping or shared memory", "one-host", "`fast`, p2p", STEP),
    ("Step under `fast` on two hosts at 2 Gbit/s", "two-hosts", "`fast`", STEP),
    ("The same with 8-bit exchange, against lossy peers too", "compress", "`slow_link`", STEP),
    ("That at 500 Mbit/s", "slow-link", "`slow_link`", STEP),
    ("Peak memory under `fast`, above forward and backward alone", "memory", "`fast`", MEMORY),
    ("The same with the update during backward", "memory", "sharded, overlap", MEMORY),
    ("That with 8-bit state", "memory", "sharded, overlap, int8", MEMORY),
]
CHECKPOINTS = [
    ("Saving a checkpoint", "distopt: save", "ZeRO: consolidate and save"),
    ("Loading it", "distopt: load", "ZeRO: load"),
]


def _rows(docs: Path) -> Iterator[list[str]]:
    for label, scenario, title, (column, unit) in CASES:
        rows = pages.read(docs / "performance.md", f"step.py {scenario}")
        for ours in (row for row in rows if row["Contender"] == f"distopt, {title}"):
            peers = [row for row in rows if not row["Transport"] and row[RATIO] == "1.00"]
            peer = min(peers, key=lambda row: float(row[column]))
            yield [label, f"{ours[column]} {unit}", f"{peer[column]} {unit}", ours[RATIO], peer["Contender"]]
    times = {row["What"]: row for row in pages.read(docs / "performance.md", "checkpoint.py --scale 1")}
    for label, mine, theirs in CHECKPOINTS if times else ():
        seconds = [f"{times[name]['Seconds']} s" for name in (mine, theirs)]
        yield [label, *seconds, times[mine]["Ratio to ZeRO"], "ZeroRedundancyOptimizer"]


def table(root: Path) -> str:
    lines = ["| | distopt | Best peer | Ratio | That peer |", "|---|--:|--:|--:|---|"]
    return "\n".join(lines + [f"| {' | '.join(row)} |" for row in _rows(root / "docs")])


def write(root: Path) -> None:
    pages.write(root / "README.md", "headline.py", table(root))
