"""A checkpoint of each format loads for good, and the command line reads it."""

import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import distopt
from distopt.cli import main
from tests.checkpoint import format_1, format_2, format_5
from tests.checkpoint.runs import APART, SETUPS, Run, Zoo, assert_identical, on_first_rank
from tests.checkpoint.test_damage import flip
from tests.ranks import on_ranks, rank, run, world

FIXTURE = Path(__file__).parent / "format-1"


def command(*arguments, expect=0):
    result = CliRunner().invoke(main, ["checkpoint", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.output


def read(path):
    assert not torch.serialization.get_unsafe_globals_in_checkpoint(path)
    assert b"distopt." not in path.read_bytes()
    return torch.load(path, weights_only=True)


@on_ranks(1, 2, 3)
def test_a_checkpoint_of_format_1_loads():
    model, optimizer = format_1.start()
    loaded, same = distopt.load(FIXTURE, model, optimizer), world() == 2
    assert loaded.extra == {"epoch": 3} and model.seen == 7 + rank() * same
    assert (
        loaded.rank_extra["order"].tolist() == [rank(), rank() + 1, rank() + 2]
        if same
        else not loaded.rank_extra
    )
    format_1.step(model, optimizer)
    optimizer.consolidate_state_dict(0)
    if rank() == 0:
        saved = optimizer.state_dict()
        # By hand: the gradient is constant, so the momentum is 1, 1.5 and 1.75 times it.
        assert torch.equal(saved["state"][0]["momentum_buffer"], 1.75 * format_1.slopes())
        assert torch.equal(saved["state"][0]["master_weight"], -4.25 * format_1.slopes())
        assert saved["distopt"]["update_count"] == saved["distopt"]["clean_updates"] == 3
    moved = sum((1 - 0.99**step) ** -0.5 for step in (1, 2, 3))
    torch.testing.assert_close(model.other.detach(), torch.full((4,), -moved))


@on_ranks(1, 3)
def test_a_checkpoint_of_format_2_loads():
    model, optimizer = format_2.start()
    distopt.load(FIXTURE.with_name("format-2"), model, optimizer)
    optimizer.consolidate_state_dict(0)
    if rank() == 0:
        (adam, rows), g = optimizer.state_dict()["state"].values(), format_2.slopes()
        # By hand, after one step. A code is at most one step from the root of its value.
        torch.testing.assert_close(adam["exp_avg"], g / 2, rtol=0.02, atol=0.2)
        torch.testing.assert_close(adam["exp_avg_sq"], g * g / 4, rtol=0.05, atol=0.1)
        torch.testing.assert_close(adam["master_weight"], -0.1 * g.sign())
        assert torch.equal(rows["sum"], torch.arange(40.0) ** 2)
        assert "format:     2" in command("inspect", FIXTURE.with_name("format-2"))


@on_ranks(1, 3)
def test_a_checkpoint_of_format_5_loads():
    model, optimizer = format_5.start()
    assert distopt.load(FIXTURE.with_name("format-5"), model, optimizer).extra == {"epoch": 1}
    format_5.step(model, optimizer)
    assert torch.equal(model["weight"], -2.5 * format_5.slopes())
    assert "left out:   2 frozen entries" in command("inspect", FIXTURE.with_name("format-5"))


@on_ranks(2)
def test_an_altered_file_of_an_old_format_is_found(tmp_path):
    copy = tmp_path / "copy"
    on_first_rank(lambda: flip(shutil.copytree(FIXTURE, copy) / "__1_0.distcp"))
    with pytest.raises(distopt.CheckpointError, match=r"__1_0\.distcp was altered"):
        distopt.load(copy, *format_1.start())


def test_inspect_describes_a_checkpoint_and_finds_damage(tmp_path):
    output = command("inspect", FIXTURE, "--tensors")
    for fact in (
        "world size: 2",
        "updates:    2",
        "sgd, 1 parameters; lr=1.0",
        "RMSprop",
        "loss scale: 65536",
    ):
        assert fact in output
    assert "wide: [3, 5, 3, 3] bfloat16; state: master_weight, momentum_buffer, step" in output
    copy = shutil.copytree(FIXTURE, tmp_path / "checkpoint-000004")
    flip(copy / "__1_0.distcp")
    assert "checkpoint-000004" in command("inspect", tmp_path, "--no-verify")
    assert "__1_0.distcp was altered" in command("inspect", tmp_path, expect=1)
    assert "was altered" in command("export", copy, tmp_path / "out", expect=1)
    assert "no distopt checkpoint" in command("inspect", tmp_path / "nothing", expect=1)


@pytest.mark.parametrize("setup", ["stage1", "stage2", "no-share", "masters", "unknown-masters"])
def test_export_gives_the_consolidated_state_as_plain_files(setup, tmp_path):
    def save():
        first = Run(**SETUPS[setup]).train()
        first.save(tmp_path)
        return first.whole()

    expected = run(3, save)[0]
    command("export", tmp_path, tmp_path / "out")
    assert_identical(dict(read(tmp_path / "out/model.pt")), expected.pop("model"))
    expected["state"] = {key: entry for key, entry in expected["state"].items() if entry}
    assert_identical(read(tmp_path / "out/optimizer.pt"), expected)
    assert "model.pt exists" in command("export", tmp_path, tmp_path / "out", expect=1)


def test_export_gives_each_optimizer_of_a_list_its_own_file(tmp_path):
    command("export", FIXTURE, tmp_path)
    params = [torch.nn.Parameter(value) for value in read(tmp_path / "model.pt").values() if value.ndim]
    sgd, rmsprop = torch.optim.SGD(params[:1]), torch.optim.RMSprop(params[1:])
    sgd.load_state_dict(read(tmp_path / "optimizer-0.pt"))
    rmsprop.load_state_dict(read(tmp_path / "optimizer-1.pt"))
    assert torch.equal(sgd.state[params[0]]["momentum_buffer"], (1.5 * format_1.slopes()).bfloat16())
    assert rmsprop.state[params[1]]["step"] == 2 and sgd.param_groups[0]["momentum"] == 0.5


def test_export_takes_one_ranks_own_weights_on_request(tmp_path):
    def save():
        first = Run(**APART["ignored"]).train()
        first.save(tmp_path)
        return first.everything()["model"]

    expected = run(2, save)
    assert "Choose one with --rank" in command("export", tmp_path, tmp_path / "out", expect=1)
    assert "no rank 2" in command("export", tmp_path, tmp_path / "out", "--rank", 2, expect=1)
    command("export", tmp_path, tmp_path / "out", "--rank", 1)
    model = Zoo()
    model.load_state_dict(read(tmp_path / "out/model.pt"))
    assert_identical(dict(model.state_dict()), expected[1])
