"""Run the GPU races and tests on the installed torch, and write one report.

It installs nothing and needs no network. Each part runs in a process of its own, so one that fails or hangs
does not keep the others from running. docs/accelerators.md describes the parts.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 450
# By the name of the module, that of the package.
NEEDED = {name: name for name in ("torch", "numpy", "psutil", "pydantic", "click", "rich")}
NEEDED |= {"ruamel": "ruamel.yaml"}
NEEDED_BY_TESTS = {name: name for name in ("pytest", "cloudpickle", "hypothesis", "filelock", "xxhash")}
NEEDED_BY_TESTS |= {"pytest_timeout": "pytest-timeout"}
# Only these are collected, since other tests import frameworks that need not be installed.
TEST_FILES = {
    "runtime": [
        "tests/runtime/test_gpu.py",
        "tests/runtime/test_rnn.py",
        "tests/runtime/test_offload.py",
        "tests/runtime/test_compress.py",
        "tests/split/test_on_a_device.py",
        "tests/runtime/test_stock_loops_on_a_device.py",
    ],
    "kernels": ["tests/kernels/test_triton.py", "tests/kernels/test_agreement.py"],
}
_LIST_CARDS = "import torch\nfor i in range(torch.cuda.device_count()): print(torch.cuda.get_device_name(i))"
_CORES_PER_TEST_WORKER, _MOST_TEST_WORKERS = 3, 4
_TEST_S = 75
_REHEARSED = "cuda or gpu and not test_triton or simulated or several_blocks or one_launch"
_SUMMARY = re.compile(r".* The target is .*|(?<== )\d+ (?:passed|failed|skipped|error).*(?= in \d)")


@dataclass(frozen=True)
class Part:
    title: str
    arguments: list[str]
    """Of Python."""
    share: float
    """Of the time that is left, beside the shares of the later parts."""
    obstacle: str | None = None
    environment: dict[str, str] = field(default_factory=dict)


def missing(packages: dict[str, str]) -> str | None:
    names = " ".join(package for module, package in packages.items() if find_spec(module) is None)
    build = " torch must be a build for CUDA." if "torch" in names else ""
    return f"Packages are missing. Run `{sys.executable} -m pip install {names}`.{build}" if names else None


def parts(cards: int, rehearse: bool) -> list[Part]:
    race = ["launch/benchmarks/gpu.py", *["--rehearse"] * rehearse]
    pytest = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["-o", "failures_at_once=true"]  # Or a part that is stopped would not show their causes.
    pytest += ["-k", _REHEARSED, "-m", "not slow"] if rehearse else ["-m", "gpu", f"--timeout={_TEST_S}"]
    interpreted = {"TRITON_INTERPRET": "1"} if rehearse else {}
    workers = min((os.cpu_count() or 1) // _CORES_PER_TEST_WORKER, _MOST_TEST_WORKERS)
    pytest += [f"--numprocesses={workers}"] if workers > 1 and find_spec("xdist") else []
    return [
        Part("The machine", ["-m", "distopt", "doctor"], 2),
        Part("AdamW with masters against a copy", [*race, "masters"], 2),
        Part("LAMB against fused AdamW", [*race, "lamb"], 2),
        *(
            Part(f"GPT-2 on {n} of {cards} cards", [*race, "gpt2", f"--cards={n}"], 2)
            for n in sorted({1, cards})
        ),
        *(
            Part(
                f"Tests of the {area}",
                [*pytest, *files],
                3,
                missing(NEEDED_BY_TESTS),
                interpreted if area == "kernels" else {},
            )
            for area, files in TEST_FILES.items()
        ),
    ]


def run(arguments: list[str], seconds: float, **variables: str) -> tuple[str, str]:
    """How it ended, and what it printed. None of its processes outlives the limit."""
    import psutil

    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | variables | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, *arguments]
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            outcome = "FAILED" if process.wait(max(seconds, 0)) else "passed"
        except psutil.TimeoutExpired:
            outcome = "STOPPED at its time limit"
        finally:
            for member in [*process.children(recursive=True), process] if process.is_running() else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.communicate()
        log.seek(0)
        return outcome, log.read()


def run_all(todo: list[Part], heading: str, report: Path, deadline: float) -> bool:
    """Whether all parts passed. The report is written anew after each, so an interrupted run leaves one."""
    outcomes, sections = dict.fromkeys((part.title for part in todo), "NOT RUN"), []

    def write() -> None:
        summary = [f"- {title}: {outcome}" for title, outcome in outcomes.items()]
        report.write_text("\n\n".join([heading, "\n".join(summary), *sections]) + "\n", encoding="utf-8")

    write()
    for index, part in enumerate(todo):
        start, shares = time.monotonic(), sum(later.share for later in todo[index:])
        seconds = (deadline - start) * part.share / shares
        outcome, output = (
            ("NOT RUN", part.obstacle) if part.obstacle else run(part.arguments, seconds, **part.environment)
        )
        outcomes[part.title] = " ".join(
            [f"{outcome} ({time.monotonic() - start:.0f} s).", *_SUMMARY.findall(output)]
        )
        sections.append(f"## {part.title}\n\n```text\n{output.strip()}\n```")
        print(f"{part.title}: {outcomes[part.title]}", flush=True)
        write()
    return all(outcome.startswith("passed") for outcome in outcomes.values())


def main(*arguments: str) -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser("launch/run.py gpu", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="for all parts (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU and the simulated device")
    args = parser.parse_args(arguments)
    if args.seconds <= 0:
        parser.error(f"--seconds is {args.seconds}. Give a time above 0.")
    if obstacle := missing(NEEDED):
        sys.exit(obstacle)
    if args.rehearse:
        cards, heading = 2, "# distopt without a GPU\n\nThis is a rehearsal. Its figures say nothing."
    else:
        outcome, output = run(["-W", "ignore", "-c", _LIST_CARDS], 60)
        if outcome != "passed" or not (names := output.splitlines()):
            sys.exit(
                f"{output}The torch of {sys.executable} finds no GPU. Run this with a Python whose torch is "
                "built for CUDA, or try the command with --rehearse."
            )
        cards, heading = len(names), f"# distopt on {', '.join(names)}"
    try:
        passed = run_all(parts(cards, args.rehearse), heading, args.report, start + args.seconds)
    except OSError as error:
        sys.exit(f"{error}. Give --report a file that can be written.")
    except KeyboardInterrupt:
        passed = False
    print(f"The report is in {args.report}.")
    return 0 if passed else 1
