"""What stands in `.grad` once the strategy has taken it: it can be cleared or added to, but not read."""

from typing import Any

import torch
from torch import Tensor

from distopt._compat import autograd
from distopt.errors import DistoptError

_aten = torch.ops.aten


class Record:
    """What was done to one parameter's consumed `.grad`."""

    __slots__ = ("added", "local", "name", "reason", "zeroed")

    def __init__(self, name: str, reason: str) -> None:
        self.name, self.reason = name, reason
        self.local: Tensor | None = None
        """The part of this rank's gradient that has not been reduced."""
        self.zeroed = self.added = False

    def zero(self) -> None:
        self.local, self.zeroed, self.added = None, True, False

    def add(self, grad: Tensor, alpha: Any) -> None:
        grad = grad.detach() * alpha  # Always a copy: autograd may pass the same tensor to others.
        self.local = grad if self.local is None else add_gradients(self.local, grad)
        self.added = True


def add_gradients(total: Tensor, grad: Tensor) -> Tensor:
    return grad + total if total.is_sparse else total.add_(grad)


class ConsumedGrad(Tensor):
    record: Record
    __torch_function__ = autograd.no_torch_function  # type: ignore[assignment]

    def __new__(cls, like: Tensor, record: Record) -> "ConsumedGrad":
        self: Any = autograd.tensor_without_storage(cls, like)
        self.record = record
        return self

    def __init__(self, like: Tensor, record: Record) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.record.name}, consumed by {self.record.reason}>"

    def refusal(self) -> DistoptError:
        return DistoptError(
            f"The gradient of {self.record.name} was consumed by {self.record.reason}, so `.grad` cannot be "
            "read. To clip, use the strategy's `clip` or optimizer.clip_grad_norm_(); for the norm, "
            "optimizer.last_step.grad_norm; in place of GradScaler, `precision.loss_scale`; for other edits, "
            "distopt.register_stage. To keep `.grad`, use `sharded.stage: 1` without `overlap` and "
            "`accumulate`. To move or cast the model, call zero_grad() or close() first."
        )

    def tolist(self) -> Any:
        raise self.refusal()

    def numpy(self, *, force: bool = False) -> Any:
        raise self.refusal()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if func is _aten.zero_.default or (func is _aten.fill_.Scalar and args[1] == 0):
            first.record.zero()
            return first
        if func is autograd.zero_many:
            for grad in first:
                grad.zero_()
            return None
        if func is _aten.detach.default:
            return cls(first, first.record)
        if func is autograd.can_swap_data:
            return all(isinstance(arg, cls) for arg in args)
        if func is _aten.add_.Tensor and isinstance(first, cls):
            other = args[1]
            if isinstance(other, Tensor) and not isinstance(other, cls) and other.shape == first.shape:
                first.record.add(other, (kwargs or {}).get("alpha", 1))
                return first
        values = [*args, *(kwargs or {}).values()]
        flat = [item for arg in values for item in (arg if isinstance(arg, list | tuple) else [arg])]
        raise next(item for item in flat if isinstance(item, cls)).refusal()
