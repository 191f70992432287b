"""Where gradients come in: hooks on a plain module's parameters, or DDP's comm hook."""

# No postponed annotations here: DDP compares those of a comm hook with the real types.

import contextlib
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from distopt._compat.autograd import in_backward
from distopt._compat.distributed import has_comm_hook, has_rebuilt_buckets
from distopt.errors import DistoptError
from distopt.runtime.intake import Intake
from distopt.runtime.memory import Form

CommHook = tuple[Any, Callable[[Any, dist.GradBucket], Future]]
LIVE: "weakref.WeakSet[Feed]" = weakref.WeakSet()


def _accumulator(param: Tensor) -> Node:
    """The node that adds to `.grad`. A frozen parameter gets one too, for when it thaws."""
    frozen = not param.requires_grad
    with torch.enable_grad():
        node = get_gradient_edge(param.requires_grad_()).node
    param.requires_grad_(not frozen)
    return node


class Feed:
    def __init__(self, intake: Intake) -> None:
        self.intake, self.params = intake, intake.window.params
        # Autograd keeps a node, and so its hooks, only while somebody holds it.
        self.nodes = [_accumulator(param) for param in self.params]
        self.handles: list[Any] = []
        LIVE.add(self)

    def require_attached(self) -> None:
        for param, node, spec in zip(self.params, self.nodes, self.intake.window.specs, strict=True):
            if _accumulator(param) is not node:
                raise DistoptError(
                    f"{spec.name} was cast or moved after wrap(), which removed distopt's hooks, even if "
                    "it was moved back. Do that before wrap(), or to a copy of the model or its state dict."
                )

    def no_sync(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def close(self) -> None:
        for handle in self.handles:
            handle.remove()
        self.handles, self.nodes = [], []
        LIVE.discard(self)


class ModuleFeed(Feed):
    """Takes each gradient once the user's own hooks have seen it."""

    def __init__(self, intake: Intake) -> None:
        super().__init__(intake)
        self.handles = [node.register_hook(partial(self._arrived, i)) for i, node in enumerate(self.nodes)]

    def _arrived(self, index: int, *_: object) -> None:
        intake = self.intake
        if intake.running() is None:
            intake.begin(index)
            if intake.syncing and intake.window.reduces:
                intake.open_round()
        if intake.round is not None:
            param = self.params[index]
            grad, param.grad = param.grad, None
            intake.round.deliver(index, grad, grad is not None)


class _Relay:
    """DDP keeps its hook for life, so the hook is this, and it outlives the optimizer."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.feed: DDPFeed | None = None
        self.otherwise: CommHook = (ddp.process_group, allreduce_hook)
        ddp.register_comm_hook(self, _relay)


def _relay(relay: _Relay, bucket: dist.GradBucket) -> Future[Tensor]:
    if relay.feed is not None:
        return relay.feed.reduce(bucket)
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
        self.forms = [Form(param) for param in params]
        self.buffer = bucket.buffer()
        self.views = self._cut(self.buffer)

    def _cut(self, buffer: Tensor) -> list[Tensor]:
        if buffer.is_sparse:
            return [buffer]
        flat = torch.view_as_real(buffer).view(-1) if buffer.is_complex() else buffer
        parts = flat.split([form.shape.numel() for form in self.forms])
        return [form.view(part) for form, part in zip(self.forms, parts, strict=True)]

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


class DDPFeed(Feed):
    """DDP copies gradients into its buckets, and the hook hands them on. `.grad` is set after DDP ends."""

    def __init__(self, intake: Intake, ddp: DistributedDataParallel, comm_hook: CommHook | None) -> None:
        super().__init__(intake)
        self.ddp, self.comm_hook = ddp, comm_hook
        self.handles = [
            node.register_prehook(partial(self._arriving, i)) for i, node in enumerate(self.nodes)
        ]
        self._index_of = {id(param): index for index, param in enumerate(self.params)}
        self._layouts: dict[int, _Layout] = {}
        self._not_ours: list[int] = []
        """Parameters whose `.grad` holds, once DDP has ended, nothing that this rank still has to send."""
        self._remembered: set[int] = set()
        self._made_up: set[int] = set()
        intake.at_end = self._undo_ddp
        if ddp not in _relays:
            _relays[ddp] = _Relay(ddp)
        _relays[ddp].feed = self
        if comm_hook is not None:
            _relays[ddp].otherwise = comm_hook
        self._lifted: list[tuple[Tensor, Tensor]] = []
        self._forward_hooks: list[Any] = []
        rebuilds = ddp.static_graph or not ddp.find_unused_parameters
        if ddp.gradient_as_bucket_view and rebuilds and intake.gradients.covers:
            self._forward_hooks = [
                ddp.register_forward_pre_hook(torch.compiler.disable(self._lift)),
                ddp.register_forward_hook(torch.compiler.disable(self._put_back), always_call=True),
            ]
            self.handles += self._forward_hooks

    def _lift(self, *_: object) -> None:
        """When DDP rebuilds its buckets, in one of the first forwards, it copies every `.grad` into them."""
        for index, cover in self.intake.gradients.covers.items():
            if self.params[index].grad is cover:
                self.params[index].grad = None
                self._lifted.append((self.params[index], cover))

    def _put_back(self, *_: object) -> None:
        while self._lifted:
            param, cover = self._lifted.pop()
            param.grad = cover

    def _arriving(self, index: int, _: object) -> None:
        if self.intake.running() is None:
            self.intake.begin(index)
            while self._forward_hooks and has_rebuilt_buckets(self.ddp):
                self._forward_hooks.pop().remove()
            self._make_up_gradients()
        if self.ddp.find_unused_parameters:
            self._remembered.add(index)
            if not self.intake.discarding:
                self._made_up.discard(index)

    def _make_up_gradients(self) -> None:
        """DDP expects a `.grad` wherever its no_sync() saw one, but a step() since may have taken it."""
        for index in self._remembered:
            if self.params[index].grad is None and not self.intake.window.specs[index].sparse:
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
        intake = self.intake
        if not in_backward():
            raise DistoptError(
                "DDP called the comm hook outside backward, as its join() does. With uneven data, pass the "
                "plain module to wrap(), and call step() without a backward."
            )
        layout = self._layout(bucket)
        if intake.running() is None:  # No parameter has a gradient on this rank.
            intake.begin(-1)
        if bucket.is_last():
            self._remembered.clear()
        if intake.round is None and intake.window.reduces and (intake.syncing or self.comm_hook):
            intake.open_round(hooked=self.comm_hook is not None)
        current, buffer = intake.round, layout.buffer
        if current is not None and current.averaged:
            assert self.comm_hook is not None
            weight = intake.gradients.weight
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
            if had and current is not None:
                # This frees autograd's tensor, and makes DDP's copy back into `.grad` a copy onto itself.
                self.params[index].grad = view
            if current is not None or not had:
                self._not_ours.append(index)
            if current is not None:
                grad = partial(result, position) if current.averaged else view if had else None
                current.deliver(index, grad, had)
        return future

    def _undo_ddp(self) -> None:
        for index in (*self._not_ours, *self._made_up):
            self.params[index].grad = None
        self._not_ours, self._made_up = [], set()

    def no_sync(self) -> contextlib.AbstractContextManager:
        return self.ddp.no_sync()

    def close(self) -> None:
        super().close()
        if _relays[self.ddp].feed is self:
            _relays[self.ddp].feed = None
