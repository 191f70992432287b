"""What every adapter needs: the strategy before `wrap`, a framework's kind of backward, skipped updates."""

import os
from typing import Any

import torch.distributed as dist
from torch import Tensor

from distopt.meta import Chain
from distopt.runtime.optimizer import DistributedOptimizer
from distopt.strategy import Place, Strategy, resolve


def chain_of(strategy: Strategy) -> Chain:
    """All ranks' stages, for an adapter's refusals. It does not communicate, so it takes nodes for equal."""
    size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    places = [Place(rank, rank % per_node, rank // per_node) for rank in range(size)]
    return Chain(resolve(strategy, places, size))


def backward(optimizer: DistributedOptimizer, loss: Tensor, **kwargs: Any) -> None:
    """`loss.backward(**kwargs)`, also under `precision.loss_scale`.

    A framework divides each loss itself, so its passes must add up; `optimizer.backward` would average them.
    """
    pipeline = optimizer._pipeline
    if not pipeline.site.policy.loss_scaled:
        loss.backward(**kwargs)
        return
    pipeline.settle()
    with pipeline.intake.weighted(1.0, adds=True) as scale:
        (loss * scale).backward(**kwargs)


def was_skipped(optimizer: DistributedOptimizer) -> bool:
    """Whether the last `step()` had a gradient and left it out, as a GradScaler does after an overflow."""
    return bool(optimizer.last_step.weight) and not optimizer.last_step.applied
