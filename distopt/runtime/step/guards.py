"""The guards on a weight whose update is still under way. Each waits for the weight's bucket.

Its class sees what Python does to it, such as taking `.data`. A trap in the dispatcher sees the operators
that C++ runs on it, as for a scripted function, torch.func or a constructor. Its module has a gate too: see
module_gates.py.
"""

from collections import deque
from collections.abc import Callable
from functools import cache, partial, wraps
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor, nn

from distopt._compat.autograd import as_plain_tensors, in_backward
from distopt._compat.dispatch import listeners
from distopt._compat.dtensor import LOCAL
from distopt._compat.tensors import tensors_in
from distopt.runtime.buckets.flat_params import FlatParams
from distopt.runtime.step.waits import GUARDS, call_exposed, release_all, settle_all, settle_params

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
        tensors = [] if func in _HARMLESS else tensors_in((args, kwargs))

        def call() -> Any:
            if tensors and cls not in map(type, tensors):
                return func(*args, **(kwargs or {}))
            with as_plain_tensors():
                return func(*args, **(kwargs or {}))

        return call_exposed(tensors, call) if tensors else call()

    def once_settled(name: str) -> Callable[..., Any]:
        def method(self: Tensor, *args: Any) -> Any:
            settle_params(self)
            return getattr(base, name)(self, *args)

        return method

    # Three look at the class before they touch the data. On older torch, the trap would spoil `as_subclass`.
    names = ("__deepcopy__", "__reduce_ex__", "__repr__", "as_subclass")
    methods = {name: once_settled(name) for name in names}

    def settled_class(self: Tensor) -> type:
        # An `isinstance` that fails asks for this. It is the only trace that torch.jit.script leaves.
        settle_params(self)
        return base

    members = {"__torch_function__": classmethod(dispatch), "__class__": property(settled_class), **methods}
    members |= {"__slots__": (), "grad": property(_get_grad, _set_grad, _set_grad)}
    if hasattr(base, LOCAL):  # No trap sees into a DTensor, but all its readers ask for this.
        members[LOCAL] = property(lambda self: settle_params(self) or getattr(base, LOCAL).__get__(self))  # type: ignore[func-returns-value]
    return type(base)(f"Pending{base.__name__}", (base,), members)


def _notice(operator: str, tensors: list[Tensor]) -> None:
    if in_backward():  # Forward is over, and has shown its streams.
        release_all()
    elif not GUARDS.keys() >= set(map(id, tensors)):
        settle_all()  # One has taken the trap over from a parameter, as torch.func's wrappers can.
    settle_params(*tensors)


@cache
def install() -> None:
    """For good."""
    listeners.append(_notice)
    original = nn.Parameter.__new__

    # `nn.Parameter(param)` would take the pending class for a subclass of the user's, and insist on it.
    @wraps(original)
    def new(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        if id(data) in GUARDS:
            settle_params(data)
        return original(cls, data, requires_grad)

    nn.Parameter.__new__ = staticmethod(new)  # type: ignore[assignment,method-assign]


class BucketGuard:
    """Stands from when it is made until `lift`. `traps` are what the parameters hold meanwhile.

    `end(on_host, lifts)` waits for the bucket. It calls `lift` if it is told to, or if the update is over.
    """

    def __init__(
        self,
        bucket: FlatParams,
        traps: list[Tensor],
        end: Callable[[bool, bool], None],
        on_worker: Callable[[], bool],
    ) -> None:
        self._bucket, self._traps, self._end, self._on_worker = bucket, traps, end, on_worker
        self._ids, self._classes = list(map(id, bucket.objects)), list(map(type, bucket.objects))
        self._covered = bytearray(b"\1" * len(self._ids))
        self._positions: dict[int, int] = {}
        _run(map(_set_data, bucket.params, traps))
        _run(map(_set_class, bucket.objects, map(_pending_class, self._classes)))
        GUARDS.update(dict.fromkeys(self._ids, self))

    def wait(self) -> None:
        self._end(False, False)

    def settle(self) -> None:
        self._end(True, True)

    def release(self) -> None:
        self._end(False, True)

    def lift(self) -> None:
        bucket, covered = self._bucket, self._covered
        _run(map(_set_class, compress(bucket.objects, covered), compress(self._classes, covered)))
        _run(map(_set_data, compress(bucket.params, covered), compress(bucket.homes, covered)))
        _run(map(GUARDS.pop, self._ids))

    def expose(self, param: Tensor) -> Callable[[], None] | None:
        self._positions = self._positions or {key: position for position, key in enumerate(self._ids)}
        position = self._positions[id(param)]
        if not self._covered[position] or self._on_worker():
            return None
        self._covered[position] = False
        _set_class(param, self._classes[position])
        if position < len(self._traps):
            _set_data(param, self._bucket.homes[position])
        return partial(self._cover, param, position)

    def _cover(self, param: Tensor, position: int) -> None:
        if GUARDS.get(id(param)) is not self:
            return
        if position < len(self._traps):
            if _memory(param) != _memory(self._bucket.homes[position]):
                self.settle()  # The reader has given it other memory.
                return
            _set_data(param, self._traps[position])
        _set_class(param, _pending_class(self._classes[position]))
        self._covered[position] = True


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
