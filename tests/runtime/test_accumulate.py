"""Windows of micro-batches, weights, and ranks that run out of data."""

import math

import pytest
import torch
from torch import nn

import distopt
from tests.ranks import on_devices, on_ranks, rank, world
from tests.runtime.oracle import MODES, OPTIMIZERS, TRANSPORTS, Pair, batch, bits, build, everyones, loss_of

modes = pytest.mark.parametrize("mode", MODES)
reductions = pytest.mark.parametrize("reduce", ["last", "every"])
NAN = float("nan")


def window(mode, steps, reduce="auto"):
    return MODES[mode] | {"accumulate": {"steps": steps, "reduce": reduce}}


def feed(pair, *key, weight=None, **options):
    loss = loss_of(pair.model, *key, rank(), **options)
    loss.backward() if weight is None else pair.optimizer.backward(loss if weight else loss * NAN, weight)
    pair.optimizer.step()
    pair.optimizer.zero_grad()


def losses(pair, keys):
    return [loss_of(pair.reference, key, other) for key in keys for other in range(world())]


@on_devices(2)
@modes
@reductions
@pytest.mark.parametrize("ddp", [None, {"gradient_as_bucket_view": True}], ids=["module", "ddp"])
@pytest.mark.parametrize("parts", [1, 2, 4])
def test_one_batch_cut_into_micro_batches_gives_one_update(parts, ddp, reduce, mode):
    pair = Pair(window(mode, parts, reduce), ddp=ddp)
    for step in range(2):
        for part, (x, y) in enumerate(zip(*(t.chunk(parts) for t in batch(step, rank())), strict=True)):
            (pair.model(x) - y).square().mean().backward()
            pair.optimizer.step()
            pair.model.zero_grad(set_to_none=bool(step))
            last = pair.optimizer.last_step
            closes = part == parts - 1
            assert (last.window_closed, last.applied, last.update_count) == (closes, closes, step + closes)
            assert last.weight == (2 * parts if closes else None)
        pair.follow(losses(pair, [step]))
        pair.check()


@on_devices(2)
@modes
@reductions
def test_flush_divides_a_short_window_by_its_own_length(mode, reduce):
    pair = Pair(window(mode, 4, reduce))
    for key in range(5):
        feed(pair, key)
    pair.optimizer.flush()
    assert (pair.optimizer.last_step.weight, pair.optimizer.last_step.update_count) == (2, 2)
    pair.follow(losses(pair, range(4)))
    pair.follow(losses(pair, [4]))
    pair.check()
    pair.optimizer.flush()
    assert pair.optimizer.last_step.window_closed and not pair.optimizer.last_step.applied
    pair.check()


@on_ranks(2)
@modes
@reductions
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_token_counts_divide_once(mode, reduce, transport):
    pair = Pair(window(mode, 2, reduce) | {"transport": transport})
    for counts in ([(1, 7), (3, 0)], [(0, 0), (0, 2)], [(4, 0), (0, 0)]):
        for key in range(2):
            feed(pair, key, weight=counts[rank()][key])
        weights = [counts[other][key] for key in range(2) for other in range(2)]
        assert pair.optimizer.last_step.weight == sum(weights)
        pair.follow(losses(pair, range(2)), weights)
        pair.check()
    for key in range(2):
        feed(pair, key, weight=0)
    last = pair.optimizer.last_step
    assert (last.window_closed, last.applied, last.weight, last.update_count) == (True, False, 0, 3)
    pair.check()


@on_devices(2)
@modes
def test_weights_under_no_sync(mode):
    pair = Pair(MODES[mode])
    counts = [(1, 0, 7), (0, 3, 0)]
    for _ in range(2):
        for key, weight in enumerate(counts[rank()]):
            with pair.optimizer.no_sync() if key < 2 else torch.enable_grad():
                loss = loss_of(pair.model, key, rank())
                pair.optimizer.backward(loss if weight else loss * NAN, torch.tensor(weight))
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        pair.follow(losses(pair, range(3)), [counts[other][key] for key in range(3) for other in range(2)])
        pair.check()


@on_devices(3)
@modes
def test_steps_differ_by_rank(mode):
    steps = [3, 1, 2]
    ranks = {0: {"accumulate": {"steps": 3}}, 2: {"accumulate": {"steps": 2}}}
    pair = Pair(MODES[mode] | {"ranks": ranks})
    for update in range(2):
        for key in range(steps[rank()]):
            feed(pair, update, key, extra=key == 2)
        assert pair.optimizer.last_step.weight == 6
        pair.follow(
            loss_of(pair.reference, update, key, other, extra=key == 2)
            for other in range(3)
            for key in range(steps[other])
        )
        pair.check()


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "stage2", "forward"])
@reductions
@pytest.mark.parametrize("bad", [0, 1, 2])
def test_clearing_before_step_discards_only_that_micro_batch(bad, reduce, mode):
    pair = Pair(window(mode, 3, reduce))
    for key in range(3):
        (loss_of(pair.model, key, rank()) * (NAN if key == bad else 1)).backward()
        if key == bad:
            pair.model.zero_grad()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
    assert pair.optimizer.last_step.weight == 4
    pair.follow(losses(pair, {0, 1, 2} - {bad}))
    pair.check()


@on_devices(2)
@reductions
def test_clearing_one_parameter_leaves_its_earlier_micro_batches(reduce):
    pair = Pair(window("stage2", 2, reduce) | {"bucket_mb": 1})
    feed(pair, 0)
    loss_of(pair.model, 1, rank()).backward()
    pair.module.second.weight.grad = None
    pair.optimizer.step()
    (sum(losses(pair, [1])) / 4).backward()
    pair.reference.second.weight.grad = None
    (sum(losses(pair, [0])) / 4).backward()
    pair.plain.step()
    pair.check()


@on_devices(3)
@modes
@pytest.mark.parametrize(
    "accumulate", [False, {"steps": 2, "reduce": "last"}, {"steps": 2, "reduce": "every"}], ids=str
)
def test_ranks_without_data_keep_serving(mode, accumulate):
    pair = Pair(MODES[mode] | {"accumulate": accumulate}, "adamw")
    lengths, key = [1, 5, 2], 0
    while True:
        if key < lengths[rank()]:
            loss_of(pair.model, key, rank()).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        if pair.optimizer.last_step.weight == 0:
            break
        key += 1
    steps = 2 if accumulate else 1
    for first in range(0, 5, steps):
        keys = range(first, first + steps)
        pair.follow(
            loss_of(pair.reference, key, other) for other in range(3) for key in keys if key < lengths[other]
        )
    pair.check()
    assert pair.optimizer.last_step.update_count == math.ceil(5 / steps)


@on_devices(3)
@pytest.mark.parametrize("mode", ["plain", "stage1"])
@pytest.mark.parametrize("how", ["no backward", "weight 0, then cleared"])
def test_a_rank_that_sits_out_gets_the_others_edits(mode, how):
    pair = Pair(MODES[mode])
    for step in range(3):
        if rank() != step:
            pair.optimizer.zero_grad()
            loss_of(pair.model, step, rank()).backward()
            nn.utils.clip_grad_norm_(pair.model.parameters(), 0.1)
        elif how != "no backward":
            pair.optimizer.backward(loss_of(pair.model, step) * NAN, weight=0)
            pair.optimizer.zero_grad()
        pair.optimizer.step()
        pair.follow(
            (loss_of(pair.reference, step, other) for other in range(3) if other != step), max_norm=0.1
        )
        pair.check()


@on_devices(2)
@pytest.mark.parametrize(
    "strategy", [{"accumulate": {"steps": 2}}, {"local_sgd": {"steps": 2, "begin_step": 0}}], ids=str
)
def test_buffers_come_from_a_rank_that_had_only_good_data(strategy):
    model = build(lambda: nn.Sequential(nn.Linear(7, 3), nn.BatchNorm1d(3)))
    optimizer = distopt.wrap(model, OPTIMIZERS["sgd"](model.parameters()), strategy)
    for key in range(2):
        x, _ = batch(key)
        weight = max(key, rank())
        optimizer.backward(model(x if weight else x * NAN).square().mean(), weight)
        good = everyones(model[1].running_mean.tolist())[1]
        optimizer.step()
        optimizer.zero_grad()
    assert model[1].running_mean.tolist() == good


@on_devices(1)
@pytest.mark.parametrize("weight", [-1, NAN, math.inf, "3", None, torch.ones(2)], ids=str)
def test_a_bad_weight_is_refused_and_nothing_is_lost(weight):
    pair = Pair(window("plain", 2))
    feed(pair, 0)
    before = bits(pair.module)
    with pytest.raises(distopt.DistoptError, match=r"weight is .* 0 or more"):
        pair.optimizer.backward(loss_of(pair.model, 1, 0), weight)
    assert bits(pair.module) == before
    feed(pair, 1)
    pair.follow(losses(pair, range(2)))
    pair.check()
