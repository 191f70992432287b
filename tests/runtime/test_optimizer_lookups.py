"""Unknown optimizers that stack their groups, or that know their parameters from outside those."""

import copy
import sys
from functools import partial

import pytest
import torch
from torch import nn

import distopt
from tests.launch.commands import ROOT
from tests.places import CPU
from tests.ranks import close_pool, on_devices, on_ranks, run
from tests.runtime.oracle import MODES, SMALL_BUCKETS, Pair, build


class Stacking(torch.optim.Optimizer):
    """Each group has one shape, and is stacked."""

    def __init__(self, params):
        params = list(params)
        shapes = sorted({param.shape for param in params})
        super().__init__(
            [{"params": [p for p in params if p.shape == shape]} for shape in shapes], {"lr": 0.05}
        )

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            grads = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in group["params"]])
            for param, update in zip(group["params"], grads.tanh(), strict=True):
                param.sub_(update, alpha=group["lr"])


@on_devices(3)
@pytest.mark.parametrize("mode", MODES)
def test_an_optimizer_that_stacks_its_groups_gets_no_empty_one(mode):
    Pair(MODES[mode], Stacking).train(3)


class Sparing(torch.optim.Optimizer):
    spared = ()

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for param in (
            param for group in self.param_groups for param in group["params"] if param.grad is not None
        ):
            if not any(module.weight is param for module in self.spared):
                param.sub_(param.grad, alpha=0.05)


@on_ranks(1, 2)
@pytest.mark.parametrize("mode", MODES)
def test_one_that_looks_on_the_modules_finds_its_parameters_there_or_is_refused(mode):
    model, reference = build(), build()
    Sparing.spared = model.first, reference.first
    start, weight = partial(Pair, MODES[mode], Sparing, model, reference=reference), model.first.weight
    if "overlap" in MODES[mode]:
        with pytest.raises(distopt.StrategyError, match="looks its parameters up on the model"):
            start()
    else:
        start().train(2)
        assert model.first.weight is weight and torch.equal(weight, build().first.weight)


def overrides_reach_their_parameters():
    sys.path.append(str(ROOT / ".venv/bitsandbytes"))
    try:
        import bitsandbytes
    finally:
        sys.path.pop()

    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(64, 64), *(nn.Linear(64, 64, bias=False) for _ in range(3)))
        (manager := bitsandbytes.optim.GlobalOptimManager.get_instance()).initialize()
        manager.register_module_override(model[0], "weight", {"optim_bits": 32})
        manager.override_config(model[2].weight, "lr", 0.0)
        manager.register_parameters(model.parameters())
        optimizer = wrap(model, bitsandbytes.optim.AdamW8bit(model.parameters()))
        for _ in range(2):
            model(torch.arange(64)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return copy.deepcopy(model.state_dict()), [
            optimizer.state[p]["state1"].dtype for p in model.parameters()
        ]

    expected = train(lambda _, optimizer: optimizer)
    for mode in ("plain", "stage2", "forward"):
        weights, dtypes = train(partial(distopt.wrap, strategy=SMALL_BUCKETS | MODES[mode]))
        assert dtypes == expected[1] == [torch.float32, *[torch.uint8] * 3]
        torch.testing.assert_close(weights, expected[0])


@pytest.mark.slow
def test_the_overrides_of_bitsandbytes_reach_their_parameters():
    try:
        run(2, overrides_reach_their_parameters)
    finally:
        close_pool(2, CPU)  # Frameworks would find it there.
