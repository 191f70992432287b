"""The ways to train one model that step.py compares: the floor, the peers and distopt.

Each peer has the fastest of the settings that docs/performance.md lists. A peer's library is imported only
where it runs.
"""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import distopt

sys.path.append(str(Path(__file__).parents[2]))
from tests.timm_oracle import timm_optimizer

MakeOptimizer = Callable[[Iterable[Tensor]], Optimizer]

# At higher rates the loss spikes, which would magnify the rounding differences between contenders.
ADAMW: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.1}
LAMB: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.1, "eps": 1e-6}
LARS: dict[str, Any] = {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}
MAX_NORM = 1.0
# The narrow GPT gets about 15 buckets of this size, under distopt and under DDP.
TINY_BUCKET_MB = 0.009

fused_adamw = partial(torch.optim.AdamW, fused=True, **ADAMW)

_INSTALL = {"timm": "pip install --no-deps timm"}


@dataclass
class Trainer:
    model: nn.Module
    optimizer: Optimizer | None = None

    def learn(self, loss: Tensor) -> None:
        loss.backward()
        if self.optimizer is not None:
            self.optimizer.step()
            self.optimizer.zero_grad()


@dataclass(frozen=True)
class Contender:
    title: str
    start: Callable[[nn.Module], Trainer]
    role: Literal["floor", "limit", "peer", "distopt"] = "peer"
    needs: str | None = None
    """A package that distopt does not depend on."""
    same_losses: bool = True

    def obstacle(self) -> str | None:
        """Why it cannot run here, and the remedy."""
        if self.needs is None or find_spec(self.needs):
            return None
        command = _INSTALL.get(self.needs, "pip install -e '.[benchmarks]'")
        return f"{self.needs} is not installed. Run `{command}`."


def floor(model: nn.Module) -> Trainer:
    """Forward and backward alone, with each gradient dropped as it appears."""
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    return Trainer(model)


class _PracticalLimit(Trainer):
    """The floor, and the least that a sharded update adds: one rank's share of AdamW, a copy and a barrier.

    The share is a flat stand-in, so the model does not learn.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(floor(model).model)
        self.share = torch.randn(sum(map(Tensor.numel, model.parameters())) // dist.get_world_size())
        self.share.grad = torch.randn_like(self.share)
        self.copy = torch.empty_like(self.share)
        self.adamw = fused_adamw([self.share])

    def learn(self, loss: Tensor) -> None:
        loss.backward()
        self.adamw.step()
        self.copy.copy_(self.share)
        dist.barrier()


def in_ddp(model: nn.Module, **options: Any) -> DistributedDataParallel:
    return DistributedDataParallel(model, **{"gradient_as_bucket_view": True, **options})


def ddp(model: nn.Module, optimizer: MakeOptimizer = fused_adamw, **options: Any) -> Trainer:
    return Trainer(in_ddp(model, **options), optimizer(model.parameters()))


def ddp_clipped(model: nn.Module, clip: Callable[[list[Tensor], float], object]) -> Trainer:
    parameters = list(model.parameters())
    optimizer = fused_adamw(parameters)

    def before_step(*_: object) -> None:
        clip(parameters, MAX_NORM)

    optimizer.register_step_pre_hook(before_step)
    return Trainer(in_ddp(model), optimizer)


def clip_by_float64_norm(parameters: list[Tensor], max_norm: float) -> None:
    norms = [torch.linalg.vector_norm(parameter.grad, dtype=torch.float64) for parameter in parameters]
    nn.utils.clip_grads_with_norm_(parameters, max_norm, torch.stack(norms).norm())


class _UpdatedInBackward(Trainer):
    def learn(self, loss: Tensor) -> None:
        loss.backward()
        self.model.zero_grad()


def ddp_hook(model: nn.Module) -> Trainer:
    wrapped = in_ddp(model)
    with warnings.catch_warnings(record=True):  # torch's functional optimizers warn of TorchScript.
        wrapped._register_fused_optim(torch.optim.AdamW, fused=True, **ADAMW)
    return _UpdatedInBackward(wrapped)


def _in_bf16(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """torch's own hook for this refuses Gloo."""
    whole = bucket.buffer()
    narrow = whole.bfloat16().div_(dist.get_world_size())
    work = dist.all_reduce(narrow, async_op=True)
    assert work is not None
    return work.get_future().then(lambda _: whole.copy_(narrow))


def ddp_bf16(model: nn.Module) -> Trainer:
    wrapped = in_ddp(model, bucket_cap_mb=10)
    wrapped.register_comm_hook(None, _in_bf16)
    return Trainer(wrapped, fused_adamw(model.parameters()))


def power_sgd(model: nn.Module) -> Trainer:
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    # It starts collectives in callbacks, whose order on Gloo depends on timing unless there is one bucket.
    wrapped = in_ddp(model, bucket_cap_mb=4096)
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
    wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return Trainer(wrapped, fused_adamw(model.parameters()))


def zero(model: nn.Module, **options: Any) -> Trainer:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    wrapped = in_ddp(model, **options)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, fused=True, **ADAMW
    )
    return Trainer(wrapped, optimizer)


def fairscale(model: nn.Module) -> Trainer:
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    optimizer = OSS(model.parameters(), torch.optim.AdamW, fused=True, **ADAMW)
    # With a reduce buffer, its losses are not those of the others.
    wrapped = ShardedDataParallel(
        model, optimizer, reduce_buffer_size=0, auto_refresh_trainable=False, broadcast_buffers=False
    )
    return Trainer(wrapped, optimizer)


class _Engine(Trainer):
    model: Any

    def learn(self, loss: Tensor) -> None:
        self.model.backward(loss)
        self.model.step()


def import_deepspeed() -> Any:
    os.environ["DS_ACCELERATOR"] = "cpu"
    logging.getLogger("DeepSpeed").disabled = True
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor. is deprecated")
    import deepspeed

    # It would compile this at start-up, and only inference uses it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


ZERO_2 = {"stage": 2, "reduce_bucket_size": 1_000_000, "reduce_scatter": False}
# With no distance for reuse and no threshold, it frees each weight after forward, as the others do.
ZERO_3 = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 10_000}
ZERO_3 |= {"reduce_bucket_size": 4_000_000, "stage3_prefetch_bucket_size": 4_000_000}


def deepspeed(
    model: nn.Module, own: Mapping[str, Any] | None = None, zero: Mapping[str, Any] = ZERO_2
) -> Any:
    """`own` describes an optimizer that DeepSpeed builds."""
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": zero,
    }
    given = (
        {"model_parameters": model.parameters()} if own else {"optimizer": fused_adamw(model.parameters())}
    )
    engine, *_ = import_deepspeed().initialize(
        model=model, config=config | ({"optimizer": own} if own else {}), **given
    )
    return _Engine(engine)


def in_fsdp2(model: Any, reshards: bool = False) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=None if reshards else False)
    return model


def fsdp2(model: nn.Module, reshards: bool = False) -> Trainer:
    return Trainer(in_fsdp2(model, reshards), fused_adamw(model.parameters()))


def timm_lamb(parameters: Iterable[Tensor]) -> Optimizer:
    return timm_optimizer("lamb").Lamb(parameters, max_grad_norm=1.0, **LAMB)


def timm_lars(parameters: Iterable[Tensor]) -> Optimizer:
    return timm_optimizer("lars").Lars(parameters, **LARS)


def _wrap(model: nn.Module, optimizer: MakeOptimizer, strategy: Mapping[str, Any]) -> Trainer:
    return Trainer(model, distopt.wrap(model, optimizer(model.parameters()), strategy))


class _ClipsByTorch(Trainer):
    def learn(self, loss: Tensor) -> None:
        assert self.optimizer is not None
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()


def _fast_clipped(model: nn.Module) -> Trainer:
    return _ClipsByTorch(model, distopt.wrap(model, torch.optim.AdamW(model.parameters(), **ADAMW), "fast"))


class _ClipsByRows(Trainer):
    """Edits the elements of every gradient, as adaptive clipping does."""

    def learn(self, loss: Tensor) -> None:
        assert self.optimizer is not None
        loss.backward()
        for parameter in self.model.parameters():
            grad = cast(Tensor, parameter.grad)
            grad.div_(grad.norm(dim=-1, keepdim=True).div_(0.1).clamp_(min=1))
        self.optimizer.step()
        self.optimizer.zero_grad()


def _ddp_by_rows(model: nn.Module) -> Trainer:
    return _ClipsByRows(in_ddp(model), fused_adamw(model.parameters()))


def _fast_by_rows(model: nn.Module) -> Trainer:
    return _ClipsByRows(model, distopt.wrap(model, torch.optim.AdamW(model.parameters(), **ADAMW), "fast"))


@dataclass(frozen=True)
class Rule:
    """An update rule as distopt takes it: an optimizer, and the stages that go on top."""

    optimizer: MakeOptimizer
    stages: Mapping[str, Any]
    loss_tolerance: float
    checked_steps: int | None = None

    def under(self, title: str, strategy: Mapping[str, Any]) -> Contender:
        start = partial(_wrap, optimizer=self.optimizer, strategy={**self.stages, **strategy})
        return Contender(f"distopt, {title}", start, "distopt")


ADAMW_RULE = Rule(partial(torch.optim.AdamW, **ADAMW), {}, 1e-4)
CLIP_RULE = replace(ADAMW_RULE, stages={"clip": {"max_norm": MAX_NORM}})
# After some 200 steps, the narrow GPT has magnified differences of rounding beyond the tolerance.
TINY_BUCKETS_RULE = replace(ADAMW_RULE, stages={"bucket_mb": TINY_BUCKET_MB}, checked_steps=100)
# timm takes its norms in fp32, which on the largest tensors are off by 1e-4 of their value.
LAMB_RULE = Rule(partial(torch.optim.AdamW, **LAMB), {"lars": True, "clip": {"max_norm": 1.0}}, 1e-3)
# The CNN magnifies that from step to step.
LARS_RULE = Rule(partial(torch.optim.SGD, **LARS), {"lars": {"eps": 1e-8, "lr_in_momentum": False}}, 1e-3, 10)

FLOOR = Contender("Floor", floor, "floor", same_losses=False)
LIMIT = Contender("Practical limit", _PracticalLimit, "limit", same_losses=False)
DDP = Contender("DDP + fused AdamW", ddp)
PEERS = {
    "ddp": DDP,
    "ddp-hook": Contender("DDP `_register_fused_optim`", ddp_hook),
    "zero": Contender("ZeroRedundancyOptimizer", zero),
    "fairscale": Contender("fairscale", fairscale, needs="fairscale"),
    "deepspeed": Contender("DeepSpeed ZeRO-2", deepspeed, needs="deepspeed"),
    "fsdp2": Contender("FSDP2", fsdp2),
}
# Over a slow link, DDP gains from smaller buckets: the last one, which nothing hides, is shorter.
PEERS_ON_A_LINK = PEERS | {
    name: replace(PEERS[name], start=partial(start, bucket_cap_mb=10))
    for name, start in (("ddp", ddp), ("zero", zero))
}
LOSSY_PEERS = {
    "ddp-bf16": Contender("DDP with a bf16 hook", ddp_bf16, same_losses=False),
    "powersgd": Contender("DDP with PowerSGD of rank 4", power_sgd, same_losses=False),
}
DDP_COPYING = Contender("DDP without bucket views + fused AdamW", partial(ddp, gradient_as_bucket_view=False))
DDP_TINY_BUCKETS = replace(DDP, start=partial(ddp, bucket_cap_mb=TINY_BUCKET_MB))
# torch's fp32 norm of the reference model's gradient is 6e-4 too low, which shows in a long run's losses.
DDP_CLIP = Contender(
    "DDP + `clip_grad_norm_` + fused AdamW",
    partial(ddp_clipped, clip=nn.utils.clip_grad_norm_),
    same_losses=False,
)
DDP_EXACT_CLIP = Contender("DDP with a float64 norm", partial(ddp_clipped, clip=clip_by_float64_norm))
FAST_CLIP = Contender("distopt, `fast`, torch's `clip_grad_norm_`", _fast_clipped, "distopt")
DDP_BY_ROWS = replace(DDP, start=_ddp_by_rows)
FAST_BY_ROWS = Contender("distopt, `fast`", _fast_by_rows, "distopt")
DDP_LAMB = Contender("DDP + timm's Lamb", partial(ddp, optimizer=timm_lamb), needs="timm")
DDP_LARS = Contender("DDP + timm's Lars", partial(ddp, optimizer=timm_lars), needs="timm")
DDP_SGD = Contender(
    "DDP + fused SGD, without LARS",
    partial(ddp, optimizer=partial(torch.optim.SGD, fused=True, **LARS | {"lr": 1e-3})),
    same_losses=False,
)
