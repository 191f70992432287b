"""What a step allocates, and how it accounts for its time. No test here has a limit on time."""

import gc
import time

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import distopt
from distopt.runtime.core import profiling
from tests.ranks import on_ranks
from tests.runtime.oracle import MODES, Pair, loss_of

WIDTH = 128


def large_allocations(step):
    """The sizes of all new tensors of at least a quarter of a layer."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        step()
    events = run.profiler.kineto_results.events()
    return sorted(e.nbytes() for e in events if e.name() == "[memory]" and e.nbytes() >= WIDTH * WIDTH)


@on_ranks(2)
@pytest.mark.parametrize("transport", ["shared_memory", "p2p"])
@pytest.mark.parametrize(
    "strategy",
    [*MODES.values(), MODES["stage2"] | {"lars": True, "clip": {"max_norm": 1}, "accumulate": {"steps": 2}}],
    ids=[*MODES, "lamb"],
)
def test_a_steady_step_allocates_only_what_backward_does(strategy, transport):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6)))
    strategy = strategy | {"transport": transport, "bucket_mb": 0.1}
    optimizer = distopt.wrap(model, torch.optim.AdamW(model.parameters()), strategy)
    optimizer._engine.context.worker.threaded = False  # The profiler sees only this thread.

    def steps():
        for _ in range(2):
            model(torch.ones(WIDTH)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    steps()
    steps()
    assert large_allocations(steps) == [WIDTH * WIDTH * 4] * 12


@on_ranks(2)
@pytest.mark.parametrize("mode", ["stage2", "overlap", "forward"])
def test_phases_have_names_in_the_profiler_and_in_a_recording(mode):
    clips = mode != "overlap"
    pair = Pair(MODES[mode] | ({"clip": {"max_norm": 1}} if clips else {}))
    with profile(activities=[ProfilerActivity.CPU]) as run, profiling.recording() as records:
        pair.train(1)
        pair.optimizer.synchronize()
    expected = {"reduce", "update", "gather", "wait", *["norm"] * clips}
    assert {record.name for record in records} == expected
    named = [event for event in run.events() if event.name.startswith("distopt.")]
    assert {event.name for event in named} == {f"distopt.{name}" for name in expected}


@on_ranks(2)
@pytest.mark.parametrize("mode", ["plain", "stage2", "overlap"])
def test_wait_s_is_the_time_spent_on_a_slow_peer_and_not_in_the_model(mode):
    pair, nap = Pair(MODES[mode]), 0.05
    assert pair.optimizer.last_step.wait_s == 0
    post = pair.optimizer._engine.context.control.post

    def slow_to_arrive(*args):
        rows = post(*args)
        return lambda: (time.sleep(nap), rows())[1]

    pair.module.first.weight.register_hook(lambda _: time.sleep(nap))
    for slow in (True, False):
        pair.optimizer.synchronize()
        start = time.perf_counter()
        with pytest.MonkeyPatch.context() as patch:
            if slow:
                patch.setattr(pair.optimizer._engine.context.control, "post", slow_to_arrive)
            loss_of(pair.model, 0).backward()
            pair.optimizer.step()
        pair.optimizer.zero_grad()
        elapsed = time.perf_counter() - start
        assert nap * slow <= pair.optimizer.last_step.wait_s <= elapsed - nap


@on_ranks(2)
@pytest.mark.parametrize("habit", ["assigns", "holds"])
def test_a_loop_that_assigns_or_holds_gradients_leaves_no_dead_ones(habit):
    model = nn.Linear(WIDTH, WIDTH + 1, bias=False)
    strategy = {"clip": {"max_norm": 1}}
    optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters(), lr=0.1), strategy)
    counts, held = [], []
    for _ in range(6):
        model(torch.ones(WIDTH)).sum().backward()
        if habit == "assigns":
            model.weight.grad = model.weight.grad / 2
        else:
            held[:] = [model.weight.grad]
        optimizer.step()
        optimizer.zero_grad()
        gc.collect()
        storages = [item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor]
        counts.append(len({each.data_ptr() for each in storages if each.nbytes() == model.weight.nbytes}))
    assert counts[0] > 0 and counts == counts[:1] * 6
