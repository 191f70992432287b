"""Run the demo or the tests from a fresh checkout, with nothing installed but Python. Or try a GPU.

    python3 launch/run.py demo [--nproc N] [--strategy FILE] [--steps N]
    python3 launch/run.py test [pytest's arguments]
    python3 launch/run.py gpu [--report FILE] [--seconds N] [--rehearse]

The first `demo` or `test` creates .venv in the checkout and installs what is needed there.
`gpu` installs nothing: it runs the GPU races and tests on the torch of the Python that starts it.
`test` leaves out the slow tests, unless you select tests with a path, -k or -m, as in `-m slow`.
DISTOPT_TORCH chooses another release of torch for .venv.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
OLDEST_PYTHON = (3, 10)
TORCH = f"torch=={os.environ.get('DISTOPT_TORCH') or '2.13.0'}"
BUILD_INPUTS = ("pyproject.toml", "setup.py", "distopt/kernels/csrc/*")
# The slow tier puts this folder first on PYTHONPATH, and runs the Hugging Face tests again.
OLD_RELEASES_FOLDER = ".venv/old-releases"
OLD_RELEASES = [
    "transformers==4.57.1",
    "accelerate==1.10.1",
    # That transformers imports these, and does not work with their newest releases.
    "huggingface-hub==0.36.2",
    "tokenizers==0.22.2",
    "datasets==4.1.1",
    "peft==0.17.1",
]
# Frameworks import DeepSpeed if they find it, and it patches torch. So only its own test has it on its path.
DEEPSPEED_FOLDER = ".venv/deepspeed"
DEEPSPEED = ["deepspeed==0.20.4", "einops", "hjson", "msgpack", "ninja", "py-cpuinfo"]

# The arguments of each `pip install` that a command needs.
INSTALLS = {
    "demo": [[TORCH, "--editable", "."]],
    "test": [
        [TORCH, "--editable", ".[dev]"],
        # The tests use only timm's optimizers, and its dependency torchvision could replace the pinned torch.
        ["--no-deps", "timm"],
        ["--no-deps", "--target", OLD_RELEASES_FOLDER, *OLD_RELEASES],
        ["--no-deps", "--target", DEEPSPEED_FOLDER, *DEEPSPEED],
        ["--no-deps", "--target", ".venv/bitsandbytes", "bitsandbytes"],  # For the same reason.
    ],
}


def has_pip() -> bool:
    return PYTHON.exists() and subprocess.call([PYTHON, "-c", "import pip"], stderr=subprocess.DEVNULL) == 0


def create_environment() -> None:
    print(f"Creating {VENV}", file=sys.stderr)
    try:
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(
            f"Could not create {VENV}: {error}\n"
            "Check that the folder is writable. On Debian and Ubuntu, install python3-venv."
        )


def set_up(command: str) -> None:
    """Install what `command` needs, unless that was done for this place, requirements and C code."""
    files = sorted(path for pattern in BUILD_INPUTS for path in ROOT.glob(pattern))
    wanted = repr((ROOT, INSTALLS[command])).encode() + b"".join(path.read_bytes() for path in files)
    digest = hashlib.sha256(wanted).hexdigest()
    stamp = VENV / f"ready-for-{command}"
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == digest:
        return
    if not has_pip():
        create_environment()
    for arguments in INSTALLS[command]:
        print(f"Installing {' '.join(arguments)}", file=sys.stderr)
        if "--target" in arguments:  # pip would keep what an earlier installation left there.
            shutil.rmtree(ROOT / arguments[arguments.index("--target") + 1], ignore_errors=True)
        pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        if subprocess.call([*pip, *arguments], cwd=ROOT) != 0:
            sys.exit("The installation failed. Remove the cause that pip names above, and run this again.")
    stamp.write_text(digest)


def main(command: str = "", *arguments: str) -> int:
    if command in ("-h", "--help"):
        print(__doc__)
        return 0
    if command not in (*INSTALLS, "gpu"):
        sys.exit(f"The first argument must be demo, test or gpu.\n\n{__doc__}")
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("distopt needs Python {}.{} or newer. Run this script with one.".format(*OLDEST_PYTHON))
    if command == "gpu":
        import gpu_report

        return gpu_report.main(*arguments)
    set_up(command)
    signal.signal(signal.SIGINT, lambda *_: None)  # The child gets Ctrl-C too, and decides when to end.
    if command == "demo":
        return subprocess.call([PYTHON, "-m", "distopt", "demo", *arguments])
    # Three keep two cores busy, since ranks often wait for each other.
    return subprocess.call([PYTHON, "-m", "pytest", "--numprocesses=3", *arguments], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
