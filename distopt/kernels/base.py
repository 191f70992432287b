"""What the kernels that are written with ATen have in common."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from distopt._compat import ops
from distopt.kernels import formulas, widened
from distopt.kernels.checks import check, check_squares
from distopt.kernels.interface import Batch, Kernel, Options, Scalar, Scaling, SGDOptions, Trust
from distopt.kernels.operands import reseeded, scalar, store

OptionsT = TypeVar("OptionsT", bound=Options)


class AtenKernel(Kernel):
    """Checks each batch, and hands those that have work in them to the arithmetic of a subclass."""

    def update(self, options: Options, batch: Batch, scaling: Scaling) -> None:
        check(options, batch, scaling)
        if batch.compact:
            widened.update(self, options, batch, scaling)
        elif batch.params:
            self._update(options, batch, scaling)

    def measure(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling) -> Tensor:
        check(options, batch, scaling)
        if not batch.params:
            return torch.zeros(0, 2, dtype=torch.float64)
        if batch.compact:
            return widened.measure(self, options, trust, batch, scaling)
        return self._measure(options, trust, batch, scaling)

    def adapt(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling, squares: Tensor) -> None:
        check(options, batch, scaling)
        check_squares(batch, squares)
        if batch.compact:
            widened.adapt(self, options, trust, batch, scaling, squares)
        elif batch.params:
            self._adapt(options, trust, batch, scaling, trust_ratios(options, trust, squares))

    def step(self, options: Options, trust: Trust | None, batch: Batch, scaling: Scaling) -> None:
        check(options, batch, scaling)
        if not batch.params:
            return
        count_step(batch.steps, scaling.found_inf)
        if trust is None:
            self.update(options, batch, scaling)
        elif batch.compact:
            self.adapt(options, trust, batch, scaling, self.measure(options, trust, batch, scaling))
        else:
            squares = self._measure(options, trust, batch, scaling)
            self._adapt(options, trust, batch, scaling, trust_ratios(options, trust, squares))

    @abstractmethod
    def _update(self, options: Options, batch: Batch, scaling: Scaling) -> None: ...

    @abstractmethod
    def _measure(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling) -> Tensor: ...

    @abstractmethod
    def _adapt(
        self, options: Options, trust: Trust, batch: Batch, scaling: Scaling, ratios: Tensor
    ) -> None: ...


def count_step(steps: list[Tensor], found_inf: Tensor | None) -> None:
    if found_inf is None:
        ops.foreach_add_(steps, 1)
    else:
        ops.foreach_add_(steps, [(found_inf == 0).float()] * len(steps))


def trust_ratios(options: Options, trust: Trust, squares: Tensor) -> Tensor:
    """One ratio for each row of `squares`."""
    device = squares.device
    w_norm, other_norm = squares.sqrt().unbind(1)
    if trust.adapt is False:
        return torch.ones_like(w_norm)

    def operand(value: Scalar) -> Any:
        return scalar(value, device) if isinstance(value, Tensor) else value  # A number takes no launch.

    coeff, eps = operand(trust.coeff), operand(trust.eps)
    if isinstance(options, SGDOptions):
        lr, decay = scalar(options.lr, device), operand(trust.weight_decay)
        ratios = formulas.lars_ratio(w_norm, other_norm, lr, coeff, decay, eps, trust.trust_clip)
    else:
        ratios = formulas.lamb_ratio(w_norm, other_norm, coeff, eps, trust.trust_clip)
    return torch.where(scalar(trust.adapt, device) != 0, ratios, 1.0) if trust.adapt is not True else ratios


@contextmanager
def updating_masters(batch: Batch, found_inf: Tensor | None) -> Iterator[list[Tensor]]:
    """The tensors for an operator to update in place: the masters if there are any, or the parameters."""
    for master, param in zip(batch.masters or (), batch.params, strict=False):
        store(master, reseeded(master, param), found_inf)
    yield batch.masters or batch.params
    if batch.masters and found_inf is None:
        ops.foreach_copy_(batch.params, batch.masters)
    elif batch.masters:
        for master, param in zip(batch.masters, batch.params, strict=True):
            store(param, master, found_inf)


def is_on_host(tensor: Tensor) -> bool:
    """Whether reading the tensor is free."""
    return tensor.is_cpu


def settle(options: OptionsT, scaling: Scaling) -> tuple[OptionsT, Scaling | None]:
    """Read whatever is free to read. The scaling is None if the update is known to be skipped."""
    numbers = {k: v.item() for k, v in vars(options).items() if isinstance(v, Tensor) and is_on_host(v)}
    if numbers:
        options = replace(options, **numbers)  # type: ignore[arg-type]
    if scaling.found_inf is None or not is_on_host(scaling.found_inf):
        return options, scaling
    return options, None if scaling.found_inf.item() else Scaling(scaling.grad_scale)
