"""`launch/run.py gpu`, as far as it can be run without a GPU."""

import re
import shutil
import sys
import time
import venv
from importlib import metadata

import psutil
import pytest
from packaging.requirements import Requirement

from launch import gpu_report
from launch.gpu_report import Part
from tests import simulated
from tests.launch.commands import ROOT, call, python

HANG = """
import subprocess, sys, time
print("child", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
time.sleep(600)
"""


class Bare:
    """An environment that has only the packages that it is given, which are links into this one."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python, self.given = folder / "bin/python", set()
        (self.site,) = folder.glob("lib/python*/site-packages")

    def give(self, names, with_requirements=True):
        for package in map(metadata.distribution, names):
            if package.name in self.given:
                continue
            self.given.add(package.name)
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (self.site / top).exists():
                    (self.site / top).symlink_to(package.locate_file(top))
            needs = map(Requirement, package.requires or () if with_requirements else ())
            self.give(one.name for one in needs if not one.marker or one.marker.evaluate({"extra": ""}))

    def give_what_it_asks_for(self, checkout):
        """Returns those names."""
        lines = re.findall(r"pip install (.*)", self.gpu(checkout, expect=1))
        for line in lines:
            self.give(line.removeprefix("--no-deps").split(), "--no-deps" not in line)
        return set(" ".join(lines).split())

    def gpu(self, checkout, *arguments, expect=0):
        # Without a C compiler, and with no way to the original.
        variables = {"CC": "false", "PYTHONPATH": ""}
        return call(
            self.python,
            "launch/run.py",
            "gpu",
            *arguments,
            cwd=checkout,
            env=variables,
            expect=expect,
            seconds=900,
        )


@pytest.mark.slow
@pytest.mark.timeout(1000)
def test_a_fresh_checkout_rehearses_every_part_with_only_what_it_asks_for(tmp_path):
    checkout, bare = tmp_path / "checkout", Bare(tmp_path / "environment")
    call("git", "archive", "--prefix=checkout/", f"--output={tmp_path}/tar", "HEAD")
    call("tar", "-xf", "tar", cwd=tmp_path)
    (checkout / "build").mkdir()
    shutil.copy(simulated.device.build(), checkout / "build")  # This only saves its time.
    bare.give(["torch", "triton"])  # A build for CUDA brings the second.
    bare.give(["pydantic"], with_requirements=False)
    assert {"pydantic-core", "pytest", "timm"} <= bare.give_what_it_asks_for(checkout)
    assert "missing" not in bare.gpu(checkout, "--rehearse", "--seconds=3000")
    text = (checkout / "gpu-report.md").read_text(encoding="utf-8")
    assert "its extension was not built" in " ".join(text.split())
    assert len(re.findall(r"^- Tests of .* \d+ passed", text, re.MULTILINE)) == 5
    assert "This is a rehearsal" in text and text.count("The losses agree") == 4
    assert len(re.findall(r"^- .* The target is .*: (met|MISSED)", text, re.MULTILINE)) == 7


def test_it_asks_for_all_that_distopt_needs():
    listed = re.search(
        r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text("utf-8"), re.S | re.M
    )
    assert re.findall(r'"([\w.-]+)', listed[1]) == gpu_report.NEEDED


def test_what_the_driver_prints_is_no_card(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_report, "run", lambda *_: ("passed", "Warning: old driver\ncard: H100\n"))
    monkeypatch.setattr(gpu_report, "parts", lambda cards, _: [] if cards == 1 else None)
    assert gpu_report.main(f"--report={tmp_path}/report.md") == 0
    assert (tmp_path / "report.md").read_text(encoding="utf-8").startswith("# distopt on H100\n")


def test_it_goes_on_after_a_failure_and_after_a_hang_whose_processes_it_ends(tmp_path):
    parts = [
        Part("fails", ["-c", "1 / 0"], 100),
        Part("hangs", ["-c", HANG], 1),
        Part("lacks a package", [], 1, "pip install no-such-package"),
        Part("works", ["-c", "print('It is fast. The target is 1: met.')"], 20),
    ]
    assert not gpu_report.run_all(parts, "# Title", tmp_path / "report.md", time.monotonic() + 88)
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert re.findall(r"^- .*?: (\w+)", text, re.MULTILINE) == ["FAILED", "STOPPED", "NOT", "passed"]
    assert "ZeroDivisionError" in text and "pip install no-such-package" in text
    assert text.count("The target is 1: met.") == 2
    child = int(re.search(r"child (\d+)", text)[1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_failure_shows_its_cause_although_a_later_test_ends_the_process(tmp_path):
    tests = "import os\ndef test_a(): assert 6 * 7 == 41\ndef test_b(): os._exit(1)"
    (tmp_path / "test_it.py").write_text(tests)
    options = ["-p", "tests.conftest", "-o", "failures_at_once=true", str(tmp_path)]
    assert "assert (6 * 7) == 41" in gpu_report.run(["-m", "pytest", *options], 120)[1]


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path):
    output = python(ROOT / "launch/run.py", "gpu", expect=1, cwd=tmp_path)
    assert f"The torch of {sys.executable} finds no GPU" in output and not list(tmp_path.iterdir())


def test_a_report_that_cannot_be_written_is_named_before_any_part_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_report, "run", None)
    with pytest.raises(SystemExit, match=r"absent.*Give --report"):
        gpu_report.main("--rehearse", f"--report={tmp_path}/absent/report.md")


def test_it_lists_every_file_that_has_gpu_tests():
    marked = re.compile(
        r"mark[.]gpu\b|[@ ](on_(accelerators|(real_|sparse_)?devices)[(]|each_((real_)?device|place)\n)"
    )
    files = {path for path in ROOT.glob("tests/**/test_*.py") if marked.search(path.read_text("utf-8"))}
    assert files == {
        ROOT / name for text in gpu_report.TEST_FILES.values() for name in gpu_report.files_of(text)
    }
