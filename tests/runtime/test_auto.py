"""`overlap: {into: auto}` goes by the hardware alone, and no timing changes a bit."""

import pytest
import torch

import distopt
from distopt.meta import Chain
from distopt.meta.stage import Hardware
from distopt.plan import Split, Timing
from distopt.strategy import resolve_world
from tests.ranks import on_ranks, rank
from tests.runtime.oracle import (
    FAST,
    OPTIMIZERS,
    SMALL_BUCKETS,
    STAGE_2,
    TRANSPORTS,
    Pair,
    bits,
    build,
    loss_of,
)
from tests.runtime.test_stock_loops import backward, finish

STEP, FORWARD, BACKWARD = Timing.STEP, Timing.FORWARD, Timing.BACKWARD


def timings(strategy, on_cpu=True, one_host=True, split=None):
    chain = Chain(resolve_world(distopt.Strategy(strategy), 2), by_torch=split)
    chain.fit(Hardware(on_cpu, one_host))
    return chain.policy.schedule.timings


@pytest.mark.parametrize(
    "stages",
    [{}, {"clip": {"max_norm": 1}}, {"precision": {"loss_scale": "dynamic"}}, {"skip_spikes": True}],
    ids=str,
)
def test_the_hardware_decides_whatever_the_stages(stages):
    assert timings(FAST | stages) == (STEP, STEP)
    assert timings(FAST | stages, one_host=False) == (FORWARD, FORWARD)
    assert timings(FAST | stages, on_cpu=False) == (FORWARD, FORWARD)


def test_it_follows_no_other_rank_into_backward():
    assert timings(FAST | {"ranks": {0: {"overlap": {"into": "backward"}}}}) == (BACKWARD, STEP)
    assert timings(FAST | {"ranks": {0: {"overlap": False}}}, on_cpu=False) == (STEP, FORWARD)


def test_under_fsdp_it_stays_inside_step():
    assert timings({"overlap": {"into": "auto"}}, on_cpu=False, split=Split(fsdp=True)) == (STEP, STEP)


@on_ranks(1, 2, 3)
def test_backward_never_moves_a_weight_and_the_plan_never_changes():
    pair = Pair(FAST)
    plan = str(pair.optimizer.plan)
    assert "`into: auto` updates inside step(), because" in plan
    for step in range(5):
        before = bits(pair.module)
        backward(pair, step)
        assert bits(pair.module) == before
        finish(pair)
    assert str(pair.optimizer.plan) == plan


def run_from(folder, start, stop, strategy, dtype):
    model = build(dtype=dtype)
    optimizer = distopt.wrap(model, OPTIMIZERS["adamw"](model.parameters()), SMALL_BUCKETS | strategy)
    if start:
        distopt.load(distopt.latest(folder), model, optimizer)
    for step in range(start, stop):
        loss_of(model, step, rank(), extra=step % 4 != 3).backward()
        optimizer.step()
        optimizer.zero_grad()
    if folder and not start:
        distopt.save(folder, model, optimizer)
    return bits(model)


@on_ranks(2, 3)
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("dtype", "stages"),
    [
        (torch.float32, {}),
        (torch.float32, {"lars": True, "ema": True}),
        (torch.bfloat16, {"precision": True}),
        (torch.bfloat16, {"clip": {"max_value": 0.01}}),
    ],
    ids=["plain", "lars", "masters", "bf16"],
)
def test_every_timing_has_the_same_bits_so_a_run_resumes_under_another(tmp_path, transport, dtype, stages):
    stages = stages | {"transport": transport}
    whole = run_from(None, 0, 7, FAST | stages, dtype)
    run_from(tmp_path, 0, 3, FAST | stages, dtype)
    for overlap in (True, {"into": "forward"}):
        strategy = STAGE_2 | stages | {"overlap": overlap}
        assert run_from(None, 0, 7, strategy, dtype) == run_from(tmp_path, 3, 7, strategy, dtype) == whole
