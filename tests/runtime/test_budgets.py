"""What a step costs the simulated device in memory, launches and waits. All of them are counts."""

import contextlib
import os

import pytest
import torch

import distopt
from distopt.kernels import builders
from tests.places import SIMULATED, own_device
from tests.ranks import close_pool, on_simulated, rank, real_message_sizes, run, world
from tests.runtime.layers import wrap_layers
from tests.runtime.oracle import MODES, OPTIMIZERS, STAGE_2
from tests.runtime.test_simulated import CASES, STAGES
from tests.simulated import backend, device
from tests.simulated.launches import Launches

# GPT-2's 148 tensors, and buckets of 25 MiB, at a 64th of their size.
WIDTH, SHRUNK = 768, 64
BLOCK = [WIDTH * factor for factor in (1, 1, 3 * WIDTH, 3, WIDTH, 1, 1, 1, 4 * WIDTH, 4, 4 * WIDTH, 1)]
REAL_GPT_2 = [50257 * WIDTH, 1024 * WIDTH, *BLOCK * 12, WIDTH, WIDTH]
GPT_2 = [size // SHRUNK for size in REAL_GPT_2]
CLIP, MASTERS = {"clip": {"max_norm": 1.0}}, {"precision": {"master_weights": True}}


@on_simulated(2, 3)
@pytest.mark.parametrize("lars", [False, True])
def test_with_overlap_a_late_device_holds_a_small_part_of_the_gradient(lars):
    sizes, strategy = [2**16] * 64, STAGE_2 | {"overlap": True, "bucket_mb": 0.25, "lars": lars}
    _, optimizer, step = wrap_layers(strategy, sizes, OPTIMIZERS["adamw"])
    device.empty_cache()
    before = device.reserved_bytes()
    for _ in range(3):
        step()
    assert 0 < device.reserved_bytes() - before <= 0.15 * 4 * sum(sizes)
    optimizer.close()


@on_simulated(2)
@pytest.mark.parametrize(("mode", "stage"), CASES)
def test_a_steady_step_never_waits_for_the_device_and_takes_no_more_memory(mode, stage):
    _, optimizer, step = wrap_layers(MODES[mode] | STAGES[stage])
    step(), step(), step()
    before = device.host_waits(), device.reserved_bytes()
    step(), step()
    assert (device.host_waits(), device.reserved_bytes()) == before
    optimizer.close()


class Counted:
    """Stands in for Triton's device code, which the simulated device cannot run. A launch is all it makes."""

    def __getitem__(self, grid):
        def launch(table, **_):
            table.clone()

        return launch


@contextlib.contextmanager
def triton_counted():
    from distopt.kernels import triton_device

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builders.TritonBuilder, "_DEVICE", device.NAME)
        patch.setattr(builders, "failed_trial", lambda *_: None)
        patch.setattr(triton_device, "run", Counted())
        yield


def check_gpt_2(shrunk):
    """Under `fast`, with either way of clipping. Returns the figures that the manual has."""
    sizes, figures = [size // shrunk for size in REAL_GPT_2], {}
    strategy = distopt.Strategy("fast").to_dict() | CLIP | {"bucket_mb": 25 / shrunk, "kernel": "triton"}
    with real_message_sizes(), triton_counted():
        before = device.allocated_bytes()
        _, optimizer, step = wrap_layers(strategy, sizes, OPTIMIZERS["adamw"])
        device.empty_cache()
        start, plan, whole = device.reserved_bytes(), optimizer.plan, 4 * sum(sizes)
        step(), step(), step()
        waits = device.host_waits()
        with Launches() as launches:
            step()
        figures["waits"] = device.host_waits() - waits
        figures["launches"] = (launches.by_operator.total() - len(sizes)) / len(plan._buckets)
        own = plan.gradient_bytes[rank()]
        figures["memory"] = (device.reserved_bytes() - start - own - 4 * max(sizes)) / whole
        planned = plan.state_bytes[rank()] + own + plan.scratch_bytes[rank()]
        figures["plan"] = planned / (device.allocated_bytes() - before - whole)
        optimizer.close()
    print(world(), figures, launches.by_operator)
    assert own == pytest.approx(whole / world(), rel=0.01) and launches.by_operator["clone"] >= len(
        plan._buckets
    )
    assert 0 < figures["memory"] <= 0.15 and figures["plan"] == pytest.approx(1, abs=0.05), figures
    assert figures["waits"] == 0 and figures["launches"] <= 4, (figures, launches.by_operator)


@on_simulated(2)
def test_gpt_2_under_fast_keeps_to_its_budgets():
    check_gpt_2(SHRUNK)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "shrunk"), [(2, 1), (8, int(os.environ.get("DISTOPT_SHRUNK", SHRUNK)))])
def test_so_it_does_at_its_real_size_and_on_eight_ranks(size, shrunk):
    try:
        run(size, lambda: check_gpt_2(shrunk), on=SIMULATED)
    finally:
        close_pool(size, SIMULATED)


@on_simulated(2, 3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "stages",
    [
        *MODES.values(),
        {"overlap": True},
        STAGE_2 | {"ranks": {0: {"sharded": {"share": 3}}}},
        STAGE_2 | {"accumulate": {"steps": 2}},
        STAGE_2 | {"accumulate": {"steps": 2, "reduce": "last"}},
        STAGE_2 | {"offload": True},
        STAGE_2 | {"offload": True, "accumulate": {"steps": 2}},
        MODES["overlap"] | {"accumulate": {"steps": 2}},
        MODES["overlap"] | {"accumulate": {"steps": 2, "reduce": "every"}},
    ],
    ids=str,
)
def test_the_plan_has_the_allocators_bytes(stages, dtype):
    sizes, before = [3 << 17, *[5 << 13] * 8], (device.allocated_bytes(), device.pinned_bytes())
    strategy = stages | MASTERS | {"bucket_mb": 0.25}
    _, optimizer, step = wrap_layers(strategy, sizes, OPTIMIZERS["sgd"], dtype)
    for _ in range(4):
        step()
    plan, weights = optimizer.plan, dtype.itemsize * sum(sizes)
    planned = sum(own[rank()] for own in (plan.state_bytes, plan.gradient_bytes, plan.scratch_bytes))
    assert device.allocated_bytes() - before[0] - weights == pytest.approx(planned, rel=0.05)
    assert device.pinned_bytes() - before[1] == pytest.approx(plan.pinned_bytes[rank()], abs=8192)
    assert "of scratch" in str(plan) and ("is pinned" in str(plan)) == ("offload" in stages)
    optimizer.close()


def launches_of_a_step(strategy, optimizer="adamw", dtype=torch.float32, sizes=GPT_2, steps=1):
    strategy = {"bucket_mb": 25 / SHRUNK} | strategy
    _, wrapped, step = wrap_layers(strategy, sizes, OPTIMIZERS[optimizer], dtype)
    step(), step()
    with Launches() as launches:
        for _ in range(steps):
            step()
    wrapped.close()
    launches.by_operator["ones_like"] -= steps * len(sizes)  # These are the model's.
    return launches


@on_simulated(2)
@pytest.mark.parametrize(("stages", "budget"), [(CLIP, 150), ({"lars": True}, 1300)], ids=["clip", "lamb"])
def test_a_step_of_gpt_2_takes_few_launches(stages, budget):
    launches = launches_of_a_step(STAGE_2 | stages).by_operator
    assert bool(launches["_fused_adamw_"]) == (stages is CLIP) and launches.total() <= budget, launches


@on_simulated(2)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "strategy",
    [
        CLIP,
        {"lars": True, "skip_nonfinite": True},
        STAGE_2 | CLIP | {"accumulate": {"steps": 2}},
        STAGE_2 | CLIP | {"kernel": "foreach", "lars": True},
        MODES["overlap"] | {"kernel": "foreach", "ema": True},
        MODES["forward"] | CLIP | {"lars": True},
    ],
    ids=["clip", "skip", "accumulate", "foreach with lars", "foreach with ema", "forward"],
)
def test_no_foreach_operator_goes_tensor_by_tensor(strategy, dtype, optimizer):
    launches = launches_of_a_step(strategy | MASTERS, optimizer, dtype, [96, 7, 300, 64] * 2, steps=2)
    assert launches.by_operator["_foreach_copy_"] and not launches.slow


@on_simulated(1)
def test_the_count_knows_the_slow_routes():
    tensors = [torch.ones(3, device=own_device()) for _ in range(5)]
    factor = torch.ones((), device=own_device())
    wide = factor.double()
    with Launches() as launches:
        torch._foreach_div_(tensors, factor)
        torch._foreach_mul_(tensors, wide)
        torch._foreach_add_(tensors, [factor] * 5)
    assert launches.by_operator == {"_foreach_div_": 1, "_foreach_mul_": 5, "_foreach_add_": 5}
    assert launches.slow == {"_foreach_mul_", "_foreach_add_"}


@on_simulated(2)
@pytest.mark.parametrize("mode", MODES)
def test_a_bucket_is_packed_and_launched_before_the_wait_for_the_one_before(mode):
    with pytest.MonkeyPatch.context() as patch:
        _, optimizer, step = wrap_layers(MODES[mode])
        step()
        launch, sums, beside = backend.Backend._launch, [], []

        def noting(self, collective, *args):
            work = launch(self, collective, *args)
            if "reduce" in collective and args[1][0].dtype != torch.float64:  # Those are the norms.
                beside.append(sum(earlier.tensors is not None for earlier in sums))
                sums.append(work)
            return work

        patch.setattr(backend.Backend, "_launch", noting)
        step()
        assert beside == [0, 1, 1, 1, 1, 1]
        optimizer.close()
