"""Moves the update behind the backward pass, or behind the next forward pass."""

from distopt.meta.stage import Conflict, Stage, label
from distopt.plan import Policy
from distopt.strategy import schema

INTO_BACKWARD = "overlap into backward"
_TOO_LATE = (
    "it needs the whole gradient, and by then the first buckets have been updated. "
    "Use `overlap: {into: forward}`."
)


class Overlap(Stage[schema.Overlap]):
    key = "overlap"
    per_rank = ("enabled", "into")
    conflicts = tuple(
        Conflict(INTO_BACKWARD, other, _TOO_LATE)
        for other in ("clip", "precision.loss_scale", "skip_nonfinite")
    )

    def active(self, key: str) -> bool:
        return any(block and block.into == "backward" for block in self.blocks)

    def shape(self, policy: Policy) -> None:
        policy.timing = [block.into if block else "step" for block in self.blocks]
        policy.consumers.append("overlap")

    def describe(self, index: int) -> str | None:
        block = self.blocks[index]
        return label(self.key, {"into": block.into}) if block else None
