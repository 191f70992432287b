"""The stages' verdict on a reduced gradient: its edits, and whether to skip it. All stays on the device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distopt._compat.grad_ops import scale_of_stepping_scaler
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.hyperparams import Hyperparams, UpdateArgs
from distopt.runtime.core.progress import REPORTED
from distopt.runtime.core.tensors import to_device, widest_float
from distopt.runtime.grads.pending_edits import Clamp, Operand, Scale, Steps, product
from distopt.runtime.step.grad_norms import GradNorms

_EPSILON = 1e-6


class GradStats:
    """The `Gradient` of meta/stage.py, for one update. For the model's threads.

    `weight` is that of all ranks' windows. It is None as backward begins, when no norm can be taken.
    """

    def __init__(self, norms: GradNorms, weight: float | None) -> None:
        self._norms, self._weight, self._window = norms, weight, norms.window
        self._edits: Steps = ()
        """The stages', which come after the loop's."""
        self._squares: Tensor | None = None
        """With the loop's edits, and without those."""
        self._observed: Tensor | None = None
        self._lists_norms = False
        self._figures: dict[str, Tensor] = {}

    def _factors(self) -> list[tuple[Bits, Operand]]:
        """The loop's, for all parameters that the update moves."""
        window = self._window
        if not window.edits.only_scale():
            window.apply_edits()
        if not window.edits:
            return []
        rest = window.in_norm
        factors = [(params, product(steps)) for steps, params in window.edits.groups(rest).items()]
        for params, _ in factors:
            rest &= ~params
        return [*factors, (rest, 1.0)] if factors and rest else factors

    def _clamps(self) -> bool:
        return Clamp in map(type, self._edits)

    def _take_squares(self) -> Tensor:
        window, program = self._window, self._window.program
        if self._clamps():  # No norm can be worked out past one.
            for edit in self._edits:
                window.edits.record(bits.members(program.in_optimizer), edit)
            self._edits, self._squares = (), None
        if self._squares is not None:
            return self._squares
        assert self._weight is not None, "A stage that takes a norm has to say that it needs_whole_gradient."
        factors = self._factors()
        squares = self._norms.take(self._weight)
        if len(factors) == 1:  # The handshake has seen to it that unshared parameters have none.
            squares = squares.clone()
            squares[: program.common_rows - 1].mul_(factors[0][1] ** 2)
        elif factors:
            for params, factor in factors:
                rows = to_device(list(bits.pick(program.norm_rows, params)), torch.int64, squares.device)
                squares = squares.index_put((rows,), squares[rows] * factor**2)
        if window.findings.unclipped is None:
            window.findings.unclipped = squares
        self._squares = squares
        return squares

    def measure(self) -> Tensor:
        norm = self._norms.total(self._take_squares())
        return norm * product(self._edits) if self._edits else norm

    def _observe(self) -> Tensor:
        if self._observed is None:
            findings = self._window.findings
            self._observed = self._take_squares() if findings.observed is None else findings.observed
            if findings.by_backward and (scale := scale_of_stepping_scaler()) is not None:
                self._observed = self._observed / scale.to(self._observed).square()
        return self._observed

    def observed_norm(self) -> Tensor:
        norm = self._norms.total(self._observe())
        if not self._window.progress.keeps_local:
            return norm
        mean = norm.square().reshape(1) / self._window.context.size
        self._norms.add_up(mean, "the gradient norm")
        return mean[0].sqrt()

    def report_each_norm(self) -> None:
        self._lists_norms = True
        if self._weight is not None:  # Before a later stage edits.
            self._observe()

    def report(self, name: str, value: Tensor) -> None:
        self._figures[REPORTED + name] = value

    def clamp(self, max_value: float) -> None:
        self._edits += (Clamp(-max_value, max_value),)

    def clip(self, max_norm: float) -> None:
        """If distopt has clipped this gradient before, the tighter of the two limits holds."""
        norm, earlier = self.measure(), self._window.findings.coefficient
        epsilon = _EPSILON if earlier is None else _EPSILON * earlier
        self._edits += (Scale(self.coefficient(norm, max_norm, epsilon)),)

    def coefficient(self, norm: Tensor, max_norm: float, epsilon: Operand = _EPSILON) -> Tensor:
        """The factor of a clip, as in `torch.nn.utils.clip_grad_norm_`. It counts for the report."""
        findings, own = self._window.findings, torch.div(max_norm, norm + epsilon).clamp(max=1.0)
        findings.coefficient = own if findings.coefficient is None else findings.coefficient * own
        return own

    def skip_if(self, condition: Tensor) -> None:
        earlier = self._figures.get("skipped")
        self._figures["skipped"] = condition if earlier is None else earlier | condition

    def skip_if_nonfinite(self) -> None:
        if "offender" in self._figures:
            return
        window, common = self._window, self._window.program.common_rows
        squares = self._take_squares()
        bad = (~squares[:common].isfinite()).float()
        if window.progress.keeps_local:
            self._norms.add_up(bad, "the check for non-finite gradients")
            bad.clamp_(max=1)
        if (first := window.findings.unclipped) is not None and first is not squares:
            bad *= 1 + ~first[:common].isfinite()  # A clip spreads a NaN to all, so name where it began.
        if window.context.pipe is not None:  # The last row has no parameters there. It names the others.
            bad[-1] = self._norms.of_all_stages(bad.sum()).clamp(max=0.5)
        self.skip_if(found := bad.any())
        self._figures["offender"] = torch.where(found, bad.argmax(), -1)

    # The result.

    def arguments(self, hyper: Hyperparams, options: Mapping[str, Any]) -> UpdateArgs:
        step, skip = self._window.progress.step, self._figures.get("skipped")
        skip = None if skip is None else skip.float()
        if self._clamps():
            self._window.apply_edits()
            return UpdateArgs(hyper, step, None, skip, options, edits=self._edits)
        factors = [(params, self._whole(factor)) for params, factor in self._factors()]
        if len(factors) > 1:
            return UpdateArgs(hyper, step, None, skip, options, factors)
        coefficient = factors[0][1] if factors else product(self._edits) if self._edits else None
        return UpdateArgs(hyper, step, coefficient, skip, options)  # type: ignore[arg-type]

    def _whole(self, factor: Operand) -> Tensor:
        """The loop's factor, times the stages'."""
        if self._edits:
            factor = product(self._edits) * factor
        device = self._window.context.device
        if isinstance(factor, Tensor):
            return factor
        return torch.full((), factor, dtype=widest_float(device), device=device)

    def figures(self) -> dict[str, Tensor | None]:
        """For a `StepResult`. If distopt clips, the norms are those that it went by."""
        findings = self._window.findings
        squares = self._observe() if self._lists_norms else self._observed
        if squares is None or findings.coefficient is not None:
            squares = findings.unclipped
        norm = None if squares is None else self._norms.total(squares)
        listed = squares if self._lists_norms else None
        return {**self._figures, "norm": norm, "squares": listed, "coefficient": findings.coefficient}
