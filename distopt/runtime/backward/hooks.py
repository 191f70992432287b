"""Where gradients come in: a hook on each parameter. And `optimizer.backward`, which gives them a weight."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from distopt._compat.dtensor import FsdpUnit, local_tensor
from distopt.errors import DistoptError
from distopt.runtime.backward.backward_pass import BackwardPass
from distopt.runtime.backward.unit_order import UnitOrder
from distopt.runtime.buckets.bucket import Bucket
from distopt.runtime.buckets.program import Program
from distopt.runtime.buckets.reduce_dense import DenseReducer
from distopt.runtime.grads.edits import gradients_of

_live: "weakref.WeakSet[Hooks]" = weakref.WeakSet()


class Hooks:
    """Tells a `BackwardPass` of each gradient, on autograd's thread.

    The garbage collector cannot see all that autograd holds. So its hooks lead back here only weakly, or
    a model that refers to its optimizer would never be freed.
    """

    def __init__(self, backward: BackwardPass) -> None:
        self.backward, self.params = backward, backward.program.params
        self.handles: list[Any] = []
        _live.add(self)

    def no_sync(self) -> AbstractContextManager:
        return contextlib.nullcontext()

    def close(self) -> None:
        while self.handles:
            self.handles.pop().remove()
        _live.discard(self)


def weakly(method: Callable[..., None], *first: Any) -> Callable[..., None]:
    weak = weakref.WeakMethod(method)
    return lambda *args: None if (alive := weak()) is None else alive(*first, *args)


def _begin(backward: BackwardPass, first: int) -> None:
    backward.begin(first)
    if backward.syncing and backward.window.reduces:
        backward.begin_reducing()


class ModuleHooks(Hooks):
    """Takes each gradient of a plain module out of `.grad`, once the user's own hooks have seen it."""

    def __init__(self, backward: BackwardPass) -> None:
        super().__init__(backward)
        self.handles = [
            node.register_hook(self._hook(index)) for index, node in enumerate(backward.program.nodes)
        ]

    def _hook(self, index: int) -> Callable[[object, object], None]:
        weak, first = weakref.ref(self.backward), True

        def arrived(_: object, __: object) -> None:
            nonlocal first
            if (backward := weak()) is None:
                return
            if first:  # A node keeps the stream on which it was made, which a CUDA graph's may be.
                first = False
                backward.context.worker.note_stream()
            if backward.running() is None:
                _begin(backward, index)
            if backward.reduction is not None:
                param = backward.program.params[index]
                grad, param.grad = param.grad, None
                backward.reduction.deliver(index, grad)

        return arrived


class FsdpHooks(ModuleHooks):
    """FSDP adds to `.grad` itself, past autograd. So its gradients only begin the pass, and the reduction
    takes them from `.grad` at the end, together with any that autograd has added there, as for a penalty."""

    def __init__(self, backward: BackwardPass, units: Sequence[FsdpUnit], order: UnitOrder) -> None:
        super().__init__(backward)
        self._order, ranks = order, backward.context.size
        program, reuses = backward.program, not backward.context.scratch.fresh_is_cheap
        kept = [bucket for bucket in program.averaged if reuses and not bucket.plan.consumed]
        self._slots = {id(p): (bucket, slot) for bucket in kept for slot, p in enumerate(bucket.params)}
        self._rooms: dict[Bucket, tuple[int, list[Tensor]]] = {}
        for unit in units:
            self.handles += unit.around_gradients(weakly(self._begin), weakly(self._move_in), ranks)

    def _move_in(self, params: list[Tensor], reduced: list[Tensor]) -> None:
        """On a CPU, a bucket keeps its memory. So a gradient goes there at once, and frees FSDP's buffer."""
        backward = self.backward
        if reduced:
            self._order.note(reduced)
        for param in params if backward.running() is not None else ():
            if param.grad is None or id(param) not in self._slots:
                continue
            bucket, slot = self._slots[id(param)]
            if self._rooms.get(bucket, (-1,))[0] != backward.passes:
                grads = bucket.own_parts(gradients_of(bucket.params))
                self._rooms[bucket] = backward.passes, cast(DenseReducer, bucket.reducer).rooms(grads)
            room, own = self._rooms[bucket][1][slot], local_tensor(param.grad)
            if own.data_ptr() != room.data_ptr():
                param.grad = bucket.adapters[slot].as_gradient(room.data.copy_(own))

    def _begin(self, *_: object) -> None:
        if self.backward.running() is None:
            _begin(self.backward, -1)

    def _hook(self, index: int) -> Callable[[object, object], None]:
        spread = self.backward.program.specs[index].spread
        return weakly(self._begin) if spread and spread.averaged else super()._hook(index)


def weighted_backward(backward: BackwardPass, loss: Tensor, weight: float) -> None:
    """One pass with a sample weight, for every wrapped model that it reaches."""
    backward.window.require_open_to_backward()
    if backward.context.split.mixes:
        loss, weight = backward.even_out(loss, weight)
    if not loss.requires_grad and not weight:
        return
    with contextlib.ExitStack() as stack:
        factor = stack.enter_context(backward.weighted(weight))
        if not weight:
            # The pass still runs its course, with the model's own collectives, but reaches no `.grad`.
            _rescale(stack, backward.program, lambda: 0.0)

        def join(other: BackwardPass) -> float:
            other.synchronize()
            other.window.require_open_to_backward()
            own = stack.enter_context(other.weighted(weight))
            if other.context.split.fsdp and own != factor:
                raise DistoptError(
                    "This backward reaches a second model, under FSDP, whose gradient needs another factor. "
                    "Wrap both models and both optimizers in one call, or freeze the second for this pass."
                )
            return own / factor if weight else 0.0

        # Another model has a loss scale and a running mean of its own. It joins if the pass gets to it.
        for other in [hooks.backward for hooks in _live if hooks.backward is not backward]:
            ratio = cache(partial(join, other))
            stack.enter_context(other.joining(ratio))
            _rescale(stack, other.program, ratio)
        (loss if factor == 1 else loss * factor).backward()


def _rescale(stack: contextlib.ExitStack, program: Program, ratio: Callable[[], float]) -> None:
    def hook(grads: Sequence[Tensor | None]) -> tuple[Tensor | None] | None:
        if ratio() == 1 or grads[0] is None:
            return None
        if not ratio() and grads[0].is_sparse:
            return (torch.zeros_like(grads[0]),)  # It has no rows. DDP insists on one for a sparse table.
        return (grads[0] * ratio() if ratio() else None,)

    for param, node in zip(program.params, program.nodes, strict=True):
        if param.requires_grad:
            stack.callback(node.register_prehook(hook).remove)
