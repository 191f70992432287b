"""Keeps the flat buffers and the parameters in step when the user gives a parameter other memory.

In torch, `param.data = tensor` makes the two one, and sets the old memory free. So a parameter returns to
its home only once nothing else can see that tensor. Until then it is *away*: its values are copied into the
home before an update, and back afterwards.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from operator import attrgetter

import torch
from torch import Tensor

from distopt._compat import storage
from distopt.errors import DistoptError
from distopt.runtime.buckets.flat_params import FlatParams
from distopt.runtime.core import graphs
from distopt.runtime.core.params import DTensorParam

Place = tuple[FlatParams, int]
_memories: "weakref.WeakSet[ParamMemory]" = weakref.WeakSet()


def _stay_for(graph: object) -> None:
    """A parameter that is away when a graph is captured may not return while that lives."""
    for memory in _memories:
        graphs.hold(graph, (bucket.adapters[slot].local() for bucket, slot in memory.absent()))


graphs.before_capture.add(_stay_for)


class ParamMemory:
    """For the model's threads, while the worker is idle. `require_hooks` raises if a cast has removed one."""

    def __init__(self, buckets: Sequence[FlatParams], require_hooks: Callable[[], None]) -> None:
        self._buckets, self._require_hooks = buckets, require_hooks
        self._away: list[Place] = []
        named = (pair for bucket in buckets for pair in zip(bucket.adapters, bucket.names, strict=True))
        self._dtensors = [(adapter, name) for adapter, name in named if isinstance(adapter, DTensorParam)]
        # With these, the usual case takes no loop in Python.
        self._params = [param for bucket in buckets for param in bucket.params]
        homes = [home for bucket in buckets for home in bucket.homes]
        self._addresses = [address for bucket in buckets for address in bucket.addresses]
        self._shapes, self._strides = list(map(Tensor.size, homes)), list(map(Tensor.stride, homes))
        _memories.add(self)

    @property
    def some_away(self) -> bool:
        return bool(self._away)

    def _at_home(self) -> bool:
        return not self._away and list(map(Tensor.data_ptr, self._params)) == self._addresses

    def require_same_shapes(self) -> None:
        """Before a backward, which would blame the gradient of a parameter that was resized."""
        if list(map(Tensor.size, self._params)) != self._shapes:
            for bucket in self._buckets:
                bucket.require_same_kind(range(len(bucket.params)))

    def take_in(self) -> str | None:
        """Let the buffers have the parameters' values. Returns the name of one that was newly rebound."""
        for adapter, name in self._dtensors:
            adapter.follow(name)
        if self._at_home() and list(map(Tensor.stride, self._params)) == self._strides:
            return None
        away, self._away = set(self._away), self.absent()
        if not self._away:
            return None
        try:
            with torch.inference_mode(False):
                rebound = self._vacate([place for place in self._away if place not in away])
            self._require_untied()
        except DistoptError:
            self._away = [place for place in self._away if place in away]
            raise
        for bucket, slot in self._away:
            bucket.require_same_kind([slot])
            bucket.homes[slot].copy_(bucket.adapters[slot].local())
        self._settle()
        return rebound

    def absent(self) -> list[Place]:
        return [(bucket, slot) for bucket in self._buckets for slot in bucket.absent()]

    def _vacate(self, left: Sequence[Place]) -> str | None:
        if not left:
            return None
        self._require_hooks()
        rebound = [b.names[slot] for b, slot in left if b.params[slot].data_ptr() != b.homes[slot].data_ptr()]
        slots: dict[FlatParams, list[int]] = {}
        for bucket, slot in left:
            slots.setdefault(bucket, []).append(slot)
        for bucket, own in slots.items():
            bucket.require_same_kind(own)
            bucket.renew_homes(own)
        self._away = self.absent()  # An RNN's other weights have had to leave too.
        return rebound[0] if rebound else None

    def _require_untied(self) -> None:
        if all(
            storage.tensors_over(bucket.params[slot].untyped_storage()) == 1 for bucket, slot in self._away
        ):
            return
        spans = sorted(
            (param.data_ptr(), param.data_ptr() + param.nbytes, name)
            for bucket in self._buckets
            for param, name in zip(bucket.params, bucket.names, strict=True)
            if param.numel()
        )
        for (_, end, first), (start, _, second) in pairwise(spans):
            if start < end:
                raise DistoptError(
                    f"{first} and {second} now share their memory, but are updated apart. Tie them before "
                    "wrap(), by using one Parameter for both, or give one of them a clone."
                )

    def _settle(self) -> None:
        memories = [bucket.params[slot].untyped_storage() for bucket, slot in self._away]
        ours: Counter[int] = Counter()
        for (bucket, slot), memory in zip(self._away, memories, strict=True):
            ours[storage.handle(memory)] += bucket.adapters[slot].tensors_over_memory
        seen = [
            storage.tensors_over(memory) > ours[storage.handle(memory)]
            or storage.is_in_another_process(memory)
            for memory in memories
        ]
        for (bucket, slot), stays in zip(self._away, seen, strict=True):
            if not stays:
                bucket.adapters[slot].point_to(bucket.homes[slot])
        self._away = [place for place, stays in zip(self._away, seen, strict=True) if stays]

    def owes(self) -> bool:
        """Whether `hand_back` has something to do. It may be asked while an update runs."""
        storage.await_moves()
        homes = chain.from_iterable(map(attrgetter("homes"), self._buckets))
        return bool(self._away) or list(map(Tensor.data_ptr, homes)) != self._addresses

    def hand_back(self) -> None:
        """Let the parameters have the buffers' values, which have changed since `take_in`."""
        storage.await_moves()
        if self._at_home():
            return
        # A multiprocessing queue moves a storage on a thread of its own, at any time.
        for bucket in filter(FlatParams.moved, self._buckets):
            slots = [slot for slot in bucket.absent() if (bucket, slot) not in self._away]
            bucket.renew_homes(slots)
            self._away += [(bucket, slot) for slot in slots]
        for bucket, slot in self._away:
            bucket.adapters[slot].local().copy_(bucket.homes[slot])
