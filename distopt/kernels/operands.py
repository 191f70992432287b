"""Moving values between where they are stored and the formulas. All but the DTensor part is scriptable."""

from typing import Any

import torch
from torch import Tensor


def widest(device: torch.device) -> torch.dtype:
    """The dtype for norms and bias corrections."""
    return torch.float32 if device.type in ["mps", "hpu", "xla", "xpu"] else torch.float64


def scalar(value: float | Tensor, device: torch.device) -> Tensor:
    """A number or a one-element tensor as a 0-dim tensor on `device`, without waiting for the device."""
    if isinstance(value, Tensor):
        # A copy to the host must finish before the host reads it.
        return value.reshape([]).to(device, widest(device), non_blocking=device.type != "cpu")
    return torch.full([], value, dtype=widest(device), device=device)


def load(stored: Tensor) -> Tensor:
    """The value to compute with: at least fp32, and never 0-dim, or the options would decide its dtype."""
    dtype = torch.float64 if stored.dtype == torch.float64 else torch.float32
    # Autograd may keep this value, while `store` overwrites the original.
    value = stored.to(dtype, copy=torch.is_grad_enabled())
    return value.unsqueeze(0) if value.dim() == 0 else value


def store(stored: Tensor, value: Tensor, found_inf: Tensor | None) -> None:
    value = value.reshape(stored.shape)
    stored.copy_(value if found_inf is None else torch.where(found_inf != 0, stored, value.to(stored.dtype)))


def load_gradient(grad: Tensor, grad_scale: Tensor | None, maximize: bool) -> Tensor:
    g = load(grad)
    if grad_scale is not None:
        g = g / grad_scale
    return -g if maximize else g


def reseeded(master: Tensor, param: Tensor) -> Tensor:
    """The master, but the weight wherever somebody else has written to it."""
    return torch.where(master.to(param.dtype) == param, master, param)


def is_spread(tensor: Tensor) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(tensor, "full_tensor")


def gathered(tensor: Any) -> Tensor:
    """The sums and norms of DTensors are still spread over the ranks."""
    return tensor.full_tensor() if is_spread(tensor) else tensor
