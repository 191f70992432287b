"""A run that is saved and loaded goes on as if nothing had happened, on any world size."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import distopt
from distopt.checkpoint import contents
from tests.checkpoint.runs import (
    APART,
    BF16,
    MASTERS,
    MIRROR,
    NO_SHARE,
    SETUPS,
    SHARDED,
    Run,
    Zoo,
    assert_identical,
)
from tests.ranks import each_device, on_devices, rank, run, world
from tests.runtime.oracle import (
    FORWARD,
    OPTIMIZERS,
    STAGE_2,
    Pair,
    assert_replicas_identical,
    build,
    everyones,
    loss_of,
)


@on_devices(2)
@pytest.mark.parametrize("setup", SETUPS | APART)
def test_a_resumed_run_is_bit_identical(setup, tmp_path):
    options = (SETUPS | APART)[setup]
    first = Run(**options)
    fresh = first.save(tmp_path)
    later = first.train().save(tmp_path)
    expected = first.train().everything()
    second = Run(**options, seed=1)
    # The second time, this is a step back, over state that was not there yet.
    for path, updates in ((later, 3), (fresh, 6)):
        second.load(path)
        assert second.optimizer.last_step.update_count == 6 - updates
        assert_identical(second.train(updates).everything(), expected)
        assert second.optimizer.last_step.loss_scale == first.optimizer.last_step.loss_scale


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@each_device
def test_three_ranks_resume_on_two_one_and_four_like_one_plain_process(on, optimizer, tmp_path):
    def save():
        pair = Pair(STAGE_2, optimizer)
        pair.train()
        distopt.save(tmp_path, pair.model, pair.optimizer, extra={"epoch": 5}, rank_extra=rank())
        return pair.reference.state_dict(), pair.plain.state_dict()

    def resume(strategy):
        pair = Pair(strategy, optimizer, model=build(seed=1))
        pair.reference.load_state_dict(weights)
        pair.plain.load_state_dict(state)
        loaded = distopt.load(distopt.latest(tmp_path), pair.model, pair.optimizer)
        assert loaded.extra == {"epoch": 5} and loaded.rank_extra == (rank() if world() == 3 else None)
        pair.train(start=3)

    weights, state = run(3, save, on=on)[0]
    run(2, lambda: resume(FORWARD | {"bucket_mb": 1, "kernel": "foreach"}), on=on)
    run(1, lambda: resume({"kernel": "reference"}), on=on)
    run(4, lambda: resume(SHARDED | {"ranks": {1: {"sharded": {"share": 3}}}}), on=on)
    run(3, lambda: resume({}), on=on)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup", ["stage2", "masters", "mirror", "sparse", "unknown-masters", "several", "ema", "unknown-ema"]
)
@each_device
def test_every_bit_arrives_in_another_plan_and_memory_format(on, setup, tmp_path):
    options = SETUPS[setup]
    with_state = {key: value for key, value in options["strategy"].items() if key in ("precision", "ema")}

    def save():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(contents, "CHUNK_BYTES", 200)
            first = Run(**options).train(5).level()
            first.save(tmp_path)
        return first.whole()

    def load(strategy, order):
        second = Run(**options | {"strategy": strategy | with_state}, order=order, seed=1)
        second.load(distopt.latest(tmp_path))
        assert_identical(second.whole(), expected)
        second.train(1).optimizer.check_replicas()

    expected = run(3, save, on=on)[0]
    run(2, lambda: load(SHARDED | {"bucket_mb": 0.0005}, torch.contiguous_format), on=on)
    run(2, lambda: load(MIRROR, torch.channels_last), on=on)
    run(3, lambda: load(NO_SHARE | {"bucket_mb": 1}, torch.contiguous_format), on=on)
    run(1, lambda: load({}, torch.contiguous_format), on=on)


@on_devices(2)
@pytest.mark.parametrize("setup", ["masters", "unknown-masters"])
def test_a_layer_that_was_thawed_keeps_its_state(setup, tmp_path):
    first = Run(**SETUPS[setup]).train(1)
    first.module.frozen.requires_grad_(True)
    path = first.train(2).save(tmp_path)
    expected = first.train(2).everything()
    second = Run(**SETUPS[setup], seed=1)
    second.load(path)
    second.module.frozen.requires_grad_(True)
    assert_identical(second.train(2).everything(), expected)


@on_devices(2)
def test_masters_can_be_turned_on_and_off(tmp_path):
    with_masters, without = Run(SHARDED | MASTERS, **BF16).train(), Run(SHARDED, **BF16, seed=1)
    expected = with_masters.whole()
    without.load(with_masters.save(tmp_path))
    with_masters.load(without.save(tmp_path))
    key = [name for name, _ in without.module.named_parameters()].index("wide.weight")
    entry = with_masters.whole()["state"][key]
    assert torch.equal(entry["exp_avg"], expected["state"][key]["exp_avg"].bfloat16().float())
    assert torch.equal(entry["master_weight"].cpu(), expected["model"]["wide.weight"].float().cpu())


@on_devices(2)
def test_state_follows_the_name_and_added_groups_resume(tmp_path):
    def start(order, added):
        model = build(seed=order)
        params = [*model.first.parameters(), *model.second.parameters()][::order]
        optimizer = distopt.wrap(model, OPTIMIZERS["adamw"](params), SHARDED)
        if added:
            optimizer.add_param_group({"params": list(model.head.parameters()), "lr": 0.1})
        return model, optimizer

    def train(model, optimizer, step):
        loss_of(model, step, rank()).backward()
        optimizer.step()
        model.zero_grad()

    model, optimizer = start(1, added=False)
    train(model, optimizer, 0)
    optimizer.add_param_group({"params": list(model.head.parameters()), "lr": 0.03})
    train(model, optimizer, 1)
    path = distopt.save(tmp_path, model, optimizer)
    with pytest.raises(distopt.CheckpointError, match=r"also has head\.bias.*add_param_group"):
        distopt.load(path, *start(1, added=False))
    other = start(-1, added=True)
    distopt.load(path, torch.compile(other[0], backend="eager"), other[1])
    train(model, optimizer, 2)
    train(*other, 2)
    assert_identical(other[0].state_dict(), model.state_dict())


@each_device
def test_drifted_replicas_are_averaged_where_they_cannot_stay_apart(on, tmp_path):
    def save():
        first = Run({"local_sgd": {"steps": 4}}, "sgd").train()
        first.save(tmp_path)
        return first.everything()

    def load(strategy):
        second = Run(strategy, "sgd", seed=1)
        second.load(distopt.latest(tmp_path))
        assert_replicas_identical(second.module)
        torch.testing.assert_close(second.module.wide.weight.cpu(), sum(weights) / 3)
        assert torch.equal(second.module.never.weight.cpu(), saved[0]["model"]["never.weight"])

    saved = run(3, save, on=on)
    weights = [own["model"]["wide.weight"] for own in saved]
    assert not torch.equal(*weights[:2])
    run(3, lambda: load(SHARDED), on=on)
    run(2, lambda: load({"local_sgd": {"steps": 4}}), on=on)


@each_device
def test_parameters_that_each_rank_has_for_itself_need_the_same_world_size(on, tmp_path):
    def load():
        with pytest.raises(distopt.CheckpointError, match=r"its own conv\.weight.*on 2 ranks"):
            Run(**APART["ignored"]).load(path)

    path = run(2, lambda: Run(**APART["ignored"]).train().save(tmp_path), on=on)[0]
    run(3, load, on=on)


@on_devices(2)
def test_loading_while_grad_is_set_and_under_a_scheduler_built_later(tmp_path):
    first = Run().train()
    path = first.save(tmp_path)
    expected = first.train(2).everything()
    model = Zoo()
    optimizer = distopt.wrap(model, OPTIMIZERS["adamw"](model.parameters()), SHARDED)
    model(late=True).backward()
    loaded = distopt.load(path, model, optimizer)
    optimizer.zero_grad()
    # With `last_epoch`, a scheduler insists on the `initial_lr` of the groups.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step), last_epoch=2)
    torch.set_rng_state(loaded.rank_extra)
    for step in (3, 4):
        model(late=step >= 4).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert_identical(dict(model.state_dict()), expected["model"])


@on_devices(2)
def test_random_states_of_python_and_numpy_can_be_extras(tmp_path):
    pair = Pair()
    pair.optimizer.param_groups[0]["lr"] = np.cos(1.0)
    np.random.seed(rank())
    own = {"numpy": np.random.get_state(), "python": random.getstate(), "none": np.zeros((0, 2))}
    path = distopt.save(tmp_path, pair.model, pair.optimizer, rank_extra=own)
    expected = np.random.rand(), random.random()
    loaded = distopt.load(path, pair.model, pair.optimizer)
    np.random.set_state(loaded.rank_extra["numpy"])
    random.setstate(loaded.rank_extra["python"])
    assert (np.random.rand(), random.random()) == expected and loaded.extra is None
    assert pair.optimizer.param_groups[0]["lr"] == np.cos(1.0)


@on_devices(3)
@pytest.mark.parametrize("strategy", [{}, SHARDED], ids=["plain", "sharded"])
def test_each_rank_writes_an_equal_part_and_nothing_twice(strategy, tmp_path):
    model = nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 100))
    optimizer = distopt.wrap(model, torch.optim.Adam(model.parameters()), strategy)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contents, "CHUNK_BYTES", 100_000)
        path = distopt.save(tmp_path, model, optimizer)
    part = sum(param.nbytes for param in model.parameters())
    sizes = [file.stat().st_size for file in path.glob("*.distcp")]
    assert len(sizes) == 3 and all(0.9 * part < size < 1.1 * part for size in sizes), sizes


@on_devices(2)
def test_torch_reads_a_checkpoint_by_itself(tmp_path):
    first = Run().train()
    path, expected = first.save(tmp_path), first.whole()
    assert len(set(everyones(path))) == 1
    key = [name for name, _ in first.module.named_parameters()].index("conv.weight")
    model = {name: value for name, value in Zoo().state_dict().items() if name != "_extra_state"}
    target = {"model": copy.deepcopy(model), "optimizer.state.conv.weight.exp_avg": torch.zeros(7, 3, 3, 3)}
    dcp.load(target, checkpoint_id=path)
    assert_identical(target["model"], everyones({name: expected["model"][name].cpu() for name in model})[0])
    assert torch.equal(target["optimizer.state.conv.weight.exp_avg"], expected["state"][key]["exp_avg"].cpu())
