"""Moves the gradients of a bucket's parameters into a flat buffer, with one call for all of them."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from distopt._compat.tensors import add_each, copy_each, zero_each
from distopt.plan import BucketPlan, Portion
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.params import ParamAdapter
from distopt.runtime.core.tensors import as_real
from distopt.transport import Prepared, Spans, Transport

# From this many elements on, a message of its own costs less than a copy.
LOOSE_NUMEL = 1 << 16


class Packer:
    """For a whole bucket. In the buffer that travels, only the `ranges` hold values."""

    def __init__(self, plan: BucketPlan, adapters: Sequence[ParamAdapter]) -> None:
        self.slots, self.adapters, self.cuts = plan.slots, adapters, plan.cuts
        self.ranges = [(slot.start, slot.stop) for slot in plan.slots]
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

    def divide(self, flat: Tensor, whole: Tensor, divisor: float) -> None:
        """From a tensor that is like the bucket."""
        torch.div(whole, divisor, out=flat)

    def unpack(self, flat: Tensor, whole: Tensor) -> None:
        whole.copy_(flat)

    def own_part(self, owned: Tensor, owner: int) -> Tensor:
        """Of a tensor over all that this owner has of the bucket, what the buffer has."""
        return owned

    def zero(self, flat: Tensor, slots: Bits) -> None:
        views, _ = self._prepared.get("views", flat.data_ptr(), self._cut, flat)
        zero_each(list(bits.pick(views, slots)))

    def zero_padding(self, flat: Tensor) -> None:
        zero_each(self._prepared.get("padding", flat.data_ptr(), self._padding, flat))

    def _padding(self, flat: Tensor) -> list[Tensor]:
        ends = [*(start for start, _ in self.ranges[1:]), len(flat)]
        return [flat[stop:end] for (_, stop), end in zip(self.ranges, ends, strict=True) if stop < end]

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


class PortionPacker(Packer):
    """For one `Portion` of a bucket that is one tensor. It takes the gradient `ParamAdapter.flat`."""

    def __init__(self, plan: BucketPlan, adapters: Sequence[ParamAdapter], portion: Portion) -> None:
        super().__init__(plan, adapters)
        self.cuts, self._starts, self._owners_starts = portion.cuts, portion.starts, plan.cuts
        self._numel = plan.slots[0].stop
        shares = zip(self._starts, pairwise(self.cuts), strict=True)
        filled = sum(max(0, min(stop - start, self._numel - first)) for first, (start, stop) in shares)
        self.ranges = self._bounds = [(0, filled)]
        self._large = []

    def _places(self, flat: Tensor, whole: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of the same elements in the buffer and in the bucket. Equal shares are the rows of one."""
        places, rows, filled = [], 0, self.ranges[0][1]
        if isinstance(self.cuts, range) and isinstance(self._starts, range):
            rows, width = filled // self.cuts.step, self.cuts.step
            spread = whole[self._starts[0] :].as_strided((rows, width), (self._starts.step, 1))
            places.append((flat[: rows * width].view(rows, width), spread))
        for first, start, stop in zip(
            self._starts[rows:], self.cuts[rows:], self.cuts[rows + 1 :], strict=False
        ):
            if start >= filled:
                break
            part = flat[start : min(stop, filled)]
            places.append((part, whole[first : first + len(part)]))
        return [pair for pair in places if pair[0].numel()]

    def _pairs(
        self, flat: Tensor, grads: Sequence[Any], skipped: Collection[int] = ()
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        if grads[0] is None:
            return [], [], [flat]
        places = self._places(flat, grads[0])
        return [target for target, _ in places], [source for _, source in places], []

    def divide(self, flat: Tensor, whole: Tensor, divisor: float) -> None:
        for target, source in self._places(flat, whole):
            torch.div(source, divisor, out=target)

    def unpack(self, flat: Tensor, whole: Tensor) -> None:
        for source, target in self._places(flat, whole):
            target.copy_(source)

    def own_part(self, owned: Tensor, owner: int) -> Tensor:
        first = self._starts[owner] - self._owners_starts[owner]
        return owned[first : first + self.cuts[owner + 1] - self.cuts[owner]]

    def zero(self, flat: Tensor, slots: Bits) -> None:
        zero_each([flat] if slots else [])
