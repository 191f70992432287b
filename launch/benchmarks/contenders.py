"""The ways to train one model that step.py compares. To add one, add a line to `CONTENDERS`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt.demo.model import next_token_loss

# At a higher rate the loss spikes, which would magnify the rounding differences between contenders.
ADAMW = {"lr": 1e-4, "weight_decay": 0.1}


@dataclass
class Trainer:
    model: nn.Module
    optimizer: torch.optim.Optimizer | None

    def step(self, batch: Tensor) -> Tensor:
        loss = next_token_loss(self.model, batch)
        loss.backward()
        if self.optimizer is not None:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()

    def finish(self) -> None:
        """Wait for work that a step left pending, so that it is not timed as the next contender's."""
        if isinstance(self.optimizer, distopt.DistributedOptimizer):
            self.optimizer.synchronize()


def floor(model: nn.Module) -> Trainer:
    """Forward and backward alone, with each gradient dropped as it appears."""
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    return Trainer(model, None)


def in_ddp(model: nn.Module, **options: Any) -> nn.Module:
    return DistributedDataParallel(model, **{"gradient_as_bucket_view": True, **options})


def ddp(model: nn.Module, **options: Any) -> Trainer:
    return Trainer(in_ddp(model, **options), torch.optim.AdamW(model.parameters(), fused=True, **ADAMW))


def ddp_zero(model: nn.Module, bucket_view: bool = True, **options: Any) -> Trainer:
    wrapped = in_ddp(model, **options)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=bucket_view, fused=True, **ADAMW
    )
    return Trainer(wrapped, optimizer)


def ours(model: nn.Module, **strategy: Any) -> Trainer:
    return Trainer(model, distopt.wrap(model, torch.optim.AdamW(model.parameters(), **ADAMW), strategy))


FLOOR = "floor"
BASELINE = "ddp+zero"
CONTENDERS: dict[str, Callable[[nn.Module], Trainer]] = {
    FLOOR: floor,
    "ddp": ddp,
    BASELINE: ddp_zero,
    "distopt": ours,
    "distopt+stage1": partial(ours, sharded={"stage": 1}),
    "distopt+stage2": partial(ours, sharded={"stage": 2}),
    "distopt+stage2+overlap": partial(ours, sharded={"stage": 2}, overlap=True),
}
