"""The hyperparameters of one update: read once, compared between ranks, and handed to the buckets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt._compat.autograd import version
from distopt.functional.rules import Rule
from distopt.kernels.interface import Options, Scaling, Trust
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.tensors import Readback, digest

_NOT_OPTIONS = ("params", "param_names")


def copy_group(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's options, safe from a scheduler that changes a tensor in place."""
    return {
        key: value.detach().clone() if isinstance(value, Tensor) else value
        for key, value in group.items()
        if key not in _NOT_OPTIONS
    }


def _plain(name: str, value: Any, on_device: Any) -> Any:
    if isinstance(value, Tensor):
        return value.tolist() if value.device.type == "cpu" else on_device(name, value)
    if isinstance(value, list | tuple):
        return tuple(_plain(f"{name}[{index}]", item, on_device) for index, item in enumerate(value))
    if isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool):
        return float(value)
    if isinstance(value, Number | str | torch.dtype | None):
        return value
    return type(value).__name__  # Its text may hold an address.


def comparable(groups: Sequence[Mapping[str, Any]], on_device: Any) -> dict[str, Any]:
    """The options as plain values, by name. `on_device(name, tensor)` stands in for reading a device."""
    return {
        (name := f"{key} of parameter group {index}"): _plain(name, group[key], on_device)
        for index, group in enumerate(groups)
        for key in sorted(group, key=str)
        if key not in _NOT_OPTIONS
    }


def _stamp(name: str, tensor: Tensor) -> tuple[int, int]:
    return id(tensor), version(tensor)


class Hyperparams:
    """A snapshot of the parameter groups. It never changes, so the worker may read it."""

    def __init__(
        self,
        groups: Sequence[Mapping[str, Any]],
        rules: Sequence[Rule | None],
        previous: "Hyperparams | None" = None,
    ) -> None:
        pairs = list(zip(groups, rules, strict=True))
        self.options: list[Options | None] = [rule.options(group) if rule else None for group, rule in pairs]
        self.trusts: list[Trust | None] = [rule.trust(group) if rule else None for group, rule in pairs]
        # By the options as read: a momentum that is a CPU tensor may be 0, and then needs no buffer yet.
        self.states = [
            rule.state({**group, **vars(options)}) if rule else {}
            for (group, rule), options in zip(pairs, self.options, strict=True)
        ]
        self.copies = [{} if rule else copy_group(group) for group, rule in pairs]
        self._readbacks: dict[str, Readback] = {}

        def one_update_late(name: str, tensor: Tensor) -> Any:
            self._readbacks[name] = Readback(tensor)
            earlier = previous._readbacks.get(name) if previous else None
            return earlier and earlier.value()

        self.values = comparable(groups, one_update_late)
        self.digest = digest(self.values)
        self._stamps = comparable(groups, _stamp) if self._readbacks else self.values

    def changed(self, groups: Sequence[Mapping[str, Any]]) -> str | None:
        """The first option that is no longer what it was."""
        now = comparable(groups, _stamp)
        return next(
            (name for name, value in self._stamps.items() if repr(now.get(name)) != repr(value)), None
        )


def _divisor(factor: Tensor) -> Tensor:
    return torch.reciprocal(factor, out=factor.new_empty(factor.shape, dtype=torch.float32))


@dataclass(frozen=True)
class UpdateArgs:
    """What every bucket needs for one update. The tensors are 0-dim, and on the device."""

    hyper: Hyperparams
    step: int
    """The number of the update, from 1."""
    coefficient: Tensor | None = None
    """Multiplies the gradient."""
    skip: Tensor | None = None
    """1.0 if nothing may change."""
    step_options: Mapping[str, Any] = field(default_factory=dict)
    """The keyword arguments of `step()`, for unknown optimizers."""
    factors: Sequence[tuple[Bits, Tensor]] = ()
    """In place of `coefficient`, where that differs between the parameters; inside a bucket, the slots."""
    edits: tuple[Any, ...] = ()
    """The stages' edits that no kernel can make in its pass. They come first."""

    @cached_property
    def applied(self) -> Tensor | float:
        """What the update adds to a count."""
        return 1.0 if self.skip is None else 1 - self.skip

    def on(self, device: torch.device) -> "UpdateArgs":
        """For a store there, which is the model's device or else the host."""
        return self._on_host if device.type == "cpu" else self

    @cached_property
    def _on_host(self) -> "UpdateArgs":
        """This waits for the device."""
        coefficient, skip = (None if x is None else x.cpu() for x in (self.coefficient, self.skip))
        factors = [(params, factor.cpu()) for params, factor in self.factors]
        return replace(self, coefficient=coefficient, skip=skip, factors=factors)

    @cached_property
    def _folded(self) -> Scaling:
        return Scaling(None if self.coefficient is None else _divisor(self.coefficient), self.skip)

    def scaling(self, grad: Tensor) -> Scaling:
        """Folds the coefficient into the kernel's pass, or applies it to `grad` where fp32 is too coarse."""
        if grad.dtype != torch.float64:
            return self._folded
        self.scale(grad)
        return Scaling(found_inf=self.skip)

    def scalings(self, grad: Tensor, used: Bits) -> list[tuple[Bits, Scaling]]:
        """The `used` slots, divided into those that have one factor."""
        if not self.factors:
            return [(used, self.scaling(grad))]
        return [(slots, Scaling(_divisor(factor), self.skip)) for slots, factor in self.factors]

    def scale(self, grad: Tensor) -> None:
        if self.coefficient is not None:
            grad.mul_(self.coefficient)
