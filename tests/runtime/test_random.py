"""Random models, strategies and per-rank overrides. A valid draw must equal one process of torch.optim, and
any other must be refused up front, for the reason that draws.py predicts.

DISTOPT_DRAWS sets the number of draws per world size, for a longer run.
"""

import copy
import os
import random
import re
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import distopt
from tests.ranks import each_place, rank, run, world
from tests.runtime.draws import BLOCKS, next_draw
from tests.runtime.oracle import (
    OPTIMIZERS,
    Average,
    Layerwise,
    Pair,
    Spikes,
    assert_replicas_identical,
    bits,
    build,
    everyones,
    loss_of,
)
from tests.simulated import backend

DRAWS = int(os.environ.get("DISTOPT_DRAWS", 100))
CHUNK = 25
MAKE = OPTIMIZERS | {"rmsprop": lambda params: torch.optim.RMSprop(params, lr=0.01, eps=1e-3)}


class Drawn(nn.Module):
    def __init__(self, widths, tied, frozen):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in zip([7, *widths], widths, strict=False))
        self.heads = nn.ModuleList(nn.Linear(widths[-1], 3) for _ in range(2))
        if tied:
            self.heads[1].weight = self.heads[0].weight
        self.layers[0].bias.requires_grad_(not frozen)

    def forward(self, x, head):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.heads[head](x)


class Exact:
    """The oracle for a float64 model, which is the pair's own."""

    def __init__(self, pair):
        self.pair = pair

    def after_backward(self):
        pass

    def follow(self, loss, parts, weights):
        """One update by the weighted mean of `loss(model, part)`."""
        self.pair.follow((loss(self.pair.reference, part) for part in parts), weights)

    def check(self):
        self.pair.check()


class Masters:
    """The oracle for a bf16 model. The pair's reference is fp32, and gets the gradients of a bf16 copy.

    Two roundings to bf16 can go either way near a tie: that of a new weight, and that of a kept `.grad`.
    Each is checked and then adopted, so that the masters can be held to the precision of fp32.
    """

    def __init__(self, pair, draw):
        device = next(pair.module.parameters()).device
        self.pair, self.narrow = pair, copy.deepcopy(pair.reference).to(device, torch.bfloat16)
        self.keeps_grad = not (
            any(map(draw.anywhere, ("accumulate", "overlap", "offload")))
            or 2 in draw.option("sharded", "stage")
        )
        self.kept = None

    def after_backward(self):
        if self.keeps_grad:
            grads = (param.grad for param in self.pair.module.parameters())
            self.kept = [None if grad is None else grad.cpu().float() for grad in grads]

    def follow(self, loss, parts, weights):
        self.narrow.zero_grad()
        masters, means = list(self.pair.reference.parameters()), {}
        for part, weight in zip(parts, weights, strict=True):
            if weight:
                loss(self.narrow, part).backward()
            for index, param in enumerate(self.narrow.parameters()):
                if param.grad is not None:
                    means[index] = means.get(index, 0) + param.grad.cpu().double() * weight / sum(weights)
            self.narrow.zero_grad()
        if self.keeps_grad:
            kept = next(filter(None, everyones(self.kept)))  # A rank may have run no backward.
            for index, mean in means.items():
                torch.testing.assert_close(kept[index].double(), mean, rtol=2**-8, atol=1e-7)
                means[index] = kept[index]
        self.pair.follow([sum((masters[index] * mean).sum() for index, mean in means.items())])

    def check(self):
        pair, self.kept = self.pair, None
        assert_replicas_identical(pair.module)
        pair.optimizer.consolidate_state_dict(to=0)
        state = pair.optimizer.state_dict()["state"] if rank() == 0 else None
        state = everyones(tree_map_only(torch.Tensor, torch.Tensor.cpu, state))[0]
        for index, (name, param) in enumerate(pair.module.named_parameters()):
            # A parameter that has never been updated may have no entry.
            master = state.get(index, {}).get("master_weight", param.detach().float()).cpu()
            expected = pair.reference.get_parameter(name).detach()
            torch.testing.assert_close(master, expected, rtol=1e-5, atol=5e-6, msg=f"{name}: {{}}".format)
            # Packed masters round a tie away from zero.
            assert torch.equal(*((x.cpu().float() - master).abs() for x in (param, master.bfloat16()))), name
        self.narrow.load_state_dict(pair.module.state_dict())


def start(seed, size):
    """The draw, the dtype of its model, and the generator for all further choices."""
    pick = random.Random(seed)
    draw = next_draw(pick, size, sorted(MAKE))
    narrow = all(draw.option("precision", "master_weights")) and pick.random() < 0.85
    narrow |= any(draw.option("precision", "state"))  # It takes no float64.
    return draw, torch.bfloat16 if narrow else torch.float64, pick


def check_draw(draw, dtype, pick, seed, oracle_for=Exact):
    widths = [pick.choice([1, 5, 16, 40]) for _ in range(pick.randint(1, 3))]
    model = build(lambda: Drawn(widths, tied=pick.random() < 0.3, frozen=pick.random() < 0.3), dtype, seed)
    reference = copy.deepcopy(model).to("cpu", torch.promote_types(dtype, torch.float32))
    arguments = (draw.strategy, MAKE[draw.optimizer], model, draw.ddp, reference)
    if refusals := draw.refusals():
        [(key, _)], before = refusals, bits(model)
        with pytest.raises(distopt.StrategyError, match=rf": {re.escape(key)}[\w.]* on rank"):
            Pair(*arguments)
        assert bits(model) == before
        return

    pair, lars = Pair(*arguments), draw.blocks("lars")
    listed = re.findall(r"rank (\d) applies .* to: (.*)", str(pair.optimizer.plan))
    owner = {name: int(index) for index, names in listed for name in names.split(", ")}
    inner = getattr(pair.plain, "optimizer", pair.plain)
    pair.plain = Layerwise(inner, pair.reference, lambda name: lars[owner.get(name, 0)])
    pair.strategy["clip"] = draw.blocks("clip")[0] or {}
    oracle = oracle_for(pair) if dtype == torch.float64 else Masters(pair, draw)
    average = draw.anywhere("ema") and Average(pair.reference, **draw.blocks("ema")[0])
    pair.spikes = draw.anywhere("skip_spikes") and Spikes(**draw.blocks("skip_spikes")[0])
    # A weight of None is a plain backward, and -1 is none at all.
    scaled = any(draw.option("precision", "loss_scale"))
    choices = [1, 7, 0, *([] if scaled else [None, None]), *([] if draw.ddp else [-1])]

    def loss(model, part):
        *key, head = part
        return loss_of(model, *key, head=head)

    for update in range(4 if pair.spikes else 3):
        work = [
            (index, (update, step, index, pick.randrange(2)), pick.choice(choices))
            for index, steps in enumerate(draw.steps)
            for step in range(steps)
        ]
        for index, part, weight in work:
            if index == rank():
                if weight != -1:
                    value = loss(pair.model, part)
                    value.backward() if weight is None else pair.optimizer.backward(value, weight)
                    oracle.after_backward()
                pair.optimizer.step()
                pair.optimizer.zero_grad()
        weights = [1 if weight is None else max(weight, 0) for _, _, weight in work]
        assert pair.optimizer.last_step.weight == sum(weights)
        if any(weights):
            oracle.follow(loss, [part for _, part, _ in work], weights)
            if draw.anywhere("monitor"):
                assert pair.optimizer.last_step.grad_norms == pytest.approx(pair.norms, rel=1e-4, abs=1e-7)
        oracle.check()
        if average:
            if any(weights) and not (pair.spikes and pair.spikes.skipped):
                average.update()
            average.check(pair.module, pair.optimizer)
        for optimizer in (pair.optimizer, pair.plain):
            optimizer.param_groups[0]["lr"] *= 0.8
    pair.optimizer.close()


def check_draws(seeds):
    backend.launched.clear()
    for seed in seeds:
        draw, dtype, pick = start(seed, world())
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings(
                    "ignore", "Skipped an update: the gradient's norm is \\d|`lars` differs"
                )
                check_draw(draw, dtype, pick, seed)
        except (Exception, pytest.fail.Exception) as error:
            raise AssertionError(f"seed {seed}, {dtype}, to refuse: {draw.refusals()}, {draw}") from error
    if world() < 4:  # With groups, each rank has other communicators.
        assert all(other == backend.launched for other in everyones(backend.launched))


def seeds_of(size, first, count=CHUNK):
    return range(size * 10**6 + first, size * 10**6 + first + count)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(CHUNK, DRAWS, CHUNK))]
)
@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.slow), 3])
@each_place
def test_a_draw_matches_one_process_or_is_refused_as_predicted(on, size, first):
    run(size, lambda: check_draws(seeds_of(size, first)), on=on)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(10, DRAWS // 4, 10))]
)
@each_place
def test_a_draw_with_groups_matches_one_process_or_is_refused_as_predicted(on, first):
    run(4, lambda: check_draws(seeds_of(4, first, 10)), on=on)


def test_most_draws_are_valid_and_they_reach_every_stage_and_master_weights():
    draws = [start(seed, size)[:2] for size in (2, 3) for seed in seeds_of(size, 0, 4 * CHUNK)]
    valid = [(draw, dtype) for draw, dtype in draws if not draw.refusals()]
    assert 0.7 < len(valid) / len(draws) < 0.9
    for dtype in (torch.float64, torch.bfloat16):
        used = {key for draw, own in valid if own == dtype for key in BLOCKS if draw.anywhere(key)}
        assert used == set(BLOCKS), dtype
