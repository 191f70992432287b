"""The ways to train with Muon on the hidden matrices, and with AdamW on the rest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from contenders import ADAMW, Contender, Rule, Trainer, deepspeed, fused_adamw, in_ddp, in_fsdp2
from torch import Tensor, nn
from torch.optim import Optimizer

import distopt

MUON: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.1}


def _halves(model: Any) -> tuple[list[Tensor], list[Tensor]]:
    hidden = {param for param in model.blocks.parameters() if param.ndim == 2}
    return [p for p in model.parameters() if p in hidden], [p for p in model.parameters() if p not in hidden]


class _Both(Trainer):
    def __init__(self, model: nn.Module, *optimizers: Optimizer) -> None:
        super().__init__(model)
        self.optimizers = optimizers

    def learn(self, loss: Tensor) -> None:
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()


def _plain(model: nn.Module, spread: Callable[[nn.Module], nn.Module]) -> Trainer:
    wrapped = spread(model)
    hidden, rest = _halves(model)
    return _Both(wrapped, torch.optim.Muon(hidden, **MUON), fused_adamw(rest))


def _zero(model: nn.Module) -> Trainer:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    wrapped, (hidden, rest) = in_ddp(model), _halves(model)
    zero = partial(ZeroRedundancyOptimizer, parameters_as_bucket_view=True)
    return _Both(
        wrapped, zero(hidden, torch.optim.Muon, **MUON), zero(rest, torch.optim.AdamW, fused=True, **ADAMW)
    )


def _deepspeed(model: nn.Module) -> Trainer:
    # It tells the hidden matrices by their names.
    for name, module in list(model.named_children()):
        if name != "blocks":
            model.__dict__[name] = model._modules.pop(name)
            model.add_module(f"embed_{name}", module)
    options = {"muon_lr": MUON["lr"], "adam_lr": ADAMW["lr"], "weight_decay": 0.1, "betas": [0.9, 0.999]}
    return deepspeed(model, {"type": "Muon", "params": options | {"eps": 1e-8, "torch_adam": True}})


def _muon_fsdp2(model: nn.Module) -> Trainer:
    import muon_fsdp2

    hidden, rest = _halves(in_fsdp2(model))
    adamw = ADAMW | {"betas": (0.9, 0.999), "eps": 1e-8}
    groups = [
        {"params": hidden, "use_muon": True, "rms_scale": False, **MUON},
        {"params": rest, "use_muon": False, **adamw},
    ]
    return Trainer(model, muon_fsdp2.Muon(groups))


def _ours(model: nn.Module, strategy: str | None) -> Trainer:
    hidden, rest = _halves(model if strategy else in_fsdp2(model))
    muon = distopt.optim.Muon(hidden, **MUON)
    return Trainer(model, distopt.wrap(model, [muon, torch.optim.AdamW(rest, **ADAMW)], strategy))


# The iteration is in bf16, which turns a rounding of the gradient into a percent of the update.
RULE = Rule(partial(torch.optim.AdamW, **ADAMW), {}, 0.02, 10)
WHOLE = {
    "ddp": Contender("DDP + torch's Muon", partial(_plain, spread=in_ddp)),
    "zero": Contender("ZeroRedundancyOptimizer + torch's Muon", _zero),
    "deepspeed": Contender("DeepSpeed ZeRO-2 + its Muon", _deepspeed, needs="deepspeed", same_losses=False),
    "fast": Contender("distopt, `fast`", partial(_ours, strategy="fast"), "distopt"),
}
SHARDED = {
    "ddp": Contender("FSDP2 + torch's Muon", partial(_plain, spread=in_fsdp2)),
    "muon-fsdp2": Contender("FSDP2 + muon-fsdp2", _muon_fsdp2, needs="muon_fsdp2"),
    "ours": Contender("FSDP2 + distopt", partial(_ours, strategy=None), "distopt"),
}
