"""The `.grad` of a DTensor, in a model that also has plain parameters, or DTensors on another mesh.

torch's clipping and GradScaler pass all gradients to one operator, which takes only those of one mesh. A
gradient whose shard is empty is of this class too.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distopt._compat.dtensor import local_tensor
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
            if func is torch._foreach_norm and math.isinf(order := rest[0] if rest else kwargs.get("ord", 2)):
                tensors = [_never_empty(tensor, max(-order, 0)) for tensor in tensors]
            groups: dict[Any, list[int]] = {}
            for position, tensor in enumerate(tensors):
                groups.setdefault(getattr(tensor, "device_mesh", None), []).append(position)
            if len(groups) == 1:
                return func(tensors, *rest, **kwargs)
            results: dict[int, Tensor] = {}
            for positions in groups.values():
                own = func([tensors[position] for position in positions], *rest, **kwargs)
                if func is torch._foreach_norm:
                    results.update(zip(positions, _whole(own), strict=True))
            return [results[position] for position in sorted(results)] if results else None


def _never_empty(tensor: Tensor, neutral: float) -> Tensor:
    """torch has no largest element of an empty shard, and would raise on the ranks that hold one."""
    if not isinstance(tensor, DTensor) or (own := local_tensor(tensor)).numel():
        return tensor
    return DTensor(own.new_full([1] * own.ndim, neutral), tensor._spec, requires_grad=False)


def _whole(norms: Any) -> Any:
    stacked = torch.stack(norms)
    return stacked.full_tensor().unbind() if isinstance(stacked, DTensor) else norms


allow_foreach(MixableGrad)
