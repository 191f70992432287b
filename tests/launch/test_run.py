"""launch/run.py, with its child processes recorded instead of run."""

import pytest

from launch import run


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The commands that were started, each as its words after `python -m`."""
    started = []

    def call(command, **options):
        started.append(" ".join(command[2:]))
        return 0

    (tmp_path / "pyproject.toml").write_text("one")
    (tmp_path / "python").touch()
    for name, path in {"ROOT": tmp_path, "VENV": tmp_path, "PYTHON": tmp_path / "python"}.items():
        monkeypatch.setattr(run, name, path)
    monkeypatch.setattr(run.subprocess, "call", call)
    monkeypatch.setattr(run.signal, "signal", lambda *_: None)
    return started


def installs(calls):
    return [call for call in calls if call.startswith("pip install")]


def test_a_second_run_installs_nothing_and_passes_its_arguments_on(calls):
    run.main("test")
    assert len(installs(calls)) == 5
    calls.clear()
    run.main("test", "-k", "lars")
    assert calls == ["pytest --numprocesses=3 -k lars"]


def test_the_old_releases_go_into_an_emptied_folder_of_their_own(calls, tmp_path):
    stale = tmp_path / run.OLD_RELEASES_FOLDER / "transformers-4.0.0.dist-info"
    stale.mkdir(parents=True)
    run.main("demo")
    assert stale.exists()
    run.main("test")
    assert not stale.exists()
    assert "--no-deps --target .venv/old-releases transformers==" in "\n".join(installs(calls))


@pytest.mark.parametrize("changed", ["pyproject.toml", "distopt/kernels/csrc/job.c"])
def test_changed_requirements_or_c_code_are_installed(calls, changed, tmp_path):
    run.main("demo")
    (tmp_path / changed).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / changed).write_text("two")
    run.main("demo", "--steps=5")
    assert len(installs(calls)) == 2
    assert calls[-1] == "distopt demo --steps=5"


def test_a_failed_installation_is_tried_again(calls, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(run.subprocess, "call", lambda command, **_: int("install" in command))
        with pytest.raises(SystemExit, match="installation failed"):
            run.main("demo")
    run.main("demo")
    assert len(installs(calls)) == 1


def test_an_unknown_command_installs_nothing(calls):
    with pytest.raises(SystemExit, match="demo, test or gpu"):
        run.main("tests")
    assert calls == []
