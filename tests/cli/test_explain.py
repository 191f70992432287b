import pytest
from click.testing import CliRunner

from distopt.cli import main
from tests.launch.commands import CONFIGS, python


def explain(*arguments):
    return CliRunner().invoke(main, ["explain", *map(str, arguments)], catch_exceptions=False)


def test_help_does_not_import_torch():
    output = python("-X", "importtime", "-m", "distopt", "--help")
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "click" in imported and "torch" not in imported
    assert all(f"\n  {command} " in output for command in ("demo", "doctor", "explain"))


@pytest.mark.parametrize("world_size", [1, 2, 4096])
@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_every_config_is_accepted_without_a_warning(config, world_size):
    result = explain(config, "--world-size", world_size)
    assert result.exit_code == 0, result.output
    assert "warning" not in result.output.lower()


def test_each_rank_gets_its_own_chain(tmp_path):
    path = tmp_path / "s.yaml"
    path.write_text("sharded: true\nranks:\n  node:1: {overlap: true}\n  9: {overlap: true}\n")
    lines = explain(path, "--world-size=4", "--nproc-per-node=2").output.splitlines()
    (first_node,) = (line for line in lines if "ranks 0-1" in line)
    (second_node,) = (line for line in lines if "ranks 2-3" in line)
    assert "sharded" in first_node and "overlap" not in first_node
    assert "sharded" in second_node and "overlap" in second_node
    assert any("s.yaml:4: the selector '9' matches no rank" in line for line in lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nsharded: {stag: 2}", "s.yaml:2: sharded.stag: unknown key. Did you mean 'stage'?"),
        ("ranks:\n  0: {lars: true}", "s.yaml:2"),
    ],
    ids=["invalid", "refused"],
)
def test_a_bad_strategy_is_an_error_message(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    result = explain(tmp_path / "s.yaml", "--world-size=2")
    assert result.exit_code == 1
    assert result.output.startswith("Error: ") and message in result.output
