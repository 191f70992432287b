"""Builds the optimizer that a strategy's `optimizer` block describes."""

import torch
from torch import nn
from torch.optim import Optimizer

from distopt.meta import Job
from distopt.runtime import named_parameters
from distopt.strategy import schema

_CLASSES = {"adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad", "sgd": "SGD"}


def build_optimizer(block: schema.Optimizer, module: nn.Module, job: Job) -> Optimizer:
    """The optimizer of a strategy's block. Its groups are those listed, and then one for the rest."""
    rest = {
        name: p for name, p in named_parameters(module).items() if p.is_floating_point() or p.is_complex()
    }
    shapes = {name: tuple(param.shape) for name, param in rest.items()}
    groups = []
    for group in block.groups:
        job.require_matches("optimizer.groups", group.match, shapes)
        names = [name for name in rest if any(one.matches(name, len(shapes[name])) for one in group.match)]
        if not names:
            patterns = ", ".join(map(str, group.match))
            raise job.refusal(
                "optimizer.groups", f"earlier groups take all that {patterns} matches. Move this group up."
            )
        groups.append({"params": [rest.pop(name) for name in names], **group.options()})
    if rest:
        groups.append({"params": list(rest.values())})
    if block.name not in _CLASSES:
        from distopt.optim import RowWiseAdagrad  # That package is slow to import.

        return RowWiseAdagrad(groups, **block.options())
    return getattr(torch.optim, _CLASSES[block.name])(groups, **block.options())
