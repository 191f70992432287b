"""Muon, with stacks, filters, splits and NorMuon."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from distopt._compat import ops
from distopt.functional.muon_rule import MuonRule
from distopt.kernels import muon
from distopt.kernels.checks import check_params
from distopt.kernels.interface import ArgumentError, Scalar
from distopt.kernels.muon import ROW_VARIANCE, MuonOptions, Whole
from distopt.kernels.operands import is_spread
from distopt.kernels.orthogonal import QUINTIC
from distopt.optim.base import arguments

# The directions of this many elements are in memory at one time.
_BATCH_NUMEL = 1 << 26


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`, whose arguments and state dicts it takes. A tensor of 3 dimensions is a stack.

    Args:
        ns_coefficients: Three numbers, or a list with three for each iteration, in place of `ns_steps`.
        ns_dtype: The type of the iteration. None is the fastest that is as accurate as bf16.
        flatten: A tensor of more than 2 dimensions is one matrix, with a row for each output.
        split: Cut each matrix into this many blocks of rows, or into blocks of these sizes.
        row_beta: NorMuon. Even out the rows by a moving average of their squares, which keeps this part.
    """

    rule = MuonRule()

    @ops.never_compiled  # As in `KernelOptimizer`.
    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        weight_decay: Scalar = 0.1,
        momentum: Scalar = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] = QUINTIC,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | None = None,
        flatten: bool = False,
        split: int | Sequence[int] | None = None,
        row_beta: float | None = None,
    ) -> None:
        defaults = arguments(locals(), "params")
        self.rule.validate(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self.rule.validate(param_group)
            check_params(param_group["params"])
            for param in param_group["params"]:
                self.rule.options(param_group).heights(param.shape)
        except ArgumentError:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        pairs = [(self.rule.options(group), group["params"]) for group in self.param_groups]
        todo = [(options, param) for options, params in pairs for param in params if param.grad is not None]
        for _, param in todo:
            if is_spread(param):
                raise ArgumentError("Muon needs whole matrices. For DTensors, pass it to distopt.wrap().")
            if param.grad.layout != torch.strided or param.is_complex():
                raise ArgumentError(
                    "Muon takes no sparse or complex gradients. Use another optimizer for those."
                )
        batch, numel = [], 0
        for options, param in todo:
            batch.append((options, param))
            if (numel := numel + param.numel()) >= _BATCH_NUMEL or param.is_cpu or param is todo[-1][1]:
                self._update(batch)
                batch, numel = [], 0
        return loss

    @torch.no_grad()
    def _update(self, batch: list[tuple[MuonOptions, Any]]) -> None:
        wholes = []
        for options, param in batch:
            state = self.state[param]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(param)
            if options.row_beta is not None and ROW_VARIANCE not in state:
                state[ROW_VARIANCE] = param.new_zeros(
                    param.shape[: options.row_dims(param.ndim)], dtype=_wide(param)
                )
            direction = muon.direction(options, param.grad, state["momentum_buffer"], None)
            wholes.append(Whole(options, direction, state.get(ROW_VARIANCE)))
        muon.orthogonalize(wholes)
        for (options, param), whole in zip(batch, wholes, strict=True):
            if param.numel():
                muon.descend(options, param.shape, param, whole.direction)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, it keeps the options that the saved groups lack, and the variances' digits."""
        before = self.param_groups
        super().load_state_dict(state_dict)
        for group, own, saved in zip(self.param_groups, before, state_dict["param_groups"], strict=True):
            group.update(own | group)
            for param, key in zip(group["params"], saved["params"], strict=True):
                if isinstance(variance := state_dict["state"].get(key, {}).get(ROW_VARIANCE), Tensor):
                    self.state[param][ROW_VARIANCE] = variance.to(param.device, _wide(param), copy=True)


def _wide(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)
