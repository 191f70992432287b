"""One step of one parameter group of `RowWiseAdagrad`."""

from typing import Any, cast

import torch
from torch import Tensor

from distopt.functional.rules import RowWiseAdagradRule
from distopt.functional.update import StateForm, States, Update, in_memory_order, scaling_on
from distopt.kernels.base import count_step
from distopt.kernels.checks import expect_like
from distopt.kernels.interface import ArgumentError, RowWiseOptions
from distopt.kernels.rowwise import row_width, update_rows
from distopt.kernels.touched import taken


def require_rows(name: str, param: Tensor) -> None:
    apart = param.ndim > 1 and len(param) > 1 and param.numel() and param.stride(0) != row_width(param.shape)
    if apart or not param.is_floating_point():
        raise ArgumentError(
            f"RowWiseAdagrad needs real numbers, with each row in one piece of memory, and {name} is "
            f"{param.dtype} with the strides {param.stride()}. Make it contiguous, or give it to Adagrad."
        )


class _SumsOfRows(StateForm):
    def fits(self, value: Any, param: Tensor) -> bool:
        return isinstance(value, Tensor) and (value.device, value.dtype) == (param.device, _dtype(param))

    def new(self, name: str, param: Tensor, fill: float) -> Tensor:
        shape = RowWiseAdagradRule().state_shape(param.shape)
        return torch.full(shape, fill, dtype=_dtype(param), device=param.device)

    def adopted(self, name: str, param: Tensor, given: Any, step: Tensor) -> Any:
        return given.to(param.device, _dtype(param))


def _dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


class RowWiseUpdate(Update):
    form = _SumsOfRows()

    def _step(self, params: list[Tensor], grads: list[Tensor], states: States, scalars: list[Any]) -> None:
        for number, (param, grad) in enumerate(zip(params, grads, strict=True)):
            expect_like(f"grads[{number}]", grad, param, dense=False)
            require_rows(f"params[{number}]", param)
        self.complete(params, states)
        options = cast(RowWiseOptions, self.options)
        for param, grad in zip(params, grads, strict=True):
            step, sums, width = states[param]["step"], states[param]["sum"].view(-1), row_width(param.shape)
            scaling = scaling_on(scalars, param.device)
            count_step([step], scaling.found_inf)
            if not param.numel():
                continue
            if not (grad.is_sparse and grad.sparse_dim() == 1):
                table, rows = (flat.view(-1, width) for flat in in_memory_order(param, grad.to_dense()))
                update_rows(options, table, None, rows, sums, step, scaling, listed=False)
                continue
            grad = grad.coalesce()
            rows = grad.values().reshape(-1, width)
            with taken(grad.indices()[0], param, sums) as (weights, own):
                update_rows(options, weights.view(-1, width), None, rows, own, step, scaling, listed=True)
