"""What a random strategy and optimizer have saved on some ranks, another strategy loads on others.

DISTOPT_DRAWS sets the number of draws for each pair of world sizes, for a longer run.
"""

import copy
import os
import random
import warnings
from unittest import mock

import pytest
import torch

import distopt
from distopt.checkpoint import contents, writer
from tests.checkpoint.runs import assert_identical
from tests.places import own_device
from tests.ranks import each_device, rank, run
from tests.runtime.draws import next_draw
from tests.runtime.oracle import OPTIMIZERS, possible_here
from tests.runtime.test_random import Drawn
from tests.split.test_muon import beside_adamw

DRAWS = int(os.environ.get("DISTOPT_DRAWS", 12))
MAKE = OPTIMIZERS | {
    "rmsprop": lambda params: torch.optim.RMSprop(params, lr=0.01),
    "muon": beside_adamw(lambda params: distopt.optim.Muon(params, row_beta=0.9)),
    "row-wise": lambda params: distopt.optim.RowWiseAdagrad(params, lr=0.05),
}
MORE = [
    {},
    {},
    {"compress": {"weights": "int8"}},
    {"precision": {"state": "int8"}},
    {"local_sgd": {"steps": 2}},
]


def start(seed, side, size):
    """Draws until `wrap` accepts a strategy. Both sides have the same model and kind of optimizer."""
    both, pick = random.Random(seed), random.Random(f"{seed} {side}")
    shape = [both.choice([5, 33, 70]) for _ in range(2)], both.random() < 0.5, both.random() < 0.5
    dtype, make = both.choice([torch.float32, torch.bfloat16]), MAKE[both.choice(sorted(MAKE))]
    while True:
        strategy = next_draw(pick, size, ["adamw"]).strategy | pick.choice(MORE)
        # Momentum that has the learning rate in it is refused elsewhere, as test_damage.py shows.
        for block in (strategy, *strategy["ranks"].values()):
            if block.get("lars"):
                block["lars"] = {"lr_in_momentum": False}
        torch.manual_seed(side)
        model = Drawn(*shape).to(own_device(), dtype)
        try:
            return model, distopt.wrap(model, make(model.parameters()), possible_here(strategy)), strategy
        except distopt.StrategyError:
            continue


def train(model, optimizer, updates):
    for step in range(updates):
        x = torch.arange(14.0).view(2, 7).add(step + rank()).cos().to(next(model.parameters()))
        optimizer.backward(model(x, step % 2).float().square().mean())
        optimizer.flush()
        optimizer.zero_grad()


def whole(model, optimizer):
    state = copy.deepcopy(optimizer.state_dict()["state"])
    return {name: x.cpu() for name, x in model.state_dict().items()}, state


def assert_same_state(ours, theirs, exact):
    for key, entry in theirs.items():
        for field in entry.keys() & {
            "step",
            "exp_avg",
            "exp_avg_sq",
            "sum",
            "momentum_buffer",
            "square_avg",
            "row_variance",
        }:
            if field == "step" and field not in ours[key]:
                continue  # SGD has a count only beside 8-bit state.
            got, saved = ours[key][field].cpu(), entry[field].cpu()
            if exact:
                assert_identical(got, saved.to(got.dtype), field)
            elif saved.numel():
                assert (got - saved).abs().max() <= 0.04 * saved.abs().max(), field


@each_device
@pytest.mark.parametrize(
    "sizes",
    [(3, 2), *(pytest.param(one, marks=pytest.mark.slow) for one in [(2, 3), (2, 2), (1, 3), (4, 1)])],
    ids=str,
)
def test_a_save_that_returns_loads_under_any_other_strategy(on, sizes, tmp_path):
    seeds = [f"{sizes} {number}" for number in range(DRAWS)]

    def save(seed):
        model, optimizer, strategy = start(seed, 0, sizes[0])
        pick = random.Random(seed)
        train(model, optimizer, pick.randrange(4))
        with (
            mock.patch.object(contents, "CHUNK_BYTES", 600),
            mock.patch.object(writer, "SECTION_BYTES", 5000),
        ):
            saved = distopt.save(tmp_path / seed, model, optimizer, blocking=pick.random() < 0.7)
            path = saved if isinstance(saved, os.PathLike) else saved.wait()
        found = whole(model, optimizer)
        optimizer.close()
        return path, found, strategy

    def load(seed, everyone):
        model, optimizer, strategy = start(seed, 1, sizes[1])
        path, (weights, state), before = everyone[
            rank() if sizes[0] == sizes[1] and "local_sgd" in strategy else 0
        ]
        try:
            distopt.load(path, model, optimizer)
            ours = whole(model, optimizer)
            assert_identical(ours[0], weights)
            assert_same_state(ours[1], state, exact="int8" not in str(strategy["precision"]))
            train(model, optimizer, 1)
            optimizer.check_replicas()
        except Exception as error:
            raise AssertionError(f"{seed}: saved under {before}, and loaded under {strategy}") from error
        optimizer.close()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        saved = run(sizes[0], lambda: list(map(save, seeds)), on=on)
        run(sizes[1], lambda: list(map(load, seeds, zip(*saved, strict=True))), on=on)
