"""Optimizers that stand in for torch's and DeepSpeed's.

`kernel` names the back end of the arithmetic, and `state` how the state is stored: "fp32", "bf16" or "int8".
"""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from distopt.functional.rules import AdagradRule, AdamRule, SGDRule
from distopt.kernels.interface import ArgumentError, Scalar
from distopt.optim.base import KernelOptimizer, arguments


class Adam(KernelOptimizer):
    """As `torch.optim.Adam`."""

    rule = AdamRule()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        kernel: str = "auto",
        state: str | None = None,
    ) -> None:
        super().__init__(**arguments(locals()))


class AdamW(Adam):
    """As `torch.optim.AdamW`."""

    rule = AdamRule(decoupled=True)

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        kernel: str = "auto",
        state: str | None = None,
    ) -> None:
        super().__init__(**arguments(locals()), decoupled_weight_decay=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class Adagrad(KernelOptimizer):
    """As `torch.optim.Adagrad`, with the warm-up and `coalesce_grad` of `_FunctionalAdagrad`."""

    rule = AdagradRule()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        lr_decay: Scalar = 0,
        weight_decay: Scalar = 0,
        initial_accumulator_value: Scalar = 0,
        eps: Scalar = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        warmup_lr_multiplier: Scalar = 1.0,
        warmup_num_iters: Scalar = 0,
        coalesce_grad: bool = True,
        kernel: str = "auto",
        state: str | None = None,
    ) -> None:
        super().__init__(**arguments(locals()))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        # As in torch, the sums exist from the start, so that they can be shared before a step.
        with torch.no_grad():
            self.update_of(param_group).complete(param_group["params"], self.state)

    def share_memory(self) -> None:
        """Move the sums to shared memory, for Hogwild training."""
        if self.state_format is not None:
            raise ArgumentError("Compact state cannot be shared between processes. Leave `state` out.")
        for entry in self.state.values():
            entry["sum"].share_memory_()


class SGD(KernelOptimizer):
    """As `torch.optim.SGD`."""

    rule = SGDRule()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        momentum: Scalar = 0,
        dampening: Scalar = 0,
        weight_decay: Scalar = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        kernel: str = "auto",
        state: str | None = None,
    ) -> None:
        super().__init__(**arguments(locals()))


class FusedAdam(KernelOptimizer):
    """As DeepSpeed's `FusedAdam`: AdamW unless `adam_w_mode` is false. Unlike there, `amsgrad` works."""

    rule = AdamRule()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        bias_correction: bool = True,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: Scalar = 0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        *,
        kernel: str = "auto",
        state: str | None = None,
    ) -> None:
        super().__init__(**arguments(locals(), "set_grad_none"))
        self.set_grad_none = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "set_grad_none": self.set_grad_none}
