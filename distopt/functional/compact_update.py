"""One step of one parameter group whose state is fp32, bf16 or 8-bit codes, whatever the weights are."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from distopt.functional.rules import Group, Rule
from distopt.functional.update import StateForm, States, Update, in_memory_order, scaling_on
from distopt.kernels import select
from distopt.kernels.checks import DTYPES, expect_like
from distopt.kernels.coded import Coded, StateColumn
from distopt.kernels.compact import Storage, origin
from distopt.kernels.interface import ArgumentError, Batch, Compact


class _CodedForm(StateForm):
    def __init__(self, state_format: str) -> None:
        self._format = state_format

    def fits(self, value: Any, param: Tensor) -> bool:
        if not isinstance(value, Coded) or (value.shape, value.device) != (param.shape, param.device):
            return False
        return all(
            size < 2 or a == b for size, a, b in zip(param.shape, value.stride(), param.stride(), strict=True)
        )

    def new(self, name: str, param: Tensor, fill: float) -> Tensor:
        like = torch.empty_like(param, device="meta")
        real = torch.view_as_real(like) if like.is_complex() else like

        def view(flat: Tensor) -> Tensor:
            reals = flat.as_strided(real.shape, real.stride())
            return torch.view_as_complex(reals) if like.is_complex() else reals

        column = StateColumn.zeros(self._format, name, real.numel(), param.device)
        column.fill(fill)
        return Coded(column, view)

    def adopted(self, name: str, param: Tensor, given: Any, step: Tensor) -> Any:
        """State is plain after a load."""
        return self.new(name, param, 0.0).copy_(given)


class CompactUpdate(Update):
    """`positions` has each parameter's number in its optimizer, by id. The rounding noise depends on that."""

    def __init__(
        self, rule: Rule, group: Group, kernel: str, state_format: str, positions: Mapping[int, int]
    ) -> None:
        super().__init__(rule, group, kernel)
        self.state_format, self._positions, self.form = state_format, positions, _CodedForm(state_format)

    def complete(self, params: list[Tensor], states: States) -> None:
        for param in params:
            if param.dtype.to_real() not in DTYPES or param.dtype.to_real() == torch.float64:
                raise ArgumentError(
                    f"A parameter is {param.dtype}, and `state` works in fp32. Leave that argument out."
                )
        super().complete(params, states)

    def _step(self, params: list[Tensor], grads: list[Tensor], states: States, scalars: list[Any]) -> None:
        for number, (param, grad) in enumerate(zip(params, grads, strict=True)):
            if isinstance(grad, Tensor) and grad.layout != torch.strided:
                raise ArgumentError(
                    "`state` takes no sparse gradients. Give the table to RowWiseAdagrad, whose state is "
                    "smaller still, or leave that argument out."
                )
            expect_like(f"grads[{number}]", grad, param)
        flats = [in_memory_order(param, grad) for param, grad in zip(params, grads, strict=True)]
        self.complete(params, states)
        batches: dict[tuple[torch.dtype, torch.device], Batch] = defaultdict(
            lambda: Batch([], [], defaultdict(list), [], compact=Compact([]))
        )
        for param, (weights, grad) in zip(params, flats, strict=True):
            batch, entry = batches[weights.dtype, weights.device], states[param]
            compact = cast(Compact, batch.compact)
            batch.params.append(weights)
            batch.grads.append(grad)
            batch.steps.append(entry["step"])
            compact.origins.append(origin(str(self._positions.get(id(param), 0))))
            for name in self.names:
                column = entry[name].source
                batch.state[name].append(column.stored)
                if column.scales is not None:
                    compact.scales.setdefault(name, []).append(column.scales)
        for (dtype, device), batch in batches.items():
            kernel = select(self.kernel, device, dtype, Storage(self.state_format))
            kernel.step(self.options, self.trust, batch, scaling_on(scalars, device))
