"""The `.grad` of a DTensor, where torch's clipping or GradScaler would fail on an ordinary one.

They pass all gradients to one operator, which takes only those of one mesh, and no infinity norm of nothing.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distopt._compat.tensors import allow_foreach, local_tensor

_BY_MESH = {torch._foreach_norm, torch._foreach_mul_, torch._foreach_clamp_min_, torch._foreach_clamp_max_}
_BY_MESH |= {torch._foreach_zero_, torch._amp_foreach_non_finite_check_and_unscale_}
_NORMS = {torch.linalg.vector_norm, torch.norm, Tensor.norm}


class EmptyGrad(DTensor):
    """This rank's shard may be empty. Other ranks have a plain DTensor, so it must add no collective."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _NORMS and 0 < len(args) <= 2 and kwargs.get("dim") is None:
                args = _never_empty(args[0], args[1:], kwargs), *args[1:]
            elif func is torch._foreach_norm:
                args = [_never_empty(tensor, args[1:], kwargs) for tensor in args[0]], *args[1:]
            return cls.run(func, args, kwargs)

    @classmethod
    def run(cls, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_recast(self, DTensor), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A saved one loads without distopt."""
        return _recast(self, DTensor).__reduce_ex__(protocol)


class MixableGrad(EmptyGrad):
    """For a model that also has plain parameters, or DTensors on another mesh.

    In a mixed list, each mesh takes its turn, and norms come back as plain tensors.
    """

    @classmethod
    def run(cls, func: Any, args: Any, kwargs: Any) -> Any:
        if func in _NORMS and kwargs.get("out") is None:
            return _recast(func(*args, **kwargs), cls)  # It may be stacked with others next.
        if func is torch.stack and args and len(set(map(_mesh, args[0]))) > 1:
            return func([_whole(one) for one in args[0]], *args[1:], **kwargs)
        if func not in _BY_MESH or any(isinstance(one, list | tuple) for one in args[1:]):
            return func(*args, **kwargs)
        tensors, *rest = args
        groups: dict[Any, list[int]] = {}
        for position, tensor in enumerate(tensors):
            groups.setdefault(_mesh(tensor), []).append(position)
        if len(groups) == 1:
            return func(tensors, *rest, **kwargs)
        results: dict[int, Tensor] = {}
        for positions in groups.values():
            own = func([tensors[position] for position in positions], *rest, **kwargs)
            if func is torch._foreach_norm:
                results.update(zip(positions, _whole(torch.stack(own)).unbind(), strict=True))
        return [results[position] for position in sorted(results)] if results else None


def _recast(tensor: Any, kind: Any) -> Any:
    return kind(local_tensor(tensor), tensor._spec, requires_grad=False)


def _mesh(tensor: Tensor) -> Any:
    return getattr(tensor, "device_mesh", None)


def _never_empty(tensor: Tensor, rest: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """For a norm with these arguments. torch would raise on a rank that has no element to be the largest."""
    order = rest[0] if rest else kwargs.get("ord", kwargs.get("p"))
    if order not in (math.inf, -math.inf) or not isinstance(tensor, DTensor) or local_tensor(tensor).numel():
        return tensor
    neutral = local_tensor(tensor).new_full([1] * tensor.ndim, max(-order, 0))
    return DTensor(neutral, tensor._spec, requires_grad=False)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


allow_foreach(EmptyGrad)
allow_foreach(MixableGrad)
