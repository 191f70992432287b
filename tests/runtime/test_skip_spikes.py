"""`skip_spikes`, against its formula beside one process of torch.optim."""

import contextlib
import io
import math
import warnings

import pytest
import torch
from torch import nn

import distopt
from tests.ranks import on_accelerators, on_ranks, on_simulated, rank, world
from tests.runtime.layers import wrap_layers
from tests.runtime.oracle import FAST, MODES, OPTIMIZERS, SMALL_BUCKETS, Pair, bits, build, loss_of
from tests.simulated import device

SPIKES = {"skip_spikes": {"sigmas": 4, "window": 6}}
# A spike too early to tell, a spike, a NaN, and then a lasting change of level.
FACTORS = [1, 1.2, 1, 1, 1, 300, 1, math.nan, 1, 1, 1, 1, 1, *[1e3] * 4]
SKIPPED = [5, 7, 13]
LAYOUTS = {name: mode for name, mode in MODES.items() if name != "overlap"} | {
    "fast": FAST,
    "clip": FAST | {"clip": {"max_norm": 0.1, "max_value": 0.05}},
    "mirror": FAST | {"ranks": {0: {"sharded": False}}},
    "lars and monitor": FAST | {"lars": True, "monitor": True},
    "skip_nonfinite": FAST | {"skip_nonfinite": True},
}


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped an update")
        yield


def spiking_loss(model, step, other):
    """Only the last rank's batch is bad."""
    return loss_of(model, step % 2, other) * (FACTORS[step] if other == world() - 1 else 1)


def train(pair, between=lambda model: None):
    spikes, skipped = pair.spikes, []
    pair.plain.param_groups[0]["lr"] = pair.optimizer.param_groups[0]["lr"] = 1e-5
    for step in range(len(FACTORS)):
        spiking_loss(pair.model, step, rank()).backward()
        between(pair.module)
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        losses = [spiking_loss(pair.reference, step, other) for other in range(world())]
        pair.follow(losses, max_norm=getattr(between, "max_norm", None))
        assert pair.optimizer.last_step.applied == (not spikes.skipped)
        assert pair.optimizer.last_step.grad_norm == pytest.approx(spikes.norm, nan_ok=True)
        skipped += [step] if spikes.skipped else []
        pair.check()
    assert skipped[:3] == SKIPPED and len(FACTORS) - 1 not in skipped
    assert pair.optimizer.last_step.update_count == len(FACTORS) - len(skipped)


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_it_skips_what_the_formula_does(layout, optimizer):
    with quietly():
        train(Pair(LAYOUTS[layout] | SPIKES, optimizer))


@on_ranks(2)
@pytest.mark.parametrize("mode", ["plain", "stage2"])
def test_it_goes_by_the_norm_before_the_loop_clips(mode):
    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    clip.max_norm = 0.01
    with quietly():
        train(Pair(MODES[mode] | SPIKES), clip)


@on_ranks(2)
def test_an_unknown_optimizer_is_skipped_too():
    with quietly():
        train(Pair(FAST | SPIKES, lambda params: torch.optim.RMSprop(params, eps=1e-3)))


@on_accelerators(2)
@pytest.mark.parametrize("stages", [{}, {"offload": True}, {"ema": True}], ids=str)
def test_a_device_skips_the_same(stages):
    with quietly():
        model = build()
        pair = Pair(FAST | SPIKES | stages, "adamw", model, reference=build())
        train(pair)
        pair.optimizer.close()


@on_simulated(2)
def test_the_host_waits_no_more_than_for_skip_nonfinite():
    waits = {}
    for key in ("skip_spikes", "skip_nonfinite"):
        _, optimizer, step = wrap_layers(FAST | {key: True})
        step(), step(), step()
        before = device.host_waits()
        step(), step()
        waits[key] = device.host_waits() - before
        optimizer.close()
    assert waits["skip_spikes"] <= waits["skip_nonfinite"]


def run_steps(model, optimizer, steps):
    applied = []
    for step in steps:
        spiking_loss(model, step, rank()).backward()
        optimizer.step()
        optimizer.zero_grad()
        applied.append(optimizer.last_step.applied)
    return applied


def fresh(strategy):
    model = build(dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return model, distopt.wrap(model, optimizer, SMALL_BUCKETS | strategy)


@on_ranks(2)
def test_under_local_sgd_all_ranks_skip_when_one_has_a_spike():
    with quietly():
        applied = run_steps(*fresh(SPIKES | {"local_sgd": {"steps": 2}}), range(9))
    assert [step for step, own in enumerate(applied) if not own] == SKIPPED[:2]


@on_ranks(2)
@pytest.mark.parametrize("way", ["checkpoint", "state dict", "dcp"])
def test_a_resumed_run_has_the_same_bits(tmp_path, way):
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as dcp_state

    whole, first, second = (fresh(FAST | SPIKES) for _ in range(3))
    with quietly():
        expected = run_steps(*whole, range(len(FACTORS)))
        applied = run_steps(*first, range(SKIPPED[0]))
        if way == "checkpoint":
            distopt.load(distopt.save(tmp_path, *first), *second)
        elif way == "state dict":
            torch.save([part.state_dict() for part in first], file := io.BytesIO())
            for part, saved in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
                part.load_state_dict(saved)
        else:
            dcp.save(dict(zip("mo", dcp_state.get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
            dcp.load(
                saved := dict(zip("mo", dcp_state.get_state_dict(*second), strict=True)),
                checkpoint_id=tmp_path,
            )
            dcp_state.set_state_dict(*second, model_state_dict=saved["m"], optim_state_dict=saved["o"])
        applied += run_steps(*second, range(SKIPPED[0], len(FACTORS)))
    assert applied == expected and not applied[SKIPPED[0]]
    assert bits(second[0]) == bits(whole[0])


@on_ranks(1)
def test_a_skip_warns_with_the_norm_and_the_limit():
    pair = fresh(SPIKES)
    run_steps(*pair, range(SKIPPED[0]))
    with pytest.warns(UserWarning, match=r"the gradient's norm is [\d.]+, and `skip_spikes` allows [\d.]+"):
        run_steps(*pair, SKIPPED[:1])
    with pytest.warns(UserWarning, match="held an inf or a NaN"):
        run_steps(*pair, SKIPPED[1:2])


@on_ranks(1)
def test_it_is_refused_beside_an_update_during_backward():
    model = build()
    with pytest.raises(distopt.StrategyError, match=r"skip_spikes on rank 0.*whole gradient.*into: auto"):
        distopt.wrap(model, OPTIMIZERS["sgd"](model.parameters()), SPIKES | {"overlap": True})


@on_ranks(2)
@pytest.mark.parametrize("strategy", [{}, FAST], ids=["kept", "fast"])
def test_a_nan_that_the_loop_makes_after_backward_is_skipped_too(strategy):
    pair = Pair(strategy | {"skip_spikes": True})
    before = bits(pair.module)
    loss_of(pair.model, 0, rank()).backward()
    pair.module.head.bias.grad.mul_(math.nan)
    with pytest.warns(UserWarning, match=r"the gradient of head\.bias held an inf or a NaN"):
        pair.optimizer.step()
    assert bits(pair.module) == before
