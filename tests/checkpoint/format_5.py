"""The run whose checkpoint is kept in `format-5/`. Never write that again: it stands for users' old files."""

import torch
from torch import nn

import distopt


def start():
    model = nn.ParameterDict({"weight": torch.zeros(3, 50)})
    model["base"] = nn.Parameter(torch.arange(24.0).view(2, 3, 4).bfloat16(), requires_grad=False)
    model["wide"] = nn.Parameter(torch.arange(5.0).double(), requires_grad=False)
    model["tied"] = model["weight"]
    optimizer = torch.optim.SGD([model["weight"]], lr=1.0, momentum=0.5)
    return model, distopt.wrap(model, optimizer, {"sharded": True})


def slopes():
    return torch.arange(150.0).view(3, 50)


def step(model, optimizer):
    (model["tied"] * slopes()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def write(root):
    """On 2 ranks."""
    model, optimizer = start()
    step(model, optimizer)
    distopt.save(root, model, optimizer, extra={"epoch": 1}, frozen=False)
