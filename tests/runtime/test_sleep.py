"""`asleep()` frees the device between two updates, and changes no bit of the run."""

import contextlib
import gc

import pytest
import torch
from torch import nn

import distopt
from tests.places import own_device
from tests.ranks import on_devices, on_simulated, rank
from tests.runtime.oracle import FAST, OPTIMIZERS, Pair, possible_here
from tests.runtime.oracle import loss_of as plain_loss
from tests.runtime.test_state_edits import saved
from tests.simulated.device import allocated_bytes
from tests.split.layouts import whole


def muon(params):
    params = list(params)
    return [
        distopt.optim.Muon([p for p in params if p.ndim > 1]),
        torch.optim.AdamW([p for p in params if p.ndim < 2]),
    ]


MASTERS = {"precision": {"master_weights": True}}
SETUPS = {
    "plain": ({}, "adamw", torch.float32),
    "fast": (FAST | {"ema": True, "clip": {"max_norm": 0.1}}, "adamw", torch.float32),
    "zero3": ({"sharded": {"stage": 3}} | MASTERS, "adamw", torch.bfloat16),
    "compact": (FAST | {"precision": {"master_weights": "packed", "state": "int8"}}, "adamw", torch.bfloat16),
    "unknown": (FAST | MASTERS, torch.optim.RMSprop, torch.bfloat16),
    "muon": (FAST, muon, torch.float32),
    "compress": (FAST | {"compress": {"gradients": "int8", "weights": "int8"}}, "adamw", torch.float32),
    "accumulate": ({"accumulate": {"steps": 2}}, "adamw", torch.float32),
    "backward": ({"sharded": {"stage": 2}, "overlap": True}, "adamw", torch.float32),
}


def start(setup, width=24):
    strategy, rule, dtype = SETUPS[setup]
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(3))).to(own_device(), dtype)
    return model, distopt.wrap(model, OPTIMIZERS.get(rule, rule)(model.parameters()), possible_here(strategy))


def loss_of(model, step):
    x = torch.randn(4, model[0].in_features, generator=torch.Generator().manual_seed(10 * step + rank()))
    return model(x.to(own_device(), model[0].weight.dtype)).float().square().mean()


def update(model, optimizer, step):
    for part in range(2):
        loss_of(model, 2 * step + part).backward()
        optimizer.step()
        optimizer.zero_grad()


@on_devices(2)
@pytest.mark.parametrize("setup", SETUPS)
def test_a_run_with_sleeps_has_the_same_bits(setup):
    def trained(sleeps):
        (model, optimizer), losses = start(setup), []
        for step in range(3):
            update(model, optimizer, step)
            held = [one for one in optimizer.state[model[0].bias].values() if one.ndim]
            with optimizer.asleep() if sleeps else contextlib.nullcontext(), torch.no_grad():
                losses.append(loss_of(model, 99).item())
            held[0].mul_(0.5)  # It still follows the state.
        return (
            losses,
            [whole(param).cpu() for param in model.parameters()],
            saved(optimizer.state_dict())["state"],
        )

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


@on_simulated(2)
@pytest.mark.parametrize("setup", SETUPS)
def test_next_to_nothing_of_distopts_stays_on_the_device(setup):
    def allocated():
        gc.collect()
        torch.accelerator.synchronize()
        return allocated_bytes()

    before = allocated()
    model, optimizer = start(setup, 1024)
    for step in range(2):
        update(model, optimizer, step)
    state = optimizer.plan.state_bytes[rank()]
    weights = sum(param.nbytes for param in model.parameters()) // (2 if setup == "zero3" else 1)
    assert optimizer.state[model[0].weight] and allocated() - before >= weights + state
    with optimizer.asleep():
        assert allocated() - before - weights < 0.01 * state


@on_devices(2)
def test_only_between_updates_and_nothing_trains_inside():
    pair = Pair(FAST, "adamw")
    plain_loss(pair.model, 0).backward()
    with pytest.raises(distopt.DistoptError, match=r"Call step\(\) before asleep"), pair.optimizer.asleep():
        pass
    pair.optimizer.zero_grad()
    with pair.optimizer.asleep():
        for call in (plain_loss(pair.model, 0).backward, pair.optimizer.step, pair.optimizer.state_dict):
            with pytest.raises(distopt.DistoptError, match=r"Leave the `with optimizer.asleep\(\):` block"):
                call()
    pair.train()


@on_devices(2)
def test_a_rank_that_sleeps_still_serves_its_part():
    pair = Pair(FAST, "adamw")
    pair.train(1)
    with pair.optimizer.asleep() if rank() else contextlib.nullcontext():
        torch.distributed.barrier()
        if not rank():
            torch.testing.assert_close(*(saved(one.state_dict())["state"] for _, one in pair.sides()))
        torch.distributed.barrier()
