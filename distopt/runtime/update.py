"""The verdict on a reduced gradient: norm, clip coefficient, whether to skip. It stays on the device."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distopt.runtime.bucket import Bucket
from distopt.runtime.memory import Readback, widest_float
from distopt.runtime.phases import phase
from distopt.runtime.window import Window


def clip_coefficient(norm: Tensor, max_norm: float) -> Tensor:
    """As in `torch.nn.utils.clip_grad_norm_`."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


class Update:
    def __init__(self, window: Window, weight: float) -> None:
        self.window, self.site, self.weight = window, window.site, weight
        self.apart, self.reductions = window.apart(), window.reductions
        self.local = self.site.chain.keeps_local(self.site.update_count)
        self.norm: Tensor | None = None
        self.coefficient: Tensor | None = None
        self.offender: Tensor | None = None
        """The first non-finite gradient's position among the shared parameters, or -1."""

    def reuse(self, earlier: "Update") -> None:
        """Take over the norms of an earlier look at this update, unless the gradient has changed since."""
        if earlier.reductions == self.reductions and earlier.weight == self.weight:
            self._squares = earlier._squares

    def include(self, earlier: "Update") -> None:
        """For the report, count a clip that was already applied to `.grad`."""
        assert earlier.coefficient is not None
        self.norm = earlier.norm
        self.coefficient = earlier.coefficient * (1 if self.coefficient is None else self.coefficient)

    def gradient(self, bucket: Bucket) -> Tensor | None:
        return bucket.reducer.result(self.window.weight if self.apart[bucket.members[0]] else self.weight)

    @cached_property
    def _squares(self) -> Tensor:
        """The squared norm of each shared parameter's gradient, then one for all the ranks' own."""
        window, site = self.window, self.site
        squares = torch.zeros(len(window.shared) + 1, dtype=widest_float(site.device), device=site.device)
        positions = np.where(window.own, len(window.shared), np.cumsum(~window.own) - 1)
        with phase("norm"):
            for bucket in window.optimized:
                if self.gradient(bucket) is not None:
                    indices = bucket.indices
                    alone = bool(self.apart[indices[0]])
                    if alone or site.position == site.rank:
                        bucket.reducer.add_squares(squares, positions[indices], window.used[indices], alone)
            if not self.local:
                with site.waiting():
                    site.transport.sum(squares, site.during("the gradient norm"))
        return squares

    def measure(self) -> Tensor:
        if self.norm is None:
            self.norm = self._squares.sum().sqrt()
        return self.norm

    def clip(self, max_norm: float) -> None:
        coefficient = clip_coefficient(self.measure(), max_norm)
        self.coefficient = coefficient if self.coefficient is None else coefficient.minimum(self.coefficient)

    def skip_if_nonfinite(self) -> None:
        if self.offender is None:
            self.measure()
            bad = (~self._squares.isfinite()).float()
            if self.local:
                with self.site.waiting():
                    self.site.transport.sum(bad, self.site.during("the check for non-finite gradients"))
            self.offender = torch.where(bad.any(), bad.clamp(max=1).argmax(), -1)


class Outcome:
    """What became of one `step()`. The figures are read from the device when they are first asked for."""

    def __init__(
        self, update: Update | None, count_before: int, loss_scale: float | None, flushed: bool = False
    ):
        self.weight = None if update is None else update.weight
        self.count_before, self.loss_scale, self.flushed = count_before, loss_scale, flushed
        self.wait_s = 0.0
        self._figures: dict[str, Readback] = {}
        if update is not None:
            figures = {"norm": update.norm, "coefficient": update.coefficient, "offender": update.offender}
            self._figures = {name: Readback(value) for name, value in figures.items() if value is not None}
            self._specs, self._shared = update.window.specs, update.window.shared

    def figure(self, name: str) -> float | None:
        return self._figures[name].value() if name in self._figures else None

    @property
    def offender(self) -> str | None:
        position = self.figure("offender")
        if position is None or position < 0:
            return None
        if position == len(self._shared):
            return "a parameter that DDP ignores"
        return self._specs[self._shared[int(position)]].name

    @property
    def applied(self) -> bool:
        return bool(self.weight) and self.offender is None


class LastStep:
    """What the latest `step()` or `flush()` did. Only reading it may wait for a device."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    @property
    def window_closed(self) -> bool:
        """The call ended an accumulation window. Without `accumulate`, every `step()` does."""
        return self._outcome.weight is not None

    @property
    def applied(self) -> bool:
        """The weights were updated, so a scheduler should move."""
        return self._outcome.applied

    @property
    def update_count(self) -> int:
        """The updates applied so far."""
        return self._outcome.count_before + self.applied

    @property
    def weight(self) -> float | None:
        """The weight of all ranks' micro-batches in the window; None while the window is open."""
        return self._outcome.weight

    @property
    def grad_norm(self) -> float | None:
        """The global norm before clipping; None unless something needed it."""
        return self._outcome.figure("norm")

    @property
    def clip_coefficient(self) -> float | None:
        """What clipping multiplied the gradient by; None without clipping."""
        return self._outcome.figure("coefficient")

    @property
    def loss_scale(self) -> float | None:
        """The scale that this step's backward used; None without `precision.loss_scale`."""
        return self._outcome.loss_scale

    @property
    def wait_s(self) -> float:
        """Seconds since the previous `step()` for which this rank stood still for transfers and updates."""
        return self._outcome.wait_s

    def __repr__(self) -> str:
        names = [name for name, member in vars(LastStep).items() if isinstance(member, property)]
        return f"LastStep({', '.join(f'{name}={getattr(self, name)}' for name in names)})"
