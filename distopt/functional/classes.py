"""The functional optimizers, with the arguments of torch.distributed.optim's classes of the same names.

`step(gradients)` takes one gradient or None per parameter; `step_param(param, grad)` steps one tensor.
Both divide the gradient by `grad_scale`, and change nothing if `found_inf` is not 0. The numeric options
are in `defaults`, which is read at every step. Each class compiles with `torch.jit.script`.
"""

from typing import Any

import torch
from torch import Tensor

from distopt.functional.shared import start, step
from distopt.kernels.interface import Scalar


class _Scriptable(type):
    def __prepare_scriptable__(cls) -> type:
        """`torch.jit.script` looks a class's global names up in its caller's module. So be that caller."""
        if cls not in _compiling:
            _compiling.add(cls)
            try:
                torch.jit.script(cls)
            finally:
                _compiling.remove(cls)
        return cls


_compiling: set[type] = set()


class _Steps:
    """Each class below takes these methods as its own, since TorchScript has no inheritance."""

    def step(
        self: Any,
        gradients: list[Tensor | None],
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        params = self.param_group["params"]
        step(self._rule(), params, gradients, self.state, self.defaults, self.flags, grad_scale, found_inf)

    def step_param(
        self: Any,
        param: Tensor,
        grad: Tensor | None,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        step(self._rule(), [param], [grad], self.state, self.defaults, self.flags, grad_scale, found_inf)


class _FunctionalAdam(metaclass=_Scriptable):
    """Adam. `capturable` needs nothing done: step counts always live beside their parameters."""

    def __init__(
        self,
        params: list[Tensor],
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 0.0,
        amsgrad: bool = False,
        maximize: bool = False,
        foreach: bool = False,
        fused: bool = False,
        _allow_empty_param_list: bool = False,
        decoupled_weight_decay: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        self.defaults: dict[str, Scalar] = {
            "lr": lr,
            "beta1": betas[0],
            "beta2": betas[1],
            "eps": eps,
            "weight_decay": weight_decay,
        }
        self.flags = {
            "amsgrad": amsgrad,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
            "foreach": foreach,
            "fused": fused,
            "differentiable": differentiable,
        }
        self.param_group = {"params": params}
        self.state = start("adam", params, self.defaults, self.flags, _allow_empty_param_list)

    def _rule(self) -> str:
        return "adam"

    step, step_param = _Steps.step, _Steps.step_param


class _FunctionalAdamW(metaclass=_Scriptable):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        params: list[Tensor],
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 1e-2,
        amsgrad: bool = False,
        maximize: bool = False,
        foreach: bool = False,
        fused: bool = False,
        _allow_empty_param_list: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        self.defaults: dict[str, Scalar] = {
            "lr": lr,
            "beta1": betas[0],
            "beta2": betas[1],
            "eps": eps,
            "weight_decay": weight_decay,
        }
        self.flags = {
            "amsgrad": amsgrad,
            "decoupled_weight_decay": True,
            "maximize": maximize,
            "foreach": foreach,
            "fused": fused,
            "differentiable": differentiable,
        }
        self.param_group = {"params": params}
        self.state = start("adam", params, self.defaults, self.flags, _allow_empty_param_list)

    def _rule(self) -> str:
        return "adam"

    step, step_param = _Steps.step, _Steps.step_param


class _FunctionalAdagrad(metaclass=_Scriptable):
    """Adagrad. A parameter's first `warmup_num_iters` steps multiply lr by `warmup_lr_multiplier`."""

    def __init__(
        self,
        params: list[Tensor],
        lr: Scalar = 1e-2,
        lr_decay: Scalar = 0.0,
        weight_decay: Scalar = 0.0,
        initial_accumulator_value: Scalar = 0.0,
        warmup_lr_multiplier: Scalar = 1.0,
        warmup_num_iters: Scalar = 0.0,
        eps: Scalar = 1e-10,
        coalesce_grad: bool = True,
        foreach: bool = False,
        fused: bool = False,
        maximize: bool = False,
        _allow_empty_param_list: bool = False,
        differentiable: bool = False,
    ) -> None:
        self.defaults: dict[str, Scalar] = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "warmup_lr_multiplier": warmup_lr_multiplier,
            "warmup_num_iters": warmup_num_iters,
            "eps": eps,
        }
        self.flags = {
            "coalesce_grad": coalesce_grad,
            "maximize": maximize,
            "foreach": foreach,
            "fused": fused,
            "differentiable": differentiable,
        }
        self.param_group = {"params": params}
        self.state = start("adagrad", params, self.defaults, self.flags, _allow_empty_param_list)

    def _rule(self) -> str:
        return "adagrad"

    step, step_param = _Steps.step, _Steps.step_param


class _FunctionalSGD(metaclass=_Scriptable):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(
        self,
        params: list[Tensor],
        lr: Scalar = 1e-2,
        momentum: Scalar = 0.0,
        dampening: Scalar = 0.0,
        weight_decay: Scalar = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        foreach: bool = False,
        fused: bool = False,
        _allow_empty_param_list: bool = False,
        differentiable: bool = False,
    ) -> None:
        self.defaults: dict[str, Scalar] = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
        }
        self.flags = {
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "fused": fused,
            "differentiable": differentiable,
        }
        self.param_group = {"params": params}
        self.state = start("sgd", params, self.defaults, self.flags, _allow_empty_param_list)

    def _rule(self) -> str:
        return "sgd"

    step, step_param = _Steps.step, _Steps.step_param
