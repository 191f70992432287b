"""Moves the gradients of a bucket's parameters into a flat buffer, with one call for all of them."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt._compat.tensors import add_each, copy_each, zero_each
from distopt.plan import BucketPlan
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.params import ParamAdapter
from distopt.runtime.core.tensors import as_real
from distopt.transport import Prepared, Spans, Transport

# From this many elements on, a message of its own costs less than a copy.
LOOSE_NUMEL = 1 << 16


class Packer:
    def __init__(self, plan: BucketPlan, adapters: Sequence[ParamAdapter]) -> None:
        self.slots, self.adapters = plan.slots, adapters
        self._complex = any(adapter.complex for adapter in adapters)
        self._large: list[int] = []
        self._bounds: list[tuple[int, int]] = []
        """Each large slot is a span, and so is each run of small ones."""
        for index, (_, start, stop) in enumerate(plan.slots):
            if stop - start >= LOOSE_NUMEL:
                self._large.append(index)
            elif index and index - 1 not in self._large[-1:]:
                start = self._bounds.pop()[0]
            self._bounds.append((start, stop))
        self.forget()

    def forget(self) -> None:
        """Let go of the buffers seen so far."""
        self._prepared = Prepared()

    def _cut(self, flat: Tensor) -> tuple[list[Tensor], set[int]]:
        pairs = zip(self.slots, self.adapters, strict=True)
        views = [adapter.real(flat[slot.start : slot.stop]) for slot, adapter in pairs]
        return views, set(map(Tensor.data_ptr, views))

    def _pairs(
        self, flat: Tensor, grads: Sequence[Any], skipped: Collection[int] = ()
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The views to write, the gradients for them, and the views that have no gradient."""
        views, addresses = self._prepared.get("views", flat.data_ptr(), self._cut, flat)
        try:  # The usual case needs no loop in Python, which thousands of parameters would make slow.
            if not skipped and not self._complex and addresses.isdisjoint(map(Tensor.data_ptr, grads)):
                return views, list(grads), []
        except (TypeError, RuntimeError):
            pass  # One is missing, or sparse.
        targets, sources, missing = [], [], []
        for slot, view, grad in zip(self.slots, views, grads, strict=True):
            if grad is None:
                missing.append(view)
            elif slot.start not in skipped:
                grad = grad.to_dense() if grad.is_sparse else grad
                if grad.data_ptr() != view.data_ptr():
                    targets.append(view)
                    sources.append(as_real(grad) if self._complex else grad)
        return targets, sources, missing

    def copy(self, flat: Tensor, grads: Sequence[Tensor | None], skipped: Collection[int] = ()) -> None:
        """A slot without a gradient becomes zero. `skipped` has the starts of slots to leave alone."""
        targets, sources, missing = self._pairs(flat, grads, skipped)
        copy_each(targets, sources)
        zero_each(missing)

    def add(self, flat: Tensor, grads: Sequence[Tensor | None], factor: float) -> None:
        targets, sources, _ = self._pairs(flat, grads)
        add_each(targets, sources, factor)

    def zero(self, flat: Tensor, slots: Bits) -> None:
        views, _ = self._prepared.get("views", flat.data_ptr(), self._cut, flat)
        zero_each(list(bits.pick(views, slots)))

    def zero_padding(self, flat: Tensor) -> None:
        zero_each(self._prepared.get("padding", flat.data_ptr(), self._padding, flat))

    def _padding(self, flat: Tensor) -> list[Tensor]:
        ends = [*(slot.start for slot in self.slots[1:]), len(flat)]
        return [flat[slot.stop : end] for slot, end in zip(self.slots, ends, strict=True) if slot.stop < end]

    def loose(self, grads: Sequence[Tensor | None], dtype: torch.dtype) -> dict[int, Tensor]:
        """The large gradients that can be sent as they lie in memory, by the start of their slots."""
        found = {}
        for index in self._large:
            grad = grads[index]
            if (
                grad is not None
                and not grad.is_sparse
                and grad.data_ptr()  # The gradient of `sgn` is zeros without memory.
                and grad.dtype == dtype
                and not grad.is_neg()
                and grad.stride() == self.adapters[index].strides
            ):
                found[self.slots[index].start] = grad.as_strided((grad.numel(),), (1,))
        return found

    def spans(self, flat: Tensor, loose: dict[int, Tensor], transport: Transport) -> Spans:
        return Spans(flat, self._bounds, loose, self._prepared.get(transport, flat.data_ptr(), Prepared))
