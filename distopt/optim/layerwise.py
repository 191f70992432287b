"""Optimizers that scale each tensor's step by a trust ratio.

A group with `exclude=True` gets no weight decay and a ratio of 1. With `always_adapt=False`, so does any
group whose decay is 0.
"""

from typing import Any

from torch.optim.optimizer import ParamsT

from distopt.functional.rules import LAMBRule, LARSRule
from distopt.kernels.interface import ArgumentError, Scalar
from distopt.optim.base import KernelOptimizer, arguments


class LARS(KernelOptimizer):
    """SGD on r (g + weight_decay w), where r = trust_coeff |w| / (|g| + weight_decay |w| + eps).

    `trust_clip` makes it LARC: r = min(r / lr, 1). `lr_in_momentum` multiplies by lr before the momentum
    buffer, as MLPerf does, instead of after it, as timm does.
    """

    rule = LARSRule()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1.0,
        momentum: Scalar = 0,
        dampening: Scalar = 0,
        weight_decay: Scalar = 0,
        nesterov: bool = False,
        *,
        trust_coeff: Scalar = 0.001,
        eps: Scalar = 0,
        trust_clip: bool = False,
        always_adapt: bool = True,
        lr_in_momentum: bool = True,
        maximize: bool = False,
        kernel: str = "auto",
        state: str | None = None,
    ) -> None:
        super().__init__(**arguments(locals()), exclude=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        groups = state["param_groups"]
        for group, current in zip(groups, getattr(self, "param_groups", groups), strict=True):
            started = any(
                state["state"].get(p, {}).get("momentum_buffer") is not None for p in group["params"]
            )
            if started and "lr_in_momentum" not in group and current["lr_in_momentum"]:
                raise ArgumentError(
                    "The saved momentum, as that of SGD or timm's Lars, does not include the learning rate. "
                    "Build this optimizer with lr_in_momentum=False."
                )
        super().__setstate__(state)


class LAMB(KernelOptimizer):
    """A step of lr r u, where u is Adam's direction plus weight_decay w.

    r = trust_coeff |w| / (|u| + trust_eps), and at most 1 with `trust_clip`. `eps` is Adam's.
    """

    rule = LAMBRule()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-6,
        weight_decay: Scalar = 0.01,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        trust_coeff: Scalar = 1.0,
        trust_eps: Scalar = 0,
        trust_clip: bool = False,
        always_adapt: bool = True,
        maximize: bool = False,
        kernel: str = "auto",
        state: str | None = None,
    ) -> None:
        super().__init__(**arguments(locals()), exclude=False)
