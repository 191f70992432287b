"""Optimizers that look across tensors, communicate or draw noise are right, or refused by their name."""

import contextlib
import random
import warnings

import dadaptation
import muon
import prodigyopt
import pytest
import pytorch_optimizer
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distopt
from tests.places import own_device
from tests.ranks import on_devices, on_ranks, rank, world
from tests.runtime.oracle import (
    FORWARD,
    MODES,
    OVERLAP,
    SMALL_BUCKETS,
    Pair,
    assert_replicas_identical,
    assert_same_weights,
    batch,
    bits,
    build,
    loss_of,
)

IN_PARTS = [MODES["stage1"], {"overlap": True}, FORWARD]


class Simple(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for index, param in enumerate(group["params"]):
                if param.grad is not None:
                    param.sub_(group["lr"] * self.direction(param, index))


class ByDepth(Simple):
    def direction(self, param, index):
        return param.grad * 0.9**index


class Guarded(Simple):
    def __init__(self, params, limit):
        super().__init__(params)
        self.limit = limit

    def direction(self, param, index):
        grads = [other.grad for other in self.param_groups[0]["params"] if other.grad is not None]
        return param.grad if nn.utils.get_total_norm(grads) < self.limit else torch.zeros_like(param)


COUPLED = {
    "Guarded by a limit": lambda params: Guarded(params, 1e6),
    "Guarded against overflow": lambda params: Guarded(params, float("inf")),
    "ASGD with tensors in its groups": pytorch_optimizer.ASGD,
    "DAdaptSGD with tensors in its groups": pytorch_optimizer.DAdaptSGD,
    "Prodigy": prodigyopt.Prodigy,
    "DAdaptAdam": dadaptation.DAdaptAdam,
    "DAdaptSGD": dadaptation.DAdaptSGD,
    "AdamS": pytorch_optimizer.AdamS,
    "ByDepth": ByDepth,
}


@on_devices(2, 3)
@pytest.mark.parametrize("name", COUPLED)
def test_one_that_looks_across_tensors_is_refused_in_parts_and_right_under_the_remedy(name):
    for strategy in IN_PARTS:
        with pytest.raises(
            distopt.StrategyError, match=rf"{name.split()[0]} .*other tensors.*without `sharded` and"
        ):
            Pair(strategy, COUPLED[name])
    Pair({"clip": {"max_norm": 0.5}}, COUPLED[name]).train(6)


@on_devices(2)
def test_it_is_also_found_at_the_start_of_a_warm_up_and_among_unshared_parameters():
    def warming_up(params):
        optimizer = prodigyopt.Prodigy(params)
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
        return optimizer

    with pytest.raises(distopt.StrategyError, match=r"Prodigy .*other tensors"):
        Pair(MODES["stage1"], warming_up)
    with pytest.raises(distopt.StrategyError, match=r"Prodigy .*each rank's own"):
        Pair({"unshared": "head.*"}, prodigyopt.Prodigy)
    with pytest.raises(distopt.StrategyError, match=r"Prodigy .*Remove `local_sgd`"):
        Pair({"local_sgd": {"steps": 2}}, prodigyopt.Prodigy)


@on_devices(3)
@pytest.mark.parametrize("mode", ["stage1", "overlap"])
@pytest.mark.parametrize("name", ["Lion", "AdamP", "AdaBelief", "MADGRAD", "Ranger", "SM3", "Lamb"])
def test_one_that_treats_each_tensor_by_itself_is_not_refused(name, mode):
    pair = Pair(MODES[mode], lambda params: getattr(pytorch_optimizer, name)(params, lr=0.01))
    pair.train(4)
    assert "could not be checked" not in str(pair.optimizer.plan)


@on_devices(2)
def test_the_probe_leaves_no_trace_and_the_plan_says_if_it_cannot_run():
    class Fussy(Simple):
        def __init__(self, params):
            super().__init__(params)
            self.log, self.generator = {"shapes": []}, torch.Generator().manual_seed(1)

        def direction(self, param, index):
            self.log["shapes"].append(param.shape)
            torch.rand(1, generator=self.generator), torch.rand(1), random.random()
            assert param.dtype == torch.float64 and param.abs().max() > 0.1, "not my kind"
            return param.grad

    model = build()
    optimizer = Fussy(model.parameters())
    states = [torch.get_rng_state(), optimizer.generator.get_state()], random.getstate(), bits(model)
    with pytest.raises(distopt.StrategyError, match=r"Fussy .*not my kind.*`distopt_independent = True`"):
        distopt.wrap(model, optimizer, {"sharded": True})
    optimizer.distopt_independent = True
    plan = str(distopt.wrap(model, optimizer, {"sharded": True}).plan)
    assert all(map(torch.equal, states[0], [torch.get_rng_state(), optimizer.generator.get_state()]))
    assert states[1:] == (random.getstate(), bits(model)) and optimizer.log == {"shapes": []}
    assert "could not be checked" in " ".join(plan.split()) and "not my kind" in " ".join(plan.split())


@on_devices(2)
def test_one_that_takes_its_tensors_in_pairs_is_refused_too():
    model = nn.Sequential(*(nn.Linear(*sides, bias=False) for sides in ((20, 2), (2, 30), (30, 4), (4, 24))))
    with pytest.raises(distopt.StrategyError, match=r"LoRARite .*other tensors"):
        distopt.wrap(model, pytorch_optimizer.LoRARite(model.parameters()), {"sharded": True})


@on_devices(2)
def test_the_probe_cannot_reach_the_model_through_a_closure():
    class Shrinking(torch.optim.SGD):
        def step(self, closure=None):
            super().step()
            for param in model.parameters():
                param.data = param.data * 0.9

    model = build()
    before = bits(model)
    distopt.wrap(model, Shrinking(model.parameters()))
    assert bits(model) == before


@on_devices(2)
def test_a_closure_is_refused_only_for_an_optimizer_that_goes_by_its_loss():
    class Polyak(Steered):
        def step(self, closure=None):
            super().step(factor=1.0 if closure is None else float(closure()))

    for cls, outcome in (
        (Steered, contextlib.nullcontext()),
        (Polyak, pytest.raises(distopt.DistoptError, match="Polyak goes by")),
    ):
        pair = Pair({}, cls)
        with outcome:
            pair.optimizer.step(lambda: loss_of(pair.model, rank()).backward())  # noqa: B023
        assert pair.optimizer.last_step.applied == (cls is Steered)


class Counting(Simple):
    def __init__(self, params):
        super().__init__(params)
        self.count, self.table, self.phase = 0, {"gain": 1.0}, "slow"

    def hurry(self):
        self.phase = "fast"

    def step(self, closure=None):
        self.count += 1
        super().step()

    def direction(self, param, index):
        return param.grad * self.table["gain"] / self.count * (1 + (self.phase == "fast"))


@on_devices(2)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("via", ["optimizer", "original"])
def test_attributes_can_be_read_reset_and_edited_and_outlast_a_load(via, mode):
    pair = Pair(MODES[mode], Counting)
    pair.train(2)
    pair.optimizer.synchronize()
    for optimizer in (getattr(pair, via), pair.plain):
        assert optimizer.count == 2
        optimizer.count, optimizer.table["gain"] = 0, 0.5
        optimizer.hurry()
    pair.train(1, 2)
    pair.optimizer.load_state_dict(pair.optimizer.state_dict())
    pair.train(2, 3)


def squares():
    return nn.Sequential(*(nn.Linear(7, 7, bias=False) for _ in range(4)))


def muon_pair(strategy, wrapped=muon.Muon):
    single = lambda params: muon.SingleDeviceMuon(list(params))  # noqa: E731
    return Pair(strategy, single, build(squares, torch.float32), wrapped=lambda params: wrapped(list(params)))


def train_muon(pair, steps):
    for step in steps:  # All ranks have one batch: Muon rounds to bf16, which would magnify a rounding.
        x = next(batch(step, dtype=torch.float32))
        for model, optimizer in pair.sides():
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        pair.check()


@on_ranks(2)
def test_one_that_shares_out_its_own_work_is_refused_in_parts_and_resumes_when_whole(tmp_path):
    for strategy in IN_PARTS:
        with pytest.raises(distopt.StrategyError, match=r"Muon .*its own work.*variant for one device"):
            muon_pair(strategy)
    train_muon(muon_pair(OVERLAP, muon.SingleDeviceMuon), range(3))
    first, second = muon_pair({}), muon_pair({})
    train_muon(first, range(2))
    distopt.load(distopt.save(tmp_path, first.module, first.optimizer), second.module, second.optimizer)
    second.reference, second.plain = first.reference, first.plain
    train_muon(second, range(2, 4))


def random_state():
    return (torch if own_device().type == "cpu" else torch.get_device_module(own_device())).get_rng_state()


class Langevin(Simple):
    def direction(self, param, index):
        return param.grad + torch.randn_like(param) + torch.rand(param.shape, device=param.device) - 0.5


class Jittery(Simple):
    def direction(self, param, index):
        return param.grad * random.random()


@on_devices(2)
@pytest.mark.parametrize("cls", [Langevin, Jittery])
def test_with_whole_steps_the_noise_is_that_of_one_process_with_the_first_ranks_seed(cls):
    pair = Pair({}, cls)
    for step in range(3):
        for seed, (model, optimizer) in zip((step + 10 * rank(), step), pair.sides(), strict=True):
            ranks = [rank()] if model is pair.module else range(world())
            (sum(loss_of(model, step, other) for other in ranks) / len(ranks)).backward()
            torch.manual_seed(seed), random.seed(seed)
            before = random_state(), random.getstate()
            optimizer.step()
            optimizer.zero_grad()
            unmoved = torch.equal(before[0], random_state()) and before[1] == random.getstate()
            assert unmoved == (seed != step)
        pair.check()


@distopt.register_stage("shake")
class Shake:
    def transform(self, name, weight, grad):
        grad += torch.randn_like(grad) + torch.empty_like(grad).bernoulli_(0.5) - 0.5


def noise_of(strategy, source, steps=3):
    """What training adds to weights that have no gradient, while forward draws masks and redraws them."""
    distopt.register_stage("shake")(Shake)
    blocks = build(lambda: nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(8))))
    torch.manual_seed(rank())
    make = Langevin if source == "optimizer" else lambda params: torch.optim.SGD(params, lr=0.05)
    strategy = SMALL_BUCKETS | strategy | {"shake": source == "transform", "bucket_mb": 0.02}
    optimizer, start = distopt.wrap(blocks, make(blocks.parameters()), strategy), []
    for step in range(steps):
        start.append(nn.utils.parameters_to_vector(blocks.parameters()).detach())
        torch.manual_seed(step)
        x = torch.ones(4, 32, dtype=torch.float64, device=own_device())
        for block in blocks:
            x = checkpoint(nn.Sequential(block, nn.Dropout()), x, use_reentrant=False)
        after_forward = random_state()
        (0 * x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.synchronize()
        assert torch.equal(after_forward, random_state())
    assert_replicas_identical(blocks)
    start.append(nn.utils.parameters_to_vector(blocks.parameters()).detach())
    return torch.stack(start).diff(dim=0).view(steps * 8, -1) / 0.05


@on_devices(2)
@pytest.mark.parametrize("source", ["optimizer", "transform"])
def test_in_parts_the_noise_is_independent_and_leaves_the_models_generator_alone(source):
    expected = noise_of(MODES["stage1"], source)
    correlation = expected.corrcoef() - torch.eye(len(expected), device=expected.device)
    assert correlation.abs().max() < 0.2 and 1 < expected.std() < 1.15
    for strategy in (OVERLAP, FORWARD):
        assert torch.equal(noise_of(strategy, source), expected)
    unsharded = noise_of({"overlap": True}, source)
    assert source == "optimizer" or torch.equal(unsharded, expected)


@on_devices(4)
def test_groups_that_hold_the_same_state_draw_the_same_noise():
    assert noise_of({"sharded": {"group_size": 2}}, "optimizer").any()


@on_ranks(2)
def test_noise_from_pythons_generator_is_refused_beside_the_model_and_else_kept_equal():
    with pytest.raises(distopt.StrategyError, match=r"Jittery .*generator of random.*without `overlap`"):
        Pair(OVERLAP, Jittery)
    random.seed(rank())
    pair, state = Pair({"local_sgd": {"steps": 2, "begin_step": 5}}, Jittery), random.getstate()
    loss_of(pair.model, rank()).backward()
    pair.optimizer.step()
    assert_replicas_identical(pair.module)
    assert random.getstate() == state and bits(pair.module) != bits(pair.reference)


class Steered(Simple):
    gain = 1

    def step(self, closure=None, factor=1.0):
        self.factor = factor
        super().step()

    def direction(self, param, index):
        return param.grad * self.factor * self.gain


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "stage2", "forward"])
def test_keyword_arguments_and_attributes_reach_the_step(mode):
    pair = Pair(MODES[mode], Steered)
    for step in range(3):
        factor = torch.tensor(step + 2.0)
        pair.original.gain = pair.plain.gain = 1 / (1 + step)
        loss_of(pair.model, step, rank()).backward()
        (sum(loss_of(pair.reference, step, other) for other in range(2)) / 2).backward()
        for _, optimizer in pair.sides()[::-1]:
            optimizer.step(factor=factor)
            optimizer.zero_grad()
        factor.zero_()
        pair.check()
    with pytest.raises(TypeError, match="'other', which no wrapped optimizer takes"):
        pair.optimizer.step(other=1)


@on_devices(2)
def test_a_keyword_argument_comes_too_late_for_an_update_in_backward():
    class Demanding(Steered):
        def step(self, closure=None, *, factor):
            super().step(factor=factor)

    with pytest.raises(distopt.StrategyError, match=r"Demanding .*needs `factor`.*into: forward"):
        Pair(OVERLAP, Demanding)
    pair = Pair(OVERLAP, Steered)
    loss_of(pair.model, rank()).backward()
    with pytest.raises(distopt.DistoptError, match=r"`factor` was given.*into: forward"):
        pair.optimizer.step(factor=2)


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "stage2"])
def test_the_remedy_for_an_optimizer_around_another_gives_its_result(mode):
    def around(inner):
        return pytorch_optimizer.Lookahead(inner, k=2)

    pair = Pair(MODES[mode], "adamw")
    pair.optimizer, pair.plain = around(pair.optimizer), around(pair.plain)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pair.train(5)
    assert_same_weights(pair.module, pair.reference)
