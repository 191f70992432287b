"""Moves the update out of `step()`: it gives each rank a timing."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from distopt.fields import Block
from distopt.fields.values import as_word
from distopt.meta.stage import Hardware, Stage, Workload, label
from distopt.plan import Consumer, Plan, Policy, Schedule, Timing

_INTO_BACKWARD = "overlap into backward"
_TOO_LATE = (
    "it needs the whole gradient, and by then the first buckets have been updated. "
    "Use `overlap: {into: auto}` or `overlap: {into: forward}`."
)
_HOST_WOULD_WAIT = (
    "the host would hold up backward for each bucket's update. Use `overlap: {into: auto}`, or leave "
    "`overlap` out: the new weights then come back behind the next forward."
)
_FSDP_OVERLAPS = "FSDP decides when weights travel and when gradients are complete"


class OverlapBlock(Block):
    """Run the update while the model computes. This consumes `.grad`."""

    into: Annotated[Literal["backward", "forward", "auto"], BeforeValidator(as_word)] = Field(
        "backward",
        description="`backward` updates a bucket as soon as its gradients are reduced. `forward` updates "
        "behind the next forward pass, and so also works with clipping, loss scaling and skipping. `auto` "
        "updates inside `step()` on the CPUs of one host and under FSDP2 or tensor parallelism, and "
        "elsewhere behind the next forward pass.",
    )


class Overlap(Stage[OverlapBlock]):
    key = "overlap"
    schema = OverlapBlock
    position = 140
    per_rank = ("enabled", "into")
    _note: str | None = None

    def _anywhere(self, into: str) -> bool:
        return any(block and block.into == into for block in self.blocks)

    def _schedule(self, auto: Timing) -> Schedule:
        timings = {"backward": Timing.BACKWARD, "forward": Timing.FORWARD, "auto": auto}
        return Schedule(tuple(timings[block.into] if block else Timing.STEP for block in self.blocks))

    def check_chain(self, stages: Sequence[Stage]) -> None:
        if self._anywhere("backward"):
            for key in (key for stage in stages for key in stage.needs_whole_gradient):
                self.refuse_beside(key, _INTO_BACKWARD, _TOO_LATE)
            self.refuse_beside("offload", _INTO_BACKWARD, _HOST_WOULD_WAIT)

    def shape(self, policy: Policy) -> Policy:
        schedule = self._schedule(auto=Timing.STEP)
        if policy.split.fsdp and schedule.by_bucket:
            raise self.job.refusal(self.key, f"{_FSDP_OVERLAPS}. Remove this block, or use `into: auto`.")
        self._yields = policy.split.by_torch and not schedule.by_bucket
        if self._yields:
            return policy
        return replace(policy, schedule=schedule, consumers=(*policy.consumers, Consumer(self.key)))

    def fit(self, policy: Policy, hardware: Hardware) -> Policy:
        """Either timing of `auto` starts the update in `step()`, so no loop can tell them apart."""
        if not self._anywhere("auto"):
            return policy
        if policy.split.fsdp:
            timing, why = Timing.STEP, _FSDP_OVERLAPS
        elif self._yields:
            timing, why = Timing.STEP, "a script for tensor parallelism expects `.grad` to be a DTensor"
        elif hardware.on_cpu and hardware.one_host:
            timing, why = Timing.STEP, "on the CPUs of one host it would only take turns with forward"
        elif hardware.on_cpu:
            timing, why = Timing.FORWARD, "the link between the hosts is idle while that runs"
        else:
            timing, why = Timing.FORWARD, "the device can do both at once"
        self._note = f"`into: auto` updates {timing.value}, because {why}."
        return replace(policy, schedule=self._schedule(auto=timing))

    def describe(self, index: int) -> str | None:
        block = self.blocks[index]
        return label(self.key, {"into": block.into}) if block else None

    def notes(self, plan: Plan, workload: Workload) -> Iterable[str]:
        return filter(None, [self._note])
