"""Weights whose update is still under way, behind the next forward pass.

Such a parameter has, until then, a class that makes any eager operation on it wait for its bucket.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from distopt._compat.autograd import as_plain_tensors, native_holders, was_compiled
from distopt._compat.distributed import has_rebuilt_buckets
from distopt.runtime.bucket import Bucket
from distopt.runtime.lane import Lane, Ticket

_waits: dict[int, Callable[[], None]] = {}
_set_class = vars(object)["__class__"].__set__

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
    "grad",
)
_QUERIES = ("size", "dim", "numel", "stride", "is_floating_point", "is_complex", "requires_grad_", "__hash__")
_HARMLESS = {
    *(getattr(Tensor, name).__get__ for name in _FACTS),
    *(getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(getattr(Tensor, name) for name in _QUERIES),
}


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _await(value: Any) -> None:
    for tensor in _tensors(value):
        if id(tensor) in _waits:
            _waits[id(tensor)]()


@cache
def _pending_class(base: type) -> type:
    @torch.compiler.disable
    def dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _HARMLESS:
            _await((args, kwargs))
            if not any(isinstance(tensor, cls) for tensor in _tensors((args, kwargs))):
                return func(*args, **(kwargs or {}))
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))

    def once_settled(name: str) -> Callable[..., Any]:
        def method(self: Tensor, *args: Any) -> Any:
            _await(self)
            return getattr(base, name)(self, *args)

        return method

    # These three look at the class before they touch the data.
    methods = {name: once_settled(name) for name in ("__deepcopy__", "__reduce_ex__", "__repr__")}

    def settled_class(self: Tensor) -> type:
        # An `isinstance` that fails asks for this. It is the only trace that torch.jit.script leaves.
        _await(self)
        return base

    members = {"__torch_function__": classmethod(dispatch), "__class__": property(settled_class), **methods}
    members["__slots__"] = ()
    return type(base)(f"Pending{base.__name__}", (base,), members)


class PendingWeights:
    def __init__(self, lane: Lane, model: torch.nn.Module, params: Sequence[Tensor], ddp: Any) -> None:
        self.lane, self._params, self._ddp = lane, params, ddp
        scripted = [module for module in model.modules() if isinstance(module, torch.jit.ScriptModule)]
        self._scripted = {id(param) for module in scripted for param in module.parameters()}
        self._holders = {id(param): native_holders(param) for param in params}
        self._pending: dict[Bucket, tuple[Ticket, list[type]]] = {}

    def _out_of_sight(self, param: Tensor) -> bool:
        """Whether code may read it without Python noticing: scripted code, or through a view."""
        # DDP lists its parameters once more when it rebuilds its buckets.
        known = self._holders[id(param)] + (self._ddp is not None and has_rebuilt_buckets(self._ddp))
        return id(param) in self._scripted or native_holders(param) > known

    def guard(self, tickets: Sequence[tuple[Bucket, Ticket]]) -> None:
        # Blocks that reuse another's compiled graph are never traced, so one trace speaks for all.
        compiled = bool(tickets) and any(map(was_compiled, self._params))
        for bucket, ticket in tickets:
            if compiled or any(map(self._out_of_sight, bucket.params)):
                self.lane.wait(ticket)
                continue
            self._pending[bucket] = (ticket, [type(param) for param in bucket.params])
            wait = partial(self._wait, bucket)
            for param in bucket.params:
                _waits[id(param)] = wait
                _set_class(param, _pending_class(type(param)))

    def _wait(self, bucket: Bucket) -> None:
        if bucket in self._pending:
            try:
                self.lane.wait(self._pending[bucket][0])
            except Exception:
                self._release(bucket)
                raise
            self._release(bucket)

    def _release(self, bucket: Bucket) -> None:
        _, classes = self._pending.pop(bucket, (None, []))
        for param, cls in zip(bucket.params, classes, strict=False):
            _set_class(param, cls)
            del _waits[id(param)]

    def wait_for_all(self) -> None:
        try:
            self.lane.join()
        except Exception:
            self.release_all()
            raise
        self.release_all()

    def release_all(self) -> None:
        for bucket in list(self._pending):
            self._release(bucket)
