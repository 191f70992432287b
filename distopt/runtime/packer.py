"""Moves the gradients of a bucket's parameters into a flat buffer, with one call for all of them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from distopt._compat.tensors import add_each, copy_each, zero_each
from distopt.plan import BucketPlan
from distopt.runtime.memory import Form, Recent, as_real
from distopt.transport import Spans

# From this many elements on, a message of its own costs less than a copy.
LOOSE_NUMEL = 1 << 16


def _all_dense_outside(grads: Sequence[Any], flat: Tensor) -> bool:
    """The usual case, told without a loop in Python: with thousands of parameters that would be felt."""
    try:
        addresses = np.fromiter(map(Tensor.data_ptr, grads), np.uint64, len(grads))
    except (TypeError, RuntimeError):  # One is missing, or sparse.
        return False
    return bool((addresses - np.uint64(flat.data_ptr()) > flat.nbytes).all())


class Packer:
    def __init__(self, plan: BucketPlan, forms: Sequence[Form]) -> None:
        self.slots, self.forms = plan.slots, forms
        self._complex = any(form.complex for form in forms)
        self._views = Recent()
        self._large = [
            index for index, slot in enumerate(plan.slots) if slot.stop - slot.start >= LOOSE_NUMEL
        ]
        # Each large slot is a span, and so is each run of small ones.
        self._spans: list[tuple[int, int, int | None]] = []
        for index, (_, start, stop) in enumerate(plan.slots):
            large = stop - start >= LOOSE_NUMEL
            if not large and self._spans and self._spans[-1][2] is None:
                start = self._spans.pop()[0]
            self._spans.append((start, stop, index if large else None))

    def forget(self) -> None:
        """Let go of the buffers seen so far."""
        self._views.clear()

    def _views_of(self, flat: Tensor) -> list[Tensor]:
        if flat.data_ptr() not in self._views:
            pairs = zip(self.slots, self.forms, strict=True)
            self._views.put(
                flat.data_ptr(), [form.real(flat[slot.start : slot.stop]) for slot, form in pairs]
            )
        return self._views[flat.data_ptr()]

    def _pairs(
        self, flat: Tensor, grads: Sequence[Tensor | None], skipped: Collection[int] = ()
    ) -> tuple[list[Tensor], list[Tensor]]:
        views = self._views_of(flat)
        if not skipped and not self._complex and _all_dense_outside(grads, flat):
            return views, cast(list[Tensor], list(grads))
        targets, sources = [], []
        for index, (view, grad) in enumerate(zip(views, grads, strict=True)):
            if grad is None or index in skipped:
                continue
            if grad.is_sparse:
                grad = grad.to_dense()
            if grad.data_ptr() != view.data_ptr():
                targets.append(view)
                sources.append(grad)
        return targets, [as_real(grad) for grad in sources] if self._complex else sources

    def copy(self, flat: Tensor, grads: Sequence[Tensor | None], skipped: Collection[int] = ()) -> None:
        """A slot without a gradient becomes zero."""
        copy_each(*self._pairs(flat, grads, skipped))
        self.zero(flat, [index for index, grad in enumerate(grads) if grad is None])

    def add(self, flat: Tensor, grads: Sequence[Tensor | None], factor: float) -> None:
        add_each(*self._pairs(flat, grads), factor)

    def zero(self, flat: Tensor, slots: Sequence[int]) -> None:
        zero_each([self._views_of(flat)[index] for index in slots])

    def loose(self, grads: Sequence[Tensor | None], dtype: torch.dtype) -> dict[int, Tensor]:
        """The large gradients that can be sent as they lie in memory, by slot."""
        found = {}
        for index in self._large:
            grad, form = grads[index], self.forms[index]
            if (
                grad is not None
                and not grad.is_sparse
                and grad.data_ptr()  # The gradient of `sgn` is zeros without memory.
                and grad.dtype == dtype
                and not grad.is_neg()
                and grad.stride() == form.strides
            ):
                found[index] = grad.as_strided((grad.numel(),), (1,))
        return found

    def spans(self, flat: Tensor, loose: Mapping[int, Tensor]) -> Spans:
        return [
            (start, loose[index] if index is not None and index in loose else flat[start:stop])
            for start, stop, index in self._spans
        ]
