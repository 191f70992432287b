"""One call over many tensors, for moving gradients.

On an accelerator, most of these operators make a launch for each tensor unless all dtypes are the same.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_with_path as tree_map_with_path

LOCAL = "_local_tensor"
"""Whatever reads a DTensor's values goes through this attribute."""


def local_tensor(tensor: Tensor) -> Tensor:
    """The very object that a DTensor holds. Any other tensor is its own."""
    return getattr(tensor, LOCAL, tensor)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def add_each(targets: list[Tensor], sources: list[Tensor], alpha: float) -> None:
    """The targets have one dtype, and so have the sources."""
    if not targets:
        return
    if sources[0].dtype != targets[0].dtype and not targets[0].is_cpu:
        narrow, sources = sources, list(map(torch.empty_like, targets))
        copy_each(sources, narrow)
    torch._foreach_add_(targets, sources, alpha=alpha)


def add_to_each(targets: list[Tensor], term: Tensor | float) -> None:
    if isinstance(term, Tensor):
        torch._foreach_add_(targets, term, alpha=1)  # Without `alpha`, torch would read it on the host.
    else:
        torch._foreach_add_(targets, term)


def scale_each(targets: list[Tensor], factor: Tensor | float) -> None:
    alike: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for target in map(local_tensor, targets):
        alike[target.dtype].append(target)
    for dtype, tensors in alike.items():
        # There, a single multiplication would round the factor to that dtype as well.
        on_device = isinstance(factor, Tensor) and not factor.is_cpu
        torch._foreach_mul_(tensors, factor.to(dtype) if on_device else factor)  # type: ignore[arg-type,union-attr]


def zero_each(targets: list[Tensor]) -> None:
    if targets:
        torch._foreach_zero_(targets)


def norm_each(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def parameter_tables(model: torch.nn.Module) -> list[Any]:
    """Each module's live table of its own parameters."""
    return [module._parameters for module in model.modules()]


def module_tables(model: torch.nn.Module) -> list[tuple[str, Any, Any]]:
    """Each module's name, and its live tables of buffers and of submodules."""
    return [(name, module._buffers, module._modules) for name, module in model.named_modules()]


def allow_foreach(subclass: type) -> None:
    """Let torch's clipping take all tensors of this class in one call, as it does DTensors."""
    _foreach_supported_types.append(subclass)  # type: ignore[arg-type]
