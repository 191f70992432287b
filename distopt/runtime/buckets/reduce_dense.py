"""The reduction of a bucket of dense gradients."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt._compat.autograd import storage_holders
from distopt.plan import BucketPlan, Wire, portions_of
from distopt.runtime.buckets.norms import SquaredNorms
from distopt.runtime.buckets.pack import Packer, PortionPacker
from distopt.runtime.buckets.reducer import Reducer, ReduceScale, Unsummed, Use
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.params import ParamAdapter
from distopt.runtime.core.profiling import phased
from distopt.runtime.core.tensors import to_device, with_own_storage
from distopt.transport import Prepared, Spans, Sums, Transport, complete

# On a CPU, ATen adds a norm's squares one after another, in the tensor's own precision. So a long tensor is
# measured in runs. An accelerator adds them in a tree.
_NORM_RUN = 1 << 16


def _wired(wire: Wire, like: Sequence[Any], packer: Packer, transport: Transport) -> Sums:
    return wire.around(transport, packer.ranges, packer.cuts[-1], like)


class DenseReducer(Reducer):
    """A kept gradient is summed in the memory behind `.grad`. A consumed one keeps only the held range."""

    def __init__(
        self, plan: BucketPlan, adapters: Sequence[ParamAdapter], context: RankContext, label: str
    ) -> None:
        super().__init__(plan, adapters, context, label)
        self.length = self.held[1] - self.held[0] if plan.consumed else plan.size
        self._fusable = plan.scatter and self.wire == self.dtype and self.dtype.itemsize >= 4
        self._packer, self._runs = Packer(plan, adapters), Prepared()
        self._ranges, portions = self._packer.ranges, portions_of(plan)
        self._portions: Sequence[Packer] = [self._packer]
        if len(portions) > 1:
            self._portions = [PortionPacker(plan, adapters, portion) for portion in portions]
        like = (context.device, self.wire, self.dtype)
        self._wired = cache(partial(_wired, plan.gradients, like))
        self._buffers: list[Tensor] = []
        self._local_sum: Tensor | None = None
        self._replaced: Tensor | None = None
        """Takes the kept gradients in a loop that assigns new tensors to `.grad`."""
        self._shown: list[Tensor | None] | None = None
        self._templates: list[Tensor] = []
        self._addresses: list[int] = []
        self._holders = 0
        self._sum = "sum" if plan.portions == 1 else "large sum"
        """The scratch in which a consumed gradient is summed, if not in memory of its own."""
        if not plan.frozen:
            context.scratch.reserve("wire", self.wire, portions[0].cuts[-1] * plan.staged)
            context.scratch.reserve(self._sum, self.dtype, self.length * plan.consumed)

    def fold(self, grads: Sequence[Tensor | None], weight: float) -> None:
        if self._local_sum is None:
            self._local_sum = torch.zeros(self.plan.size, dtype=self.sum_dtype, device=self.context.device)
        elif not self.folded:
            self._local_sum.zero_()
        self.folded = True
        self._packer.add(self._local_sum, grads, weight)

    def _pack(
        self, packer: Packer, flat: Tensor, grads: Sequence[Tensor | None], unsent: Bits, scale: ReduceScale
    ) -> Spans:
        """Put this rank's mean into `flat`, apart from tensors that the transport can read where they are."""
        loose: dict[int, Tensor] = {}
        weight, recent = scale.local_weight, scale.micro_batch_weight
        if unsent:
            assert self._local_sum is not None
            wide = self.sum_dtype
            mean = flat if flat.dtype == wide else self.context.scratch.get("mean", wide, len(flat))
            packer.divide(mean, self._local_sum, weight)
            packer.zero(mean, self.all_slots & ~unsent)
            packer.add(mean, grads, recent / weight)
            if mean is not flat:
                flat.copy_(mean)
        elif weight or scale.by_comm_hook:
            if self._sums(packer, scale).takes_spans and not scale.by_comm_hook and recent == weight:
                loose = packer.loose(grads, flat.dtype)
            packer.copy(flat, grads, loose)
            if recent != weight:
                flat.mul_(recent / weight)
        if scale.solo and self.plan.spread:  # Padding is updated too, and must stay alike in all copies.
            packer.zero_padding(flat)
        if packer is self._portions[-1] and not loose:
            self.context.worker.note_read()
        return packer.spans(flat, loose, scale.transport)

    def _sums(self, packer: Packer, scale: ReduceScale) -> Sums:
        return scale.transport if scale.exact or scale.solo else self._wired(packer, scale.transport)

    def _own_buffer(self) -> Tensor:
        """Memory for `total` that does not hold `saved`."""
        for buffer in self._buffers:
            if buffer is not self.saved:
                return buffer
        self._buffers.append(torch.zeros(self.length, dtype=self.dtype, device=self.context.device))
        return self._buffers[-1]

    def _kept_buffer(self, grads: Sequence[Tensor | None]) -> Tensor:
        """The memory behind `.grad`. It is new if the user still holds an earlier gradient in it."""
        self._shown = None
        if self._templates:
            holders = storage_holders(self._templates[0]) - self._holders
            if holders:  # Gradients that backward has added to in place do not count.
                self._shown = [
                    grad if grad is not None and not grad.is_sparse and grad.data_ptr() == address else None
                    for grad, address in zip(grads, self._addresses, strict=True)
                ]
                holders -= sum(grad is not None and grad.numel() > 0 for grad in self._shown)
            if holders <= 0:
                return self._buffers[0]
        self._buffers, self._runs, self._shown = [], Prepared(), None
        self._packer.forget()
        buffer = self._own_buffer()
        # A storage of their own lets the user's tensors be counted apart from distopt's views.
        outside = with_own_storage(buffer)
        pairs = zip(self._ranges, self.adapters, strict=True)
        self._templates = [adapter.view(outside[start:stop]) for (start, stop), adapter in pairs]
        self._addresses = [template.data_ptr() for template in self._templates]
        self._holders = storage_holders(self._templates[0])
        return buffer

    def rooms(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        """Where the kept gradients will lie after the reduction. They may be moved there earlier."""
        self._kept_buffer(grads)
        return self._templates

    def rehearse(self, what: str) -> None:
        means, owner = [1 / self.holders.size] * self.holders.size, self._owner
        for packer in {tuple(packer.cuts): packer for packer in self._portions}.values():
            cuts = packer.cuts
            flat = torch.zeros(cuts[-1], dtype=self.wire, device=self.context.device)
            out = flat[cuts[owner] : cuts[owner + 1]] if self.plan.scatter else None
            complete(
                self._wired(packer, self.holders.transport).summing(Spans.of(flat), cuts, means, out, what)
            )

    @property
    def _owner(self) -> int:
        return self.holders.rank % (len(self.plan.cuts) - 1)

    def reducing(
        self, grads: Sequence[Tensor | None], unsent: Bits, scale: ReduceScale, use: Use, lane: int
    ) -> Iterator[None]:
        what = f"the gradients of {self.label} in step {scale.step}"
        transient = self.plan.consumed and use is not Use.WAITS
        if self.plan.portions > 1:
            return self._without_pause(grads, unsent, scale, transient, lane, what)
        plain_sum = self._fusable and self.total is None and not scale.by_comm_hook
        if use is Use.UNSUMMED and plain_sum and self._sums(self._packer, scale).scatters:
            return self._scattering(grads, unsent, scale, lane, what)
        return self._summing(grads, unsent, scale, transient, lane, what)

    def _without_pause(self, grads: Sequence[Tensor | None], *arguments: Any) -> Iterator[None]:
        """For an oversized tensor. That way, all such buckets can share one buffer for their sums."""
        if len(self._portions) > 1 and grads[0] is not None:
            grads = [self.adapters[0].flat(grads[0].to_dense())]
        complete(self._summing(grads, *arguments))
        yield from ()

    def _scattering(
        self, grads: Sequence[Tensor | None], unsent: Bits, scale: ReduceScale, lane: int, what: str
    ) -> Iterator[None]:
        self.total = flat = self.context.scratch.get("wire", self.wire, self.plan.size, lane)
        data = self._pack(self._packer, flat, grads, unsent, scale)
        chunks = scale.transport.scatter(data, self.plan.cuts, scale.unscaling_factors, what)
        self.total_weight, self.measured = scale.window_weight, []
        self.unsummed = Unsummed(phased("reduce", chunks), self.measured)
        yield  # A rank that sums in a pass of its own pauses here too, in `Direct.summing`.

    def _summing(
        self,
        grads: Sequence[Tensor | None],
        unsent: Bits,
        scale: ReduceScale,
        transient: bool,
        lane: int,
        what: str,
    ) -> Iterator[None]:
        plan, scratch = self.plan, self.context.scratch
        earlier = self.total if plan.consumed else None
        if not plan.consumed:
            target = out = self._kept_buffer(grads)
        elif transient or earlier is not self.saved:
            out = scratch.get(self._sum, self.dtype, self.length, lane if plan.portions == 1 else 0)
            target = out if transient else self._own_buffer()
        else:
            target = out = self._own_buffer()
        scatters = plan.scatter and not scale.by_comm_hook
        if scale.by_comm_hook:
            self.measured, divisor = None, scale.window_weight * scale.loss_scale / len(scale.rank_weights)
        else:
            # The loss scale stays on while the gradient is narrow, which is what it is for.
            narrow = self.wire == torch.float16
            factors, divisor = (scale.factors, scale.loss_scale) if narrow else (scale.unscaling_factors, 1.0)
            # If this sum is the whole gradient, its pass takes the norm too.
            wanted = (
                (scatters or (plan.spread and scale.solo)) and not transient
            ) or self.context.chain.observers
            whole = earlier is None and divisor == 1 and (scatters or self.wire == self.dtype)
            measured = self._ranges if wanted and whole and len(self._portions) == 1 else ()
        for packer in self._portions:
            flat = scratch.get("wire", self.wire, packer.cuts[-1], lane) if plan.staged else out
            data, owner = self._pack(packer, flat, grads, unsent, scale), self._owner
            if not scale.by_comm_hook:
                cuts = (0, len(flat)) if scale.solo and self.holders.size > 1 else packer.cuts
                part = packer.own_part(out, owner) if scatters else None
                sums = self._sums(packer, scale)
                self.measured = yield from sums.summing(data, cuts, factors, part, what, measured)
            if scatters or flat is out:
                continue
            if self.length == plan.size:
                packer.unpack(flat, out)
            else:
                packer.own_part(out, owner).copy_(flat[packer.cuts[owner] : packer.cuts[owner + 1]])
        if divisor != 1:
            out.div_(divisor)
        if earlier is not None:
            torch.add(out, earlier, alpha=self.total_weight / scale.window_weight, out=target)
        self.total, self.total_weight = target, scale.window_weight

    def _restore(self, slots: Bits) -> None:
        assert self.total is not None
        for piece in self.plan.pieces(*self.held):
            if slots >> piece.slot & 1:
                part = slice(piece.start - self.held[0], piece.stop - self.held[0])
                if self.saved is None:
                    self.total[part] = 0
                else:
                    self.total[part] = self.saved[part] * (self.saved_weight / self.total_weight)

    def result(self, weight: float) -> Tensor | None:
        total = super().result(weight)
        whole = self.plan.consumed or not self.plan.sharded
        return total if total is None or whole else total[slice(*self.held)]

    def publish(self, used: Bits) -> list[Tensor | None]:
        shown, self._shown = self._shown, None
        if shown is None and used == self.all_slots:
            return [template.data for template in self._templates]
        rows = zip(
            self._templates, shown or repeat(None), bits.flags(used, len(self._templates)), strict=False
        )
        return [
            (template.data if grad is None else grad) if wanted else None for template, grad, wanted in rows
        ]

    def adopt(self, grads: Sequence[Tensor | None]) -> None:
        self.measured = None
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
        if self._replaced is None:
            self._replaced = torch.zeros(self.length, dtype=self.dtype, device=self.context.device)
        self.total = self._replaced
        self._packer.copy(self.total, grads)

    def add_squares(self, squares: SquaredNorms, positions: np.ndarray, used: Bits, solo: bool) -> None:
        if self.total is None:
            return
        if self.measured is not None:  # A slot that no rank used is all zeros.
            squares.add_known(positions, self.measured)
            return
        variant = (self.total.data_ptr(), used, positions.tobytes(), solo)
        squares.add_ranges(*self._runs.get(None, variant, self._cut_runs, positions, used, solo))

    def _cut_runs(self, positions: np.ndarray, used: Bits, solo: bool) -> tuple[Tensor, list[Tensor]]:
        runs = self.owned_parts(used, solo)
        rows = to_device([int(positions[slot]) for slot, _ in runs], torch.int64, self.context.device)
        return rows, [run for _, run in runs]

    def owned_parts(self, used: Bits, solo: bool) -> list[tuple[int, Tensor]]:
        if (total := self.total) is None:
            return []
        span = (0, self.plan.size) if solo else self.plan.owned(self.holders.rank)
        return [
            (slot, run)
            for slot, part in self._parts(total, used, span)
            for run in part.split(_NORM_RUN if total.is_cpu else len(total))
        ]

    def _parts(self, total: Tensor, slots: Bits, span: tuple[int, int]) -> list[tuple[int, Tensor]]:
        offset = self.held[0] if self.plan.consumed else 0
        pieces = (piece for piece in self.plan.pieces(*span) if slots >> piece.slot & 1)
        return [(piece.slot, total[piece.start - offset : piece.stop - offset]) for piece in pieces]

    def _values(self, total: Tensor, slots: Bits) -> list[Tensor]:
        if slots == self.all_slots:
            return [total]
        span = self.held if self.plan.consumed else (0, self.plan.size)
        return [part for _, part in self._parts(total, slots, span)]

    def release(self) -> None:
        super().release()
        self._buffers, self._runs, self._templates, self._addresses = [], Prepared(), [], []
        self._packer.forget()

    def release_all(self) -> None:
        self._local_sum, self._replaced, self._runs = None, None, Prepared()
        for packer in (self._packer, *self._portions):
            packer.forget()
