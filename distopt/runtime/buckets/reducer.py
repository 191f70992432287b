"""The gradient of one bucket: from each rank's own tensors to their weighted mean."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distopt.plan import BucketPlan
from distopt.runtime.buckets.norms import SquaredNorms
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.params import ParamAdapter
from distopt.transport import Chunk, Squares, Transport


class Use(Enum):
    """What becomes of a sum."""

    WAITS = auto()
    """It waits for `step()`, in memory of its own."""
    AT_ONCE = auto()
    """It is used before its lane of scratch buffers is given to another bucket."""
    UNSUMMED = auto()
    """The same, by an update that can also take it `Unsummed`."""


class Unsummed(NamedTuple):
    """A gradient that is still the ranks' parts. The kernel adds them as it updates, in one pass."""

    chunks: Iterator[Chunk]
    squares: list[Squares]
    """If a stage observes the gradient, that pass puts the squared norms of the sum here."""


@dataclass(frozen=True)
class ReduceScale:
    """How one reduction weighs what it adds up. All weights here are sample weights."""

    transport: Transport
    step: int
    """The number of the update, for error messages."""
    rank_weights: Sequence[float]
    """Each rank hands in a mean over this many items."""
    window_weight: float
    """Of all ranks' micro-batches so far. The sum is divided by it."""
    micro_batch_weight: float
    """The part of `local_weight` that is the current micro-batch. The rest is in this rank's local sum."""
    loss_scale: float = 1.0
    by_comm_hook: bool = False
    """A comm hook has already taken the plain mean over the ranks of weight times gradient."""
    gain: int = 1
    """That of the bucket's `Spread`."""
    exact: bool = False
    """The values travel as plain numbers, whatever the bucket's `Wire`."""

    @cached_property
    def local_weight(self) -> float:
        return self.rank_weights[self.transport.group.rank]

    @cached_property
    def contributors(self) -> int:
        return len(self.rank_weights) - self.rank_weights.count(0.0)

    @cached_property
    def solo(self) -> bool:
        return self.transport.group.size == 1

    @cached_property
    def factors(self) -> list[float]:
        """Of each rank in the mean, if the loss scale stays on."""
        return np.divide(self.rank_weights, self.window_weight / self.gain).tolist()

    @cached_property
    def unscaling_factors(self) -> list[float]:
        return np.divide(self.rank_weights, self.window_weight / self.gain * self.loss_scale).tolist()


class Reducer(ABC):
    """`total` is the mean so far. Clearing returns it to `saved`, its value at the last `step()`.

    It belongs to the worker while a reduction runs, and otherwise to the model's threads.
    """

    def __init__(
        self, plan: BucketPlan, adapters: Sequence[ParamAdapter], context: RankContext, label: str
    ) -> None:
        self.plan, self.adapters, self.context, self.label = plan, adapters, context, label
        self.all_slots = bits.first(len(adapters))
        self.holders = holders = context.holders(plan.spread)
        self.held = plan.held(holders.rank, holders.ownership)
        self.wire: torch.dtype = getattr(torch, plan.wire_dtype)
        self.dtype: torch.dtype = getattr(torch, plan.sum_dtype)
        # The local sum is a weighted one, for which fp16 has not the range, nor bf16 the digits.
        self.sum_dtype = torch.promote_types(self.dtype, torch.float32)
        self.edited = True
        """The kept gradients that were last adopted are not all the tensors that were published."""
        self.total: Tensor | None = None
        self._used_up: Tensor | None = None
        self.reset()

    def reset(self) -> None:
        """Begin a new window."""
        if self.plan.consumed and self.total is not None:
            self._used_up = self.total
        self.total = None
        self.saved: Tensor | None = None
        self.total_weight = self.saved_weight = 0.0
        self.folded = False
        self.measured: list[Squares] | None = None
        """The squared norms of this rank's parts of the slots of `total`, if the sum has taken them."""
        self.unsummed: Unsummed | None = None
        """If there is one, `total` only marks that there is a gradient."""

    def latest(self) -> Tensor | None:
        """`total`, or between an update and the next reduction what it was."""
        return self._used_up if self.total is None else self.total

    def commit(self) -> None:
        self.saved, self.saved_weight = self.total, self.total_weight

    def drop(self, slots: Bits) -> None:
        """Take the current micro-batch out of these slots."""
        if self.plan.consumed and self.total is not self.saved and slots:
            self.measured = None
            if slots == self.all_slots:
                self.total, self.total_weight = self.saved, self.saved_weight
            else:
                self._restore(slots)

    def result(self, weight: float) -> Tensor | None:
        """The mean gradient of the range that this rank has state for, over a window of this weight."""
        if self.plan.consumed and self.total is not None and weight and weight != self.total_weight:
            self.total.mul_(self.total_weight / weight)
            self.total_weight, self.measured = weight, None
            if self.saved is self.total:
                self.saved_weight = weight
        return self.total

    def editable(self, slots: Bits) -> list[Tensor]:
        """The values that `total` has of these slots, for an edit in place that leaves zeros as they are."""
        self.measured = None
        return [] if self.total is None or not slots else self._values(self.total, slots)

    def release(self) -> None:
        """Between two windows: let go of the memory in which the gradient has waited for `step()`."""
        self._used_up = None

    def release_all(self) -> None:  # noqa: B027
        """The same for whatever else it keeps from step to step."""

    @abstractmethod
    def _values(self, total: Tensor, slots: Bits) -> list[Tensor]: ...

    @abstractmethod
    def owned_parts(self, used: Bits, solo: bool) -> list[tuple[int, Tensor]]:
        """This rank's part of each used slot of `total`, in runs, each with its slot."""

    def _restore(self, slots: Bits) -> None:
        raise NotImplementedError

    @abstractmethod
    def fold(self, grads: Sequence[Tensor | None], weight: float) -> None:
        """Add a micro-batch to this rank's local sum."""

    @abstractmethod
    def reducing(
        self, grads: Sequence[Tensor | None], unsent: Bits, scale: ReduceScale, use: Use, lane: int
    ) -> Iterator[None]:
        """The `Steps` that add all ranks' gradients, and the `unsent` slots of their local sums, to `total`.

        The first step reads `grads`.
        """

    def rehearse(self, what: str) -> None:  # noqa: B027
        """Send zeros the way that `reducing` will send gradients, if that is known beforehand."""

    @abstractmethod
    def publish(self, used: Bits) -> list[Tensor | None]:
        """The result as each parameter's `.grad`."""

    @abstractmethod
    def adopt(self, grads: Sequence[Tensor | None]) -> None:
        """Let the kept gradients, as the user left them, be the result."""

    @abstractmethod
    def add_squares(self, squares: SquaredNorms, positions: np.ndarray, used: Bits, solo: bool) -> None:
        """Add the squared norm of this rank's part of each used slot to `squares`, at its position."""
