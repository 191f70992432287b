"""Where gradients come in from a `DistributedDataParallel`: through its comm hook."""

# No postponed annotations here: DDP compares those of a comm hook with the real types.

import contextlib
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from distopt._compat.autograd import in_backward
from distopt._compat.distributed import has_comm_hook, has_rebuilt_buckets
from distopt.errors import DistoptError
from distopt.runtime.backward.backward_pass import BackwardPass, BackwardState, Weighting
from distopt.runtime.backward.hooks import Hooks, weakly
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.params import ParamAdapter

CommHook = tuple[Any, Callable[[Any, dist.GradBucket], Future]]


class _Relay:
    """DDP keeps its hook for life, so the hook is this, and it outlives the optimizer."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.hooks: Callable[[], DDPHooks | None] = lambda: None
        """A weak reference."""
        self.otherwise: CommHook = (ddp.process_group, allreduce_hook)
        ddp.register_comm_hook(self, _relay)


def _relay(relay: _Relay, bucket: dist.GradBucket) -> Future[Tensor]:
    if (hooks := relay.hooks()) is not None:
        return hooks.reduce(bucket)
    state, hook = relay.otherwise
    return hook(state, bucket)


_relays: weakref.WeakKeyDictionary[DistributedDataParallel, _Relay] = weakref.WeakKeyDictionary()


def has_foreign_hook(ddp: DistributedDataParallel) -> bool:
    return has_comm_hook(ddp) and ddp not in _relays


class _Layout:
    """Where the gradients lie in one of DDP's buckets."""

    def __init__(self, bucket: dist.GradBucket, index_of: dict[int, int]) -> None:
        params = bucket.parameters()
        self.indices = [index_of.get(id(param)) for param in params]
        self.adapters = [ParamAdapter(param, shared=True) for param in params]
        self.buffer = bucket.buffer()
        self.views = self._cut(self.buffer)

    def _cut(self, buffer: Tensor) -> list[Tensor]:
        if buffer.is_sparse:
            return [buffer]
        flat = torch.view_as_real(buffer).view(-1) if buffer.is_complex() else buffer
        parts = flat.split([adapter.shape.numel() for adapter in self.adapters])
        return [adapter.view(part) for adapter, part in zip(self.adapters, parts, strict=True)]

    def results(self, future: Future) -> Callable[[int], Tensor]:
        """A function that waits for the user's hook, and gives the reduced gradient at a position."""
        views: list[Tensor] = []

        def result(position: int) -> Tensor:
            if not views:
                value = future.wait()
                value = value[0] if isinstance(value, Sequence) else value
                unmoved = not value.is_sparse and value.data_ptr() == self.buffer.data_ptr()
                views.extend(self.views if unmoved else self._cut(value))
            return views[position]

        return result


class DDPHooks(Hooks):
    """DDP copies gradients into its buckets, and the hook hands them on. `.grad` is set after DDP ends."""

    def __init__(
        self, backward: BackwardPass, ddp: DistributedDataParallel, comm_hook: CommHook | None
    ) -> None:
        super().__init__(backward)
        self.ddp, self.comm_hook = ddp, comm_hook
        self.handles = [
            node.register_prehook(weakly(self._arriving, i)) for i, node in enumerate(backward.program.nodes)
        ]
        self._index_of = {id(param): index for index, param in enumerate(self.params)}
        self._layouts: dict[int, _Layout] = {}
        self._not_ours: list[int] = []
        """Parameters whose `.grad` holds, once DDP has ended, nothing that this rank still has to send."""
        self._remembered: set[int] = set()
        self._made_up: set[int] = set()
        if ddp not in _relays:
            _relays[ddp] = _Relay(ddp)
        self._relay = _relays[ddp]
        self._relay.hooks = weakref.ref(self)
        if comm_hook is not None:
            self._relay.otherwise = comm_hook
        self._lifted: Bits = 0
        self._forward_hooks: list[Any] = []
        rebuilds = ddp.static_graph or not ddp.find_unused_parameters
        if ddp.gradient_as_bucket_view and rebuilds and backward.gradients.consumed:
            self._forward_hooks = [
                ddp.register_forward_pre_hook(torch.compiler.disable(self._lift)),
                ddp.register_forward_hook(torch.compiler.disable(self._put_back), always_call=True),
            ]
            self.handles += self._forward_hooks

    def _lift(self, *_: object) -> None:
        """When DDP rebuilds its buckets, in one of the first forwards, it copies every `.grad` into them."""
        self._lifted = self.backward.gradients.lift()

    def _put_back(self, *_: object) -> None:
        self.backward.gradients.place(self._lifted)
        self._lifted = 0

    def _arriving(self, index: int, _: object) -> None:
        if self.backward.running() is None:
            self.backward.begin(index, self._undo_ddp)
            while self._forward_hooks and has_rebuilt_buckets(self.ddp):
                self._forward_hooks.pop().remove()
            self._make_up_gradients()
        if self.ddp.find_unused_parameters:
            self._remembered.add(index)
            if self.backward.weighting is not Weighting.DISCARDING:
                self._made_up.discard(index)

    def _make_up_gradients(self) -> None:
        """DDP expects a `.grad` wherever its no_sync() saw one, but a step() since may have taken it."""
        for index in self._remembered:
            if self.params[index].grad is None and not self.backward.program.specs[index].sparse:
                self.params[index].grad = torch.zeros_like(self.params[index])
                self._made_up.add(index)

    def _layout(self, bucket: dist.GradBucket) -> _Layout:
        buffer, layout = bucket.buffer(), self._layouts.get(bucket.index())
        if buffer.is_sparse:
            return _Layout(bucket, self._index_of)
        if layout is None or layout.buffer.data_ptr() != buffer.data_ptr():
            if layout is not None:
                self._layouts.clear()  # DDP has rebuilt its buckets.
            layout = self._layouts[bucket.index()] = _Layout(bucket, self._index_of)
        return layout

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        backward = self.backward
        if not in_backward():
            raise DistoptError(
                "DDP called the comm hook outside backward, as its join() does. With uneven data, pass the "
                "plain module to wrap(), and let a rank that has run out call step() without a backward, "
                "until optimizer.last_step.weight is 0."
            )
        layout = self._layout(bucket)
        if backward.running() is None:  # No parameter has a gradient on this rank.
            backward.begin(-1, self._undo_ddp)
        if bucket.is_last():
            self._remembered.clear()
        syncs = backward.window.reduces and (backward.syncing or self.comm_hook)
        if backward.state is BackwardState.ACCUMULATING and syncs:
            backward.begin_reducing(hooked=self.comm_hook is not None)
        reduction, buffer = backward.reduction, layout.buffer
        if reduction is not None and reduction.by_comm_hook:
            assert self.comm_hook is not None
            weight = backward.gradients.weight
            if weight != 1:
                buffer.mul_(weight) if weight else buffer.zero_()
            future = self.comm_hook[1](self.comm_hook[0], bucket)
            result = layout.results(future)
        else:
            future = Future(devices=None if buffer.device.type == "cpu" else [buffer.device])
            future.set_result(buffer)
        for position, (index, view) in enumerate(zip(layout.indices, layout.views, strict=True)):
            if index is None:
                continue
            if index in self._made_up:
                self.params[index].grad = None
            had = self.params[index].grad is not None
            if had and reduction is not None:
                # This frees autograd's tensor, and makes DDP's copy back into `.grad` a copy onto itself.
                self.params[index].grad = view
            if reduction is not None or not had:
                self._not_ours.append(index)
            if reduction is not None and reduction.by_comm_hook:
                reduction.deliver_from_comm_hook(index, partial(result, position), had)
            elif reduction is not None:
                reduction.deliver(index, view if had else None)
        return future

    def _undo_ddp(self) -> None:
        for index in (*self._not_ours, *self._made_up):
            self.params[index].grad = None
        self._not_ours, self._made_up = [], set()

    def no_sync(self) -> contextlib.AbstractContextManager:
        return self.ddp.no_sync()

    def close(self) -> None:
        super().close()
        if self._relay.hooks() is self:
            self._relay.hooks = lambda: None
