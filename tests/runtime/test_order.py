"""Neither the order in which gradients arrive nor any timing changes a bit, or makes a rank wait for ever."""

import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import distopt
from distopt.runtime.backward.rereads import CHECKED_UPDATES
from distopt.runtime.core.tensors import Scratch
from distopt.transport import Direct, group
from tests.ranks import on_ranks, rank, world
from tests.runtime.oracle import MODES, OVERLAP, TRANSPORTS, Net, Pair, batch, bits, build, loss_of

modes = pytest.mark.parametrize("mode", MODES)
transports = pytest.mark.parametrize("transport", TRANSPORTS)
TINY = {"bucket_mb": 1e-6}


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))

    def forward(self, x, order=(0, 1, 2), reentrant=None):
        x = x.requires_grad_()
        for index in order:
            layer = self.layers[index]
            x = (layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)).tanh()
        return x[:, :3]


@on_ranks(2)
@modes
@transports
def test_layers_run_in_opposite_orders(mode, transport):
    pair = Pair(MODES[mode] | TINY | {"transport": transport, "lars": True}, model=build(Stack))
    for step in range(3):
        pair.step(
            lambda model, other, step=step: loss_of(model, step, other, order=[0, 1, 2][:: (-1) ** other])
        )


@on_ranks(3)
@modes
def test_sleeps_and_poisoned_buffers_give_the_same_bits(mode):
    def run():
        pair = Pair(MODES[mode] | {"lars": True}, "adam", build(dtype=torch.float32))
        for param in pair.module.parameters():
            param.register_hook(lambda _: nap())
        pair.train(4)
        return bits(pair.module)

    def nap():
        time.sleep(random.random() * longest)

    def poisoned(function):
        def poison(*args):
            nap()
            return function(*args).fill_(float("nan"))

        return poison

    longest = 0.0
    calm = run()
    longest = 0.004 * rank()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scratch, "get", poisoned(Scratch.get))
        patch.setattr(Direct, "_buffer", poisoned(Direct._buffer))
        assert run() == calm


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "adagrad"])
def test_sharding_overlap_and_bucket_size_do_not_change_a_bit(optimizer):
    results = set()
    for mode in MODES.values():
        for bucket_mb in (1e-6, 0.002, 10):
            pair = Pair(mode | {"bucket_mb": bucket_mb}, optimizer, build(dtype=torch.float32))
            pair.train(2)
            results.add(bits(pair.module))
    assert len(results) == 1


@on_ranks(2)
@modes
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpoints(mode, reentrant):
    pair = Pair(MODES[mode] | TINY, model=build(Stack))
    for step in range(2):
        pair.step(lambda model, other, step=step: loss_of(model, step, other, reentrant=reentrant))


@on_ranks(2)
@pytest.mark.parametrize("mode", ["plain", "stage1", "stage2", "forward"])
@pytest.mark.parametrize("bucket_mb", [1e-6, 10])
def test_a_weight_in_two_reentrant_checkpoints_gets_its_whole_gradient(mode, bucket_mb):
    pair = Pair(MODES[mode] | {"bucket_mb": bucket_mb}, model=build(Stack))
    orders = [(2, 0, 1, 2), (0, 1, 2)]
    for step in range(3):
        pair.step(
            lambda model, other, step=step: loss_of(model, step, other, order=orders[other], reentrant=True)
        )


@on_ranks(2)
def test_with_overlap_such_a_weight_is_named_on_every_rank():
    pair = Pair(OVERLAP | TINY, model=build(Stack))
    for _ in range(CHECKED_UPDATES):  # In these, the second read raises, before there is a second gradient.
        pair.step(lambda model, other: loss_of(model, other, order=(0, 1, 2)))
    with pytest.raises(distopt.DistoptError, match=r"layers\.2\..*use_reentrant=False"):
        loss_of(pair.model, 0, order=[(2, 0, 1, 2), (0, 1, 2)][rank()], reentrant=True).backward()
    with pytest.raises(distopt.DistoptError, match="cannot be used or saved"):
        pair.optimizer.state_dict()


class Detached(Stack):
    def forward(self, x):
        return self.layers[2](self.layers[1](self.layers[0](x)) @ self.layers[2].weight.detach())[:, :3]


@on_ranks(2)
@modes
def test_a_weight_that_backward_still_needs_is_right_or_an_error(mode):
    pair = Pair(MODES[mode] | TINY, model=build(Detached))
    if mode != "overlap":
        pair.train()
        return
    with pytest.raises(distopt.DistoptError, match=r"read layers\.2\.weight again"):
        pair.train()


class AllReduceInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        total = torch.ones(1)
        dist.all_reduce(total)
        return grad * total / world()


class Talkative(Net):
    talks = True

    def forward(self, x, extra=True):
        hidden = self.first(x).tanh()
        hidden = self.second(AllReduceInBackward.apply(hidden) if self.talks else hidden)
        return self.head(hidden) + self.extra(hidden) if extra else self.head(hidden)


@on_ranks(2, 3)
@modes
@transports
def test_an_unused_head_in_a_model_with_its_own_collective(mode, transport):
    pair = Pair(MODES[mode] | TINY | {"transport": transport, "lars": True}, model=build(Talkative))
    pair.reference.talks = False
    for step in range(3):
        pair.step(lambda model, other, step=step: loss_of(model, step, other, extra=other != step % 2))


@on_ranks(2)
def test_with_overlap_a_bucket_is_updated_while_backward_runs_even_after_an_unused_head():
    pair = Pair(OVERLAP | TINY)
    for _ in range(CHECKED_UPDATES):  # In these, the hook's look at the head would raise.
        pair.step(lambda model, other: loss_of(model, other, extra=False))
    before, seen = pair.module.head.weight.detach().clone(), []

    def wait_for_the_head(_):
        deadline = time.monotonic() + 30
        while torch.equal(pair.module.head.weight.data, before) and time.monotonic() < deadline:
            time.sleep(0.001)
        seen.append(not torch.equal(pair.module.head.weight.data, before))

    pair.module.first.weight.register_hook(wait_for_the_head)
    pair.step(lambda model, other: loss_of(model, other, extra=False))
    assert seen == [True]


@on_ranks(2)
@modes
def test_gradients_by_autograd_grad_are_left_alone(mode):
    def penalised(model, other):
        x, y = batch(other)
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        torch.autograd.grad(model(x).sum(), model.head.weight)
        return slope.square().mean() + (model(x) - y).square().mean()

    pair = Pair(MODES[mode])
    for _ in range(2):
        pair.step(penalised)


@on_ranks(3)
@modes
def test_many_ranks_pass_headers_along_a_tree(mode):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group, "MESH_RANKS", 1)
        pair = Pair(MODES[mode] | TINY | {"transport": "collective", "lars": True})
        for step in range(4):
            pair.step(lambda model, other, step=step: loss_of(model, step, other, extra=step in (other, 3)))


def dawdle(module):
    """Holds backward up before it reads the module's weight, so that an early update gets there first."""
    module.register_forward_hook(lambda _, __, out: out.register_hook(lambda _: time.sleep(0.1)) and None)


@on_ranks(2)
@pytest.mark.parametrize("transport", ["shared_memory", "p2p"])
def test_a_layer_that_is_frozen_in_the_last_micro_batch_stays_until_backward_has_passed_it(transport):
    pair = Pair(OVERLAP | TINY | MODES["stage2"] | {"accumulate": {"steps": 2}, "transport": transport})
    dawdle(pair.module.second)
    for part in range(2):
        for model in (pair.module, pair.reference):
            model.second.requires_grad_(part == 0)
        loss_of(pair.model, part, rank()).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        for other in range(2):
            loss_of(pair.reference, part, other).div(4).backward()
    pair.plain.step()
    pair.check()


@on_ranks(2)
def test_and_so_does_one_that_is_frozen_on_one_rank():
    pair = Pair(OVERLAP | TINY)
    if rank() == 1:
        dawdle(pair.module.second.requires_grad_(False))
    loss_of(pair.model, rank()).backward()
    pair.optimizer.step()
    for other in range(2):
        pair.reference.second.requires_grad_(other == 0)
        loss_of(pair.reference, other).div(2).backward()
    pair.plain.step()
    pair.check()


@on_ranks(2)
@transports
def test_a_gradient_of_zeros_that_has_no_memory(transport):
    pair = Pair(OVERLAP | {"transport": transport})
    pair.step(lambda model, other: model.second.weight.sgn().sum() + model.head.weight.sum() * other)
