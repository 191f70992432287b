"""A model's buffers are what DDP would make them, at every point of a loop."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt.runtime.step import buffer_sync
from tests.places import own_device
from tests.ranks import on_devices, on_ranks, rank, world
from tests.runtime.fetches import questions
from tests.runtime.oracle import (
    FAST,
    FORWARD,
    OPTIMIZERS,
    SMALL_BUCKETS,
    build,
    everyones,
    loss_of,
    possible_here,
)


class Counting(nn.Module):
    """Its output depends on a buffer that each rank fills from its own data."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(7, 9), nn.BatchNorm1d(9), nn.Linear(9, 3))
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        before = self.peak.clone()
        self.peak.data += x.abs().max()
        return self.body(x + before / 10)


def average_statistics(model):
    dist.all_reduce(model.body[1].running_mean)
    time.sleep(0.05 * (rank() == 0))
    model.body[1].running_mean /= world()


AFTER_STEP = {
    "nothing": lambda model: None,
    "average": average_statistics,
    "sum": lambda model: dist.all_reduce(model.peak),
    "decay": lambda model: model.peak.mul_(0.5),
    "first rank": lambda model: rank() or model.peak.fill_(1),
}


def sides(strategy, compile_=lambda model: model):
    ours, theirs = build(Counting), build(Counting)
    optimizer = distopt.wrap(
        ours, OPTIMIZERS["sgd"](ours.parameters()), SMALL_BUCKETS | possible_here(strategy)
    )
    ddp = DistributedDataParallel(theirs)
    return (ours, compile_(ours), optimizer), (theirs, ddp, OPTIMIZERS["sgd"](theirs.parameters()))


def update(both, step, after=AFTER_STEP["nothing"]):
    for module, model, optimizer in both:
        loss_of(model, step, rank()).backward()
        optimizer.step()
        optimizer.zero_grad()
        after(module)
    assert_alike(both)


def assert_alike(both):
    torch.testing.assert_close(*(module.state_dict() for module, _, _ in both), rtol=1e-9, atol=1e-11)


@on_devices(3)
@pytest.mark.parametrize("after", AFTER_STEP)
@pytest.mark.parametrize("strategy", [{}, FAST, FORWARD], ids=["plain", "fast", "forward"])
def test_they_are_each_ranks_own_until_the_next_forward(after, strategy):
    both = sides(strategy)
    for step in range(5):
        update(both, step, AFTER_STEP[after])
        if step == 2:
            with torch.no_grad():
                losses = [loss_of(model.eval(), 99, rank()) for _, model, _ in both for _ in range(2)]
            torch.testing.assert_close(losses[:2], losses[2:])
            assert_alike(both)
            for _, model, _ in both:
                model.train()


def two_backwards(model, optimizer, loss):
    loss().backward()
    loss().backward()


def first_without_sync(model, optimizer, loss):
    with (model if isinstance(model, DistributedDataParallel) else optimizer).no_sync():
        loss().backward()
    two_backwards(model, optimizer, loss)


def dropped_batch(model, optimizer, loss):
    loss().backward()
    optimizer.zero_grad()
    loss().backward()


def evaluation_between(model, optimizer, loss):
    first = loss()
    with torch.no_grad():
        factor = loss() / loss()
    (first * factor).backward()
    loss().backward()


LOOPS = [two_backwards, first_without_sync, dropped_batch, evaluation_between]
LOOPS.append(lambda model, optimizer, loss: (loss() + loss() + loss()).backward())


@on_devices(3)
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("strategy", [{}, FAST], ids=["plain", "fast"])
def test_they_are_copied_for_each_forward_that_follows_one_that_has_trained(loop, strategy):
    both = sides(strategy)
    for step in range(3):
        for module, model, optimizer in both:
            module.body[1].eval()  # Under DDP, autograd would notice that its statistics were overwritten.
            module.body[1].track_running_stats, module.body[1].running_mean = False, None
            module.body[1].running_var = None
            with questions() as asked:
                loop(model, optimizer, lambda model=model, step=step: loss_of(model, step, rank()))
            assert not asked or not step or loop not in LOOPS[:3]
            optimizer.step()
            optimizer.zero_grad()
        assert_alike(both)


@on_devices(2)
@pytest.mark.parametrize("counts", [(1, 3), (3, 1)])
def test_the_ranks_may_differ_in_how_many_forwards_they_run(counts):
    (module, _, optimizer), _ = sides(FAST)
    for step in range(4):
        losses = [loss_of(module, step, rank()) for _ in range(counts[rank()])]
        for loss in losses if step % 2 else [sum(losses)]:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.check_replicas()


@on_devices(2)
@pytest.mark.parametrize(("who", "training"), [(0, False), (0, True), (1, False)])
def test_one_rank_alone_may_evaluate(who, training):
    (module, _, optimizer), _ = both = sides(FAST)
    update(both, 0)
    first = everyones(module.peak.item())[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buffer_sync, "PATIENCE_S", 0.1)
        if rank() == who:
            module.train(training)(torch.zeros(4, 7, dtype=torch.float64).to(own_device()))
            assert module.peak.item() == first
    dist.barrier()
    loss_of(module.train(), rank()).backward()
    optimizer.step()
    optimizer.check_replicas()


@on_devices(2)
def test_a_rank_that_skips_a_forward_still_takes_part():
    (module, _, optimizer), _ = sides(FAST)
    for step, idle in enumerate([None, 0, None, 1, 1]):
        if rank() != idle:
            loss_of(module, step, rank()).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert len(set(everyones(module.peak.item()))) == (2 if idle is None else 1)


def in_place(model):
    model.compile(backend="eager")
    return model


@on_ranks(2)
@pytest.mark.parametrize(
    "how", [in_place, lambda model: torch.compile(model, backend="eager", fullgraph=True)]
)
def test_so_are_a_compiled_models(how):
    torch.compiler.reset()
    both = sides(FAST, how)
    for step in range(4):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            update(both, step, AFTER_STEP["sum"])


@on_ranks(2)
def test_a_copy_of_the_model_has_nothing_of_this():
    (module, _, _), _ = both = sides({})
    update(both, 0)
    if rank() == 1:
        own, other = module.peak.item(), copy.deepcopy(module)
        loss_of(other, 1)
        assert module.peak.item() == own
    update(both, 1)
