"""Reads a call of an ATen operator as one of the requests that a consumed gradient can answer."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distopt._compat.grad_ops import FOREACH, TO_COPY, UNSCALE
from distopt.runtime.grads.pending_edits import Clamp

_aten = torch.ops.aten
_ANSWERED = {*FOREACH.values(), _aten.norm, _aten.clamp_}


class Norm(NamedTuple):
    order: float
    dtype: torch.dtype | None
    keepdim: bool


class Multiply(NamedTuple):
    value: Any
    divides: bool


class Unscale(NamedTuple):
    """GradScaler's: set a flag if any element is not finite, and multiply."""

    found_inf: Tensor
    factor: Tensor


Request = Norm | Multiply | Clamp | Unscale


def on_plain(tensor: Tensor, request: Request) -> Tensor:
    """Do the same to an ordinary tensor."""
    if isinstance(request, Norm):
        return torch.linalg.vector_norm(tensor, request.order, keepdim=request.keepdim, dtype=request.dtype)
    if isinstance(request, Multiply):
        return tensor.div_(request.value) if request.divides else tensor.mul_(request.value)
    if isinstance(request, Clamp):
        return tensor.clamp_(*request)
    UNSCALE([tensor], *request)
    return tensor


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) in (Tensor, torch.nn.Parameter) and value.numel() == 1 and not value.is_complex()
    return isinstance(value, Real)


def requests(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[Any, Request]] | None:
    """Tensors, each list with what is asked of it. None if the call needs their elements."""
    names = [argument.name for argument in func._schema.arguments]
    first, *rest = args
    given, operator = {**dict(zip(names[1:], rest, strict=False)), **kwargs}, func.overloadpacket
    if operator is UNSCALE:
        return [(first, Unscale(*rest))]
    tensors, operator = (first if operator in FOREACH else [first]), FOREACH.get(operator, operator)
    if "out" in given or not isinstance(tensors[0], Tensor) or operator not in _ANSWERED:
        return None
    asked: list[tuple[Any, Request | None]]
    if operator in (_aten.linalg_vector_norm, _aten.norm):
        asked = [(tensors, _norm(tensors[0], given))]
    elif rest and isinstance(rest[0], list | tuple):
        asked = [
            ([one], _edit(operator, [value], kwargs)) for one, value in zip(tensors, rest[0], strict=True)
        ]
    else:
        asked = [(tensors, _edit(operator, rest, kwargs))]
    if any(isinstance(request, Clamp) for _, request in asked) and any(map(Tensor.is_complex, tensors)):
        return None  # For torch's own error.
    return None if any(request is None for _, request in asked) else asked  # type: ignore[return-value]


def widened_to(func: Any, tensor: Tensor, kwargs: Mapping[str, Any]) -> torch.dtype | None:
    """The dtype, if the call only casts to one that has all of the tensor's values."""
    if func is not TO_COPY or (dtype := kwargs.get("dtype")) is None or not dtype.is_floating_point:
        return None
    stays = kwargs.get("device") in (None, tensor.device) and not kwargs.get("pin_memory")
    alike = kwargs.get("memory_format") in (None, torch.preserve_format)
    return dtype if stays and alike and dtype.itemsize > tensor.itemsize and not tensor.is_complex() else None


def _norm(tensor: Tensor, given: Mapping[str, Any]) -> Norm | None:
    dims = given.get("dim")
    if dims and len({dim % max(tensor.ndim, 1) for dim in dims}) < tensor.ndim:
        return None
    order = given.get("ord", given.get("p"))
    return Norm(2.0 if order is None else float(order), given.get("dtype"), bool(given.get("keepdim")))


def _edit(operator: Any, values: Sequence[Any], options: Mapping[str, Any]) -> Request | None:
    if any(options.values()) or not all(value is None or _is_scalar(value) for value in values):
        return None
    if operator in (_aten.mul_, _aten.div_):
        return Multiply(values[0], operator is _aten.div_)
    if operator is _aten.neg_:
        return Multiply(-1.0, False)
    if operator not in (_aten.clamp_, _aten.clamp_min_, _aten.clamp_max_):
        return None
    low, high = (None, *values) if operator is _aten.clamp_max_ else (*values, None)[:2]
    clamp = Clamp(-math.inf if low is None else float(low), math.inf if high is None else float(high))
    # The gradient of a parameter that nobody has used is zero, and is stored nowhere.
    return clamp if clamp.low <= 0 <= clamp.high else None
