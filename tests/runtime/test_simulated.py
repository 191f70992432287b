"""Training on the simulated device, against one process on the CPU. Each test also fails on any race."""

import copy
from unittest import mock

import pytest
import torch

import distopt
from distopt.runtime.core.worker import CommWorker
from tests.ranks import on_accelerators, on_simulated, world
from tests.runtime.layers import GraphPool, wrap_layers
from tests.runtime.oracle import MODES, OPTIMIZERS, Average, Pair, bits, build, everyones
from tests.simulated import backend, device

modes = pytest.mark.parametrize("mode", MODES)
STAGES = {
    "none": {},
    "lars": {"lars": {"coeff": 0.02}},
    "clip": {"clip": {"max_norm": 0.1}},
    "uneven": {"ranks": {0: {"sharded": {"share": 3}}}},
    "ema": {"ema": {"decay": 0.5}},
}
# Clipping needs the whole gradient before any update, and a share needs sharding.
CASES = [(m, s) for m in MODES for s in STAGES if (m, s) not in {("overlap", "clip"), ("plain", "uneven")}]


def pair_in(strategy, optimizer="sgd", ddp=None):
    """Its reference is on the CPU."""
    model, reference = build(dtype=torch.float32), build(dtype=torch.float32, device="cpu")
    return Pair(strategy, optimizer, model, ddp, reference)


@on_simulated(2, 3)
@pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
@pytest.mark.parametrize(("mode", "stage"), CASES)
def test_it_matches_one_process_and_all_ranks_launch_in_one_order(mode, stage, ddp):
    optimizer = list(OPTIMIZERS)[(CASES.index((mode, stage)) + world()) % len(OPTIMIZERS)]
    backend.launched.clear()
    pair = pair_in(MODES[mode] | STAGES[stage], optimizer, ddp)
    average = Average(pair.reference, 0.5)
    for step in range(3):
        pair.train(1, step)
        average.update()
    if stage == "ema":
        average.check(pair.module, pair.optimizer)
    assert backend.launched and all(other == backend.launched for other in everyones(backend.launched))
    pair.optimizer.close()


@on_accelerators(2)
@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("mode", ["plain", "overlap", "forward"])
def test_a_checkpoint_resumes_bit_for_bit_and_also_loads_on_the_cpu(mode, blocking, tmp_path):
    first, second = (pair_in(MODES[mode], "adamw") for _ in range(2))
    on_cpu = Pair(MODES["stage2"], "adamw", build(dtype=torch.float32, device="cpu"))
    first.train(2)
    saved = distopt.save(tmp_path, first.model, first.optimizer, blocking=blocking)
    halfway = copy.deepcopy((first.reference, first.plain))
    first.train(2, start=2)
    path = saved if blocking else saved.wait()
    for pair in (second, on_cpu):
        pair.reference.load_state_dict(halfway[0].state_dict())
        pair.plain.load_state_dict(copy.deepcopy(halfway[1].state_dict()))
        distopt.load(path, pair.model, pair.optimizer)
        pair.train(2, start=2)
    assert bits(second.module) == bits(first.module)
    for pair in (first, second, on_cpu):
        pair.optimizer.close()


@on_simulated(2)
@modes
def test_the_memory_of_a_graph_is_not_reused_before_its_gradient_is_read(mode):
    (model, optimizer, step), pool = wrap_layers(MODES[mode]), GraphPool()
    for _ in range(3):
        step(pool.ones_like)
    assert all(weight.eq(-3).all() for weight in model)
    optimizer.close()


def without_the_workers_wait():
    run = CommWorker._run
    return mock.patch.object(CommWorker, "_run", lambda self, work, _, task: run(self, work, [], task))


REMOVALS = {
    "the worker's wait for the model": without_the_workers_wait,
    "the model's wait for the worker": lambda: mock.patch.object(CommWorker, "wait", lambda *_: None),
    "the wait for a collective": lambda: mock.patch.object(backend.Work, "wait", lambda *_: True),
    "the wait before a gradient is dropped": lambda: mock.patch.object(
        CommWorker, "let_go", lambda self, task: self._held.pop(task, None)
    ),
}


@on_simulated(2)
@pytest.mark.parametrize("removed", REMOVALS)
def test_the_device_reports_a_race_if_a_safeguard_is_removed(removed):
    (model, optimizer, step), pool = wrap_layers(MODES["overlap"]), GraphPool()
    step(pool.ones_like)
    assert not device.take_problems()
    with REMOVALS[removed]():
        step(pool.ones_like)
        model[0].sum()
    assert any("may overtake" in problem for problem in device.take_problems())
    optimizer.close()
