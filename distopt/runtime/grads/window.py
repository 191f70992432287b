"""Which gradients the coming update is made of, and where each of them is."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import repeat
from operator import is_not
from typing import NamedTuple

from torch import Tensor

from distopt.errors import DistoptError
from distopt.plan import INSTEAD, TOO_LATE
from distopt.runtime.buckets.bucket import Bucket
from distopt.runtime.buckets.program import Program
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.hyperparams import Hyperparams
from distopt.runtime.core.progress import Progress
from distopt.runtime.grads.edits import gradients_of
from distopt.runtime.grads.local_grads import LocalGradients
from distopt.runtime.grads.pending_edits import PendingEdits, Replace, Steps, make


class WindowState(IntEnum):
    COLLECTING = auto()
    """Backward may add gradients, and the user may edit or clear them."""
    FIXED = auto()
    """The update has begun during backward. Nothing can change it, and `step()` ends it."""
    SUSPENDED = auto()
    """The model holds something else than its weights, or the state is away. Nothing is trained or saved."""


class FixedUpdate(NamedTuple):
    hyper: Hyperparams
    weight: float


class Contents(NamedTuple):
    """Where each parameter's gradients are. It is immutable: a reduction returns a new one."""

    used: Bits = 0
    """Has a gradient, from any rank, in the reduced total."""
    used_earlier: Bits = 0
    """The same, before the current micro-batch."""
    contributed: Bits = 0
    """This rank's current micro-batch is in the reduced total."""
    folded: Bits = 0
    """Has a gradient in this rank's local sum."""
    unsent: Bits = 0
    """That local sum is not in the reduced total."""

    def without(self, dropped: Bits) -> "Contents":
        """After all ranks' current micro-batch is taken out of the reduced total of these parameters."""
        return self._replace(
            used=bits.where(dropped, self.used_earlier, self.used),
            contributed=self.contributed & ~dropped,
            unsent=self.unsent | dropped & self.folded,
        )


@dataclass
class Findings:
    """What has been found out about the reduced gradient. It is forgotten as soon as that is another."""

    squares: Tensor | None = None
    """The parameters' squared L2 norms, as it lies in the buckets now."""
    weights: tuple[float, float] = (0.0, 0.0)
    """The sample weights for which those hold: of all ranks, and of this one."""
    observed: Tensor | None = None
    """The squared norms as the reduction left them, if a stage observes."""
    by_backward: bool = False
    """That reduction was a backward's, so `observed` comes before all that the loop has done."""
    unclipped: Tensor | None = None
    """The squared norms that distopt first went by."""
    coefficient: Tensor | None = None
    """The product of the factors by which distopt has clipped."""


def make_in_buckets(program: Program, edits: Mapping[Steps, Bits]) -> None:
    for steps, params in edits.items():
        buckets = [(bucket, bucket.slots_of(params)) for bucket in program.optimized if bucket.mask & params]
        if isinstance(first := steps[0], Replace):
            steps = steps[1:]
            for bucket, slots in buckets:
                bucket.overwrite_gradient(slots.bit_length() - 1, first.whole)
        make(steps, [part for bucket, slots in buckets for part in bucket.reducer.editable(slots)])


class AccumulationWindow:
    """The micro-batches of one update; without `accumulate`, one. For the model's threads only."""

    def __init__(self, context: RankContext, program: Program, progress: Progress) -> None:
        self.context, self.program, self.progress = context, program, progress
        self.gradients = LocalGradients(program, context.chain.policy)
        self.compared: list[Tensor] = []
        """The last update's factors that lie on a device, and should be the same on all ranks."""
        self.count = -1
        """The windows that have ended."""
        self.bad_batch = False
        """One of weight 0, which may have put NaNs in the buffers, has run since they were synced."""
        self.restart()

    def restart(self) -> None:
        """Begin the next window."""
        self.state, self.contents = WindowState.COLLECTING, Contents()
        self.fixed: FixedUpdate | None = None
        self.micro_batches, self.count, self.findings = 0, self.count + 1, Findings()
        self.gradients.ledger.edits = PendingEdits()
        self._earlier_weight = 0.0
        self._earlier_max_norm: float | None = None
        for bucket in self.program.buckets:
            bucket.reducer.reset()
        self.gradients.restart()

    @property
    def closing(self) -> bool:
        return self.context.accumulation.closes(self.micro_batches)

    @property
    def reduces(self) -> bool:
        """Whether the current micro-batch is reduced, rather than added to the local sum."""
        return self.context.accumulation.reduces(self.micro_batches)

    @property
    def weight(self) -> float:
        """The sample weight of this rank's micro-batches so far."""
        return self._earlier_weight + self.gradients.weight

    @property
    def max_norm(self) -> float | None:
        """The tightest limit that `clip_grad_norm_` has left to the update."""
        limits = (self._earlier_max_norm, self.gradients.max_norm)
        return min((limit for limit in limits if limit is not None), default=None)

    @property
    def unreduced(self) -> Bits:
        """The parameters that this update moves by this rank's gradient alone."""
        program = self.program
        return program.unshared | program.in_optimizer if self.progress.keeps_local else program.unshared

    def divisor(self, bucket: Bucket, weight: float) -> float:
        """The sample weight of a bucket's gradient, if all ranks' windows have that `weight`."""
        return self.weight if self.unreduced & bucket.mask else weight

    @property
    def in_norm(self) -> Bits:
        """The parameters whose rows of the norms may not be zero. It is the same on all ranks."""
        return (self.contents.used | self.program.namesakes) & self.program.in_optimizer

    @property
    def edits(self) -> PendingEdits:
        return self.gradients.ledger.edits

    def take_edits(self, among: Bits = -1) -> dict[Steps, Bits]:
        """The caller makes them in the buckets."""
        groups = self.edits.groups(among)
        self.edits.drop(among & self.program.everything)
        self.findings.squares = None
        return groups

    def apply_edits(self, among: Bits = -1) -> None:
        """All ranks do this together, after a handshake, while the worker is idle."""
        make_in_buckets(self.program, self.take_edits(among))

    def kept_in_optimizer(self) -> Bits:
        """The optimizer's parameters that have a kept `.grad` now."""
        return self.gradients.holding(self.gradients.kept & self.program.in_optimizer)

    # From state to state.

    def fix(self, hyper: Hyperparams, weight: float) -> None:
        self.state, self.fixed = WindowState.FIXED, FixedUpdate(hyper, weight)

    @contextlib.contextmanager
    def suspended(self, call: str) -> Iterator[None]:
        self.state, self._suspended_by = WindowState.SUSPENDED, call
        try:
            yield
        finally:
            self.state = WindowState.COLLECTING

    def require_own_weights(self, action: str, error: type[DistoptError] = DistoptError) -> None:
        if self.state is WindowState.SUSPENDED:
            raise error(
                "The weights that are being trained, or their state, are not in their place. "
                f"Leave the `with {self._suspended_by}:` block before {action}."
            )

    def require_open_to_backward(self) -> None:
        self.require_own_weights("the next backward")
        if self.state is WindowState.FIXED:
            raise DistoptError(
                f"A second backward before step() comes too late: {TOO_LATE}. To add up their gradients, "
                f"run all but the last under optimizer.no_sync(). For anything else, {INSTEAD}."
            )

    # From micro-batch to micro-batch.

    def end_micro_batch(self) -> None:
        """Keep the current micro-batch for the update, whatever happens to `.grad` from here on."""
        self.context.accumulation.keep(self)
        self.contents = self.contents._replace(contributed=0, unsent=self.contents.folded)
        self._earlier_weight, self._earlier_max_norm = self.weight, self.max_norm
        self.micro_batches += 1
        self.gradients.restart()

    def keep_reduced(self) -> None:
        for bucket in self.program.buckets:
            bucket.reducer.commit()
        self.contents = self.contents._replace(used_earlier=self.contents.used)

    def keep_local(self) -> None:
        gradients, folded = self.gradients, self.contents.folded
        for bucket in self.program.buckets:
            grads = list(map(gradients.take, bits.members(bucket.mask)))
            had = (
                bucket.params_of(bits.of(grad is not None for grad in grads)) | gradients.zeroed & bucket.mask
            )
            if gradients.weight and had:
                bucket.reducer.fold(bucket.own_parts(grads), gradients.weight)
                folded |= had
        self.contents = self.contents._replace(folded=folded)
        gradients.cover()

    def discard_micro_batch(self) -> None:
        for bucket in self.program.buckets:
            bucket.reducer.drop(bucket.all_slots)
        self.note_reduced(self.contents.without(self.program.everything))
        self.gradients.discard()

    def note_reduced(self, contents: Contents) -> None:
        self.contents, self.findings = contents, Findings()

    def note_batch(self, bad: bool) -> None:
        self.bad_batch |= bad

    def note_buffers_synced(self) -> None:
        self.bad_batch = False

    # Kept gradients.

    def publish(self, bucket: Bucket, used: Bits) -> None:
        """Put a bucket's average into the `.grad` of those that are `used`."""
        self._set_used(bucket, used)
        parts = bucket.reducer.publish(bucket.slots_of(used))
        self.gradients.publish(bucket.members.start, bucket.as_gradients(parts))

    def _set_used(self, bucket: Bucket, used: Bits) -> None:
        if (used ^ self.contents.used) & bucket.mask:
            self.contents = self.contents._replace(used=bits.where(bucket.mask, used, self.contents.used))

    def adopt_kept(self) -> None:
        """Let the update use the kept gradients as they are now."""
        for bucket in self.program.optimized:
            if not bucket.plan.consumed:
                self.findings.squares = None
                grads = gradients_of(bucket.params)
                bucket.reducer.adopt(bucket.own_parts(grads))
                self._set_used(bucket, bucket.params_of(bits.of(map(is_not, grads, repeat(None)))))
                if bucket.reducer.edited:
                    self.gradients.publish(bucket.members.start, grads)
