"""A user's code, good and bad, for the commands to import."""

import signal

import torch
from torch import nn

from distopt.demo.model import GPT, next_token_loss
from tests.ranks import rank

ready_made = nn.Linear(2, 2)


def gpt():
    print("A factory may print.")
    return GPT(50, context=8, width=16, layers=1, heads=2)


def awkward():
    """Two dtypes, a frozen layer, and tied weights from a constructor that ignores the default device."""
    model = gpt()
    model.blocks.bfloat16()
    model.positions.requires_grad_(False)
    model.head.weight = model.tokens.weight = nn.Parameter(torch.Tensor(50, 16).zero_())
    return model


def huge():
    """Some 460 GB of weights."""
    return GPT(100_000, width=12_288, layers=62, heads=96)


def two_optimizers(model):
    matrices = [param for param in model.parameters() if param.ndim == 2]
    rest = [param for param in model.parameters() if param.ndim != 2]
    return [torch.optim.SGD(matrices, momentum=0.9), torch.optim.Adam(rest, amsgrad=True)]


def loss(model):
    return next_token_loss(model, torch.randint(50, (2, 9)))


def loss_that_fails_on_rank_1(model):
    return loss(model) / (1 // (1 - rank()))


def loss_that_gets_killed(model):
    signal.raise_signal(signal.SIGKILL)


def logits(model):
    return model(torch.randint(50, (2, 8)))


def pair():
    return gpt(), None


def reads_values():
    return nn.Linear(int(torch.ones(1).item()), 2)


def lazy():
    return nn.LazyLinear(2)
