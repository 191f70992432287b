"""Answers what the loop asks of a consumed `.grad`: its norm, or a scalar edit."""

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
from distopt.runtime.backward.coordinator import Coordinator
from distopt.runtime.core.header import Call, Op
from distopt.runtime.core.tensors import to_device
from distopt.runtime.grads.operators import Multiply, Norm, Request, Unscale, on_plain
from distopt.runtime.grads.pending_edits import Clamp, PendingEdits, Scale, product
from distopt.runtime.step.stepper import Stepper


class GradRequests:
    """For the user's thread. A gradient may have a reduced part, which is in the buckets, and a part that is
    still this rank's own, as under `no_sync()`. That one is a tensor, and is treated as under DDP."""

    def __init__(self, backward: BackwardPass, coordinator: Coordinator, stepper: Stepper) -> None:
        self._backward, self._coordinator, self._stepper = backward, coordinator, stepper
        self._window = backward.window
        self._context, self._program = backward.context, backward.program
        self._gradients, self._ledger = backward.gradients, backward.gradients.ledger
        self._ledger.server = weakref.ref(self)

    def answer(self, params: list[int], request: Request) -> Sequence[Tensor]:
        self._context.require_working()
        self._backward.recover()
        gradients, ledger = self._gradients, self._ledger
        left = ~(
            gradients.cleared
            | gradients.zeroed & ~(self._window.contents.used | self._program.namesakes)
            | ledger.zeroed
        )
        self._require_answerable(params, request)
        if not gradients.current:  # What is not zero, or has not been added since, was used up by step().
            reduced = [index for index in params if left >> index & 1 and index not in ledger.unreduced]
        else:
            left &= self._window.contents.used | self._window.contents.folded | self._program.namesakes
            reduced = [index for index in params if left >> index & 1]
        own = {index: ledger.unreduced[index] for index in params if index in ledger.unreduced}
        if reduced or own:
            self._require_whole_window()
        if reduced:
            self._require_averaged(reduced, request)
        if not isinstance(request, Norm):
            self._edit(reduced, request)
            for grad in own.values():
                self._on_own(grad, request)
            return ()
        norms = self._norms(reduced, request) | {i: self._on_own(grad, request) for i, grad in own.items()}
        return [self._shaped(norms.get(index), index, request) for index in params]

    # Refusals.

    def _require_answerable(self, params: list[int], request: Request) -> None:
        if self._backward.state is not BackwardState.IDLE:
            raise DistoptError(
                "The averaged gradient is not complete during backward. Use `.grad` after that."
            )
        if isinstance(request, Clamp) or (isinstance(request, Norm) and request.order != 2):
            for index in params:
                spec = self._program.specs[index]
                counts_zeros = spec.sparse and isinstance(request, Norm) and request.order < 0
                if counts_zeros or self._program.params[index].is_complex():
                    raise DistoptError(
                        f"The gradient of {spec.name} is {'sparse' if spec.sparse else 'complex'}, and was "
                        f"consumed by {self._ledger.reason}. Take its L2 norm, or scale it."
                    )

    def _require_whole_window(self) -> None:
        window = self._window
        if not window.closing if self._gradients.current else window.micro_batches:
            raise DistoptError(
                f"`.grad` was consumed by {self._ledger.reason}, and has no value until the last backward of "
                "an accumulation window. Use the strategy's `clip`, `precision.loss_scale` and `monitor`, or "
                "drop `accumulate` and call step() once per update."
            )

    def _require_averaged(self, reduced: list[int], request: Request) -> None:
        window = self._window
        what = f"`.grad` was consumed by {self._ledger.reason}"
        if not self._gradients.current and not isinstance(request, Norm):
            raise DistoptError(f"{what}, and step() has used it up. Edit it between backward and step().")
        if window.fixed is not None and not isinstance(request, Norm):
            raise DistoptError(
                f"An edit of `.grad`, as by clipping or GradScaler, comes too late: {TOO_LATE}. "
                f"For that, {INSTEAD}."
            )
        unreduced, unsent = self._ledger.unreduced, window.contents.unsent
        if unsent or (unreduced and not isinstance(request, Multiply)):
            for index in reduced:
                if unsent >> index & 1 or (index in unreduced and not isinstance(request, Multiply)):
                    raise DistoptError(
                        f"{what}, and a part of the gradient of {self._ledger.names[index]} is not "
                        "averaged yet. Run the last backward outside no_sync(), and add other terms to the "
                        "loss."
                    )

    # This rank's own part.

    def _on_own(self, grad: Tensor, request: Request) -> Tensor:
        """Unlike the reduced part, it has the strategy's loss scale."""
        scale = self._context.chain.loss_scale() or 1.0
        values = grad.coalesce().values() if grad.is_sparse and isinstance(request, Norm) else grad
        if isinstance(request, Norm):
            norm = on_plain(values, request._replace(keepdim=False))
            return norm / scale if request.order else norm
        if isinstance(request, Clamp):
            request = Clamp(request.low * scale, request.high * scale)
        if grad.is_sparse:
            values = grad.copy_(grad.coalesce()).values()
        return on_plain(values, request)

    # The reduced part.

    def _edit(self, reduced: list[int], request: Multiply | Clamp | Unscale) -> None:
        if not reduced:
            return
        edits = self._window.edits
        if isinstance(request, Unscale):
            self._unscale(reduced, request)
        elif isinstance(request, Multiply):
            edits.record(reduced, Scale(edits.operand(*request)))
        else:
            edits.record(reduced, request)

    def _unscale(self, reduced: list[int], request: Unscale) -> None:
        """The host reads the verdict, as GradScaler is about to."""
        edits = self._window.edits
        finite = self._all_finite(reduced, 2)
        edits.record(reduced, Scale(edits.operand(request.factor, divides=False)))
        if finite:
            return
        # The scaled elements may be finite although their squares are not.
        if self._all_finite(reduced, math.inf):
            self._window.apply_edits()
        else:
            request.found_inf.fill_(1)

    def _all_finite(self, reduced: list[int], order: float) -> bool:
        """Any rank's unshared parameters count too, so that all ranks skip the same steps."""
        norms = [values for _, values in self._measured(reduced, order)]
        unshared = self._table(reduced, order)[0][self._program.common_rows - 1, None]
        return bool(torch.cat([*norms, unshared]).isfinite().all())

    def _norms(self, reduced: list[int], request: Norm) -> dict[int, Tensor]:
        norms: dict[int, Tensor] = {}
        for params, values in self._measured(reduced, request.order) if reduced else ():
            norms.update(zip(params, values.to(self._dtype(params[0], request)).unbind(), strict=True))
        return norms

    def _measured(self, reduced: list[int], order: float) -> list[tuple[list[int], Tensor]]:
        """The parameters of each dtype that have the same factor, and their norms."""
        table, edits = self._table(reduced, order)
        alike: dict[Any, list[int]] = defaultdict(list)
        for index in reduced:
            alike[edits.steps.get(index, ()), self._program.specs[index].dtype].append(index)
        groups = []
        for (steps, _), params in alike.items():
            rows = [self._program.norm_rows[index] for index in params]
            values = (
                table[rows[0], None] if len(rows) == 1 else table[to_device(rows, torch.int64, table.device)]
            )
            values = values.sqrt() if order == 2 else values.clone()
            if steps:
                factor: Any = product(steps)
                values *= abs(factor) if order else factor != 0
            groups.append((params, values))
        return groups

    def _table(self, reduced: list[int], order: float) -> tuple[Tensor, PendingEdits]:
        """All norms without the edits, and those edits, which only scale."""
        window, stepper = self._window, self._stepper
        if not self._gradients.current:
            last = stepper.used_up
            if last is None or last.window != window.count - 1 or order != 2 or last.edits.clamps(reduced):
                raise DistoptError(
                    f"`.grad` was consumed by {self._ledger.reason}, and step() has used it up. Take its "
                    "norm before step(), or turn on `monitor` and read optimizer.last_step.grad_norms."
                )
            return last.squares, last.edits
        if window.edits.clamps(reduced) or stepper.norms.known(order) is None:
            self._take(order)
        table = stepper.norms.known(order)
        assert table is not None
        window.findings.read = True
        return table, window.edits

    def _take(self, order: float) -> None:
        window = self._window
        if window.fixed is not None:
            raise DistoptError(
                f"This norm of `.grad` comes too late: {TOO_LATE}. For the L2 norm, turn on "
                f"`monitor`. For another, or to clip, {INSTEAD}."
            )
        if window.progress.keeps_local:
            self._stepper.take_norms(order, window.weight)
            return
        self._backward.synchronize()
        self._gradients.inspect()
        self._coordinator.meet(Call(Op.NORM, order=order))

    def _dtype(self, index: int, request: Norm) -> torch.dtype:
        return (request.dtype or self._program.params[index].dtype).to_real()

    def _shaped(self, norm: Tensor | None, index: int, request: Norm) -> Tensor:
        """A parameter without a norm has a gradient of zero."""
        if norm is None:
            norm = torch.zeros((), dtype=self._dtype(index, request), device=self._context.device)
        return norm.reshape([1] * len(self._program.specs[index].shape)) if request.keepdim else norm
