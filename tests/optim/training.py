"""Parameters and gradients that are the same for every optimizer under test."""

import torch
from torch import nn


def make_params(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(7, 5), (33,), (), (0,), (2, 3, 4, 5)]
    values = [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]
    values[-1] = values[-1].contiguous(memory_format=torch.channels_last)
    return [nn.Parameter(value) for value in values]


def train(optimizer, steps, *, scheduler=None, gaps=True):
    """With `gaps`, the second parameter has a gradient on odd steps only."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        generator = torch.Generator().manual_seed(step + 1)
        for param in params:
            grad = torch.randn(param.shape, generator=generator, dtype=param.dtype)
            param.grad = torch.empty_like(param).copy_(grad)
        if gaps and step % 2 == 0:
            params[1].grad = None
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return params
