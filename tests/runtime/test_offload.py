"""`offload`: the same results with the state on the host, and next to nothing left on the device."""

import math

import pytest
import torch

import distopt
from tests.places import own_device
from tests.ranks import on_accelerators, on_ranks, on_simulated, rank, world
from tests.runtime import test_compact_state as compact
from tests.runtime.layers import wrap_layers
from tests.runtime.oracle import FAST, FORWARD, OPTIMIZERS, STAGE_2, Average, Pair, bits, build, held, loss_of
from tests.runtime.test_monitor import assert_reported
from tests.runtime.test_row_wise import OPTIONS, ByRows, Tables
from tests.runtime.test_stock_loops import EDITS, backward, finish, train
from tests.simulated import device

OFFLOAD = {"offload": True}
STRATEGIES = {
    "alone": {},
    "stage 1": {"sharded": True},
    "fast with clip": FAST | {"clip": {"max_norm": 0.2, "max_value": 0.05}, "monitor": True},
    "lars": FORWARD | {"lars": True, "skip_nonfinite": True},
    "one rank": STAGE_2 | {"lars": True, "ranks": {0: {"offload": False}}},
    "mirror": STAGE_2 | {"ranks": {0: {"sharded": False}}, "clip": {"max_norm": 0.2}},
}


def offloaded(strategy, optimizer="adamw", dtype=torch.float32):
    return Pair(OFFLOAD | strategy, optimizer, build(dtype=dtype))


def held_on(optimizer):
    return {
        x.device.type
        for entry in held(optimizer).values()
        for x in entry.values()
        if isinstance(x, torch.Tensor)
    }


@on_accelerators(2)
@pytest.mark.parametrize("name", STRATEGIES)
def test_it_changes_no_result(name):
    pair = offloaded(STRATEGIES[name], "sgd" if name in ("alone", "mirror") else "adamw")
    for step in range(4):
        for model, _ in pair.sides():  # An edit between two updates counts.
            model.head.bias.data.mul_(0.5)
        pair.step(lambda model, other, step=step: loss_of(model, step, other, extra=step != 1))
    if "monitor" in STRATEGIES[name]:
        assert_reported(pair.optimizer, pair.norms, rel=1e-4)
    assert (held_on(pair.optimizer) == {"cpu"}) == ((name, rank()) != ("one rank", 0))
    pair.optimizer.close()


@on_accelerators(1)
def test_one_rank_with_an_average_of_the_weights():
    pair = offloaded({"ema": {"decay": 0.5}})
    average = Average(pair.reference, 0.5)
    for step in range(3):
        pair.train(1, step)
        average.update()
    average.check(pair.module, pair.optimizer)
    pair.train(1, 3)


@on_accelerators(2)
@pytest.mark.parametrize("reduce", ["auto", "last"])
def test_with_accumulation_a_discarded_batch_and_an_overflow(reduce):
    stages = {
        "accumulate": {"steps": 3, "reduce": reduce},
        "clip": {"max_norm": 0.2},
        "precision": {"loss_scale": "dynamic"},
    }
    pair = offloaded(STAGE_2 | stages)
    for update in range(3):
        for part in range(3):
            pair.optimizer.backward(loss_of(pair.model, 99), 5)
            pair.optimizer.zero_grad()
            loss = loss_of(pair.model, update, part, rank(), extra=part == 0)
            pair.optimizer.backward(loss * (math.inf if (update, part, rank()) == (1, 1, 1) else 1), 1 + part)
            pair.optimizer.step()
            pair.optimizer.zero_grad()
        assert pair.optimizer.last_step.applied == (update != 1)
        if update != 1:
            parts = [(part, other) for part in range(3) for other in range(world())]
            losses = (loss_of(pair.reference, update, *key, extra=key[0] == 0) for key in parts)
            pair.follow(losses, [1 + part for part, _ in parts])
        pair.check()
    pair.optimizer.close()


@on_accelerators(2)
def test_with_stock_calls_and_a_second_backward():
    pair = offloaded(STAGE_2, "sgd")
    for edit in ("clip", "inf", "clip_each", "by_value_then_norm"):
        train(pair, EDITS[edit], steps=2)
    for key in range(2):
        backward(pair, key)
        for model, _ in pair.sides():
            EDITS["clip"](model)
    finish(pair)
    pair.optimizer.close()


@on_accelerators(2)
@pytest.mark.parametrize(
    "stages", [STAGE_2, {"local_sgd": {"steps": 2, "begin_step": 0}}], ids=["sharded", "local_sgd"]
)
def test_compact_state_has_the_bits_of_a_cpu_run_and_their_checkpoints_pass_both_ways(stages, tmp_path):
    strategy = stages | {"precision": compact.INT8 | compact.PACKED}
    on_cpu = compact.Run(strategy, torch.bfloat16)
    ours = compact.Run(strategy | OFFLOAD, torch.bfloat16, device=own_device())
    compact.assert_identical(ours.train(0, 2).result(), on_cpu.train(0, 2).result())
    paths = [distopt.save(tmp_path, each.model, each.optimizer) for each in (ours, on_cpu)]
    later = on_cpu.train(2, 4).result()
    for each, path in zip((on_cpu, ours.train(5, 7)), paths, strict=True):
        distopt.load(path, each.model, each.optimizer)
        compact.assert_identical(each.train(2, 4).result(), later)
    ours.optimizer.close()


@on_accelerators(2)
@pytest.mark.parametrize("offload", [False, True])
def test_compact_and_row_wise_state_work_on_the_device_too(offload):
    strategy = STAGE_2 | {"precision": compact.INT8, "skip_nonfinite": True, "lars": True}
    ours, on_cpu = compact.Run(strategy | {"offload": offload}, device=own_device()), compact.Run(strategy)
    torch.testing.assert_close(
        *(compact.flat(each.train(0, 3).model) for each in (ours, on_cpu)), rtol=0, atol=1e-3
    )
    ours.optimizer.close()

    model, reference = (build(lambda: Tables(sparse=False), torch.float32) for _ in range(2))
    for net in (model, reference):
        net.forward = lambda x, net=net: net.head(
            torch.cat([x @ net.small.weight[:7], x @ net.large.weight[:7]], 1)
        )
    pair = Pair(
        STAGE_2 | {"offload": offload},
        ByRows,
        model.to(own_device()),
        reference=reference,
        wrapped=lambda params: distopt.optim.RowWiseAdagrad(params, **OPTIONS),
    )
    pair.train()
    pair.optimizer.close()


@on_simulated(2)
@pytest.mark.parametrize(
    "stages", [{}, {"clip": {"max_norm": 1}, "accumulate": {"steps": 2}}], ids=["plain", "window"]
)
def test_the_device_holds_only_the_buckets_in_flight_and_backward_never_waits(stages):
    sizes, bucket = [2**16] * 64, 4 * 2**16
    strategy = STAGE_2 | OFFLOAD | stages | {"bucket_mb": bucket / 2**20}
    model, optimizer, step = wrap_layers(strategy, sizes, OPTIMIZERS["adamw"])
    device.empty_cache()
    before = device.reserved_bytes()
    assert held_on(optimizer) == {"cpu"}
    for _ in range(4):
        step()
    assert 0 < device.reserved_bytes() - before <= 10 * bucket
    assert optimizer.plan.state_bytes == (0, 0) and optimizer.plan.host_bytes[0] == (
        10 if stages else 8
    ) * sum(sizes)
    assert "on the host" in str(optimizer.plan)
    assert any(type(param).__name__.startswith("Pending") for param in model.parameters())
    optimizer.synchronize()
    waits = device.host_waits()
    sum(param.sum() for param in model.parameters()).backward()
    assert device.host_waits() == waits
    optimizer.close()


@on_accelerators(2)
def test_without_the_extension_another_kernel_updates_on_the_host():
    with pytest.MonkeyPatch.context() as patch:
        if rank():
            patch.setenv("DISTOPT_BUILD_NATIVE", "0")
        pair = offloaded({})
        pair.train()
    assert held_on(pair.optimizer) == {"cpu"} and "Kernel: fused" in str(pair.optimizer.plan)


@on_ranks(2)
def test_on_a_cpu_it_has_nothing_to_do_and_says_so():
    pair, without = Pair(STAGE_2 | OFFLOAD), Pair(STAGE_2)
    pair.train(), without.train()
    assert bits(pair.module) == bits(without.module) and pair.optimizer.plan.host_bytes == (0, 0)
    assert "`offload` has nothing to move" in str(pair.optimizer.plan)


@on_ranks(2)
def test_refusals():
    for strategy, optimizer, message in [
        ({"overlap": True}, "sgd", "hold up backward"),
        ({"ranks": {1: {"offload": False}}}, "sgd", "Turn on `sharded`"),
        ({}, torch.optim.RMSprop, "does not know RMSprop"),
    ]:
        with pytest.raises(distopt.StrategyError, match=message):
            Pair(OFFLOAD | strategy, optimizer)
