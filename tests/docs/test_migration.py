"""docs/migration.md: each "before" and its "after" train alike, and the old checkpoint comes along."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

from distopt.cli import main
from launch.run import DEEPSPEED_FOLDER
from tests.docs.examples import find, runs
from tests.launch.commands import ROOT, torchrun
from tests.ranks import on_ranks, rank, run
from tests.runtime.oracle import Layerwise, assert_same_weights, build, loss_of

PAGE, RECIPES = "docs/migration.md", "docs/recipes.md"
LOAD = "consume_prefix"


def train(names, steps):
    for step in steps:
        loss_of(names["model"], step, rank()).backward()
        names["optimizer"].step()
        names["optimizer"].zero_grad()


def assert_takes_over(before, after, load, folder):
    old, new, resumed = (code.python(folder, model=build()) for code in (before, after, after))
    train(old, range(2))
    old["optimizer"].consolidate_state_dict(0)
    if rank() == 0:
        torch.save(old["model"].state_dict(), folder / "model.pt")
        torch.save(old["optimizer"].state_dict(), folder / "optimizer.pt")
    dist.barrier()
    module = getattr(resumed["model"], "module", resumed["model"])
    load.python(folder, model=module, optimizer=resumed["optimizer"])
    train(old, range(2, 4))
    train(resumed, range(2, 4))
    train(new, range(4))
    assert_same_weights(module, old["model"].module)
    assert_same_weights(getattr(new["model"], "module", new["model"]), old["model"].module)


@on_ranks(2)
@runs(PAGE, before="import ZeroRedundancyOptimizer", after='lr=1e-3), {"sharded": True}', load=LOAD)
def test_from_zero_redundancy_optimizer(before, after, load, tmp_path):
    assert_takes_over(before, after, load, tmp_path)


@on_ranks(2)
@runs(PAGE, before="import OSS", after='{"sharded": {"stage": 2}}', load=LOAD)
def test_from_fairscale(before, after, load, tmp_path):
    assert_takes_over(before, after, load, tmp_path)


@on_ranks(2)
@runs(PAGE, before="import OSS", after="import build_oss", load=LOAD)
def test_keeping_sharded_data_parallel(before, after, load, tmp_path):
    assert_takes_over(before, after, load, tmp_path)


def convert(command, folder):
    """Runs `distopt convert FILE > TARGET` in this process, which has imported torch already."""
    program, verb, source, redirect, target = command.text.split()
    assert (program, redirect) == ("distopt", ">")
    result = CliRunner().invoke(main, [verb, str(folder / source)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    (folder / target).write_text(result.stdout)
    return result.stdout


def loop(code, folder, steps, model=None):
    def loss_fn(model, step):
        return loss_of(model, step, rank())

    return code.python(folder, model=model or build(dtype=torch.float32), data=steps, loss_fn=loss_fn)


def follow(reference, optimizer, updates, max_norm=None):
    """One process on two ranks' two micro-batches."""
    for update in range(updates):
        losses = [loss_of(reference, 2 * update + micro, other) for micro in range(2) for other in range(2)]
        sum(losses).div(4).backward()
        if max_norm:
            assert torch.nn.utils.clip_grad_norm_(reference.parameters(), max_norm) > max_norm
        optimizer.step()
        optimizer.zero_grad()
    return reference


DEEPSPEED = {
    "config": '"steps_per_print"',
    "command": "convert ds_config.json",
    "after": "optimizer.backward",
}


@runs(RECIPES, shown="# Converted from", **DEEPSPEED)
def test_the_converted_deepspeed_config(config, command, shown, after, tmp_path):
    config.save(tmp_path / "ds_config.json")
    assert convert(command, tmp_path) == shown.text

    def work():
        reference = build()
        follow(reference, torch.optim.AdamW(reference.parameters(), lr=1e-3, weight_decay=0.1), 3, 0.5)
        assert_same_weights(loop(after, tmp_path, range(6), build())["model"], reference)

    run(2, work)


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / DEEPSPEED_FOLDER).is_dir(), reason="`launch/run.py test` installs DeepSpeed")
@runs(RECIPES, before="deepspeed.initialize", export="safe_get_full", **DEEPSPEED)
def test_deepspeed_itself(config, command, before, export, after, tmp_path, monkeypatch):
    """In processes of its own, since importing it patches torch."""
    config.save(tmp_path / "ds_config.json")
    convert(command, tmp_path)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    assert "The runs agree." in torchrun("-m", __name__, tmp_path)


def beside_deepspeed(folder):
    sys.path.append(str(ROOT / DEEPSPEED_FOLDER))
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled, for minutes.
    dist.init_process_group("gloo")
    after = find(RECIPES, DEEPSPEED["after"])
    old = loop(find(RECIPES, "deepspeed.initialize"), folder, range(6))
    assert_same_weights(loop(after, folder, range(6))["model"], old["model"])
    find(RECIPES, "safe_get_full").python(folder, model=old["model"], engine=old["engine"])
    dist.barrier()
    new = loop(after, folder, [])
    find(PAGE, LOAD).python(folder, model=new["model"], optimizer=new["optimizer"])
    train(new, range(6, 10))
    for step in range(6, 10):
        old["engine"].backward(loss_of(old["engine"], step, rank()))
        old["engine"].step()
    assert_same_weights(new["model"], old["model"])
    print("The runs agree.")
    new["optimizer"].close()
    dist.destroy_process_group()


def test_a_converted_gpt_neox_file_decays_only_matrices(tmp_path):
    (tmp_path / "neox.yml").write_text(
        '{"num-layers": 2, "optimizer": {"type": "Adam", "params": {"lr": 0.01}}, "weight-decay": 0.5, '
        '"gradient_accumulation_steps": 2, "gradient_clipping": 0.5, "zero_optimization": {"stage": 1}}'
    )
    (tmp_path / "strategy.yaml").write_text(
        CliRunner().invoke(main, ["convert", f"{tmp_path}/neox.yml"]).stdout
    )
    after = find(RECIPES, DEEPSPEED["after"])

    def work():
        reference = build()
        matrices = [param for param in reference.parameters() if param.ndim > 1]
        others = [param for param in reference.parameters() if param.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others, "weight_decay": 0}]
        follow(reference, torch.optim.AdamW(groups, lr=0.01), 3, 0.5)
        assert_same_weights(loop(after, tmp_path, range(6), build())["model"], reference)

    run(2, work)


@runs(PAGE, config="lars_configs", command="convert fleet.yaml", after="momentum=0.9")
def test_the_converted_paddle_strategy(config, command, after, tmp_path):
    config.save(tmp_path / "fleet.yaml")
    convert(command, tmp_path)

    def work():
        names, reference = after.python(tmp_path, model=build()), build()
        train(names, range(6))
        lars = {"coeff": 0.01, "weight_decay": 0.0005, "exclude": ["*.bias"]}
        momentum = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
        follow(reference, Layerwise(momentum, reference, lambda name: lars), 3)
        assert_same_weights(names["model"], reference)

    run(2, work)


if __name__ == "__main__":
    beside_deepspeed(Path(sys.argv[1]))
