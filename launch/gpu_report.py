"""Run the GPU races and tests on the installed torch, and write one report.

It installs nothing and needs no network. It builds the C extension in the checkout, or does without.
Each part runs in a process of its own, so one that fails or hangs does not keep the others from running.
docs/accelerators.md describes the parts.
"""

import argparse
import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 900
NEEDED = [
    "torch",
    "numpy",
    "psutil",
    "pydantic",
    "ruamel.yaml",
    "click",
    "rich",
    "safetensors",
    "universal-pathlib",
    "typing-extensions",
    "xxhash",
]
NEEDED_BY_TESTS = ["pytest", "pytest-timeout", "pytest-xdist", "cloudpickle", "hypothesis"]
# The tests use only their optimizers, which need none of the packages that pip would add.
ORACLES = ["timm", "dadaptation", "muon-optimizer", "prodigyopt", "pytorch-optimizer", "schedulefree"]
FRAMEWORKS = ["transformers", "accelerate", "peft", "trl", "lightning"]
# The most telling come first. Gloo cannot gather a DTensor on a GPU, so split models have their own part.
TEST_FILES = {
    "streams, graphs and NCCL": """runtime: gpu streams graphs portions simulated offload pending_reads rnn
        stock_loops_on_a_device compress rereads skip_spikes lifetime""",
    "kernels": "kernels: triton agreement",
    "training and checkpoints": """runtime: parity random_late random random_loops random_habits
        random_compress loop stock_loops grad accumulate precision ema monitor groups weight_edits state_edits
        whole_grads fetch buffers random_operators
        any_optimizer optimizer_habits own_methods muon random_muon optimizer_lookups;
        checkpoint: resume state_dict groups random;
        functional: wrap""",
    "split models": """split: stage_3 scripts pipelines muon training saving experts random;
        checkpoint: export fine_tuning; runtime: sleep""",
    "frameworks": """integrations: trainer sharded_weights accelerate lightning lightning_checkpoints
        lightning_sharded fabric trl""",
}
_CARD = "card: "
_LIST_CARDS = (
    f"from torch import cuda\nfor i in range(cuda.device_count()): print({_CARD!r} + cuda.get_device_name(i))"
)
_CORES_PER_TEST_WORKER, _MOST_TEST_WORKERS = 3, 4
_TEST_S = 120
_OVERDRAFT = 3
"""A part may take so many times its share, since the first use of a kernel compiles it."""
_TESTING_SHARE = 0.45
"""Of a part's time, that in which tests are begun. The rest is for collecting them, and for the last one."""
_REHEARSED = ["--for-seconds=15", "-k", "not agrees_with_float64"]
_SUMMARY = re.compile(r".* The target is .*|^\d+ (?:passed|failed|skipped|error).*(?= in \d)", re.MULTILINE)


@dataclass(frozen=True)
class Part:
    title: str
    arguments: list[str]
    """Of Python."""
    share: float
    """Of the time that is left, beside the shares of the later parts."""
    obstacle: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    optional: bool = False


def files_of(text: str) -> list[str]:
    folders = (part.split(":") for part in text.split(";"))
    return [f"tests/{folder.strip()}/test_{name}.py" for folder, names in folders for name in names.split()]


def _applies(requirement: str) -> bool:
    if not (marker := requirement.partition(";")[2]):
        return True
    # pytest needs this package, so it is named itself if it is missing.
    return find_spec("packaging") is not None and import_module("packaging.markers").Marker(marker).evaluate(
        {"extra": ""}
    )


def absent(packages: list[str], with_requirements: bool = True) -> list[str]:
    """Those that are not installed. Wheels that were carried to a machine may lack their own requirements."""
    todo, seen, found = list(packages), set(), []
    for package in todo:
        if (name := re.sub(r"[-_.]+", "-", package).lower()) in seen:
            continue
        seen.add(name)
        try:
            requirements = metadata.requires(package) or []
        except metadata.PackageNotFoundError:
            found.append(package)
            continue
        if with_requirements and name != "torch":  # If that lacks one, it says so itself.
            todo += [re.split(r"[^\w.-]", one)[0] for one in requirements if _applies(one)]
    return found


def missing() -> str | None:
    """All at once, since each try may cost a journey."""
    packages, oracles = absent([*NEEDED, *NEEDED_BY_TESTS]), absent(ORACLES, with_requirements=False)
    installs = [packages, oracles and ["--no-deps", *oracles]]
    lines = [f"  {shlex.join([sys.executable, '-m', 'pip', 'install', *one])}" for one in installs if one]
    build = ["torch must be a build for CUDA."] if "torch" in packages else []
    return "\n".join(["Packages are missing. Install them with:", *lines, *build]) if lines else None


def parts(cards: int, rehearse: bool) -> list[Part]:
    race = ["launch/benchmarks/gpu.py", *["--rehearse"] * rehearse]
    pytest = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-m",
        "gpu",
        f"--timeout={_TEST_S}",
    ]
    pytest += ["-p", "xdist.plugin", "-p", "pytest_timeout"]  # The machine's other plugins stay off.
    pytest += ["-o", "failures_at_once=true"]  # Or a part that is stopped would not show their causes.
    pytest += ["--continue-on-collection-errors", *(_REHEARSED if rehearse else ["--for-seconds={seconds}"])]
    workers = min((os.cpu_count() or 1) // _CORES_PER_TEST_WORKER, _MOST_TEST_WORKERS)
    pytest += [f"--numprocesses={workers}", "--maxschedchunk=1"] if workers > 1 else []
    obstacle = "Packages for the tests are missing." if absent(NEEDED_BY_TESTS) else None

    def tests(area: str, share: float, over_gloo: bool = False, **rehearsal: str) -> Part:
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        environment |= {"DISTOPT_REHEARSAL": "1", **rehearsal} if rehearse else {}
        environment |= {"DISTOPT_GPU_BACKEND": "gloo"} if over_gloo else {}
        title = f"Tests of {area}{' over Gloo' * over_gloo}"
        return Part(title, [*pytest, *files_of(TEST_FILES[area])], share, obstacle, environment)

    frameworks = tests("frameworks", 6)
    if lacking := absent(FRAMEWORKS):
        frameworks = replace(frameworks, obstacle=f"It needs {', '.join(lacking)}.", optional=True)
    return [
        Part("The C extension", ["setup.py", "-q", "build_ext", "--inplace"], 2, optional=True),
        Part("The machine", ["-m", "distopt", "doctor"], 1.5),
        Part("AdamW with masters against a copy", [*race, "masters"], 1.5),
        Part("LAMB against fused AdamW", [*race, "lamb"], 1.5),
        Part("Muon against torch's", [*race, "muon"], 1.5),
        *(
            Part(f"GPT-2 on {n} of {cards} cards", [*race, "gpt2", f"--cards={n}"], 2)
            for n in sorted({1, cards})
        ),
        Part("GPT-2 on one sequence", [*race, "gpt2", f"--cards={cards}", "--sequences=1"], 1.5),
        Part("GPT-2 with Muon", [*race, "gpt2-muon", f"--cards={cards}"], 1.5),
        tests("kernels", 3, TRITON_INTERPRET="1"),
        tests("streams, graphs and NCCL", 4),
        tests("training and checkpoints", 4),
        tests("training and checkpoints", 3, over_gloo=True),
        tests("split models", 3),
        *[frameworks] * (not rehearse),  # They do not know the simulated device.
    ]


def run(arguments: list[str], seconds: float, **variables: str) -> tuple[str, str]:
    """How it ended, and what it printed. None of its processes outlives the limit."""
    import psutil

    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | variables | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    # An installation that cannot be written to would be compiled anew in each process.
    environment.setdefault("PYTHONPYCACHEPREFIX", str(ROOT / "build/bytecode"))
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
        usable = f"{seconds * _TESTING_SHARE:.0f}"
        arguments = [argument.replace("{seconds}", usable) for argument in part.arguments]
        seconds = min(seconds * _OVERDRAFT, deadline - start)
        outcome, output = (
            ("NOT RUN", part.obstacle) if part.obstacle else run(arguments, seconds, **part.environment)
        )
        outcomes[part.title] = " ".join(
            [f"{outcome} ({time.monotonic() - start:.0f} s).", *_SUMMARY.findall(output)]
        )
        sections.append(f"## {part.title}\n\n```text\n{output.strip()}\n```")
        print(f"{part.title}: {outcomes[part.title]}", flush=True)
        write()
    return all(part.optional or outcomes[part.title].startswith("passed") for part in todo)


def main(*arguments: str) -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser("launch/run.py gpu", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="for all parts (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU and the simulated device")
    args = parser.parse_args(arguments)
    if args.seconds <= 0:
        parser.error(f"--seconds is {args.seconds}. Give a time above 0.")
    lacking = missing()
    if absent(NEEDED):
        sys.exit(lacking)
    if lacking:
        print(lacking, file=sys.stderr)
    if args.rehearse:
        cards, heading = 2, "# distopt without a GPU\n\nThis is a rehearsal. Its figures say nothing."
    else:
        outcome, output = run(["-W", "ignore", "-c", _LIST_CARDS], 60)
        if outcome != "passed" or not (names := re.findall(f"^{_CARD}(.*)", output, re.MULTILINE)):
            sys.exit(
                f"{output}The torch of {sys.executable} finds no GPU. Run this with a Python whose torch is "
                "built for CUDA, or try the command with --rehearse."
            )
        cards, heading = len(names), f"# distopt on {', '.join(names)}"
    heading += f"\n\n```text\n{lacking}\n```" if lacking else ""
    try:
        passed = run_all(parts(cards, args.rehearse), heading, args.report, start + args.seconds)
    except OSError as error:
        sys.exit(f"{error}. Give --report a file that can be written.")
    except KeyboardInterrupt:
        passed = False
    print(f"The report is in {args.report}.")
    return 0 if passed else 1
