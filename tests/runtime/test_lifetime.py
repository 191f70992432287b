"""What an optimizer keeps alive, and how long it waits."""

import gc
import weakref
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt.optimizer import engine_of
from distopt.runtime.core import context
from distopt.runtime.core.worker import CommWorker
from distopt.transport import Group
from tests.places import own_device
from tests.ranks import on_accelerators, on_ranks, on_simulated, rank
from tests.runtime.layers import wrap_layers
from tests.runtime.oracle import FAST, MODES, OPTIMIZERS, build, loss_of
from tests.runtime.test_pending_reads import held_up

ALL_MODES = MODES | {"fast": FAST}


def update(model, optimizer, between=lambda: None):
    loss_of(model, rank()).backward()
    between()
    optimizer.step()
    optimizer.zero_grad()


@on_ranks(2)
@pytest.mark.parametrize("mode", ALL_MODES)
@pytest.mark.parametrize("ddp", [False, True])
def test_a_model_that_holds_its_optimizer_is_freed(mode, ddp):
    module = build()
    model = DistributedDataParallel(module) if ddp else module
    module.optimizer = distopt.wrap(model, OPTIMIZERS["adamw"](model.parameters()), ALL_MODES[mode])
    module.scheduler = torch.optim.lr_scheduler.StepLR(module.optimizer, 1)
    with pytest.MonkeyPatch.context() as patch:
        held_up(patch)  # Behind forward, its weights are pending when it is dropped.
        update(model, module.optimizer)
        seen, context = (
            [weakref.ref(one) for one in (module, *module.parameters())],
            engine_of(module.optimizer).context,
        )
        del model, module
        gc.collect(), gc.collect()
    assert context.closed and not any(one() is not None for one in seen)


CALLS = {
    "save": lambda folder, model, optimizer: distopt.save(folder, model, optimizer),
    "load": lambda folder, model, optimizer: distopt.load(distopt.latest(folder), model, optimizer),
    "state_dict": lambda folder, model, optimizer: optimizer.state_dict(),
    "step": lambda folder, model, optimizer: update(model, optimizer),
}


@on_ranks(1)
@pytest.mark.parametrize("call", CALLS)
def test_a_call_leaves_the_callers_variables_alone(tmp_path, call):
    model, logits = build(), torch.ones(3)
    optimizer = distopt.wrap(model, OPTIMIZERS["adamw"](model.parameters()), FAST | {"monitor": True})
    distopt.save(tmp_path, model, optimizer)
    CALLS[call](tmp_path, model, optimizer)
    seen = weakref.ref(logits)
    del logits
    assert seen() is None


def garbage_of(step):
    step(), step(), step()
    while gc.collect():  # What earlier tests have left may take several rounds.
        pass
    gc.disable()
    try:
        step(), step()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        return [repr(one)[:200] for one in gc.garbage]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


STAGES = {
    "none": {},
    "many": {"lars": True, "monitor": True, "ema": True, "clip": {"max_value": 1}},
    "p2p": {"transport": "p2p", "accumulate": {"steps": 2}},
    "collective": {"transport": "collective", "compress": {"gradients": "int8"}},
}


@on_ranks(2)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("stages", STAGES)
def test_a_step_leaves_no_cyclic_garbage(mode, stages):
    model = build(dtype=torch.float32)
    optimizer = distopt.wrap(model, OPTIMIZERS["adamw"](model.parameters()), MODES[mode] | STAGES[stages])
    assert not (found := garbage_of(lambda: update(model, optimizer))), found


@on_ranks(2)
@pytest.mark.parametrize("mode", ["plain", "stage2", "forward"])
def test_nor_does_one_that_clips_or_has_an_unknown_optimizer(mode):
    model = build()
    optimizer = distopt.wrap(
        model, torch.optim.RMSprop(model.parameters()), MODES[mode] | {"skip_spikes": True}
    )

    def clip():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.clip_grad_norm_(0.1)

    with pytest.MonkeyPatch.context() as patch:
        # Lightning sets this. torch's own step() then looks for NVIDIA's library, which leaves garbage.
        patch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
        held_up(patch)
        assert not (found := garbage_of(lambda: update(model, optimizer, clip))), found


@on_accelerators(2)
def test_nor_does_one_on_a_device():
    _, optimizer, step = wrap_layers(FAST | {"clip": {"max_norm": 1}})
    assert not (found := garbage_of(step)), found
    # A forked worker that collected the copy of this would call CUDA.
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device=own_device())
    assert not (found := garbage_of(step)), found
    optimizer.close()


@on_simulated(2)
@pytest.mark.parametrize("mode", ["plain", "fast"])
def test_a_dropped_optimizer_lets_its_last_data_arrive_before_it_aborts(mode):
    model, events, drain, abort = build(), [], CommWorker.drain, Group.abort
    optimizer = distopt.wrap(model, OPTIMIZERS["sgd"](model.parameters()), ALL_MODES[mode])
    update(model, optimizer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(context, "time", SimpleNamespace(sleep=lambda _: events.append("pause")))
        patch.setattr(CommWorker, "drain", lambda worker: drain(worker) or events.append("drained"))
        patch.setattr(Group, "abort", lambda group: events.append("abort") or abort(group))
        del optimizer
    assert events[:3] == ["drained", "pause", "abort"]


@on_ranks(2)
def test_an_unset_timeout_is_that_of_the_process_group():
    def timeout(seconds, strategy):
        model, group = build(), dist.new_group(timeout=timedelta(seconds=seconds))
        optimizer = distopt.wrap(model, OPTIMIZERS["sgd"](model.parameters()), strategy, process_group=group)
        context = engine_of(optimizer).context
        (found,) = {context.control.group.timeout_s, context.transport.group.timeout_s}
        optimizer.close()
        dist.destroy_process_group(group)
        return found

    assert timeout(7200, "fast") == 7200
    assert timeout(7200, {"timeout_s": 90}) == 90
    assert timeout(10**8, None) == 10**6
