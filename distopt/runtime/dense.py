"""The reduction of a bucket of dense gradients."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from distopt._compat.autograd import storage_holders
from distopt._compat.tensors import norm_each
from distopt.plan import BucketPlan
from distopt.runtime.memory import Form, Recent, to_device, with_own_storage
from distopt.runtime.packer import Packer
from distopt.runtime.phases import phase, phased
from distopt.runtime.reducer import Reducer, Terms
from distopt.runtime.site import Site
from distopt.transport import Addends, Direct, Spans

# ATen sums a norm's squares in the tensor's own precision, so a long tensor is measured in runs.
_NORM_RUN = 1 << 16
_WIRES = ("wire", "second wire")


class DenseReducer(Reducer):
    def __init__(self, plan: BucketPlan, forms: Sequence[Form], site: Site, label: str) -> None:
        super().__init__(plan, forms, site, label)
        self.length = self.held[1] - self.held[0] if plan.consumed else plan.size
        self._buffers: list[Tensor] = []
        self._window: Tensor | None = None
        self._packer, self._runs = Packer(plan, forms), Recent()
        self._shown: list[Tensor | None] = []
        self._templates: list[Tensor] = []
        self._addresses: list[int] = []
        self._holders = 0
        for purpose in _WIRES:
            site.scratch.reserve(purpose, self.wire, plan.size)
        site.scratch.reserve("sum", self.dtype, self.length)

    def fold(self, grads: Sequence[Tensor | None], weight: float) -> None:
        if self._window is None:
            self._window = torch.zeros(self.plan.size, dtype=self.window_dtype, device=self.site.device)
        elif not self.folded:
            self._window.zero_()
        self.folded = True
        self._packer.add(self._window, grads, weight)

    def _pack(self, flat: Tensor, grads: Sequence[Tensor | None], unsent: np.ndarray, terms: Terms) -> Spans:
        """Put this rank's mean into `flat`, apart from tensors that the transport can read where they are."""
        takes_spans = terms.transport.takes_spans and not terms.averaged
        loose: dict[int, Tensor] = {}
        if unsent.any():
            assert self._window is not None
            wide = self._window.dtype
            mean = flat if flat.dtype == wide else self.site.scratch.get("window", wide, self.plan.size)
            torch.div(self._window, terms.mass, out=mean)
            self._packer.zero(mean, np.flatnonzero(~unsent).tolist())
            self._packer.add(mean, grads, terms.fresh / terms.mass)
            if mean is not flat:
                flat.copy_(mean)
        elif terms.mass or terms.averaged:
            loose = self._packer.loose(grads, flat.dtype) if takes_spans and terms.fresh == terms.mass else {}
            self._packer.copy(flat, grads, loose)
            if terms.fresh != terms.mass:
                flat.mul_(terms.fresh / terms.mass)
        return self._packer.spans(flat, loose) if takes_spans else ()

    def _own_buffer(self) -> Tensor:
        """Memory for `total` that does not hold `saved`."""
        for buffer in self._buffers:
            if buffer is not self.saved:
                return buffer
        self._buffers.append(torch.zeros(self.length, dtype=self.dtype, device=self.site.device))
        return self._buffers[-1]

    def _kept_buffer(self, grads: Sequence[Tensor | None]) -> Tensor:
        """The memory behind `.grad`. It is new if the user still holds an earlier gradient in it."""
        if self._templates:
            self._shown = [
                grad if grad is not None and not grad.is_sparse and grad.data_ptr() == address else None
                for grad, address in zip(grads, self._addresses, strict=True)
            ]
            shown = sum(grad is not None and grad.numel() > 0 for grad in self._shown)
            if storage_holders(self._templates[0]) <= self._holders + shown:
                return self._buffers[0]
        self._buffers, self._runs, self._shown = [], Recent(), [None] * len(grads)
        self._packer.forget()
        buffer = self._own_buffer()
        # A storage of their own lets the user's tensors be counted apart from distopt's views.
        outside = with_own_storage(buffer, 0, self.length)
        self._templates = [
            form.view(outside[slot.start : slot.stop])
            for slot, form in zip(self.plan.slots, self.forms, strict=True)
        ]
        self._addresses = [template.data_ptr() for template in self._templates]
        self._holders = storage_holders(self._templates[0])
        return buffer

    def reduce(
        self, grads: Sequence[Tensor | None], unsent: np.ndarray, terms: Terms, transient: bool
    ) -> None:
        self.begin(grads, unsent, terms, transient, 0)()

    def begin(
        self, grads: Sequence[Tensor | None], unsent: np.ndarray, terms: Terms, transient: bool, turn: int
    ) -> Callable[[], None]:
        """The first half of `reduce`; returns the second. Two under way need different turns, 0 and 1."""
        plan, scratch, wire = self.plan, self.site.scratch, _WIRES[turn]
        earlier = self.total if plan.consumed else None
        # Without a scatter, and with nothing to convert, the sum is made where it will stay.
        in_place = not plan.scatter and self.length == plan.size and self.wire == self.dtype
        if not plan.consumed:
            target = out = self._kept_buffer(grads)
        elif transient or earlier is not self.saved:
            out = scratch.get(wire if in_place else "sum", self.dtype, self.length)
            target = out if transient else self._own_buffer()
        else:
            target = out = self._own_buffer()
        flat = out if in_place else scratch.get(wire, self.wire, plan.size)

        spans = self._pack(flat, grads, unsent, terms)
        # The loss scale stays on while the gradient is narrow, which is what it is for.
        late_scale = terms.loss_scale if self.wire == torch.float16 else 1.0
        divisor = terms.weight * terms.loss_scale / late_scale
        factors = terms.factors(divisor)
        what = self.site.during(f"the gradients of {self.label}")
        scatter = plan.scatter and not terms.averaged
        if terms.averaged:
            late_scale *= divisor / len(factors)
        else:
            cuts = (0, plan.size) if terms.alone else plan.cuts
            summed = terms.transport.begin_sum(flat, cuts, factors, out if scatter else None, what, spans)

        def finish() -> None:
            if not terms.averaged:
                summed()
            if not scatter and flat is not out:
                out.copy_(flat[slice(*self.held)] if plan.consumed else flat)
            if late_scale != 1:
                out.div_(late_scale)
            if earlier is not None:
                torch.add(out, earlier, alpha=self.total_weight / terms.weight, out=target)
            self.total, self.total_weight = target, terms.weight

        return finish

    def can_scatter(self, terms: Terms) -> bool:
        """Whether the window's whole gradient is the plain weighted sum of what `scatter` gives."""
        plain = self.wire == self.dtype and self.dtype.itemsize >= 4 and not terms.averaged
        return plain and self.plan.scatter and self.total is None and isinstance(terms.transport, Direct)

    def scatter(
        self, grads: Sequence[Tensor | None], unsent: np.ndarray, terms: Terms
    ) -> Iterator[list[Addends]]:
        """A transient `reduce` that leaves the adding to the caller. `total` only marks that it was made."""
        assert isinstance(terms.transport, Direct)
        flat = self.site.scratch.get(_WIRES[0], self.wire, self.plan.size)
        self.total, self.total_weight = flat[:0], terms.weight
        factors = terms.factors(terms.weight * terms.loss_scale)
        what = self.site.during(f"the gradients of {self.label}")
        with phase("reduce"):
            spans = self._pack(flat, grads, unsent, terms)
        return phased("reduce", terms.transport.scatter(flat, self.plan.cuts, factors, what, spans))

    def _restore(self, slots: np.ndarray) -> None:
        assert self.total is not None
        for piece in self.plan.pieces(*self.held):
            if slots[piece.slot]:
                part = slice(piece.start - self.held[0], piece.stop - self.held[0])
                if self.saved is None:
                    self.total[part] = 0
                else:
                    self.total[part] = self.saved[part] * (self.saved_weight / self.total_weight)

    def result(self, weight: float) -> Tensor | None:
        total = super().result(weight)
        return total if total is None or self.plan.consumed else total[slice(*self.held)]

    def publish(self, used: np.ndarray) -> list[Tensor | None]:
        shown, self._shown = self._shown, []
        return [
            (template.data if grad is None else grad) if wanted else None
            for template, grad, wanted in zip(self._templates, shown, used.tolist(), strict=True)
        ]

    def adopt(self, grads: Sequence[Tensor | None]) -> None:
        if all(grad is None for grad in grads):
            self.total = None
            return
        self.edited = not self._templates or any(
            grad is not None and (grad.is_sparse or grad.data_ptr() != address)
            for grad, address in zip(grads, self._addresses, strict=True)
        )
        if not self.edited:
            self.total = self._buffers[0]
            return
        # A new `.grad` may be another view of this memory, so all of it is read before any is written.
        self.total = torch.zeros(self.length, dtype=self.dtype, device=self.site.device)
        self._packer.copy(self.total, grads)
        self._packer.forget()

    def add_squares(self, squares: Tensor, positions: np.ndarray, used: np.ndarray, alone: bool) -> None:
        if self.total is None:
            return
        key = (self.total.data_ptr(), used.tobytes(), positions.tobytes(), alone)
        if key not in self._runs:
            offset = self.held[0] if self.plan.consumed else 0
            span = (0, self.plan.size) if alone else self.plan.owned(self.site.rank)
            runs = [
                (positions[piece.slot], run)
                for piece in self.plan.pieces(*span)
                if used[piece.slot]
                for run in self.total[piece.start - offset : piece.stop - offset].split(_NORM_RUN)
            ]
            places = to_device([int(position) for position, _ in runs], torch.int64, self.site.device)
            self._runs.put(key, (places, [run for _, run in runs]))
        places, tensors = self._runs[key]
        if tensors:
            norms = norm_each(tensors, torch.promote_types(self.dtype, torch.float32))
            # Unlike `index_add_`, this adds in a fixed order on every device.
            squares.index_put_((places,), norms.to(squares.dtype).square(), accumulate=True)
