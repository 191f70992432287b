"""One small model in each layout that torch gives it on 4 ranks, beside a copy that one process trains."""

import copy
import functools

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import distopt
from tests.places import own_device
from tests.ranks import rank, world
from tests.runtime.oracle import OPTIMIZERS, Layerwise, Pair, assert_same_weights, build, possible_here


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.entry, self.norm = nn.Identity(), nn.LayerNorm(9)
        self.up, self.down = nn.Linear(9, 37), nn.Linear(37, 9)

    def forward(self, x):
        return x + self.down(self.up(self.norm(self.entry(x))).tanh())


class Model(nn.Module):
    """No side divides by 2 or 4, and `head` has fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        self.first, self.frozen = nn.Linear(7, 9), nn.Linear(9, 9).requires_grad_(False)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(9, 1)

    def forward(self, x):
        return self.head(self.blocks(self.frozen(self.first(x)))).clone()


def loss_of(model, *key):
    param = next(model.parameters())
    x = torch.randn(3, 4, 7, generator=torch.Generator().manual_seed(hash(key) % 2**31), dtype=torch.float64)
    x = x.to(param.device, param.dtype)
    return (model(x) - x.sum(2, True)).square().mean()


@functools.cache
def mesh(*shape):
    return init_device_mesh(own_device().type, shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def tensor_parallel(model, ranks, sequence=False):
    for block in model.blocks:
        plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
        if sequence:
            plan["entry"] = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
            plan["norm"] = SequenceParallel(use_local_output=True)
            plan["up"] = ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
        parallelize_module(block, ranks, plan, src_data_rank=None)


def fsdp(model, ranks, whole=True):
    for part in (*model.blocks, *[model] * whole):
        fully_shard(part, mesh=ranks)


# What each does to a model, and how many ranks then work on one batch.
LAYOUTS = {
    "data": (lambda model: None, 1),
    "fsdp": (lambda model: fsdp(model, mesh(world())), 1),
    "fsdp in parts": (lambda model: fsdp(model, mesh(world()), whole=False), 1),
    "hybrid": (lambda model: fsdp(model, mesh(2, 2)), 1),
    "tensor": (lambda model: tensor_parallel(model, mesh(2, 2)["inner"]), 2),
    "sequence": (lambda model: tensor_parallel(model, mesh(2, 2)["inner"], sequence=True), 2),
    "fsdp over tensor": (
        lambda model: (tensor_parallel(model, mesh(2, 2)["inner"], True), fsdp(model, mesh(2, 2)["outer"])),
        2,
    ),
}
UNDER_FSDP = ["fsdp", "fsdp in parts", "hybrid", "fsdp over tensor"]
SPLIT = [name for name in LAYOUTS if name != "data"]


def whole(tensor):
    """Collective for a DTensor."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def whole_weights(model):
    """Collective. A module with the same names, whose tensors are plain."""
    whole = build(Model, next(model.parameters()).dtype)
    tensors = model.state_dict()
    whole.load_state_dict(
        {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in tensors.items()}
    )
    return whole


class Split(Pair):
    def __init__(self, layout, strategy=None, optimizer="sgd", dtype=torch.float64, seed=0, **options):
        split, self.width = LAYOUTS[layout]
        self.module = self.model = build(Model, dtype, seed)
        self.reference, self.strategy = copy.deepcopy(self.model), {"bucket_mb": 0.002, "timeout_s": 30}
        self.strategy |= possible_here(strategy or {})
        make = OPTIMIZERS.get(optimizer, optimizer)
        self.plain = make(self.reference.parameters())
        if lars := self.strategy.get("lars"):
            self.plain = Layerwise(self.plain, self.reference, lambda name: {} if lars is True else lars)
        split(self.model)
        if layout == "tensor":  # The others let distopt find the group.
            options = {"process_group": mesh(2, 2)["outer"].get_group()} | options
        self.own, self.batches = rank() // self.width, range(world() // self.width)
        self.optimizer = distopt.wrap(self.model, make(self.model.parameters()), self.strategy, **options)

    def step(self, loss):
        loss(self.model, self.own).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.norm = self.follow(loss(self.reference, other) for other in self.batches)
        self.check()

    def train(self, steps=3, start=0):
        for step in range(start, start + steps):
            self.step(lambda model, other, step=step: loss_of(model, step, other))
        return self

    def check(self, **tolerance):
        assert_same_weights(whole_weights(self.model), self.reference, **tolerance)
        self.optimizer.check_replicas()
