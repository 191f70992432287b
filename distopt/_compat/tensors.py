"""One call over many tensors, for moving gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def add_each(targets: list[Tensor], sources: list[Tensor], alpha: float) -> None:
    if targets:
        torch._foreach_add_(targets, sources, alpha=alpha)


def zero_each(targets: list[Tensor]) -> None:
    if targets:
        torch._foreach_zero_(targets)


def norm_each(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=dtype))
