"""Replicas that part raise an error on all ranks, within a few steps, with the parameter's name."""

from types import SimpleNamespace

import pytest
import torch

import distopt
from distopt.runtime.core.tensors import Readback
from distopt.runtime.step.drift import SWEEP
from tests.places import own_device
from tests.ranks import on_ranks, on_simulated, rank, world
from tests.runtime.oracle import MODES, Pair, bits, build, everyones, loss_of
from tests.runtime.test_simulated import pair_in

modes = pytest.mark.parametrize("mode", MODES)


def raised(pair, steps, meddle=lambda step: None, between=lambda: None):
    """The step and the text of the first error, which must be the same on all ranks."""
    found = []
    try:
        for step in range(steps):
            meddle(step)
            loss_of(pair.model, step, rank()).backward()
            between()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
    except distopt.DistoptError as error:
        found.append((step, str(error)))
    assert all(other == found for other in everyones(found))
    return found


def on_the_last_rank(edit, at=2):
    return lambda step: step == at and rank() == world() - 1 and edit()


@on_ranks(2, 3)
@modes
@pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
def test_one_edit_on_one_rank_is_named_even_if_its_owner_overwrites_it(ddp, mode):
    pair = Pair(MODES[mode], ddp=ddp)
    ((step, text),) = raised(pair, 8, on_the_last_rank(lambda: pair.module.second.bias.data.add_(1e-12)))
    assert step == 3 and f"second.bias on rank {world() - 1} was not that on rank 0" in text


@on_ranks(2)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("mode", [{}, {"overlap": True}], ids=["plain", "overlap"])
def test_a_single_element_is_found_by_the_checksums(mode, frozen):
    model = build()
    model.second.requires_grad_(not frozen)
    pair = Pair(mode, lambda params: torch.optim.SGD([p for p in params if p.requires_grad], 0), model)
    ((step, text),) = raised(
        pair, SWEEP + 6, on_the_last_rank(lambda: model.second.weight.data[3, 4].add_(1))
    )
    assert step <= SWEEP + 2 and "second.weight on rank 1" in text


@on_ranks(2)
def test_gradients_that_are_edited_unlike_are_found():
    pair = Pair({})
    ((_, text),) = raised(pair, 4, between=lambda: pair.module.head.weight.grad.data.mul_(1 + rank()))
    assert "head.weight on rank 1" in text


@on_simulated(2)
def test_so_are_factors_on_a_device_that_begin_to_differ_later():
    pair, factors = pair_in(MODES["stage2"]), iter([1, 1, 1, 1 + rank(), 1, 1, 1, 1, 1])

    def scale():
        pair.module.head.weight.grad.mul_(torch.tensor(next(factors)).to(own_device()))

    ((step, text),) = raised(pair, 9, lambda _: torch.accelerator.synchronize(), scale)
    assert step > 3 and "a factor of `.grad`, on rank 1" in text


@on_ranks(3)
@pytest.mark.parametrize(
    "strategy",
    [
        *MODES.values(),
        {"local_sgd": {"steps": 3, "begin_step": 4}},
        {"sharded": True, "accumulate": {"steps": 2}, "ema": True},
        {"sharded": True, "overlap": True, "ranks": {0: {"overlap": False}, 1: {"sharded": False}}},
    ],
    ids=[*MODES, "local_sgd", "accumulate", "mixed"],
)
def test_a_loop_that_keeps_them_equal_gets_no_error(strategy):
    pair = Pair(strategy, "adamw")
    assert not raised(pair, 3 * SWEEP, lambda _: pair.module.first.weight.data.mul_(0.99))


@on_simulated(2)
@modes
def test_on_a_device_the_error_comes_when_the_samples_have_arrived_on_all_ranks(mode):
    with pytest.MonkeyPatch.context() as patch:
        pair, arrived = pair_in(MODES[mode]), Readback.arrived
        edit = on_the_last_rank(lambda: pair.module.second.bias.data.add_(1))

        def meddle(step):
            edit(step)
            patch.setattr(Readback, "arrived", arrived if step >= 4 + rank() else lambda _: False)

        ((step, text),) = raised(pair, 8, meddle)
        assert step == 6 and "second.bias on rank 1" in text
        pair.optimizer.close()


@on_ranks(2)
def test_ranks_that_update_unlike_may_part_before_local_sgd_begins(tmp_path):
    def start():
        model = build()
        strategy = {"local_sgd": {"steps": 2, "begin_step": 30}, "ranks": {1: {"lars": True}}}
        plain = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        return SimpleNamespace(model=model, optimizer=distopt.wrap(model, plain, strategy))

    first, second = start(), start()
    assert not raised(first, 4)
    distopt.load(distopt.save(tmp_path, first.model, first.optimizer), second.model, second.optimizer)
    assert not raised(first, 2) and not raised(second, 2)
    assert bits(first.model) == bits(second.model) and len(set(map(str, everyones(bits(first.model))))) == 2
