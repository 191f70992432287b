"""Autograd's engine and profiler, and who else holds a tensor."""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

_ended = threading.local()


class _Callback:
    def __init__(self, function: Callable[[], None], order: int) -> None:
        self.function, self.order = function, order
        self.turns = 0

    def queue(self, *_: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self)

    def __call__(self) -> None:
        outer = torch._C._current_autograd_node()
        if outer is not None:
            # Only the inner pass of a reentrant checkpoint has ended. Ask again from the outer one.
            def resume(*_: object) -> None:
                handle.remove()
                self.queue()

            handle = outer.register_hook(resume)
            return
        self.turns += 1
        if self.turns == 2:
            vars(_ended).setdefault("callbacks", []).append(self)
        if self.turns <= 2:
            # Go behind the callbacks that were queued later: first DDP's, then the others of this kind.
            self.queue()
            return
        for callback in sorted(vars(_ended).pop("callbacks", []), key=lambda callback: callback.order):
            callback.function()


def after_backward(function: Callable[[], None], order: int) -> Callable[[], object | None]:
    """Call `function` last in the backward pass that is running; several, by their `order`.

    The result is a weak reference, which dies without that call if the pass ends in an exception.
    """
    callback = _Callback(function, order)
    callback.queue()
    return weakref.ref(callback)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


will_run: Callable[[Node], bool] = torch._C._will_engine_execute_node  # type: ignore[attr-defined]
"""Whether a node is a part of the running pass. It does not see into a reentrant checkpoint."""


def any_thread_profiled() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def this_thread_profiled() -> bool:
    """False under a profiler that follows all threads."""
    return torch.autograd._profiler_enabled()  # type: ignore[attr-defined]


def storage_holders(tensor: Tensor) -> int:
    """A count that grows by one for each tensor that shares this one's storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


native_holders: Callable[[Tensor], int] = Tensor._use_count  # type: ignore[attr-defined]
"""A count that grows by one for each view of this tensor, and each scripted module that has it."""


def was_compiled(param: Tensor) -> bool:
    """Whether `torch.compile` has traced code that reads this parameter."""
    return "_dynamo_static_input_type" in param.__dict__


def before_compiling(function: Callable[..., None]) -> None:
    """Have it called before `torch.compile` traces anything, until `torch.compiler.reset()`."""
    if function not in torch._dynamo.callback_handler.start_callbacks:
        torch._dynamo.callback_handler.register_start_callback(function)


PARAMETERS = "_parameters"


version: Callable[[Tensor], int] = attrgetter("_version")
"""Counts a tensor's in-place changes."""


def tensor_without_storage(cls: type, like: Tensor, device: torch.device, **options: Any) -> Tensor:
    """`like` may be a meta tensor."""
    options |= {"strides": like.stride(), "storage_offset": like.storage_offset(), "dtype": like.dtype}
    return Tensor._make_wrapper_subclass(cls, like.shape, device=device, **options)


def as_plain_tensors() -> AbstractContextManager:
    """A context in which no subclass's `__torch_function__` runs."""
    return torch._C.DisableTorchFunctionSubclass()


no_torch_function = torch._C._disabled_torch_function_impl
zero_many = torch.ops.aten._foreach_zero_.default
