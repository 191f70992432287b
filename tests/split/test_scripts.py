"""A script that is right under FSDP2 or tensor parallelism is right here."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import distopt
from tests.places import own_device
from tests.ranks import on_devices, rank, world
from tests.runtime.oracle import FAST, OPTIMIZERS, bits, build, everyones, possible_here
from tests.split.layouts import SPLIT, Model, Split, loss_of, mesh, whole


def backward(pair, step):
    loss_of(pair.model, step, pair.own).backward()
    (sum(loss_of(pair.reference, step, other) for other in pair.batches) / len(pair.batches)).backward()


def finish(pair, clear=True):
    for _, optimizer in pair.sides():
        optimizer.step()
        optimizer.zero_grad() if clear else None
    pair.check()


@on_devices(4)
@pytest.mark.parametrize("strategy", [{}, FAST], ids=["plain", "fast"])
@pytest.mark.parametrize("layout", SPLIT)
def test_grad_is_a_dtensor_whose_local_part_can_be_edited_and_carries_over(layout, strategy):
    pair = Split(layout, strategy)
    for step in range(3):
        backward(pair, step)
        ours, theirs = (model.blocks[0].up.weight for model, _ in pair.sides())
        assert ours.grad.placements == ours.placements
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
        ours.grad.to_local().sin_(), theirs.grad.sin_()
        norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.3) for model, _ in pair.sides()]
        torch.testing.assert_close(norms[0].full_tensor() if layout == "fsdp" else whole(norms[0]), norms[1])
        finish(pair, clear=step > 0)


@on_devices(2)
def test_missing_gradients_can_be_filled_in_and_one_rank_alone_may_edit_its_rows():
    pair = Split("fsdp", FAST, "adamw")
    for step in range(2):
        backward(pair, step)
        for model, _ in pair.sides():
            model.head.bias.grad = torch.zeros_like(model.head.bias)
        if rank() == 0:
            pair.model.first.weight.grad.to_local()[0] = 1
        pair.reference.first.weight.grad[0] = 1
        finish(pair)


@on_devices(2)
def test_a_parameter_outside_the_optimizer_keeps_its_gradient():
    pair = Split("fsdp", {}, lambda params: OPTIMIZERS["sgd"](list(params)[2:]))
    for step in range(2):
        backward(pair, step)
        finish(pair)
    torch.testing.assert_close(pair.model.first.weight.grad.full_tensor(), pair.reference.first.weight.grad)


@on_devices(2)
def test_fsdps_divide_factor_holds_for_a_plain_backward_and_a_weighted_one_is_still_the_mean():
    pair, sizes = Split("fsdp"), [1, 3]
    for part in (*pair.model.blocks, pair.model):
        part.set_gradient_divide_factor(1.0)
        part.set_force_sum_reduction_for_comms(True)
    pair.optimizer.backward(loss_of(pair.model, 0, rank()), sizes[rank()])
    sum(loss_of(pair.reference, 0, other) * size / 4 for other, size in enumerate(sizes)).backward()
    finish(pair)
    loss_of(pair.model, 1, rank()).backward()
    sum(loss_of(pair.reference, 1, other) for other in range(2)).backward()
    finish(pair)


class Sloped(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 8), nn.Linear(8, 1)
        self.register_buffer("slopes", torch.linspace(0.2, 2, 8))

    def forward(self, x):
        return self.down((self.up(x) * self.slopes).tanh()).clone()


@on_devices(4)
def test_buffers_are_copied_along_the_data_parallel_axis_only():
    model, reference = build(Sloped), build(Sloped)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, mesh(2, 2)["inner"], plan, src_data_rank=None)
    own = reference.slopes.chunk(2)[rank() % 2]
    model.slopes = own + rank() // 2
    optimizer = distopt.wrap(model, OPTIMIZERS["sgd"](model.parameters()), possible_here(FAST))
    for step in range(3):
        loss = loss_of(model, step)
        torch.testing.assert_close(model.slopes, own)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        model.slopes += rank() // 2


@on_devices(2)
def test_under_fsdp_they_stay_each_ranks_own():
    model = build(Sloped)
    model.slopes += rank()
    optimizer = distopt.wrap(fully_shard(model, mesh=mesh(2)), OPTIMIZERS["sgd"](model.parameters()))
    for step in range(2):
        loss_of(model, step).backward()
        optimizer.step()
    assert len(set(everyones(model.slopes[0].item()))) == 2


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        dist.all_to_all_single(
            out := x.new_empty(x.shape), x.contiguous(), group=mesh(2, 2)["inner"].get_group()
        )
        return out

    backward = forward


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(7, 4), Experts()

    def forward(self, x):
        rows = x.flatten(0, 1)
        return (self.experts(rows) * self.gate(rows).softmax(-1)).sum(1).view(*x.shape[:2], 1).clone()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 7))

    def forward(self, rows):
        if not isinstance(self.weight, DTensor):
            return rows @ self.weight.T
        return torch.cat(
            Exchange.apply(Exchange.apply(rows.repeat(2, 1)) @ self.weight.to_local().T).chunk(2), 1
        )


@on_devices(4)
def test_experts_may_be_a_dtensor_over_ranks_with_different_batches():
    """As in torchtitan, FSDP shards them further, and divides by the number of all batches."""
    model, reference = build(Mixture), build(Mixture)
    cut = distribute_tensor(
        model.experts.weight.detach(), mesh(2, 2)["inner"], [Shard(0)], src_data_rank=None
    )
    model.experts.weight = nn.Parameter(cut)
    fully_shard(model.experts, mesh=mesh(2, 2)["outer"]).set_gradient_divide_factor(4)
    model.experts.set_force_sum_reduction_for_comms(True)
    fully_shard(model, mesh=mesh(4))
    optimizer = distopt.wrap(model, OPTIMIZERS["sgd"](model.parameters()), {"clip": {"max_norm": 0.1}})
    plain = OPTIMIZERS["sgd"](reference.parameters())
    for step in range(3):
        optimizer.backward(loss_of(model, step, rank()), 1 + rank())
        sum(loss_of(reference, step, other) * (1 + other) / 10 for other in range(world())).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        for one in (optimizer, plain):
            one.step()
            one.zero_grad()
    torch.testing.assert_close(
        *([whole(param) for param in side.parameters()] for side in (model, reference))
    )


@on_devices(2)
def test_selectors_see_through_activation_checkpoints():
    def trained(change):
        model = build(Model)
        model.blocks[0] = change(model.blocks[0])
        strategy = {"lars": {"exclude": ["blocks.?.up.*"]}}
        optimizer = distopt.wrap(model, OPTIMIZERS["adamw"](model.parameters()), strategy)
        loss_of(model, rank()).backward()
        optimizer.step()
        return bits(model)

    assert trained(checkpoint_wrapper) == trained(lambda block: block)


class Opaque(torch.Tensor):
    """Like a quantized weight, it has few operators."""

    def __new__(cls, shape):
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float64, device=own_device())

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        assert func is torch.ops.aten.detach.default, func
        return cls(args[0].shape)


@on_devices(2)
@pytest.mark.parametrize("strategy", ["fast", "zero3"])
def test_a_frozen_weight_needs_no_operators(strategy):
    model = build(Model)
    model.spare = nn.Parameter(Opaque((3, 3)), requires_grad=False)
    optimizer = distopt.wrap(model, torch.optim.SGD(model.head.parameters()), strategy)
    for step in range(2):
        loss_of(model, step).backward()
        optimizer.step()
        model.zero_grad()
    assert optimizer.last_step.update_count == 2
