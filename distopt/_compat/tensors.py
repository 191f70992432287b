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


def scale_each(targets: list[Tensor], factor: Tensor) -> None:
    if targets:
        torch._foreach_mul_(targets, factor)


def zero_each(targets: list[Tensor]) -> None:
    if targets:
        torch._foreach_zero_(targets)


def norm_each(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=dtype))


def dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """The tensors that hold a tensor's memory, also if it is sparse and not coalesced."""
    return (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,)


def buffer_tables(model: torch.nn.Module) -> list[tuple[str, dict[str, Tensor | None]]]:
    """The live tables of the modules that have buffers, which follow when a buffer is assigned anew."""
    return [(name, module._buffers) for name, module in model.named_modules() if module._buffers]
