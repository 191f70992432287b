"""Answers what the loop asks of a consumed `.grad`: its norm, a scalar edit, or its elements."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.errors import DistoptError
from distopt.plan import INSTEAD, TOO_LATE
from distopt.runtime.backward.backward_pass import BackwardPass, BackwardState
from distopt.runtime.buckets import parts
from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.core.fetch import Kind
from distopt.runtime.core.tensors import to_device, widest_float
from distopt.runtime.grads.agreement import NOT_CLEARED
from distopt.runtime.grads.operators import Multiply, Norm, Request, Unscale, on_plain
from distopt.runtime.grads.pending_edits import Clamp, PendingEdits, Replace, Scale, only_scale, product
from distopt.runtime.grads.snapshot import Reduced, Snapshot, norms_from_owners
from distopt.runtime.grads.wholes import Wholes
from distopt.runtime.step.stepper import Stepper

_DURING_BACKWARD = "The averaged gradient is not complete during backward. Use `.grad` after that."


class GradRequests:
    """For the user's thread. A gradient may have a reduced part, which is in the buckets, and a part that is
    still this rank's own, as under `no_sync()`. That one is a tensor, and is treated as under DDP."""

    def __init__(self, backward: BackwardPass, stepper: Stepper, wholes: Wholes) -> None:
        self._backward, self._stepper, self._wholes, self._window = backward, stepper, wholes, backward.window
        self._context, self._program = backward.context, backward.program
        self._gradients, self._ledger = backward.gradients, backward.gradients.ledger
        self._ledger.server = weakref.ref(self)
        self._consumed = f"`.grad` was consumed by {self._ledger.reason}"

    # Where a gradient is.

    def _reduced(self, params: Sequence[int]) -> list[int]:
        """Those that have a reduced part."""
        gradients, contents, namesakes = self._gradients, self._window.contents, self._program.namesakes
        left = ~(gradients.cleared | gradients.zeroed & ~(contents.used | namesakes) | self._ledger.zeroed)
        if gradients.current:
            left &= contents.used | contents.folded | namesakes
        elif not self._window.micro_batches:
            left &= gradients.leftover | namesakes
        return [index for index in params if left >> index & 1]

    @property
    def _edits(self) -> PendingEdits:
        return self._window.edits if self._gradients.current else self._stepper.used_up.edits

    def _refusal(self, params: Sequence[int], reduced: Sequence[int]) -> str | None:
        """Why these gradients have no value now."""
        window, gradients = self._window, self._gradients
        if self._backward.state is not BackwardState.IDLE:
            return _DURING_BACKWARD
        stale = gradients.leftover & ~self._ledger.zeroed if gradients.current else 0
        for index in params if stale else ():
            if stale >> index & 1:
                return f"The gradient of {self._ledger.names[index]} {NOT_CLEARED}"
        if not reduced and self._ledger.unreduced.keys().isdisjoint(params):
            return None
        if not window.closing if gradients.current else window.micro_batches:
            return (
                f"{self._consumed}, and has no value until the last backward of an accumulation window. Use "
                "the strategy's `clip`, `precision.loss_scale` and `monitor`, or drop `accumulate` and call "
                "step() once per update."
            )
        for index in reduced if window.contents.unsent else ():
            if window.contents.unsent >> index & 1:
                return self._not_averaged(index)
        return None

    def _not_averaged(self, index: int) -> str:
        return (
            f"{self._consumed}, and a part of the gradient of {self._ledger.names[index]} is not averaged "
            "yet. Run the last backward outside no_sync(), and add other terms to the loss."
        )

    def _require_values(self, params: Sequence[int]) -> list[int]:
        self._context.require_working()
        self._backward.recover()
        if refusal := self._refusal(params, reduced := self._reduced(params)):
            raise DistoptError(refusal)
        return reduced

    def _require_in_time(self) -> None:
        if self._context.schedule.fixed_in_backward:
            raise DistoptError(
                f"An edit of `.grad`, as by clipping or GradScaler, comes too late: {TOO_LATE}. "
                f"For that, {INSTEAD}."
            )

    # The elements.

    def snapshot(self, index: int) -> Snapshot:
        window, like, reduced = self._window, self._gradients.like(index), self._reduced([index])
        own, spec = self._ledger.unreduced.get(index), self._program.specs[index]
        refusal = self._refusal([index], reduced)
        if reduced and self._context.schedule.fixed_in_backward:
            refusal = refusal or (
                f"The elements of `.grad` are gone, since {TOO_LATE}. For its L2 norm, turn on `monitor`. "
                f"For anything else, {INSTEAD}."
            )
        reweighted = self._gradients.current and reduced and window.findings.weights[1] != window.weight
        if own is not None and (spec.dtensor or reweighted):
            refusal = refusal or self._not_averaged(index)
        if refusal is not None:
            return Snapshot(like, refusal=refusal)
        if own is not None:
            own = own / (self._context.chain.loss_scale() or 1.0)
        used = window.contents.used if self._gradients.current else self._gradients.leftover
        if not (reduced and used >> index & 1):
            return Snapshot(like, own=own)
        shelf, bucket = self._context.shelf, self._bucket(index)
        version = shelf.version(Kind.GRADIENT)
        place = Reduced(shelf.reader, version, (spec.name, None), parts.asked(bucket), bucket.position)
        return Snapshot(like, place, self._edits.steps.get(index, ()), own)

    def _bucket(self, index: int) -> OptimizedBucket:
        return self._program.buckets[self._program.bucket_of[index]]  # type: ignore[return-value]

    def fetch(self, index: int, device: torch.device, own: bool) -> Tensor:
        self._context.require_working()
        self._backward.recover()
        snapshot = self.snapshot(index)
        raw = None if snapshot.reduced is None else self._wholes.at_hand(self._bucket(index), index, own)
        return snapshot.whole(device, own, raw)

    def require_editable(self, index: int) -> None:
        if self._require_values([index]):
            self._require_in_time()
            if index in self._ledger.unreduced and (
                self._window.micro_batches or self._program.specs[index].spread
            ):
                raise DistoptError(self._not_averaged(index))

    def take_back(self, index: int, whole: Tensor) -> None:
        gradients, whole = self._gradients, whole.to(self._context.device)
        averaged = gradients.current and self._window.contents.used >> index & 1 and self._reduced([index])
        if averaged and index not in self._ledger.unreduced:
            self._window.edits.steps[index] = (Replace.of(whole),)
        else:
            scale = self._context.chain.loss_scale()
            gradients.make_own(index, whole * scale if scale else whole, bool(self._reduced([index])))

    # Norms and scalar edits.

    def answer(self, params: list[int], request: Request) -> Sequence[Tensor | None]:
        reduced, unreduced = self._require_values(params), self._ledger.unreduced
        own = {index: unreduced[index] for index in params if index in unreduced}
        if isinstance(request, Norm):
            norms: dict[int, Tensor | None] = {
                index: self._on_own(grad, request) for index, grad in own.items()
            }
            norms |= self._norms([index for index in reduced if index not in own], request)
            norms |= dict.fromkeys(own.keys() & reduced)
            return [norms[index] if index in norms else self._zero(index, request) for index in params]
        if reduced:
            self._require_in_time()
            if own and not isinstance(request, Multiply):  # It would not be the same for the sum of the two.
                for index in own.keys() & reduced:
                    self._gradients.edit_whole(index, request)
                    reduced.remove(index)
                    del own[index]
            self._edit(reduced, request)
        for grad in own.values():
            self._on_own(grad, request)
        return ()

    def _on_own(self, grad: Tensor, request: Request) -> Tensor:
        """Unlike the reduced part, it has the strategy's loss scale."""
        scale = self._context.chain.loss_scale() or 1.0
        values = grad.coalesce().values() if grad.is_sparse and isinstance(request, Norm) else grad
        if isinstance(request, Norm):
            norm = on_plain(values, request)
            return norm / scale if request.order else norm
        if isinstance(request, Clamp):
            request = Clamp(request.low * scale, request.high * scale)
        if grad.is_sparse:
            values = grad.copy_(grad.coalesce()).values()
        return on_plain(values, request)

    def _edit(self, reduced: list[int], request: Multiply | Clamp | Unscale) -> None:
        if not reduced:
            return
        edits = self._edits
        if isinstance(request, Unscale):
            self._unscale(reduced, request)
        elif isinstance(request, Multiply):
            edits.record(reduced, Scale(edits.operand(*request)))
        else:
            edits.record(reduced, request)

    def _unscale(self, reduced: list[int], request: Unscale) -> None:
        """The host reads the verdict, as GradScaler is about to."""
        edits, squares = self._edits, self._squares()
        # Any rank's unshared parameters count too, so that all ranks skip the same steps.
        unshared = [] if squares is None else [squares[self._program.common_rows - 1, None]]
        finite = _all_finite([*unshared, *(values for _, values in self._measured(reduced, 2))])
        # The scaled elements may be finite although their squares are not.
        fits = finite or _all_finite(
            [*unshared, *(values for _, values in self._measured(reduced, math.inf))]
        )
        edits.record(reduced, Scale(edits.operand(request.factor, divides=False)))
        if not fits:
            request.found_inf.fill_(1)
        elif not finite:  # No norm is worked out past a clamp.
            edits.record(reduced, Clamp(-math.inf, math.inf))

    def _norms(self, reduced: list[int], request: Norm) -> dict[int, Tensor | None]:
        if request.order < 0:  # A sparse part leaves out the zeros.
            whole = [index for index in reduced if self._program.specs[index].sparse]
            reduced = [index for index in reduced if index not in whole]
        else:
            whole = []
        norms: dict[int, Tensor | None] = dict.fromkeys(whole)
        for params, values in self._measured(reduced, request.order):
            norms.update(zip(params, values.to(self._dtype(params[0], request)).unbind(), strict=True))
        return norms

    def _squares(self) -> Tensor | None:
        """All squared L2 norms without the edits, as the end of backward has left them on every rank."""
        return self._stepper.norms.known() if self._gradients.current else self._stepper.used_up.squares

    def _measured(self, reduced: list[int], order: float) -> list[tuple[list[int], Tensor]]:
        """The parameters of each dtype that have the same edits, and their norms."""
        squares, steps_of = self._squares() if order == 2 else None, self._edits.steps
        alike: dict[Any, list[int]] = defaultdict(list)
        for index in reduced:
            alike[steps_of.get(index, ()), self._program.specs[index].dtype].append(index)
        groups, others = [], []
        for (steps, _), params in alike.items():
            if squares is None or not only_scale(steps):
                others += params
                continue
            rows = [self._program.norm_rows[index] for index in params]
            chosen = (
                squares[rows[0], None]
                if len(rows) == 1
                else squares[to_device(rows, torch.int64, squares.device)]
            )
            factor: Any = product(steps)
            groups.append((params, chosen.sqrt() * abs(factor) if steps else chosen.sqrt()))
        return groups + self._measured_anew(others, order) if others else groups

    def _measured_anew(self, params: list[int], order: float) -> list[tuple[list[int], Tensor]]:
        snapshots, device = {index: self.snapshot(index) for index in params}, self._context.device
        away = {
            index: one
            for index, one in snapshots.items()
            if one.reduced is not None and Replace not in map(type, one.steps)
        }
        norms = dict(zip(away, norms_from_owners(list(away.values()), order), strict=True))
        for index in snapshots.keys() - away.keys():
            norms[index] = torch.linalg.vector_norm(snapshots[index].whole(device, own=False), order).item()
        alike: dict[str, list[int]] = defaultdict(list)
        for index in params:
            alike[self._program.specs[index].dtype].append(index)
        wide = widest_float(device)
        return [(own, to_device([norms[index] for index in own], wide, device)) for own in alike.values()]

    def _dtype(self, index: int, request: Norm) -> torch.dtype:
        return (request.dtype or self._program.params[index].dtype).to_real()

    def _zero(self, index: int, request: Norm) -> Tensor:
        return torch.zeros((), dtype=self._dtype(index, request), device=self._context.device)


def _all_finite(norms: list[Tensor]) -> bool:
    return bool(torch.cat(norms).isfinite().all())
