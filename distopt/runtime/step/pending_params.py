"""Weights whose update is still under way, behind the next forward pass.

Until then such a parameter has two guards, each of which waits for its bucket. Its class sees what Python
does to it, such as taking `.data`. A trap in the dispatcher sees the operators that C++ runs on it, as for a
scripted function, torch.func or a constructor. Its module has a gate too: see module_gates.py.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from operator import sub
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from distopt._compat.autograd import as_plain_tensors, native_holders
from distopt._compat.dispatch import listeners, trapped, traps_work
from distopt._compat.distributed import has_rebuilt_buckets
from distopt._compat.dtensor import LOCAL, local_tensor
from distopt._compat.tensors import tensors_in
from distopt.plan import Timing
from distopt.runtime.buckets.flat_params import FlatParams
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.worker import Task
from distopt.runtime.step.module_gates import Gated, ModuleGates
from distopt.runtime.step.waits import WAITS, await_all, await_params

_set_class = vars(object)["__class__"].__set__
_set_data = cast(Any, Tensor.data).__set__
_run = deque[Any](maxlen=0).extend
"""Exhausts an iterator. With thousands of parameters, a loop in Python would be felt."""
_GRAD: Any = Tensor.grad

_FACTS = (
    "shape",
    "dtype",
    "device",
    "layout",
    "ndim",
    "requires_grad",
    "is_leaf",
    "is_cuda",
    "is_cpu",
)
_QUERIES = ("size", "dim", "numel", "stride", "is_floating_point", "is_complex", "requires_grad_", "__hash__")
_HARMLESS = {
    *(getattr(Tensor, name).__get__ for name in _FACTS),
    cast(Any, Tensor.requires_grad).__set__,
    *(getattr(Tensor, name) for name in _QUERIES),
}


# `zero_grad` comes right after `step()`, and would pay for two dispatches per parameter.
def _get_grad(param: Tensor) -> Tensor | None:
    with as_plain_tensors():
        return _GRAD.__get__(param)


def _set_grad(param: Tensor, grad: Tensor | None = None) -> None:
    with as_plain_tensors():
        _GRAD.__set__(param, grad)


@cache
def _pending_class(base: type) -> type:
    @torch.compiler.disable
    def dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _HARMLESS:
            await_params(*(tensors := tensors_in((args, kwargs))))
            if cls not in map(type, tensors):
                return func(*args, **(kwargs or {}))
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))

    def once_settled(name: str) -> Callable[..., Any]:
        def method(self: Tensor, *args: Any) -> Any:
            await_params(self)
            return getattr(base, name)(self, *args)

        return method

    # Three look at the class before they touch the data. On older torch, the trap would spoil `as_subclass`.
    names = ("__deepcopy__", "__reduce_ex__", "__repr__", "as_subclass")
    methods = {name: once_settled(name) for name in names}

    def settled_class(self: Tensor) -> type:
        # An `isinstance` that fails asks for this. It is the only trace that torch.jit.script leaves.
        await_params(self)
        return base

    members = {"__torch_function__": classmethod(dispatch), "__class__": property(settled_class), **methods}
    members |= {"__slots__": (), "grad": property(_get_grad, _set_grad, _set_grad)}
    if hasattr(base, LOCAL):  # No trap sees into a DTensor, but all its readers ask for this.
        members[LOCAL] = property(lambda self: await_params(self) or getattr(base, LOCAL).__get__(self))  # type: ignore[func-returns-value]
    return type(base)(f"Pending{base.__name__}", (base,), members)


def _is_over(task: Task) -> bool:
    return task.done and task.on_device is None


def _notice(operator: str, tensors: list[Tensor]) -> None:
    if not WAITS.keys() >= set(map(id, tensors)):
        await_all()  # One has taken the trap over from a parameter, as torch.func's wrappers can.
    await_params(*tensors)


@cache
def _install() -> None:
    """For good."""
    listeners.append(_notice)
    original = nn.Parameter.__new__

    # `nn.Parameter(param)` would take the pending class for a subclass of the user's, and insist on it.
    @wraps(original)
    def new(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        if id(data) in WAITS:
            await_params(data)
        return original(cls, data, requires_grad)

    nn.Parameter.__new__ = staticmethod(new)  # type: ignore[assignment,method-assign]


def _wait_weakly(pending: "weakref.ref[PendingParams]", task: Task) -> None:
    if (alive := pending()) is not None:
        alive.wait_for(task)


class _Guard(NamedTuple):
    """For each parameter of a bucket."""

    ids: list[int]
    """Of the bucket's `objects`."""
    traps: list[Tensor]
    """What it holds while it is pending."""
    holders: list[int]
    """Its `native_holders` at `wrap`."""


class PendingParams:
    """Guards the parameters of buckets that the worker has yet to finish. For the model's threads."""

    def __init__(self, context: RankContext, model: nn.Module, params: Sequence[Tensor], ddp: Any) -> None:
        self._worker, self._ddp, self._gates = context.worker, ddp, ModuleGates(model, params)
        self._can_guard = context.timing is Timing.FORWARD and traps_work(context.device)
        if self._can_guard:
            _install()
        scripted = [module for module in model.modules() if isinstance(module, torch.jit.ScriptModule)]
        self._scripted = {id(param) for module in scripted for param in module.parameters()}
        self._holders = {id(param): native_holders(param) for param in map(local_tensor, params)}
        self._pending: dict[Task, list[Callable[[], None]]] = {}
        """What lifts each task's guards, in the worker's order."""
        self._guards: dict[FlatParams, _Guard] = {}

    def _guard_of(self, bucket: FlatParams) -> _Guard:
        if bucket not in self._guards:
            traps = [trapped(bucket.view(slot)) for slot in range(len(bucket.params))]
            holders = [self._holders[id(param)] for param in bucket.params]
            self._guards[bucket] = _Guard(list(map(id, bucket.objects)), traps, holders)
        return self._guards[bucket]

    def _out_of_sight(self, bucket: FlatParams) -> bool:
        """Whether code may read a parameter past its guard: through an alias, or in a scripted module."""
        guard = self._guard_of(bucket)
        if bucket.aliased() or not self._scripted.isdisjoint(guard.ids):
            return True
        # DDP lists its parameters once more to rebuild its buckets, from its first backward on.
        extra = self._ddp is not None and has_rebuilt_buckets(self._ddp)
        return max(map(sub, map(native_holders, bucket.params), guard.holders)) > extra

    def guard(self, tasks: Sequence[tuple[Task, tuple[FlatParams, ...]]], possible: bool) -> None:
        """Let whatever reads one of a task's parameters wait for that task, or else wait for it now."""
        gated = self._gates.by_task([own for _, own in tasks]) if possible and self._can_guard else None
        for position, (task, buckets) in enumerate(tasks):
            if gated is None or _is_over(task) or any(map(self._out_of_sight, buckets)):
                self._worker.wait(task)
                self.release_all()  # The worker goes in order.
                continue
            opens = list(map(Gated.close, gated[position]))
            wait = partial(_wait_weakly, weakref.ref(self), task)
            self._pending[task] = [*(self._set_guard(bucket, wait) for bucket in buckets), *opens]

    def _set_guard(self, bucket: FlatParams, wait: Callable[[], None]) -> Callable[[], None]:
        guard, classes = self._guards[bucket], list(map(type, bucket.objects))
        _run(map(_set_data, bucket.params, guard.traps))
        _run(map(_set_class, bucket.objects, map(_pending_class, classes)))
        WAITS.update(dict.fromkeys(guard.ids, wait))

        def lift() -> None:
            _run(map(_set_class, bucket.objects, classes))
            _run(map(_set_data, bucket.params, bucket.homes))
            _run(map(WAITS.pop, guard.ids))

        return lift

    def wait_for(self, task: Task) -> None:
        # The user's code may read a parameter on the worker too, which cannot wait for its own later tasks.
        if task not in self._pending or self._worker.is_this_thread():
            return
        try:
            self._worker.wait(task)
        except Exception:
            self._release(task)
            raise
        # The worker goes in order. Those that it has finished meanwhile need not hold forward up at all.
        for other in list(self._pending):
            if task not in self._pending and (self._worker.error is not None or not _is_over(other)):
                break
            self._release(other)

    def _release(self, task: Task) -> None:
        for lift in self._pending.pop(task, ()):
            lift()

    def wait_for_all(self) -> None:
        try:
            self._worker.join()
        except Exception:
            self.release_all()
            raise
        self.release_all()

    def release_all(self) -> None:
        for task in list(self._pending):
            self._release(task)
