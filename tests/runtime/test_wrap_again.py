"""A notebook's cell that is run again: a second `wrap` of the same parameters."""

from unittest import mock

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt import wrapping
from distopt.optimizer import engine_of
from distopt.runtime import Engine
from tests.ranks import on_ranks, rank, world
from tests.runtime.oracle import MODES, OPTIMIZERS, Pair, loss_of


def wrap_again(pair, strategy=None):
    first, make = pair.optimizer, OPTIMIZERS["sgd"]
    # The pool's own stand-in would be one more frame below the warning.
    with (
        mock.patch.object(wrapping, "Engine", Engine),
        pytest.warns(UserWarning, match="wrapped before") as caught,
    ):
        pair.optimizer = distopt.wrap(pair.model, make(pair.module.parameters()), strategy or pair.strategy)
    assert caught[0].filename == __file__
    pair.plain = make(pair.reference.parameters())
    return first


@on_ranks(1, 2)
@pytest.mark.parametrize("mode", MODES)
def test_the_second_wrap_closes_the_first_and_trains_from_its_last_weights(mode):
    pair = Pair(MODES[mode])
    loss_of(pair.model, rank()).backward()
    pair.optimizer.step()  # Its update may be pending, and `.grad` is not cleared.
    pair.follow(loss_of(pair.reference, other) for other in range(world()))
    first = wrap_again(pair)
    pair.optimizer.zero_grad()
    pair.train()
    assert not engine_of(pair.optimizer)._program.memory.some_away
    with pytest.raises(distopt.DistoptError, match="closed by a later wrap"):
        first.step()
    first.close()
    pair.train(start=3)


@on_ranks(2)
@pytest.mark.parametrize("new_ddp", [False, True])
def test_with_ddp(new_ddp):
    pair = Pair(MODES["forward"], ddp={})
    pair.train()
    if new_ddp:
        pair.model = DistributedDataParallel(pair.module)
    wrap_again(pair)
    pair.train(start=3)


@on_ranks(1, 2)
def test_after_a_cell_that_was_interrupted_in_backward():
    def interrupt(_):
        raise KeyboardInterrupt

    pair = Pair(MODES["stage2"])
    handle = pair.module.first.weight.register_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        loss_of(pair.model, rank()).backward()
    handle.remove()
    wrap_again(pair)
    pair.optimizer.zero_grad()
    pair.train()


@on_ranks(2)
def test_a_second_wrap_that_is_refused_leaves_the_first_at_work():
    pair = Pair(MODES["forward"])
    pair.train(1)
    with pytest.raises(distopt.StrategyError, match="matches none"):
        distopt.wrap(pair.model, torch.optim.SGD(pair.module.parameters()), {"lars": {"exclude": "nothing"}})
    pair.train(start=1)


@on_ranks(1)
def test_an_optimizer_for_other_parameters_of_the_model_replaces_nothing():
    pair = Pair({}, lambda params: torch.optim.SGD(list(params)[:2], lr=0.1))
    with pytest.raises(distopt.StrategyError, match=r"wrapped already. Pass all its optimizers"):
        distopt.wrap(pair.model, torch.optim.SGD(pair.module.head.parameters()))
    pair.train()
