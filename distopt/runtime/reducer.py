"""The gradient of one bucket: from each rank's own tensors to their weighted mean."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt.plan import BucketPlan
from distopt.runtime.memory import Form
from distopt.runtime.site import Site
from distopt.transport import Transport


@dataclass(frozen=True)
class _Quotients(Sequence[float]):
    """Worked out on demand: a collective reads one rank's, and a list for each bucket would grow with all."""

    masses: Sequence[float]
    divisor: float

    def __len__(self) -> int:
        return len(self.masses)

    def __getitem__(self, index: Any) -> Any:
        mass = self.masses[index]
        return _Quotients(mass, self.divisor) if isinstance(index, slice) else mass / self.divisor


@dataclass(frozen=True)
class Terms:
    """How one reduction weighs what it adds up."""

    transport: Transport
    masses: Sequence[float]
    """The weight of what each rank hands in, as a mean."""
    weight: float
    """The weight of the whole window so far, by which the sum is divided."""
    fresh: float
    """The part of this rank's mass that is its current micro-batch; the rest is in its local window."""
    loss_scale: float = 1.0
    averaged: bool = False
    """A comm hook has already taken the plain mean over the ranks of mass times gradient."""

    @property
    def mass(self) -> float:
        return self.masses[self.transport.group.rank]

    def factors(self, divisor: float) -> Sequence[float]:
        return _Quotients(self.masses, divisor)

    @property
    def alone(self) -> bool:
        return self.transport.group.size == 1


class Reducer(ABC):
    """`total` is the mean so far. Clearing returns it to `saved`, its value at the last `step()`."""

    def __init__(self, plan: BucketPlan, forms: Sequence[Form], site: Site, label: str) -> None:
        self.plan, self.forms, self.site, self.label = plan, forms, site, label
        self.held = plan.held(site.rank, site.policy)
        self.wire: torch.dtype = getattr(torch, plan.wire_dtype)
        self.dtype: torch.dtype = getattr(torch, plan.state_dtype if plan.consumed else plan.dtype)
        # A window holds a weighted sum, for which fp16 has not the range, nor bf16 the digits.
        self.window_dtype = torch.promote_types(self.dtype, torch.float32)
        self.edited = True
        """The kept gradients that were last adopted are not all the tensors that were published."""
        self.reset()

    def reset(self) -> None:
        """Begin a new window."""
        self.total: Tensor | None = None
        self.saved: Tensor | None = None
        self.total_weight = self.saved_weight = 0.0
        self.folded = False

    def commit(self) -> None:
        self.saved, self.saved_weight = self.total, self.total_weight

    def drop(self, slots: np.ndarray) -> None:
        """Take the current micro-batch out of these slots."""
        if self.plan.consumed and self.total is not self.saved and slots.any():
            if slots.all():
                self.total, self.total_weight = self.saved, self.saved_weight
            else:
                self._restore(slots)

    def result(self, weight: float) -> Tensor | None:
        """The mean gradient of the range that this rank has state for, over a window of this weight."""
        if self.plan.consumed and self.total is not None and weight and weight != self.total_weight:
            self.total.mul_(self.total_weight / weight)
            self.total_weight = weight
            if self.saved is self.total:
                self.saved_weight = weight
        return self.total

    def _restore(self, slots: np.ndarray) -> None:
        raise NotImplementedError

    @abstractmethod
    def fold(self, grads: Sequence[Tensor | None], weight: float) -> None:
        """Add a micro-batch to this rank's local window."""

    @abstractmethod
    def reduce(
        self, grads: Sequence[Tensor | None], unsent: np.ndarray, terms: Terms, transient: bool
    ) -> None:
        """Add all ranks' gradients, and the `unsent` slots of their windows, to `total`.

        A `transient` result is used before the next bucket is reduced, so it needs no memory of its own.
        """

    @abstractmethod
    def publish(self, used: np.ndarray) -> list[Tensor | None]:
        """The result as each parameter's `.grad`."""

    @abstractmethod
    def adopt(self, grads: Sequence[Tensor | None]) -> None:
        """Let the kept gradients, as the user left them, be the result."""

    @abstractmethod
    def add_squares(self, squares: Tensor, positions: np.ndarray, used: np.ndarray, alone: bool) -> None:
        """Add the squared norm of this rank's part of each used slot to `squares`, at its position."""
