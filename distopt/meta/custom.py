"""A user's own stage."""

from dataclasses import replace
from typing import Any

from distopt.meta.job import Job
from distopt.meta.stage import USERS_POSITION, Outcome, Replica, Stage, Workload, label
from distopt.plan import Policy

CLASSES: dict[str, type] = {}
"""What `register_stage` was given, by key."""


def custom_stages(job: Job) -> list["Custom"]:
    """The user's stages that are on, in the order in which they were registered."""
    return [Custom(job, key) for key in CLASSES if any(key in settings.custom for settings in job.settings)]


class Custom(Stage[dict[str, Any]]):
    position = USERS_POSITION

    def __init__(self, job: Job, key: str) -> None:
        self.job, self.name = job, key
        self.blocks = [settings.custom.get(key) for settings in job.settings]
        self.block = next(block for block in self.blocks if block is not None)
        self.instance = CLASSES[key](**self.block)
        self.transform = getattr(self.instance, "transform", None)
        self.after_update = self._after_update if hasattr(self.instance, "after_update") else None

    def shape(self, policy: Policy) -> Policy:
        self.job.require_equal(self.name, dict(enumerate(self.blocks)), "Set it once, outside `ranks`.")
        if self.transform is None:
            return policy
        return replace(policy, ownership=replace(policy.ownership, whole_tensors=True))

    def check(self, workload: Workload) -> None:
        for spec in workload.optimized if self.transform else ():
            if spec.sparse:
                raise self.job.refusal(
                    self.name, f"a transform takes dense gradients, and {spec.name} has none. Make it dense."
                )
            if spec.spread and spec.spread.cut:
                raise self.job.refusal(
                    self.name,
                    f"a transform takes whole tensors, and {spec.spread.cause.value} cuts {spec.name}. "
                    "Make that edit in a hook on the parameter.",
                )

    def describe(self, index: int) -> str | None:
        return label(self.name, self.block)

    def _after_update(self, replica: Replica, outcome: Outcome) -> None:
        if outcome.applied:
            replica.synchronize()
            self.instance.after_update(replica.model, replica.update_count)
