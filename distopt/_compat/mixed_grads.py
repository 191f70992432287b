"""The `.grad` of a DTensor, in a model that also has plain parameters, or DTensors on another mesh.

torch's clipping and GradScaler pass all gradients to one operator, which takes only those of one mesh.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distopt._compat.tensors import allow_foreach

_BY_MESH = {torch._foreach_norm, torch._foreach_mul_, torch._foreach_clamp_min_, torch._foreach_clamp_max_}
_BY_MESH |= {torch._foreach_zero_, torch._amp_foreach_non_finite_check_and_unscale_}


class MixableGrad(DTensor):
    """In a mixed list, each mesh takes its turn, and norms come back as plain tensors."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func not in _BY_MESH or any(isinstance(one, list | tuple) for one in args[1:]):
                return func(*args, **kwargs)
            tensors, *rest = args
            groups: dict[Any, list[int]] = {}
            for position, tensor in enumerate(tensors):
                groups.setdefault(getattr(tensor, "device_mesh", None), []).append(position)
            if len(groups) == 1:
                return func(*args, **kwargs)
            results: dict[int, Tensor] = {}
            for positions in groups.values():
                own = func([tensors[position] for position in positions], *rest, **kwargs)
                if func is torch._foreach_norm:
                    results.update(zip(positions, _whole(own), strict=True))
            return [results[position] for position in sorted(results)] if results else None


def _whole(norms: Any) -> Any:
    stacked = torch.stack(norms)
    return stacked.full_tensor().unbind() if isinstance(stacked, DTensor) else norms


allow_foreach(MixableGrad)
