"""Reading and validating the numeric options of an update."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from distopt.kernels.interface import ArgumentError, Scalar

# Each option lies in [low, high).
_RANGES = {
    "betas[0]": (0.0, 1.0),
    "betas[1]": (0.0, 1.0),
    "row_beta": (0.0, 1.0),
    "dampening": (-math.inf, math.inf),
    "step": (1.0, math.inf),
}


def number(name: str, value: Any, *, signed: bool = False) -> float:
    """The value as a valid float. Waits for the device if it is a tensor there."""
    if type(value) is not float:
        check_form(name, value)
        value = float(value.detach() if isinstance(value, Tensor) else value)
    low, high = (-math.inf, math.inf) if signed else _RANGES.get(name, (0.0, math.inf))
    if not (low <= value < high and value > -math.inf):
        wanted = f"a number in [{low:g}, {high:g})" if low > -math.inf else "a finite number"
        raise ArgumentError(f"Invalid {name}: {value}. Use {wanted}.")
    return value


def snapshot(name: str, value: Any, *, signed: bool = False) -> Scalar:
    """The value as it is now, out of reach of later in-place changes. Never waits for a device."""
    if isinstance(value, Tensor):
        traced = torch.compiler.is_compiling() or (value.requires_grad and torch.is_grad_enabled())
        if traced or not value.is_cpu:
            check_form(name, value)
            return value.reshape(()).clone()
    return number(name, value, signed=signed)


def check_form(name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            found = f"a {value.dtype} tensor with {value.numel()} elements"
            raise ArgumentError(f"Invalid {name}: {found}. Use a number, or a real 1-element tensor.")
    elif not isinstance(value, Real):
        raise ArgumentError(f"Invalid {name}: {value!r}. Use a number, or a real 1-element tensor.")
