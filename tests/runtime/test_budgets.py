"""What a step costs the simulated device in memory, launches and waits. All of them are counts."""

import pytest
import torch

from tests.accelerators import accelerator, device_group, on_accelerators
from tests.runtime.layers import wrap_layers
from tests.runtime.oracle import MODES, OPTIMIZERS, STAGE_2
from tests.runtime.test_simulated import CASES, STAGES
from tests.simulated import backend, device
from tests.simulated.launches import Launches

# GPT-2's 148 tensors, and buckets of 25 MiB, at a 64th of their size.
WIDTH, SHRUNK = 768, 64
BLOCK = [WIDTH * factor for factor in (1, 1, 3 * WIDTH, 3, WIDTH, 1, 1, 1, 4 * WIDTH, 4, 4 * WIDTH, 1)]
GPT_2 = [size // SHRUNK for size in (50257 * WIDTH, 1024 * WIDTH, *BLOCK * 12, WIDTH, WIDTH)]
CLIP, MASTERS = {"clip": {"max_norm": 1.0}}, {"precision": {"master_weights": True}}


@on_accelerators(2, 3)
@pytest.mark.parametrize("lars", [False, True])
def test_with_overlap_a_late_device_holds_a_small_part_of_the_gradient(lars):
    sizes, strategy = [2**16] * 64, STAGE_2 | {"overlap": True, "bucket_mb": 0.25, "lars": lars}
    with device_group() as group:
        _, optimizer, step = wrap_layers(group, strategy, sizes, OPTIMIZERS["adamw"])
        device.empty_cache()
        before = device.reserved_bytes()
        for _ in range(3):
            step()
        assert 0 < device.reserved_bytes() - before <= 0.15 * 4 * sum(sizes)
        optimizer.close()


@pytest.mark.mostly_slow
@on_accelerators(2)
@pytest.mark.parametrize(("mode", "stage"), CASES)
def test_a_steady_step_never_waits_for_the_device_and_takes_no_more_memory(mode, stage):
    with device_group() as group:
        _, optimizer, step = wrap_layers(group, MODES[mode] | STAGES[stage])
        step(), step(), step()
        before = device.host_waits(), device.reserved_bytes()
        step(), step()
        assert (device.host_waits(), device.reserved_bytes()) == before
        optimizer.close()


def launches_of_a_step(strategy, optimizer="adamw", dtype=torch.float32, sizes=GPT_2, steps=1):
    with device_group() as group:
        strategy = {"bucket_mb": 25 / SHRUNK} | strategy
        _, wrapped, step = wrap_layers(group, strategy, sizes, OPTIMIZERS[optimizer], dtype)
        step(), step()
        with Launches() as launches:
            for _ in range(steps):
                step()
        wrapped.close()
    launches.by_operator["ones_like"] -= steps * len(sizes)  # These are the model's.
    return launches


@on_accelerators(2)
@pytest.mark.parametrize(("stages", "budget"), [(CLIP, 150), ({"lars": True}, 1300)], ids=["clip", "lamb"])
def test_a_step_of_gpt_2_takes_few_launches(stages, budget):
    launches = launches_of_a_step(STAGE_2 | stages).by_operator
    assert bool(launches["_fused_adamw_"]) == (stages is CLIP) and launches.total() <= budget, launches


@pytest.mark.mostly_slow
@on_accelerators(2)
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


@on_accelerators(1)
def test_the_count_knows_the_slow_routes():
    tensors = [torch.ones(3, device=accelerator()) for _ in range(5)]
    factor = torch.ones((), device=accelerator())
    wide = factor.double()
    with Launches() as launches:
        torch._foreach_div_(tensors, factor)
        torch._foreach_mul_(tensors, wide)
        torch._foreach_add_(tensors, [factor] * 5)
    assert launches.by_operator == {"_foreach_div_": 1, "_foreach_mul_": 5, "_foreach_add_": 5}
    assert launches.slow == {"_foreach_mul_", "_foreach_add_"}


@on_accelerators(2)
@pytest.mark.parametrize("mode", MODES)
def test_a_bucket_is_packed_and_launched_before_the_wait_for_the_one_before(mode):
    with device_group() as group, pytest.MonkeyPatch.context() as patch:
        _, optimizer, step = wrap_layers(group, MODES[mode])
        step()
        launch, sums, beside = backend.Backend._launch, [], []

        def noting(self, collective, *args):
            work = launch(self, collective, *args)
            if "reduce" in collective:
                beside.append(sum(earlier.tensors is not None for earlier in sums))
                sums.append(work)
            return work

        patch.setattr(backend.Backend, "_launch", noting)
        step()
        assert beside == [0, 1, 1, 1, 1, 1]
        optimizer.close()
