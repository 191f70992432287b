"""The figures in results.md and the manual. Each stands between two comments that name its writer."""

import platform
import re
from pathlib import Path

import psutil
import torch

from distopt import DistoptError

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "launch/benchmarks/results.md"
Row = dict[str, str]


def _block(page: Path, name: str) -> re.Match[str]:
    start, end = f"<!-- {name} -->\n", "<!-- end -->"
    if found := re.search(f"{re.escape(start)}(.*?){end}", page.read_text(), re.DOTALL):
        return found
    raise DistoptError(f"{page} has no place for {name}. Add the lines {start.strip()} and {end}.")


def write(page: Path, name: str, text: str) -> None:
    """Replace the block of that name, and leave the rest of the page."""
    block = _block(page, name)
    page.write_text(f"{block.string[: block.start(1)]}{text}\n\n{block.string[block.end(1) :]}")


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return (
        f"{psutil.cpu_count()} logical cores ({names[0] if names else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}; "
        f"Python {platform.python_version()}, torch {torch.__version__}."
    )


def record(name: str, text: str) -> None:
    write(RESULTS, name, f"{text}\nOn {machine()}")


def machine_of(name: str) -> str:
    found = re.search("^On (.*)", _block(RESULTS, name)[1], re.MULTILINE)
    return found[1] if found else "a machine that was not recorded."


def read(page: Path, name: str) -> list[Row]:
    """The rows of the table in the block of that name."""
    lines = [line for line in _block(page, name)[1].splitlines() if line.startswith("|")]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [dict(zip(cells[0], row, strict=True)) for row in cells[2:]]
