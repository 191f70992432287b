"""The state of one bucket, whatever rule updates it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt.plan import BucketPlan, ParamSpec
from distopt.runtime.hyper import Hyper, Order
from distopt.runtime.memory import Form, as_real
from distopt.runtime.shard import MASTER, SHARD, Extent
from distopt.runtime.site import Site


class Updater(ABC):
    """Has the state of the range `start:stop` of a bucket."""

    def __init__(
        self, plan: BucketPlan, specs: Sequence[ParamSpec], forms: Sequence[Form], weights: Tensor, site: Site
    ) -> None:
        self.plan, self.specs, self.forms, self.weights, self.site = plan, specs, forms, weights, site
        self.start, self.stop = plan.held(site.rank, site.policy)
        self.partial = plan.sharded and site.rank not in site.policy.mirrors
        self.dtype: torch.dtype = getattr(torch, plan.state_dtype)
        self.masters: Tensor | None = None
        self.revision = 0
        """Grows whenever `entry` would give other tensors."""
        if not plan.frozen:
            self.make_masters()

    def make_masters(self) -> None:
        if self.masters is None and self.dtype != self.weights.dtype:
            self.masters = self.weights[self.start : self.stop].to(self.dtype)
            self.revision += 1

    def reseed_masters(self) -> None:
        """Follow the weights wherever something else has changed them. Kernels do this inline."""
        if self.masters is not None:
            weights = self.weights[self.start : self.stop]
            torch.where(self.masters.to(weights.dtype) == weights, self.masters, weights, out=self.masters)

    def extent(self, slot: int) -> Extent:
        _, first, last = self.plan.slots[slot]
        low, high = max(first, self.start), min(last, self.stop)
        start, stop = (low - first, high - first) if low < high else (0, 0)
        return Extent(start, stop, tuple(self.forms[slot].shape), self.forms[slot].strides)

    def part(self, held: Tensor, slot: int) -> Tensor:
        """What a tensor over the held range has of one slot."""
        extent = self.extent(slot)
        offset = self.plan.slots[slot].start - self.start
        return held[offset + extent.start : offset + extent.stop] if extent.stop else held[:0]

    def _shown(self, held: Tensor, slot: int) -> Tensor:
        return self.part(held, slot) if self.partial else self.forms[slot].view(self.part(held, slot))

    def entry(self, slot: int) -> dict[str, Any]:
        """One parameter's state. Its tensors are the live ones."""
        entry: dict[str, Any] = {SHARD: self.extent(slot)} if self.partial else {}
        if self.masters is not None:
            entry[MASTER] = self._shown(self.masters, slot)
        return entry

    def _write(self, held: Tensor, slot: int, value: Tensor, sharded: bool) -> None:
        """Copy from this rank's own shard, or cut its part from a whole tensor."""
        if not sharded:
            extent, form = self.extent(slot), self.forms[slot]
            ordered = value.new_empty(form.shape.numel(), dtype=value.dtype.to_real())
            form.real(ordered).copy_(as_real(value))
            value = ordered[extent.start : extent.stop]
        self.part(held, slot).copy_(value)

    def load(self, entries: Sequence[Mapping[str, Any]], hyper: Hyper) -> None:
        """Replace the state with one entry per slot, each either whole or this rank's shard."""
        if any(MASTER in entry for entry in entries):
            self.make_masters()
        for slot, entry in enumerate(entries) if self.masters is not None else ():
            assert self.masters is not None
            if MASTER in entry:
                self._write(self.masters, slot, entry[MASTER], SHARD in entry)
            else:
                self.part(self.masters, slot).copy_(self.part(self.weights[self.start : self.stop], slot))
        self.revision += 1

    def widen(self, grad: Tensor) -> Tensor:
        if grad.dtype == self.dtype:
            return grad
        return self.site.scratch.get("wide", self.dtype, grad.numel()).copy_(grad)

    @abstractmethod
    def apply(self, grad: Tensor | None, used: np.ndarray, order: Order) -> None:
        """Update the used slots from the gradient of the held range. Every rank calls this alike."""
