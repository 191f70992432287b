"""A model without arithmetic on the accelerator, so that the work and memory in a test are distopt's."""

import functools

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import distopt
from tests.places import own_device


class Layer(torch.autograd.Function):
    """Its weight's gradient is what `make` returns."""

    @staticmethod
    def forward(ctx, x, weight, make):
        ctx.make = functools.partial(make, weight)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad, ctx.make(), None


def plain_sgd(params):
    return torch.optim.SGD(params, lr=1.0)


def wrap_layers(strategy, sizes=(1024,) * 6, optimizer=plain_sgd, dtype=torch.float32):
    """The weights, their optimizer, and a function that takes a step. By default, each fills a bucket."""
    model = nn.ParameterList(torch.zeros(size, dtype=dtype) for size in sizes).to(own_device())
    strategy = {"bucket_mb": 0.003} | strategy
    optimizer = distopt.wrap(model, optimizer(model.parameters()), strategy)
    start = torch.ones((), device=own_device())

    def step(make=torch.ones_like):
        x = start
        for weight in model:
            x = Layer.apply(x, weight, make)
        x.backward(start)
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


class GraphPool:
    """Like the outputs of a CUDA graph: not the allocator's memory, and reused as soon as it is dropped."""

    def __init__(self):
        self.memory, self.users = torch.zeros(16, 1024, device=own_device()), {}

    def ones_like(self, weight):
        row = next(row for row in range(16) if row not in self.users or self.users[row].expired())
        storage = self.memory.untyped_storage()[row * weight.nbytes : (row + 1) * weight.nbytes]
        self.users[row] = StorageWeakRef(storage)
        return weight.new_empty(0).set_(storage).fill_(1.0)
