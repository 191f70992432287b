"""Which tests a command line runs, and that .ci/run runs and heeds them all."""

import shutil
import sys

import pytest

from tests.launch.commands import ROOT, call

TESTS = """
import pytest

def test_quick():
    print("ran quick")

@pytest.mark.slow
def test_long():
    print("ran long")
"""


@pytest.fixture
def project(tmp_path):
    """This project's pytest settings and CI script, around one test of each tier."""
    for name in ("pyproject.toml", "tests/conftest.py", ".ci/run"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "tests/test_two.py").write_text(TESTS)
    (tmp_path / "launch").mkdir()
    (tmp_path / "launch/run.py").write_text(
        "import sys, pytest\nsys.exit(pytest.main(['-p', 'xdist', '-p', 'timeout', '-rP', *sys.argv[2:]]))"
    )
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for tool in ("ruff", "mypy"):
        (tmp_path / ".venv/bin" / tool).symlink_to(shutil.which("true"))
    return tmp_path


def ran(project, *command, expect=0):
    output = call(*command, cwd=project, expect=expect, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    return {line.removeprefix("ran ") for line in output.splitlines() if line.startswith("ran ")}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--numprocesses=1 -x", {"quick"}),
        ("--numprocesses=1 tests/test_two.py", {"quick", "long"}),
        ("-m slow", {"long"}),
        ("-k long", {"long"}),
    ],
)
def test_only_a_run_that_selects_nothing_leaves_out_the_slow_tests(project, arguments, expected):
    assert ran(project, sys.executable, "launch/run.py", "test", *arguments.split()) == expected


TABLE = """
import pytest

@pytest.mark.mostly_slow
@pytest.mark.parametrize("row", "abcdefgh")
@pytest.mark.parametrize("column", "1234")
def test_table(row, column):
    print("ran", row + column)
"""


def test_the_tiers_divide_a_table_and_the_fast_one_has_every_value(project):
    (project / "tests/test_two.py").write_text(TABLE)
    fast = ran(project, sys.executable, "launch/run.py", "test", "--numprocesses=2")
    slow = ran(project, sys.executable, "launch/run.py", "test", "-m", "slow")
    assert len(fast | slow) == len(fast) + len(slow) == 32 and 8 <= len(fast) < 16
    assert set("".join(fast)) == set("abcdefgh1234")


def test_ci_runs_both_tiers_and_passes_its_arguments_on(project):
    assert ran(project, "bash", ".ci/run") == {"quick", "long"}
    assert ran(project, "bash", ".ci/run", "-m", "not slow") == {"quick"}


@pytest.mark.parametrize("name", ["quick", "long"])
def test_ci_fails_if_either_tier_does(project, name):
    (project / "tests/test_two.py").write_text(TESTS.replace(f'print("ran {name}")', "assert False"))
    ran(project, "bash", ".ci/run", expect=1)


SKIPS = {
    "in the test": "def test_it(): pytest.skip('no reason')",
    "by a mark": "@pytest.mark.skipif(True, reason='no reason')\ndef test_it(): pass",
    "of the file": "pytest.skip('no reason', allow_module_level=True)",
}


@pytest.mark.parametrize("skip", SKIPS)
def test_ci_fails_on_a_skip_unless_it_is_listed_with_its_reason(project, skip):
    (project / "tests/test_skip.py").write_text(f"import pytest\n{SKIPS[skip]}")
    for line, passes in (("tests/test_skip.py*: another reason", False), ("tests/test_skip.py*: no *", True)):
        status = 0 if passes else 2 if skip == "of the file" else 1
        ran(project, "bash", ".ci/run", "-o", f"listed_skips={line}", expect=status)


TIMED = """
import pytest, time

@pytest.mark.parametrize("case", range(3))
def test_a(case): print("ran a", case)

@pytest.mark.parametrize("case", range(3))
def test_b(case):
    print("ran b", case)
    time.monotonic = lambda: float("inf")
"""


def test_with_little_time_each_test_has_one_case_before_any_has_a_second(project):
    (project / "tests/test_two.py").write_text(TIMED)
    cases = ran(project, sys.executable, "launch/run.py", "test", "--for-seconds=1000")
    assert sorted(case[0] for case in cases) == ["a", "b"]
