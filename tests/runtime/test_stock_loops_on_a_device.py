"""Stock clipping, `monitor` and `into: auto` on an accelerator: the same results, and no waits."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import distopt
from tests.accelerators import no_synchronisation
from tests.places import own_device
from tests.ranks import on_accelerators, rank
from tests.runtime.oracle import FAST, FORWARD, OVERLAP, STAGE_2, Pair, build, loss_of
from tests.runtime.test_monitor import MONITOR, assert_reported, norms_of
from tests.runtime.test_stock_loops import EDITS, backward, finish, train


def on_device(strategy, optimizer="sgd"):
    return Pair(strategy, optimizer, build(dtype=torch.float32))


@on_accelerators(2)
@pytest.mark.parametrize("strategy", [STAGE_2, FAST], ids=["stage2", "fast"])
def test_stock_calls_give_torchs_results(strategy):
    for edit in ("clip", "one by one", "inf", "clip_each", "by_norm_then_value"):
        pair = on_device(strategy)
        train(pair, EDITS[edit])
        assert strategy is STAGE_2 or "`into: auto` updates behind" in str(pair.optimizer.plan)
        pair.optimizer.close()


@on_accelerators(2)
@pytest.mark.parametrize(
    "strategy", [OVERLAP, FORWARD, FAST, {}], ids=["backward", "forward", "fast", "kept"]
)
def test_monitor_and_max_value(strategy):
    pair = on_device(strategy | MONITOR | {"clip": {"max_value": 0.01}}, "adamw")
    for step in range(4):
        backward(pair, step)
        expected = norms_of(pair.reference)
        torch.nn.utils.clip_grad_value_(pair.reference.parameters(), 0.01)
        finish(pair)
        assert_reported(pair.optimizer, expected, rel=1e-4)
    pair.optimizer.close()


@on_accelerators(2)
@pytest.mark.parametrize("clips", [False, True])
def test_a_steady_step_waits_for_no_device(clips):
    pair = on_device(FAST | MONITOR)
    inputs = torch.ones(4, 7, device=own_device())

    def step():
        pair.model(inputs).square().mean().backward()
        if clips:
            clip_grad_norm_(pair.module.parameters(), 0.1)
        pair.optimizer.step()
        pair.optimizer.zero_grad()

    step(), step(), step()
    with no_synchronisation():
        step(), step()
    pair.optimizer.close()


@on_accelerators(2)
def test_factors_on_the_device_that_differ_between_ranks_raise():
    pair = on_device(STAGE_2)
    loss_of(pair.model, rank()).backward()
    pair.module.head.bias.grad.div_(torch.tensor(2.0 + rank()).to(own_device()))
    with pytest.raises(distopt.StrategyError, match=r"weight=count"):
        pair.optimizer.step()
    pair.optimizer.close()
